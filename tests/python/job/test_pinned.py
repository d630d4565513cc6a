"""job.pinned(), and readers in another dtype than their job's."""

import copy
import io
import os
import signal
import threading
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn

import paramd
from faults import paused
from paramd._model import spare_memory
from support import (
    adamw,
    assert_close,
    assert_equal,
    batch,
    batch_norm_net,
    in_threads,
    mlp,
    process_context,
    train,
    trainer,
)

INPUTS = batch(0)[:, :8]


@pytest.fixture(params=["cache", "memory", "file"])
def room(request, monkeypatch):
    """The options of a reader whose pinned weights lie there."""
    if request.param == "file":
        monkeypatch.setattr(spare_memory, "_spare_bytes", lambda: 0)
    return {"resume": True, "cache_bytes": None if request.param == "cache" else 0}


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_every_read_sees_one_step_while_training_goes_on(attach, room, transport):
    source = trainer(attach, batch_norm_net(), adamw, timeout=10)
    train(source.model, source.optimizer, 2)
    expected = copy.deepcopy(source.model).eval()
    model = batch_norm_net().eval()
    job = attach(model, transport=transport, **room)

    with job.pinned():
        train(source.model, source.optimizer, range(2, 5))
        assert (job.step, source.job.step) == (2, 5)
        with job.pinned():
            assert_equal(model(INPUTS), expected(INPUTS))
        assert_equal(model.forward(INPUTS), expected(INPUTS))
        assert_equal(in_threads(model, [INPUTS])[0], expected(INPUTS))
        assert_equal(model[0].weight + 0, expected[0].weight)
        assert_equal(job.state_dict(), expected.state_dict())
        assert_equal(copy.deepcopy(model).state_dict(), expected.state_dict())
        torch.save(model.state_dict(), saved := io.BytesIO())

    assert_equal(torch.load(io.BytesIO(saved.getvalue())), expected.state_dict())
    assert job.step == 5
    assert_equal(model(INPUTS), source.model.eval()(INPUTS))


def test_a_pin_is_of_one_step_however_fast_the_steps_come(attach, room):
    def counters():
        return nn.ParameterList([torch.zeros(300_000) for _ in range(4)])

    source = trainer(attach, counters(), lambda model: torch.optim.SGD(model.parameters(), lr=1))
    job, done = attach(model := counters(), **room), threading.Event()

    def count():
        while not done.is_set():
            (-sum(each.sum() for each in source.model)).backward()
            source.optimizer.step()
            source.optimizer.zero_grad()

    def read():
        steps = set()
        try:
            while len(steps) < 8:
                with job.pinned():
                    assert torch.cat(list(model)).unique().tolist() == [job.step]
                    steps.add(job.step)
        finally:
            done.set()

    in_threads(lambda work: work(), [count, read])


def test_a_frozen_weight_that_changes_is_never_mixed_in(attach, room):
    plain = mlp()
    plain[0].requires_grad_(False)
    source = trainer(attach, plain)
    job = attach(model := mlp(), **room)
    with job.pinned():
        train(source.model, source.optimizer, 1)
        assert_equal(model(INPUTS), plain(INPUTS))
        with torch.no_grad():
            source.model[0].bias.zero_()
        train(source.model, source.optimizer, [1])
        with pytest.raises(paramd.StepAborted, match="pinned block"):
            model(INPUTS)


@pytest.fixture
def own_cluster():
    with paramd.LocalCluster(2) as cluster:
        yield cluster


@pytest.fixture
def pinned(attach, own_cluster):
    """A trainer of a partly frozen model, and a reader that is pinned at step 0."""
    plain = mlp()
    plain[0].requires_grad_(False)
    source = trainer(attach, plain, address=own_cluster.address)
    model = mlp()
    with source.job, attach(model, address=own_cluster.address, resume=True) as job, job.pinned():
        yield SimpleNamespace(source=source, model=model, outputs=plain(INPUTS))


def test_an_outage_is_forgiven_but_hides_no_later_write(own_cluster, pinned):
    own_cluster.resize(1)
    assert_equal(pinned.model(INPUTS), pinned.outputs)
    pinned.source.job.load_state_dict(mlp().state_dict())
    with pytest.raises(paramd.StepAborted, match="pinned block"):
        pinned.model(INPUTS)


@pytest.mark.parametrize("outage", ["restart", "resize"])
@pytest.mark.parametrize("is_patched", [False, True])
def test_an_outage_hides_no_earlier_change_to_a_frozen_weight(
    own_cluster, pinned, outage, is_patched
):
    source = pinned.source
    if is_patched:
        source.model[0].bias.data.zero_()
    train(source.model, source.optimizer, 1)
    source.job.snapshot("one")
    if outage == "resize":
        own_cluster.resize(1)
    else:
        os.kill(own_cluster.pids[0], signal.SIGKILL)
    source.job.state_dict()
    if is_patched:
        with pytest.raises(paramd.StepAborted, match="pinned block"):
            pinned.model(INPUTS)
    else:
        assert_equal(pinned.model(INPUTS), pinned.outputs)


