"""The contenders of the training step, and their settings.

The peers have their own defaults, except where a short trial on a CPU with gloo found better ones.
`--only NAME --set KEY=JSON` tries others.
"""

from typing import Any, NamedTuple

from bench.hosts import Link

TRAINERS = 2


class Workload(NamedTuple):
    llama: dict[str, Any]  # A LlamaConfig.
    rows: int  # Of the global batch.
    tokens_per_row: int
    shards: int
    dtype: str = "float32"
    device: str = "cpu"  # "cuda" gives each trainer and shard the GPU of its own number.
    lora_rank: int = 0  # With one, only adapters on all linear layers train.
    # With "uneven", rows have long-tailed lengths; with "even", they share those tokens equally.
    lengths: str = ""


SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
WORKLOAD = Workload(SMOLLM2_135M, rows=TRAINERS, tokens_per_row=128, shards=2)


class Daemons(NamedTuple):
    """They are started by hand, on this host, and take no automatic snapshots."""

    commit: str = ""  # With one, the daemons and the trainers' package are built from it.
    own_nodes: bool = False  # Each claims a node of its own, and so holds another's standby.


class Contender(NamedTuple):
    engine: str  # A function of engines.py.
    settings: dict[str, Any]  # Its keyword arguments.
    processes: int = TRAINERS
    secured: bool = False  # paramd's shards want TLS and a token.
    link: Link | None = None  # With one, each shard has a host, and the trainers divide those.
    standbys: bool = True  # Otherwise those hosts pass for one node.
    relays: bool = True
    daemons: Daemons | None = None  # The default is a LocalCluster.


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

TLS_CONTENDERS = {
    "paramd-tls": CONTENDERS["paramd-grpc"]._replace(secured=True),
    "paramd-grpc": CONTENDERS["paramd-grpc"],
}

# One trainer, so that both sides compute the same rows on the same threads.
COMPILED_CONTENDERS = {
    "paramd-compiled": Contender("paramd_compiled", CONTENDERS["paramd-shm"].settings, processes=1),
    "plain-compiled": Contender("plain_compiled", {}, processes=1),
}

BASELINE = "e53d210"  # Its state died with the daemon.
BASELINE_CONTENDERS = {
    "paramd-now": CONTENDERS["paramd-shm"]._replace(daemons=Daemons()),
    f"paramd-{BASELINE}": CONTENDERS["paramd-shm"]._replace(daemons=Daemons(commit=BASELINE)),
}

CLIPPING_CONTENDERS = {
    "loop-clips": Contender("paramd", CONTENDERS["paramd-shm"].settings | {"loop_clips": True}),
    "shards-clip": CONTENDERS["paramd-shm"],
}

# Muon multiplies in bfloat16, which a CPU without instructions for it does very slowly.
_NARROW = {"vocab_size": 8192, "hidden_size": 144, "intermediate_size": 384, "num_hidden_layers": 4}
MUON_WORKLOAD = WORKLOAD._replace(llama=SMOLLM2_135M | _NARROW)
MUON_CONTENDERS = {
    "paramd-muon": Contender("paramd_muon", {}),
    "plain-muon": Contender("plain_muon", {}, processes=1),
    # "standard" is the iteration of torch's Muon. DeepSpeed's own default takes fewer operations.
    "zero3-muon": Contender("zero3_muon", {"ns_method": "standard"}),
    "zero3-muon-gram": Contender("zero3_muon", {"ns_method": "gram"}),
}

STANDBY_MICRO_BATCHES = 8
_ACCUMULATING = Contender(
    "paramd", CONTENDERS["paramd-shm"].settings | {"micro_batches": STANDBY_MICRO_BATCHES}
)
STANDBY_CONTENDERS = {
    "with-standby": _ACCUMULATING._replace(daemons=Daemons(own_nodes=True)),
    "without-standby": _ACCUMULATING._replace(daemons=Daemons()),
}

LINKS = (Link(gbps=1, round_trip_ms=1), Link(gbps=0.4, round_trip_ms=10))
MICRO_BATCHES = 4
HOSTS, HOST_TRAINERS = 2, 3
_ALL = HOSTS * HOST_TRAINERS
NETWORK_WORKLOAD = WORKLOAD._replace(
    llama=SMOLLM2_135M | {"vocab_size": 8192, "num_hidden_layers": 5},
    rows=_ALL * MICRO_BATCHES,
    shards=HOSTS,
)
# All hold the weights and the gradients from the first micro-batch to the last.
_ROOMY = {"micro_batches": MICRO_BATCHES, "cache_bytes": 256 << 20}
_FSDP2 = CONTENDERS["fsdp2"].settings | {"micro_batches": MICRO_BATCHES}
NETWORK_CONTENDERS = {
    "net-one-host": Contender("paramd", _ROOMY, _ALL),
    "net-paramd": Contender("paramd", _ROOMY, _ALL),
    "net-no-standbys": Contender("paramd", _ROOMY, _ALL, standbys=False),
    "net-no-relays": Contender("paramd", _ROOMY, _ALL, relays=False),
    "net-fsdp2": Contender(
        "fsdp2", _FSDP2 | {"reshard_after_forward": False, "replicas": HOSTS}, _ALL
    ),
}

UNEVEN_WORKLOAD = WORKLOAD._replace(rows=TRAINERS * MICRO_BATCHES)
UNEVEN_CONTENDERS = {
    "uneven-ranks": Contender("paramd", {"micro_batches": MICRO_BATCHES}),
    "uneven-slots": Contender("paramd_slots", {}),
    "uneven-fsdp2": Contender("fsdp2", _FSDP2),
    "uneven-fsdp2-keep": Contender("fsdp2", _FSDP2 | {"reshard_after_forward": False}),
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
