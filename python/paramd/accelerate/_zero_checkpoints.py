"""load_state, for a folder that Accelerate saved under DeepSpeed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper

from paramd._frameworks.patching import replaced
from paramd._frameworks.ranks import on_first_rank
from paramd._frameworks.rates import set_deepspeed_rates
from paramd._frameworks.residence import move_in_to_loop
from paramd._frameworks.scaling import ConfigScaler
from paramd._io import zero
from paramd._native import Error
from paramd.accelerate._loop_optimizer import LoopOptimizer


def find(accelerator: Any, input_dir: str | None) -> Path | None:
    """The folder that load_state would read, if DeepSpeed was the last to save there."""
    if input_dir is not None:
        folder = Path(input_dir).expanduser()
    elif accelerator.project_configuration.automatic_checkpoint_naming:
        saved = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_[0-9]*")
        newest = max(saved, key=lambda x: int(re.findall(r"\d+", x.name)[0]), default=None)
        if newest is None:
            return None
        folder = newest
    else:
        return None
    latest, optimizer = folder / "latest", folder / "optimizer.bin"
    is_newest = latest.is_file() and not (
        optimizer.is_file() and optimizer.stat().st_mtime_ns >= latest.stat().st_mtime_ns
    )
    return folder if is_newest else None


@contextlib.contextmanager
def loading(
    accelerator: Any, folder: Path, options_of: Callable[[LoopOptimizer], dict[str, Any]]
) -> Iterator[None]:
    """Around the plain load_state, which then reads only what DeepSpeed's engine did not hold."""
    optimizers: list[LoopOptimizer] = accelerator._sharded_optimizers()
    if len(optimizers) != 1 or len(accelerator._models) != 1:
        raise Error(
            f"{folder} is a checkpoint of DeepSpeed, and load_state reads one only for a single "
            "prepared model and its optimizer"
        )
    [optimizer], [model] = optimizers, accelerator._models
    progress, before = on_first_rank(lambda: zero.progress(folder)), optimizer.residence
    assert before is not None
    options = options_of(optimizer) | {"weights": folder}
    optimizer.go_on_in(move_in_to_loop(model, optimizer.optimizer, **options))
    before.retire()
    _follow(optimizer, progress, folder)

    own = [x for x in accelerator._schedulers if not isinstance(x, DeepSpeedSchedulerWrapper)]
    shown = {"_models": [], "_optimizers": [], "_schedulers": own, "scaler": None}
    with contextlib.ExitStack() as stack:
        for name, value in shown.items():
            stack.enter_context(replaced(accelerator, name, value))
        yield
    accelerator.step = on_first_rank(lambda: accelerator.step)


def _follow(optimizer: LoopOptimizer, progress: zero.Progress, folder: Path) -> None:
    schedule = optimizer.schedule
    if hasattr(schedule, "seek"):
        schedule.seek(progress.global_steps - progress.skipped_steps)
    else:
        if schedule is not None:
            if not progress.lr_scheduler:
                raise Error(f"{folder} has no state for a {type(schedule).__name__}")
            schedule.load_state_dict(progress.lr_scheduler)
        set_deepspeed_rates(optimizer, progress.rates, folder)
    if isinstance(optimizer.scaler, ConfigScaler) and progress.loss_scaler is not None:
        optimizer.scaler.scaler.load_deepspeed_state(progress.loss_scaler)
