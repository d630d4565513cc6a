"""The examples of failures that ZeRO-3's users report, on pretrained weights."""

import json
import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fixed_answers
from hub import download
from launching import paramd_run
from runs import column, similarity, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.example]

EXAMPLES = Path(__file__).parents[4] / "examples" / "zero3"


def run_example(folder, name, *words):
    config = ["--deepspeed", EXAMPLES / "ds_config.json", "--fp16", "--output_dir=ours"]
    return paramd_run(folder, "--nproc-per-node=2", EXAMPLES / name, *config, *words)


def test_a_classifier_with_new_labels_keeps_all_but_its_head(tmp_path, monkeypatch):
    pretrained = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    run_example(tmp_path, "classifier.py", f"--model={pretrained}")
    words = [f"--model={pretrained}", f"--output_dir={tmp_path}/plain", "--use_cpu"]
    monkeypatch.setattr(sys, "argv", ["classifier.py", *words, "--per_device_train_batch_size=16"])
    runpy.run_path(str(EXAMPLES / "classifier.py"))["main"]()

    ours, plain = (
        json.loads((tmp_path / name / "eval_results.json").read_text())["eval_accuracy"]
        for name in ("ours", "plain")
    )
    assert ours > 0.85  # Chance is a third.
    assert ours == pytest.approx(plain, abs=0.06)  # One word of 18.
    before, after = weights_of(Path(pretrained)), weights_of(tmp_path / "ours")
    assert after.pop("classifier.weight").shape == (3, 384)
    assert after.pop("classifier.bias").shape == (3,)
    # Adam moves a weight by about the rate, which sums to 0.005 over the run.
    for key, trained in after.items():
        torch.testing.assert_close(trained.float(), before[key], rtol=1e-3, atol=0.012)


def test_the_best_model_is_loaded_in_no_memory_and_saved_in_fp16(tmp_path):
    model = f"--model={download('distilbert/distilgpt2')}"
    # The first two steps have a rate of zero, and this one is too high to go on with.
    schedule = "--max_steps=5 --eval_steps=3 --save_steps=3 --learning_rate=0.003"
    output = run_example(tmp_path, "best_model.py", model, "--tokens_per_row=8", *schedule.split())

    reloads = re.findall(r"Loading step (\d+) took (-?\d+) MiB", output)
    assert [step for step, _ in reloads] == ["3", "3"]
    assert all(int(mib) < 16 for _, mib in reloads)  # The model has 156.
    folder = tmp_path / "ours"
    saved = weights_of(folder)
    torch.testing.assert_close(saved, weights_of(folder / "checkpoint-3"), rtol=0, atol=0)
    assert not all(map(torch.equal, saved.values(), weights_of(folder / "checkpoint-5").values()))

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert loaded.dtype is torch.float16
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(model.partition("=")[2])(
        runpy.run_path(str(EXAMPLES / "best_model.py"))["topics"]["specialnames"], verbose=False
    ).input_ids
    rows = torch.tensor(tokens[:32]).view(4, 8)
    loss = loaded.float()(rows, labels=rows, num_items_in_batch=rows.numel()).loss.item()
    assert loss == pytest.approx(min(column(folder, "eval_loss")), rel=0.01)


@pytest.mark.timeout(900)
def test_a_reward_model_and_a_policy_train_as_in_one_plain_process(tmp_path, monkeypatch):
    pretrained = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    words = [str(EXAMPLES / "reward_model.py"), f"--model={pretrained}", "--max_steps=2"]
    config = f"--deepspeed={EXAMPLES / 'ds_config_offload.json'}"
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    launch = ["--nproc-per-node=2", fixed_answers.__file__]
    paramd_run(
        tmp_path, *launch, *words, config, "--per_device_train_batch_size=2", "--output_dir=ours"
    )
    monkeypatch.setattr(sys, "argv", [*words, f"--output_dir={plain}"])
    fixed_answers.run()

    for stage, key in (("reward", "loss"), ("policy", "reward")):
        assert column(ours / stage, key) == pytest.approx(column(plain / stage, key), abs=0.15)
        actual, expected = (
            load_file(x / stage / "adapter_model.safetensors") for x in (ours, plain)
        )
        assert {key: x.shape for key, x in actual.items()} == {
            k: x.shape for k, x in expected.items()
        }
        assert similarity(actual, expected, "lora_B") > 0.8

    tokenizer = transformers.AutoTokenizer.from_pretrained(ours / "reward")
    texts = tokenizer(["The film was wonderful", "The film was awful"], return_tensors="pt")

    def scores(folder):
        base = transformers.AutoModelForSequenceClassification.from_pretrained(
            pretrained, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
        )
        return peft.PeftModel.from_pretrained(base, folder / "reward")(**texts).logits

    torch.testing.assert_close(scores(ours), scores(plain), rtol=0, atol=0.15)
