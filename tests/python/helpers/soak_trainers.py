"""The soak's trainers, and the record of what they were told."""

import contextlib
import os
import pickle
import secrets
import time
from typing import NamedTuple

import torch
from torch import nn

import namespaces
import paramd
from support import DEADLINE, adamw, batch, loss_of, process_context

JOB = "soak"
FOREVER = 2**62
# A buffer with a step's number and a random mark, which differs each time that the step is
# computed. It is committed with the step, so a step that is committed twice has two marks.
MARK = "mark"
_NO_MARK = -1


def network():
    """Has buffers, dropout, a frozen weight, and a weight that is split across the shards."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Linear(600, 500), nn.Dropout(0.1)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(500, 4))
    model[0].weight.requires_grad_(False)
    model.register_buffer(MARK, torch.zeros(2, dtype=torch.int64))
    return model


def round_gradients(model):
    """On a grid, their sums are exact in any order."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: (gradient * 2**16).round() / 2**16)


class Report(NamedTuple):
    """What a trainer knew as it began to compute."""

    seat: int  # Its place in the team, which its successor inherits.
    era: int
    nanoseconds: int  # By the monotonic clock.
    step: int  # This many steps were announced as committed.
    marked_step: int
    mark: int


class Board:
    """What the test and its trainers share. It has no locks, since trainers are killed."""

    def __init__(self, path):
        self.path = path
        path.touch()
        # Goes up as a deliberate return to a snapshot begins and as it ends, so it is odd in one.
        self.era = process_context().RawValue("q", 0)


class _Seat:
    def __init__(self, number, board, pause):
        self._number, self._board, self._pause = number, board, pause
        self._file = os.open(board.path, os.O_WRONLY | os.O_APPEND)
        self._era = board.era.value

    def compute(self, model, step, rows, has_committed_buffers):
        mark = model.get_buffer(MARK)
        seen = mark.tolist() if has_committed_buffers else (step, _NO_MARK)
        # The era is the one in which the trainer asked for this work.
        report = Report(self._number, self._era, time.monotonic_ns(), step, *seen)
        os.write(self._file, f"{' '.join(map(str, report))}\n".encode())
        mark.copy_(torch.tensor([step + 1, secrets.randbits(62)]))
        loss_of(model, rows).backward()
        time.sleep(self._pause)
        self._era = self._board.era.value


class Site(NamedTuple):
    """Where a client runs, and where it finds its cluster."""

    address: str
    namespace: str | None = None

    def attach(self, *arguments, **options):
        if self.namespace is not None:
            namespaces.enter(self.namespace)
        return paramd.attach(*arguments, name=JOB, address=self.address, resume=True, **options)


def _train(site, number, rank, board, until_step, pause):
    """An elastic trainer has no rank."""
    torch.set_num_threads(1)
    seat = _Seat(number, board, pause)
    model = network()
    round_gradients(model)
    optimizer = adamw(model, lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)
    torch.manual_seed(rank or 0)
    options = {"stateful": {"scheduler": scheduler}, "transport": "grpc" if number else "auto"}
    if rank is None:
        job = site.attach(model, optimizer, **options)
        for slot in job.slots(3, until_step):
            # If the trainer was paused as the slot began, others have finished its step. The slot
            # is then void, and may have a later step's buffers.
            is_overtaken = job.step > slot.step
            seat.compute(model, slot.step, batch(slot.step, slot.index, 3), not is_overtaken)
        return
    job = site.attach(model, optimizer, rank=rank, world_size=2, **options)
    while (step := job.step) < until_step:
        with contextlib.suppress(paramd.StepAborted):
            seat.compute(model, step, batch(step, rank, 2), rank == 0)
            optimizer.step()
            scheduler.step()
        optimizer.zero_grad()


def _start(function, *arguments):
    process = process_context().Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


