"""What checkpoints of all formats hold, and how that is matched to a model.

Tensors are matched by name, so their order and their groups may differ. A tensor that is now frozen
loses its moments. One that the model lacks is an error if it was trained, and a warning if it was
frozen. One that is tied on only one side is an error, unless the model has separate frozen copies.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paramd._io.origin import Origin
from paramd._model.buffers import Buffers
from paramd._model.layout import OUTSIDE, Entry, Layout, dtype_name
from paramd._model.optimizers import Optimizers
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _Part

_logger = logging.getLogger("paramd")


@dataclasses.dataclass(eq=False)
class SavedTensor:
    names: list[str]
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_trained: bool
    # Each function reads one whole array: the "weight", or one of the optimizer's.
    parts: dict[_Part, Callable[[], Tensor]]
    steps: int = 0
    updated_by_trainers: bool = False


@dataclasses.dataclass
class Checkpoint:
    path: Path
    step: int
    tensors: Sequence[SavedTensor]
    buffers: Mapping[str, Callable[[], Tensor]]
    omits_frozen: bool = False
    buffers_may_resize: bool = False

    def fill(self, origin: Origin, layout: Layout, optimizers: Optimizers | None) -> None:
        """Points `origin` at the saved values. Only the buffers are read at once.

        A tensor that was frozen and is now trained keeps the moments that `origin` has for it.
        """
        in_trainers = optimizers.run_in_trainers() if optimizers else set()
        if optimizers is not None:
            origin.step = self.step
            origin.tensor_steps = origin.tensor_steps or [0] * len(layout.entries)
        unfrozen = []
        for index, saved in self._match(origin, layout).items():
            origin.values[index, "weight"] = saved.parts["weight"]
            if layout.entries[index].group is None or optimizers is None:
                continue
            if saved.is_trained:
                if saved.updated_by_trainers != (layout.entries[index].group in in_trainers):
                    raise Error(f"{self.path} has another optimizer's state for '{saved.names[0]}'")
                for part in ("first_moment", "second_moment", "state"):
                    origin.values.pop((index, part), None)
                origin.values.update({(index, part): read for part, read in saved.parts.items()})
                origin.tensor_steps[index] = saved.steps
            else:
                unfrozen.append(saved.names[0])
        if unfrozen:
            _logger.warning(
                "%s has no optimizer state for %d tensors that were frozen, such as '%s'",
                self.path,
                len(unfrozen),
                unfrozen[0],
            )
        self._fill_buffers(origin, layout)

    def _match(self, origin: Origin, layout: Layout) -> dict[int, SavedTensor]:
        by_name = {name: saved for saved in self.tensors for name in saved.names}
        # A hook may have given a parameter another key in the state dict.
        own_names = {id(parameter): name for name, parameter in layout.model.named_parameters()}
        matches: dict[int, SavedTensor] = {}
        users: dict[SavedTensor, Entry] = {}
        for index, entry in enumerate(layout.entries):
            names = [*entry.names, own_names.get(id(entry.parameter), entry.name)]
            found = list(dict.fromkeys(by_name[name] for name in names if name in by_name))
            if not found:
                self._check_may_be_absent(entry, has_values=(index, "weight") in origin.values)
                continue
            if len(found) > 1:
                raise Error(
                    f"'{found[0].names[0]}' and '{found[1].names[0]}' are tied in the model, but "
                    f"separate in {self.path}"
                )
            saved = matches[index] = found[0]
            self._check_fits(entry.name, saved.shape, saved.dtype, entry.parameter)
            other = users.setdefault(saved, entry)
            if other is not entry and (entry.group, other.group) != (None, None):
                raise Error(
                    f"'{other.name}' and '{entry.name}' are separate in the model, but tied in "
                    f"{self.path}"
                )
        self._report_unused([saved for saved in self.tensors if saved not in users], layout)
        return matches

    def _check_may_be_absent(self, entry: Entry, has_values: bool) -> None:
        missing = f"{self.path} has no tensor '{entry.name}'"
        if not self.omits_frozen:
            raise Error(missing)
        if entry.parameter.requires_grad:
            raise Error(f"{missing}; it leaves out frozen ones, but this one is not frozen")
        if not has_values:
            raise Error(f"{missing}; it leaves out frozen ones, so the model must have the values")

    def _check_fits(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
    ) -> None:
        if shape != like.shape:
            raise Error(
                f"'{name}' has shape {shape} in {self.path}, but {tuple(like.shape)} in the model"
            )
        if dtype != like.dtype and not (dtype.is_floating_point and like.is_floating_point()):
            raise Error(
                f"'{name}' is {dtype_name(dtype)} in {self.path}, but {dtype_name(like.dtype)} in "
                "the model"
            )

    def _report_unused(self, unused: list[SavedTensor], layout: Layout) -> None:
        for saved in unused:
            is_outside = saved.names[0].startswith(OUTSIDE) and layout.groups is None
            if saved.is_trained and not is_outside:
                raise Error(f"{self.path} has trained '{saved.names[0]}', which the model lacks")
        known = {*layout.local_keys, *layout.buffers()}
        if names := [saved.names[0] for saved in unused if known.isdisjoint(saved.names)]:
            _logger.warning(
                "the model does not use %d tensors of %s, such as '%s'",
                len(names),
                self.path,
                names[0],
            )

    def _fill_buffers(self, origin: Origin, layout: Layout) -> None:
        present = dict(Buffers(layout).items())
        for key in layout.buffers():
            own = present.get(key)
            if key in self.buffers:
                values = self.buffers[key]()
                if own is not None:
                    shape = own.shape if self.buffers_may_resize else values.shape
                    self._check_fits(key, tuple(shape), values.dtype, own)
                    values = values.to(own.dtype)
                origin.buffers[key] = values
            elif own is not None:
                raise Error(f"{self.path} has no buffer '{key}'")
