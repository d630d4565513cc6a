"""A daemon is killed at each point of a step's commit and update, and no step is lost."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from daemons import PARAMD, run_paramd
from hand_cluster import HandCluster, take_step
from support import DEADLINE, adamw, assert_equal, train, trainer, wait_until, wide_mlp

BIN = Path(__file__).parents[3] / "build" / "bin"
EMULATED = BIN / "emulated" / "paramd"
# An update begins right after one of the points, and takes several times as long as this.
MID_UPDATE_NS = 200_000
# A daemon notes the end of an update after it has served the new weights.
LAST_WRITE_SECONDS = 1


def with_switches(folder):
    return {"LD_PRELOAD": str(BIN / "libkill_switch.so"), "KILL_SWITCH": str(folder)}


@pytest.mark.parametrize(
    ("nodes", "victim", "loses_node", "delay", "device"),
    [
        ("aa", 0, False, 0, "cpu"),
        ("aa", 1, False, 0, "cpu"),
        ("a", 0, False, MID_UPDATE_NS, "cpu"),
        pytest.param("ab", 1, False, MID_UPDATE_NS, "cpu", marks=pytest.mark.slow),
        pytest.param("ab", 0, True, 0, "cpu", marks=pytest.mark.slow),
        pytest.param("ab", 1, True, 0, "cpu", marks=pytest.mark.slow),
        pytest.param("ab", 1, True, 0, "cuda:1", marks=pytest.mark.slow),
        pytest.param("a", 0, False, 20 * MID_UPDATE_NS, "cuda:1", marks=pytest.mark.slow),
    ],
)
def test_no_point_loses_or_repeats_a_step(
    attach, tmp_path, nodes, victim, loses_node, delay, device
):
    if device != "cpu" and not EMULATED.exists():
        pytest.skip("the build found no CUDA toolkit")
    options = {"env": with_switches(tmp_path), "program": PARAMD if device == "cpu" else EMULATED}
    reference = wide_mlp()
    with (
        # One thread computes all steps, since another may have settings that round otherwise.
        ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        HandCluster(tmp_path, nodes, f"--device={device}", **options) as cluster,
    ):
        harmed = trainer(attach, reference, adamw, address=cluster.address, transport="grpc")

        def step_and_read():
            take_step(harmed)
            return harmed.job.state_dict()  # This waits for the update.

        for point in itertools.count(1):
            pool.submit(step_and_read).result(DEADLINE)
            cluster.wait_until_it_survives(harmed.job, "NODE" if "b" in nodes else "DAEMON")
            process = cluster.daemons[victim].process
            switch = tmp_path / str(process.pid)
            switch.write_text(f"{point} {delay}")
            step = pool.submit(step_and_read)
            wait_until(lambda step=step, process=process: step.done() or process.poll())
            try:
                process.wait(LAST_WRITE_SECONDS)
            except subprocess.TimeoutExpired:
                break  # The step has fewer points.
            (cluster.replace if loses_node else cluster.restart)(victim)
            step.result(DEADLINE)
        switch.unlink()
        weights, steps = step.result(), harmed.job.step
        harmed.job.close()
        unbroken = trainer(attach, reference, adamw)
        pool.submit(train, unbroken.model, unbroken.optimizer, steps).result(DEADLINE)

    assert point > 6  # Each copy notes its seal, and the start and the end of its update.
    assert_equal(weights, unbroken.job.state_dict())


def test_starts_that_fail_for_other_reasons_do_not_cost_a_half_done_update(attach, tmp_path):
    with HandCluster(tmp_path, "aa", env=with_switches(tmp_path)) as cluster:
        harmed = trainer(attach, wide_mlp(), adamw, address=cluster.address, transport="grpc")
        victim = cluster.daemons[1]
        # Two writes note the seal, and two more the start of the update.
        (tmp_path / str(victim.process.pid)).write_text("5 0")
        take_step(harmed)
        victim.process.wait(DEADLINE)
        joining = ["--shard-index=1", f"--coordinator={cluster.address}"]
        for _ in range(4):
            busy = f"--listen={cluster.address}"
            result = run_paramd(f"--data-dir={victim.data_dir}", busy, *joining)
            assert "in use" in result.stderr
        cluster.restart(1)
        take_step(harmed)
        assert "gets the update that it missed" in cluster.daemons[0].log()
