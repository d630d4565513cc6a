"""Keeps a folder of save_state whole, whenever a rank is killed.

Rank 0 writes into a subfolder, renames that when it is complete, and then moves the files up. The
next save or load finishes a move that was cut short. The other ranks write only their generators'
states. Rank 0 cannot wait for them, as it may save alone, so they keep a copy for each step.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate import accelerator as plain_module

from paramd._frameworks.patching import replaced
from paramd._io import snapshot

UNFINISHED = ".paramd-saving"
_FINISHED = ".paramd-saved"
_GENERATORS = ".paramd-generators"
_GENERATORS_KEPT = 2  # For the save under way, and the one that it replaces.


@contextlib.contextmanager
def saving_whole(accelerator: Any, step: int) -> Iterator[list[Path]]:
    """Around the plain save_state. The list gets the folder, once that has chosen it."""
    folders: list[Path] = []
    is_main, project = accelerator.is_main_process, accelerator.project_configuration

    def begin(_models: Any, _weights: Any, folder: str) -> None:
        folders.append(Path(folder))
        if is_main:
            _finish_move(folders[0])
            _remove(folders[0] / UNFINISHED)
            (folders[0] / UNFINISHED).mkdir()

    def redirected(function: Callable[..., Any], position: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            staging = folders[0] / UNFINISHED
            folder = staging if isinstance(args[position], Path) else str(staging)
            return function(*args[:position], folder, *args[position + 1 :], **kwargs)

        return call if is_main else function

    hooks = {key: redirected(x, 2) for key, x in accelerator._save_model_state_pre_hook.items()}
    with contextlib.ExitStack() as stack:
        hooks = {"paramd's folder": begin, **hooks}
        stack.enter_context(replaced(accelerator, "_save_model_state_pre_hook", hooks))
        # Accelerate would delete old checkpoints before it writes the new one.
        stack.enter_context(replaced(project, "total_limit", None))
        for name, position in (("save_accelerator_state", 0), ("save_custom_state", 1)):
            function = redirected(getattr(plain_module, name), position)
            stack.enter_context(replaced(plain_module, name, function))
        yield folders
    [folder] = folders
    if not is_main:
        _keep_generators_file(folder, accelerator.process_index, step)
        return
    (folder / UNFINISHED).rename(folder / _FINISHED)
    _finish_move(folder)
    if project.automatic_checkpoint_naming and project.total_limit is not None:
        others = [each for each in _numbered(folder.parent) if each != folder]
        for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
            shutil.rmtree(old)


def tidy_before_loading(accelerator: Any, input_dir: str | None) -> None:
    """For rank 0. Without `input_dir`, load_state takes the newest folder, which must be whole."""
    if input_dir is not None:
        _finish_move(Path(input_dir).expanduser())
    elif accelerator.project_configuration.automatic_checkpoint_naming:
        for folder in _numbered(Path(accelerator.project_dir, "checkpoints")):
            _finish_move(folder)
            is_unfinished = (folder / UNFINISHED).exists() or not any(folder.iterdir())
            if is_unfinished and not any(folder.glob("random_states_0.*")):
                shutil.rmtree(folder)


def restore_generators_file(accelerator: Any, folder: Path, step: int) -> None:
    """This rank may have overwritten it for a save that rank 0 did not finish."""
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
    """Automatically named checkpoints, oldest first."""
    folders = [x for x in parent.glob("*") if re.fullmatch(r"checkpoint_\d+", x.name)]
    return sorted(folders, key=lambda each: int(each.name.partition("_")[2]))


def _finish_move(folder: Path) -> None:
    if (folder / _FINISHED).is_dir():
        (folder / "latest").unlink(missing_ok=True)  # It would lead to DeepSpeed's files.
        _merge(folder / _FINISHED, folder)


def _merge(source: Path, target: Path) -> None:
    """Files that only `target` has stay, as if the save had written there, except in a snapshot."""
    for entry in list(source.iterdir()):
        place = target / entry.name
        if entry.is_dir() and place.is_dir() and entry.name != snapshot.SUBFOLDER:
            _merge(entry, place)
        else:
            _remove(place)
            entry.replace(place)
    source.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
