"""Which job a model gets, whose weights it then has, and what a reader sees of them."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import paramd
from support import (
    adamw,
    assert_equal,
    assert_matches,
    batch_norm_net,
    in_threads,
    mlp,
    sgd,
    train,
    trainer,
    wait_until,
)


def test_a_trainer_whose_job_was_deleted_cannot_touch_its_namesake(attach, ctl, job_name):
    stale = trainer(attach, mlp(), slot_timeout=0.1)
    slots = stale.job.slots(1, 5)
    next(slots)
    wait_until(lambda: not ctl.job(job_name)["trainers"])
    ctl.text("job", "delete", job_name)
    reference = mlp()
    new = trainer(attach, reference)
    with pytest.raises(paramd.Error, match="was deleted, and the job that has its name now"):
        next(slots)
    with pytest.raises(paramd.Error, match="was deleted"):
        stale.job.snapshot("stale")
    assert new.job.step == 0
    assert_matches(new.job, reference)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_leftover_job_is_joined_only_with_its_own_values(attach, trains, world_size):
    def join(reference, rank=0, **options):
        model = copy.deepcopy(reference)
        options |= {"rank": rank, "world_size": world_size, "dtype": torch.bfloat16}
        with attach(model, sgd(model) if trains else None, **options) as job:
            return job.state_dict()

    first, other = batch_norm_net(), batch_norm_net()
    held = join(first)
    if world_size == 2:  # A slow rank of the same run has random values of its own.
        assert_equal(join(other, rank=1), held)
    for rank in range(world_size):
        with pytest.raises(paramd.Error, match=r"other values for '0\.weight'.*resume=True"):
            join(other, rank)
    assert_equal(join(first), held)
    assert_equal(join(other, resume=True), held)
    first[1].running_mean += 1
    with pytest.raises(paramd.Error, match=r"other values for '1\.running_mean'"):
        join(first)


def test_a_leftover_job_does_not_replace_a_file_or_an_optimizers_state(attach, tmp_path):
    model = mlp()
    optimizer = adamw(model)
    train(model, optimizer, 1)
    trainer(attach, model, adamw).job.close()
    with pytest.raises(paramd.Error, match="exists, and has other"):
        attach(model, optimizer)
    safetensors.torch.save_file(mlp().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(paramd.Error, match="exists, and has other"):
        trainer(attach, model, adamw, weights=tmp_path)


def test_a_read_only_job_in_use_does_not_replace_another_models_weights(attach):
    attach(mlp())
    with pytest.raises(paramd.Error, match="exists, and has other"):
        attach(mlp())


def test_a_reader_that_resumes_creates_nothing_and_finds_a_runs_job(attach, job_name):
    for _ in range(2):
        with pytest.raises(paramd.Error, match=f"there is no job '{job_name}'"):
            attach(mlp(), resume=True)
    attach(mlp(), name=f"{job_name}-0123abcd-reading-0")
    trainer(attach, mlp(), name=f"{job_name}-unrelated")
    model, optimizer, job, _ = trainer(attach, mlp(), name=f"{job_name}-0123abcd")
    train(model, optimizer, 1)
    reader = attach(mlp(), resume=True)
    assert reader.name == job.name
    assert_equal(reader.state_dict(), job.state_dict())
    with pytest.raises(paramd.Error, match=f"trains job '{job.name}'; pass resume=True"):
        attach(mlp())
    trainer(attach, mlp(), name=f"{job_name}-0123abcd-loop-0")
    with pytest.raises(paramd.Error, match=f"'{job.name}', '{job.name}-loop-0'"):
        attach(mlp(), resume=True)


class Counters(nn.Module):
    """At rate 1, its weights and its buffer all equal the job's step."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(1) for _ in range(2))
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("count", torch.zeros(1))

    def forward(self, midway=lambda: None):
        first = self.weights[0].clone()
        midway()
        return torch.cat([first, self.weights[1] + self.frozen, self.count])


def count(trained):
    (-trained.model().sum()).backward()
    trained.model.count += 1
    trained.optimizer.step()
    trained.optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["reader", "compiled reader", "elastic trainer"])
def test_a_forward_pass_sees_one_step_while_training_goes_on(attach, kind):
    trained = trainer(attach, Counters(), lambda model: sgd(model, lr=1))
    model = Counters()
    job = attach(model, sgd(model) if kind == "elastic trainer" else None)
    if kind == "elastic trainer":
        assert list(job.slots(1, 0)) == []
    run = torch.compile(model, backend="eager") if kind == "compiled reader" else model

    @torch.compiler.disable
    def step_midway():
        in_threads(count, [trained])
        wait_until(lambda: job.step == trained.job.step)

    with torch.no_grad():
        assert [run(step_midway).tolist() for _ in range(3)] == [[0] * 3, [1] * 3, [2] * 3]
        with pytest.raises(paramd.StepAborted, match="during this forward pass"):
            model(lambda: trained.job.load_state_dict({"frozen": torch.ones(1)}, strict=False))


def test_readers_whose_cache_is_too_small_hold_the_step_together(attach):
    trained = trainer(attach, Counters(), lambda model: sgd(model, lr=1))
    first, second = Counters(), Counters()
    jobs = [attach(model, cache_bytes=0) for model in (first, second)]

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        first(interrupt)
    assert first(lambda: second()).tolist() == [0] * 3

    # One that hangs in its pass loses the hold.
    jobs.append(attach(Counters(), slot_timeout=0.5))
    with pytest.raises(paramd.StepAborted, match="made no progress"):
        first(lambda: in_threads(count, [trained]))
    assert first().tolist() == [1] * 3
