"""Every name of DeepSpeed that paramd stands in for.

They were chosen by how often DeepSpeedExamples, OpenRLHF and TRL use them.
"""

from __future__ import annotations

from typing import Any

from paramd._engine import access, checkpoints, comm, utilities, zero
from paramd._engine.base import DeepSpeedEngine
from paramd._engine.loop import initialize
from paramd.deepspeed import _schedulers


def _named(*things: Any) -> dict[str, Any]:
    return {each.__name__: each for each in things}


_PARTITIONING = _named(
    zero.GatheredParameters, zero.Init, zero.ZeroParamStatus, zero.register_external_parameter
)
_CHECKPOINTING = _named(utilities.checkpoint, utilities.configure, utilities.is_configured)
_LOGGING = {"logger": utilities.logger, "log_dist": utilities.log_dist}
_ACCESS = _named(*access.FUNCTIONS)
_INFERENCE = _named(utilities.refusing("init_inference", "inference kernels"))
_PIPELINE = _named(utilities.refusing("PipelineModule", "pipeline parallelism"))
_EXPERTS = _named(utilities.refusing("MoE", "expert parallelism"))
_EXPERTS_GROUPS = _named(
    utilities.refusing("split_params_into_different_moe_groups_for_optimizer", "expert parallelism")
)

# By module, without "deepspeed." in front.
MODULES: dict[str, dict[str, Any]] = {
    "": _named(
        DeepSpeedEngine,
        initialize,
        comm.get_accelerator,
        comm.init_distributed,
        utilities.add_config_arguments,
    )
    | _LOGGING
    | _INFERENCE,
    "accelerator": _named(comm.get_accelerator),
    "checkpoint.utils": _named(utilities.clone_tensors_for_torch_save),
    "comm": comm.FROM_TORCH
    | _named(
        comm.get_local_rank,
        comm.get_rank,
        comm.get_world_group,
        comm.get_world_size,
        comm.init_distributed,
    ),
    "compression.helper": _named(utilities.recursive_getattr, utilities.recursive_setattr),
    "moe.layer": _EXPERTS,
    "moe.utils": _EXPERTS_GROUPS,
    "ops.adam": _named(utilities.DeepSpeedCPUAdam, utilities.FusedAdam),
    "ops.adam.cpu_adam": _named(utilities.DeepSpeedCPUAdam),
    "ops.adam.fused_adam": _named(utilities.FusedAdam),
    "pipe": _PIPELINE,
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING
    | {"non_reentrant_checkpoint": utilities.checkpoint},
    "runtime.dataloader": _named(utilities.RepeatingLoader),
    "runtime.engine": _named(DeepSpeedEngine),
    "runtime.lr_schedules": _schedulers.TYPES,
    "runtime.utils": _named(utilities.see_memory_usage),
    "runtime.zero": _PARTITIONING,
    "runtime.zero.offload_config": _named(zero.OffloadDeviceEnum, zero.OffloadStateTypeEnum),
    "runtime.zero.partition_parameters": _PARTITIONING,
    "utils": _ACCESS | _LOGGING | _named(utilities.RepeatingLoader, zero.set_z3_leaf_modules),
    "utils.logging": _LOGGING,
    "utils.tensor_fragment": _ACCESS,
    "utils.zero_to_fp32": _named(
        checkpoints.convert_zero_checkpoint_to_fp32_state_dict,
        checkpoints.get_fp32_state_dict_from_zero_checkpoint,
        checkpoints.load_state_dict_from_zero_checkpoint,
    ),
}
# The modules that `deepspeed` also has as attributes, under a shorter name.
SHORT_NAMES = {
    "zero": "runtime.zero",
    "checkpointing": "runtime.activation_checkpointing.checkpointing",
}
# An installed DeepSpeed keeps these. They work without an engine, and its own code needs them.
LEFT_IF_INSTALLED = frozenset(
    ("get_accelerator", "log_dist", "logger", "see_memory_usage", *_schedulers.TYPES)
).union(_INFERENCE, _PIPELINE, _EXPERTS, _EXPERTS_GROUPS)
