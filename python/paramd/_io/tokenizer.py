"""Finds the tokenizer that a job carries for its exports, without downloading anything."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import nn

from paramd import _native
from paramd._model.huggingface import Pretrained
from paramd._native import Error

# A fast tokenizer saves how its latest call was truncated and padded, just before its tokens.
_LATEST_CALL = re.compile(rb'"truncation": .{0,400}?"padding": .{0,400}?"added_tokens"', re.DOTALL)
_NO_CALL = b'"truncation": null,\n  "padding": null,\n  "added_tokens"'


class Saveable(Protocol):
    def save_pretrained(self, save_directory: str, /) -> Any: ...


# A tokenizer or processor, the folder of one, or False for none.
Given = Saveable | str | os.PathLike[str] | Literal[False]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """client/export_tokenizer.h explains the fields."""

    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    is_guess: bool = False
    note: str = ""


def is_saveable(candidate: object) -> bool:
    return callable(getattr(candidate, "save_pretrained", None))


def files_of(given: Given) -> dict[str, bytes]:
    if given is False:
        return {}
    if isinstance(given, str | os.PathLike):
        return _native.read_tokenizer_folder(Path(given))
    if not is_saveable(given) or isinstance(given, nn.Module):
        raise TypeError(
            "tokenizer must be a tokenizer, a processor, the folder of one, or False, not "
            + type(given).__name__
        )
    with tempfile.TemporaryDirectory(prefix="paramd-tokenizer-") as folder:
        try:
            given.save_pretrained(folder)
        except Exception as error:
            raise UnsavedError(f"{type(given).__name__} could not be saved: {error!r}") from error
        saved = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
        files = {
            str(path): Path(folder, path).read_bytes()
            for path in saved
            if not any(part.startswith(".") for part in path.parts)
        }
    if (text := files.get("tokenizer.json")) is not None:
        files["tokenizer.json"] = _LATEST_CALL.sub(_NO_CALL, text[:1024], 1) + text[1024:]
    return files


class UnsavedError(Error):
    """The tokenizer's own save_pretrained failed, which is no reason to refuse training."""


def kept_by(model: nn.Module) -> Given | None:
    """Returns the tokenizer that a wrapper, such as a LightningModule, has as an attribute."""
    kept = (vars(model).get(name) for name in ("processor", "tokenizer"))
    return next(filter(is_saveable, kept), None)


def guess(model: nn.Module, weights: Path | None) -> Tokenizer:
    """Takes the tokenizer beside the files that the model was loaded from, if it still fits."""
    if (pretrained := Pretrained.inside(model)) is None:
        return Tokenizer()
    config = pretrained.model.config
    name = str(config.name_or_path or "")
    places = {} if weights is None else {str(weights): weights}
    if name and (folder := _folder_of(name)) is not None:
        places[name if os.path.isdir(name) else f"{name}@{folder.name[:8]}"] = folder
    note = f"none was found beside '{name}'" if name else "the model was not loaded with one"
    for label, place in places.items():
        try:
            files = _native.read_tokenizer_folder(place)
        except Error:
            continue
        if difference := _vocabulary_difference(config, place):
            return Tokenizer(note=f"the one of '{label}' may not fit: {difference}")
        return Tokenizer(files, is_guess=True, note=f"'{label}'")
    return Tokenizer(note=note)


def is_resized(config: Any) -> bool:
    """Whether the vocabulary is known to differ from that of the pretrained model."""
    folder = _folder_of(str(config.name_or_path))
    saved = None if folder is None else _saved_config(config, folder)
    return saved is not None and _vocabulary_size(saved) != _vocabulary_size(config)


def _folder_of(name: str) -> Path | None:
    """A model does not record its revision, so this takes the Hub cache's main, or its only one."""
    from huggingface_hub import constants, try_to_load_from_cache

    if os.path.isdir(name):
        return Path(name)
    try:
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
        repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        (only,) = (repository / "snapshots").iterdir()
    except (OSError, ValueError):
        return None
    return only


def _saved_config(config: Any, folder: Path) -> Any:
    """The model's own class fills in the defaults, so no other code is loaded."""
    try:
        return type(config).from_dict(json.loads((folder / "config.json").read_bytes()))
    except Exception:  # Each class checks its fields in its own way.
        return None


def _vocabulary_size(config: Any) -> int | None:
    try:
        return getattr(config.get_text_config(), "vocab_size", None)
    except ValueError:  # It has several text models.
        return getattr(config, "vocab_size", None)


def _vocabulary_difference(config: Any, folder: Path) -> str | None:
    if (saved := _saved_config(config, folder)) is None:
        return "it has no config.json to compare the vocabulary with"
    before, now = _vocabulary_size(saved), _vocabulary_size(config)
    return None if before == now else f"the vocabulary was resized from {before} to {now}"
