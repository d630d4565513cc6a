"""Fused training operations with autograd, for the CPU and CUDA. They need no server.

They take float32, bfloat16 and float16 in any mix, compute in float32, and never write to an input.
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
