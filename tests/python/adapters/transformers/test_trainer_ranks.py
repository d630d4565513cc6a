"""One unchanged script, on several ranks: under paramd-run, under DeepSpeed, and plainly."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import peer
import tiny_training
from launching import paramd_run
from runs import assert_same_run, column, trained, weights_of

pytestmark = pytest.mark.slow

SCRIPT = tiny_training.__file__
CONFIG = {
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}
SAVING = "--save_strategy steps --save_steps 4"
WITH_CONFIG = (
    f"--deepspeed ds.json --max_steps 10 --warmup_steps 6 --gradient_accumulation_steps 2 {SAVING} "
    "--use_cpu false --dataloader_pin_memory false"
)
UNEVEN = "--optim sgd --max_grad_norm 0 --eval_strategy steps --eval_steps 3"
DROPOUT = f"--dropout 0.1 --max_steps 9 {SAVING} --resume_if_possible"


def words_for(runs):
    return " then ".join(f"--output_dir {name} {words}" for name, words in runs.items()).split()


def launch(folder, options, **runs):
    return paramd_run(folder, *options.split(), SCRIPT, *words_for(runs))


def rates_of(folder):
    return json.loads((folder / "rates.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds what DeepSpeed wrote on two ranks, and then paramd."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "ds.json").write_text(json.dumps(CONFIG))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        peer.run(SCRIPT, *words_for({"deepspeed": WITH_CONFIG}))
    launch(
        folder,
        "--nproc-per-node 2 --shards 2",
        configured=WITH_CONFIG,
        imported=f"{WITH_CONFIG} --resume_from_checkpoint deepspeed/checkpoint-4",
        uneven=f"{UNEVEN} --per_device_train_batch_size 1 --gradient_accumulation_steps 2",
        unbroken=DROPOUT,
        sixes=f"--per_device_train_batch_size 3 {SAVING}",
    )
    return folder


def test_uneven_token_counts_give_the_update_of_one_batch(folder, make):
    plain = make.plain(
        optim="sgd",
        max_grad_norm=0,
        eval_strategy="steps",
        eval_steps=3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=8,
    )
    trained(plain).save_model()
    ours = folder / "uneven"
    torch.testing.assert_close(weights_of(ours), weights_of(Path(plain.args.output_dir)))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(ours, key) == pytest.approx(column(plain, key), rel=1e-5)


@pytest.mark.parametrize(("run", "first_step"), [("configured", 0), ("imported", 4)])
def test_rates_losses_and_weights_are_deepspeeds(folder, run, first_step):
    ours, theirs = folder / run, folder / "deepspeed"
    assert rates_of(ours) == pytest.approx(rates_of(theirs)[first_step:], rel=1e-15, abs=0)
    for key in ("loss", "grad_norm"):
        assert len(column(ours, key)) == 10
        assert column(ours, key) == pytest.approx(column(theirs, key), rel=1e-4)
    expected = weights_of(theirs)
    expected.pop("lm_head.weight", None)  # It saves a tied weight twice.
    torch.testing.assert_close(weights_of(ours), expected, rtol=1e-4, atol=1e-5)


def test_a_zero_checkpoint_goes_on_with_one_rank_if_the_batch_is_kept(folder, make):
    def resumed(accumulation):
        arguments = {
            "max_steps": 10,
            "warmup_steps": 6,
            "gradient_accumulation_steps": accumulation,
        }
        return trained(make(deepspeed=CONFIG, **arguments), folder / "deepspeed" / "checkpoint-4")

    expected = column(folder / "deepspeed", "loss")
    assert column(resumed(4), "loss") == pytest.approx(expected, rel=1e-4)
    with pytest.raises(RuntimeError, match="trained on 2 ranks, and its global batch differs"):
        resumed(2)


def test_killing_a_rank_ends_on_the_unbroken_runs_weights_and_logs(folder):
    log = launch(folder, "--nproc-per-node 2 --shards 2", broken=f"{DROPOUT} --kill_at 7")
    assert (folder / "broken" / "killed").exists()
    assert "goes on after step 6" in log
    assert_same_run(folder / "broken", folder / "unbroken", tolerance=0)


def test_a_checkpoint_resumes_on_other_ranks_and_shards(folder, make):
    checkpoint = folder / "sixes" / "checkpoint-4"
    launch(
        folder,
        "--nproc-per-node 3 --shards 1",
        threes=f"--per_device_train_batch_size 2 --resume_from_checkpoint {checkpoint}",
    )
    alone = trained(make(per_device_train_batch_size=6), checkpoint)
    alone.save_model()
    for resumed in (folder / "threes", Path(alone.args.output_dir)):
        torch.testing.assert_close(weights_of(resumed), weights_of(folder / "sixes"))
    assert not list(folder.glob(".paramd*"))


def test_a_checkpoint_that_only_rank_0_sees_is_refused(folder, tmp_path):
    shutil.copytree(folder / "sixes" / "checkpoint-4", tmp_path / "0" / "saved")
    (tmp_path / "1").mkdir()
    worker = ["--no-python", "sh", "-c", 'cd $RANK && exec "$@"', "sh", sys.executable, SCRIPT]
    words = words_for({"out": "--per_device_train_batch_size 3 --resume_from_checkpoint saved"})
    with pytest.raises(AssertionError, match=r"rank 1 does not see saved/trainer_state\.json"):
        paramd_run(tmp_path, "--nproc-per-node=2", *worker, *words)
