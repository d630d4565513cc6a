"""A loop that has no framework drives a managed job, as a new adapter would."""

import copy

import pytest
import torch

import paramd
from paramd import _native
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.options import job_options
from paramd._upstream.patching import replaced
from support import adamw, assert_matches, batch, loss_of, mlp, train

CLIP = 0.1


@pytest.fixture
def options(start_anew, cluster, monkeypatch):
    """Only these options name the cluster."""
    monkeypatch.delenv("PARAMD_ADDRESS")
    return job_options(
        None, {}, rank=0, world_size=1, device=None, dtype=None, timeout=60, address=cluster.address
    )


def run(managed, steps):
    scaler = torch.amp.GradScaler("cpu", 2.0**8)
    managed.clip_at(CLIP)
    for step in steps:
        scaler.scale(loss_of(managed.model, batch(step))).backward()
        managed.check("load a checkpoint")
        assert not managed.conclude(managed.commit(scaler), scaler)
        managed.optimizer.zero_grad()


def test_a_restarted_loop_resumes_and_replaces_the_earlier_job(options, start_anew, tmp_path):
    plain = mlp()
    model = copy.deepcopy(plain)
    first = ManagedJob.for_loop(model, adamw(model), options)
    run(first, range(2))
    first.save(tmp_path)
    run(first, [2])
    first.saves.wait()
    first.job.close()

    start_anew()
    model = mlp()
    afresh = ManagedJob.for_loop(model, adamw(model), options)
    with pytest.raises(paramd.Error, match=r"to step 3.*To go on, load a checkpoint"):
        afresh.check("load a checkpoint")
    second = ManagedJob.resume(model, afresh.optimizer, options, tmp_path)
    assert first.job.name in _native.job_names(second.address)
    run(second, range(2, 4))
    assert first.job.name not in _native.job_names(second.address)
    train(plain, adamw(plain), 4, clip=CLIP)
    assert_matches(second.job, plain)
    second.job.close()


def test_replacing_an_attribute_that_a_library_has_dropped_is_an_error():
    with pytest.raises(AttributeError, match="renamed"), replaced(mlp(), "renamed", None):
        pass
