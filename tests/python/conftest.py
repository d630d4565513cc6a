import contextlib
import functools
import gc
import itertools
import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import paramd
from faults import FaultyDisk
from outages import KILLS, UnreliableCluster
from paramctl import Paramctl
from paramd._frameworks import ledger

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# The models are tiny, and trainers share the cores with the daemons.
torch.set_num_threads(1)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).with_name("helpers"))])
)

_job_numbers = itertools.count()


def pytest_collection_finish():
    """The frameworks often collect garbage, which would each time visit all that was imported."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton would report its objects as leaked.


@pytest.fixture(autouse=True)
def _one_thread():
    """Lightning and Accelerate change the count of threads, and with it torch's rounding."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _unlisted(tmp_path_factory):
    """Keeps the tests' clusters apart from those that the user's own paramctl finds."""
    os.environ["PARAMD_REGISTRY"] = str(tmp_path_factory.mktemp("clusters") / "registry")


@pytest.fixture
def registry(cluster, tmp_path, monkeypatch):
    """Without an address, only the clusters that this test starts from now on are found."""
    if any(each.laddr.port == 7070 for each in psutil.net_connections("tcp")):
        pytest.skip("paramctl would find the user's own daemon on port 7070")
    monkeypatch.setenv("PARAMD_REGISTRY", str(tmp_path / "registry"))
    return tmp_path / "registry"


@pytest.fixture(scope="session")
def cluster_of():
    """Gives the session's cluster of that many shards."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda shards: stack.enter_context(paramd.LocalCluster(shards)))


@pytest.fixture(scope="session")
def cluster(cluster_of):
    return cluster_of(2)


@pytest.fixture
def ctl(cluster):
    return Paramctl(cluster)


@pytest.fixture
def disk(tmp_path_factory, monkeypatch):
    """Is under the daemons that the test starts."""
    disk = FaultyDisk(tmp_path_factory.mktemp("switches"))
    for name, value in disk.environment.items():
        monkeypatch.setenv(name, value)
    return disk


@pytest.fixture
def job_name():
    return f"job-{next(_job_numbers)}"


@pytest.fixture
def attach(cluster, job_name):
    """paramd.attach, by default to this test's own job. What it returns is closed afterwards."""
    jobs = []

    def attach(model, optimizer=None, **options):
        defaults = {"name": job_name, "address": cluster.address, "timeout": 60}
        jobs.append(paramd.attach(model, optimizer, **defaults | options))
        return jobs[-1]

    yield attach
    for job in jobs:
        job.close()


@pytest.fixture
def start_anew(cluster, job_name, monkeypatch):
    """For a framework's adapter, each call stands for a new process: of this run, or of another."""

    def start_anew(run=job_name):
        monkeypatch.setenv("PARAMD_JOB_NAME", run)
        monkeypatch.setattr(ledger, "_readers", itertools.count())
        monkeypatch.setattr(ledger, "_loops", itertools.count())
        monkeypatch.setattr(ledger, "_jobs", {})

    monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
    monkeypatch.setenv("PARAMD_SNAPSHOT_DIR", str(cluster.data_dir / "snapshots"))
    start_anew()
    return start_anew


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    for variable in ("RANK", "WORLD_SIZE", "PARAMD_ADDRESS", "PARAMD_CREDENTIALS"):
        monkeypatch.delenv(variable, raising=False)
    # Libraries set variables such as $ACCELERATE_USE_DEEPSPEED, which would reach later tests.
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def unreliable(start_anew, tmp_path_factory, monkeypatch, request):
    """Takes the place of the session's cluster, and has the test's `disk`, if any.

    Its faults are kills of daemons, unless the test gives others as an indirect parameter.
    """
    if "disk" in request.fixturenames:
        request.getfixturevalue("disk")
    faults = getattr(request, "param", KILLS)
    with UnreliableCluster(tmp_path_factory.mktemp("cluster"), faults) as cluster:
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        yield cluster


@pytest.fixture
def repeats(caplog):
    """Counts the steps that this process has computed again."""
    return lambda: caplog.text.count("computes a step again")
