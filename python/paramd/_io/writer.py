"""Replaces a job's weights between steps, and brings this trainer up to date with the change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from paramd import _native
from paramd._io.origin import Origin
from paramd._model.buffers import same_bits
from paramd._model.gradients import Gradients
from paramd._model.layout import Layout, for_upload, host_copy
from paramd._model.modules import load_plainly
from paramd._step.recovery import Recovery
from paramd._step.trainer_state import TrainerState


class Writer:
    def __init__(
        self, layout: Layout, gradients: Gradients, recovery: Recovery, trainer_state: TrainerState
    ) -> None:
        self._layout = layout
        self._gradients = gradients
        self._weights = gradients.weights
        self._buffers = gradients.weights.buffers
        self._native = gradients.weights.native
        self._recovery = recovery
        self._trainer_state = trainer_state

    def load(self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool) -> Any:
        """Lets the module load as usual, hooks and checks included, then writes what it copied."""
        self._layout.check_none_has_left()
        self._weights.finish_any_owed_step()
        self._recovery.catch_up()
        before = {key: (buffer.clone(), _version(buffer)) for key, buffer in self._buffers.items()}
        try:
            with self._weights.loading() as loaded:
                result = load_plainly(module, state_dict, strict)
            entries = self._layout.entries
            tensors: list[_native._TensorData] = [
                (index, "weight", for_upload(values, entries[index].dtype))
                for index, values in loaded.items()
            ]
            buffers = {
                key: host_copy(buffer)
                for key, buffer in self._buffers.items()
                if key not in before
                or _version(buffer) != before[key][1]
                or not same_bits(buffer, before[key][0])
            }
            if tensors or buffers:
                self.write(_native.Contents(tensors, buffers, []))
            self._weights.writes.drop(loaded)
        except BaseException:
            self._buffers.assign({key: values for key, (values, _) in before.items()})
            raise
        self._buffers.mark_committed(buffers)
        if self._trainer_state.extra:
            self._trainer_state.extra.note_loaded(module, state_dict)
        return result

    def write(self, contents: _native.Contents) -> None:
        self._recovery.catch_up()
        self._native.write(contents)
        self._after_own_change()

    def write_from(self, origin: Origin) -> None:
        """Writes the origin's weights in batches, then its buffers. It may read the model."""
        try:
            for batch in origin.batches(self._layout):
                self._recovery.catch_up()
                self._native.write(_native.Contents(batch, {}, []))
                self._weights.mark_current()
                self._weights.writes.drop(index for index, _, _ in batch)
        finally:
            self._invalidate()  # This visits every parameter, so it is done once.
        if origin.buffers:
            self.write(_native.Contents([], origin.buffers, []))
            self._buffers.load(origin.buffers)

    def restore(self, name: str, weights_only: bool) -> _native._SnapshotInfo:
        self._weights.finish_any_owed_step()
        snapshot = self._native.restore(name, weights_only)
        self._weights.writes.drop()
        self._after_own_change()
        state = self._native.read_state()
        self._buffers.load(state.buffers)
        if not weights_only and not self._weights.in_slots:
            self._recovery.load(state)
        return snapshot

    def _after_own_change(self) -> None:
        self._weights.mark_current()
        self._invalidate()

    def _invalidate(self) -> None:
        self._weights.is_written_since_step = True
        self._weights.invalidate()
        self._gradients.give_up()


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else buffer._version
