"""Real processes, harmed at random moments, end on an unbroken run's weights, bit for bit.

No step that a trainer was told of is undone or committed again, unless the test restores a snapshot
or takes every copy. $SOAK_FAULTS is how many faults there are in all, $SOAK_SEED chooses them, and
$SOAK_KINDS limits them to those that it names, with commas between.
"""

import os
import random
import time

import pytest

import namespaces
import paramd
from faults import break_connection
from node_cluster import ADDRESS, NodeCluster, keepers_under
from soak_faults import SHARES, TRAINER_TIMEOUT, Chaos, Recoveries, can_break_connections
from soak_trainers import JOB, Announcements, Board, Site, Team, read_job
from support import DEADLINE, assert_equal, wait_until

pytestmark = pytest.mark.slow

FAULTS = int(os.environ.get("SOAK_FAULTS", "0"))  # By default, each quick kind once.
SEED = int(os.environ.get("SOAK_SEED", "0"))
KINDS = os.environ["SOAK_KINDS"].split(",") if os.environ.get("SOAK_KINDS") else list(SHARES)
TEAMS = {"elastic": [None] * 3, "fixed": [0, 1]}
DAEMON_ARGS = [f"--trainer-timeout={TRAINER_TIMEOUT}", "--snapshot-every-steps=5", "--threads=1"]


def schedule(team, may_break_connections):
    """Returns that team's part of the faults."""
    kinds = [kind for kind in KINDS if may_break_connections or not kind.startswith("break_")]
    chooser = random.Random(SEED)
    if FAULTS == 0:
        faults = [kind for kind in kinds if kind != "partition_node_for_long"]
    else:
        total = sum(SHARES[kind] for kind in kinds)
        faults = [kind for kind in kinds for _ in range(int(FAULTS * SHARES[kind] / total))]
        faults += chooser.choices(kinds, [SHARES[kind] for kind in kinds], k=FAULTS - len(faults))
    part = faults[(list(TEAMS).index(team) + SEED) % len(TEAMS) :: len(TEAMS)]
    return chooser.sample(part, len(part))


@pytest.fixture(scope="module")
def recoveries():
    recoveries = Recoveries()
    yield recoveries
    print(f"\n\nSeed {SEED}. The time until training went on:\n{recoveries}")


@pytest.fixture
def nodes(disk, tmp_path):
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    with NodeCluster(tmp_path, DAEMON_ARGS) as nodes:
        yield nodes
    wait_until(lambda: not keepers_under(tmp_path))


def test_the_soak_can_break_connections(nodes):
    coordinator, shard = nodes.shards[:2]
    if not can_break_connections(shard.pid):
        pytest.skip("this system forbids pidfd_getfd, so the soak breaks no connections")
    wait_until(lambda: (nodes.status() or {}).get("ready"))
    for descriptor in namespaces.connections_of(shard.pid):
        break_connection(shard.pid, descriptor)
    wait_until(lambda: "shard 1 was lost" in coordinator.log())


@pytest.mark.timeout(300 + 15 * FAULTS)
@pytest.mark.parametrize("team_name", TEAMS)
def test_faults_change_no_result(nodes, disk, tmp_path, recoveries, team_name):
    ranks = TEAMS[team_name]
    site, board = Site(ADDRESS, nodes.switch.path), Board(tmp_path / "reports")
    announcements = Announcements(board)
    faults = schedule(team_name, can_break_connections(nodes.shards[0].pid))
    with Team(site, ranks, board) as team:
        chaos = Chaos(nodes, disk, team, announcements, f"{SEED} {team_name}")
        chaos.begin_with_harm_during_creation()
        for number, kind in enumerate(faults, 1):
            print(f"{time.strftime('%T')} fault {number} at step {announcements.step}: {kind}")
            seconds = chaos.inflict(kind)
            print(f"    training went on after {seconds:.2f} s", flush=True)
            recoveries.add(kind, seconds)
    wait_until(lambda: not nodes.paramctl("job", "list")["jobs"][0]["trainers"])
    steps, weights = read_job(site)
    print(f"{len(faults)} faults, {steps} steps")
    assert steps >= announcements.step
    for snapshot in nodes.paramctl("snapshot", "list", JOB)["snapshots"]:
        nodes.paramctl("snapshot", "verify", JOB, snapshot["name"])

    with paramd.LocalCluster(1) as cluster:
        site, board = Site(cluster.address), Board(tmp_path / "unbroken-reports")
        with Team(site, sorted(set(ranks), key=str), board, steps, pause=0) as unbroken:
            unbroken.join(DEADLINE + steps)
        assert_equal((steps, weights), read_job(site))
