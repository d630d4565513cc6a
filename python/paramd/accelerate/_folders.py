"""Chooses the folders of save_state, and keeps them whole whenever a rank is killed.

The ranks but rank 0 write only their generators' states. Rank 0 cannot wait for them, as it may
save alone, so they keep a copy for each step.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paramd._frameworks import folders
from paramd._upstream.patching import replaced

_GENERATORS = ".paramd-generators"
_GENERATORS_KEPT = 2  # One is for the save under way, and one for the save that it replaces.


def folder_to_save(accelerator: Any, output_dir: Any) -> Path:
    """Chooses the folder as Accelerate does."""
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        return Path(output_dir)
    number = accelerator.save_iteration
    if (folder := Path(accelerator.project_dir, "checkpoints", f"checkpoint_{number}")).exists():
        raise ValueError(f"{folder} already exists; set project_configuration.iteration past it")
    accelerator.wait_for_everyone()
    return folder


@contextlib.contextmanager
def saving_whole(accelerator: Any, folder: Path, step: int) -> Iterator[Path]:
    """Gives the path that this rank's plain save_state is to write into."""
    is_main, project = accelerator.is_main_process, accelerator.project_configuration
    # Accelerate would choose a folder itself, and delete old checkpoints before this one is whole.
    with (
        replaced(project, "automatic_checkpoint_naming", False),
        folders.saving_whole(folder) if is_main else contextlib.nullcontext(folder) as into,
    ):
        yield into
    if not is_main:
        _keep_generators_file(folder, accelerator.process_index, step)
        return
    if project.automatic_checkpoint_naming and project.total_limit is not None:
        others = [each for each in _numbered(folder.parent) if each != folder]
        for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
            shutil.rmtree(old)


def folder_to_load(accelerator: Any, input_dir: Any) -> Path:
    """Tidies up after a killed save, and chooses the folder as Accelerate does. Rank 0 calls it."""
    if input_dir is not None:
        if not (folder := Path(input_dir).expanduser()).is_dir():
            raise ValueError(f"the checkpoint folder {folder} does not exist")
        folders.finish_move(folder)
        return folder
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("load_state needs input_dir, or automatic_checkpoint_naming")
    parent = Path(accelerator.project_dir, "checkpoints")
    for folder in _numbered(parent):
        folders.finish_move(folder)
        is_unfinished = (folder / folders.UNFINISHED).exists() or not any(folder.iterdir())
        if is_unfinished and not any(folder.glob("random_states_0.*")):
            shutil.rmtree(folder)
    return sorted(parent.iterdir(), key=_number_of)[-1]


def restore_generators_file(accelerator: Any, folder: Path, step: int) -> None:
    """Puts back this rank's file, if it was overwritten for a save that rank 0 did not finish."""
    rank = accelerator.process_index
    file, kept = folder / f"random_states_{rank}.pkl", folder / _GENERATORS / f"{rank}-{step}"
    if kept.is_file() and not (file.is_file() and file.read_bytes() == kept.read_bytes()):
        shutil.copyfile(kept, file)


def _keep_generators_file(folder: Path, rank: int, step: int) -> None:
    copies = folder / _GENERATORS
    copies.mkdir(exist_ok=True)
    unfinished = shutil.copyfile(folder / f"random_states_{rank}.pkl", copies / f".{rank}")
    newest = unfinished.replace(copies / f"{rank}-{step}")
    by_age = sorted(copies.glob(f"{rank}-*"), key=lambda x: (x == newest, x.stat().st_mtime_ns))
    for old in by_age[:-_GENERATORS_KEPT]:
        old.unlink()


def _numbered(parent: Path) -> list[Path]:
    """Returns the automatically named checkpoints, oldest first."""
    found = [x for x in parent.glob("*") if re.fullmatch(r"checkpoint_\d+", x.name)]
    return sorted(found, key=_number_of)


def _number_of(folder: Path) -> int:
    return int(re.findall(r"\d+", folder.name)[0])
