"""A user's script for TRL with a vLLM server. It knows nothing of paramd.

`trl_script.py MODELS URL OUTPUT CASE...` takes each case as JSON. For every step, it saves what the
model computed before the step, and what the server computed during it.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
import without_cuda
from servers import Client, free_port, logprobs_of
from trl.generation.vllm_client import VLLMClient

import tiny_trl


class Probe(transformers.TrainerCallback):
    def __init__(self, server):
        self.server, self.own, self.served = server, [], []

    def on_step_begin(self, args, state, control, model, **_):
        self.own.append(logprobs_of(model))

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.served.append(self.server.logprobs())


def let_nccl_run_on_the_cpu():
    without_cuda.install()
    check = VLLMClient._check_weight_transfer
    VLLMClient._check_weight_transfer = lambda client, device: check(client, "cuda")


def main(models, url, output, *cases):
    server = Client(url)
    config = server.get("server_info?config_format=json")["vllm_config"]
    if config["weight_transfer_config"]["backend"] == "nccl":
        let_nccl_run_on_the_cpu()
    options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    options.update(max_steps=3, max_completion_length=4, generation_kwargs={"seed": 0})
    for number, case in enumerate(cases):
        torch.manual_seed(0)
        arguments = options | json.loads(case) | {"vllm_group_port": free_port()}
        trainer = tiny_trl.build(models=Path(models), output_dir=f"{output}/{number}", **arguments)
        trainer.add_callback(probe := Probe(server))
        trainer.train()
        if trainer.is_world_process_zero():
            results = torch.stack(probe.own), torch.stack(probe.served)
            torch.save(results, f"{output}/{number}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
