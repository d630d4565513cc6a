"""Whatever is done to a parameter gives the plain result, or an error that names it."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import paramd
from support import (
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    batch_norm_net,
    loss_of,
    mlp,
    sgd,
    train,
    train_together,
    trainer,
    trainers,
)

READS = [
    lambda w: w.t()[1:, ::2],
    lambda w: w[3, 4].item(),
    lambda w: w[torch.tensor([0, 5])],
    lambda w: w.reshape(4, -1).sum(0),
    lambda w: w.t().reshape(-1),
    lambda w: w.t().contiguous(),
    lambda w: w.chunk(3)[2],
    lambda w: w.unbind(1)[5],
    lambda w: w[0].expand(3, 8),
    lambda w: w.diagonal(1),
    lambda w: w.as_strided((2, 2), (3, 1), 5),
    lambda w: w.detach()[2:].view(torch.int16)[1:, 3:],
    lambda w: torch.view_as_complex(w.view(16, 4, 2)).conj().imag,
    lambda w: torch.cat([w, w[:1]]),
    lambda w: torch.einsum("ij->ji", w),
    lambda w: torch.add(torch.ones(8), other=w),
    lambda w: w.max(0).values,
    lambda w: w.to(torch.float64),
    lambda w: w.to("cpu").float().type_as(w).data,
    lambda w: w.to_sparse().to_dense(),
    lambda w: torch.zeros(16, 8).copy_(w),
    lambda w: torch.zeros_like(w),
    lambda w: nn.Parameter(w),
    lambda w: copy.deepcopy(w.detach()[1:]),
    lambda w: pickle.loads(pickle.dumps(w)),
    lambda w: w.tolist(),
    lambda w: w.is_shared(),
    lambda w: w.is_set_to(w.data),
    lambda w: w.detach().cpu().numpy().tolist(),
    lambda w: np.asarray(w.data).tolist(),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_reads_equal_plain(attach, transport, mode):
    reference = mlp()
    model = trainer(attach, reference, transport=transport).model
    with mode():
        for read in READS:
            actual, expected = read(model[0].weight), read(reference[0].weight)
            assert_equal(actual.clone() if torch.is_tensor(actual) else actual, expected)


def test_parameters_look_as_before(attach):
    reference = mlp()
    model = copy.deepcopy(reference)
    model[0].weight.note = "kept"
    before = list(model.parameters())
    attach(model, sgd(model))
    for old, new, plain in zip(before, model.parameters(), reference.parameters(), strict=True):
        assert new is old
        assert isinstance(new, nn.Parameter)
        for attribute in ("shape", "ndim", "dtype", "device", "requires_grad", "is_leaf", "nbytes"):
            assert getattr(new, attribute) == getattr(plain, attribute)
        assert repr(new) == repr(plain)
    assert f"{model[0].bias[0]:.3f}" == f"{reference[0].bias[0]:.3f}"
    assert model[0].weight.note == copy.deepcopy(model)[0].weight.note == "kept"


def assign_item(w):
    w[0] = 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_give_the_plain_values_and_leave_the_shards_memory_alone(attach, mode):
    reference = mlp()
    start = copy.deepcopy(reference.state_dict())
    model, *_ = trainer(attach, reference, transport="shm")
    for write in [
        lambda w: w.add_(1),
        lambda w: w.data.mul_(2),
        lambda w: w.detach().t()[0].zero_(),
        lambda w: w.float().contiguous().reshape(-1)[:9].zero_(),
        lambda w: w.copy_(torch.ones(16, 8)),
        lambda w: torch.ops.aten._unsafe_view(w, [128])[5:].zero_(),
        lambda w: torch.ones(16, 8, out=w),
        lambda w: torch._foreach_add_([w], 1),
        lambda w: nn.functional.embedding(torch.tensor([0]), w, max_norm=0.1),
        lambda w: nn.functional.batch_norm(torch.ones(2, 8), w.data[0], w.data[1], training=True),
        lambda w: w.data.apply_(abs),
        lambda w: setattr(w, "data", torch.ones(16, 8)),
        nn.init.xavier_uniform_,
        assign_item,
    ]:
        for each in (model, reference):
            torch.manual_seed(0)
            with mode():
                write(each[0].weight)
        assert_equal(model[0].weight.tolist(), reference[0].weight.tolist())
    with mode(), pytest.raises(paramd.Error, match=r"storage of parameter '0\.weight'"):
        torch.empty(0).set_(model[0].weight)
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight.detach().numpy()[0] = 1
    assert_equal(attach(mlp(), resume=True).state_dict(), start)


def test_collectives_send_a_weight_and_receive_into_one(attach):
    reference = mlp()
    model, _, job, _ = trainer(attach, reference, transport="shm")
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda rank: gloo_group(store, rank), range(2)))
    for collective in [
        lambda group, tensor: group.broadcast(tensor, 0),
        lambda group, tensor: group.allreduce([tensor]),
        lambda group, tensor: group.allreduce([tensor[1:]]),
        lambda group, tensor: group.allgather([[tensor[0], tensor[1]]], [tensor[2] * 3]),
        lambda group, tensor: group.broadcast(tensor[:8], 1),
    ]:
        seen = []
        for weight in (model[0].weight.data, reference[0].weight.data):
            seen.append(torch.ones(16, 8))
            for work in list(map(collective, groups, (weight, seen[-1]))):
                work.wait()
        assert_equal(*seen)
        assert_equal(job.state_dict(), reference.state_dict())
    for group in groups:
        group.shutdown()


def gloo_group(store, rank):
    """One of two in this process, which `init_process_group` does not allow."""
    group, kind = dist.ProcessGroup(store, rank, 2), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, 2))
    return group


def test_an_extension_whose_name_alone_declares_its_write_changes_a_copy(attach):
    reference = mlp()
    model, *_ = trainer(attach, reference)
    library = torch.library.Library("undeclared", "DEF")
    library.define("clear_(Tensor values) -> ()")
    library.impl("clear_", lambda values: values.numpy().fill(0), "CPU")
    torch.ops.undeclared.clear_(model[0].weight.data)
    assert not model[0].weight.any()
    assert_equal(attach(mlp(), resume=True).state_dict(), reference.state_dict())


def test_statistics_held_as_frozen_parameters_can_be_read(attach):
    reference = nn.ParameterDict({"mean": torch.randn(8), "var": torch.rand(8)})
    model = copy.deepcopy(reference.requires_grad_(False))
    attach(model)
    x = torch.randn(3, 8, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(nn.functional.batch_norm(x, net["mean"], net["var"]).sum(), x)
        for net in (model, reference)
    )
    assert_equal(actual, expected)


def test_copies_stay_and_views_follow_when_the_weights_change(attach):
    def take(weight):
        indices = torch.arange(8)[None]
        with torch.autocast("cpu"):
            cast = weight.to(torch.bfloat16)
        sparse = torch.sparse_coo_tensor(indices, weight[0], check_invariants=True)
        return [weight.clone(), weight + 0, cast, weight.t(), weight[2]], sparse

    reference = mlp()
    model, optimizer, _, _ = trainer(attach, reference, transport="shm")
    (actual, sparse), (expected, _) = (take(net[0].weight.detach()) for net in (model, reference))
    first_row = reference[0].weight[0].clone()
    train(model, optimizer, 1)
    train(reference, sgd(reference), 1)
    assert_close([tensor.clone() for tensor in actual], expected)
    assert_equal(sparse.to_dense(), first_row)


def test_raw_addresses_are_refused_outside_any_call_and_the_remedy_works(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    for use in [
        lambda w: w.t().data_ptr(),
        lambda w: w.untyped_storage().data_ptr(),
        lambda w: torch.from_dlpack(w.detach()),
    ]:
        with pytest.raises(RuntimeError, match=r"'0\.weight'.*clone"):
            use(model[0].weight)
    with pytest.raises(paramd.Error, match=r"'0\.weight'"):
        model.share_memory()

    copy = model[0].weight.clone()
    assert copy.data_ptr() != 0
    (2 * copy).sum().backward()
    optimizer.step()
    assert_close(job.state_dict()["0.weight"], reference[0].weight - 0.2)


def test_plain_tensor_given_a_parameters_data_fails_by_name(attach):
    model = trainer(attach, mlp()).model
    other = mlp()
    with pytest.raises(RuntimeError, match=r"'0\.weight'.*clone"):
        other[0].weight.data = model[0].weight.data
        loss_of(other, batch(0))


def test_conversions_that_change_nothing_work_and_others_are_refused(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    model.to("cpu").to("cpu:0").cpu().float().to(torch.float32)
    model[0].weight.data = model[0].weight.data.contiguous()
    for convert in (model.half, model.double, lambda: model.to(torch.bfloat16)):
        with pytest.raises(paramd.Error, match=r"'0\.weight'.*dtype="):
            convert()
    train(model, optimizer, 1)
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.__setitem__(2, nn.Linear(16, 4)), "2.weight"),
        (lambda model: setattr(model[0], "bias", None), "0.bias"),
        (lambda model: setattr(model[0], "bias", nn.Parameter(model[0].bias)), "0.bias"),
    ],
)
def test_changed_set_of_parameters_is_caught(attach, tmp_path, change, named):
    model, optimizer, job, _ = trainer(attach, mlp())
    change(model)
    for use in (lambda: train(model, optimizer, 1), job.state_dict, lambda: job.export(tmp_path)):
        with pytest.raises(paramd.Error, match=f"'{named}'.*before attaching"):
            use()


def test_deep_copy_is_plain_and_independent(attach):
    reference = batch_norm_net()
    model, optimizer, job, _ = trainer(attach, reference)
    clone = copy.deepcopy(model)
    saved = copy.deepcopy(model.state_dict())
    train(model, optimizer, 2)
    job.close()
    assert {type(parameter) for parameter in clone.parameters()} == {nn.Parameter}
    assert vars(clone).keys() == vars(reference).keys()
    assert_equal(saved, reference.state_dict())
    train(clone, sgd(clone), 1)
    train(reference, sgd(reference), 1)
    assert_equal(clone.state_dict(), reference.state_dict())


def test_parametrized_module_trains_and_copies(attach):
    reference = mlp()
    nn.utils.parametrizations.weight_norm(reference[0])
    model, optimizer, job, _ = trainer(attach, reference)
    clone = copy.deepcopy(model)
    train(model, optimizer, 2)
    clone[0].load_state_dict(reference[0].state_dict())
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)


def test_torch_save_loads_without_paramd(attach, tmp_path):
    reference = batch_norm_net()
    model = trainer(attach, reference).model
    torch.save([model, model.state_dict(), reference.state_dict()], tmp_path / "saved.pt")
    script = """
