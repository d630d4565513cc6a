"""The weight-transfer engine that runs in each of vLLM's workers. `pull` drives it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from paramd import _native
from paramd._native import Error
from paramd.vllm._architecture import Architecture
from paramd.vllm._reader import CheckpointReader
from paramd.vllm._server import unfinished_update
from paramd.vllm._sources import Source

_logger = init_logger("vllm.paramd")  # vLLM shows only the loggers under its own name.


@dataclasses.dataclass
class JobInfo:
    """It has no credentials, since it comes over HTTP. A worker reads $PARAMD_CREDENTIALS."""

    job: str
    address: str  # The worker's own $PARAMD_ADDRESS wins.
    timeout: float
    sources: dict[str, list[Any]] | None = None


@dataclasses.dataclass
class StepInfo:
    step: int


class PullEngine(WeightTransferEngine):  # type: ignore[misc]
    """Is attached to a job only from `init_transfer_engine` until it has read one step.

    So a server never keeps a job from being deleted, and outlives any restart of the cluster. It
    reads frozen weights each time, because vLLM refuses an update that leaves a weight out.
    """

    init_info_cls = JobInfo
    update_info_cls = StepInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._opened: tuple[_native.Job, CheckpointReader] | None = None
        self._job = ""
        self._is_updating = False
        self._loaded: str | None = None  # What the open update has read in full.
        self._failure: str | None = None

    def init_transfer_engine(self, init_info: JobInfo) -> None:
        """Finds all that can be found wrong before the model is touched."""
        if self._is_updating:
            self._raise_once(unfinished_update(self._job))
            return
        self.shutdown()
        self._job = init_info.job
        with self._together():
            self._opened = self._open(init_info)
        if self._failure:
            self.shutdown()
            self._raise_once(self._failure)

    def start_weight_update(self) -> None:
        self._is_updating, self._loaded, self._failure = True, None, None

    def receive_weights(self, update_info: StepInfo) -> None:
        """Leaves a failure for `finish_weight_update`, so that all workers end the update alike."""
        with self._together():
            if self._opened is None:
                raise Error("no job is open; each update needs its init_weight_transfer_engine")
            native, reader = self._opened
            start_reload(self.model)
            self.model.load_weights(reader.read(update_info.step, self.device))
            self._loaded = f"step {update_info.step} of job '{native.name}'"
        self.shutdown()

    def finish_weight_update(self) -> None:
        self._is_updating = False
        if not self._failure:
            with self._together():
                if self._loaded is None:
                    raise Error("the update was finished before any weights were read")
                finish_reload(self.model, self.model_config, self.device)
        if self._failure:
            self._raise_once(self._failure)
        else:
            _logger.info("Loaded %s", self._loaded)

    def shutdown(self) -> None:
        if self._opened is not None:
            self._opened[0].close()
            self._opened = None

    def _open(self, info: JobInfo) -> tuple[_native.Job, CheckpointReader]:
        if method := self.model_config.quantization:
            raise Error(f"the served model is quantized ({method}), but a job's weights are not")
        architecture = Architecture.of(self.model_config.hf_config)
        sources = {key: Source.from_json(*each) for key, each in (info.sources or {}).items()}
        address = os.environ.get("PARAMD_ADDRESS") or info.address
        native = _native.open_reader(address, None, info.job, info.timeout)
        try:
            return native, CheckpointReader(native, architecture, sources or None)
        except BaseException:
            native.close()
            raise

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Waits for all workers of the model, and gives each the first one's failure, if any."""
        failure = None
        try:
            yield
        except Exception as error:
            if not isinstance(error, Error):
                _logger.exception("The weight update failed")
            failure = f"worker {self.parallel_config.rank}: {error}"
        for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
            if group.world_size > 1:
                failures: list[str | None] = [None] * group.world_size
                dist.all_gather_object(failures, failure, group.cpu_group)
                failure = next(filter(None, failures), None)
        self._failure = failure

    def _raise_once(self, failure: str) -> None:
        """Raises only in the last worker.

        vLLM stops collecting its workers' answers at the first error. It would take those that are
        left for the answers to its next call, and so lag one call behind from then on.
        """
        if self.parallel_config.rank == self.parallel_config.world_size - 1:
            raise Error(failure)
