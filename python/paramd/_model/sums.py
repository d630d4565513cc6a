"""The gradient sums on the shards, as a loop sees them between backward and the step.

Norms are measured there, and scaling and clamping are noted as edits, so neither moves a tensor. A
gradient that is changed in any other way is gathered, and sent back in place of its sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from paramd import _native
from paramd._model.weights import Weights
from paramd._tensors.device import unobserved
from paramd._tensors.profiling import profiled

_Result = TypeVar("_Result")
CLIP_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


class Retry(Protocol):
    def __call__(self, action: Callable[[], _Result], /) -> _Result: ...


class Edit(NamedTuple):
    """See GradientEdit in job.proto."""

    tensor: int
    drops: bool = False
    low: float = -math.inf
    high: float = math.inf
    scale: float = 1.0


class Sums:
    """Tensors are known by their indices. Values are those of the averaged gradient."""

    def __init__(self, weights: Weights, trained: Callable[[], Iterable[int]]) -> None:
        self.edits: dict[int, Edit] = {}
        self.replacements: dict[int, Tensor] = {}  # Their sums are dropped.
        self.loss_scale: float | None = None
        self.unscaled: set[int] = set()  # The loop sees these without the loss scale.
        # It runs an action that an aborted step may interrupt, and recovers as a step would.
        self.retry: Retry = lambda action: action()
        self._weights = weights
        self._trained = trained
        self._items: int | None = None  # All ranks' items. It is set while the sums are closed.
        self._present: set[int] = set()
        self._norms: dict[tuple[float, int, float, float], float] = {}
        self._latest: tuple[Edit, float, Tensor] | None = None  # It spares repeated gathers.

    @property
    def are_closed(self) -> bool:
        return self._items is not None

    def is_known_to_lack(self, index: int) -> bool:
        """Whether no rank's gradient for that tensor counts."""
        is_absent = self.are_closed and index not in self._present
        return index not in self.replacements and (is_absent or self._edit(index).drops)

    def close(
        self,
        order: float = 2,
        *,
        may_be_alone: bool = True,
        updates: bool = False,
        offers: Sequence[int] = (),
    ) -> _native.Met:
        """Waits for all ranks' gradients, and learns their norms of that order."""
        edits = map(self._edit, self._trained())
        asked = [x for x in edits if (order, x.tensor, x.low, x.high) not in self._norms]
        clamps = [Edit(each.tensor, low=each.low, high=each.high) for each in asked]
        with profiled("wait_for_gradients"):
            met = self._weights.native.close_sums(order, clamps, may_be_alone, updates, offers)
        self._items, self._present = max(met.items, 1), set(met.tensors)
        for each, norm in zip(clamps, met.norms, strict=True):
            self._norms[order, each.tensor, each.low, each.high] = norm
        return met

    def close_for_all(self) -> None:
        """For a use of the sums that every rank makes."""
        if not self.are_closed:
            self.retry(lambda: self.close(may_be_alone=False))

    def norm(self, index: int, order: float, may_be_alone: bool = True) -> float:
        if index in self.replacements:
            return float(torch.linalg.vector_norm(self.replacements[index].float(), order))
        edit = self._edit(index)
        if edit.drops:
            return 0
        key = (order, index, edit.low, edit.high)
        if key not in self._norms:
            self.retry(lambda: self.close(order, may_be_alone=may_be_alone))
        factor = abs(self._factor(index))
        return self._norms[key] * (factor if order != 0 else factor != 0)

    def is_finite(self) -> bool:
        """Whether the closed sums are, as backward has left them."""
        if self.edits:
            unclamped = [Edit(n) for n in self._trained() if not self._edit(n).drops]
            norms = self._weights.native.close_sums(2, unclamped, False, False, ()).norms
            return math.isfinite(sum(norms))
        return math.isfinite(sum(self.norm(index, 2) for index in self._present))

    def read(self, index: int) -> Tensor:
        """Returns values of the parameter's dtype, which must not be changed."""
        if index in self.replacements:
            return self.replacements[index]

        def gather() -> Tensor:
            if not self.are_closed:
                self.close()
            about = self._edit(index), self._factor(index)
            if self._latest is None or self._latest[:2] != about:
                values = self.gather({index: 1})[index].to(self._weights.entries[index].dtype)
                self._latest = *about, values
            return self._latest[2]

        return self.retry(gather)

    def gather(self, factors: Mapping[int, float]) -> dict[int, Tensor]:
        """Returns new float32 tensors, each times its factor. The sums must be closed."""
        with unobserved(), torch.inference_mode(False):
            sums = {n: self._weights.new_float32(n) for n in factors}
            stored = [n for n in factors if not self.is_known_to_lack(n)]
            self._weights.read_attempt([(n, "gradient", sums[n]) for n in stored])
            for index, values in sums.items():
                edit = self._edit(index)
                if self.is_known_to_lack(index):
                    values.zero_()
                elif (edit.low, edit.high) != (-math.inf, math.inf):
                    values.clamp_(edit.low, edit.high)
                values.mul_(self._factor(index) * factors[index])
        return sums

    def replace(self, index: int, values: Tensor) -> None:
        self.drop(index)
        self.replacements[index] = values

    def drop(self, index: int) -> None:
        self.edits[index] = Edit(index, drops=True)
        self.replacements.pop(index, None)

    def scale(self, index: int, factor: float) -> None:
        edit = self._edit(index)
        if index in self.replacements:
            self.replacements[index].mul_(factor)
        elif not edit.drops and factor != 1:
            self.edits[index] = edit._replace(scale=edit.scale * factor)

    def clamp(self, index: int, low: float, high: float) -> bool:
        """Returns False, and does nothing, if no edit can say it."""
        if index in self.replacements or not low <= 0 <= high:
            return False
        self.close_for_all()
        edit, factor = self._edit(index), self._factor(index)
        if not 0 < factor < math.inf:
            return False
        if not edit.drops:
            low, high = max(edit.low, low / factor), min(edit.high, high / factor)
            self.edits[index] = edit._replace(low=low, high=high)
        return True

    def unscale(self, index: int, loss_scale: float) -> None:
        self.loss_scale = loss_scale
        if index in self.replacements and index not in self.unscaled:
            self.replacements[index].div_(loss_scale)
        self.unscaled.add(index)

    def loss_scale_of(self, index: int) -> float:
        """What the tensor's sum is larger by than the loop sees, apart from the items."""
        return self.loss_scale or 1 if index in self.unscaled else 1

    def listed_edits(self) -> list[Edit]:
        return sorted(self.edits.values())

    def mark_open(self) -> None:
        """The sums may change, or are gone."""
        self._items, self._norms, self._latest = None, {}, None

    def _edit(self, index: int) -> Edit:
        return self.edits.get(index) or Edit(index)

    def _factor(self, index: int) -> float:
        assert self._items is not None
        return self._edit(index).scale / self._items / self.loss_scale_of(index)
