"""A plain Trainer resumes from a converted checkpoint, and says how to convert one."""

import pytest
import torch

from paramd.transformers.__main__ import main
from paramd.transformers._to_plain import LAYOUT_FILE
from runs import trained, weights_of, with_adapters
from tiny_training import language_model

SAVING = {"save_strategy": "steps", "save_steps": 3}
AUTO = dict.fromkeys(("lr", "eps", "weight_decay"), "auto")
CONFIG = {"optimizer": {"type": "AdamW", "params": AUTO}, "gradient_clipping": "auto"}


def converted(folder):
    assert main(["to-plain", str(folder / "ours" / "checkpoint-3"), str(folder / "back")]) == 0
    return str(folder / "back")


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(
    ("build", "shared", "own"),
    [
        (language_model, {}, {}),
        (language_model, {"optim": "adafactor"}, {}),
        (language_model, {"optim": "paged_adamw_32bit"}, {}),
        (language_model, {}, {"deepspeed": CONFIG}),
        (lambda: with_adapters(language_model()), {}, {}),
    ],
    ids=["adamw", "adafactor", "bitsandbytes", "a config's optimizer", "adapters"],
)
def test_a_plain_trainer_goes_on_as_ours_did(make, tmp_path, build, shared, own):
    ours = trained(make(build(), **SAVING, **shared, **own))
    plain = make.plain(build(), **shared)
    plain.train(converted(tmp_path))
    assert plain.state.global_step == 6
    torch.testing.assert_close(weights_of(plain), weights_of(ours), rtol=1e-4, atol=1e-5)


def test_a_checkpoint_without_the_layout_converts_as_those_of_0_1_must(make, tmp_path):
    ours = trained(make(**SAVING))
    (tmp_path / "ours" / "checkpoint-3" / LAYOUT_FILE).unlink()
    (plain := make.plain()).train(converted(tmp_path))
    torch.testing.assert_close(weights_of(plain), weights_of(ours), rtol=1e-4, atol=1e-5)


def test_a_16_bit_run_with_a_configs_schedule_hands_over_its_masters(make, tmp_path):
    config = CONFIG | {"fp16": {"enabled": True, "initial_scale_power": 4}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    ours = trained(make(deepspeed=config, fp16=True, max_steps=3, **SAVING))
    folder = converted(tmp_path)
    saved, masters = weights_of(tmp_path / "back"), ours.job.state_dict(masters=True)
    torch.testing.assert_close(saved, {key: masters[key] for key in saved}, rtol=0, atol=0)
    (plain := make.plain()).train(folder)
    assert plain.lr_scheduler.last_epoch == 6


def test_the_refusals_say_what_to_do(make, tmp_path, capsys):
    trained(make(**SAVING))
    checkpoint = str(tmp_path / "ours" / "checkpoint-3")
    with pytest.raises(RuntimeError, match=r"python -m paramd\.transformers to-plain"):
        make.plain().train(checkpoint)
    assert main(["to-plain", checkpoint, str(tmp_path)]) == 1
    assert main(["to-plain", str(tmp_path), str(tmp_path / "new")]) == 1
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert "exists already" in first
    assert "is not a checkpoint of paramd's Trainer" in second
