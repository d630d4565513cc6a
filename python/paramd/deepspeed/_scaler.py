"""The float16 loss scale, moving as DeepSpeed's does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paramd._native import Error


class LossScaler:
    """Takes the keys of a config's fp16 block. A `loss_scale` other than 0 never moves.

    Multiply the loss by `scale`, divide that step's gradients by the same value, then `update`.
    """

    def __init__(
        self,
        *,
        loss_scale: float = 0.0,
        initial_scale_power: int = 16,
        loss_scale_window: int = 1000,
        hysteresis: int = 2,
        consecutive_hysteresis: bool = False,
        min_loss_scale: float = 1.0,
    ) -> None:
        self.is_dynamic = loss_scale == 0
        self.scale = float(loss_scale or 2**initial_scale_power)
        self._window = loss_scale_window
        self._hysteresis = max(1, hysteresis)
        self._forgives_at_once = consecutive_hysteresis
        self._minimum = float(min_loss_scale)
        self._clean_steps = 0  # Counts the steps since the last overflow.
        self._overflows_left = self._hysteresis  # The scale halves when these run out.

    def update(self, overflowed: bool) -> None:
        """Call it after every step. Raises paramd.Error if the scale should fall and cannot."""
        if not self.is_dynamic:
            return
        if not overflowed:
            grows = self._clean_steps > 0 and self._clean_steps % self._window == 0
            if grows:
                self.scale *= 2
            if grows or self._forgives_at_once:
                self._overflows_left = self._hysteresis
            self._clean_steps += 1
            return
        if self._overflows_left > 1:
            self._overflows_left -= 1
        elif self.scale > self._minimum:
            self.scale = max(self.scale / 2, self._minimum)
        else:
            raise Error(
                f"the gradients are not finite even at the lowest loss scale, {self.scale:g} "
                "(fp16.min_loss_scale). The run has diverged, or the model overflows float16; "
                "try bf16 or a lower learning rate"
            )
        self._clean_steps = 0

    def state_dict(self) -> dict[str, float]:
        return {
            "scale": self.scale,
            "clean_steps": self._clean_steps,
            "overflows_left": self._overflows_left,
        }

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        """The settings stay this scaler's own, and so does a fixed scale."""
        if not self.is_dynamic:
            return
        scale = float(state_dict["scale"])
        if not 0 < scale < float("inf"):
            raise Error(f"the saved loss scale is {scale}, but it must be positive and finite")
        self.scale = scale
        self._clean_steps = int(state_dict["clean_steps"])
        self._overflows_left = min(max(1, int(state_dict["overflows_left"])), self._hysteresis)

    def load_deepspeed_state(self, attributes: Mapping[str, Any]) -> None:
        """Resumes from a pickled DeepSpeed scaler. It ignores the fixed one of a bf16 run."""
        if "cur_scale" not in attributes:
            raise Error(f"a DeepSpeed loss scaler has a cur_scale, not only {sorted(attributes)}")
        if attributes.get("last_overflow_iter") is None:
            return
        self.load_state_dict(
            {
                "scale": attributes["cur_scale"],
                "clean_steps": attributes["cur_iter"] - attributes["last_overflow_iter"] - 1,
                "overflows_left": attributes.get("cur_hysteresis", self._hysteresis),
            }
        )
