"""DeepSpeed's config files, read and applied without DeepSpeed. See docs/deepspeed-keys.md."""

from paramd.deepspeed._config import Config
from paramd.deepspeed._review import Finding
from paramd.deepspeed._scaler import LossScaler
from paramd.deepspeed._schedulers import Scheduler
from paramd.deepspeed._settings import Given, Settings

__all__ = ["Config", "Finding", "Given", "LossScaler", "Scheduler", "Settings"]
