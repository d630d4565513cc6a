"""Gives a pretrained classifier three new labels. Nothing here mentions paramd.

    paramd-run --nproc-per-node 2 classifier.py --deepspeed ds_config.json --fp16

Users report that ZeRO-3, given `ignore_mismatched_sizes=True`, silently drops every pretrained
weight. It would show here: the model is tested on words that only its pretraining has seen.
"""

from dataclasses import dataclass
from typing import Any

import transformers

# The last six words of each are held out.
TOPICS = {
    "animal": "dog cat horse cow lion tiger bear wolf sheep goat mouse rabbit monkey fox pig rat "
    "elephant deer frog snake camel whale",
    "country": "france germany spain italy china japan brazil canada india egypt kenya norway "
    "mexico peru russia greece sweden poland chile vietnam portugal nigeria",
    "job": "doctor teacher lawyer nurse farmer engineer pilot chef painter judge banker writer "
    "soldier actor driver scientist dentist architect journalist mechanic accountant professor",
}
HELD_OUT = 6


@dataclass
class Options:
    model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"  # It has one label.


def examples(tokenizer: Any, words: slice) -> list[dict[str, Any]]:
    return [
        {**tokenizer(word), "labels": label}
        for label, topic in enumerate(TOPICS.values())
        for word in topic.split()[words]
    ]


def accuracy(output: Any) -> dict[str, float]:
    return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}


def main() -> None:
    kinds: Any = [transformers.TrainingArguments, Options]
    parser = transformers.HfArgumentParser(kinds)
    parser.set_defaults(
        output_dir="out/classifier",
        max_steps=30,
        warmup_steps=10,
        learning_rate=3e-4,
        save_strategy="no",
    )
    args, options = parser.parse_args_into_dataclasses()

    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, id2label=dict(enumerate(TOPICS)), ignore_mismatched_sizes=True
    )
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=examples(tokenizer, slice(-HELD_OUT)),
        eval_dataset=examples(tokenizer, slice(-HELD_OUT, None)),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)
    trainer.save_model()


if __name__ == "__main__":
    main()
