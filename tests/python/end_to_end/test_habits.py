"""Random loops give what plain PyTorch gives, and faults in their new phases change nothing."""

import itertools
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import paramd
from habits import (
    OPTIMIZERS,
    Step,
    assert_near,
    attach_team,
    check_against_plain,
    clamp,
    clip_norm,
    clip_value,
    mask_rows,
    net,
    random_steps,
    renormalise_rows,
    run,
    shrink_the_frozen_layer,
    states_of,
    take_step,
    thaw,
)
from hand_cluster import HandCluster
from paramd._step.stepless import commit_writes
from support import DEADLINE, assert_equal, process_context, wait_until

KILL_SWITCH = Path(__file__).parents[3] / "build" / "bin" / "libkill_switch.so"
EVERY_PHASE = [[clip_value], [clip_norm, mask_rows, renormalise_rows, shrink_the_frozen_layer]]


@pytest.mark.parametrize("seed", range(int(os.getenv("HABIT_SEEDS", "20"))))
def test_a_random_loop_gives_the_plain_result(attach, cluster_of, seed):
    draw = random.Random(seed)
    check_against_plain(
        attach,
        random_steps(seed, 4),
        OPTIMIZERS[draw.choice(sorted(OPTIMIZERS))],
        ranks=draw.randint(1, 3),
        address=cluster_of(draw.randint(1, 3)).address,
        transport=draw.choice(["shm", "grpc"]),
    )


def step_despite_faults(model, optimizers, job, step, rank=0, ranks=1):
    number = job.step
    while True:
        try:
            return take_step(model, optimizers, step, number, rank, ranks)
        except paramd.StepAborted:
            if job.step != number:
                raise
            model.zero_grad()


@pytest.mark.parametrize(
    ("nodes", "victim", "loses_node", "kind"),
    [
        ("a", 0, False, "two kinds"),
        pytest.param("aa", 1, False, "coupled", marks=pytest.mark.slow),
        pytest.param("ab", 0, True, "two kinds", marks=pytest.mark.slow),
    ],
)
def test_no_point_of_a_commit_loses_or_repeats_a_draft(
    attach, tmp_path, nodes, victim, loses_node, kind
):
    reference, step = net(), Step(passes=EVERY_PHASE)
    environment = {"LD_PRELOAD": str(KILL_SWITCH), "KILL_SWITCH": str(tmp_path)}
    with (
        ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        HandCluster(tmp_path, nodes, env=environment) as cluster,
    ):
        [(model, optimizers, job, _)] = attach_team(
            attach, reference, OPTIMIZERS[kind], address=cluster.address, transport="grpc"
        )

        def step_and_read():
            step_despite_faults(model, optimizers, job, step)
            clamp(model)
            commit_writes(job._weights)  # As a snapshot would.
            return job.state_dict()

        for point in itertools.count(1):
            cluster.wait_until_it_survives(job, "CLUSTER", "NODE" if "b" in nodes else "DAEMON")
            process = cluster.daemons[victim].process
            (switch := tmp_path / str(process.pid)).write_text(f"{point} 0")
            result = pool.submit(step_and_read)
            wait_until(lambda result=result, process=process: result.done() or process.poll())
            try:
                process.wait(0.5)
            except subprocess.TimeoutExpired:
                break
            (cluster.replace if loses_node else cluster.restart)(victim)
            result.result(DEADLINE)
        switch.unlink()
        found, steps = (result.result(), states_of(optimizers)), job.step
        job.close()
        [(model, optimizers, job, _)] = attach_team(attach, reference, OPTIMIZERS[kind])
        for _ in range(steps):
            pool.submit(step_and_read).result(DEADLINE)

    assert point > 8  # Putting the drafts in place is noted too.
    assert_equal(found, (job.state_dict(), states_of(optimizers)))


STEPS = [Step(), Step(thaw, EVERY_PHASE), Step(thaw, EVERY_PHASE)]
CALLS = ["grow", "close_sums", "reopen", "read_attempt", "patch", "send_update"]


def trains_and_strikes(address, name, rank, call, victim):
    """Kills the daemon `victim` as the call begins, or without one this process as it ends."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = net()
    optimizers = OPTIMIZERS["two kinds"](model)
    job = paramd.attach(
        model, optimizers, name=name, address=address, rank=rank, world_size=2, resume=True
    )
    if call is not None:
        plain = getattr(paramd._native.Job, call)

        def strike(*arguments):
            if job.step == 0:
                return plain(*arguments)
            setattr(paramd._native.Job, call, plain)
            if victim is not None:
                os.kill(victim, signal.SIGKILL)
                return plain(*arguments)
            plain(*arguments)
            return os.kill(os.getpid(), signal.SIGKILL)

        setattr(paramd._native.Job, call, strike)
    while job.step < len(STEPS):
        step_despite_faults(model, optimizers, job, STEPS[job.step], rank, 2)
    job.close()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["trainer", "shard"])
def test_a_kill_in_any_new_phase_changes_no_result(attach, job_name, victim):
    reference = net()
    plain = OPTIMIZERS["two kinds"](reference)
    run(reference, plain, STEPS)
    context, processes = process_context(), []

    def start(*arguments):
        processes.append(context.Process(target=trains_and_strikes, args=arguments, daemon=True))
        processes[-1].start()
        return processes[-1]

    with paramd.LocalCluster(2) as cluster:
        for number, call in enumerate(CALLS):
            where = cluster.address, f"{job_name}-{call}"
            pid = cluster.pids[number % 2] if victim == "shard" else None
            survivor, striker = start(*where, 0, None, None), start(*where, 1, call, pid)
            striker.join(DEADLINE)
            if victim == "trainer":
                assert striker.exitcode == -signal.SIGKILL
                (striker := start(*where, 1, None, None)).join(DEADLINE)
            survivor.join(DEADLINE)
            assert (call, survivor.exitcode, striker.exitcode) == (call, 0, 0)
            assert pid not in cluster.pids
            options = {"address": where[0], "name": where[1], "resume": True}
            [(_, optimizers, job, _)] = attach_team(
                attach, net(), OPTIMIZERS["two kinds"], **options
            )
            assert_near(job.state_dict(), reference.state_dict())
            assert_near(states_of(optimizers), states_of(plain))
            job.close()
