"""paramd.ops inside compiled graphs, beside the same calls uncompiled."""

import pytest
import torch

from compiling import Backend
from paramd import ops
from support import assert_close

LABELS = torch.tensor([3, -100, 0, 7, 5, -100])
TABLE = torch.linspace(0, 3, 12).view(3, 4)


def rope(x, matrix, vector):
    q, k = x.view(1, 3, 2, 8).transpose(1, 2), (x * vector).view(1, 2, 3, 8)
    return torch.cat(ops.rope(q, k, TABLE.cos(), TABLE.sin()))


def linear_loss(x, matrix, vector):
    adapters = [(x[:, :2] * 2, matrix[:, :2] * 2)]
    options = {"adapters": adapters, "softcap": 3.0, "return_accuracy": True, "chunk_tokens": 3}
    return sum(ops.linear_cross_entropy(x, matrix, LABELS, vector, **options))


CASES = {
    "norm": lambda x, matrix, vector: ops.layer_norm(ops.rms_norm(x, vector), None, vector),
    "glu": lambda x, matrix, vector: ops.geglu(ops.swiglu(x, x * vector)),
    "rope": rope,
    "cross_entropy": lambda x, matrix, vector: ops.cross_entropy(
        x, LABELS, vector.detach().abs(), label_smoothing=0.1
    ),
    "linear_cross_entropy": linear_loss,
    "linear_cross_entropy for each token": lambda x, matrix, vector: ops.linear_cross_entropy(
        x, matrix, LABELS, reduction="none"
    ),
}


def results(function, dtype=torch.float32):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((6, 8), (8, 8), 8)]
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, torch.randn_like(result), allow_unused=True)


@pytest.mark.parametrize("name", CASES)
def test_an_op_is_part_of_the_graph(name):
    backend = Backend()
    compiled = torch.compile(CASES[name], backend=backend, fullgraph=True)
    assert_close(results(compiled), results(CASES[name]))
    assert backend.count(f"torch.ops.paramd.{name.split()[0]}.") == 1


def test_a_bad_label_is_refused_when_the_graph_runs():
    compiled = torch.compile(ops.cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match="the label 7"):
        compiled(torch.randn(6, 6), LABELS)


@pytest.mark.slow
@pytest.mark.example
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_inductor_gets_the_layouts_that_the_ops_declare(name, dtype):
    compiled = torch.compile(CASES[name], fullgraph=True, dynamic=True)
    tolerance = 1e-5 if dtype is torch.float32 else 5e-2
    found, expected = results(compiled, dtype), results(CASES[name], dtype)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
