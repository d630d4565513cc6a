"""What each key does here: all of DeepSpeed 0.20's, and older ones still found in files.

Where DeepSpeed would fail or guess, paramd differs on purpose. A removed feature that is switched
off has no effect. A key that is given twice is refused only if the values differ. An unknown
warmup_type is refused, and so is torch_autocast without a dtype. A warmup_num_steps of 0 means the
shortest warm-up, and a hysteresis of 0 counts as 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from paramd.deepspeed import _kinds as kinds


@dataclass(frozen=True)
class Honoured:
    kind: kinds.Kind
    note: str
    auto: str | None = None  # The field of Given that fills "auto", and that a value must equal.
    auto_is_default: bool = False
    changes_results: bool = True
    same_as: str | None = None  # The path of the key that has replaced this old spelling.


@dataclass(frozen=True)
class NoEffect:
    """The key is ignored, and so is everything under it."""

    note: str


@dataclass(frozen=True)
class Unsupported:
    """The key is refused if `is_on` returns true for its value, or raises ValueError."""

    note: str
    is_on: Callable[[Any], bool] = kinds.flag


@dataclass(frozen=True)
class Block:
    keys: Mapping[str, Rule]
    others: NoEffect | None = None  # The rule for keys that are not listed.
    is_strict: bool = False  # Any other key is refused.
    shorthand: str = "enabled"  # The key that a plain value in the block's place stands for.
    same_as: str | None = None


@dataclass(frozen=True)
class Choice:
    """A block whose `type` decides which `params` it takes."""

    types: Mapping[str, Mapping[str, Rule]]
    required: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    keys: Mapping[str, Rule] = field(default_factory=dict)


Rule = Honoured | NoEffect | Unsupported | Block | Choice


def _no_effect(note: str, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), NoEffect(note))


def _feature(
    note: str, switch: str = "enabled", is_on: Callable[[Any], bool] = kinds.flag
) -> Block:
    """A block that is harmless until one key switches it on."""
    return Block({switch: Unsupported(note, is_on)}, _UNUSED, shorthand=switch)


def _is_off(value: Any) -> bool:
    return not kinds.flag(value)


def _exceeds_one(value: Any) -> bool:
    return kinds.number(value) > 1


def _is_present(value: Any) -> bool:
    return value is not False


def _is_filled(value: Any) -> bool:
    """Judges a feature whose block switches it on, unless the block's `enabled` is false."""
    enabled = value.get("enabled") if isinstance(value, dict) else None
    return bool(value) if enabled is None else kinds.flag(enabled)


def _enables_anything(value: Any) -> bool:
    return isinstance(value, dict) and any(
        kinds.flag(inner) if name == "enabled" else _enables_anything(inner)
        for name, inner in value.items()
    )


_UNUSED = NoEffect("belongs to a feature that paramd lacks")
_TRAFFIC = "tunes DeepSpeed's collectives, and paramd has none"
_MEMORY = "tunes DeepSpeed's use of memory"
_SUMS = "the shards sum gradients in float32"
_REPORTS = "DeepSpeed's own reports; use the trainer's logging"
_SAVING = "concerns DeepSpeed's checkpoint files"
_KERNEL = "picks an implementation, and the shards have their own"
_FLOAT32 = "master weights and moments are always float32"
_ONLY_DATA_PARALLEL = "paramd trains with data parallelism only"
_QUANTIZED = "paramd does not quantize"

