"""Train PyTorch models whose weights and optimizer state live in paramd shard servers."""

from paramd import _upstream, ops, optim  # noqa: F401 (_upstream checks torch before its use.)
from paramd._attach import attach
from paramd._cluster import LocalCluster
from paramd._fuse import Fusion, fuse
from paramd._job import Job, Route, Snapshot
from paramd._native import Error, StepAborted, StepOutcome, __version__
from paramd._step.slots import Slot, SlotSampler
from paramd._step.timing import Timing

__all__ = [
    "Error",
    "Fusion",
    "Job",
    "LocalCluster",
    "Route",
    "Slot",
    "SlotSampler",
    "Snapshot",
    "StepAborted",
    "StepOutcome",
    "Timing",
    "__version__",
    "attach",
    "fuse",
    "ops",
    "optim",
]
