"""Tensors that have no values in this process: lazy ones, and those that are still in files."""