_LR = Honoured(kinds.number, "the learning rate", auto="lr")
_BETAS = Honoured(kinds.betas, "the moments' decay rates", auto="betas")
_EPS = Honoured(kinds.number, "added to the update's denominator", auto="eps")
_ANY_OPTIMIZER: dict[str, Rule] = {
    "lr": _LR,
    "weight_decay": Honoured(kinds.number, "applies to every parameter", auto="weight_decay"),
    "amsgrad": Unsupported("the shards have no AMSGrad"),
    "maximize": Unsupported("the shards only minimize"),
    "differentiable": Unsupported("updates on the shards are not differentiable"),
    "fp32_optimizer_states": Unsupported(_FLOAT32, _is_off),
    "max_grad_norm": Unsupported("clipping is set by gradient_clipping", _is_present),
    **_no_effect(_KERNEL, "capturable foreach fused set_grad_none"),
}
_ADAM: dict[str, Rule] = {
    **_ANY_OPTIMIZER,
    "betas": _BETAS,
    "eps": _EPS,
    "torch_adam": Honoured(kinds.flag, "true makes AdamW's default weight_decay 0.01"),
    "bias_correction": Unsupported("the shards always correct Adam's bias", _is_off),
}
OPTIMIZER = Choice(
    {
        "Adam": {**_ADAM, "adam_w_mode": Honoured(kinds.flag, "false adds the decay to gradients")},
        "AdamW": {**_ADAM, "adam_w_mode": NoEffect("AdamW ignores it, as in DeepSpeed")},
        "Adagrad": {
            **_ANY_OPTIMIZER,
            "eps": _EPS,
            "lr_decay": Honoured(kinds.number, "lowers the rate with each update"),
            "initial_accumulator_value": Honoured(kinds.number, "the first sum of squares"),
        },
        "Lion": {**_ANY_OPTIMIZER, "betas": _BETAS},
        "SGD": {
            **_ANY_OPTIMIZER,
            "momentum": Honoured(kinds.number, "the momentum's decay rate"),
            "nesterov": Honoured(kinds.flag, "Nesterov momentum"),
            "dampening": Unsupported("the shards do not dampen", lambda x: kinds.number(x) > 0),
        },
    },
    keys=_no_effect(_KERNEL, "legacy_fusion"),
)

_RATES = kinds.by_group(kinds.number)
_MOMENTA = kinds.by_group(kinds.fraction)
_ANY_SCHEDULER: dict[str, Rule] = {
    "last_batch_iteration": Unsupported(
        "a schedule starts at -1; resuming restores its position", lambda x: kinds.word(x) != "-1"
    ),
}
_WARMUP: dict[str, Rule] = {
    **_ANY_SCHEDULER,
    "warmup_num_steps": Honoured(kinds.whole(0), "updates of warm-up", auto="warmup_steps"),
    "warmup_type": Honoured(kinds.one_of("log", "linear"), "the warm-up's shape"),
}
_WARMUP_RATES: dict[str, Rule] = {
    "warmup_min_lr": Honoured(_RATES, "the rate before warm-up", auto_is_default=True),
    "warmup_max_lr": Honoured(_RATES, "the rate after warm-up", auto="lr"),
}
_TOTAL = Honoured(kinds.whole(1), "updates until the decay ends", auto="total_steps")
SCHEDULER = Choice(
    {
        "WarmupLR": {**_WARMUP, **_WARMUP_RATES},
        "WarmupDecayLR": {**_WARMUP, **_WARMUP_RATES, "total_num_steps": _TOTAL},
        "WarmupCosineLR": {
            **_WARMUP,
            "total_num_steps": _TOTAL,
            "warmup_min_ratio": Honoured(kinds.number, "the share of the rate before warm-up"),
            "cos_min_ratio": Honoured(kinds.number, "the share of the rate at the end"),
        },
        "OneCycle": {
            **_ANY_SCHEDULER,
            "cycle_min_lr": Honoured(_RATES, "the rate at both ends of the cycle"),
            "cycle_max_lr": Honoured(_RATES, "the rate at the peak"),
            "cycle_first_step_size": Honoured(kinds.whole(1), "updates up to the peak"),
            "cycle_second_step_size": Honoured(kinds.whole(0), "updates down from the peak"),
            "cycle_first_stair_count": Honoured(kinds.whole(0), "stairs on the way up"),
            "cycle_second_stair_count": Honoured(kinds.whole(0), "stairs on the way down"),
            "decay_step_size": Honoured(kinds.number, "updates per unit of decay"),
            "decay_lr_rate": Honoured(kinds.number, "the rate's decay after the cycle"),
            "cycle_momentum": Honoured(kinds.flag, "cycles beta1, and sets beta2 to 0.99"),
            "cycle_min_mom": Honoured(_MOMENTA, "beta1 at the peak"),
            "cycle_max_mom": Honoured(_MOMENTA, "beta1 at both ends of the cycle"),
            "decay_mom_rate": Honoured(kinds.number, "beta1's growth after the cycle"),
        },
        "LRRangeTest": {
            **_ANY_SCHEDULER,
            "lr_range_test_min_lr": Honoured(_RATES, "the first rate"),
            "lr_range_test_step_size": Honoured(kinds.whole(1), "updates per unit of growth"),
            "lr_range_test_step_rate": Honoured(kinds.number, "the rate's growth"),
            "lr_range_test_staircase": Honoured(kinds.flag, "grows in stairs"),
        },
    },
    required={
        "WarmupDecayLR": ("total_num_steps",),
        "WarmupCosineLR": ("total_num_steps",),
        "OneCycle": ("cycle_min_lr", "cycle_max_lr"),
    },
)


