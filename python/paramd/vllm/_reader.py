"""Reads a job as the checkpoint of a served model, one layer at a time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from paramd import _native
from paramd._native import Error
from paramd._tensors.device import Device
from paramd.vllm._architecture import Architecture
from paramd.vllm._sources import Source


class CheckpointReader:
    """Creating it checks that the job fits the architecture, and reads no weight.

    It does not hold the job, because its hold would queue behind a step that waits for the hold of
    another of the server's workers. Whoever asks the workers to read holds the job for all of them.
    """

    def __init__(
        self,
        native: _native.Job,
        architecture: Architecture | None,
        sources: dict[str, Source] | None,
    ) -> None:
        self._native, self._architecture = native, architecture
        self._host = Device(torch.device("cpu")).native
        tensors = _native.describe_tensors(native)
        buffers = native.read_state().buffers
        self._indices = {name: n for n, each in enumerate(tensors) for name in each["names"]}
        shapes = {name: tuple(tensors[n]["shape"]) for name, n in self._indices.items()}
        shapes |= {name: tuple(buffer.shape) for name, buffer in buffers.items()}
        if sources is None:
            sources = self._own_names(tensors, keeps_tied=architecture is not None)
            sources |= {name: Source(name) for name in buffers}
        if architecture is not None:
            self._check_fits(sources, shapes, architecture)
            sources = {names[0]: sources[names[0]] for names in architecture.weights}
        self._layers: dict[str, dict[str, Source]] = defaultdict(dict)
        for key, source in sources.items():
            self._layers[_layer_of(key)][key] = source

    def read(self, step: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Yields copies on `device`, or raises if the job is not at `step` from first to last.

        The copies keep the job's dtypes, and merged ones are float32. So a loader rounds each only
        once, to the dtype of the parameter that it fills.
        """
        # This call brings the reader's view of the job up to date, so it comes first.
        state = self._native.read_state()
        position, buffers = self._native.position, state.buffers
        if state.step != step:
            raise Error(f"job '{self._native.name}' is at step {state.step}, not {step}")

        def fetch(name: str) -> Tensor:
            if name in buffers:
                return buffers[name].to(device)
            # A frozen weight may be the shards' own memory, which a loader must not keep or change.
            return self._native.fetch(self._indices[name], self._host, None).to(device, copy=True)

        def merged(source: Source) -> Tensor:
            weight = fetch(source.name)
            for a, b, scale, is_transposed in source.adapters:
                weight = weight.float()
                (weight.T if is_transposed else weight).addmm_(
                    fetch(b).float(), fetch(a).float(), alpha=scale
                )
            return weight

        for sources in self._layers.values():
            layer = {key: merged(source) for key, source in sources.items()}
            if self._native.position != position or self._native.step != step:
                raise Error(f"job '{self._native.name}' changed while step {step} was being read")
            if self._architecture is not None:
                layer = self._architecture.as_in_checkpoints(layer)
            while layer:
                yield (key := next(iter(layer))), layer.pop(key)

    def _own_names(self, tensors: list[_native._JobTensor], keeps_tied: bool) -> dict[str, Source]:
        sources = {
            name: Source(tensor["names"][0])
            for tensor in tensors
            for name in tensor["names"]
            if not tensor["is_extra"] and (keeps_tied or name not in tensor["unexported_names"])
        }
        if any(re.search(r"^base_model\.model\.|\.base_layer\.", name) for name in sources):
            raise Error(
                f"job '{self._native.name}' has PEFT's adapters, whose settings only its model "
                "knows; give pull() the job that paramd.attach returned, and not its name"
            )
        return sources

    def _check_fits(
        self, sources: dict[str, Source], shapes: dict[str, tuple[int, ...]], served: Architecture
    ) -> None:
        def misfit(reason: str) -> Error:
            return Error(f"job '{self._native.name}' does not fit the served model: {reason}")

        for key, shape in served.shapes.items():
            if key not in sources:
                raise misfit(f"it lacks '{key}'")
            if (found := shapes.get(sources[key].name)) != shape:
                raise misfit(f"'{key}' has shape {found} in the job, and {shape} in the server")
        if unknown := sources.keys() - served.shapes.keys():
            raise misfit(f"the server has no '{min(unknown)}'")
        for first, *others in served.weights:
            for other in others:
                if sources[other] != sources[first]:
                    raise misfit(f"the server ties '{other}' to '{first}', but the job does not")


def _layer_of(key: str) -> str:
    """A checkpoint may join several weights into one, but only within a numbered layer."""
    numbered = re.match(r".*?\.\d+\.", key)
    return numbered[0] if numbered else key.rpartition(".")[0]
