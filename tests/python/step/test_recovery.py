"""What each fault costs, as docs/faults.md has it. test_soak.py mixes the faults at random."""

import concurrent.futures
import contextlib
import copy
import itertools
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch import nn

import paramd
from faults import lose_shards, paused, restart_shards
from paramctl import Paramctl
from support import (
    DEADLINE,
    adamw,
    assert_equal,
    assert_matches,
    batch,
    loss_of,
    mlp,
    process_context,
    sgd,
    train,
    train_together,
    trainer,
    trainers,
    wait_until,
    wide_mlp,
)


@pytest.fixture
def cluster(tmp_path):
    with paramd.LocalCluster(2, tmp_path) as cluster:
        yield cluster


@pytest.mark.parametrize("shards", [[0], [1], [0, 1]])
def test_a_graceful_stop_loses_no_step(attach, cluster, shards):
    reference = wide_mlp()
    team = trainers(attach, reference, adamw)
    train_together(team, 3)
    restart_shards(cluster, shards, signal.SIGTERM)
    train_together(team, range(3, 5))
    train(reference, adamw(reference), 5)
    assert team[0].job.step == 5
    assert_matches(team[0].job, reference)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_graceful_stop_in_mid_step_aborts_only_that_step(attach, cluster, transport):
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw, transport=transport)
    train(model, optimizer, 2)
    loss_of(model, batch(2)).backward()
    restart_shards(cluster, [1], signal.SIGTERM)
    with pytest.raises(paramd.StepAborted, match="a shard was stopped"):
        optimizer.step()
    train(model, optimizer, range(job.step, 4))
    train(reference, adamw(reference), 4)
    assert_matches(job, reference)


def noisy_net():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 4))


class NoisyTrainer:
    """Depends on all that a resume must bring back: generators, buffers and a schedule."""

    def __init__(self, attach, name, seed=0, **options):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        self.model = noisy_net()
        self.optimizer = adamw(self.model)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        stateful = {"scheduler": self.scheduler}
        self.job = attach(
            self.model, self.optimizer, name=name, resume=True, stateful=stateful, **options
        )

    def train(self, until_step):
        while self.job.step < until_step:
            noise = random.gauss(0, 1) + np.random.randn()
            loss_of(self.model, batch(self.job.step) + noise).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self.job.state_dict()


def test_a_restarted_trainer_goes_on_bit_for_bit(attach):
    expected = NoisyTrainer(attach, "unbroken").train(6)
    first = NoisyTrainer(attach, "broken")
    first.train(3)
    loss_of(first.model, batch(9)).backward()
    first.job.close()
    assert_equal(NoisyTrainer(attach, "broken", seed=1).train(6), expected)


@pytest.mark.parametrize("shards", [[0], [1], [0, 1]])
def test_killed_daemons_keep_the_steps_the_buffers_and_the_trainer_state(attach, cluster, shards):
    expected = NoisyTrainer(attach, "unbroken").train(6)
    first = NoisyTrainer(attach, "broken")
    first.train(4)
    first.job.close()
    restart_shards(cluster, shards, signal.SIGKILL)
    second = NoisyTrainer(attach, "broken", seed=1)
    assert second.job.step == 4
    assert_equal(second.train(6), expected)


def with_a_temperature(attach):
    model = mlp()
    model.register_buffer("temperature", torch.tensor(1.0))
    team = trainers(attach, model)
    train_together(team, 1)
    return team


OUTAGES = {
    "kill": lambda cluster: restart_shards(cluster, [0, 1], signal.SIGKILL),
    "stop": lambda cluster: restart_shards(cluster, [0, 1], signal.SIGTERM),
    "resize": lambda cluster: cluster.resize(1),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_between_steps_leaves_each_rank_its_buffers(attach, cluster, outage):
    team = with_a_temperature(attach)
    for each in team:
        each.model.temperature.fill_(2 + each.rank)
    OUTAGES[outage](cluster)
    train_together(team, range(1, 2))
    assert [each.model.temperature for each in team] == [2, 3]
    assert team[1].job.state_dict()["temperature"] == 2


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("writes_first", [False, True])
def test_an_outage_hides_no_write_to_the_buffers(attach, cluster, outage, writes_first):
    team = with_a_temperature(attach)
    events = [
        lambda: OUTAGES[outage](cluster),
        lambda: team[0].model.load_state_dict({"temperature": torch.tensor(5.0)}, strict=False),
    ]
    for event in reversed(events) if writes_first else events:
        event()
    train_together(team, range(1, 2))
    assert [each.model.temperature for each in team] == [5, 5]


def test_killed_daemons_keep_a_write_that_no_snapshot_has(attach, cluster):
    model, written = mlp(), mlp()
    job = attach(model)
    model.load_state_dict(written.state_dict())
    restart_shards(cluster, [0, 1], signal.SIGKILL)
    assert_matches(job, written)


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize("head", [0, 2])
def test_a_rollback_is_announced_and_repeating_the_steps_makes_up_for_it(
    attach, cluster, shard, head
):
    expected = NoisyTrainer(attach, "unbroken").train(6)
    broken = NoisyTrainer(attach, "broken")
    broken.train(head)
    broken.job.snapshot("kept")
    broken.train(4)
    lose_shards(cluster, [shard])
    with pytest.raises(paramd.StepAborted, match=f"from step 4 to its snapshot of step {head}"):
        broken.train(6)
    assert broken.job.step == head
    assert_equal(broken.train(6), expected)


def test_a_rollback_goes_to_the_head_and_not_to_the_newest_snapshot(attach, cluster):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    for step in range(2):
        train(model, optimizer, [step])
        job.snapshot(f"after-{step}")
    job.restore("after-0")
    lose_shards(cluster, [0, 1])
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)
    assert job.step == 1


