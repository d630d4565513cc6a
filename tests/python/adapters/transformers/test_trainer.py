"""paramd's Trainer does what the plain one does."""

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate.utils import AutocastKwargs, DistributedType

import paramd
import paramd.transformers
from runs import assert_same_run, column, trained, weights_of, with_adapters
from tiny_training import language_model, rows


@pytest.mark.parametrize(
    "arguments",
    [
        {"warmup_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True},
        {"optim": "sgd", "max_grad_norm": 0, "gradient_accumulation_steps": 3, "logging_steps": 2},
        {"optim": "sgd", "max_grad_norm": 0.1, "learning_rate": 1.0},
        # Five micro-batches an epoch, so every third step is short.
        {"rows": 10, "gradient_accumulation_steps": 2, "max_steps": -1, "num_train_epochs": 2},
        {"activation_checkpointing": True, "label_smoothing_factor": 0.1, "neftune_noise_alpha": 5},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 1},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_weights_and_logs_equal_a_plain_run(make, arguments):
    ours = trained(make(language_model(dropout=0.1), **arguments))
    assert_same_run(ours, trained(make.plain(language_model(dropout=0.1), **arguments)))
    assert ours.job.step == ours.state.global_step == 6


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("optim", ["paged_adamw_32bit", "adamw_8bit"])
def test_bitsandbytes_adamw_trains_as_it_does_in_32_bits(make, optim):
    plain = make.plain(optim="paged_adamw_32bit", weight_decay=0.1)
    ours = make(optim=optim, weight_decay=0.1)
    for each in (ours, plain):
        each.evaluate()  # The optimizer is then made for a model that is attached.
    assert_same_run(trained(ours), trained(plain))


def test_the_logged_loss_and_norm_do_not_depend_on_the_accumulation(make):
    runs = [
        trained(make(per_device_train_batch_size=size, gradient_accumulation_steps=8 // size))
        for size in (8, 2, 1)
    ]
    for key in ("loss", "grad_norm"):
        for run in runs[1:]:
            assert column(run, key) == pytest.approx(column(runs[0], key), rel=1e-5)


def test_bf16_is_autocast_as_without_paramd(make):
    ours, plain = trained(make(bf16=True)), trained(make.plain(bf16=True))
    assert_same_run(ours, plain, tolerance=2e-3)
    assert column(ours, "loss") != pytest.approx(column(trained(make()), "loss"), rel=1e-5)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_grad_scaler_skips_and_recovers_as_without_paramd(make, optim):
    def with_scaler(trainer):  # Accelerate makes one only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=3)
        spoil = [False, True, True, False, False, False, False]
        trainer.model.lm_head.weight.register_hook(lambda x: x * torch.inf if spoil.pop(0) else x)
        trainer.accelerator.native_amp = True
        trainer.accelerator.state._mixed_precision = "fp16"
        trainer.accelerator.autocast_handler = AutocastKwargs(enabled=False)
        return trained(trainer)

    ours, plain = (with_scaler(each(max_steps=7, optim=optim)) for each in (make, make.plain))
    assert_same_run(ours, plain)
    assert ours.accelerator.scaler.get_scale() == plain.accelerator.scaler.get_scale() == 2.0**9


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_train_and_save_under_checkpointing(make, tmp_path, reentrant):
    arguments = {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": reentrant},
        "gradient_accumulation_steps": 2,
    }
    ours = trained(make(with_adapters(language_model()), **arguments))
    assert_same_run(ours, trained(make.plain(with_adapters(language_model()), **arguments)))
    ours.save_model()
    loaded = peft.PeftModel.from_pretrained(language_model(), tmp_path / "ours")
    tokens = rows(1)[0]["input_ids"][None]
    torch.testing.assert_close(loaded(tokens).logits, ours.model.eval()(tokens).logits)


def test_a_saved_model_has_the_plain_keys_and_stays_tied(make, tmp_path):
    trained(make()).save_model()
    trained(make.plain()).save_model()
    torch.testing.assert_close(weights_of(tmp_path / "ours"), weights_of(tmp_path / "plain"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_use_liger_kernel_fuses_and_metrics_still_get_logits(make):
    def accuracy(output):
        return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}

    arguments = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "trainer": {"compute_metrics": accuracy},
    }
    ours = trained(make(use_liger_kernel=True, **arguments))
    assert "forward" in vars(ours.model.model.norm)
    assert ours.args.use_liger_kernel
    assert_same_run(ours, trained(make.plain(**arguments)))


def test_it_is_a_mixin_and_generates_in_evaluation(make):
    class Ours(paramd.transformers.Trainer, transformers.Seq2SeqTrainer):
        pass

    def predictions(kind):
        torch.manual_seed(0)
        sizes = {"vocab_size": 101, "d_model": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**sizes, decoder_start_token_id=0)
        )
        args = make.plain().args
        args = transformers.Seq2SeqTrainingArguments(
            args.output_dir, use_cpu=True, max_steps=3, predict_with_generate=True
        )
        trainer = trained(kind(model, args, train_dataset=rows(24)))
        return trainer, trainer.predict(rows(4, seed=1), max_length=6).predictions

    ours, actual = predictions(Ours)
    plain, expected = predictions(transformers.Seq2SeqTrainer)
    assert ours.job.step == 3
    assert (actual == expected).all()
    torch.testing.assert_close(weights_of(ours), weights_of(plain))


def test_evaluating_first_uses_a_read_only_job_that_training_replaces(make, ctl):
    ours, plain = make(), make.plain()
    assert ours.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"])
    assert ctl.job(ours.job.name)["trainable_elements"] == 0
    evaluation = ours.job.name
    assert_same_run(trained(ours), trained(plain))
    assert ctl.job(evaluation) is None


def test_full_evaluation_in_bf16_follows_training_in_fp32(make):
    ours, plain = trained(make(bf16_full_eval=True)), trained(make.plain(bf16_full_eval=True))
    assert ours.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-3)
    assert ours.model.dtype is torch.bfloat16
    with pytest.raises(paramd.Error, match="has left the job that has its optimizer's state"):
        ours.train()
    ours.optimizer = None
    assert trained(ours).job.step == 6


def test_training_again_keeps_the_optimizer_and_a_new_trainer_takes_the_weights(make):
    def in_stages(make):
        model = language_model()
        model.model.layers[0].requires_grad_(False)
        trained(trained(make(model, max_steps=2)))
        model.requires_grad_(True)
        return trained(make(model, max_steps=2))

    assert_same_run(in_stages(make), in_stages(make.plain))


def test_a_dropped_models_job_stays_unless_it_was_a_trial(make, ctl, monkeypatch):
    ours = trained(make(trainer={"model_init": lambda: language_model()}))
    first, weights = ours.job.name, weights_of(ours)
    assert trained(ours).job.name != first
    torch.testing.assert_close(weights_of(ours), weights)
    assert ctl.job(first)["step"] == 6
    monkeypatch.setattr("transformers.integrations.hp_params", dict)  # It needs a search library.
    trial = trained(ours, None, {}).job.name
    trained(ours)
    assert ctl.job(trial) is None


def test_what_scripts_do_around_a_trainer(make):
    class KeepsATensor(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            state.average = torch.zeros(2)

    class ClaimsDeepSpeed(paramd.transformers.Trainer):
        def __init__(self, args, **others):
            args.distributed_state.distributed_type = DistributedType.DEEPSPEED
            super().__init__(args=args, **others)

    arguments = {"learning_rate": np.float64(0.01), "trainer": {"callbacks": [KeepsATensor()]}}
    ours = trained(make(kind=ClaimsDeepSpeed, **arguments))
    assert_same_run(ours, trained(make.plain(**arguments)))
    teacher = torch.nn.Linear(2, 2)
    ours._move_model_to_device(teacher, torch.device("meta"))
    assert teacher.weight.is_meta


def test_the_scripts_own_optimizer_and_groups_are_used(make):
    def with_groups(make):
        model = language_model()
        groups = [
            {"params": [each for each in model.parameters() if each.ndim == 2]},
            {"params": [each for each in model.parameters() if each.ndim == 1], "lr": 0.05},
        ]
        optimizer = paramd.optim.Lion(groups, lr=1e-3, weight_decay=0.1)
        return trained(make(model, trainer={"optimizers": (optimizer, None)}, max_steps=2))

    assert_same_run(with_groups(make), with_groups(make.plain))


def test_what_cannot_work_is_refused_by_name(make, monkeypatch):
    with pytest.raises(paramd.Error, match="does not support auto_find_batch_size"):
        make(auto_find_batch_size=True)
    monkeypatch.delenv("PARAMD_ADDRESS")
    with pytest.raises(ValueError, match="start the script with paramd-run"):
        make().train()
