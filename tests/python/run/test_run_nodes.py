"""paramd-run on several nodes, which are launchers on loopback."""

import os
import re
import signal
import socket

import pytest
import torch

from launching import PARAMD_RUN
from paramd._cluster import ask
from paramd._run import network
from run_support import (
    SCRIPT,
    assert_trained_as_one_process,
    data_dirs,
    is_running,
    launchers,
    starts,
)
from support import DEADLINE, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(tmp_path):
    with launchers(tmp_path) as launch:
        yield launch


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def static(port, node):
    return ["--nnodes", 2, "--node-rank", node, "--master-addr", "127.0.0.1", "--master-port", port]


def c10d(port, node, nodes=2):
    """The rendezvous picks the node's rank."""
    return ["--nnodes", nodes, "--rdzv_backend", "c10d", "--rdzv_endpoint", f"127.0.0.1:{port}"]


def shell(program):
    return ["--no-python", "sh", "-c", program]


@pytest.mark.parametrize("rendezvous", [static, c10d])
def test_nodes_share_a_cluster_and_restart_together(launch, tmp_path, port, rendezvous):
    inherited = {"PARAMD_SNAPSHOT_DIR": "inherited", "PARAMD_CREDENTIALS": "inherited"}
    nodes = [launch(*rendezvous(port, node), SCRIPT, "kill:1:2", **inherited) for node in range(2)]
    for node in nodes:
        assert node.ends_with(0).messages[1:2] == [
            "rank 1 was killed by SIGKILL; restarting the workers (1 of 3)"
        ]
    assert_trained_as_one_process(tmp_path)
    records = starts(tmp_path)
    launches = [(each["TORCHELASTIC_RESTART_COUNT"], each["step"]) for each in records]
    assert launches == [("0", 0), ("0", 0), ("1", 2), ("1", 2)]
    assert len({(each["PARAMD_ADDRESS"], each["PARAMD_JOB_NAME"]) for each in records}) == 1
    assert sum("PARAMD_SNAPSHOT_DIR" in each for each in records) == 2
    assert data_dirs(tmp_path) == []  # On whichever node rank 0 has saved the model.


def test_shards_admit_only_the_nodes_of_their_run(launch, tmp_path, port, registry):
    worker = """
        "$0" status && cp -rp "$PARAMD_CREDENTIALS" keys-$RANK || exit 1
        echo "$PARAMD_ADDRESS $PARAMD_CREDENTIALS" >part-$RANK; mv part-$RANK seen-$RANK
        until [ -e go-on ]; do sleep 0.1; done
    """
    paramctl = PARAMD_RUN.with_name("paramctl")
    nodes = [launch(*static(port, node), *shell(worker), paramctl) for node in range(2)]
    for rank, node in enumerate(nodes):
        node.wait_for((tmp_path / f"seen-{rank}").exists)
    address, folder = (tmp_path / "seen-1").read_text().split()
    keys = tmp_path / "keys-1"
    modes = {each.name: each.stat().st_mode & 0o777 for each in [keys, *keys.iterdir()]}
    assert modes == {"keys-1": 0o700, "ca.crt": 0o600, "token": 0o600}

    # On either node, the user's own paramctl needs neither the address nor the credentials.
    assert ask(address, DEADLINE, "status").returncode == 0
    assert ask(None, DEADLINE, "job", "list").returncode == 0

    token = (keys / "token").read_bytes().strip()
    (keys / "token").unlink()
    refusal = ask(address, DEADLINE, "--credentials", str(keys), "status")
    assert refusal.returncode == 1
    assert "token" in refusal.stderr
    store = torch.distributed.TCPStore("127.0.0.1", port)
    values = [store.get(key) for key in store.list_keys()]
    assert not any(token in value or b"PRIVATE KEY" in value for value in values)
    assert len({key.read_text() for key in tmp_path.glob("*/credentials-*/tls.key")}) == 2

    (tmp_path / "go-on").touch()
    for node in nodes:
        assert token.decode() not in node.ends_with(0).output
    assert not os.path.exists(folder)


