"""Runs `vllm ARGS` from the CUDA wheel, on a machine without a GPU.

That wheel has no CPU kernels, which vLLM's model runner, attention and sampler need. This file
stands in for those three. The HTTP server, the scheduler, the executor, the worker's weight
updates, and the model's classes and loaders are vLLM's own.
"""

import dataclasses
import sys

import numpy as np
import torch
import vllm.envs
import without_cuda
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

without_cuda.install()
# The CPU platform would spawn its processes, and each would spend many seconds on imports.
vllm.envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"


def attend(layer, query, key, value):
    """Causal attention over one whole sequence."""
    heads = (x.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for x in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return attended.transpose(0, 1).flatten(1)


Attention.forward = attend
# Experts are only loaded here and never run, so they need no kernel's layout.
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight


@dataclasses.dataclass
class Sequence:
    tokens: list
    sampling: vllm.SamplingParams
    generator: torch.Generator


class Runner:
    """Keeps no cache, and so computes each sequence from its start for every token."""

    intermediate_tensors = None

    def __init__(self, config):
        self.config, self.sequences = config, {}

    def load_model(self, load_dummy_weights):
        self.model = get_model(vllm_config=self.config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    def nothing(self, *args, **kwargs):
        pass

    get_draft_model = initialize_kv_cache = on_target_weights_replaced = nothing
    reset_encoder_cache = reset_mm_cache = shutdown = nothing

    @torch.no_grad()
    def execute(self, scheduled):
        for name in scheduled.finished_req_ids:
            self.sequences.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            generator = torch.Generator().manual_seed(new.sampling_params.seed or 0)
            sequence = Sequence(list(new.prompt_token_ids), new.sampling_params, generator)
            self.sequences.setdefault(new.req_id, sequence)
        names = list(scheduled.num_scheduled_tokens)
        if not names:
            return ModelRunnerOutput([])
        tokens, logprobs = zip(*(self.sample(self.sequences[x]) for x in names), strict=True)
        lists = LogprobsLists(np.array(tokens), np.array(logprobs), np.ones(len(names), int))
        return ModelRunnerOutput(
            names, sampled_token_ids=[each[:1] for each in tokens], logprobs=lists
        )

    def sample(self, sequence):
        """Returns the next token and then all tokens, likeliest first, with their logprobs."""
        tokens = torch.tensor(sequence.tokens)
        with set_forward_context(None, self.config):
            hidden = self.model(tokens, torch.arange(len(tokens)), None)
        logprobs = self.model.compute_logits(hidden[-1:])[0].float().log_softmax(0)
        chosen = torch.multinomial(logprobs.exp(), 1, generator=sequence.generator)
        sequence.tokens.append(chosen.item())
        listed = torch.cat([chosen, logprobs.argsort(descending=True)])
        return listed.tolist(), logprobs[listed].tolist()


class TorchWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        Worker.__init__(self, *args, **kwargs)

    def _validate_triton(self):
        pass

    def init_device(self):
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = Runner(self.vllm_config)

    def next_kv_transfer_poll_time(self):
        return None

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def execute_model(self, scheduler_output):
        return self.model_runner.execute(scheduler_output)


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.exit(main())
