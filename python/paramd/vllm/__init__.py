"""Has a running vLLM server load a job's weights from the shards. The caller needs no vLLM."""

from paramd.vllm._pull import pull

__all__ = ["pull"]
