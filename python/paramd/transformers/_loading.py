"""Makes a restarted Trainer draw the same random numbers while it loads data.

Samplers and the loader's workers draw at the start of an epoch, and the loader collates one batch
ahead. So the generators' states from before the epoch's first fetch and before the step's fetch
commit too, and the restarted Trainer repeats both fetches with them.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers import trainer as plain_module

from paramd._frameworks.stopping import RESUME_ELSEWHERE, stop
from paramd._step import randomness
from paramd._upstream.patching import replaced

_HOST = torch.device("cpu")


class Loading:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._state: dict[str, Any] = {}
        self._is_replaying = False
        self._batches_to_drop = 0
        self._has_workers = False  # Whether an earlier epoch has left persistent workers running.

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def replay(self, state: dict[str, Any]) -> None:
        """Makes the next epoch begin with the fetch in which `state` was saved."""
        self._state, self._is_replaying = dict(state), True

    @contextlib.contextmanager
    def epoch(self, loader: Any, skipped: int) -> Iterator[None]:
        """Surrounds an epoch in which the Trainer leaves out the first `skipped` batches."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if self._is_replaying:
                if self._state.get("has_workers"):
                    _start_workers(loader, trainer.data_collator)
                skip = self._skipping_fewer(vars(plain_module)["skip_first_batches"])
                stack.enter_context(replaced(plain_module, "skip_first_batches", skip))
            else:
                self._state = {"skipped": skipped, "has_workers": self._has_workers}
            # To leave batches out, the Trainer makes another loader.
            self._has_workers = _is_persistent(loader) and self._state["skipped"] == 0
            fetch = self._noting_generators(trainer.get_batch_samples)
            stack.enter_context(replaced(trainer, "get_batch_samples", fetch))
            yield

    def _skipping_fewer(self, skip: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
        def skip_fewer(loader: Any, count: int) -> Any:
            # The earlier launch really loaded this many of the batches to skip.
            loaded = max(count - self._state["skipped"], 0)
            # Later epochs need this loader's own persistent workers.
            if _is_persistent(loader) and loaded == count:
                self._batches_to_drop = loaded
                return loader
            # A worker's generators can only be brought back by loading its batches again.
            is_random = _has_workers_that_draw(loader, self._trainer.data_collator)
            self._batches_to_drop = loaded if is_random else min(loaded, 1)
            return skip(loader, count - self._batches_to_drop)

        return skip_fewer

    def _noting_generators(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        def noting(batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
            state, collator = self._state, self._trainer.data_collator
            if self._is_replaying:
                self._is_replaying = False
                _load(state["epoch"], collator)
                for _ in range(self._batches_to_drop):
                    next(batches, None)
                _load(state["step"], collator)
            else:
                state["step"] = _save(collator)
                state.setdefault("epoch", state["step"])
            return fetch(batches, *args, **kwargs)

        return noting


def _save(collator: Any) -> dict[str, Any]:
    """Transformers' masking collators have a generator of their own if they are given a seed."""
    state: dict[str, Any] = {"global": randomness.save(_HOST).hex()}
    if isinstance(own := getattr(collator, "generator", None), torch.Generator):
        state["collator"] = own.get_state()
    return state


def _load(state: dict[str, Any], collator: Any) -> None:
    randomness.load(bytes.fromhex(state["global"]), _HOST)
    if "collator" in state:
        collator.generator = torch.Generator().set_state(state["collator"])


def _is_persistent(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def _start_workers(loader: Any, collator: Any) -> None:
    """Starts persistent workers early, since the unbroken run drew their seed in another epoch."""
    if _has_workers_that_draw(loader, collator):
        stop(
            "the loader's persistent workers draw random numbers, and a restart cannot bring their "
            f"generators back after the first epoch. {RESUME_ELSEWHERE}"
        )
    iter(getattr(loader, "base_dataloader", loader))


def _has_workers_that_draw(loader: Any, collator: Any) -> bool:
    """Loads one row to find out. An iterable needs no answer, as skipping loads its batches."""
    if not getattr(loader, "num_workers", 0) or isinstance(loader.dataset, IterableDataset):
        return False
    if getattr(collator, "seed", None) is not None:
        return True
    before = randomness.save(_HOST)
    try:
        copy.copy(loader.collate_fn)([loader.dataset[0]])
    except Exception:  # The loader may work only in a worker, or only on whole batches.
        return True
    return randomness.save(_HOST) != before
