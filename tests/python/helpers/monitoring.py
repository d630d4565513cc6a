"""Reads daemons' metrics, and finds the outside programs that check deploy/."""

import contextlib
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hand_cluster import HandCluster

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
WITH_METRICS = ["--metrics-listen", "127.0.0.1:0"]


def do_without(reason):
    (pytest.fail if os.environ.get("PARAMD_REQUIRE_TOOLS") == "1" else pytest.skip)(reason)


def program(name):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    found = shutil.which(name) or shutil.which(name, path=cache / "paramd/cluster-tools/bin")
    return found or do_without(f"{name} is not installed")


def unshare(*namespaces):
    """Returns the start of a command that runs in new namespaces of these kinds."""
    command = [program("unshare"), "--map-root-user", *namespaces]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        do_without("this system gives no user namespaces")
    return command


def get(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, timeout=30) as response:
        return response.read().decode()


def metrics_address(cluster, shard):
    """Of the shard's latest process."""
    if isinstance(cluster, HandCluster):
        return cluster.daemons[shard].address_of("metrics")
    log = (cluster.data_dir / f"shard-{shard}.log").read_text()
    return re.findall(r"serving metrics on ([\d.]+:\d+)", log)[-1]


class Scrape:
    def __init__(self, cluster, shard=0):
        self.text = get(f"http://{metrics_address(cluster, shard)}/metrics")
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def all(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        """The value of the only such series."""
        (sample,) = self.all(name, **labels)
        return sample.value


@contextlib.contextmanager
def failing_snapshots(cluster, job):
    """Puts a file in the place of the job's folder, which stops root too."""
    (folder,) = (
        each / "files"
        for each in (cluster.snapshot_dir / "jobs").iterdir()
        if urllib.parse.unquote(each.name) == job.name
    )
    aside = folder.rename(folder.with_name("aside"))
    folder.touch()
    try:
        yield
    finally:
        folder.unlink()
        aside.rename(folder)
