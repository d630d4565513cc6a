"""A fused model under the libraries that wrap, copy and patch models."""

import copy
import inspect
import operator

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.fsdp import fully_shard

import paramd
from float64 import DEVICE
from fused_models import (
    assert_same,
    fused_copy,
    fused_ops,
    inputs,
    loss_and_gradients,
    tiny,
)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=DEVICE.type == "cpu", mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_copy_of_a_prepared_model_uses_its_own_weights(accelerator):
    plain = tiny()
    model = accelerator.prepare(fused_copy(plain))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    expected, twin = loss_and_gradients(model), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(loss_and_gradients(twin), expected)
    twin = accelerator.unwrap_model(twin, keep_fp32_wrapper=False)
    assert_same(twin, plain)
    assert "LinearLoss" in fused_ops(twin(**inputs()).loss)


def test_a_prepared_model_can_still_be_asked_for_logits(accelerator):
    model = accelerator.prepare(fused_copy(tiny()))
    assert paramd.fuse(model, logits=True).fused[""] == "cross_entropy"
    assert type(model(**inputs()).logits) is torch.Tensor


def test_fusing_too_late_for_the_loss_gets_a_warning(accelerator):
    with pytest.warns(UserWarning, match="did not fuse the loss"):
        paramd.fuse(accelerator.prepare(tiny()))


@pytest.mark.usefixtures("process_group")
def test_ddp_finds_unused_parameters_without_computing_the_logits(monkeypatch):
    plain = tiny()
    fused, plain = (
        nn.parallel.DistributedDataParallel(each, find_unused_parameters=True)
        for each in (fused_copy(plain), plain)
    )
    assert_same(fused, plain, lambda output: output.loss + output.logits.pow(2).mean())
    monkeypatch.delattr("paramd._fuse.deferred.logits_of")
    assert_same(fused, plain)


@pytest.mark.usefixtures("process_group")
def test_fsdp2():
    plain = tiny()
    fused = fused_copy(plain)
    mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (1,))
    for module in (*fused.model.layers, fused):
        fully_shard(module, mesh=mesh)
    found = loss_and_gradients(fused)
    assert "LinearLoss" in fused_ops(found["loss"])
    found = {name: each if name == "loss" else each.to_local() for name, each in found.items()}
    torch.testing.assert_close(found, loss_and_gradients(plain), rtol=1e-4, atol=2e-6)


def test_a_data_parallel_replica_uses_its_own_weights():
    norm = fused_copy(tiny()).model.norm
    replica = norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    x = torch.randn(2, 32, device=DEVICE)
    assert torch.equal(replica(x), 2 * norm(x))
    assert "Norm" in fused_ops(replica(x))


def test_torch_func_takes_gradients():
    plain = tiny(attn_implementation="eager")

    def gradients(model):
        given = inputs() | {"attention_mask": None}
        loss = lambda weights: torch.func.functional_call(model, weights, (), given).loss  # noqa: E731
        return torch.func.grad(loss)(dict(model.named_parameters()))

    torch.testing.assert_close(gradients(fused_copy(plain)), gradients(plain))


@pytest.mark.parametrize(
    "name",
    [
        "apply_rotary_pos_emb",
        "eager_attention_forward",
        "LlamaAttention.forward",
        "LlamaRMSNorm.forward",
    ],
)
def test_later_patches_of_transformers_count(monkeypatch, name):
    plain = tiny(attn_implementation="eager")
    fused = fused_copy(plain)
    before = fused(**inputs()).loss
    original = operator.attrgetter(name)(hf.models.llama.modeling_llama)

    def doubled(*args, **kwargs):
        result = original(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", doubled)
    assert_same(fused, plain)
    assert fused(**inputs()).loss != before


def test_a_hook_on_all_modules_sees_the_head():
    plain = tiny()
    double = lambda module, args, output: 2 * output if isinstance(module, nn.Linear) else None  # noqa: E731
    with nn.modules.module.register_module_forward_hook(double):
        assert_same(fused_copy(plain), plain)
