"""A node's trainers share its daemons' relays. Here the other nodes merely offer no `shm`."""

import contextlib
import itertools
import json
import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import paramd
from faults import break_connection, connections_of
from habits import OPTIMIZERS, check_against_plain, random_steps
from hand_cluster import HandCluster, take_step
from monitoring import WITH_METRICS, Scrape
from paramctl import run
from support import (
    DEADLINE,
    adamw,
    assert_equal,
    assert_matches,
    batch,
    in_threads,
    loss_of,
    sgd,
    train,
    trainer,
    trainers,
    wait_until,
    wide_mlp,
)

KILL_SWITCH = Path(__file__).parents[3] / "build" / "bin" / "libkill_switch.so"


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    with HandCluster(tmp_path_factory.mktemp("relays"), "abac", trainers_on="a") as cluster:
        yield cluster


@contextlib.contextmanager
def one_far_shard(folder, *args, **options):
    """It has no standbys, since it is on one node."""
    with HandCluster(folder, "aa", *args, **options) as cluster:
        cluster.kill(1)
        cluster.replace(1, "--transports=grpc")
        yield cluster


def transports_of(job):
    return [route.transport for route in job.routes]


@pytest.mark.parametrize("seed", range(int(os.getenv("HABIT_SEEDS", "8"))))
def test_a_random_loop_gives_the_plain_result(attach, three_nodes, monkeypatch, seed):
    draw = random.Random(seed)
    transport, expected = draw.choice(
        [("auto", ["shm", "relay", "shm", "relay"]), ("grpc", ["relay", "grpc", "relay", "relay"])]
    )
    if transport == "grpc":
        monkeypatch.setenv("PARAMD_NODE", "b")
    job = check_against_plain(
        attach,
        random_steps(100 + seed, 4),
        OPTIMIZERS[draw.choice(sorted(OPTIMIZERS))],
        ranks=draw.randint(1, 3),
        address=three_nodes.address,
        transport=transport,
    )
    assert transports_of(job) == expected


def halves(dtype=torch.float32):
    """Each of two shards has half of both weights, and nothing else."""
    return nn.Sequential(
        nn.Linear(8, 1 << 15, bias=False), nn.Tanh(), nn.Linear(1 << 15, 8, bias=False)
    ).to(dtype)


HALF = 1 << 17  # The elements of one weight on one shard.


@pytest.mark.parametrize(
    ("ranks", "passes", "dtype", "freezes", "sent", "received"),
    [
        (3, 3, torch.float32, False, 8 * HALF, 8 * HALF),
        (3, 3, torch.bfloat16, False, 4 * HALF, 8 * HALF),
        (1, 1, torch.bfloat16, False, 4 * HALF, 4 * HALF),
        (2, 1, torch.float32, True, 4 * HALF, 4 * HALF),
    ],
)
def test_weights_and_sums_cross_once_a_step(
    attach, tmp_path, ranks, passes, dtype, freezes, sent, received
):
    model = halves(dtype)
    model[0].requires_grad_(not freezes)

    def step(own):
        for _ in range(passes):
            own.model(torch.ones(2, 8, dtype=dtype)).sum().backward()
        own.optimizer.step()
        own.optimizer.zero_grad()

    def moved():
        page = Scrape(cluster, 1)
        name = "paramd_transport_bytes_total"
        return [page(name, transport="grpc", direction=way) for way in ("sent", "received")]

    with one_far_shard(tmp_path, *WITH_METRICS) as cluster:
        team = trainers(attach, model, adamw, ranks, address=cluster.address)
        in_threads(step, team)
        before = moved()
        for _ in range(3):
            in_threads(step, team)
        assert [now - then for now, then in zip(moved(), before, strict=True)] == [
            3 * sent,
            3 * received,
        ]


