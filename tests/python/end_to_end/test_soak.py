"""Real processes, harmed at random moments, end on an unbroken run's weights, bit for bit.

$SOAK_FAULTS is how many faults there are in all, and $SOAK_SEED chooses them.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
import torch
from torch import nn

import paramd
from faults import break_connection, connections_of, paused
from paramctl import PARAMCTL, Paramctl
from support import DEADLINE, adamw, assert_equal, batch, loss_of, process_context, wait_until

pytestmark = pytest.mark.slow

FAULTS = int(os.environ.get("SOAK_FAULTS", "0"))  # By default, each kind once in each mode.
SEED = int(os.environ.get("SOAK_SEED", "0"))
TRAINER_TIMEOUT = 3
FOREVER = 2**62


def network():
    """Has buffers, dropout, a frozen weight, and a weight that is split across the shards."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Linear(600, 500), nn.Dropout(0.1)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(500, 4))
    model[0].weight.requires_grad_(False)
    return model


def round_gradients(model):
    """On a grid, their sums are exact in any order."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: (gradient * 2**16).round() / 2**16)


def run_trainer(address, name, rank, until_step, pause):
    """An elastic one has no rank."""
    torch.set_num_threads(1)
    model = network()
    round_gradients(model)
    optimizer = adamw(model, lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)
    torch.manual_seed(rank or 0)
    options = {"name": name, "address": address, "resume": True, "snapshot_every_steps": 5}
    options |= {"stateful": {"scheduler": scheduler}, "transport": "grpc" if rank else "auto"}
    if rank is None:
        job = paramd.attach(model, optimizer, **options)
        for slot in job.slots(3, until_step):
            loss_of(model, batch(slot.step, slot.index, 3)).backward()
            time.sleep(pause)
        return
    job = paramd.attach(model, optimizer, rank=rank, world_size=2, **options)
    while job.step < until_step:
        with contextlib.suppress(paramd.StepAborted):
            loss_of(model, batch(job.step, rank, 2)).backward()
            time.sleep(pause)
            optimizer.step()
            scheduler.step()
        optimizer.zero_grad()


class Team:
    """The trainers of one job. None may fail by itself."""

    def __init__(self, address, name, ranks, until_step=FOREVER, pause=0.03):
        self._arguments = [(address, name, rank, until_step, pause) for rank in ranks]
        self._processes = [self._start(arguments) for arguments in self._arguments]

    @staticmethod
    def _start(arguments):
        process = process_context().Process(target=run_trainer, args=arguments, daemon=True)
        process.start()
        return process

    @property
    def pids(self):
        assert [each.exitcode for each in self._processes] == [None] * len(self._processes)
        return [each.pid for each in self._processes]

    def replace(self, pid):
        index = self.pids.index(pid)
        self._processes[index].kill()
        self._processes[index].join()
        self._processes[index] = self._start(self._arguments[index])

    def join(self):
        for process in self._processes:
            process.join(10 * DEADLINE)
            assert process.exitcode == 0

    def kill(self):
        for process in self._processes:
            process.kill()
            process.join()


class Chaos:
    """Each fault returns whether it may cost committed steps."""

    def __init__(self, cluster, disk, team, seed):
        self.cluster, self.disk, self.team = cluster, disk, team
        self.ctl = Paramctl(cluster)
        self.random = random.Random(seed)

    def job(self):
        """Its status, or nothing unless it is loaded."""
        assert self.team.pids
        result = subprocess.run(self._command("--json", "status"), capture_output=True)
        status = json.loads(result.stdout or "{}")
        loaded = (job for job in status.get("jobs", []) if job["reserved_bytes"] and job["head"])
        return next(loaded, None) if status.get("ready") else None

    def await_progress(self):
        steps = []

        def has_advanced_twice():
            job = self.job()
            if job is None or job["phase"] == "loading" or (steps and job["step"] < steps[-1]):
                steps.clear()
            else:
                steps.append(job["step"])
            return steps and steps[-1] >= steps[0] + 2

        wait_until(has_advanced_twice, DEADLINE)

    def count_rollbacks(self):
        return (self.cluster.data_dir / "shard-0.log").read_text().count("rolled back")

    def _command(self, *words):
        return [PARAMCTL, "--address", self.cluster.address, "--timeout", "60", *words]

    def _signal_daemons(self, pids, how):
        for pid in pids:
            os.kill(pid, how)
        wait_until(lambda: not set(pids) & set(self.cluster.pids), DEADLINE)

    def _some(self, pids):
        return self.random.sample(pids, self.random.randint(1, len(pids)))

    def _harm_anyone(self):
        kills = [self.kill_shard, self.kill_coordinator, self.kill_trainers, self.pause_daemon]
        self.random.choice(kills)()

    def _during(self, *words):
        """The command may succeed or fail, but must end."""
        with (
            self.disk.fault("slow"),
            subprocess.Popen(self._command(*words), stdout=subprocess.DEVNULL) as command,
        ):
            time.sleep(self.random.uniform(0.02, 0.3))
            self._harm_anyone()
            assert command.wait(50) in (0, 1)
        return True

    def kill_trainers(self):
        for pid in self._some(self.team.pids):
            self.team.replace(pid)
        return False

    def pause_trainer(self):
        with paused(self.random.choice(self.team.pids)):
            time.sleep(self.random.choice([0.5, TRAINER_TIMEOUT + 0.5]))
        return False

    def pause_daemon(self):
        with paused(self.random.choice(self.cluster.pids)):
            time.sleep(self.random.choice([0.5, TRAINER_TIMEOUT + 0.5]))
        return False

    def stop_daemons(self):
        self._signal_daemons(self._some(self.cluster.pids), signal.SIGTERM)
        return False

    def resize(self):
        self.cluster.resize(self.random.randint(1, 3))
        return False

    def kill_shard(self):
        self._signal_daemons([self.random.choice(self.cluster.pids[1:])], signal.SIGKILL)
        return True

    def kill_coordinator(self):
        self._signal_daemons(self.cluster.pids[:1], signal.SIGKILL)
        return True

    def _break_connections(self, pid):
        for descriptor in self._some(connections_of(pid) or [-1]):
            break_connection(pid, descriptor)

    def break_a_trainers_connections(self):
        self._break_connections(self.random.choice(self.team.pids))
        return False

    def break_a_daemons_connections(self):
        self._break_connections(self.random.choice(self.cluster.pids))
        return False

    def harm_during_a_snapshot(self):
        return self._during("snapshot", "create", "soak", f"named-{self.random.getrandbits(32)}")

    def harm_during_a_restore(self):
        return self._during("snapshot", "restore", "soak", self.ctl.snapshots("soak")[-2])

    def harm_during_creation(self):
        with self.disk.fault("stall-writes"):
            wait_until(self.disk.has_stalled, DEADLINE)
            self.random.choice([self.kill_shard, self.kill_coordinator, self.kill_trainers])()

    def schedule(self, count):
        kinds = [
            self.kill_trainers,
            self.pause_trainer,
            self.pause_daemon,
            self.stop_daemons,
            self.resize,
            self.kill_shard,
            self.kill_coordinator,
            self.harm_during_a_snapshot,
            self.harm_during_a_restore,
        ]
        if can_break_connections(self.cluster.pids[0]):
            kinds += [self.break_a_trainers_connections, self.break_a_daemons_connections]
        count = count or len(kinds)
        return self.random.sample((kinds * count)[:count], count)


def can_break_connections(pid):
    try:
        break_connection(pid, 0)  # Its standard input, which is no connection.
    except (PermissionError, psutil.AccessDenied):
        return False
    return True


def test_the_soak_can_break_connections(cluster):
    if not can_break_connections(cluster.pids[0]):
        pytest.skip("this system forbids pidfd_getfd, so the soak breaks no connections")
    with paramd.LocalCluster(2) as own:
        for descriptor in connections_of(own.pids[1]):
            break_connection(own.pids[1], descriptor)
        wait_until(lambda: "shard 1 was lost" in (own.data_dir / "shard-0.log").read_text())


def read_job(address, name):
    with paramd.attach(network(), name=name, address=address, resume=True) as job:
        return job.step, job.state_dict()


@pytest.mark.timeout(300 + 15 * FAULTS)
@pytest.mark.parametrize("ranks", [[None] * 3, [0, 1]], ids=["elastic", "fixed"])
def test_faults_change_no_result(disk, tmp_path, ranks):
    arguments = ["--trainer-timeout", str(TRAINER_TIMEOUT), "--threads", "1"]
    with paramd.LocalCluster(2, tmp_path, daemon_args=arguments) as cluster:
        team = Team(cluster.address, "soak", ranks)
        try:
            chaos = Chaos(cluster, disk, team, f"{SEED} {ranks}")
            chaos.harm_during_creation()
            wait_until(lambda: (job := chaos.job()) and job["step"] > 5, DEADLINE)
            for number, fault in enumerate(chaos.schedule(FAULTS // 2), 1):
                print(f"fault {number}: {fault.__name__}", flush=True)
                time.sleep(chaos.random.uniform(0, 0.2))
                rollbacks = chaos.count_rollbacks()
                may_lose_steps = fault()
                chaos.await_progress()
                assert may_lose_steps or chaos.count_rollbacks() == rollbacks
        finally:
            team.kill()
        wait_until(lambda: not chaos.ctl.job("soak")["trainers"])
        steps, weights = read_job(cluster.address, "soak")
        print(f"{steps} steps, {chaos.count_rollbacks()} rollbacks")
        for snapshot in chaos.ctl.snapshots("soak"):
            chaos.ctl.text("snapshot", "verify", "soak", snapshot)

        Team(cluster.address, "unbroken", sorted(set(ranks), key=str), steps, pause=0).join()
        assert_equal((steps, weights), read_job(cluster.address, "unbroken"))
