"""Runs a LLaMA-Factory recipe without DeepSpeed or Liger. Its trainers need nothing more."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any, NoReturn

from paramd._fuse import fuse
from paramd._native import Error
from paramd._upstream import find
from paramd._upstream.patching import patch, replaced, wrap
from paramd.deepspeed._config import Config

# These bring an optimizer, a backward pass or a launcher of their own.
_REFUSED_SWITCHES = (
    "use_adam_mini",
    "use_apollo",
    "use_badam",
    "use_galore",
    "use_hyper_parallel",
    "use_kt",
    "use_mca",
    "use_muon",
    "use_ray",
    "use_unsloth",
    "fp8",
    "pissa_convert",  # It adds an adapter to the trained model.
)
_STAGES_WITHOUT_LOGITS = ("pt", "sft")


def patch_launcher() -> None:
    """LLaMA-Factory would start a torchrun of its own in each of paramd-run's workers."""

    @wrap("llamafactory.launcher", "launch")
    def launch(plain: Any) -> Any:
        if sys.argv[1:2] != ["train"]:
            return plain()
        _check_ranks()
        del sys.argv[1]
        return importlib.import_module("llamafactory.train.tuner").run_exp()


def refuse_v1() -> NoReturn:
    raise Error("paramd-run does not support LLaMA-Factory's USE_V1, which has its own trainer")


def patch_parser() -> None:
    parser = find("llamafactory.hparams.parser")

    @wrap("llamafactory.hparams.parser", "get_train_args")
    def get_train_args(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        model_args, _, training_args, *_ = parsed = parser._parse_train_args(*args, **kwargs)
        _check_supported(parsed)
        with (
            replaced(parser, "_parse_train_args", lambda *_, **__: parsed),
            # LLaMA-Factory would insist that DeepSpeed and Liger are installed.
            replaced(training_args, "deepspeed", None),
            replaced(model_args, "enable_liger_kernel", False),
        ):
            result = plain(*args, **kwargs)
        model_args.device_map = None  # It would load the whole model onto each rank's GPU.
        is_zero3 = bool(training_args.deepspeed) and Config.read(training_args.deepspeed).stage == 3
        # Under ZeRO-3, LLaMA-Factory makes no float32 copy of the trained weights.
        importlib.import_module("llamafactory.model.adapter")
        patch("llamafactory.model.adapter", is_deepspeed_zero3_enabled=lambda: is_zero3)
        return result


def patch_loader() -> None:
    patch("llamafactory.model.loader", apply_liger_kernel=lambda *_, **__: None)

    @wrap("llamafactory.model.loader", "load_model")
    def load_model(
        plain: Any,
        tokenizer: Any,
        model_args: Any,
        finetuning_args: Any,
        is_trainable: bool = False,
        add_valuehead: bool = False,
    ) -> Any:
        model = plain(tokenizer, model_args, finetuning_args, is_trainable, add_valuehead)
        if is_trainable and model_args.enable_liger_kernel:
            fuse(model, logits=finetuning_args.stage not in _STAGES_WITHOUT_LOGITS)
        return model

    @wrap("llamafactory.model.adapter", "_setup_lora_tuning")
    def set_up_lora(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Under ZeRO-3 it merges no earlier PEFT adapter, and so would ignore create_new_adapter.
        adapter = find("llamafactory.model.adapter")
        with replaced(adapter, "is_deepspeed_zero3_enabled", lambda: False):
            return plain(*args, **kwargs)


def _check_ranks() -> None:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
    nodes = os.environ.get("GROUP_WORLD_SIZE", "1")
    for variable, option, started in (
        ("NPROC_PER_NODE", "--nproc-per-node", ranks),
        ("NNODES", "--nnodes", nodes),
    ):
        if (asked := os.environ.get(variable, started)) != started:
            raise Error(
                f"{variable} is {asked}, but paramd-run starts the ranks, and its {option} is "
                f"{started}; pass {option} {asked}"
            )


def _check_supported(argument_groups: Any) -> None:
    for group in argument_groups:
        if getattr(group, "stage", None) == "ppo":
            raise Error(
                "paramd-run does not support LLaMA-Factory's stage: ppo, which swaps value heads "
                "in place; use stage: dpo or kto, or TRL's GRPOTrainer"
            )
        for switch in _REFUSED_SWITCHES:
            if getattr(group, switch, False):
                raise Error(f"paramd-run does not support LLaMA-Factory's {switch}")
