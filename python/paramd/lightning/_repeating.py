"""Records a LightningModule's micro-batches, so that an aborted step can be computed again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule

from paramd._frameworks.open_step import OpenStep, bytes_of, with_own_containers
from paramd._upstream.patching import replaced

# Lightning itself holds one batch at a time, so a long accumulation must not keep them all.
_MOST_KEPT_BYTES = 512 << 20


class Recorder:
    """The precision plugin notes the losses, as each backward pass begins."""

    def __init__(self, module: LightningModule, step: OpenStep) -> None:
        self._module = module
        self._step = step
        self._kept_bytes = 0  # The size of the step's batches so far.

    def training_step(self, compute: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        module, trainer, step = self._module, self._module.trainer, self._step
        if step.is_empty:
            self._kept_bytes = 0
        if not module.automatic_optimization:
            step.rule_out("the module optimizes manually")
        elif isinstance(args[0], Iterator):
            step.rule_out("training_step fetches its own batches")
        elif self._kept_bytes > _MOST_KEPT_BYTES:
            step.rule_out(f"its batches exceed {_MOST_KEPT_BYTES >> 20} MiB")
        self._kept_bytes += bytes_of(args)
        kept, count = with_own_containers(args), trainer.accumulate_grad_batches

        def repeat() -> None:
            with self._without_logging():
                output = compute(*with_own_containers(kept))
                loss = output["loss"] if isinstance(output, Mapping) else output
                if loss is not None:
                    trainer.strategy.backward(loss / count, trainer.optimizers[0])

        with step.micro_batch(repeat, owners=[module, trainer]):
            return compute(*args)

    @contextlib.contextmanager
    def _without_logging(self) -> Iterator[None]:
        methods = [(each, "log_metrics") for each in self._module.trainer.loggers]
        with contextlib.ExitStack() as stack:
            for owner, name in [(self._module, "log"), *methods]:
                stack.enter_context(replaced(owner, name, lambda *_, **__: None))
            yield
