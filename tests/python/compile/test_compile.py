"""torch.compile on attached models, beside plain PyTorch."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import paramd
from compiling import Backend, graph_breaks
from support import (
    assert_close,
    assert_matches,
    batch,
    batch_norm_net,
    loss_of,
    sgd,
    train,
    trainer,
)

BLOCKS, WIDTH, INNER = 3, 16, 40


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH) / 4)
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x * (1 + self.gain))))


class Net(nn.Module):
    def __init__(self, block=Block, call=lambda block, x: block(x)):
        super().__init__()
        self.first = nn.Linear(8, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(BLOCKS))
        self.last = nn.Linear(WIDTH, 4)
        self.call = call

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.last(x)


def whole(model, **options):
    return torch.compile(model, fullgraph=True, **options)


def each_block(model, **options):
    for block in model.blocks:
        block.compile(fullgraph=True, **options)
    return model


def checkpointed(reentrant):
    return lambda block, x: checkpoint(block, x, use_reentrant=reentrant)


def assert_trains_alike(compiled, optimizer, job, reference, steps=2):
    train(compiled, optimizer, steps)
    train(reference, sgd(reference), steps)
    assert_matches(job, reference)


def assert_block_by_block(compiled, traffic):
    loss = loss_of(compiled, batch(9))
    assert traffic.alive() == 0
    traffic.events.clear()
    loss.backward()
    in_blocks = [(what, int(name[7])) for what, name in traffic.events if "blocks." in name]
    expected = [(what, n) for n in reversed(range(BLOCKS)) for what in ("fetch", "send")]
    assert [event for event, _ in itertools.groupby(in_blocks)] == expected
    assert traffic.most_alive <= 2 * len(list(Block().parameters()))


@pytest.mark.parametrize("compile_first", [False, True], ids=["attach first", "compile first"])
@pytest.mark.parametrize("how", [whole, each_block])
def test_blocks_share_a_graph_and_move_one_at_a_time(attach, traffic, how, compile_first):
    reference, backend = Net(), Backend()
    model = copy.deepcopy(reference)
    optimizer = sgd(model)
    if compile_first:
        compiled = how(model, backend=backend)
        loss_of(compiled, batch(0))  # This graph must not be run on the handles.
        backend.graphs.clear()
    job = attach(model, optimizer)
    if not compile_first:
        compiled = how(model, backend=backend)
    assert_trains_alike(compiled, optimizer, job, reference)
    assert_block_by_block(compiled, traffic)
    assert backend.count("gelu") == 1
    assert len(backend.graphs) == (3 if how is whole else 1)
    assert graph_breaks() == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", [whole, each_block])
def test_checkpointing(attach, traffic, how, reentrant):
    reference, backend = Net(call=checkpointed(reentrant)), Backend()
    model, optimizer, job, _ = trainer(attach, reference)
    compiled = how(model, backend=backend)
    assert_trains_alike(compiled, optimizer, job, reference)
    assert_block_by_block(compiled, traffic)
    # A reentrant checkpoint calls its block both with and without gradients.
    assert backend.count("gelu") == (2 if reentrant and how is each_block else 1)


class Mixed(Net):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


@pytest.mark.parametrize("name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_autocast_saves_no_cast_and_outer_hooks_see_the_rest(attach, traffic, name):
    reference, backend = Mixed(), Backend(name)
    model, optimizer, job, _ = trainer(attach, reference)
    compiled, shapes = whole(model, backend=backend), []

    def pack(tensor):
        shapes.append(sorted(tensor.shape))
        return tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        train(compiled, optimizer, 1)
    train(compiled, optimizer, range(1, 2))
    train(reference, sgd(reference), 2)
    tolerance = {"inductor": 2e-3, "aot_eager": 1e-6}[name]  # Inductor rounds less often.
    torch.testing.assert_close(job.state_dict(), reference.state_dict(), rtol=0, atol=tolerance)
    assert shapes and all(6 in shape for shape in shapes)  # Each has the batch's rows.
    assert backend.count("gelu") == 1
    assert_block_by_block(compiled, traffic)


@pytest.mark.parametrize("dynamic", [None, True])
def test_batches_of_changing_size(attach, dynamic):
    class Scaled(Net):
        scale = 0.5

        def forward(self, x):
            rows = x.shape[0]
            return super().forward(x.repeat(2, 1) * self.scale)[:rows] * self.scale

    reference, backend = Scaled(), Backend()
    model, optimizer, job, _ = trainer(attach, reference)
    compiled = whole(model, backend=backend, dynamic=dynamic)
    for net, its_optimizer in ((compiled, optimizer), (reference, sgd(reference))):
        for rows in (6, 5, 3):
            backend.graphs.clear()
            loss_of(net, batch(rows)[:rows].clone()).backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
        assert backend.graphs == []  # The last size needed no new graph.
    assert_matches(job, reference)


class Irregular(Net):
    """Its first block is run without gradients, and a view of a weight passes all the blocks."""

    def forward(self, x):
        tied = self.first.weight.t()[:4]
        x = self.first(x)
        with torch.no_grad():
            target = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x).relu_()
        return F.linear(x - target, tied)


class Broken(Block):
    def forward(self, x):
        gain = self.gain[None]
        torch._dynamo.graph_break()
        return super().forward(x) * gain


class Sparse(Net):
    """The number of rows in its blocks depends on the data."""

    def forward(self, x):
        return super().forward(x[x[:, 0] > 0]).sum(0).expand(len(x), 4) / 6


def nested():
    return nn.Sequential(Net(), nn.Tanh())


def partly_frozen():
    net = Net()
    net.first.requires_grad_(False)
    net.blocks[1].up.requires_grad_(False)
    return net


@pytest.mark.parametrize(
    "build", [Irregular, lambda: Net(Broken), Sparse, nested, partly_frozen, batch_norm_net]
)
def test_other_shapes_of_model(attach, traffic, build):
    reference = build()
    model, optimizer, job, _ = trainer(attach, reference)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=build is Sparse)
    assert_trains_alike(compiled, optimizer, job, reference)
    loss = loss_of(compiled, batch(0))
    assert traffic.alive() == 0
    assert traffic.most_alive < 10 or build is Sparse  # Each block has five weights.
    assert_close(loss, loss_of(reference, batch(0)))


def test_evaluation_begins_no_step_and_follows_a_restore(attach):
    reference = nn.Sequential(batch_norm_net())
    model, optimizer, job, _ = trainer(attach, reference)
    evaluate = whole(lambda rows: loss_of(model, rows), backend="aot_eager")
    job.snapshot("start")
    train(model, optimizer, 1)
    model.eval()
    with torch.inference_mode():
        evaluate(batch(5))
    attach(nn.Sequential(batch_norm_net()), resume=True).restore("start")
    with torch.inference_mode():
        assert_close(evaluate(batch(5)), loss_of(reference.eval(), batch(5)))
    model.train()
    assert_trains_alike(model, optimizer, job, reference.train())


def test_an_error_in_a_piece_leaves_autocast_off(attach):
    model, _, job, _ = trainer(attach, Mixed())
    compiled = whole(model, backend="eager")
    loss_of(compiled, batch(0))
    job.close()
    with pytest.raises(paramd.Error, match="closed"):
        loss_of(compiled, batch(0))
    assert not torch.is_autocast_enabled("cpu")


def test_backward_after_a_step_is_refused(attach):
    model, optimizer, _, _ = trainer(attach, Net())
    compiled = each_block(model, backend="aot_eager")
    stale = compiled.blocks[0](torch.ones(6, WIDTH, requires_grad=True)).sum()
    train(compiled, optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


WRITES = {
    "data": lambda gain: gain.data.clamp_(-0.1, 0.1),
    "view": lambda gain: gain.detach()[:4].zero_(),
    "after a break": lambda gain: (gain.data, torch._dynamo.graph_break())[0].mul_(0.5),
    "out": lambda gain: torch.mul(gain.data, 0.5, out=gain.data),
    "assignment": lambda gain: setattr(gain, "data", gain.data * 0.5),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_weight_gives_the_plain_result(attach, write):
    class Writing(Block):
        def forward(self, x):
            with torch.no_grad():
                WRITES[write](self.gain)
            return super().forward(x)

    reference = Net(Writing)
    model, optimizer, job, _ = trainer(attach, reference)
    train(torch.compile(model, backend="aot_eager"), optimizer, 2)
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)


@pytest.mark.parametrize("is_loop_compiled", [False, True])
def test_a_compiled_model_beside_a_loops_habits(attach, is_loop_compiled):
    def step(model, optimizer, rows):
        loss_of(model, rows).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        next(model.parameters()).grad[::2] = 0
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.2, 0.2)
        return norm

    reference = Net()
    model, optimizer, job, _ = trainer(attach, reference)
    model.compile(backend="aot_eager")
    own = torch.compile(step, backend="aot_eager") if is_loop_compiled else step
    for rows in map(batch, range(3)):
        assert_close(own(model, optimizer, rows), step(reference, sgd(reference), rows))
    assert_matches(job, reference)