@pytest.mark.parametrize("saver", ["job", "model"])
def test_a_rollback_never_passes_for_the_trained_model(attach, cluster, saver):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 2)
    loss_of(model, batch(0))  # An evaluation without no_grad.
    lose_shards(cluster, [1])
    with pytest.raises(paramd.StepAborted, match="rolled back from step 2"):
        save((job if saver == "job" else model).state_dict())


def test_slots_come_again_after_a_rollback(attach, cluster):
    reference = mlp()
    model, _, job, _ = trainer(attach, reference, adamw, snapshot_every_steps=2)
    ctl, steps = Paramctl(cluster), []
    for slot in job.slots(2, 5):
        loss_of(model, batch(slot.step, slot.index, 2)).backward()
        steps.append(slot.step)
        if len(steps) == 1 + 2 * 2:
            wait_until(lambda: ctl.job(job.name)["head"] == "auto-2")
        if len(steps) == 2 + 3 * 2:
            lose_shards(cluster, [0])
    assert steps == [0, 0, 1, 1, 2, 2, 3, 3, 2, 2, 3, 3, 4, 4]
    train(reference, adamw(reference), 5)
    assert_matches(job, reference)


@pytest.mark.parametrize("kind", ["one-cycle", "plateau"])
def test_a_rollback_to_step_zero_brings_back_every_setting(attach, cluster, kind):
    model = mlp()
    optimizer = adamw(model)
    schedulers = torch.optim.lr_scheduler
    if kind == "plateau":
        scheduler = schedulers.ReduceLROnPlateau(optimizer, patience=0)
    else:
        scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=10)
    job = attach(model, optimizer, stateful={"scheduler": scheduler})
    settings = []
    for until_step in (1, 2, 3):
        for slot in job.slots(1, until_step):
            loss_of(model, batch(slot.step)).backward()
            settings.append([optimizer.param_groups[0][key] for key in ("lr", "betas")])
            if len(settings) == 3:
                lose_shards(cluster, [1])
        if kind == "plateau":
            scheduler.step(1.0)
    assert settings[3] == settings[0] != settings[2]


def test_a_replacement_that_attached_early_goes_on_from_the_last_step(attach):
    expected = NoisyTrainer(attach, "unbroken").train(5)
    first = NoisyTrainer(attach, "broken")
    first.train(1)
    generators = (torch.get_rng_state(), random.getstate(), np.random.get_state())
    replacement = NoisyTrainer(attach, "broken")
    torch.set_rng_state(generators[0])  # The two share this process.
    random.setstate(generators[1])
    np.random.set_state(generators[2])
    first.train(3)
    first.job.close()
    with pytest.raises(paramd.StepAborted, match="took a step after this trainer attached"):
        replacement.train(5)
    assert_equal(replacement.train(5), expected)


def restored_by_another(attach, ctl):
    """Returns a trainer at step 4 whose job is back at step 2, and which has not read job.step."""
    noisy = NoisyTrainer(attach, "restored")
    for step in range(4):
        if step == 2:
            noisy.job.snapshot("two")
            noisy.generator = torch.get_rng_state()
        loss_of(noisy.model, batch(step)).backward()
        noisy.optimizer.step()
        noisy.optimizer.zero_grad()
        noisy.scheduler.step()
    ctl.text("snapshot", "restore", "restored", "two")
    return noisy


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_reading_a_weight_reloads_no_scheduler_and_no_generator(attach, ctl, grad_mode):
    noisy = restored_by_another(attach, ctl)
    generator = torch.get_rng_state()
    with grad_mode():
        noisy.model[0].weight.sum()
    assert noisy.scheduler.last_epoch == 4
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[0]])
def test_calling_the_model_or_its_part_follows_a_restore(attach, ctl, part):
    noisy = restored_by_another(attach, ctl)
    part(noisy.model)(torch.ones(2, 8)).sum().backward()
    assert noisy.scheduler.last_epoch == 2
    noisy.optimizer.step()
    assert noisy.job.step == 3


