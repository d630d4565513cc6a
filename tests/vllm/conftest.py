"""These tests run in vLLM's environment, with `make test-vllm`."""

import os
from pathlib import Path

import pytest
import torch
from servers import serving

import paramd
from certificates import Authority

HERE = Path(__file__).parent
os.environ.update(
    PYTHONPATH=str(HERE.parent / "python" / "helpers"),
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    TORCH_COMPILE_DISABLE="1",  # Even in eager mode, vLLM would compile a few functions.
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="INFO",  # Importing TRL would otherwise silence the servers.
    VLLM_NO_USAGE_STATS="1",
    VLLM_SERVER_DEV_MODE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    CUDA_VISIBLE_DEVICES="",  # With this, vLLM accepts a Triton that has no GPU.
)
for variable in ("PARAMD_ADDRESS", "PARAMD_CREDENTIALS"):
    os.environ.pop(variable, None)
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1200))  # The first user of a server waits for it.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    import tiny_trl

    return tiny_trl.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def cluster(authority):
    options = {"daemon_args": authority.daemon_args(), "credentials": authority.client}
    with paramd.LocalCluster(2, **options) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def serve(authority, tmp_path_factory):
    """Each server has only the cluster's authority and a read-only token."""

    def serve(model, backend, *flags):
        log = tmp_path_factory.mktemp("server") / "log"
        return serving(model, backend, log, *flags, PARAMD_CREDENTIALS=str(authority.reader))

    return serve


@pytest.fixture(scope="session")
def server(serve, models):
    with serve(models / "policy", "paramd", "--dtype=float32", "--tensor-parallel-size=2") as each:
        yield each


@pytest.fixture(scope="session")
def nccl_server(serve, models):
    with serve(models / "policy", "nccl", "--dtype=float32") as each:
        yield each