def _scaling(kind: kinds.Kind, note: str) -> Honoured:
    return Honoured(kind, note, auto_is_default=True)


_FP16: dict[str, Rule] = {
    "enabled": Honoured(kinds.flag, "computes in float16, with a loss scale", auto="fp16"),
    "loss_scale": _scaling(kinds.number, "a fixed loss scale, or 0 for a dynamic one"),
    "initial_scale_power": _scaling(kinds.whole(0, 127), "the scale starts at 2 to this power"),
    "loss_scale_window": _scaling(kinds.whole(1), "clean steps before the scale doubles"),
    "hysteresis": _scaling(kinds.whole(0), "overflows before the scale halves"),
    "consecutive_hysteresis": _scaling(kinds.flag, "counts only overflows in a row"),
    "min_loss_scale": _scaling(kinds.number, "an overflow at this scale ends the run"),
    "auto_cast": Honoured(
        kinds.flag,
        "casts a model's inputs under Accelerate; the Trainer and Lightning do so anyway",
        auto_is_default=True,
        changes_results=False,
    ),
    "fp16_master_weights_and_grads": Unsupported(_FLOAT32),
}
_BF16: dict[str, Rule] = {
    "enabled": Honoured(kinds.flag, "computes in bfloat16", auto="bf16"),
    "immediate_grad_update": NoEffect(_SUMS),
    "check_grad_overflow": NoEffect("a step that is not finite is always skipped"),
    "bf16_master_weights_and_grads": Unsupported(_FLOAT32),
    "bf16_optimizer_states": Unsupported(_FLOAT32),
}


def _placement(kind: kinds.Kind, note: str, same_as: str | None = None) -> Honoured:
    return Honoured(kind, note, auto_is_default=True, changes_results=False, same_as=same_as)


WEIGHTS_DEVICE = "zero_optimization.offload_param.device"
OPTIMIZER_DEVICE = "zero_optimization.offload_optimizer.device"
_HOST_WEIGHTS = "whether shards with a GPU keep the weights in host memory"
_HOST_STATE = "whether shards with a GPU keep the optimizer's state in host memory"
_OLD_WEIGHTS_DEVICE = _placement(kinds.device_from_flag, _HOST_WEIGHTS, WEIGHTS_DEVICE)
_OFFLOAD = _no_effect(_MEMORY, "buffer_count nvme_path pin_memory")

