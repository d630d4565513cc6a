"""Accelerate, with the weights and the optimizer's state on paramd shards."""

import accelerate  # noqa: F401 (The check sees only what has been imported.)

from paramd._upstream import check

check("Accelerate")

from paramd.accelerate._accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
