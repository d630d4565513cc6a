"""Accelerate, with the weights and the optimizer's state on paramd shards."""

from paramd.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]