def read_after_a_pause(address, name, pipe):
    with (
        paramd.attach(model := mlp(), name=name, address=address, resume=True) as job,
        job.pinned(),
    ):
        pipe.send("pinned")
        pipe.recv()
        try:
            model(INPUTS)
            pipe.send("read")
        except paramd.StepAborted as error:
            pipe.send(str(error))


def test_a_change_among_the_steps_that_a_reader_missed_across_a_resize_is_noticed(
    attach, own_cluster, job_name
):
    plain = mlp()
    plain[0].requires_grad_(False)
    source = trainer(attach, plain, address=own_cluster.address)
    context = process_context()
    pipe, readers_end = context.Pipe()
    reader = context.Process(
        target=read_after_a_pause, args=(own_cluster.address, job_name, readers_end), daemon=True
    )
    reader.start()
    readers_end.close()
    with source.job:
        pipe.recv()
        with paused(reader.pid):
            own_cluster.resize(1)
            source.model[0].bias.data.zero_()
            train(source.model, source.optimizer, 1)
            own_cluster.resize(2)
        pipe.send("go on")
        assert "pinned block" in pipe.recv()
    reader.join()


def test_blocks_that_overlap_share_a_step_until_the_last_ends(attach):
    source = trainer(attach, mlp())
    job = attach(mlp(), resume=True)
    first = job.pinned()
    first.__enter__()
    with job.pinned():
        first.__exit__(None, None, None)
        train(source.model, source.optimizer, 1)
        assert job.step == 0


def test_a_merged_model_is_of_the_pinned_step(attach):
    def adapted():
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(mlp(), config)

    source = trainer(attach, plain := adapted())
    with attach(model := adapted(), resume=True).pinned():
        train(source.model, source.optimizer, 2)
        assert_close(model.merge_and_unload()(INPUTS), plain(INPUTS))


def test_slots_are_refused(attach):
    model, _, job, _ = trainer(attach, mlp())
    for _ in job.slots(per_step=1, until_step=1):
        model(INPUTS).sum().backward()
    with job.pinned(), pytest.raises(paramd.Error, match=r"leave job\.pinned"):
        next(job.slots(per_step=1, until_step=2))


def test_what_cannot_be_of_the_pinned_step_is_refused(attach, tmp_path):
    source = trainer(attach, mlp())
    job = attach(mlp(), resume=True)
    with job.pinned():
        for call in (
            lambda: job.export(tmp_path),
            lambda: job.snapshot("late"),
            lambda: job.fork("late"),
            lambda: job.state_dict(masters=True),
        ):
            with pytest.raises(paramd.Error, match="not of the pinned one"):
                call()
    with source.job.pinned():
        source.model(INPUTS)
    with pytest.raises(paramd.Error, match="restored inside"), source.job.pinned():
        train(source.model, source.optimizer, 1)


def test_a_copy_that_fits_nowhere_is_refused(monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    with pytest.raises(paramd.Error, match=r"nor /var/tmp can .* set \$TMPDIR"):
        spare_memory.spare_tensors([torch.empty(2**58, device="meta")])


@pytest.mark.parametrize(
    ("jobs", "readers"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16),
    ],
)
def test_a_reader_may_have_another_dtype(attach, room, jobs, readers):
    plain = mlp()
    plain[0].requires_grad_(False)
    source = trainer(attach, plain, dtype=jobs)
    train(source.model, source.optimizer, 2)
    expected = copy.deepcopy(source.model).to(readers)
    job, inputs = attach(model := mlp(), dtype=readers, **room), INPUTS.to(readers)

    assert_equal(model(inputs), expected(inputs))
    assert_equal(job.state_dict(), expected.state_dict())
    with job.pinned():
        train(source.model, source.optimizer, [2])
        assert_equal(model(inputs), expected(inputs))


def test_such_a_reader_has_buffers_of_its_own_dtype_and_the_jobs_masters(attach):
    source = trainer(attach, batch_norm_net().bfloat16())
    train(source.model, source.optimizer, 2)
    expected = copy.deepcopy(source.model).float().eval()
    job = attach(model := batch_norm_net().eval(), resume=True)
    assert_equal(model(INPUTS), expected(INPUTS))
    assert_equal(job.state_dict(), expected.state_dict())
    masters = (each.state_dict(masters=True)["0.weight"] for each in (job, source.job))
    assert_equal(*masters)


def test_a_trainer_may_not(attach):
    trainer(attach, mlp())
    with pytest.raises(paramd.Error, match="float32 in the job, but bfloat16"):
        trainer(attach, mlp(), dtype=torch.bfloat16, resume=True)
