"""A trainer's private memory while it loads a frozen bf16 model and attaches it.

The checkpoint is written to a temporary folder. The shards hold a second copy, in memory.
"""

import ctypes
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.memory import peaks_during
from bench.options import BenchError, Options, run_for_json
from bench.report import Ratio, print_section

# 2.07 billion parameters.
LLAMA_2B = {
    "vocab_size": 32000,
    "hidden_size": 2560,
    "intermediate_size": 6912,
    "num_hidden_layers": 24,
    "num_attention_heads": 20,
    "tie_word_embeddings": False,
}


def run(options: Options) -> dict[str, Any] | None:
    if options.only:
        return None
    sample = run_for_json([sys.executable, "-m", "bench.loading"], options.cores)
    ratio = Ratio("private memory / model", sample["private"] / sample["model"], at_most=0.25)
    rows = [
        ("model, MB", "trainer's peak private memory, MB", "seconds"),
        (f"{sample['model'] / 1e6:.0f}", f"{sample['private'] / 1e6:.0f}", f"{sample['s']:.1f}"),
    ]
    print_section("Loading and attaching a frozen model", rows, [ratio])
    return {"samples": sample, "ratios": [asdict(ratio)]}


def _write_checkpoint(llama: dict[str, Any], folder: Path) -> int:
    """Writes a file for each tensor, so that the model is never in memory. Returns its bytes."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(**llama, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    files = {key: f"{key}.safetensors" for key in state}
    for key, like in state.items():
        values = torch.empty(like.shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        save_file({key: values}, folder / files[key], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(2 * like.numel() for like in state.values())


def _growth_during(work: Callable[[], None]) -> int:
    ctypes.CDLL(None).malloc_trim(0)
    own = [os.getpid()]
    before = peaks_during(lambda: None, own, []).trainer_private
    return peaks_during(work, own, []).trainer_private - before


def measure(llama: dict[str, Any], folder: str, *, adapt: bool = False) -> dict[str, float]:
    """Needs a fresh process. Sizes are in bytes. `adapt` adds two casts, a resize and LoRA."""
    import peft
    import torch
    import transformers
    from safetensors.torch import load_file

    import paramd
    from paramd._patches.transformers import patch_loading

    size = _write_checkpoint(llama, Path(folder))
    if adapt:  # PEFT's first use imports its quantizers, at a cost that no model's size changes.
        layers: Any = torch.nn.Sequential(torch.nn.Linear(1, 1))
        peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"]))
    patch_loading()
    load = transformers.LlamaForCausalLM.from_pretrained
    heads: list[torch.Tensor] = []

    def load_and_attach() -> None:
        model: Any = load(folder, dtype=torch.float32 if adapt else torch.bfloat16)
        model.requires_grad_(False)
        if adapt:
            model.bfloat16().resize_token_embeddings(llama["vocab_size"] + 8)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", r=2))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained) if trained else None
        paramd.attach(model, optimizer, name="loading", address=cluster.address)
        heads.append(model.lm_head.weight)

    with paramd.LocalCluster(shards=2) as cluster:
        start = time.monotonic()
        private = _growth_during(load_and_attach)
        seconds = time.monotonic() - start
        saved = load_file(f"{folder}/lm_head.weight.safetensors")["lm_head.weight"]
        if not torch.equal(heads[0][: len(saved)], saved):
            raise BenchError("the shards' weights differ from the checkpoint's")
    return {"model": size, "private": private, "s": seconds}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR") or "/var/tmp") as temporary:
        print(json.dumps(measure(LLAMA_2B, temporary)))