def test_finished_node_is_restarted_and_a_failure_on_one_ends_all(launch, tmp_path, port):
    # Neither worker would notice the other's end by itself.
    first = "if [ -e finished ]; then touch again; sleep 300; else touch finished; fi"
    second = """
        if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then
            until [ -e finished ]; do sleep 0.1; done; kill -9 $$
        fi
        until [ -e again ]; do sleep 0.1; done; exit 5
    """
    nodes = [launch(*static(port, node), *shell(text)) for node, text in enumerate([first, second])]
    for node in nodes:
        assert node.ends_with(5).messages[1:] == [
            "rank 1 was killed by SIGKILL; restarting the workers (1 of 3)",
            "rank 1 exited with status 5 without a new step, so it is not restarted",
        ]


def test_any_node_can_be_replaced_but_ctrl_c_on_the_first_ends_the_run(launch, tmp_path, port):
    def start(node, *options):
        worker = 'echo "as $PARAMD_JOB_NAME"; touch $RANK-$TORCHELASTIC_RESTART_COUNT; sleep 300'
        return launch(*static(port, node), *options, *shell(worker))

    host, other = start(0), start(1, "--job-name", "named by one")
    other.wait_for((tmp_path / "1-0").exists)
    other.process.kill()
    other = start(1)
    other.wait_for((tmp_path / "1-1").exists)
    host.wait_for((tmp_path / "0-1").exists)
    assert "as named by one" in other.output
    assert re.match("node 1 was replaced.*; restarting", host.messages[1])

    folders = set(data_dirs(tmp_path))
    host.process.kill()
    assert "--no-such-option" in start(0, "--shard-args=--no-such-option").ends_with(1).output
    host = start(0)
    host.wait_for((tmp_path / "0-2").exists)
    assert "as named by one" in host.output
    assert set(data_dirs(tmp_path)) == folders  # It has found its predecessor's.

    host.process.send_signal(signal.SIGINT)
    host.ends_with(130)
    assert other.process.wait(DEADLINE) == 1
    assert other.messages[-1] == "node 0, which the others need, has stopped"
    assert len(data_dirs(tmp_path)) == 1  # That of the node that was killed first.


def test_node_gives_up_if_the_first_is_not_replaced(launch, tmp_path, port):
    worker = shell("touch $RANK; sleep 300")
    host = launch(*static(port, 0), *worker)
    other = launch(*static(port, 1), "--rdzv-conf=timeout=10", *worker)
    host.wait_for((tmp_path / "0").exists)
    other.wait_for((tmp_path / "1").exists)
    children = host.descendants() + other.descendants()
    host.process.kill()
    assert other.process.wait(DEADLINE) == 1
    lost, given_up = other.messages[-2:]
    assert lost.startswith(f"the rendezvous at 127.0.0.1:{port} failed: ")
    assert given_up == "the first node was not replaced within 10 s"
    wait_until(lambda: not any(map(is_running, children)))


def test_late_node_joins_the_run_of_an_elastic_group(launch, tmp_path, port):
    worker = shell('echo "as $PARAMD_JOB_NAME"; touch started; [ $WORLD_SIZE = 2 ] || sleep 300')
    words = [*c10d(port, None, "1:2"), "--rdzv-conf", "last_call_timeout=1"]
    host = launch(*words, "--local-addr", "127.0.0.2", *worker)
    host.wait_for((tmp_path / "started").exists)
    late = launch(*words, *worker).ends_with(0)
    _, name, _ = host.ends_with(0).messages[0].split("'", 2)
    assert f"as {name}\n" in late.output
    assert " on 1 shard (cpu) of the 2 at 127.0.0.2:" in late.messages[0]


def test_nodes_that_differ_in_name_are_refused(launch, tmp_path, port):
    nodes = [launch(*static(port, node), "--job-name", f"n{node}", SCRIPT) for node in range(2)]
    for node in nodes:
        assert node.ends_with(1).messages == ["the nodes differ in --job-name: 'n0', 'n1'"]
    assert list(tmp_path.iterdir()) == []


def test_shards_listen_where_the_other_nodes_see_their_host():
    assert network.most_public(["127.0.1.1", "0.0.0.0", "192.0.2.7"]) == "192.0.2.7"
    assert network.most_public(["0.0.0.0", "127.0.0.3"]) == "127.0.0.3"


def test_only_a_listening_socket_makes_a_host():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert network.listens_on(port)
        with socket.create_connection(("127.0.0.1", port)) as client:
            assert not network.listens_on(client.getsockname()[1])
    assert not network.listens_on(port)
