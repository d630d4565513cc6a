"""When paramd-run restarts the workers, and what counts as saving a model."""

import copy
import io
import os
import signal
from unittest import mock

import pytest
import safetensors.torch
import torch

import paramd
from paramd._io import notes, saves
from paramd._run.budget import Budget
from paramd._run.ending import Ending
from paramd._run.inbox import Inbox
from paramd._run.options import parse
from paramd._run.progress import Progress, read
from paramd._run.shards import Shards
from paramd._run.verdict import Fault, judge
from support import mlp, sgd, train, trainer, wait_until

KILLED, RAISED = -signal.SIGKILL, 1


def restarts(limit, *launches, obstacle=None):
    """How many of the launches, each an exit code and the jobs' steps after it, are restarted."""
    budget, before = Budget(limit), Progress(1, True, {}, 1)
    for count, (code, steps) in enumerate(launches):
        budget.begin_launch(before)
        after = Progress(1, True, steps, 1)
        verdict = judge([Fault.of_worker(0, code, 0)], obstacle, before, after, budget)
        if not verdict.restart:
            return count
        budget.spent, before = verdict.spent, after
    return len(launches)


def test_progress_refills_the_budget():
    assert restarts(1, *[(KILLED, {"a": step}) for step in range(1, 10)]) == 9
    assert restarts(1, *[(RAISED, {"a": step**2}) for step in range(1, 10)]) == 9
    assert restarts(1, *[(KILLED, {"done": 99, "a": step}) for step in range(1, 10)]) == 9
    assert restarts(1, *[(KILLED, {f"loop-{step}": step}) for step in range(1, 10)]) == 9
    assert restarts(0, (KILLED, {"a": 5})) == 0


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param(lambda n: (KILLED, {"a": 5}), id="no new step"),
        pytest.param(lambda n: (KILLED, {"a": 5 - n % 2}), id="rolled back"),
        pytest.param(lambda n: (RAISED, {f"loop-{n}": 5}), id="the same steps in a new job"),
        pytest.param(lambda n: (RAISED, {"a": 5 * n + 5}), id="the same failure after more steps"),
    ],
)
def test_run_that_only_repeats_itself_runs_out_of_restarts(launch):
    assert restarts(3, *map(launch, range(10))) == 3


def test_obstacle_forbids_any_restart():
    assert restarts(3, (KILLED, {"a": 5}), obstacle="it would begin again") == 0


def test_failure_after_a_resize_spends_no_restart():
    before, after = Progress(1, True, {"a": 5}, 1), Progress(2, True, {"a": 5}, 2)
    verdict = judge([Fault.of_worker(0, RAISED, 0)], None, before, after, Budget(0))
    assert (verdict.restart, verdict.spent) == (True, 0)


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    """Makes this process a worker."""
    inbox = Inbox(tmp_path / "notes")
    monkeypatch.setenv(notes.VARIABLE, str(inbox.path))
    monkeypatch.setattr(saves, "_tallies", {})
    for owner in (torch, torch.serialization):
        monkeypatch.setattr(owner, "save", owner.save)  # So that it is restored.
    monkeypatch.setattr(safetensors.torch, "save_file", safetensors.torch.save_file)
    saves.install_in_torch()
    saves.install_in_safetensors()
    return inbox


def test_job_is_saved_only_once_all_that_it_trains_is_in_files(attach, inbox, tmp_path):
    model, optimizer, job, _ = trainer(attach, mlp())
    file = tmp_path / "model.pt"

    def is_saved_by(save):
        train(model, optimizer, 1)
        save()
        inbox.read()
        return (job.name, job.step) in inbox.saved

    def save_in_parts(parts):
        for name, values in list(model.state_dict().items())[parts]:
            safetensors.torch.save_file({f"renamed.{name}": values}, tmp_path / "part")

    def save_after_closing():
        weights = job.state_dict()
        job.close()
        torch.save(weights, file)

    assert is_saved_by(lambda: torch.save({"model": model.state_dict()}, file))
    with file.open("wb") as opened:
        assert is_saved_by(lambda: torch.save(obj=model, f=opened))
    assert is_saved_by(lambda: torch.save(copy.deepcopy(model).half(), file))
    assert is_saved_by(lambda: job.export(tmp_path / "export"))
    assert is_saved_by(lambda: save_in_parts(slice(None)))
    assert not is_saved_by(lambda: save_in_parts(slice(1)))
    assert not is_saved_by(lambda: save_in_parts(slice(1, None)))
    assert not is_saved_by(lambda: torch.save(model.state_dict(), io.BytesIO()))
    assert not is_saved_by(lambda: torch.save(mlp().state_dict(), file))  # A twin.
    assert not is_saved_by(lambda: torch.save({"logits": torch.ones(9999)}, file))
    assert is_saved_by(save_after_closing)


def test_folder_stays_while_a_job_in_it_cannot_be_loaded(inbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        options = parse(["--shards=1", __file__])
    shards = Shards(options, "127.0.0.1")
    try:
        at_start, model = read(shards.address), mlp()
        optimizer = sgd(model)
        with paramd.attach(model, optimizer, name="a", address=shards.address) as job:
            train(model, optimizer, 1)
            job.snapshot("head")
        inbox.read()
        inbox.own_snapshots.add(("a", "head"))
        for file in shards.cluster.snapshot_dir.rglob("*.safetensors"):
            file.write_bytes(b"")
        os.kill(shards.cluster.pids[0], signal.SIGKILL)
        wait_until(
            lambda: (now := read(shards.address)) and now.ready and now.epoch > at_start.epoch
        )
        ending = Ending(
            options=options,
            name="run",
            address=shards.address,
            shards=shards,
            inbox=inbox,
            at_start=at_start,
            now=read(shards.address),
            can_go_on=True,
        )
        assert ending.now.unknown == {"a"}
        ending.finish(succeeded=False)
        assert list(shards.data_dir.rglob("head.json"))
    finally:
        shards.cluster.close(save=False)
