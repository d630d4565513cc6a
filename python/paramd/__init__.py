"""Train PyTorch models whose weights and optimizer state live in paramd shard servers."""

from paramd._attach import attach
from paramd._cluster import LocalCluster
from paramd._job import Job, Route, Snapshot
from paramd._native import Error, StepAborted, StepOutcome, __version__

__all__ = [
    "Error",
    "Job",
    "LocalCluster",
    "Route",
    "Snapshot",
    "StepAborted",
    "StepOutcome",
    "__version__",
    "attach",
]
