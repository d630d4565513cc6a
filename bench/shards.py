"""Starts the daemons of a benchmark."""

import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from bench import history
from bench.hosts import Host
from bench.options import BenchError, paramctl
from bench.settings import Daemons, Workload

PORT = 7070


class Cluster(NamedTuple):
    address: str
    pids: list[int]


def keepers_of(daemons: Sequence[int]) -> list[int]:
    """The processes that hold those daemons' memory for a successor."""
    return [child.pid for pid in daemons for child in psutil.Process(pid).children()]


def make_credentials(folder: Path) -> list[str]:
    """Makes `folder` a client's credentials, and returns the flags of daemons that accept them."""
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=bench"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "ca.crt"]
    subprocess.run(request, cwd=folder, check=True, capture_output=True)
    (folder / "token").write_text(secrets.token_hex())
    files = {"tls-ca": "ca.crt", "tls-cert": "ca.crt", "tls-key": "key", "token-file": "token"}
    return [f"--{flag}={folder / name}" for flag, name in files.items()]


@contextmanager
def on_this_host(workload: Workload, credentials: Path | None) -> Iterator[Cluster]:
    """With a folder for `credentials`, the daemons want TLS and a token."""
    from paramd import LocalCluster  # The peers' runs need no build.

    gpus = [f"cuda:{index}" for index in range(workload.shards)]
    with LocalCluster(
        workload.shards,
        device=gpus if workload.device == "cuda" else workload.device,
        daemon_args=make_credentials(credentials) if credentials else [],
        credentials=credentials or "",
    ) as cluster:
        yield Cluster(cluster.address, list(cluster.pids))


@contextmanager
def by_hand(
    count: int, daemons: Daemons, folder: Path, snapshot_dir: str = ""
) -> Iterator[Cluster]:
    """Deleting `folder` afterwards ends their keepers."""
    programs = history.python_of(daemons.commit).parent
    address, pids = "", []
    with ExitStack() as stack:
        for index in range(count):
            command = [str(programs / "paramd"), "--listen=127.0.0.1:0", f"--shard-index={index}"]
            command += [f"--data-dir={folder}/{index}", "--snapshot-every-seconds=0"]
            command += [f"--snapshot-dir={snapshot_dir or folder / 'snapshots'}"]
            command += [f"--coordinator={address}" if index else f"--shards={count}"]
            command += [f"--node=node-{index}"] if daemons.own_nodes else []
            log = folder / f"shard{index}.log"
            with log.open("w") as file:
                daemon = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
            assert daemon.stdout is not None
            if not (announcement := daemon.stdout.readline()):
                raise BenchError(f"shard {index} did not start:\n{log.read_text()}")
            address = address or announcement.split()[-1]
            pids.append(daemon.pid)
        wait = ["status", "--wait", "--timeout=60", f"--address={address}"]
        subprocess.run([programs / "paramctl", *wait], check=True, stdout=subprocess.DEVNULL)
        yield Cluster(address, pids)


@contextmanager
def on_hosts(
    hosts: Sequence[Host], folder: Path, standbys: bool, relays: bool
) -> Iterator[Cluster]:
    """One on each."""
    cluster = Cluster(f"{hosts[0].address}:{PORT}", [])
    with ExitStack() as stack:
        for index, host in enumerate(hosts):
            command = [str(Path(sys.executable).with_name("paramd")), "--insecure"]
            command += [f"--listen={host.address}:{PORT}", f"--data-dir={folder}/{index}"]
            command += [f"--snapshot-dir={folder}/snapshots", "--snapshot-every-seconds=0"]
            command += [f"--node=node-{index if standbys else 0}"]
            command += [] if relays else ["--relay-memory=0"]
            if index == 0:
                command.append(f"--shards={len(hosts)}")
            else:
                command += [f"--shard-index={index}", f"--coordinator={cluster.address}"]
            log = stack.enter_context((folder / f"shard{index}.log").open("w"))
            with host.entered():
                daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.kill)
            cluster.pids.append(daemon.pid)
        with hosts[0].entered():
            paramctl("status", "--wait", "--timeout=60", f"--address={cluster.address}")
        yield cluster
