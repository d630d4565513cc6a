"""Daemons on loopback that claim to be on nodes. Only the test restarts or replaces one."""

import contextlib
import itertools

import paramd
from daemons import Daemon
from paramctl import Paramctl
from support import batch, loss_of, wait_until


class HandCluster(contextlib.ExitStack):
    """`nodes` has one letter for each shard. `options` are those of `Daemon`.

    With `trainers_on`, only that node's daemons share memory with the test's trainers.
    """

    def __init__(self, folder, nodes, *args, shares_snapshots=True, trainers_on=None, **options):
        super().__init__()
        self._trainers_on = trainers_on
        self._folder, self._nodes, self._options = folder, nodes, options
        self._args = [*[f"--snapshot-dir={folder / 'snapshots'}"] * shares_snapshots, *args]
        # On a slow machine, a timed snapshot would change what the job survives.
        self._args.append("--snapshot-every-seconds=0")
        self._numbers = itertools.count()
        self.address, self.daemons = "127.0.0.1:0", {}

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for shard in range(len(self._nodes)):
                self.replace(shard)
            self.ctl = Paramctl(self)
            self.ctl.text("status", "--wait")
            on_failure.pop_all()
        return self

    def replace(self, shard, *args, shards=None):
        """Starts a daemon with an empty data directory."""
        self._start(shard, self._folder / f"daemon-{next(self._numbers)}", args, shards)

    def restart(self, shard):
        """Starts a daemon with the data directory of the last."""
        self._start(shard, self.daemons[shard].data_dir.parent, [])

    def kill(self, shard):
        self.daemons[shard].process.kill()
        self.daemons[shard].process.wait()

    def wait_until_it_survives(self, job, *faults):
        wait_until(lambda: (self.ctl.job(job.name) or {}).get("survives") in faults)

    def _start(self, shard, folder, args, shards=None):
        place = f"--coordinator={self.address}" if shard else f"--listen={self.address}"
        own = [f"--shard-index={shard}", f"--node={self._nodes[shard]}", place, *args]
        own.append(f"--shards={shards or len(self._nodes)}")
        own += ["--transports=grpc"] * (self._trainers_on not in (None, self._nodes[shard]))
        daemon = self.enter_context(Daemon(folder, *self._args, *own, **self._options))
        self.daemons[shard] = daemon
        if shard == 0:
            self.address = daemon.address


def take_step(trainer):
    """Computes the next step until it commits. No earlier one may have been undone."""
    step = trainer.job.step
    while True:
        trainer.optimizer.zero_grad()
        with contextlib.suppress(paramd.StepAborted):
            loss_of(trainer.model, batch(step)).backward()
            trainer.optimizer.step()
            break
        assert trainer.job.step == step
    assert trainer.job.step == step + 1
