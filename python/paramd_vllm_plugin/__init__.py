"""The entry point that every vLLM process runs once paramd is installed.

It lies outside the package `paramd`, so that a server with another backend never imports that.
"""

import contextlib


def register() -> None:
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:
        return  # This vLLM has no weight transfer, and must start all the same.
    with contextlib.suppress(ValueError):  # vLLM may load its plugins twice.
        WeightTransferEngineFactory.register_engine("paramd", "paramd.vllm._engine", "PullEngine")
