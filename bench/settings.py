"""The contenders of the training step, and their settings.

The peers have their own defaults, except where a short trial on a CPU with gloo found better ones.
`--only NAME --set KEY=JSON` tries others.
"""

from typing import Any, NamedTuple

TRAINERS = 2


class Workload(NamedTuple):
    llama: dict[str, Any]  # A LlamaConfig.
    rows: int  # Of the global batch.
    tokens_per_row: int
    shards: int
    dtype: str = "float32"
    device: str = "cpu"
    lora_rank: int = 0  # With one, only adapters on all linear layers train.


SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
WORKLOAD = Workload(SMOLLM2_135M, rows=TRAINERS, tokens_per_row=128, shards=2)


class Contender(NamedTuple):
    engine: str  # A function of engines.py.
    settings: dict[str, Any]  # Its keyword arguments.
    processes: int = TRAINERS


CONTENDERS = {
    "paramd-shm": Contender("paramd", {"transport": "shm", "cache_bytes": 128 << 20}),
    "paramd-grpc": Contender("paramd", {"transport": "grpc", "cache_bytes": 128 << 20}),
    # With DeepSpeed's default reuse distance, both hold the whole model from forward to backward.
    "zero3": Contender("zero3", {"reduce_scatter": False}),
    "zero3-offload": Contender(
        "zero3", {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    ),
    # Frees each layer after forward, as a bounded cache does.
    "fsdp2": Contender(
        "fsdp2", {"reshard_after_forward": True, "layers_per_unit": 1, "prefetch": 0}
    ),
    # Holds the whole model from forward to backward.
    "fsdp2-keep": Contender(
        "fsdp2", {"reshard_after_forward": False, "layers_per_unit": 1, "prefetch": 0}
    ),
    "ddp": Contender("ddp", {"gradient_as_bucket_view": True, "bucket_cap_mb": 100}),
    "plain": Contender("plain", {}, processes=1),
}

_ZERO3 = CONTENDERS["zero3"].settings

LORA_WORKLOAD = WORKLOAD._replace(lora_rank=8)
# With the default cache, which holds the base.
LORA_CONTENDERS = {
    "paramd-lora-shm": Contender("paramd", {"transport": "shm"}),
    "paramd-lora-grpc": Contender("paramd", {"transport": "grpc"}),
    "zero3-lora": Contender("zero3", _ZERO3),
    "plain-lora": CONTENDERS["plain"],
}

CHECKPOINTERS = {
    "paramd-snapshot": CONTENDERS["paramd-shm"],
    "dcp-async": CONTENDERS["fsdp2-keep"],
    "zero3-save": Contender("zero3", _ZERO3),
    "zero3-fast": Contender("zero3", _ZERO3 | {"writer": {"type": "python"}}),
    "zero3-decoupled": Contender(
        "zero3", _ZERO3 | {"writer": {"type": "python", "decoupled": True}}
    ),
}