@pytest.mark.parametrize("habit", ["draws", "sets the rate", None])
def test_what_a_loop_prepares_after_reading_the_step_is_never_overwritten(attach, ctl, habit):
    noisy = restored_by_another(attach, ctl)
    assert noisy.job.step == 2
    if habit == "draws":
        torch.randn(1)
    elif habit:
        noisy.optimizer.param_groups[0]["lr"] = 0.5
    loss_of(noisy.model, batch(2)).backward()
    with pytest.raises(paramd.StepAborted) if habit else contextlib.nullcontext():
        noisy.optimizer.step()
    assert noisy.job.step == (2 if habit else 3)


@pytest.mark.parametrize("when", ["after the step", "before the forward pass"])
def test_a_rate_that_is_lowered_by_hand_survives_a_restart(attach, when):
    def run(dies_in=None):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=100)
        job = attach(model, optimizer, resume=True)
        for step in range(job.step, 6):
            if when == "before the forward pass" and step == 3:
                optimizer.param_groups[0]["lr"] /= 100
            (-model(torch.ones(1))).backward()  # The step adds the rate to the weight.
            if step == dies_in:
                return job._native.close()  # As in a crash, nothing more reaches the job.
            optimizer.step()
            optimizer.zero_grad()
            if when == "after the step" and step == 2:
                optimizer.param_groups[0]["lr"] /= 100
        return model.weight.item()

    run(dies_in=3)
    assert run() == 303


def test_a_pass_that_could_not_follow_a_restore_is_aborted(attach, ctl):
    noisy = restored_by_another(attach, ctl)
    noisy.model[0].weight.sum().backward()
    with pytest.raises(paramd.StepAborted, match="was restored to step 2"):
        noisy.optimizer.step()
    assert (noisy.job.step, noisy.scheduler.last_epoch) == (2, 2)
    assert torch.equal(torch.get_rng_state(), noisy.generator)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_a_read_only_model_is_told_that_its_write_was_lost(attach, cluster, grad_mode):
    model = mlp()
    attach(model)
    model.load_state_dict(mlp().state_dict())
    lose_shards(cluster, [1])
    with (
        grad_mode(),
        pytest.raises(paramd.StepAborted, match="lacks the weights that were written"),
    ):
        loss_of(model, batch(0))


def test_a_step_that_is_aborted_after_unscaling_can_be_repeated(attach, cluster):
    reference, scaler = mlp(), torch.amp.GradScaler("cpu")
    model, optimizer, job, _ = trainer(attach, reference, stateful={"scaler": scaler})

    def step(harm):
        scaler.scale(loss_of(model, batch(0))).backward()
        scaler.unscale_(optimizer)
        harm()
        scaler.step(optimizer)

    with pytest.raises(paramd.StepAborted):
        step(lambda: lose_shards(cluster, [1]))
    optimizer.zero_grad()
    step(lambda: None)
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


def test_a_restart_deletes_no_snapshot_that_the_job_wanted_kept(attach, cluster, ctl):
    model, optimizer, job, _ = trainer(attach, mlp(), keep_snapshots=9, snapshot_every_steps=1)
    for step in range(1, 4):
        train(model, optimizer, 1)
        wait_until(lambda step=step: ctl.job(job.name)["head"] == f"auto-{step}")
    job.close()
    restart_shards(cluster, [0], signal.SIGTERM)
    for name in ("one", "two"):
        ctl.text("snapshot", "create", job.name, name)
    assert ctl.snapshots(job.name) == ["auto-0", "auto-1", "auto-2", "auto-3", "one", "two"]

    model, optimizer, job, _ = trainer(attach, mlp(), name=job.name, resume=True)
    train(model, optimizer, 1)
    wait_until(lambda: ctl.job(job.name)["head"] == "auto-4")
    job.snapshot("three")  # Waits for any pruning.
    assert ctl.snapshots(job.name)[:2] == ["auto-0", "auto-1"]


def test_a_cluster_that_stays_away_is_an_error(attach):
    with paramd.LocalCluster(1) as brief:
        model, optimizer, _, _ = trainer(attach, mlp(), address=brief.address, reconnect_timeout=1)
    with pytest.raises(paramd.Error, match="rejoining failed"):
        train(model, optimizer, 1)


