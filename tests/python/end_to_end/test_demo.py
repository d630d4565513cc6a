import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from support import wait_until

ROOT = Path(__file__).parents[3]
SCRIPT = ROOT / "examples" / "demo.py"
demo = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def save_tiny_model(folder):
    """It has a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 256, "n_positions": 128, "n_embd": 32, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes)).save_pretrained(folder)
    return folder


def start_demo(tmp_path, steps):
    model = save_tiny_model(tmp_path / "model")
    command = [sys.executable, SCRIPT, "--model", model, "--out", tmp_path / "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen([*command, f"--steps={steps}"], text=True, **pipes)


@pytest.mark.slow
def test_the_demo_learns_snapshots_and_exports_over_an_earlier_run(tmp_path):
    leftover = tmp_path / "out" / "cluster" / "leftover"
    leftover.mkdir(parents=True)

    process = start_demo(tmp_path, steps=20)
    output, errors = process.communicate()

    assert process.returncode == 0, errors
    before, after = map(float, re.findall(r"Held-out loss \w+: +(\S+)", output))
    assert after < before - 0.05
    assert "20/20" in errors
    assert list((tmp_path / "out" / "cluster").rglob("midway*"))
    assert not leftover.exists()


@pytest.mark.slow
def test_a_dead_trainer_ends_the_demo_and_all_its_processes(tmp_path):
    process = start_demo(tmp_path, steps=1000)

    def children_with(text):
        # Unlike children(), this passes over a process that ends while it is examined.
        return [
            each
            for each in psutil.process_iter(["ppid", "cmdline"], ad_value=())
            if each.info["ppid"] == process.pid and text in " ".join(each.info["cmdline"])
        ]

    wait_until(lambda: len(children_with("spawn_main")) == 2, seconds=120)
    children = children_with("spawn_main") + children_with("--shard-index")
    children[0].kill()
    _, errors = process.communicate()

    assert process.returncode == 1
    assert re.search(r"demo: trainer \d failed: .*SIGKILL", errors)
    assert [child.is_running() for child in children] == [False] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text("café\nnaïve\n", encoding=encoding, newline=newline)
    assert demo.read_text(path) == "café\nnaïve\n"


def test_unusable_text_gets_a_clear_error(tmp_path):
    path = tmp_path / "text.txt"
    with pytest.raises(demo.DemoError, match=r"text\.txt: No such file"):
        demo.read_text(path)
    path.write_text("café", encoding="utf-16")
    with pytest.raises(demo.DemoError, match="not UTF-8"):
        demo.read_text(path)
    path.write_text("cafe", encoding="utf-16-le")
    with pytest.raises(demo.DemoError, match="NUL bytes"):
        demo.read_text(path)
    with pytest.raises(demo.DemoError, match="too short: it has 639 tokens, and needs 640"):
        demo.split([0] * 639, max_steps=10)


@pytest.mark.parametrize("tokens", [640, 1000, 100_000])
def test_held_out_text_is_never_trained_on(tokens):
    batches, held_out = demo.split(list(range(tokens)), max_steps=1000)
    assert len(batches) >= 2
    assert held_out.numel() > 0
    assert not torch.isin(held_out, batches).any()


def test_make_passes_its_variables_as_text(tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[2:]))\n")
    python.chmod(0o755)
    awkward = """Bob's "notes" $HOME $(PYTHON) `date` #1; 50%.txt"""
    command = ["make", "--silent", "--old-file=build", "demo", f"BIN={tmp_path}"]
    output = subprocess.check_output(
        [*command, f"MODEL={awkward}", f"TEXT={awkward}"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"]},
    )
    assert json.loads(output) == [f"--model={awkward}", f"--text={awkward}"]
