"""LLaMA-Factory, in its own environment, under paramd-run and in one plain process."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny_trl
from hub import download
from older_releases import BIN, TWO_RANKS, run
from runs import column, similarity

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).parents[1] / "helpers" / "llamafactory_runs.py"
EXAMPLE = Path(__file__).parents[3] / "examples" / "zero3" / "llamafactory"

STAGES = {
    "pt": {"stage": "pt", "finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "sft": {"finetuning_type": "full", "use_reentrant_gc": False},
    "rm": {"stage": "rm", "dataset": "pairs"},
    "dpo": {"stage": "dpo", "dataset": "pairs", "finetuning_type": "full"},
    "kto": {"stage": "kto", "dataset": "tagged", "kto_rejected_weight": 2.0},
    "lora": {},
    "new-adapter": {"adapter_name_or_path": "plain-lora", "create_new_adapter": True},
}
REFUSED = {"stage: ppo": {"stage": "ppo", "reward_model": "."}, "use_muon": {"use_muon": True}}


def save_data(folder):
    pairs = tiny_trl.rows("prompt", "chosen", "rejected").add_column("tag", [True, False] * 16)
    pairs.to_json(folder / "rows.jsonl")
    columns = {
        "answers": {"response": "chosen"},
        "pairs": {"chosen": "chosen", "rejected": "rejected"},
        "tagged": {"response": "chosen", "kto_tag": "tag"},
    }
    info = {
        name: {
            "file_name": "rows.jsonl",
            "ranking": name == "pairs",
            "columns": {"prompt": "prompt", **more},
        }
        for name, more in columns.items()
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    folder = tiny_trl.save_models(tmp_path_factory.mktemp("stages"))
    save_data(folder)
    common = {
        "model_name_or_path": "policy",
        "dataset_dir": ".",
        "dataset": "answers",
        "template": "empty",
        "cutoff_len": 14,
        "do_train": True,
        "max_steps": 4,
        "dataloader_drop_last": True,  # Two ranks would fill a short batch with repeats.
        "logging_steps": 1,
        "save_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "report_to": "none",
    }
    config = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}
    ours = {"per_device_train_batch_size": 2, "deepspeed": config, "enable_liger_kernel": True}
    plain = {"per_device_train_batch_size": 4, "use_cpu": True}

    def recipes(side, settings, cases):
        named = (case | {"output_dir": f"{side}-{name}"} for name, case in cases.items())
        return [json.dumps(common | settings | case) for case in named]

    options = {"cwd": folder, "cache": folder / "cache"}
    run(BIN / "python", DRIVER, *recipes("plain", plain, STAGES), **options)
    run(*TWO_RANKS, DRIVER, *recipes("ours", ours, STAGES | REFUSED), **options)
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_equals_the_plain_one(stages, stage):
    ours, plain = stages / f"ours-{stage}", stages / f"plain-{stage}"
    close = {"rtol": 2e-4, "atol": 2e-4}
    files = list(plain.glob("*.safetensors"))
    assert files
    for file in files:
        torch.testing.assert_close(load_file(ours / file.name), load_file(file), **close)
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(column(ours, key), column(plain, key), **close)
    notes = json.loads((ours / "notes.json").read_text())
    assert notes["parameters"] == ["LazyTensor"]
    assert {"LlamaRMSNorm", "LlamaMLP", "LlamaForCausalLM"} <= set(notes["patched"])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", REFUSED)
def test_an_unsupported_mode_is_refused_by_name(stages, mode):
    assert f"LLaMA-Factory's {mode}" in (stages / f"ours-{mode}.refusal").read_text()


@pytest.mark.timeout(1200)
@pytest.mark.example
def test_the_example_trains_adapters_embedding_and_head_as_a_plain_run(tmp_path):
    pretrained = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    train = [BIN / "llamafactory-cli", "train", "recipe.yaml", f"model_name_or_path={pretrained}"]
    # By a metric where more is better, the best model is the earlier one.
    train += ["max_steps=3", "eval_steps=2", "save_steps=2", "val_size=2"]
    train += ["greater_is_better=true"]
    options = {"cwd": EXAMPLE, "cache": tmp_path / "cache"}
    run(*TWO_RANKS, "--no-python", *train, f"output_dir={ours}", FORCE_TORCHRUN="1", **options)
    alone = ["deepspeed=null", "enable_liger_kernel=false", "gradient_accumulation_steps=4"]
    run(*train, *alone, "use_cpu=true", f"output_dir={plain}", **options)

    for key in ("loss", "eval_loss"):
        assert column(ours, key) == pytest.approx(column(plain, key), rel=0.03)
    actual, expected = (load_file(each / "adapter_model.safetensors") for each in (ours, plain))
    assert {key: x.shape for key, x in actual.items()} == {k: x.shape for k, x in expected.items()}
    assert similarity(actual, expected, "lora_B") > 0.9
    best = load_file(ours / "checkpoint-2" / "adapter_model.safetensors")
    torch.testing.assert_close(actual, best, rtol=0, atol=0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(ours)
    tokens = tokenizer("Name the capital of Chile.<answer>", return_tensors="pt").input_ids
    assert tokens[0, -1] >= 49152  # The pretrained vocabulary's size.

    def logits(folder):
        base = transformers.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
        rows = len(actual["base_model.model.lm_head.weight"])
        base.resize_token_embeddings(rows, mean_resizing=False)
        if folder is None:
            return base(tokens[:, :-1]).logits[..., :49152]
        return peft.PeftModel.from_pretrained(base, folder)(tokens).logits[:, :-1, :49152]

    untrained = logits(None)
    assert (logits(ours) - logits(plain)).norm() < 0.2 * (logits(plain) - untrained).norm()
