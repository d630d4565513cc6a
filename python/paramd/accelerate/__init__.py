"""Accelerate, with the weights and the optimizer's state on paramd shards."""
