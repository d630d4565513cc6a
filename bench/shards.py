"""Starts the daemons of a benchmark."""

import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.hosts import Host
from bench.options import paramctl
from bench.settings import Workload

PORT = 7070


class Cluster(NamedTuple):
    address: str
    pids: list[int]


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

    with LocalCluster(
        workload.shards,
        device=workload.device,
        daemon_args=make_credentials(credentials) if credentials else [],
        credentials=credentials or "",
    ) as cluster:
        yield Cluster(cluster.address, list(cluster.pids))


@contextmanager
def on_hosts(hosts: Sequence[Host], folder: Path) -> Iterator[Cluster]:
    """One on each."""
    cluster = Cluster(f"{hosts[0].address}:{PORT}", [])
    with ExitStack() as stack:
        for index, host in enumerate(hosts):
            command = [str(Path(sys.executable).with_name("paramd")), "--insecure"]
            command += [f"--listen={host.address}:{PORT}", f"--data-dir={folder}/{index}"]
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
