"""The soak's faults. Each harms a cluster that is training, and ends once it trains again."""

import collections
import contextlib
import random
import signal
import statistics
import time

import namespaces
from faults import break_connection, paused
from node_cluster import ADDRESS
from soak_trainers import JOB, Reader, Site
from support import DEADLINE

TRAINER_TIMEOUT = 3
# By then gRPC's keepalive has closed every connection to a silent peer.
LONG_OUTAGE = 70

_MAY_ROLL_BACK = ("harm_during_a_restore", "lose_all_memory")
SHARES = {}  # By the name of a fault: how many of it a long run has, relative to the others.


def _fault(share):
    def register(method):
        SHARES[method.__name__] = share
        return method

    return register


def can_break_connections(pid):
    try:
        break_connection(pid, 0)  # Its standard input, which is no connection.
    except PermissionError:
        return False
    return True


class Recoveries:
    """The times from the end of a fault until a step that began after it has committed.

    A fault ends when the network is whole again, or a process is continued, or a successor is
    started, or a resize is asked for.
    """

    def __init__(self):
        self._seconds = collections.defaultdict(list)

    def add(self, kind, seconds):
        self._seconds[kind].append(seconds)

    def __str__(self):
        lines = [f"{'fault':<44}{'count':>6}{'median':>10}{'worst':>10}"]
        for kind in filter(self._seconds.__contains__, SHARES):
            times = self._seconds[kind]
            median = statistics.median(times)
            lines.append(f"{kind:<44}{len(times):>6}{median:>8.2f} s{max(times):>8.2f} s")
        return "\n".join(lines)


