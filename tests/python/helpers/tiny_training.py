"""A tiny language model and its data, for Transformers' Trainer. It knows nothing of paramd.

As a script it is a user's: `tiny_training.py --output_dir DIR [TrainingArguments]`.
"""

import dataclasses
import json
import os
import signal
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

VOCABULARY, LENGTH = 101, 16
DEFAULTS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,  # Keeps Adam from magnifying rounding noise.
    "weight_decay": 0.1,
    "max_steps": 6,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}


def language_model(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=dropout,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def rows(count, seed=0):
    """Each has another number of labelled tokens."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for index in range(count):
        tokens = torch.randint(VOCABULARY // 4, (LENGTH,), generator=generator)
        labels = tokens.clone()
        labels[: LENGTH - (1, 7, 3, 13)[index % 4]] = -100
        made.append({"input_ids": tokens, "labels": labels})
    return made


class Rates(transformers.TrainerCallback):
    """Notes the rate of each update as the optimizer has it, whatever Trainer logs."""

    def __init__(self):
        self.applied = []

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.applied.append(optimizer.param_groups[0]["lr"])


@dataclasses.dataclass
class Options:
    dropout: float = 0.0
    row_count: int = 24
    resume_if_possible: bool = False
    kill_at: int = 0  # Rank 1 dies, once, in the middle of this step.


class Killer(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, **_):
        mark = Path(args.output_dir, "killed")
        if args.process_index == 1 and state.global_step + 1 == self.step and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def main(words=None):
    parser = transformers.HfArgumentParser([transformers.TrainingArguments, Options])
    parser.set_defaults(**DEFAULTS)
    args, options = parser.parse_args_into_dataclasses(words)
    rates = Rates()
    trainer = transformers.Trainer(
        language_model(options.dropout),
        args,
        train_dataset=rows(options.row_count),
        eval_dataset=rows(8, seed=1),
        callbacks=[rates, Killer(options.kill_at)],
    )
    checkpoint = args.resume_from_checkpoint
    if options.resume_if_possible and os.path.isdir(args.output_dir):
        checkpoint = get_last_checkpoint(args.output_dir)
    trainer.train(checkpoint)
    trainer.save_model()
    trainer.save_state()
    if args.should_save:
        Path(args.output_dir, "rates.json").write_text(json.dumps(rates.applied))


if __name__ == "__main__":
    import sys

    # Several runs share one start of Python, which is most of their time.
    for run in " ".join(sys.argv[1:]).split(" then "):
        main(run.split())
