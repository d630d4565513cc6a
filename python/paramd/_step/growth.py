"""Makes a job train what its optimizers have come to train since it was attached."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from paramd import _native
from paramd._model.gradients import Gradients
from paramd._model.layout import TRAINABLE_DTYPES, Entry, Layout, dtype_name, for_upload
from paramd._model.optimizers import Optimizers, spec_of
from paramd._native import Error, Phase


class Growth:
    """All ranks must grow alike, at the same step."""

    def __init__(
        self,
        layout: Layout,
        optimizers: Optimizers,
        gradients: Gradients,
        on_new_parameters: Callable[[], None],
    ) -> None:
        self._layout = layout
        self._optimizers = optimizers
        self._gradients = gradients
        self._weights = gradients.weights
        self._on_new_parameters = on_new_parameters
        self._watch()

    def _watch(self) -> None:
        self._members = self._layout.members()
        self._group_count = len(self._optimizers.groups.places())
        entries = self._layout.entries
        self._gradients.watch(
            index
            for index, entry in enumerate(entries)
            if id(entry.parameter) in self._members and entry.dtype in TRAINABLE_DTYPES
        )
        trained = {id(entry.parameter) for entry in entries if entry.group is not None}
        groups = self._optimizers.groups.param_groups
        self._frozen = [x for group in groups for x in group["params"] if id(x) not in trained]

    def _is_due(self) -> bool:
        return (
            any(each.requires_grad for each in self._frozen)
            or self._members != self._layout.members()
            or self._group_count != len(self._optimizers.groups.places())
        )

    def before_step(self) -> None:
        """Raises if the step would leave out a parameter that plain PyTorch updates."""
        if not self._gradients.any_sent():
            self.before_gradients()
        elif self._members != self._layout.members():
            raise _too_late("the optimizer's parameter groups have changed")
        for parameter in self._frozen:
            if parameter.grad is not None:
                raise _too_late(f"parameter '{self._name_of(parameter)}' was thawed")
        own, job = len(self._optimizers.groups.places()), self._weights.native.group_count
        if own < job:
            raise Error(
                f"job '{self._weights.native.name}' has {job} parameter groups by now, but the "
                f"optimizer has {own}; call add_param_group again, as when it had reached this step"
            )

    def before_gradients(self) -> None:
        if self._is_due():
            self._grow((), may_take_new=self._weights.native.phase is Phase.IDLE)

    def grow(self, also: Collection[Tensor]) -> None:
        """Comes between steps. The parameters in `also` are trained although they are frozen."""
        if self._gradients.any_sent():
            raise _too_late("a parameter group was added or loaded")
        self._grow(also, may_take_new=True)

    def _grow(self, also: Collection[Tensor], may_take_new: bool) -> None:
        layout, native, members = self._layout, self._weights.native, self._layout.members()
        if self._weights.follows_steps or self._weights.in_slots:
            raise Error(
                "a job that is trained in slots cannot begin to train more parameters; attach with "
                "requires_grad=True on all that will ever be trained, and freeze them afterwards"
            )
        wanted = set(map(id, also))
        entries = [
            self._as_trained(entry, members.get(id(entry.parameter)), id(entry.parameter) in wanted)
            for entry in layout.entries
        ]
        known = {id(entry.parameter) for entry in entries}
        groups = self._optimizers.groups.param_groups
        has_new = any(id(x) not in known and x.requires_grad for g in groups for x in g["params"])
        new = layout.new_entries(only_trained=True) if has_new else []
        if new and not may_take_new:
            raise Error(
                f"parameter '{new[0].name}' is new to the job; give it to the optimizer with "
                "add_param_group, and with requires_grad=True"
            )
        self._optimizers.settings()
        pairs = zip(layout.entries, entries, strict=True)
        for entry in [grown for entry, grown in pairs if grown.group != entry.group] + new:
            self._optimizers.check_can_begin(entry)
        native.grow(spec_of(layout, self._optimizers, entries + new))
        for entry, grown in zip(layout.entries, entries, strict=True):
            entry.group = grown.group
        layout.entries += new
        if new:
            fill_blanks(native, layout)
            layout.take_stock()
            with torch.inference_mode(False):
                self._weights.take_new_entries()
            self._on_new_parameters()
        self._weights.mark_current()
        self._watch()

    def _as_trained(self, entry: Entry, group: int | None, is_wanted: bool) -> Entry:
        if entry.group is not None and group != entry.group:
            raise Error(
                f"parameter '{entry.name}' has left its parameter group, which is fixed once it is "
                "trained; set its requires_grad=False, or change the group's options"
            )
        if group is None or not (entry.parameter.requires_grad or is_wanted):
            return entry
        if entry.dtype not in TRAINABLE_DTYPES:
            raise Error(
                f"parameter '{entry.name}' is {dtype_name(entry.dtype)}, but only float32, "
                "bfloat16 and float16 can be trained"
            )
        return dataclasses.replace(entry, group=group)

    def _name_of(self, parameter: Tensor) -> str:
        names = (name for name, x in self._layout.model.named_parameters() if x is parameter)
        return next(names, "outside the model")


def fill_blanks(native: _native.Job, layout: Layout) -> None:
    """Gives the job's blank tensors this trainer's values, unless another's come first.

    The parameters must not be lazy yet.
    """
    blank, count = native.read_state().blank_tensors, len(native.tensors)
    if blank == 0 or len(layout.entries) < count:
        return
    values: list[_native._TensorData] = [
        (index, "weight", for_upload(entry.parameter, entry.dtype))
        for index, entry in enumerate(layout.entries[-blank:], count - blank)
    ]
    native.write(_native.Contents(values, {}, [], fills_blanks=True))


def _too_late(deed: str) -> Error:
    return Error(
        f"{deed} after this step's first backward pass, but a job grows only between steps; make "
        "the change before that pass, or after optimizer.step()"
    )
