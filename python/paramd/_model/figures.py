"""What a trainer tells of its step for display, in paramctl. No result depends on any of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _native

_ENDLESS = 10**9  # So many steps mean that the run has no planned end.


class Figures:
    def __init__(self) -> None:
        self.output_dir = ""
        self._given_dir: str | os.PathLike[str] | None = None
        self.steps_left: float = 0  # The open step is one of them. 0 means unknown.
        self._is_paused = False
        self.clear()

    def clear(self) -> None:
        self._samples = self._tokens = 0
        self._losses: list[Tensor | float] = []
        self._outermost: nn.Module | None = None

    def show_output_dir(self, path: str | os.PathLike[str] | None) -> None:
        """A relative path is resolved once, since the script may change its directory later."""
        if path and path != self._given_dir:
            self._given_dir, self.output_dir = path, shown_path(path) or ""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Surrounds work that has been counted already."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def add_loss(self, loss: Tensor | float) -> None:
        if self._is_paused:
            return
        if not isinstance(loss, Tensor):
            self._losses.append(float(loss))
        elif loss.is_floating_point() and not loss.is_meta:
            # Reading the number now would make the loop wait for its GPU.
            self._losses.append(loss.detach().sum())

    def count_call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Hears of the calls of the model and of its parts. Only the step's first module counts."""
        is_recomputed = torch._C._current_graph_task_id() != -1
        if self._is_paused or is_recomputed or not torch.is_grad_enabled():
            return
        if self._outermost is not None and self._outermost is not module:
            return
        inputs = (kwargs.get("input_ids"), *args, *kwargs.values())
        batch = next((x for x in inputs if type(x) is Tensor and x.ndim and not x.is_nested), None)
        if batch is None:
            return
        self._outermost = module
        self._samples += len(batch) if batch.ndim > 1 else 1
        if batch.ndim == 2 and batch.dtype in (torch.int64, torch.int32):
            self._tokens += batch.numel()

    def report(self, step: int) -> _native.SlotFigures:
        """`step` is the count of finished steps."""
        return _native.SlotFigures(
            samples=self._samples,
            tokens=self._tokens,
            loss=sum(map(float, self._losses)) if self._losses else None,
            final_step=step + int(self.steps_left) if 0 < self.steps_left < _ENDLESS else 0,
            output_dir=self.output_dir,
        )


def shown_path(path: str | os.PathLike[str] | None) -> str | None:
    if not path:
        return None
    if "://" not in os.fspath(path):
        with contextlib.suppress(FileNotFoundError):  # The working directory may be gone.
            path = os.path.abspath(path)
    return os.fsencode(path).decode(errors="replace")
