"""Fused training operations with autograd, for the CPU and CUDA. They need no server.

They take float32, bfloat16 and float16 in any mix, compute in float32, and never write to an input.

NaN and infinity show in the results of their row. A label that is no class raises IndexError, or in
`cross_entropy` on a GPU fails a device assertion. On a GPU a row has at most 2^30 elements. On the
CPU, results of 1 MiB or more reuse freed memory, of which up to 256 MiB is kept, and `resize_`
cannot enlarge them.
"""

from paramd.ops._criterion import LossAndAccuracy
from paramd.ops._glu import geglu, swiglu
from paramd.ops._linear_loss import linear_cross_entropy
from paramd.ops._loss import cross_entropy
from paramd.ops._norm import layer_norm, rms_norm
from paramd.ops._rope import rope

__all__ = [
    "LossAndAccuracy",
    "cross_entropy",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rope",
    "swiglu",
]
