"""Finds the files of a ZeRO checkpoint, and refuses a set that is not whole or not understood."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paramd._io import zero_archive
from paramd._native import Error

_OPTIMIZER_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_UNREAD_LAYOUTS = {
    r"offloaded_tensors": "NVMe offload",
    r".*expert_.*_states\.pt": "expert parallelism",
    r"layer_.*_states\.pt": "pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_.*_states\.pt": "tensor or pipeline parallelism",
}


class File(NamedTuple):
    path: Path
    content: dict[str, Any]


def is_checkpoint(path: Path) -> bool:
    """A damaged checkpoint counts too, so that weights beside it are not loaded in its place."""
    return (path / "latest").is_file() or _has_states(path) or any(path.glob("global_step*/"))


def tagged_folder(path: Path) -> Path:
    """Returns the subfolder that the file `latest` names, or without that file `path` itself."""
    if _has_states(path) or not (path / "latest").is_file():
        return path
    try:
        tag = (path / "latest").read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise Error(
            f"cannot read {path / 'latest'}: {error.strerror}; give the global_step<N> folder"
        ) from None
    if "\0" in tag or not tag or not (path / tag).is_dir():
        raise Error(f"{path / 'latest'} names {tag!r}, but no ZeRO checkpoint is there")
    return path / tag


def folder_of(path: Path) -> Path:
    if _has_states(folder := tagged_folder(path)):
        return folder
    if folder == path:
        raise Error(
            f"cannot read {path / 'latest'}, which is absent; give the global_step<N> folder"
        )
    raise Error(f"{path / 'latest'} names {folder.name!r}, but no ZeRO checkpoint is there")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns the errors that an unexpected structure causes into one that names the file."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise Error(f"{path} is not laid out as ZeRO's checkpoints are: {error!r}") from None


class Files:
    """A checkpoint's folder. Creating it reads rank 0's two files, except for their tensors."""

    def __init__(self, path: Path) -> None:
        self.folder = folder_of(path)
        self._optimizer_paths = _optimizer_paths(self.folder)
        self.optimizer = self._load_optimizer(0)
        # The saved stage is an enum, whose pickle depends on Python's version.
        self.is_stage_3 = "fp32_flat_groups" in self.optimizer.content
        self.model = self._load_model(0)

    def optimizers(self) -> list[File]:
        """Loads every rank's optimizer file, in the order of the ranks."""
        return [self.optimizer, *map(self._load_optimizer, range(1, len(self._optimizer_paths)))]

    def models(self) -> list[File]:
        """Loads every rank's model file. Only stage 3 writes one for each rank."""
        files = [self.model, *map(self._load_model, range(1, len(self._optimizer_paths)))]
        for file in files[1:]:
            if file.content.get("global_steps") != self.model.content.get("global_steps"):
                raise Error(f"{file.path} and {self.model.path.name} are of different steps")
        return files

    def _load_optimizer(self, rank: int) -> File:
        path = self._optimizer_paths[rank]
        with blaming(path):
            content = zero_archive.load(path)["optimizer_state_dict"]
            counts = content["partition_count"]
            counts = set(counts) if isinstance(counts, list) else {counts}
            if len(counts) > 1 or "ds_zero_partition_groups" in content:
                raise _unread_layout(path, "expert parallelism")
            (count,), found = counts, len(self._optimizer_paths)
            if count > found:
                raise _missing_rank(path, found)
            if count < found:
                raise Error(f"{path} is one of {count} parts, but there are files of {found} ranks")
        return File(path, content)

    def _load_model(self, rank: int) -> File:
        prefix = f"zero_pp_rank_{rank}_" if self.is_stage_3 else ""
        path = self.folder / f"{prefix}mp_rank_00_model_states.pt"
        with blaming(path):
            content = dict(zero_archive.load(path))
            degrees = content.get("checkpoint_parallel_dimensions", {}).values()
            if max([content.get("mp_world_size", 1), *degrees]) > 1:
                raise _unread_layout(path, "tensor or pipeline parallelism")
        return File(path, content)


def _has_states(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt"))


def _optimizer_paths(folder: Path) -> list[Path]:
    paths: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        for pattern, layout in _UNREAD_LAYOUTS.items():
            if re.fullmatch(pattern, path.name):
                raise _unread_layout(path, layout)
        match = _OPTIMIZER_FILE.fullmatch(path.name)
        if match and (other := paths.setdefault(int(match[2]), path)) != path:
            raise Error(f"{path} and {other.name} are of different runs")
    if not paths:
        raise Error(
            f"{folder} has no zero_pp_rank_0_mp_rank_00_optim_states.pt, which holds the weights "
            "of stages 1 to 3; checkpoints of stage 0 are not read"
        )
    for rank in range(len(paths)):
        if rank not in paths:
            raise _missing_rank(paths[max(paths)], rank)
    return [paths[rank] for rank in range(len(paths))]


def _missing_rank(sibling: Path, rank: int) -> Error:
    name = re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", sibling.name)
    return Error(f"{sibling.with_name(name)} is missing; gather every rank's files in one folder")


def _unread_layout(path: Path, layout: str) -> Error:
    return Error(f"{path} belongs to a checkpoint with {layout}, which paramd does not read")
