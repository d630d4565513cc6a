"""Whatever a loop does with gradients gives the plain result, or an error with the remedy."""

import copy

import pytest
import torch
from torch import nn

import paramd
from support import (
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    in_threads,
    loss_of,
    mlp,
    sgd,
    train,
    trainer,
    trainers,
    wide_mlp,
)


def backward(model, step=0):
    loss_of(model, batch(step)).backward()


@pytest.fixture
def check_loop(attach):
    """Runs `loop(model, optimizer)` attached and plain, and compares the weights."""

    def check(loop, make_optimizer=sgd, reference=None):
        reference = mlp() if reference is None else reference
        model, optimizer, job, _ = trainer(attach, reference, make_optimizer)
        loop(model, optimizer)
        loop(reference, make_optimizer(reference))
        assert_matches(job, reference)

    return check


def test_grad_is_none_exactly_when_it_would_be(attach):
    model, optimizer, _, _ = trainer(attach, mlp())
    assert model[0].weight.grad is None
    model[0](batch(0)[:, :8]).sum().backward()
    assert model[0].weight.grad.shape == (16, 8)
    assert model[2].weight.grad is None
    assert model.cpu() is model
    optimizer.step()
    assert model[0].weight.grad is not None
    model.zero_grad()
    assert model[0].weight.grad is None


def assign_none(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


def zero_data(model, optimizer):
    for parameter in model.parameters():
        parameter.grad.data.zero_()


@pytest.mark.parametrize(
    "clear",
    [
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        assign_none,
        zero_data,
    ],
)
def test_clearing_before_the_step_drops_the_gradients(check_loop, clear):
    def loop(model, optimizer):
        for step in range(2):
            backward(model, 7)
            clear(model, optimizer)
            backward(model, step)
            optimizer.step()
            clear(model, optimizer)

    check_loop(loop)


def test_all_ranks_can_drop_a_batch(attach):
    reference = mlp()
    team = trainers(attach, reference)

    def run(each):
        backward(each.model, 7)
        each.job.add_items(100)
        each.optimizer.zero_grad()
        train(each.model, each.optimizer, 2, each.rank, 2)

    in_threads(run, team)
    train(reference, sgd(reference), 2)
    assert_matches(team[0].job, reference)


def test_zero_grad_between_forward_and_backward(check_loop):
    def loop(model, optimizer):
        for step in range(3):
            loss = loss_of(model, batch(step))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    check_loop(loop)


@pytest.mark.parametrize("foreach", [False, True])
def test_zeroed_gradients_still_update_unused_tensors(check_loop, foreach):
    def loop(model, optimizer):
        backward(model)
        for _ in range(3):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            model[0](batch(1)[:, :8]).sum().backward()

    check_loop(loop, lambda model: adamw(model, foreach=foreach))


@pytest.mark.parametrize("another_backward", [False, True])
def test_step_without_zero_grad_is_refused(attach, another_backward):
    model, optimizer, job, _ = trainer(attach, mlp())
    backward(model)
    optimizer.step()
    if another_backward:
        backward(model)
    with pytest.raises(paramd.Error, match=r"'0\.weight'.*zero_grad"):
        optimizer.step()
    assert job.step == 1


def test_gradients_that_pass_through_and_are_cleared_do_no_harm(check_loop):
    def discriminator_loop(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
            backward(model, 7)  # As a generator's loss would.

    check_loop(discriminator_loop)


def test_step_without_gradients_changes_nothing(check_loop):
    check_loop(lambda model, optimizer: optimizer.step(), adamw)


def test_assigned_gradients_are_used(check_loop):
    def loop(model, optimizer):
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(loss_of(model, batch(0)), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
            parameter.grad.mul_(2)
        model[0](batch(1)[:, :8]).sum().backward()
        optimizer.step()

    check_loop(loop)


def test_gradients_from_before_attach_count(attach):
    reference = mlp()
    model = copy.deepcopy(reference)
    optimizer = sgd(model)
    backward(model, 7)
    job = attach(model, optimizer)
    optimizer.step()
    backward(reference, 7)
    sgd(reference).step()
    assert_matches(job, reference)


def test_graph_from_before_attach_is_refused(attach):
    model = mlp()
    loss = loss_of(model, batch(0))
    attach(model, sgd(model))
    with pytest.raises(paramd.Error, match=r"before paramd\.attach"):
        loss.backward()


def test_gradient_penalty(check_loop):
    def loop(model, optimizer):
        loss = loss_of(model, batch(0))
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        (loss + sum(gradient.square().sum() for gradient in gradients)).backward()
        optimizer.step()

    check_loop(loop)


def test_tensor_hooks_from_before_and_after_attach_apply(attach):
    reference = mlp()
    model = copy.deepcopy(reference)
    calls = []
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    model[0].weight.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.clone()))
    optimizer = sgd(model)
    job = attach(model, optimizer)
    model[2].weight.register_hook(torch.neg)
    train(model, optimizer, 1)

    reference[0].weight.register_hook(lambda gradient: gradient * 2)
    reference[2].weight.register_hook(torch.neg)
    seen = []
    reference[0].weight.register_hook(seen.append)
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)
    assert len(calls) == 1
    assert_close(calls[0], seen[0])


