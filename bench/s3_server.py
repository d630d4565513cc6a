"""Runs SeaweedFS as an S3 server, for the benchmark and the tests."""

import json
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "snapshots"
REGION = "eu-north-1"


class S3Server(NamedTuple):
    url: str
    key_id: str
    secret: str

    def variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self, **settings: Any) -> Any:
        config = Config(
            proxies={},
            retries={"mode": "standard", "total_max_attempts": 1},
            request_checksum_calculation="when_required",
            max_pool_connections=32,
            **settings,
        )
        session = boto3.Session(self.key_id, self.secret, region_name=REGION)
        return session.client("s3", endpoint_url=self.url, config=config)


def _port_flags() -> dict[str, int]:
    with ExitStack() as stack:
        return {
            f"{service}.{port}": stack.enter_context(
                socket.create_server(("127.0.0.1", 0))
            ).getsockname()[1]
            for service in ("master", "volume", "filer", "s3")
            for port in ("port", "port.grpc")
        }


@contextmanager
def running(weed: str, folder: Path, host: str = "127.0.0.1") -> Iterator[S3Server]:
    """The server has one bucket. Only its S3 port listens on `host`, and the rest on loopback."""
    ports = _port_flags()
    server = S3Server(f"http://{host}:{ports['s3.port']}", "paramd", secrets.token_hex())
    keys = {"accessKey": server.key_id, "secretKey": server.secret}
    identity = {"name": "paramd", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, f"-logdir={folder}", "server", "-dir=.", "-s3", "-s3.config=s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.ip.bind={host}", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.peers=none", "-volume.max=100"]
    command += ["-filer.localSocket=filer.socket", "-s3.localSocket=s3.socket"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log, ExitStack() as stack:
        process = subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)
        _make_bucket(server.client(), process, folder / "log")
        yield server


def _make_bucket(client: Any, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="first", Body=bytes(1 << 20))
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS has not started:\n{log.read_text()[-2000:]}")
