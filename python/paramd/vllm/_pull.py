"""The caller's side of a weight update: it holds the job at one step while the server reads."""

from __future__ import annotations

import contextlib
import os

from paramd import _native
from paramd._job import Job
from paramd._model.holding import once_while_held
from paramd._native import Error, StepAborted
from paramd.vllm._server import Server, unfinished_update
from paramd.vllm._sources import sources_of

_ATTEMPTS = 3
_LONGEST_TIMEOUT = 1e6


def pull(
    url: str,
    job: Job | str,
    *,
    address: str | None = None,
    credentials: str | os.PathLike[str] | None = None,
    timeout: float = 600,
) -> int:
    """Has a vLLM server load the job's latest committed step, and returns that step.

    The job's steps and the server's requests wait meanwhile. The server then reports the step as
    its weight version. If the update fails once it has begun, the server stays paused, so that it
    never answers from a mixture of steps, until a later call succeeds. Calls for one server must
    not overlap.

    Args:
        url: The server, such as "http://localhost:8000".
        job: What `paramd.attach` returned, a job's name, or the name of a run of paramd-run. A
            model with PEFT's adapters needs the first.
        address: Shard 0's HOST:PORT. The default is the job's own, or else $PARAMD_ADDRESS.
        credentials: This process's folder, as for `attach`. The server never gets it.
        timeout: Seconds that one wait may last, such as for the server to read the model.
    """
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise ValueError(f"timeout must be from 0 to {_LONGEST_TIMEOUT:.0f} seconds, not {timeout}")
    server, sources = Server(url, timeout), None
    folder = None if credentials is None else os.fspath(credentials)
    if isinstance(job, Job):
        job._weights.check_not_pinned("a pull")
        own_address, own_folder = _native.cluster_of(job._native)
        address, folder = address or own_address, own_folder if folder is None else folder
        sources, job = sources_of(job._layout), job.name
    elif not isinstance(job, str):
        raise TypeError(f"job must be a paramd.Job or a name, not {type(job).__name__}")
    if not (address := address or os.environ.get("PARAMD_ADDRESS")):
        raise ValueError("no cluster: pass address='HOST:PORT' or set PARAMD_ADDRESS")

    server.check_backend()
    # A trainer's own connection would not do, since its next step must still hear of a rollback.
    with contextlib.closing(_native.open_reader(address, folder, job, timeout)) as native:
        info = {"job": native.name, "address": address, "timeout": timeout, "sources": sources}
        return _Update(server, native, info).run()


class _Update:
    def __init__(self, server: Server, native: _native.Job, info: dict[str, object]) -> None:
        self._server, self._native, self._info = server, native, info
        self._is_paused = False
        self._is_open = False  # The server expects a call of finish_weight_update.

    def run(self) -> int:
        """Tries again only after an outage of the cluster."""
        for _ in range(_ATTEMPTS):
            outages = self._native.outages
            try:
                return self._attempt(outages)
            except Error as error:
                failure = error
            try:
                self._native.rejoin()
            except Error as error:
                failure = error
                break
            if self._native.outages == outages:
                break
        paused = ". The server stays paused until a pull succeeds" if self._is_paused else ""
        raise Error(f"{failure}{paused}")

    def _attempt(self, outages: int) -> int:
        self._attach_workers()  # Nobody can attach to a job while it is held.
        try:
            step = once_while_held(self._native, lambda: self._send(outages))
        except BaseException:
            self._abandon()
            raise
        self._is_open = False
        self._server.post("finish_weight_update", weight_version=str(step))
        self._server.post("resume")
        return step

    def _attach_workers(self) -> None:
        try:
            self._server.post("init_weight_transfer_engine", init_info=self._info)
        except Error as error:
            if unfinished_update(self._native.name) not in str(error):
                raise
            # That update's caller has died, or its hold would have kept this one from attaching.
            self._is_open = self._is_paused = True
            self._abandon()
            self._server.post("init_weight_transfer_engine", init_info=self._info)

    def _send(self, outages: int) -> int:
        if self._native.outages != outages:
            raise StepAborted("the cluster restarted after the server's workers had attached")
        step = self._native.read_state().step
        # This mode keeps the requests that are under way, and drops what is cached for them.
        self._server.post("pause?mode=keep")
        self._is_paused = True
        self._server.post("start_weight_update")
        self._is_open = True
        self._server.post("update_weights", update_info={"step": step})
        return step

    def _abandon(self) -> None:
        """Leaves the server detached, and ready for another update."""
        if self._is_open:
            self._is_open = False
            with contextlib.suppress(Error):
                self._server.post("finish_weight_update")
        with contextlib.suppress(Error):
            self._server.post("shutdown_weight_transfer_engine")
