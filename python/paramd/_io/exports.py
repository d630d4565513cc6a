"""What a new job is given, so that it can be exported after its trainers have gone."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from paramd import _native
from paramd._io.adapter import adapter_hints
from paramd._io.origin import Origin
from paramd._io.tokenizer import Given, Tokenizer, UnsavedError, files_of, guess
from paramd._model import huggingface
from paramd._model.layout import Layout

_logger = logging.getLogger("paramd")


def choose_tokenizer(
    layout: Layout, given: Given | None, origin: Origin, weights: Path | None
) -> Tokenizer:
    """The script's own comes first, then that of the checkpoint, and then a guess."""
    if given is not None:
        try:
            return Tokenizer(files_of(given))
        except UnsavedError as error:
            _logger.warning("the job gets no tokenizer for its exports, since %s", error)
            return Tokenizer(note=str(error))
    if origin.read_tokenizer and (inherited := Tokenizer(*origin.read_tokenizer())).files:
        return inherited
    return guess(layout.model, weights)


def export_files(layout: Layout, dtype: torch.dtype | None, tokenizer: Tokenizer) -> dict[str, str]:
    """Returns JobSpec.export_files, with the hints that client/export_plan.h describes."""
    hints = adapter_hints(layout)
    if layout.local_keys:
        # paramctl can export the job without a trainer. That must not pass for a whole model.
        notice = "This export lacks the following, which stay with the trainers:"
        files = {"INCOMPLETE.txt": "\n".join([notice, *layout.local_keys, ""])}
    else:
        files = huggingface.export_files(layout.model, dtype)
        hints = hints or _wrapper_hints(layout, dtype)
    hints = hints or {}
    if tokenizer.note:
        hints["tokenizer"] = {"is_guess": tokenizer.is_guess, "note": tokenizer.note}
    if hints or "config.json" in files:
        # A path that is not UTF-8 has surrogates, which JSON parsers refuse.
        text = json.dumps(hints, ensure_ascii=False)
        files[_native.EXPORT_HINTS] = text.encode(errors="replace").decode()
    return files


def warn_if_job_has_another(native: _native.Job, tokenizer: Tokenizer) -> None:
    """A job keeps the tokenizer that it was created with."""
    if native.created or not tokenizer.files:
        return
    with contextlib.suppress(
        _native.Error
    ):  # A damaged job may be attached in order to restore it.
        if native.read_tokenizer() not in ({}, tokenizer.files):
            _logger.warning(
                "job '%s' keeps the tokenizer that it was created with, which differs from this "
                "script's; job.export writes the script's, but paramctl export needs --tokenizer",
                native.name,
            )


def tokenizer_to_export(
    given: Given | None, attached_with: Given | None
) -> dict[str, bytes] | None:
    """Returns the files to write, or None for the job's own."""
    if given is not None:
        return files_of(given)
    if attached_with is None or attached_with is False:
        return None
    with contextlib.suppress(_native.Error):  # The job has the files, or says why it has none.
        return files_of(attached_with)
    return None


def tell(notes: Iterable[str]) -> None:
    for note in notes:
        _logger.warning("%s", note)


def _wrapper_hints(layout: Layout, dtype: torch.dtype | None) -> dict[str, Any] | None:
    inner = huggingface.Pretrained.inside(layout.model)
    if inner is None or not inner.prefix:
        return None
    aliases = [
        [name.removeprefix(inner.prefix) for name in entry.names if name.startswith(inner.prefix)]
        for entry in layout.entries
    ]
    omitted = huggingface.unexported_names(inner.model, filter(None, aliases))
    try:
        texts = huggingface.export_files(inner.model, dtype)
    except (TypeError, ValueError):  # A config that is not JSON must not prevent training.
        return None
    return {
        "prefix": inner.prefix,
        "omitted": sorted(inner.prefix + name for name in omitted),
        "texts": texts,
    }