import sys, torch
sys.modules["paramd"] = None
model, state, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close([model.state_dict(), state], [expected, expected], rtol=0, atol=0)
model(torch.ones(2, 8)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.pt"], check=True, timeout=120)


def test_state_dict_follows_the_weights_and_can_be_saved_at_any_time(attach):
    model, optimizer, job, _ = trainer(attach, mlp(), transport="grpc")
    state = model.state_dict()
    assert job.traffic["gathered_bytes"] == 0
    for _ in range(2):
        assert_equal(safetensors.torch.load(safetensors.torch.save(state)), job.state_dict())
        train(model, optimizer, 1)


def test_tied_weight_has_one_update_and_both_names(attach, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 4))
        model[2].weight = model[0].weight
        return model

    reference = tied()
    team = trainers(attach, reference)
    train_together(team, 2)
    train(reference, sgd(reference), 2)
    team[0].job.export(tmp_path)
    fresh = tied()
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_close(fresh.state_dict(), reference.state_dict())

    clone = copy.deepcopy(team[0].model)
    assert clone[2].weight is clone[0].weight
    file = io.BytesIO()
    torch.save(team[0].model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 4, num_layers=2)

    def forward(self, x):
        return self.rnn(x[:, None])[0][:, 0]


class Convolutional(nn.Module):
    """Its parameters are channels-last, transposed, of no dimension and empty."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(4, 3).t())
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 4))

    def forward(self, x):
        features = self.conv(x.reshape(-1, 2, 2, 2)).flatten(1)
        return features @ self.transposed * self.scale + self.empty.sum(0)


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, x):
        return self.layer(x[None])[0, :, :4]


class Checkpointed(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.first, self.block = nn.Linear(8, 8), mlp()
        self.use_reentrant = use_reentrant

    def forward(self, x):
        hidden = self.first(x)
        return sum(
            checkpoint(self.block, part, use_reentrant=self.use_reentrant)
            for part in (hidden, hidden.tanh())
        )


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("transport", ["grpc", "shm"])
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: Recurrent(nn.LSTM), id="lstm"),
        pytest.param(lambda: Recurrent(nn.GRU), id="gru"),
        pytest.param(lambda: Checkpointed(True), id="reentrant"),
        pytest.param(lambda: Checkpointed(False), id="non-reentrant"),
        Convolutional,
        Attentive,
        batch_norm_net,
    ],
)
def test_module_trains_and_evaluates_like_plain(attach, build, transport):
    reference = build()
    model, optimizer, job, _ = trainer(attach, reference, transport=transport)
    train(model, optimizer, 2)
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)
    with torch.inference_mode():
        assert_close(loss_of(model.eval(), batch(5)), loss_of(reference.eval(), batch(5)))


@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_saves_no_copy_of_a_weight(attach, autocast):
    reference = mlp(width=1000)
    model, optimizer, job, _ = trainer(attach, reference)
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor

    def run(net, net_optimizer):
        for step in range(2):
            with torch.autocast("cpu", enabled=autocast):
                loss = loss_of(net, batch(step))
            loss.backward()
            net_optimizer.step()
            net_optimizer.zero_grad()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(model, optimizer)
    weights = [tensor for tensor in saved if tensor.numel() == model[2].weight.numel()]
    assert weights
    assert not any(type(tensor) is torch.Tensor for tensor in weights)
    run(reference, sgd(reference))
    # A last-bit difference after one step can change how a weight rounds to bfloat16.
    torch.testing.assert_close(job.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)


def test_stale_autocast_graph_is_refused(attach):
    model, optimizer, _, _ = trainer(attach, mlp())
    with torch.autocast("cpu"):
        stale = loss_of(model, batch(1))
    train(model, optimizer, 1)
    with pytest.raises(paramd.Error, match=r"'2\.weight' has been modified"):
        stale.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("build", [mlp, batch_norm_net])
def test_compiled_model_equals_plain(attach, build):
    reference = build()
    model, optimizer, job, _ = trainer(attach, reference)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    for net, net_optimizer in ((compiled, optimizer), (reference, sgd(reference))):
        loss_of(net, batch(7)).backward()
        train(net, net_optimizer, 3)
    assert_matches(job, reference)


def test_closed_job_says_so(attach, job_name):
    model, optimizer, job, _ = trainer(attach, mlp())
    job.close()
    job.close()
    with pytest.raises(paramd.Error, match=f"'0.(weight|bias)'.*'{job_name}' is closed"):
        loss_of(model, batch(0))
    with pytest.raises(paramd.Error, match="closed"):
        optimizer.step()
    assert "closed" in repr(model[0].weight)
    assert "closed" in repr(job)