def test_sparse_gradients(check_loop):
    def loop(model, optimizer):
        model(torch.tensor([1, 3, 1])).square().sum().backward()
        optimizer.step()

    check_loop(loop, reference=nn.Embedding(5, 4, sparse=True))


def test_freezing_and_thawing_after_attach(check_loop):
    def loop(model, optimizer):
        for step, trains in enumerate([True, False, True]):
            model[0].requires_grad_(trains)
            train(model, optimizer, range(step, step + 1))

    check_loop(loop, adamw)


def test_parameter_outside_the_optimizer_keeps_its_gradient_and_its_value(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference, lambda model: sgd(model[2]))
    train(model, optimizer, 2)
    train(reference, sgd(reference[2]), 2)
    assert_matches(job, reference)
    assert_close(model[0].weight.grad, reference[0].weight.grad)


@pytest.mark.parametrize("change", ["step", "write", "restore"])
def test_backward_after_the_weights_changed_fails_as_in_plain_torch(attach, change):
    model, optimizer, job, _ = trainer(attach, mlp())
    job.snapshot("start")
    stale = loss_of(model, batch(1))
    if change == "step":
        train(model, optimizer, 1)
    elif change == "write":
        job.load_state_dict(mlp().state_dict())
    else:
        job.restore("start")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_own_write_voids_the_gradients_already_sent(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, mlp())
    backward(model, 7)
    job.load_state_dict(reference.state_dict())
    with pytest.raises(paramd.StepAborted):
        optimizer.step()
    train(model, optimizer, 1)
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


@pytest.mark.parametrize("written", ["before backward", "after backward"])
def test_write_by_another_trainer_in_mid_step_aborts_the_step(attach, written):
    reference = mlp()
    team = trainers(attach, mlp())
    loss = loss_of(team[1].model, batch(7))
    if written == "after backward":
        loss.backward()
    team[0].job.load_state_dict(reference.state_dict())
    if written == "before backward":
        loss.backward()
    with pytest.raises(paramd.StepAborted):
        team[1].optimizer.step()

    in_threads(lambda each: train(each.model, each.optimizer, 1, each.rank, 2), team)
    train(reference, sgd(reference), 1)
    assert_matches(team[1].job, reference)


def test_aborted_step_does_not_compound_the_loss_scale(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, mlp())
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, batch(7))).backward()
    job.load_state_dict(reference.state_dict())
    with pytest.raises(paramd.StepAborted):
        scaler.step(optimizer)
    scaler.scale(loss_of(model, batch(0))).backward()
    scaler.step(optimizer)
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


def test_backward_may_run_on_another_thread(check_loop):
    def loop(model, optimizer):
        in_threads(torch.Tensor.backward, [loss_of(model, batch(0))])
        optimizer.step()

    check_loop(loop)


def test_read_only_model_passes_gradients_to_its_input(attach):
    reference = mlp()
    model = copy.deepcopy(reference)
    attach(model)
    rows = batch(0).requires_grad_()
    actual, expected = (torch.autograd.grad(loss_of(net, rows), rows) for net in (model, reference))
    assert_equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_summing_micro_batches_in_the_trainer_changes_no_bit(attach, job_name, dtype):
    start = wide_mlp()
    results = []
    for cache_bytes in (0, 1 << 30):
        options = {"name": f"{job_name}-{cache_bytes}", "cache_bytes": cache_bytes, "dtype": dtype}
        model, optimizer, job, _ = trainer(attach, start, transport="grpc", **options)
        for step, micro_batches in enumerate([4, 4, 2, 5, 3, 3]):
            for index in range(micro_batches):
                loss_of(model, batch(10 * step + index)).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((job.state_dict(masters=True), job.traffic["scattered_bytes"]))
    (apart, bytes_apart), (summed, bytes_summed) = results
    assert_equal(summed, apart)
    assert bytes_summed < bytes_apart
