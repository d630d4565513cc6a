"""Records a Trainer's micro-batches, so that an aborted step can be computed again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.open_step import with_own_containers
from paramd._step import randomness
from paramd._upstream.patching import replaced
from paramd.transformers import _trl


@contextlib.contextmanager
def recording(trainer: Any, managed: ManagedJob) -> Iterator[None]:
    """Surrounds a call of train(). The wrapper is the instance's, and so outside any subclass's."""
    recorded = functools.partial(_run_micro_batch, trainer, managed, trainer.training_step)
    try:
        with replaced(trainer, "training_step", recorded):
            yield
    finally:
        managed.open_step.forget()


def _run_micro_batch(
    trainer: Any, managed: ManagedJob, training_step: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    step = managed.open_step
    kept, is_last = with_own_containers((args, kwargs)), trainer.accelerator.sync_gradients
    answers = _Answers(trainer)

    def repeat() -> None:
        args, kwargs = with_own_containers(kept)
        trainer.accelerator.sync_gradients = is_last
        with answers.reusing(), replaced(trainer, "log", lambda *_, **__: None):
            step.note_loss(training_step(*args, **kwargs))

    owners = [trainer, trainer.state, trainer.control, trainer.callback_handler]
    ignored = [trainer.train_dataset, trainer.eval_dataset]
    with step.micro_batch(repeat, owners, ignored), answers.keeping():
        loss = training_step(*args, **kwargs)
    step.note_loss(loss)
    managed.figures.add_loss(loss)
    managed.figures.steps_left = trainer.state.max_steps - trainer.state.global_step
    return loss


class _Answers:
    """Keeps what a trainer of TRL generates and scores for one micro-batch.

    A reward function or an inference server may answer differently when it is asked again. The
    loss need not show that, since GRPO's is often zero whatever the rewards are.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._prepared: list[tuple[Any, bytes]] = []  # Each has the generators' state after it.

    def keeping(self) -> contextlib.AbstractContextManager[None]:
        prepare = self._trainer._prepare_inputs

        def keep(*args: Any, **kwargs: Any) -> Any:
            inputs = prepare(*args, **kwargs)
            generators = randomness.save(self._trainer.args.device)
            self._prepared.append((with_own_containers(inputs), generators))
            return inputs

        return self._preparing_with(keep)

    def reusing(self) -> contextlib.AbstractContextManager[None]:
        prepared = iter(self._prepared)

        def reuse(*_: Any, **__: Any) -> Any:
            inputs, generators = next(prepared)
            randomness.load(generators, self._trainer.args.device)
            return with_own_containers(inputs)

        return self._preparing_with(reuse)

    def _preparing_with(self, method: Any) -> contextlib.AbstractContextManager[None]:
        if not _trl.generates_answers(self._trainer):
            return contextlib.nullcontext()
        return replaced(self._trainer, "_prepare_inputs", method)
