"""Other libraries' Adams and Lions run on the shards' kernels, and exchange state with them."""

import copy
import subprocess
import sys

import bitsandbytes as bnb
import pytest

import paramd
import peer
from paramd._attach import _say_once
from support import assert_close, assert_matches, mlp, train, train_together, trainer, trainers

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}


def maker(kind, **options):
    return lambda model: kind(model.parameters(), **SETTINGS | options)


@pytest.mark.parametrize(
    ("kind", "in_32_bits"),
    [
        (bnb.optim.Adam, bnb.optim.Adam),
        (bnb.optim.PagedAdamW32bit, bnb.optim.AdamW),
        (bnb.optim.AdamW8bit, bnb.optim.AdamW),
        (bnb.optim.Lion, bnb.optim.Lion),
        (bnb.optim.PagedLion8bit, bnb.optim.Lion),
    ],
)
def test_bitsandbytes_trains_as_it_does_in_32_bits(attach, kind, in_32_bits):
    reference = mlp()
    team = trainers(attach, reference, maker(kind, min_8bit_size=1))
    train_together(team, 4)
    optimizer = maker(in_32_bits)(reference)
    train(reference, optimizer, 4)
    assert_matches(team[0].job, reference)
    assert_close(team[1].optimizer.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("kind", [bnb.optim.AdamW8bit, bnb.optim.Lion8bit])
def test_8_bit_state_goes_on_here_and_comes_back(attach, kind, is_loaded):
    make, reference = maker(kind, min_8bit_size=1), mlp()
    plain = make(reference)
    train(reference, plain, 3)
    model = copy.deepcopy(reference)
    optimizer = make(model)
    if not is_loaded:
        optimizer.load_state_dict(plain.state_dict())
    job = attach(model, optimizer)
    if is_loaded:
        optimizer.load_state_dict(plain.state_dict())
    # The next update computes on the dequantised moments, and only then rounds them again.
    train(model, optimizer, 1)
    train(reference, plain, 1)
    assert_matches(job, reference)

    plain.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 2)
    train(reference, plain, 2)
    assert_matches(job, reference)


def test_8_bit_state_is_said_once_to_be_float32(attach, job_name, caplog):
    _say_once.cache_clear()
    for number, kind in enumerate([bnb.optim.AdamW, bnb.optim.AdamW8bit, bnb.optim.Lion8bit]):
        trainer(attach, mlp(), maker(kind), name=f"{job_name}-{number}")
        assert caplog.text.count("state in float32") == min(number, 1)


@pytest.mark.parametrize("kind", [bnb.optim.LAMB, bnb.optim.RMSprop, bnb.optim.AdEMAMix])
def test_other_arithmetic_runs_in_the_trainers(attach, kind):
    reference = mlp()
    own = trainer(attach, reference, lambda model: kind(model.parameters()))
    train(own.model, own.optimizer, 3)
    train(reference, kind(reference.parameters()), 3)
    assert_matches(own.job, reference)


def test_an_override_may_change_only_how_state_is_stored(attach, monkeypatch):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    manager = bnb.optim.GlobalOptimManager.get_instance()
    model, optimizer, _, _ = trainer(attach, mlp(), maker(bnb.optim.AdamW8bit))
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    train(model, optimizer, 1)
    manager.override_config(model[0].bias, "lr", 0.5)
    with pytest.raises(paramd.Error, match=r"override of lr.*before paramd\.attach"):
        train(model, optimizer, 1)


@pytest.mark.slow
@pytest.mark.example
@pytest.mark.timeout(900)
def test_deepspeeds_adams_train_as_they_do_alone(cluster):
    """DeepSpeed first compiles its kernels."""
    subprocess.run([sys.executable, __file__, cluster.address], env=peer.environment(), check=True)


def _compare_with_deepspeed(address):
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    makers = [
        maker(DeepSpeedCPUAdam),
        maker(DeepSpeedCPUAdam, adamw_mode=False),
        maker(FusedAdam),
        maker(FusedAdam, adam_w_mode=False),
        maker(FusedAdam, bias_correction=False),  # The shards lack this, so the trainer runs it.
    ]
    for number, make in enumerate(makers):
        reference = mlp()
        model = copy.deepcopy(reference)
        plain, optimizer = make(reference), make(model)
        with paramd.attach(model, optimizer, name=f"deepspeed-{number}", address=address) as job:
            for _ in range(2):
                train(model, optimizer, 3)
                train(reference, plain, 3)
                assert_matches(job, reference)
                ours, theirs = optimizer.state_dict(), copy.deepcopy(plain.state_dict())
                plain.load_state_dict(ours)
                optimizer.load_state_dict(theirs)


if __name__ == "__main__":
    _compare_with_deepspeed(sys.argv[1])
