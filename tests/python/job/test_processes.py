"""Waiting, signals, forks, dying trainers and memory."""

import concurrent.futures
import copy
import gc
import multiprocessing
import os
import signal
import threading
import weakref

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paramd
from support import (
    DEADLINE,
    assert_matches,
    batch,
    in_processes,
    loss_of,
    mlp,
    process_context,
    sgd,
    train,
    train_together,
    trainer,
    trainers,
)

MIB = 1 << 20


def test_waiting_step_lets_other_threads_run_and_obeys_ctrl_c(attach):
    reference = mlp()
    first, second = trainers(attach, reference)
    loss_of(first.model, batch(0, 0, 2)).backward()
    # The timer's thread can only send the signal if the step has released the GIL.
    timer = threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))
    # A shell that runs the tests in the background has them ignore SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            first.optimizer.step()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    with pytest.raises(paramd.Error, match="interrupted"):
        first.optimizer.zero_grad()

    train(second.model, second.optimizer, 1, 1, 2)
    first.optimizer.step()
    train(reference, sgd(reference), 1)
    assert first.job.step == 1
    assert_matches(first.job, reference)


def test_step_that_times_out_says_whom_it_waited_for(attach):
    model = mlp()
    optimizer = sgd(model)
    attach(model, optimizer, rank=0, world_size=2, timeout=2)
    with pytest.raises(paramd.Error, match=r"(rank|slot)s? 1"):
        train(model, optimizer, 1)


def test_ranks_that_disagree_on_the_rate_are_told(attach):
    reference = mlp()
    team = trainers(attach, reference, timeout=5)
    team[1].optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(paramd.Error, match="lr"):
        train_together(team, 1)
    assert team[0].job.step == 0

    team[1].optimizer.param_groups[0]["lr"] = 0.1
    for each in team:
        with pytest.raises(paramd.StepAborted, match="compute the step again"):
            each.optimizer.step()
    train_together(team, 1)
    train(reference, sgd(reference), 1)
    assert_matches(team[0].job, reference)


def test_ctrl_c_just_as_the_step_commits_does_not_make_the_retry_another_step(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)

    class Interrupted:
        def __getattr__(self, name):
            return getattr(native, name)

        def finish_step(self, report):
            native.finish_step(report)
            raise KeyboardInterrupt

    native, job._recovery._native = job._recovery._native, Interrupted()
    loss_of(model, batch(0)).backward()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    job._recovery._native = native
    optimizer.step()
    assert job.step == 1

    optimizer.zero_grad()
    train(model, optimizer, range(1, 2))
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)


def scatter_and_hang(address, name, ready):
    model = mlp()
    paramd.attach(model, sgd(model), name=name, address=address, rank=1, world_size=2)
    loss_of(model, batch(7)).backward()
    ready.set()
    signal.pause()


def test_rank_that_dies_in_mid_step_aborts_it_and_can_be_replaced(attach, cluster, job_name):
    reference = mlp()
    model = copy.deepcopy(reference)
    optimizer = sgd(model)
    job = attach(model, optimizer, rank=0, world_size=2)
    loss_of(model, batch(7)).backward()
    context = process_context()
    ready = context.Event()
    victim = context.Process(target=scatter_and_hang, args=(cluster.address, job_name, ready))
    victim.start()
    try:
        assert ready.wait(DEADLINE)
        threading.Timer(0.3, victim.kill).start()
        with pytest.raises(paramd.StepAborted):
            optimizer.step()
    finally:
        victim.kill()
        victim.join()

    other = mlp()
    other_optimizer = sgd(other)
    attach(other, other_optimizer, rank=1, world_size=2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(train, other, other_optimizer, 1, 1, 2)
        train(model, optimizer, 1, 0, 2)
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader_workers(attach, start_method):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    loader = DataLoader(
        TensorDataset(torch.cat([batch(step) for step in range(3)])),
        batch_size=6,
        num_workers=2 if start_method == "fork" else 1,
        multiprocessing_context=start_method,
        timeout=DEADLINE,
    )
    for (rows,) in loader:
        loss_of(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    train(model, optimizer, range(3, 4))
    train(reference, sgd(reference), 4)
    assert_matches(job, reference)


def test_forked_child_gets_errors_and_harms_nothing(attach, cluster):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    train(model, optimizer, 1)

    def child():
        for call in (lambda: model[0].weight.sum(), optimizer.step, job.state_dict):
            with pytest.raises(paramd.Error, match="fork"):
                call()
        job.close()
        cluster.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(DEADLINE)
    assert process.exitcode == 0
    train(model, optimizer, range(1, 2))
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)


def test_job_lives_exactly_as_long_as_its_model(cluster, job_name):
    model = mlp()
    optimizer = sgd(model)
    job = weakref.ref(paramd.attach(model, optimizer, name=job_name, address=cluster.address))
    gc.collect()
    train(model, optimizer, 1)
    assert job().step == 1
    del model, optimizer
    gc.collect()
    assert job() is None


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def train_a_large_model(address, name, transport):
    torch.set_num_threads(1)
    warm_up = mlp()
    train(warm_up, sgd(warm_up), 1)
    baseline = private_bytes()
    layers = [nn.Linear(1024, 1024) for _ in range(64)]
    model = nn.Sequential(nn.Linear(8, 1024), *layers, nn.Linear(1024, 4))
    assert private_bytes() - baseline > 250 * MIB
    optimizer = sgd(model)
    options = {"transport": transport, "cache_bytes": 16 * MIB}
    with paramd.attach(model, optimizer, name=name, address=address, **options):
        assert private_bytes() - baseline < 48 * MIB
        for step in range(2):
            loss_of(model, batch(step)).backward()
            assert private_bytes() - baseline < 160 * MIB
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_trainer_holds_neither_weights_nor_gradients(transport):
    with paramd.LocalCluster(1) as cluster:
        in_processes(train_a_large_model, [(cluster.address, "large", transport)])
