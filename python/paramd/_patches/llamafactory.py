"""Runs a LLaMA-Factory recipe without DeepSpeed or Liger. Its trainers need nothing more.

Each `install_in_*` follows the import of that module of LLaMA-Factory.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from typing import Any, NoReturn

from paramd._frameworks.patching import replaced
from paramd._fuse import fuse
from paramd._native import Error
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


def install_in_launcher() -> None:
    """It would start a torchrun of its own in each of paramd-run's workers."""
    launcher: Any = sys.modules["llamafactory.launcher"]
    plain_launch = launcher.launch

    def launch() -> None:
        if sys.argv[1:2] != ["train"]:
            plain_launch()
            return
        _check_ranks()
        del sys.argv[1]
        importlib.import_module("llamafactory.train.tuner").run_exp()

    launcher.launch = launch


def refuse_v1() -> NoReturn:
    raise Error("paramd-run does not support LLaMA-Factory's USE_V1, which has its own trainer")


def install_in_parser() -> None:
    parser: Any = sys.modules["llamafactory.hparams.parser"]
    plain_get, plain_parse = parser.get_train_args, parser._parse_train_args

    @functools.wraps(plain_get)
    def get_train_args(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as hidden:

            def parse(*args: Any, **kwargs: Any) -> Any:
                model_args, _, training_args, *_ = parsed = plain_parse(*args, **kwargs)
                _check_supported(parsed)
                # From the checks that DeepSpeed and Liger are installed.
                hidden.enter_context(replaced(training_args, "deepspeed", None))
                hidden.enter_context(replaced(model_args, "enable_liger_kernel", False))
                return parsed

            hidden.enter_context(replaced(parser, "_parse_train_args", parse))
            model_args, _, training_args, *_ = result = plain_get(*args, **kwargs)
        model_args.device_map = None  # It would load the whole model onto each rank's GPU.
        is_zero3 = bool(training_args.deepspeed) and Config.read(training_args.deepspeed).stage == 3
        # As under ZeRO-3, it then makes no float32 copy of what is trained.
        adapter: Any = importlib.import_module("llamafactory.model.adapter")
        adapter.is_deepspeed_zero3_enabled = lambda: is_zero3
        return result

    parser.get_train_args = get_train_args


def install_in_loader() -> None:
    loader: Any = sys.modules["llamafactory.model.loader"]
    plain_load = loader.load_model

    @functools.wraps(plain_load)
    def load_model(
        tokenizer: Any,
        model_args: Any,
        finetuning_args: Any,
        is_trainable: bool = False,
        add_valuehead: bool = False,
    ) -> Any:
        model = plain_load(tokenizer, model_args, finetuning_args, is_trainable, add_valuehead)
        if is_trainable and model_args.enable_liger_kernel:
            fuse(model, logits=finetuning_args.stage not in _STAGES_WITHOUT_LOGITS)
        return model

    adapter: Any = sys.modules["llamafactory.model.adapter"]
    plain_set_up_lora = adapter._setup_lora_tuning

    def set_up_lora(*args: Any, **kwargs: Any) -> Any:
        """Under ZeRO-3 it merges no earlier adapter, and so would ignore create_new_adapter."""
        with replaced(adapter, "is_deepspeed_zero3_enabled", lambda: False):
            return plain_set_up_lora(*args, **kwargs)

    adapter._setup_lora_tuning = set_up_lora
    loader.load_model = load_model
    loader.apply_liger_kernel = lambda *_, **__: None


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
