"""What counts as saving a model, and when a run may therefore remove its folder."""

import copy
import io
import os
from unittest import mock

import pytest
import safetensors.torch
import torch

import paramd
from faults import lose_memory
from paramd._io import notes, saves
from paramd._io.notes import Inbox
from paramd._patches.saves import patch_safetensors, patch_torch
from paramd._run.ending import Ending
from paramd._run.options import parse
from paramd._run.progress import read
from paramd._run.shards import Shards
from support import mlp, sgd, train, trainer, wait_until


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    """Makes this process a worker."""
    inbox = Inbox(tmp_path / "notes")
    monkeypatch.setenv(notes.VARIABLE, str(inbox.path))
    monkeypatch.setattr(saves, "_tallies", {})
    for owner in (torch, torch.serialization):
        monkeypatch.setattr(owner, "save", owner.save)  # So that it is restored.
    monkeypatch.setattr(safetensors.torch, "save_file", safetensors.torch.save_file)
    patch_torch()
    patch_safetensors()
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


def test_an_adapter_that_is_merged_in_place_is_saved_with_the_frozen_weights(
    attach, inbox, tmp_path
):
    reference = mlp()
    reference[0].requires_grad_(False)
    model, optimizer, job, _ = trainer(attach, reference)
    train(model, optimizer, 1)

    def is_saved_by(state):
        torch.save(state, tmp_path / "model.pt")
        inbox.read()
        return (job.name, job.step) in inbox.saved

    unmerged = {key: x.clone() for key, x in model[0].state_dict().items()}
    assert not is_saved_by(unmerged)
    model[0].weight.data += 1
    assert not is_saved_by(unmerged)
    assert is_saved_by(model[0].state_dict())


def test_folder_stays_while_a_job_in_it_cannot_be_loaded(inbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        options = parse(["--shards=1", __file__])
    shards = Shards(options, ["cpu"], "127.0.0.1")
    try:
        address = shards.cluster.lead(1, "")
        shards.cluster.wait_until_ready()
        at_start, model = read(address), mlp()
        optimizer = sgd(model)
        with paramd.attach(model, optimizer, name="a", address=address) as job:
            train(model, optimizer, 1)
            job.snapshot("head")
        inbox.read()
        inbox.own_snapshots.add(("a", "head"))
        for file in shards.cluster.snapshot_dir.rglob("*.safetensors"):
            file.write_bytes(b"")
        lose_memory(shards.cluster.pids[0], shards.data_dir / "shard-0")
        wait_until(lambda: (now := read(address)) and now.ready and now.epoch > at_start.epoch)
        ending = Ending(
            options=options,
            name="run",
            address=address,
            shards=shards,
            inbox=inbox,
            at_start=at_start,
            now=read(address),
            can_go_on=True,
        )
        assert ending.now.unknown == {"a"}
        ending.finish(succeeded=False)
        assert list(shards.data_dir.rglob("head.json"))
    finally:
        shards.cluster.close(save=False)