def test_the_number_of_gradients_may_change_from_step_to_step(attach, three_nodes):
    reference = wide_mlp()
    own = trainer(attach, reference, adamw, address=three_nodes.address)
    for model, optimizer in ((own.model, own.optimizer), (reference, adamw(reference))):
        for step, passes in enumerate([1, 3, 2, 1, 1, 4]):
            loss_of(model, batch(99)).backward()
            optimizer.zero_grad()
            for place in range(passes):
                loss_of(model, batch(10 * step + place)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_matches(own.job, reference)


@pytest.mark.slow
def test_many_small_tensors_take_many_passes(attach, tmp_path):
    """A frame's header names the slots in each of its sums, and one could not name all of these."""
    reference = nn.ParameterList(torch.ones(2) for _ in range(2100))

    def step(own):
        for _ in range(2):
            torch.stack(list(own[0])).sum().backward()
        own[1].step()

    with one_far_shard(tmp_path) as cluster:
        team = trainers(attach, reference, sgd, 11, address=cluster.address)
        in_threads(step, team)
        step((reference, sgd(reference)))
        assert transports_of(team[0].job) == ["shm", "relay"]
        assert_matches(team[0].job, reference)


def test_a_write_and_a_restore_reach_the_mirror_of_a_frozen_weight(attach, three_nodes):
    first, second = wide_mlp(), wide_mlp()
    first[2].requires_grad_(False)
    own = trainer(attach, first, adamw, address=three_nodes.address)
    rows = batch(0)
    own.job.snapshot("first")
    assert_equal(loss_of(own.model, rows), loss_of(first, rows))
    own.model.load_state_dict(second.state_dict())
    assert_equal(loss_of(own.model, rows), loss_of(second, rows))
    own.job.restore("first")
    assert_equal(loss_of(own.model, rows), loss_of(first, rows))


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_no_point_at_which_either_end_dies_loses_a_step(attach, tmp_path, victim):
    reference = wide_mlp()
    environment = {"LD_PRELOAD": str(KILL_SWITCH), "KILL_SWITCH": str(tmp_path)}
    with (
        ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        HandCluster(tmp_path, "ba", trainers_on="a", env=environment) as cluster,
    ):
        own = trainer(attach, reference, adamw, address=cluster.address)
        for point in itertools.count(1):
            cluster.wait_until_it_survives(own.job, "CLUSTER", "NODE")
            process = cluster.daemons[victim].process
            (switch := tmp_path / str(process.pid)).write_text(f"{point} 0")
            result = pool.submit(take_step, own)
            wait_until(lambda result=result, process=process: result.done() or process.poll())
            try:
                process.wait(0.5)
            except subprocess.TimeoutExpired:
                break
            cluster.restart(victim)
            result.result(DEADLINE)
        switch.unlink()
        result.result()
        assert point > 3
        assert transports_of(own.job) == ["relay", "shm"]
        train(reference, adamw(reference), point)
        assert_matches(own.job, reference)


def test_sums_that_are_lost_with_a_relays_connection_are_computed_again(attach, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "ab", trainers_on="a") as cluster:
        own = trainer(attach, reference, adamw, address=cluster.address)
        cluster.wait_until_it_survives(own.job, "CLUSTER", "NODE")
        loss_of(own.model, batch(0)).backward()  # In a first step, the relay holds all of it.
        pid = cluster.daemons[0].process.pid
        for descriptor in connections_of(pid, to=cluster.daemons[1].address):
            break_connection(pid, descriptor)
        with pytest.raises(paramd.StepAborted, match="relay"):
            own.optimizer.step()
        for _ in range(2):
            take_step(own)
        assert transports_of(own.job) == ["shm", "relay"]
        train(reference, adamw(reference), 2)
        assert_matches(own.job, reference)


def test_a_relay_that_has_lost_its_connection_while_idle_costs_no_step(attach, tmp_path):
    with HandCluster(tmp_path, "ab", trainers_on="a") as cluster:
        first = trainer(attach, wide_mlp(), adamw, address=cluster.address)
        cluster.wait_until_it_survives(first.job, "CLUSTER", "NODE")
        take_step(first)
        first.job.close()
        pid = cluster.daemons[0].process.pid
        for descriptor in connections_of(pid, to=cluster.daemons[1].address):
            break_connection(pid, descriptor)
        second = trainer(attach, wide_mlp(), adamw, address=cluster.address, resume=True)
        train(second.model, second.optimizer, 1)
        assert (second.job.step, transports_of(second.job)) == (2, ["shm", "relay"])


def step_of_halves(own):
    own[0](torch.ones(2, 8)).sum().backward()
    own[1].step()
    own[1].zero_grad()


def test_a_relay_leaves_room_and_gives_its_memory_to_a_job(attach, tmp_path, job_name):
    """A shard of the model takes 4 MiB, and its relay 2."""
    reference = halves()
    with one_far_shard(tmp_path, "--memory-limit=13MiB") as cluster:
        options = {"address": cluster.address}
        first = trainer(attach, reference, adamw, **options)
        second = trainer(attach, reference, adamw, name=f"{job_name}-2", **options)
        step_of_halves(first)
        assert transports_of(first.job) == ["shm", "relay"]
        assert transports_of(second.job) == ["shm", "grpc"]
        assert re.match("no relay.*2.0 MiB.*--memory-limit", second.job.routes[1].fallback_reason)

        trainer(attach, reference, adamw, name=f"{job_name}-3", **options)
        step_of_halves(first)
        assert transports_of(first.job) == ["shm", "grpc"]
        plain = reference, adamw(reference)
        for _ in range(2):
            step_of_halves(plain)
        assert_matches(first.job, reference)


def test_a_frozen_models_reader_lets_go_of_a_relay_that_has_given_way(attach, tmp_path, job_name):
    """A shard of the frozen model takes 1 MiB, as does its relay."""
    model, rows = halves(), torch.ones(2, 8)
    expected = model(rows)
    with one_far_shard(tmp_path, "--memory-limit=5700KiB") as cluster:
        job = attach(model.requires_grad_(False), address=cluster.address)
        assert_equal(model(rows), expected)
        assert transports_of(job) == ["shm", "relay"]
        trainer(attach, halves(), adamw, name=f"{job_name}-2", address=cluster.address)
        assert_equal(model(rows), expected)
        assert transports_of(job) == ["shm", "grpc"]


def test_a_relay_leaves_room_for_an_optimizer_in_the_trainers(attach, tmp_path):
    def rmsprop(model):
        return torch.optim.RMSprop(model.parameters(), momentum=0.9)

    with one_far_shard(tmp_path, "--memory-limit=8MiB") as cluster:
        own = trainer(attach, halves(), rmsprop, address=cluster.address)
        assert transports_of(own.job) == ["shm", "grpc"]
        for _ in range(3):
            step_of_halves(own)


@pytest.mark.parametrize(
    ("args", "prefix", "reason"),
    [
        (["--relay-memory=0"], [], "--relay-memory of 0 B"),
        ([], ["prlimit", "--nofile=128"], "128 open files"),
    ],
)
def test_a_daemon_may_refuse_to_relay(attach, tmp_path, args, prefix, reason):
    with one_far_shard(tmp_path, *args, prefix=prefix) as cluster:
        own = trainer(attach, halves(), adamw, address=cluster.address)
        step_of_halves(own)
        assert transports_of(own.job) == ["shm", "grpc"]
        assert reason in own.job.routes[1].fallback_reason


def test_relays_start_at_the_memory_limit_that_the_plan_names(attach, tmp_path):
    save_file(halves().state_dict(), model := tmp_path / "model.safetensors")
    words = ["--shards=2", "--trainers=2", "--hosts=2", "--tokens=1", "--tflops=1", "--link-gbps=1"]
    plan = json.loads(run("plan", "--json", model, *words, "--memory-limit=1GiB").stdout)
    limit = f"--memory-limit={plan['step']['relaying_limit_bytes']}"
    with HandCluster(tmp_path, "ab", limit, trainers_on="a") as cluster:
        first = trainer(attach, halves(), adamw, address=cluster.address)
        cluster.wait_until_it_survives(first.job, "CLUSTER", "NODE")
        first.job.close()
        cluster.kill(0)  # Its successor starts the relay beside a standby.
        cluster.restart(0)
        second = trainer(attach, halves(), adamw, address=cluster.address, resume=True)
        assert transports_of(second.job) == ["shm", "relay"]
