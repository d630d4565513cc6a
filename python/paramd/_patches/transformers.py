"""Makes Transformers' own loader, arguments and Trainer behave as paramd's."""

from __future__ import annotations

import importlib
from typing import Any

from paramd import _pretrained
from paramd._upstream import check
from paramd._upstream.patching import patch, wrap
from paramd.deepspeed._source import read


def patch_loading() -> None:
    check("from_pretrained")
    wrap("transformers.modeling_utils", "convert_and_load_state_dict_in_model")(_pretrained.load)
    patch("transformers.modeling_utils:PreTrainedModel", _apply=_pretrained.apply)


def patch_deepspeed_config() -> None:
    """HfDeepSpeedConfig would make from_pretrained give the weights to rank 0 alone."""
    patch("transformers.integrations.deepspeed", set_hf_deepspeed_config=lambda config: None)


def patch_arguments() -> None:
    ours = importlib.import_module("paramd.transformers._arguments")

    @wrap("transformers.training_args:TrainingArguments", "__post_init__")
    def post_init(plain: Any, args: Any) -> None:
        ours.finish_without_deepspeed(args, lambda: plain(args))
        if source := args.deepspeed or ours.config_in_environment():
            # Scripts ask this object for the stage, and for what "auto" has become.
            module = importlib.import_module("transformers.integrations.deepspeed")
            args.hf_deepspeed_config = module.HfTrainerDeepSpeedConfig(read(source))
            args.hf_deepspeed_config.trainer_config_process(args)


def patch_trainer() -> None:
    check("Trainer")
    # If our `Trainer` itself were installed, it could no longer be listed before Seq2SeqTrainer.
    base = importlib.import_module("paramd.transformers._trainer")._OnShards
    base._shows_engine = True
    module = "transformers.trainer"
    patch(module, Trainer=type("Trainer", (base,), {"__module__": module}))