class Chaos:
    """Each fault returns the seconds that training took to go on."""

    def __init__(self, cluster, disk, team, announcements, seed):
        self._cluster, self._disk, self._team = cluster, disk, team
        self._announcements = announcements
        self._random = random.Random(seed)

    def inflict(self, kind):
        time.sleep(self._random.uniform(0, 0.1))
        rollbacks = self._cluster.count_rollbacks()
        seconds = getattr(self, kind)()
        self._await_all_daemons()
        if kind not in _MAY_ROLL_BACK:
            assert self._cluster.count_rollbacks() == rollbacks, "the job was rolled back"
        return seconds

    def wait_until(self, condition, what):
        """No process may end by itself meanwhile, and no step may be undone."""
        deadline = time.monotonic() + DEADLINE
        while not condition():
            self._cluster.check_running()
            self._announcements.read()
            assert self._team.pids
            assert time.monotonic() < deadline, f"no {what}; status: {self._cluster.status()}"
            time.sleep(0.02)

    def begin_with_harm_during_creation(self):
        with self._disk.fault("stall-writes"):
            self.wait_until(self._disk.has_stalled, "first snapshot")
            self._random.choice([self._restart_some_daemons, self._replace_some_trainers])()
        self._await_training()

    # Trainers.

    @_fault(8)
    def kill_trainers(self):
        self._replace_some_trainers()
        return self._await_training()

    @_fault(3)
    def pause_trainer(self):
        with paused(self._random.choice(self._team.pids)):
            self._sleep_a_while()
        return self._await_training()

    @_fault(10)
    def break_trainer_connections(self):
        self._break_connections(self._random.choice(self._team.pids))
        return self._await_training()

    # Daemons that keep their memory.

    @_fault(10)
    def break_daemon_connections(self):
        self._break_connections(self._random.choice(self._members()).pid)
        return self._await_training()

    @_fault(3)
    def pause_daemon(self):
        self._pause_a_daemon()
        return self._await_training()

    @_fault(10)
    def kill_shard(self):
        self._restart([self._random.choice(self._members(at_least=2)[1:])])
        return self._await_training()

    @_fault(10)
    def kill_coordinator(self):
        self._restart(self._cluster.shards[:1])
        return self._await_training()

    @_fault(8)
    def kill_all_daemons(self):
        self._restart(self._cluster.shards)
        return self._await_training()

    @_fault(8)
    def kill_daemons_as_they_recover(self):
        self._restart_some_daemons()
        time.sleep(self._random.uniform(0, 0.3))
        self._restart_some_daemons()
        return self._await_training()

    @_fault(4)
    def kill_keepers_then_daemons(self):
        shards = self._some(self._members())
        killed = {keeper for shard in shards for keeper in shard.keepers()}
        assert len(killed) >= len(shards), "a daemon that holds a job has no keeper"
        for keeper in killed:
            keeper.kill()
        self.wait_until(lambda: all({*shard.keepers()} - killed for shard in shards), "new keepers")
        self._await_training()
        self._restart(shards)
        return self._await_training()

    @_fault(4)
    def stop_daemons(self):
        shards = self._some(self._cluster.shards)
        for shard in shards:
            shard.process.send_signal(signal.SIGTERM)
        for shard in shards:
            assert shard.wait() == 0, shard.describe()
        for shard in shards:
            shard.start()
        return self._await_training()

    @_fault(6)
    def resize(self):
        size = len(self._members())
        sizes = [each for each in range(1, len(self._cluster.shards) + 1) if each != size]
        return self._resize(self._random.choice(sizes))

    # The disk.

    @_fault(2)
    def fill_the_disk(self):
        with self._disk.fault("full"):
            self.wait_until(lambda: self._job()["snapshot_error"], "failed snapshot")
            self._restart_some_daemons()
            seconds = self._await_training()
        self._cluster.paramctl("snapshot", "create", JOB, self._new_name())
        return seconds

    @_fault(5)
    def harm_during_a_snapshot(self):
        return self._harm_during("snapshot", "create", JOB, self._new_name())

    @_fault(3)
    def harm_during_a_restore(self):
        name = self._new_name()
        step = self._cluster.paramctl("snapshot", "create", JOB, name)["step"]
        self._await_training()
        with self._announcements.allowing_return_to(step):
            return self._harm_during("snapshot", "restore", JOB, name)

    # Memory and nodes.

    @_fault(6)
    def lose_the_memory_of_a_node(self):
        shards = self._cluster.shards_on(self._choose_node())
        for shard in shards:
            shard.lose_memory()
        for shard in shards:
            shard.start()
        return self._await_training()

    @_fault(2)
    def lose_all_memory(self):
        """The job returns to its head snapshot."""
        with self._announcements.allowing_return_to(self._job()["head_info"]["step"]):
            for shard in self._cluster.shards:
                shard.lose_memory()
            for shard in self._cluster.shards:
                shard.start()
            return self._await_training()

    @_fault(5)
    def lose_node(self):
        return self._lose_and_replace(self._choose_node(first=1))

    @_fault(3)
    def lose_coordinator_node(self):
        return self._lose_and_replace(self._choose_node(last=0))

    @_fault(3)
    def lose_node_and_kill_daemons(self):
        node = self._choose_node()
        shards = self._cluster.shards_on(node)
        self._vanish(node)
        self._cluster.replace(shards)
        time.sleep(self._random.uniform(0, 0.3))
        self._restart_some_daemons()
        return self._await_training()

    @_fault(3)
    def lose_node_and_resize(self):
        node = self._choose_node(first=1)
        shards = self._cluster.shards_on(node)
        self._vanish(node)
        seconds = self._resize(self._random.randint(1, shards[0].index))
        self._cluster.replace(shards)
        return seconds

    # Partitions.

    @_fault(5)
    def partition_node(self):
        return self._partition(self._sleep_a_while)

    @_fault(3)
    def partition_node_and_kill_daemons(self):
        def kill_and_wait():
            self._restart_some_daemons()
            time.sleep(self._random.uniform(0, 0.5))

        return self._partition(kill_and_wait)

    @_fault(0.2)
    def partition_node_for_long(self):
        return self._partition(lambda: time.sleep(LONG_OUTAGE))

    @_fault(2)
    def replaced_node_returns(self):
        return self._replace_and_bring_back(self._choose_node(first=1))

    @_fault(2)
    def replaced_coordinator_returns(self):
        return self._replace_and_bring_back(self._choose_node(last=0))

    @_fault(1)
    def replaced_node_outlives_its_successor(self):
        """It serves again, but its memory is out of date and must not be used."""
        node = self._choose_node(first=1)
        shards = self._cluster.shards_on(node)
        node.cut_off()
        self._cluster.replace(shards)
        self._await_training()
        self._await_standbys()
        self._await_all_daemons()
        successor = self._cluster.shards[shards[0].index].node
        successors = {shard.address for shard in self._cluster.shards_on(successor)}
        self._cluster.remove(successor)
        # A daemon that finds its place taken exits, so the successor's loss must be known first.
        self.wait_until(lambda: not successors & self._addresses_of_joined(), "news of the loss")
        self._cluster.take_back(node)
        node.connect()
        return self._await_training()

    def _some(self, items):
        return self._random.sample(items, self._random.randint(1, len(items)))

    def _new_name(self):
        return f"named-{self._random.getrandbits(32)}"

    def _sleep_a_while(self):
        time.sleep(self._random.choice([0.3, 0.6, TRAINER_TIMEOUT + 0.5]))

    def _job(self):
        (job,) = self._cluster.paramctl("job", "list")["jobs"]
        return job

    def _members(self, at_least=1):
        """Returns the shards that are no spares, after growing the cluster if need be."""
        size = sum(not each["spare"] for each in self._cluster.paramctl("status")["shards"])
        if size < at_least:
            size = self._random.randint(at_least, len(self._cluster.shards))
            self._resize(size)
        return self._cluster.shards[:size]

    def _choose_node(self, first=0, last=None):
        """Returns the node of a shard in that range, once the job says that it would survive."""
        members = self._members(at_least=2)
        self._await_standbys()
        last = len(members) - 1 if last is None else last
        return members[self._random.randint(first, last)].node

    def _await_standbys(self):
        self.wait_until(lambda: self._job()["survives"] == "NODE", "standbys")

    def _addresses_of_joined(self):
        status = self._cluster.status() or {"shards": []}
        return {each["address"] for each in status["shards"] if each["up"]}

    def _await_all_daemons(self):
        addresses = {shard.address for shard in self._cluster.shards}
        self.wait_until(lambda: self._addresses_of_joined() == addresses, "spares")

    def _await_training(self):
        """Waits for a step by every trainer, and returns the time until the first."""
        self._announcements.begin_watch()
        seconds = self._announcements.seconds_until_steps
        self.wait_until(lambda: len(seconds()) == len(self._team.pids), "step by every trainer")
        return min(seconds())

    def _replace_some_trainers(self):
        for pid in self._some(self._team.pids):
            self._team.replace(pid)

    def _pause_a_daemon(self):
        with paused(self._random.choice(self._members()).pid):
            self._sleep_a_while()

    def _restart(self, shards):
        for shard in shards:
            shard.process.kill()
        for shard in shards:
            assert shard.wait() == -signal.SIGKILL, shard.describe()
        for shard in shards:
            shard.start()

    def _restart_some_daemons(self):
        self._restart(self._some(self._cluster.shards))

    def _break_connections(self, pid):
        # How many there are varies between runs, and must not change the later choices.
        chooser = random.Random(self._random.random())
        descriptors = namespaces.connections_of(pid)
        chooser.shuffle(descriptors)
        for descriptor in descriptors[: chooser.randint(1, len(descriptors) or 1)]:
            break_connection(pid, descriptor)

    def _resize(self, size):
        asked = time.monotonic()
        self._cluster.paramctl("resize", size)
        return time.monotonic() - asked + self._await_training()

    def _harm_during(self, *words):
        """The command may succeed or fail, but must end."""
        harms = [self._restart_some_daemons] * 2 + [
            self._replace_some_trainers,
            self._pause_a_daemon,
        ]
        with self._disk.fault("slow"), self._cluster.start_paramctl(*words) as command:
            time.sleep(self._random.uniform(0.02, 0.3))
            self._random.choice(harms)()
            harmed = time.monotonic()
            _, complaint = command.communicate(timeout=DEADLINE)
            assert command.returncode in (0, 1), complaint
        return time.monotonic() - harmed + self._await_training()

    def _vanish(self, node):
        if self._random.random() < 0.5:  # Otherwise its connections are closed as it goes.
            node.cut_off()
        self._cluster.remove(node)

    @contextlib.contextmanager
    def _silenced(self, node):
        """Cuts it off. Shard 0 also freezes, or it would still show life in the snapshot directory,
        which a real node reaches over the network too."""
        first = self._cluster.shards_on(node)[0]
        node.cut_off()
        with paused(first.pid) if first.index == 0 else contextlib.nullcontext():
            yield

    def _lose_and_replace(self, node):
        shards = self._cluster.shards_on(node)
        if self._random.random() < 0.5:  # Its connections are closed, as in a shutdown.
            self._cluster.remove(node)
            self._cluster.replace(shards)
            return self._await_training()
        with self._silenced(node):
            self._cluster.replace(shards)
            seconds = self._await_training()
            self._cluster.remove(node)
        return seconds

    def _partition(self, meanwhile):
        node = self._random.choice(self._members()).node
        node.cut_off()
        meanwhile()
        node.connect()
        return self._await_training()

    def _replace_and_bring_back(self, node):
        """Its daemons must exit, and a reader on that node must not get an old step from them."""
        members = self._members()
        shards = self._cluster.shards_on(node)
        with Reader(Site(ADDRESS, node.path)) as reader:
            reader.read()
            with self._silenced(node):
                self._cluster.replace(shards)
                seconds = self._await_training()
                announced = self._announcements.step
                reader.ask()
                node.connect()
            for shard in shards:
                if shard in members:
                    assert shard.wait() == 1, shard.describe()
            node.give_up_service_address()
            step, _ = reader.answer()
            assert step >= announced, f"step {step} was read after step {announced} was announced"
        self._cluster.remove(node)
        self._await_training()
        return seconds
