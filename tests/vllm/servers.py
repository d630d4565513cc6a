"""Starts `vllm serve` on loopback, and asks it what it computes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import torch

from support import wait_until

PROMPT = [3, 7, 11, 5]
VOCABULARY = 22
FLAGS = [
    "--host=127.0.0.1",
    "--worker-cls=__main__.TorchWorker",
    "--enforce-eager",
    "--max-model-len=64",
    f"--max-logprobs={VOCABULARY}",
    "--no-enable-prefix-caching",
    "--no-enable-chunked-prefill",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Client:
    def __init__(self, url):
        self.url = url

    def get(self, path):
        with urllib.request.urlopen(f"{self.url}/{path}", timeout=120) as response:
            return json.load(response)

    def post(self, path, **fields):
        body, headers = json.dumps(fields).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{path}", body, headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)

    def logprobs(self):
        """Of each token that could follow the prompt."""
        options = {"max_tokens": 1, "logprobs": VOCABULARY, "return_tokens_as_token_ids": True}
        (choice,) = self.post("v1/completions", prompt=PROMPT, **options)["choices"]
        (by_token,) = choice["logprobs"]["top_logprobs"]
        return torch.tensor([by_token[f"token_id:{token}"] for token in range(VOCABULARY)])

    def checksums(self):
        return self.post("weight_checker", action="checksum")["checksums"]

    def is_up(self):
        try:
            return bool(self.get("v1/models"))
        except OSError:
            return False


@torch.no_grad()
def logprobs_of(model):
    return model(input_ids=torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(0)


@contextlib.contextmanager
def serving(model, backend, log, *flags, **variables):
    client = Client(f"http://127.0.0.1:{(port := free_port())}")
    config = json.dumps({"backend": backend})
    command = [sys.executable, Path(__file__).with_name("serve_on_cpu.py"), "serve", model]
    command += [*FLAGS, *flags, f"--port={port}", f"--weight-transfer-config={config}"]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | variables, start_new_session=True
        )
    try:
        wait_until(lambda: process.poll() is not None or client.is_up(), seconds=600)
        assert process.poll() is None, log.read_text()
        client.log = log
        yield client
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