def test_a_paused_shard_is_named_and_costs_nothing(attach, cluster, ctl):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    loss_of(model, batch(0)).backward()
    job.state_dict()  # Its gradients have arrived by now.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with paused(cluster.pids[1]):
            saved = pool.submit(job.snapshot, "paused")
            wait_until(lambda: "shard 1" in ctl.job(job.name)["detail"])
        saved.result(DEADLINE)
    optimizer.step()
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


def train_rank_one(address, reference, has_scattered, may_go_on):
    optimizer = sgd(reference)
    job = paramd.attach(reference, optimizer, name="silent", address=address, rank=1, world_size=2)
    loss_of(reference, batch(0, 1, 2)).backward()
    has_scattered.set()
    may_go_on.recv()
    with pytest.raises(paramd.StepAborted):
        optimizer.step()
    train(reference, optimizer, 2, 1, 2)
    assert job.step == 2


def test_a_frozen_trainer_is_expelled_and_rejoins_when_it_wakes(attach):
    reference, context = mlp(), process_context()
    has_scattered, (may_go_on, signaller) = context.Event(), context.Pipe()
    with paramd.LocalCluster(1, daemon_args=["--trainer-timeout", "2"]) as cluster:
        model = copy.deepcopy(reference)
        optimizer = sgd(model)
        job = attach(model, optimizer, name="silent", address=cluster.address, world_size=2)
        arguments = (cluster.address, mlp(), has_scattered, may_go_on)
        other = context.Process(target=train_rank_one, args=arguments, daemon=True)
        other.start()
        assert has_scattered.wait(DEADLINE)
        with paused(other.pid), pytest.raises(paramd.StepAborted, match="was silent for 2 s"):
            train(model, optimizer, 1, 0, 2)
        signaller.send(None)
        train(model, optimizer, 2, 0, 2)
        other.join(DEADLINE)
        assert other.exitcode == 0
        train(reference, sgd(reference), 2)
        assert_matches(job, reference)


def test_resizing_a_running_job_changes_no_result(attach, cluster, ctl):
    reference = wide_mlp()
    model, _, job, _ = trainer(attach, reference, adamw)
    sizes, resized = {1: 3, 3: 1, 4: 2}, []
    for slot in job.slots(2, 6):
        loss_of(model, batch(slot.step, slot.index, 2)).backward()
        if slot.index == 1 and slot.step in sizes:
            cluster.resize(sizes.pop(slot.step))
            shards = ctl.json("status")["shards"]
            resized.append([shard["reserved_bytes"] > 0 for shard in shards])
    assert resized == [[True, True, True], [True, False, False], [True, True, False]]
    assert len(job.routes) == 2
    train(reference, adamw(reference), 6)
    assert_matches(job, reference)


def test_a_resize_outlasts_the_coordinator(attach, cluster, ctl):
    attach(mlp())
    assert ctl.json("resize", 1)
    restart_shards(cluster, [0], signal.SIGKILL)
    wait_until(lambda: len(ctl.json("status")["shards"]) == 2)  # Readiness needs no spare.
    assert [shard["spare"] for shard in ctl.json("status")["shards"]] == [False, True]


def test_a_resize_that_cannot_work_is_refused_and_changes_nothing(attach):
    with paramd.LocalCluster(2, daemon_args=["--memory-limit", "16MiB"]) as cluster:
        ctl = Paramctl(cluster)
        model, optimizer, job, _ = trainer(attach, wide_mlp(), adamw, address=cluster.address)
        assert "start shards 2, 3 first" in ctl.error("resize", 4)
        assert "would not fit" in ctl.error("resize", 1)
        train(model, optimizer, 1)
        assert (job.step, ctl.json("status")["epoch"]) == (1, 1)


def overwrite_files(folder):
    for path in folder.iterdir():
        path.write_bytes(b"\xff" * 100)


@pytest.mark.parametrize("damage", [shutil.rmtree, overwrite_files])
def test_jobs_outlive_their_catalog(attach, tmp_path_factory, damage):
    reference, data_dir = wide_mlp(), tmp_path_factory.mktemp("data")
    epochs = []
    for steps in itertools.pairwise([0, 2, 4]):
        with paramd.LocalCluster(2, data_dir) as cluster:
            model, optimizer, job, _ = trainer(
                attach, reference, adamw, address=cluster.address, resume=True
            )
            assert job.step == steps[0]
            train(model, optimizer, range(*steps))
            epochs.append(Paramctl(cluster).json("status")["epoch"])
            weights = job.state_dict()
        damage(data_dir / "shard-0" / "catalog")
    assert epochs[0] < epochs[1]
    train(reference, adamw(reference), 4)
    torch.testing.assert_close(weights, reference.state_dict())
