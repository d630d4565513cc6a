"""A connection between daemons may break, and costs no step. The simulator tries each moment."""

import contextlib

import pytest

import paramd
from daemons import Daemon
from faults import Proxy
from paramctl import Paramctl
from support import adamw, assert_matches, batch, loss_of, train, trainer, wait_until, wide_mlp


@pytest.fixture
def pair(tmp_path):
    """Gives shard 0, shard 1, and the proxy through which shard 1 reaches the coordinator."""
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Daemon(tmp_path / "0", "--shards=2"))
        proxy = stack.enter_context(Proxy(first.address))
        joining = ["--shard-index=1", f"--coordinator={proxy.address}"]
        yield first, stack.enter_context(Daemon(tmp_path / "1", *joining)), proxy


@pytest.mark.parametrize("only_the_shard_notices", [False, True])
def test_training_goes_on_from_the_last_step(attach, pair, only_the_shard_notices):
    first, _, proxy = pair
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw, address=first.address)
    train(model, optimizer, 3)
    proxy.cut(only_the_client=only_the_shard_notices)
    wait_until(lambda: "reinstated at step 3" in first.log(), 20)  # A keepalive takes longer.
    train(model, optimizer, range(3, 5))
    train(reference, adamw(reference), 5)
    assert_matches(job, reference)
    assert first.log().count("restored snapshot") == 0
    assert job.snapshot("after").step == 5


def test_the_step_under_way_is_computed_again(attach, pair):
    first, _, proxy = pair
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw, address=first.address)
    train(model, optimizer, 3)
    loss_of(model, batch(9)).backward()
    proxy.cut()
    with pytest.raises(paramd.StepAborted, match="step 3 was not applied: shard 1 was lost"):
        optimizer.step()
    train(model, optimizer, range(job.step, 5))
    train(reference, adamw(reference), 5)
    assert_matches(job, reference)


def test_a_job_returns_to_its_head_if_the_shard_is_another_process(attach, pair, tmp_path):
    first, second, proxy = pair
    model, optimizer, job, _ = trainer(attach, wide_mlp(), adamw, address=first.address)
    train(model, optimizer, 3)
    second.process.kill()
    with (
        Daemon(tmp_path / "successor", "--shard-index=1", f"--coordinator={proxy.address}"),
        pytest.raises(paramd.StepAborted, match="rolled back from step 3"),
    ):
        job.state_dict()


def test_shrinking_a_cluster_that_waits_loads_the_job_whole(attach, pair):
    first, second, _ = pair
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw, address=first.address)
    train(model, optimizer, 2)
    job.snapshot("two")
    second.process.kill()
    wait_until(lambda: "shard 1 was lost" in first.log())
    Paramctl(first).text("resize", 1)
    train(model, optimizer, range(2, 4))
    train(reference, adamw(reference), 4)
    assert_matches(job, reference)
