"""QLoRA: a bitsandbytes base stays in each trainer, while its adapters train on the shards."""

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as hf

import paramd
import paramd.transformers
from adapted_models import lora
from language_models import llama, lm_loss, logits, tokens
from paramd._model.weights import weight_of
from support import Trainer, in_threads, sgd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(peft|bitsandbytes)")
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SCHEMES = {
    "4-bit": FOUR_BITS,
    "4-bit in bfloat16": FOUR_BITS | {"bnb_4bit_compute_dtype": torch.bfloat16},
    "8-bit": {"load_in_8bit": True},
}


@pytest.fixture
def quantized(tmp_path):
    """quantized(scheme) loads the same base each time. Its attention has biases, as Qwen2's has."""
    model = llama(attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(tmp_path / "base")

    def load(scheme, dtype=torch.float32):
        model = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base",
            quantization_config=hf.BitsAndBytesConfig(**SCHEMES[scheme]),
            device_map="cpu",
            dtype=dtype,
        )
        for module in model.modules():
            if isinstance(module, bnb.nn.Linear4bit):
                module.support_avx512bf16_for_cpu = False  # That kernel needs wider layers.
        return model

    return load


def with_adapters(base, prepare=True, **options):
    torch.manual_seed(1)
    if prepare:
        base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    return peft.get_peft_model(base, lora(target_modules="all-linear", **options))


def adapters_of(model):
    return {name: each.clone() for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("4-bit", {}),
        ("4-bit", {"use_dora": True}),
        ("4-bit in bfloat16", {}),
        ("8-bit", {"modules_to_save": ["model.norm"]}),
    ],
)
def test_two_trainers_equal_a_plain_run(attach, quantized, tmp_path, scheme, options):
    reference, *models = (with_adapters(quantized(scheme), **options) for _ in range(3))
    team = []
    for rank, model in enumerate(models):
        optimizer = sgd(model)
        job = attach(model, optimizer, rank=rank, world_size=2)
        team.append(Trainer(model, optimizer, job, rank))
    plain_optimizer = sgd(reference)
    for step in range(2):
        for each in team:  # In turn, since bitsandbytes keeps state for the whole process.
            for model in (each.model, reference):
                loss = lm_loss(model.train(), tokens(step, each.rank, 2))
                (loss / 2 if model is reference else loss).backward()
        in_threads(lambda each: (each.optimizer.step(), each.optimizer.zero_grad()), team)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    model, _, job, _ = team[0]
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    assert isinstance(layer.weight, bnb.nn.Params4bit | bnb.nn.Int8Params)
    assert weight_of(layer.lora_A["default"].weight) is not None
    # A last bit of difference may round an activation the other way.
    limits = {} if scheme == "4-bit" else {"atol": 2e-3, "rtol": 0}
    torch.testing.assert_close(adapters_of(model), adapters_of(reference), **limits)

    model.save_pretrained(tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(quantized(scheme), tmp_path / "saved")
    torch.testing.assert_close(logits(loaded), logits(model))
    with pytest.raises(paramd.Error, match=r"would lack .*q_proj.*merge_and_unload"):
        job.export(tmp_path / "export", merge=True)
    merged = model.merge_and_unload()
    torch.testing.assert_close(logits(merged), logits(loaded.merge_and_unload()))
    merged.save_pretrained(tmp_path / "merged")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", device_map="cpu")
    torch.testing.assert_close(loaded.state_dict(), merged.state_dict(), check_dtype=False)


@pytest.mark.parametrize(
    ("scheme", "bf16"), [("4-bit", False), ("4-bit in bfloat16", True), ("8-bit", False)]
)
def test_trainer_resumes_from_a_checkpoint(start_anew, job_name, quantized, tmp_path, scheme, bf16):
    def run(library, folder, checkpoint=None):
        arguments = library.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            bf16=bf16,
            per_device_train_batch_size=2,
            learning_rate=0.003,
            adam_epsilon=1e-3,
            max_steps=4,
            save_steps=2,
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for step in range(2) for row in tokens(step)]
        model = with_adapters(
            quantized(scheme, torch.bfloat16 if bf16 else torch.float32), not bf16
        )
        trainer = library.Trainer(model, arguments, train_dataset=rows)
        trainer.train(checkpoint)
        trainer.save_model()
        return trainer

    plain, unbroken = run(hf, "plain"), run(paramd.transformers, "unbroken")
    start_anew(f"{job_name}-again")
    resumed = run(paramd.transformers, "resumed", str(tmp_path / "unbroken" / "checkpoint-2"))
    with unbroken.job, resumed.job:
        limits = {} if scheme == "4-bit" else {"atol": 1e-3, "rtol": 0}
        torch.testing.assert_close(adapters_of(unbroken.model), adapters_of(plain.model), **limits)
        torch.testing.assert_close(adapters_of(resumed.model), adapters_of(unbroken.model))
        loaded = peft.PeftModel.from_pretrained(quantized(scheme), tmp_path / "resumed")
        if not bf16:  # The Trainer's model goes on running under autocast.
            torch.testing.assert_close(logits(loaded), logits(resumed.model))
