"""DeepSpeed's optimizers and small helpers, in torch's terms."""

from __future__ import annotations

import argparse
import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_map_only

from paramd._engine import comm
from paramd._native import Error

logger = logging.getLogger("DeepSpeed")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler())
logger.propagate = False


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:
            raise Error("paramd's Adam always corrects the bias; leave out bias_correction=False")
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode
        )


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        """Like DeepSpeed's, it ignores `amsgrad`. The state is always float32."""
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("deepspeed", "deepscale"):
        group.add_argument(f"--{name}", action="store_true", help="for the script to read")
        group.add_argument(f"--{name}_config", metavar="FILE", help="a DeepSpeed config")
    return parser


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


def refusing(name: str, feature: str) -> type:
    """Makes a name that can be imported but not called, for scripts that use it only on demand."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise Error(f"{name} needs DeepSpeed and its own launcher: paramd has no {feature}")

    return type(name, (), {"__new__": refuse})


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def configure(mpu_: object = None, *args: object, **options: object) -> None:
    """DeepSpeed's options say where checkpointed activations are kept, and change no result."""
    if args or any(options.values()):
        logging.getLogger("paramd").warning("checkpointed activations stay where torch keeps them")


def is_configured() -> bool:
    return True


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    if not {comm.get_rank(), -1}.isdisjoint(ranks or ()):
        logger.log(level, "[Rank %d] %s", comm.get_rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and comm.get_rank() == 0:
        peak = comm.get_accelerator().max_memory_allocated()
        logger.info("%s: this process has held at most %.2f GiB", message, peak / (1 << 30))


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    return tree_map_only(Tensor, lambda each: each.detach().to(device, copy=True), item)


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: nn.Module, module_name: str, module: nn.Module) -> None:
    model.set_submodule(module_name, module)
