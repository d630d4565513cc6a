"""TrainingArguments that take a DeepSpeed config without DeepSpeed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from accelerate import DistributedType
from transformers import training_args

from paramd._native import Error
from paramd._upstream.patching import replaced
from paramd.accelerate._deepspeed import config_in_environment
from paramd.accelerate._state import deepspeed_not_asked_for, has_only_cpu_ranks, launched_ranks
from paramd.deepspeed._config import Config
from paramd.deepspeed._settings import Given, Settings

_NAMES = {
    "micro_batch": "per_device_train_batch_size",
    "accumulation": "gradient_accumulation_steps",
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "total_steps": "the number of training steps",
}


def finish_without_deepspeed(args: Any, finish: Callable[[], None]) -> None:
    """Runs `finish` with the config hidden. Scripts still find it in `args.deepspeed` later."""
    config_of(args)  # This reports a bad config before the model is loaded.
    if has_only_cpu_ranks():
        args.use_cpu = True
    with replaced(args, "deepspeed", None), deepspeed_not_asked_for():
        finish()


@dataclasses.dataclass
class TrainingArguments(training_args.TrainingArguments):
    """The arguments of `paramd.transformers.Trainer`. As a mixin, list it after the other base."""

    def __init_subclass__(cls) -> None:
        """Checks the bases' order, since a dataclass takes each default from its first base."""
        ours, bases = TrainingArguments.__dataclass_fields__, cls.__mro__
        for later in bases[bases.index(TrainingArguments) :]:
            for name, field in getattr(later, "__dataclass_fields__", {}).items():
                if ours.get(name, field) is not field:
                    raise TypeError(
                        f"list paramd's TrainingArguments after {later.__name__}, or that loses "
                        f"its default for {name}"
                    )

    def __post_init__(self) -> None:
        finish_without_deepspeed(self, super().__post_init__)


def config_of(args: Any) -> Config | None:
    source = args.deepspeed or config_in_environment()
    return Config.read(source) if source else None


def resolve(config: Config, args: Any, total_steps: int | None = None) -> Settings:
    return config.resolve(
        Given(
            micro_batch=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            world_size=args.world_size,
            max_grad_norm=max(args.max_grad_norm or 0, 0),
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            weight_decay=args.weight_decay,
            total_steps=total_steps,
            warmup_steps=None if total_steps is None else args.get_warmup_steps(total_steps),
            fp16=args.fp16 or args.fp16_full_eval or args.mixed_precision == "fp16",
            bf16=args.bf16 or args.bf16_full_eval or args.mixed_precision == "bf16",
            names=_NAMES,
        )
    )


def check_supported(args: Any) -> None:
    if args.deepspeed_plugin is not None:
        raise Error(
            "these arguments have set up DeepSpeed itself. Start the script with paramd-run, or "
            "use paramd.transformers.TrainingArguments"
        )
    if args.world_size < launched_ranks():
        raise Error(
            f"{launched_ranks()} ranks were started, but the arguments know of {args.world_size}; "
            "without a GPU, pass use_cpu=True"
        )
    refused = {
        "fsdp": args.fsdp,
        "parallelism_config": args.parallelism_config,
        "auto_find_batch_size": args.auto_find_batch_size,
        "several GPUs in one process; start one process for each": args.n_gpu > 1,
    }
    for what, is_asked_for in refused.items():
        if is_asked_for:
            raise Error(f"paramd's Trainer does not support {what}")


def undo_claim_of_deepspeed(args: Any) -> None:
    """Scripts that see a config often tell Accelerate by hand that DeepSpeed is running."""
    state = args.distributed_state
    if state is not None and state.distributed_type == DistributedType.DEEPSPEED:
        hardware = "GPU" if args.device.type == "cuda" else args.device.type.upper()
        state.distributed_type = DistributedType(f"MULTI_{hardware}" if state.backend else "NO")