# DeepSpeed takes these with "stage3_" in front, or without.
STAGE3: dict[str, Rule] = {
    **_no_effect(
        "tunes DeepSpeed's fetching of weights",
        """allgather_sequential max_live_parameters max_reuse_distance model_persistence_threshold
        module_granularity_threshold param_persistence_threshold prefetch_bucket_size
        use_all_reduce_for_fetch_params""",
    ),
    **_no_effect(
        "a saved model always has its whole weights",
        "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save",
    ),
}
_ZERO: dict[str, Rule] = {
    "stage": _placement(kinds.stage, "at every stage the shards hold weights and optimizer state"),
    "offload_param": Block(
        {
            "device": _placement(kinds.device, _HOST_WEIGHTS),
            **_OFFLOAD,
            **_no_effect(_MEMORY, "buffer_size max_in_cpu"),
        },
        shorthand="device",
    ),
    "offload_optimizer": Block(
        {
            "device": _placement(kinds.device, _HOST_STATE),
            **_OFFLOAD,
            **_no_effect(
                _MEMORY,
                "cpuadam_cores_perc fast_init pipeline_read pipeline_write ratio super_offload",
            ),
        },
        shorthand="device",
    ),
    "cpu_offload": _placement(kinds.device_from_flag, _HOST_STATE, OPTIMIZER_DEVICE),
    "cpu_offload_param": _OLD_WEIGHTS_DEVICE,
    "cpu_offload_params": _OLD_WEIGHTS_DEVICE,
    **STAGE3,
    **{f"stage3_{name}": rule for name, rule in STAGE3.items()},
    **_no_effect(
        _TRAFFIC,
        """allgather_bucket_size allgather_partitions leaf_module mics_hierarchical_params_gather
        mics_shard_size overlap_comm reduce_bucket_size reduce_scatter round_robin_gradients
        use_multi_rank_bucket_allreduce zero_hpz_partition_size""",
    ),
    **_no_effect(
        _MEMORY,
        """contiguous_gradients cpu_offload_use_pin_memory legacy_stage1 memory_efficient_linear
        override_module_apply parameter_alignment reflow retain_gpu_grad_partition_until_step
        save_muon_momentum_buffer_in_memory sub_group_size""",
    ),
    **_no_effect(_SAVING, "elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint"),
    **_no_effect(_REPORTS, "enable_sanity_checks log_trace_cache_warnings"),
    "compute_grad_norm": NoEffect("the norm is always computed"),
    "ignore_unused_parameters": NoEffect("unused parameters are always allowed"),
    "zeropp_loco_param": _UNUSED,
    "zenflow": Unsupported("paramd updates every weight at every step", _is_present),
    "zero_quantized_gradients": Unsupported(_QUANTIZED),
    "zero_quantized_nontrainable_weights": Unsupported(_QUANTIZED),
    "zero_quantized_weights": Unsupported(_QUANTIZED),
}

