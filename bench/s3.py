"""A snapshot to S3 and its restore, beside boto3's transfers of as many bytes with that server."""

import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from bench import s3_server
from bench.options import BenchError, Options
from bench.report import Ratio, print_section, spread
from bench.settings import Daemons
from bench.shards import by_hand

PART_BYTES = 8 << 20
PARTS = 96
CONNECTIONS = 8
TURNS = 5


def _weed() -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    found = shutil.which("weed") or shutil.which("weed", path=cache / "paramd/cluster-tools/bin")
    if found is None:
        raise BenchError("the section s3 needs SeaweedFS; run `make cluster-tools`")
    return found


def _upload(client: Any, part: bytes) -> None:
    where = {"Bucket": s3_server.BUCKET, "Key": "plain"}
    where["UploadId"] = client.create_multipart_upload(**where)["UploadId"]

    def send(number: int) -> dict[str, Any]:
        etag = client.upload_part(**where, PartNumber=number, Body=part)["ETag"]
        return {"PartNumber": number, "ETag": etag}

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        parts = list(pool.map(send, range(1, PARTS + 1)))
    client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})


def _download(client: Any) -> None:
    def fetch(index: int) -> None:
        span = f"bytes={index * PART_BYTES}-{(index + 1) * PART_BYTES - 1}"
        client.get_object(Bucket=s3_server.BUCKET, Key="plain", Range=span)["Body"].read()

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(fetch, range(PARTS)))


def _measure(server: s3_server.S3Server, folder: Path) -> dict[str, list[float]]:
    import torch

    import paramd  # The peers' runs need no build.

    rates: dict[str, list[float]] = defaultdict(list)

    def time_it(name: str, work: Callable[..., object], *arguments: object) -> None:
        os.sync()
        start = time.monotonic()
        work(*arguments)
        rates[name].append(PARTS * PART_BYTES / (time.monotonic() - start) / 1e9)

    # Under Adam, a snapshot has 12 bytes for each element.
    model = torch.nn.Linear(8192, PARTS * PART_BYTES // 12 // 8192, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    client, part = server.client(), os.urandom(PART_BYTES)
    with (
        mock.patch.dict(os.environ, server.variables()),
        by_hand(2, Daemons(), folder, f"s3://{s3_server.BUCKET}/paramd") as cluster,
        paramd.attach(model, optimizer, name="bench", address=cluster.address) as job,
    ):
        for turn in range(TURNS):
            model(torch.randn(2, 8192)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            time_it("boto3 upload", _upload, client, part)
            time_it("paramd snapshot", job.snapshot, f"turn-{turn}")
            time_it("boto3 download", _download, client)
            time_it("paramd restore", job.restore, f"turn-{turn}")
    return rates


def run(options: Options) -> dict[str, Any] | None:
    if options.only:
        return None
    with tempfile.TemporaryDirectory() as scratch, s3_server.running(_weed(), Path(scratch)) as s3:
        rates = _measure(s3, Path(scratch))
    middle = {name: median(samples) for name, samples in rates.items()}
    ratios = [
        Ratio(
            "snapshot / upload", middle["paramd snapshot"] / middle["boto3 upload"], at_least=0.8
        ),
        Ratio("restore / download", middle["paramd restore"] / middle["boto3 download"]),
    ]
    rows = [("", "GB/s"), *((name, spread(samples)) for name, samples in rates.items())]
    print_section("Snapshots in S3", rows, ratios)
    return {"samples": rates, "ratios": [asdict(ratio) for ratio in ratios]}
