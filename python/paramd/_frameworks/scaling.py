"""Loss scalers. The shards unscale the gradients, and report an overflow."""

from __future__ import annotations

from torch import Tensor
from torch.amp import GradScaler

from paramd._step.trainer_state import update_scale
from paramd.deepspeed._scaler import LossScaler
from paramd.deepspeed._settings import Settings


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


def scaler_of(settings: Settings) -> ConfigScaler | None:
    scaler = settings.loss_scaler()
    return None if scaler is None else ConfigScaler(scaler)


def update_scaler(scaler: Scaler, overflowed: bool) -> None:
    if isinstance(scaler, ConfigScaler):
        scaler.scaler.update(overflowed)
    elif state := scaler.state_dict():
        update_scale(state, overflowed)
        scaler.load_state_dict(state)
