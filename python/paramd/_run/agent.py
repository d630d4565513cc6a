"""torch's elastic agent, with a cluster and with restarts that all nodes decide together."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from torch.distributed import DistError, Store, TCPStore
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SubprocessContext
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.launcher.api import LaunchConfig

from paramd._run.launch import BrokenStartError, Launch
from paramd._run.messages import RunError, say
from paramd._run.progress import Progress
from paramd._run.reaper import Reaper
from paramd._run.run import Run
from paramd._run.signals import StopSignals
from paramd._run.stalls import StallWatch, session_of
from paramd._run.verdict import Budget, Fault, Verdict, judge

_SLACK_SECONDS = 15
_SILENT_NODE_SECONDS = 20
_UNSHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_RECONNECT_TIMEOUT = "PARAMD_RECONNECT_TIMEOUT"
_RECONNECT_SECONDS = 1800  # As long as a worker waits for any other shard.


@contextlib.contextmanager
def _patient_workers() -> Iterator[None]:
    """Workers that start meanwhile outlast a paused shard 0, or its replacement on another node."""
    if os.environ.get(_RECONNECT_TIMEOUT):
        yield
        return
    os.environ[_RECONNECT_TIMEOUT] = str(_RECONNECT_SECONDS)
    try:
        yield
    finally:
        del os.environ[_RECONNECT_TIMEOUT]  # The launcher's own wait stays short.


class Agent(LocalElasticAgent):
    """`run` raises RunError if the workers fail for good. Call `close` in any case.

    An agent lasts as long as its rendezvous store. `previous` is the one that lost its own.
    """

    _launch: Launch | None = None
    _before: Progress  # The cluster's state when the present launch began.
    _watch: StallWatch | None = None

    def __init__(
        self,
        run: Run,
        config: LaunchConfig,
        signals: StopSignals,
        reaper: Reaper,
        previous: Agent | None,
        **torch_options: Any,
    ) -> None:
        super().__init__(**torch_options)
        self._run = run
        self._config = config
        self._signals = signals
        self._restarts: int = 0  # Unlike the budget, this count is never reset.
        self._budget: Budget = Budget(config.max_restarts)
        self._veto: str | None = None  # Why the run must end once its jobs can be saved.
        if previous is not None:
            self._restarts = previous._restarts + previous._has_workers
            self._budget = previous._budget
            self._veto = previous._veto or (
                self._why_no_restart() if previous._has_workers else None
            )
        self._has_workers: bool = False  # They were started, and no verdict has ended them.
        self.has_started_workers = False
        self.has_ended_for_all = False
        self._workers_store: TCPStore | None = None
        self._stop_seconds: int = getattr(config, "shutdown_timeout", 30)  # torch 2.11 has none.
        # How long a live node may take to stop its workers and say so.
        self._report_seconds = config.monitor_interval + self._stop_seconds + _SLACK_SECONDS
        self._reaper = reaper

    def close(self, *, may_be_replaced: bool) -> None:
        """Tells the other nodes that this one has stopped.

        They wait for a replacement, unless this is the first node and it may not be replaced.
        """
        self._reaper.kill()
        self._stop_watching()
        if (launch := self._launch) is None:
            return
        ends_run = self._run.is_first and not may_be_replaced
        with contextlib.suppress(DistError):
            if not self.has_ended_for_all:
                if ends_run:
                    launch.abandon(f"node {launch.node}, which the others need, has stopped")
                else:
                    launch.fail([Fault.of_node(launch.node, "has stopped")])
            launch.leave(self._report_seconds if ends_run else 0)

    def _why_no_restart(self) -> str | None:
        obstacle = self._run.obstacle()
        if obstacle is None and self._config.max_restarts == 0:
            obstacle = "--max-restarts is 0"
        return obstacle and f"the first node was lost, and the run is not restarted: {obstacle}"

    def _invoke_run(self, role: str = "default") -> RunResult:
        try:
            return super()._invoke_run(role)
        except (DistError, RendezvousConnectionError):
            self._launch = None  # The store has gone, and torch would log a stack for each use.
            raise

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        while True:
            with contextlib.suppress(BrokenStartError):
                return self._meet(worker_group)

    def _meet(self, worker_group: WorkerGroup) -> None:
        if self._launch is not None:
            # If this restart only admits a new node, workers elsewhere may fail once ours stop.
            self._launch.report([Fault.of_node(self._launch.node, "left to admit a new node")])
            self._launch = None
        # c10d would keep one store for the workers of all launches, and hide it from late nodes.
        given, os.environ[_UNSHARED_STORE] = os.environ.get(_UNSHARED_STORE, "0"), "1"
        try:
            super()._rendezvous(worker_group)
        finally:
            os.environ[_UNSHARED_STORE] = given
        self._renew_workers_store(worker_group)

    def _assign_worker_ranks(
        self, store: Store, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        """This is where the agent first holds a new round's store."""
        self._signals.raise_from_now()
        timeout = float(self._config.rdzv_configs["timeout"])
        self._launch = launch = Launch(store, group_rank, group_world_size, timeout)
        self._restarts = max(launch.gather("restarts", self._restarts))
        self._budget.spent = max(launch.gather("spent", self._budget.spent))
        self._run.agree(launch)
        workers: list[Worker] = super()._assign_worker_ranks(
            launch.store, group_rank, group_world_size, spec
        )
        return workers

    def _renew_workers_store(self, group: WorkerGroup) -> None:
        """In a used store, init_process_group would find the addresses of dead workers."""
        launch = self._launch
        assert launch is not None
        is_given_and_unused = bool(group.spec.master_port) and launch.number == 0
        if is_given_and_unused or not group.spec.rdzv_handler.use_agent_store:
            return

        def serve() -> int:
            self._workers_store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
            return self._workers_store.port

        group.master_port = launch.broadcast("port", 0, serve)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        launch = self._launch
        assert launch is not None
        launch.is_starting = False
        self._before = self._run.prepare_workers()
        if reason := self._run.loss() or self._veto:
            launch.abandon(reason)
            raise RunError(reason)
        self._has_workers = self.has_started_workers = True
        self._budget.begin_launch(self._before)
        # torch derives TORCHELASTIC_RESTART_COUNT and the logs' folder from this.
        self._remaining_restarts = worker_group.spec.max_restarts - self._restarts
        with _patient_workers():
            pids: dict[int, Any] = super()._start_workers(worker_group)
        self._reaper.watch(pids.values())  # Each worker leads a process group.
        self._watch = StallWatch(self._run.progress, self._before)
        return pids

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        super()._stop_workers(worker_group)
        self._reaper.kill()
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.stop()

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        """Makes a new node wait if the script could not resume after a restart."""
        assert self._launch is not None
        if worker_group.state is not WorkerState.HEALTHY or self._launch.obstacle() is None:
            super()._restart_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        launch = self._launch
        assert launch is not None
        self._reaper.forget_ended()
        codes = self._exit_codes()
        faults = [*self._run.follow_workers(), *self._stalled_workers(worker_group)]
        launch.set_obstacle(self._run.obstacle())
        launch.show_life()
        assert self._watch is not None
        if not self._watch.is_ready:
            # The workers would wait for a lost node's shards, and so never miss its workers.
            launch.give_up_silent_nodes(self._config.monitor_interval + _SILENT_NODE_SECONDS)
        if faults or any(codes.values()) or launch.has_failed():
            return self._end_launch(launch, worker_group, faults)
        if None in codes.values():
            launch.heartbeat()
        elif launch.finish():
            self.has_ended_for_all = True
            self._run.share_notes(launch, "final")
            self._reaper.watch([])  # What a script leaves running on purpose may stay.
            result: RunResult = super()._monitor_workers(worker_group)
            return result
        elif launch.seconds_of_silence() > max(self._exit_barrier_timeout, self._report_seconds):
            self.has_ended_for_all = True
            raise RunError("the workers here have finished, but another node has gone silent")
        return RunResult(state=WorkerState.HEALTHY)

    def _stalled_workers(self, group: WorkerGroup) -> list[Fault]:
        """Includes other nodes' workers, since their launchers may be frozen too."""
        assert self._watch is not None
        ranks = {worker.id: worker.global_rank for worker in group.workers}
        faults = []
        for stall in self._watch.stalls:
            session, rank = session_of(stall), stall.rank
            if session is not None and session in ranks:
                rank = ranks[session]
                self._reaper.kill_group(session)  # It would not answer to SIGTERM.
            elif rank is None or rank in ranks.values() or not self._run.uses(stall.job):
                continue
            faults.append(Fault(f"rank {rank} {stall.reason}", 1, True, time.time()))
        return faults

    def _end_launch(self, launch: Launch, group: WorkerGroup, faults: list[Fault]) -> RunResult:
        # The exit codes are read first, since those of workers that we stop mean nothing.
        failed = {rank: code for rank, code in self._exit_codes().items() if code}
        noticed, started = time.time(), time.monotonic()
        launch.fail()
        self._stop_workers(group)
        if time.monotonic() - started < self._stop_seconds:
            # We have sent no SIGKILL. A killed worker may exit later than the peers it upsets.
            codes = self._exit_codes()
            failed |= {rank: code for rank, code in codes.items() if code == -signal.SIGKILL}
        launch.report(
            faults  # If there are such faults, the exits are only their effect.
            or [
                Fault.of_worker(group.workers[rank].global_rank, code, noticed, self._log_of(rank))
                for rank, code in failed.items()
            ]
        )
        verdict = launch.verdict(functools.partial(self._judge, launch), self._report_seconds)
        if not verdict.restart:
            self.has_ended_for_all = True
            self._run.can_go_on = not verdict.is_forbidden
            raise RunError(verdict.message, verdict.status)
        say(verdict.message)
        self._restarts += 1
        self._has_workers = False
        self._budget.spent = verdict.spent
        self._remaining_restarts = 1  # torch's loop restarts only if some remain.
        return RunResult(state=WorkerState.FAILED)

    def _judge(self, launch: Launch, faults: list[Fault]) -> Verdict:
        return judge(faults, launch.obstacle(), self._before, self._run.progress(), self._budget)

    def _exit_codes(self) -> dict[int, int | None]:
        """Maps each local rank to its exit code, or to None while it runs."""
        assert isinstance(self._pcontext, SubprocessContext)
        return {rank: each.proc.poll() for rank, each in self._pcontext.subprocess_handlers.items()}

    def _log_of(self, local_rank: int) -> str:
        assert self._pcontext is not None
        log = self._pcontext.stderrs[local_rank]
        return "" if log == os.devnull else log