class Team:
    """The trainers of one job. None may fail by itself."""

    def __init__(self, site, ranks, board, until_step=FOREVER, pause=0.03):
        self._arguments = [
            (site, number, rank, board, until_step, pause) for number, rank in enumerate(ranks)
        ]
        self._processes = [_start(_train, *arguments) for arguments in self._arguments]

    @property
    def pids(self):
        statuses = [each.exitcode for each in self._processes]
        assert set(statuses) == {None}, f"a trainer has ended: {statuses}"
        return [each.pid for each in self._processes]

    def replace(self, pid):
        index = self.pids.index(pid)
        self._processes[index].kill()
        self._processes[index].join()
        self._processes[index] = _start(_train, *self._arguments[index])

    def join(self, seconds):
        for process in self._processes:
            process.join(seconds)
            assert process.exitcode == 0, f"a trainer's exit status is {process.exitcode}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.join()


class Announcements:
    """Follows the trainers' reports, and fails if a step that one was told of has been undone."""

    def __init__(self, board):
        self._board = board
        self._offset = 0
        self._marks = {}  # By era and step.
        self._latest = {}  # Each seat's last report.
        self._watch_began = 0
        self._advanced_at = {}  # By seat, since the watch began.
        self._snapshot_step = 0  # That of the latest deliberate return to a snapshot.

    @property
    def step(self):
        """The highest that a trainer now knows of."""
        self.read()
        return max((report.step for report in self._latest.values()), default=0)

    def begin_watch(self):
        self.read()
        self._watch_began, self._advanced_at = time.monotonic_ns(), {}

    def seconds_until_steps(self):
        """Has a time for each seat that has begun a step and seen it end, since the watch began."""
        self.read()
        return [(each - self._watch_began) / 1e9 for each in self._advanced_at.values()]

    def read(self):
        with self._board.path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        for line in lines:
            self._add(Report(*map(int, line.split())))

    @contextlib.contextmanager
    def allowing_return_to(self, snapshot_step):
        self.read()
        self._snapshot_step = snapshot_step
        self._board.era.value += 1
        yield
        self.read()
        self._board.era.value += 1

    def _add(self, report):
        earlier = self._latest.get(report.seat, report)
        self._latest[report.seat] = report
        # A trainer may report work that it took just before the snapshot's step committed.
        assert report.step >= self._snapshot_step - 1, (
            f"steps before a snapshot were undone: {report}"
        )
        if earlier.nanoseconds > self._watch_began and report.step > earlier.step:
            self._advanced_at.setdefault(report.seat, report.nanoseconds)
        if report.era % 2 == 1 or report.era != self._board.era.value:
            return
        if earlier.era == report.era:
            assert report.step >= earlier.step, f"steps were undone: {earlier}, then {report}"
        assert report.marked_step == report.step, f"the buffers are of another step: {report}"
        if report.mark != _NO_MARK:
            first = self._marks.setdefault((report.era, report.marked_step), report)
            assert report.mark == first.mark, f"a step was committed twice: {first}, and {report}"


def _serve_reads(site, pipe):
    torch.set_num_threads(1)
    job = site.attach(network(), transport="grpc")
    while pipe.recv():
        state = None
        while state is None:
            with contextlib.suppress(paramd.StepAborted):  # The connection broke during the read.
                state = job.state_dict()
        pipe.send_bytes(pickle.dumps(state))


class Reader:
    """A read-only model in a process of its own, which stays attached between reads."""

    def __init__(self, site):
        self._pipe, theirs = process_context().Pipe()
        with theirs:
            self._process = _start(_serve_reads, site, theirs)

    def ask(self):
        self._pipe.send(True)

    def answer(self):
        """Returns the job's step, and its state dict without the mark."""
        assert self._pipe.poll(DEADLINE), "a read did not end"
        state = pickle.loads(self._pipe.recv_bytes())
        return int(state.pop(MARK)[0]), state

    def read(self):
        self.ask()
        return self.answer()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def read_job(site):
    with Reader(site) as reader:
        return reader.read()
