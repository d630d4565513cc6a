"""Lets vLLM's NCCL engines run on the CPU: streams do nothing, and broadcasts go over TCP."""

import torch


class Communicator:
    """Takes the place of PyNcclCommunicator."""

    available, disabled, device = True, False, torch.device("cpu")

    def __init__(self, group, device):
        self.group, self.rank = group, group.rank

    def broadcast(self, tensor, src, stream=None):
        sent = self.group.broadcast_obj(tensor.clone() if self.rank == src else None, src)
        tensor.copy_(sent)

    def destroy(self):
        pass


def install():
    import vllm.distributed.device_communicators.pynccl as pynccl

    record_stream, stream = torch.Tensor.record_stream, torch.Stream("cpu")
    import vllm.v1.worker.cpu.shm  # noqa: F401 (It is how vLLM's CPU worker does without streams.)

    def record_unless_plain(tensor, _):
        """A subclass gets the call as on a GPU. torch refuses it for a plain CPU tensor."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            record_stream(tensor, stream)

    torch.Tensor.record_stream = record_unless_plain
    pynccl.PyNcclCommunicator = Communicator
    torch.accelerator.current_device_index = lambda: 0
