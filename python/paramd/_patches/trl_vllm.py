"""Makes TRL's weight sync a pull, if its vLLM server has paramd's engine.

With vLLM's nccl backend, TRL's own sync reads the weights as it would any others.
"""

from __future__ import annotations

from typing import Any

from paramd._frameworks.ranks import on_first_rank
from paramd._job import job_of
from paramd._native import Error
from paramd._upstream import find
from paramd._upstream.patching import wrap
from paramd.vllm import pull
from paramd.vllm._server import pulls


def patch_weight_sync() -> None:
    generation = find("trl.generation.vllm_generation:VLLMGeneration")
    if not hasattr(generation, "_init_weight_transfer_engine"):
        return  # An older TRL must still train, with NCCL or without vLLM.

    @wrap("trl.generation.vllm_client:VLLMClient", "_check_weight_transfer")
    def check_server(plain: Any, client: Any, device: Any) -> Any:
        # TRL refuses a trainer without a GPU, which only NCCL needs.
        return device if pulls(client.get_server_info()) else plain(client, device)

    @wrap("trl.generation.vllm_generation:VLLMGeneration", "_init_weight_transfer_engine")
    def create_engine(plain: Any, generation: Any) -> Any:
        if generation.mode == "server" and on_first_rank(
            lambda: pulls(generation.vllm_client.get_server_info())
        ):
            return _Pulling(generation)
        return plain(generation)


class _Pulling:
    """Takes the place of vLLM's engine for trainers. Every rank calls it."""

    def __init__(self, generation: Any) -> None:
        self._generation = generation

    def send_weights(self) -> None:
        if (job := job_of(self._generation.model)) is None:
            raise Error("vLLM pulls from paramd, but the model is not attached to a job")
        on_first_rank(lambda: pull(self._generation.vllm_client.base_url, job))
