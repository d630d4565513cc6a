import pytest
import torch

from compiling import Traffic


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    yield
    torch.compiler.reset()


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)
