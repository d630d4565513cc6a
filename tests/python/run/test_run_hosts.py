"""paramd-run on hosts that share neither a network stack nor a file system."""

import os
import re
import time
from pathlib import Path

import pytest

import hosts_script
import namespaces
from run_hosts import Hosts
from slurm import Slurm
from support import DEADLINE, wait_until

pytestmark = pytest.mark.slow

FIRST = "10.1.9.9"
STATIC = ["--nnodes=2", f"--master-addr={FIRST}"]
SCRIPT = hosts_script.__file__
RECIPE = Path(__file__).parents[3] / "deploy" / "slurm.sbatch"


@pytest.fixture
def hosts(tmp_path):
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    with Hosts(tmp_path) as hosts:
        yield hosts


def c10d(host, nodes):
    words = [f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint={FIRST}"]
    settings = f"is_host={host.address == FIRST},last_call_timeout=10"
    return [*words, f"--rdzv-conf={settings}", f"--local-addr={host.address}"]


def wait_at(step, *group, survives="NODE"):
    for host in group:
        host.launcher.wait_for(lambda host=host: f"waiting at step {step}" in last_launch(host))
    wait_until(lambda: group[-1].status()["jobs"][0]["survives"] == survives)


def last_launch(host):
    return host.launcher.output.rpartition(" starts at step ")[2]


def first_steps(host):
    return [int(step) for step in re.findall(r" starts at step (\d+)", host.launcher.output)]


def output_at_exit(host, status):
    """It has torch's stack trace if the host has lost its rendezvous store."""
    assert host.launcher.process.wait(DEADLINE * 2) == status, host.launcher.output
    assert "paramd/_run/" not in host.launcher.output
    return host.launcher.output


def assert_finished(*group):
    outputs = [output_at_exit(host, 0) for host in group]
    assert sum("the weights are those of plain PyTorch" in each for each in outputs) == 1
    wait_until(lambda: all(host.is_idle for host in group))


def test_each_node_is_replaced_in_turn_without_losing_a_step(hosts):
    def start(node):
        host = hosts.add(None if node else FIRST)
        host.run(*STATIC, f"--node-rank={node}", f"--shards={node + 1}", SCRIPT, 2, 4)
        return host

    first, second = start(0), start(1)
    wait_at(2, first, second)
    assert second.status()["nodes"] == 2
    assert [len(list(host.disk.glob("*/snapshots"))) for host in (first, second)] == [1, 0]

    first.vanish()
    first = start(0)
    wait_at(2, first, survives="CLUSTER")
    (hosts.folder / "go-2").touch()
    wait_at(4, first, second)
    assert first_steps(second) == [0, 2]

    second.vanish()
    second = start(1)
    second.launcher.wait_for(lambda: first_steps(second))
    (hosts.folder / "go-4").touch()
    assert_finished(first, second)
    assert (first_steps(first), first_steps(second)) == ([2, 4], [4])
    assert [each.name for host in (first, second) for each in host.disk.iterdir()] == ["weights.pt"]


@pytest.mark.nodes
def test_an_evicted_first_node_is_replaced_under_c10d(hosts):
    first, second = hosts.add(FIRST), hosts.add()
    for host in (first, second):
        host.run(*c10d(host, 2), SCRIPT, 2)
    wait_at(2, first, second)
    first.launcher.process.terminate()
    first.launcher.ends_with(143)
    first.vanish()
    first = hosts.add(FIRST)
    first.run(*c10d(first, 2), SCRIPT, 2)
    first.launcher.wait_for(lambda: first_steps(first))
    (hosts.folder / "go-2").touch()
    assert_finished(first, second)
    assert first_steps(second) == [0, 2]


@pytest.mark.nodes
def test_a_node_that_returns_after_it_was_replaced_leaves_the_run_alone(hosts):
    first, old, new = hosts.add(FIRST), hosts.add(), hosts.add()
    first.run(*STATIC, "--node-rank=0", SCRIPT, 2, 4)
    old.run(*STATIC, "--node-rank=1", SCRIPT, 2, 4)
    wait_at(2, first, old)
    old.node.cut_off()
    new.run(*STATIC, "--node-rank=1", SCRIPT, 2, 4)
    new.launcher.wait_for(lambda: first_steps(new))
    (hosts.folder / "go-2").touch()
    wait_at(4, first, new)
    old.node.connect()
    assert "another launcher has replaced this one as node 1" in output_at_exit(old, 1)
    (hosts.folder / "go-4").touch()
    assert_finished(first, new)
    assert first_steps(first) == [0, 2]


@pytest.mark.nodes
def test_shards_that_began_alone_on_loopback_move_to_where_a_new_node_sees_them(hosts):
    first, second = hosts.add(FIRST), hosts.add()
    words = ["--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost"]
    first.run(*words, "--rdzv-conf=is_host=1,last_call_timeout=10", SCRIPT, 2)
    first.launcher.wait_for(lambda: "waiting at step 2" in first.launcher.output)
    assert " at 127.0.0.1:" in first.launcher.messages[0]
    second.run(*c10d(second, "1:2"), SCRIPT, 2)
    second.launcher.wait_for(lambda: first_steps(second))
    (hosts.folder / "go-2").touch()
    assert_finished(first, second)
    assert first_steps(second) == [2]


@pytest.mark.nodes
def test_an_elastic_run_grows_and_then_goes_on_without_a_lost_node(hosts):
    first, second = hosts.add(FIRST), hosts.add()
    first.run(*c10d(first, "1:4"), SCRIPT, 2, 4)
    wait_at(2, first, survives="DAEMON")
    second.run(*c10d(second, "1:4"), SCRIPT, 2, 4)
    second.launcher.wait_for(lambda: first_steps(second))
    (hosts.folder / "go-2").touch()
    wait_at(4, first, second)

    second.vanish()
    first.launcher.wait_for(lambda: len(first_steps(first)) == 3)
    assert [each for each in first.launcher.messages if "moving" in each] == [
        "moving the jobs from 1 to 2 shards",
        "moving the jobs from 2 to 1 shards",
    ]
    (hosts.folder / "go-4").touch()
    assert_finished(first)
    assert first_steps(first) == [0, 2, 4]


@pytest.mark.nodes
def test_a_run_that_ends_without_a_lost_node_is_saved_from_the_standbys(hosts):
    first, second = hosts.add(FIRST), hosts.add()
    words = ["--max-restarts=0", "--job-name=run", "--shard-args=--snapshot-dir own", SCRIPT, 2]
    for node, host in enumerate([first, second]):
        host.run(*STATIC, f"--node-rank={node}", "--data-dir=kept", *words)
    wait_at(2, first, second)
    second.kill()
    (hosts.folder / "go-2").touch()
    assert "the committed steps are in" in first.launcher.ends_with(1).output
    wait_until(lambda: first.is_idle)

    first.run("--data-dir=kept", *words)
    assert_finished(first)
    assert first_steps(first) == [2]


@pytest.mark.nodes
def test_a_job_that_was_lost_with_the_first_node_is_not_begun_again(hosts):
    first, second = hosts.add(FIRST), hosts.add()
    first.run(*STATIC, "--node-rank=0", SCRIPT, 2)
    second.run(*STATIC, "--node-rank=1", "--shards=0", SCRIPT, 2)
    wait_at(2, second, first, survives="DAEMON")
    time.sleep(5)  # The second launcher must have seen the steps.
    first.vanish()
    first = hosts.add(FIRST)
    first.run(*STATIC, "--node-rank=0", SCRIPT, 2)
    for host in (first, second):
        assert "was lost with the first node at step 2" in output_at_exit(host, 1)


@pytest.mark.nodes
def test_slurms_recipe_saves_when_cancelled_and_goes_on_when_submitted_again(hosts):
    if not os.path.exists("/usr/sbin/slurmd"):
        pytest.skip("Slurm is not installed; see scripts/install-packages.sh")
    slurm, log = Slurm(hosts, 2), hosts.folder / "slurm.out"
    log.touch()
    submit = ["sbatch", "--parsable", "--nodes=2", f"--output={log}"]

    def wait_for_the_end():
        wait_until(lambda: not slurm.call("squeue", "--noheader"), DEADLINE)

    slurm.call(*submit, RECIPE, SCRIPT)
    wait_for_the_end()
    assert "Give sbatch a --job-name" in log.read_text()

    job = slurm.call(*submit, "--job-name=run1", RECIPE, SCRIPT, 2).strip()
    wait_until(lambda: log.read_text().count("waiting at step 2") == 2, DEADLINE)
    slurm.call("scancel", job)
    wait_for_the_end()
    assert "the committed steps are in" in log.read_text(), log.read_text()

    slurm.call(*submit, "--job-name=run1", RECIPE, SCRIPT)
    wait_for_the_end()
    assert re.findall(r"of 2 starts at step (\d)", log.read_text()) == list("0022"), log.read_text()
    assert "the weights are those of plain PyTorch" in log.read_text()
    assert [len(list(host.disk.glob("*/snapshots"))) for host in slurm.nodes] == [1, 0]
    assert not list(hosts.folder.glob("*/*/credentials-*"))
