import gc

import pytest
import torch.distributed as dist


@pytest.fixture(autouse=True)
def _own_process(_repeatable, start_anew, tmp_path, monkeypatch):
    """Lightning leaves a process group behind."""
    monkeypatch.chdir(tmp_path)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(scope="module", autouse=True)
def _close_dropped_jobs():
    yield
    gc.collect()
