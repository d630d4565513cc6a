"""What decides the result of a call of train(), so that a job never goes on under other values.

It takes every argument but those known not to matter, since a subclass may add any.
"""

from __future__ import annotations

import enum
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from paramd.accelerate._loop_optimizer import unwrapped
from paramd.transformers._checkpoints import STATE_FILE

#: A job can follow a change of these arguments, as a plain Trainer does when it resumes.
LENGTH = ("max_steps", "num_train_epochs")

# These words mark arguments about output, evaluation, speed or secrets. The global batch has a
# check of its own, which allows another number of ranks.
_HARMLESS = re.compile(
    "(^|_)(dir|path|name|id|url|host|port|token|key|secret|password|log|logging|save|eval|predict|"
    "report|project|hub|push|wandb|swanlab|trackio|tqdm|debug|metrics?|best|greater|include|resume|"
    "overwrite|do|ddp|rank|cpu|gpu|device|dataloader|proc|cache|timeout|checkpointing|compile|"
    "liger|deepspeed|accelerator|accumulation|devices|ignore_data_skip|restore_callback)(_|$)"
)
# These arguments decide the result, although their names have a harmless word.
_DECISIVE = re.compile(
    "^lora_|^(teacher|ref|reward)_.*path$|(eos|bos|pad)_token|template|column|drop_last|do_sample"
)
_SAMPLED_ROWS = 16
_SAMPLED_VALUES = 256  # This many values are read of each tensor in a row.
_LONGEST_TEXT = 64


def settings_of(trainer: Any) -> dict[str, str]:
    """Returns the settings by the names that users know. Call it before train() begins."""
    args = trainer.args
    values = {
        name: value
        for name, value in vars(args).items()
        if not name.startswith("_") and _is_plain(value)
        if _DECISIVE.search(name) or not _HARMLESS.search(name)
    }
    values.update(_of_model(trainer.model), **_of_optimizer(trainer))
    for path, value in trainer._config.values.items() if trainer._config else ():
        if path.startswith(("optimizer.", "scheduler.", "gradient_clipping")):
            values[f"the config's {path}"] = value
    texts = {name: _text_of(value, args.output_dir) for name, value in values.items()}
    texts["the training data"] = _digest(repr(_describe_data(trainer.train_dataset)))
    return {name: x if len(x) <= _LONGEST_TEXT else _digest(x) for name, x in texts.items()}


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Describes each change, by name. A setting that only one side knows is no change."""
    return {
        name: f"{name} has changed" if x.startswith("#") else f"{name} was {x}, not {now[name]}"
        for name, x in before.items()
        if now.get(name, x) != x
    }


def digest_of(settings: Mapping[str, str]) -> str:
    return _digest(json.dumps(settings, sort_keys=True))


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _is_plain(value: object) -> bool:
    """Whether the value's text is the same in every process."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | enum.Enum | None)


def _text_of(value: object, output_dir: str) -> str:
    if type(value) is str and value.startswith(output_dir):  # The folder may have the time in it.
        return repr(value.removeprefix(output_dir))
    if isinstance(value, enum.Enum):
        return repr(value.value)
    return repr(sorted(map(repr, value.items())) if isinstance(value, dict) else value)


def _of_model(model: Any) -> Iterator[tuple[str, object]]:
    config = getattr(model, "config", None)
    source = getattr(config, "name_or_path", "")
    if source and not Path(source, STATE_FILE).is_file():  # A restart may load a checkpoint.
        yield "the model", Path(source).name
    for each in (config, *getattr(model, "peft_config", {}).values()):
        for name, value in getattr(each, "__dict__", {}).items():
            if isinstance(value, float) or name == "lora_alpha":
                yield f"the model's {name}", value


def _of_optimizer(trainer: Any) -> dict[str, object]:
    """Returns the optimizer's settings, if the script has made it or given its arguments."""
    if trainer.optimizer is not None:
        optimizer = unwrapped(trainer.optimizer)
        rates = [float(x.get("initial_lr", x["lr"])) for x in optimizer.param_groups]
        values = optimizer.defaults | {"lr": rates}
    else:
        values = (trainer.optimizer_cls_and_kwargs or (None, {}))[1]
    return {f"the optimizer's {name}": x for name, x in values.items() if _is_plain(x)}


def _describe_data(data: Any) -> object:
    """Returns the length, and some rows if reading them runs none of the user's code."""
    datasets = sys.modules.get("datasets")
    if type(data) is Subset:
        return _describe_data(data.dataset), _describe_data(list(data.indices))
    if datasets is not None and isinstance(data, datasets.Dataset):
        data = data.with_format(None)
    elif type(data) not in (list, tuple, TensorDataset):
        try:
            return len(data)
        except TypeError:
            return None
    indices = range(0, len(data), len(data) // _SAMPLED_ROWS + 1)
    return len(data), [_describe_row(data[index]) for index in indices]


def _describe_row(value: Any) -> object:
    if isinstance(value, Tensor | np.ndarray):
        return value.reshape(-1)[:_SAMPLED_VALUES].tolist()
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_describe_row(each))) for key, each in value.items())
    if isinstance(value, list | tuple):
        return [_describe_row(each) for each in itertools.islice(value, _SAMPLED_VALUES)]
    return value if _is_plain(value) else None