ROOT = Block(
    {
        "train_batch_size": Honoured(kinds.whole(1), "samples per update", auto="batch"),
        "train_micro_batch_size_per_gpu": Honoured(
            kinds.whole(1), "samples per rank and forward pass", auto="micro_batch"
        ),
        "gradient_accumulation_steps": Honoured(
            kinds.whole(1), "forward passes per update", auto="accumulation"
        ),
        "gradient_clipping": Honoured(
            kinds.number, "the limit of the gradient's global norm, or 0", auto="max_grad_norm"
        ),
        "optimizer": OPTIMIZER,
        "scheduler": SCHEDULER,
        "fp16": Block(_FP16),
        "bf16": Block(_BF16),
        "bfloat16": Block(_BF16, same_as="bf16"),
        "torch_autocast": Block(
            {
                "enabled": Honoured(kinds.flag, "runs the forward pass under torch.autocast"),
                "dtype": Honoured(kinds.dtype, "what autocast computes in"),
                "lower_precision_safe_modules": NoEffect(_SUMS),
            }
        ),
        "data_types": Block(
            {
                "param_dtype": Honoured(kinds.dtype, "must agree with fp16 and bf16"),
                "grad_accum_dtype": NoEffect(_SUMS),
                "buffer_dtype": Unsupported(
                    "buffers keep their dtypes", lambda x: kinds.dtype(x) != "float32"
                ),
                "keep_in_fp32_modules": Unsupported("parameters compute in one dtype", bool),
            }
        ),
        "zero_optimization": Block(_ZERO, shorthand="stage"),
        **_no_effect(
            _SUMS,
            """communication_data_type fp32_allreduce gradient_predivide_factor prescale_gradients
            seq_parallel_communication_data_type""",
        ),
        **_no_effect(
            _TRAFFIC,
            """allgather_size data_parallel_size disable_allgather sparse_gradients
            use_data_before_expert_parallelism""",
        ),
        **_no_effect(
            _REPORTS,
            """comet comms_logger csv_monitor dump_state flops_profiler log_level memory_breakdown
            steps_per_print tensorboard timers wandb""",
        ),
        **_no_effect(_SAVING, "checkpoint datastates_ckpt nebula"),
        **_no_effect(
            "tunes DeepSpeed's engine",
            """aio autotuning compile disable_python_gc graph_harvesting hybrid_engine
            vocabulary_size zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
        ),
        "activation_checkpointing": NoEffect("use the trainer's gradient checkpointing"),
        "wall_clock_breakdown": Honoured(
            kinds.flag, "each rank logs where each step's time went", changes_results=False
        ),
        "dataloader_drop_last": Honoured(kinds.flag, "for the loader of deepspeed.initialize"),
        "managed_gradient_accumulation": Honoured(
            kinds.flag, "for the engine of deepspeed.initialize"
        ),
        "gradient_allreduce_op": Unsupported(
            "gradients are averaged over the ranks", lambda x: kinds.word(x) != "mean"
        ),
        "deterministic_mode": Unsupported("use the trainer's full_determinism"),
        "sequence_parallel_size": Unsupported(_ONLY_DATA_PARALLEL, _exceeds_one),
        "tensor_parallel": _feature(_ONLY_DATA_PARALLEL, "autotp_size", _exceeds_one),
        "pipeline": _feature(_ONLY_DATA_PARALLEL, "stages", _exceeds_one),
        "expert_parallel": _feature(_ONLY_DATA_PARALLEL),
        "amp": _feature("paramd has no Apex; use fp16, bf16 or torch_autocast"),
        "curriculum_learning": _feature("paramd has no curriculum"),
        "data_efficiency": _feature("paramd neither samples data nor drops tokens"),
        "elasticity": _feature("paramd does not choose batch sizes"),
        "progressive_layer_drop": _feature("paramd does not drop layers"),
        "eigenvalue": _feature(_QUANTIZED),
        "quantize_training": _feature(_QUANTIZED),
        "quantization": Unsupported(_QUANTIZED, _enables_anything),
        "hifloat8": _feature(_QUANTIZED),
        "low_precision": Unsupported(_QUANTIZED, _enables_anything),
        "weight_quantization": Unsupported(_QUANTIZED, _is_filled),
        "compression_training": Unsupported("paramd does not compress models", _enables_anything),
        "sparse_attention": Unsupported("paramd does not replace attention", _is_filled),
    }
)

# Other tools' words for a key, which are too far from it to pass as misspellings.
SYNONYMS = {
    **dict.fromkeys(
        ("clip_grad", "clip_grad_norm", "grad_clip", "max_grad_norm"), "gradient_clipping"
    ),
    **dict.fromkeys(
        ("micro_batch_size", "per_device_train_batch_size"), "train_micro_batch_size_per_gpu"
    ),
    "float16": "fp16",
    "grad_accum_steps": "gradient_accumulation_steps",
    "gradient_clip_val": "gradient_clipping",
    "gradient_checkpointing": "activation_checkpointing",
    "learning_rate": "optimizer.params.lr",
    "warmup_steps": "scheduler.params.warmup_num_steps",
}


def walk(keys: Mapping[str, Rule] = ROOT.keys, prefix: str = "") -> Iterator[tuple[str, Rule]]:
    """Yields each rule with its dotted path. A parameter comes once for each type that has it."""
    for name, rule in keys.items():
        yield prefix + name, rule
        if isinstance(rule, Block | Choice):
            yield from walk(rule.keys, f"{prefix}{name}.")
        if isinstance(rule, Choice):
            for parameters in rule.types.values():
                yield from walk(parameters, f"{prefix}{name}.params.")


RULES = dict(walk())
