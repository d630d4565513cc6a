"""Turns the file of `accelerate launch --config_file` into the variables that workers read."""

from __future__ import annotations

import importlib
import re
from typing import Any

from paramd._run.messages import say

_DEEPSPEED_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
}
# These are for DeepSpeed's own launcher, or have no effect on paramd.
_IDLE_DEEPSPEED_KEYS = (
    "deepspeed_exclusion_filter",
    "deepspeed_hostfile",
    "deepspeed_inclusion_filter",
    "deepspeed_moe_layer_cls_names",
    "deepspeed_multinode_launcher",
    "offload_optimizer_nvme_path",
    "offload_param_nvme_path",
    "zero3_init_flag",
    "zero3_save_16bit_model",
)
_SUPPORTED_TYPES = ("DEEPSPEED", "MULTI_CPU", "MULTI_GPU", "NO")


def read(path: str) -> tuple[int, int | None, dict[str, str]]:
    """Returns the nodes, the ranks on each, and the variables. A bad file raises ValueError."""
    try:
        module = importlib.import_module("accelerate.commands.config.config_args")
        config = module.load_config_from_file(path)
    except Exception as error:  # Accelerate's reader raises errors of many types.
        raise ValueError(
            f"it cannot be read as a config of Accelerate: {error}. It must be YAML in UTF-8, as "
            "`accelerate config` writes it"
        ) from None
    kind = _choice(config.distributed_type)
    if kind not in _SUPPORTED_TYPES:
        raise ValueError(f"paramd does not support its distributed_type, {kind}")
    if (environment := _choice(config.compute_environment)) != "LOCAL_MACHINE":
        raise ValueError(f"paramd does not support its compute_environment, {environment}")
    if config.parallelism_config:
        raise ValueError("paramd does not support its parallelism_config")
    nodes, ranks = (_count(config, name) for name in ("num_machines", "num_processes"))
    if nodes < 1 or (ranks > 0 and ranks % nodes):
        raise ValueError(f"its {ranks} processes cannot be divided among {nodes} machines")

    variables = {"ACCELERATE_MIXED_PRECISION": _precision(config.mixed_precision)}
    for name, variable in (("use_cpu", "ACCELERATE_USE_CPU"), ("debug", "ACCELERATE_DEBUG_MODE")):
        if _choice(getattr(config, name)) == "TRUE":
            variables[variable] = "true"
    if config.gpu_ids is not None and str(config.gpu_ids).lower() != "all":
        variables["CUDA_VISIBLE_DEVICES"] = gpu_ids(config.gpu_ids)
    for key, value in _block(config, "dynamo_config").items():  # Each key begins with "dynamo_".
        if value is not None:
            text = _choice(value) if key == "dynamo_backend" else str(value)
            variables[f"ACCELERATE_{key}".upper()] = text
    if kind == "DEEPSPEED":
        variables |= _deepspeed_variables(_block(config, "deepspeed_config"))
    return nodes, ranks // nodes if ranks > 0 else None, variables


def _choice(value: object) -> str:
    return str(getattr(value, "value", value) or "NO").upper()  # YAML reads a bare `no` as false.


def _block(config: Any, name: str) -> dict[str, Any]:
    if not isinstance(block := getattr(config, name) or {}, dict):
        raise ValueError(f"its {name} is {block!r}, not a block of keys and values")
    return block


def gpu_ids(value: object) -> str:
    """Checks the list, since CUDA would silently see no GPU if it could not read it."""
    ids = [each.strip(" '") for each in str(value).strip("[]").split(",")]
    if not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", each) for each in ids):
        raise ValueError(f"gpu_ids is {value!r}, not 'all' or a list such as 0,1")
    return ",".join(ids)


def _count(config: Any, name: str) -> int:
    try:
        return int(str(getattr(config, name)))
    except ValueError:
        raise ValueError(f"its {name} is {getattr(config, name)!r}, not a whole number") from None


def _precision(value: object) -> str:
    precision = _choice(value).lower()
    if precision not in ("no", "bf16", "fp16"):
        raise ValueError(f"paramd does not support its mixed_precision, {value}")
    return precision


def _deepspeed_variables(block: dict[str, Any]) -> dict[str, str]:
    if unknown := sorted(block.keys() - _DEEPSPEED_VARIABLES.keys() - set(_IDLE_DEEPSPEED_KEYS)):
        say(f"as Accelerate does, ignoring these keys of deepspeed_config: {', '.join(unknown)}")
    given = {key: block[key] for key in _DEEPSPEED_VARIABLES if block.get(key) is not None}
    if "deepspeed_config_file" in given and len(given) > 1:
        other = next(key for key in given if key != "deepspeed_config_file")
        raise ValueError(
            f"its {other} would be ignored beside deepspeed_config_file; move it there"
        )
    variables = {_DEEPSPEED_VARIABLES[key]: str(value) for key, value in given.items()}
    return variables | {"ACCELERATE_USE_DEEPSPEED": "true"}
