"""What callbacks and subclasses change while a Trainer runs, which a restart would forget.

That is which parameters are frozen, and the numbers and flags that the Trainer, its callbacks, its
collator and the model's modules keep in attributes: a counter, a loss's weight, a dropout rate.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

_NUMBERS = (bool, int, float)


class Attributes:
    """Saves only values that changed after its creation. A restarted script sets the others."""

    def __init__(self, trainer: Any) -> None:
        self._parameters = list(trainer.model.parameters())
        self._owners = {"trainer": trainer, "collator": trainer.data_collator}
        seen: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            kind = type(callback)
            # Transformers' own callbacks export the state that they need.
            if not kind.__module__.startswith("transformers."):
                seen[kind.__name__] += 1
                self._owners[f"callback {kind.__name__} {seen[kind.__name__]}"] = callback
        self._initial = {name: _numbers_of(owner) for name, owner in self._owners.items()}
        # There are many modules, so only the attributes that they have now are looked at again.
        self._modules = {f"module {name}": each for name, each in trainer.model.named_modules()}
        self._of_modules = [
            (name, vars(module), key, value)
            for name, module in self._modules.items()
            for key, value in _numbers_of(module).items()
            if key != "training"
        ]

    def state_dict(self) -> dict[str, Any]:
        changed = [
            (name, key, value)
            for name, owner in self._owners.items()
            for key, value in _numbers_of(owner).items()
            if self._initial[name].get(key) != value
        ]
        changed += [
            (name, key, value)
            for name, attributes, key, initial in self._of_modules
            if (value := attributes.get(key)) is not initial and type(value) in _NUMBERS
        ]
        thawed = "".join(["1" if each.requires_grad else "0" for each in self._parameters])
        return {"changed": changed, "requires_grad": thawed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        owners = self._owners | self._modules
        for name, key, value in state["changed"]:
            if name in owners:
                vars(owners[name])[key] = value
        for parameter, flag in zip(self._parameters, state["requires_grad"], strict=True):
            parameter.requires_grad_(flag == "1")


def _numbers_of(owner: object) -> dict[str, Any]:
    return {key: x for key, x in getattr(owner, "__dict__", {}).items() if type(x) in _NUMBERS}
