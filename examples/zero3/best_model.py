"""Fine-tunes a language model, saves often, and keeps the best. Nothing here mentions paramd.

    paramd-run --nproc-per-node 2 best_model.py --deepspeed ds_config.json --fp16

Users report that ZeRO-3 runs out of memory, or meets weights of shape [0], as it loads the best
checkpoint. This prints what that load adds to each trainer's memory.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import transformers


@dataclass
class Options:
    model: str = "distilbert/distilgpt2"
    tokens_per_row: int = 64


def memory_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


class WatchTheReload(transformers.TrainerCallback):
    """Trainer loads the best model between its last log and the end."""

    def on_log(self, *_: Any, **__: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        self._before = memory_mib("VmRSS")

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        added = memory_mib("VmHWM") - self._before
        print(f"Loading step {state.best_global_step} took {added:.0f} MiB", flush=True)


def main() -> None:
    kinds: Any = [transformers.TrainingArguments, Options]
    parser = transformers.HfArgumentParser(kinds)
    parser.set_defaults(
        output_dir="out/best-model",
        max_steps=20,
        warmup_steps=2,
        per_device_train_batch_size=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
    )
    args, options = parser.parse_args_into_dataclasses()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids[0]
    rows = [
        {"input_ids": row, "labels": row}
        for row in tokens.split(options.tokens_per_row)[:-1]  # The last is short.
    ]
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model),
        args,
        train_dataset=rows[4:],
        eval_dataset=rows[:4],
        callbacks=[WatchTheReload()],
    )
    trainer.train()
    trainer.save_state()
    trainer.save_model()


if __name__ == "__main__":
    main()
