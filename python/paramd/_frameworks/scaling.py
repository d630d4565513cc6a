"""Loss scaling, where the shards unscale and tell of an overflow."""

from __future__ import annotations

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from paramd._frameworks.patching import replaced
from paramd._step.trainer_state import update_scale
from paramd.deepspeed._scaler import LossScaler


class ConfigScaler:
    """A DeepSpeed config's loss scaler, as much like a GradScaler as the frameworks need."""

    def __init__(self, scaler: LossScaler) -> None:
        self.scaler = scaler
        self.state_dict = scaler.state_dict
        self.load_state_dict = scaler.load_state_dict

    def get_scale(self) -> float:
        return self.scaler.scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self.scaler.scale


Scaler = GradScaler | ConfigScaler


def step_unscaling(optimizer: Optimizer, scaler: Scaler | None) -> None:
    """Steps an attached optimizer. `update_scaler` follows."""
    with replaced(optimizer, "grad_scale", scaler and scaler.get_scale()):
        optimizer.step()


def update_scaler(scaler: Scaler, overflowed: bool) -> None:
    if isinstance(scaler, ConfigScaler):
        scaler.scaler.update(overflowed)
    elif state := scaler.state_dict():
        update_scale(state, overflowed)
        scaler.load_state_dict(state)
