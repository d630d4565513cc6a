"""What Transformers knows of a served model: its weights, and how its checkpoints lay them out."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from paramd._upstream import check


class Architecture:
    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        state = skeleton.state_dict(keep_vars=True)
        self.shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
        keys = defaultdict(list)
        for key, tensor in state.items():
            keys[id(tensor)].append(key)
        self.weights: list[list[str]] = list(keys.values())  # A tied weight has several names.

    @classmethod
    def of(cls, config: Any) -> Architecture | None:
        """Returns None if Transformers has no class for the model, as with remote code."""
        import transformers
        import transformers.core_model_loading

        kind = getattr(transformers, (config.architectures or [""])[0], None)
        if kind is None:
            return None
        check("vLLM")
        if not isinstance(config, kind.config_class):  # vLLM has classes of its own for some.
            config = kind.config_class.from_dict(config.to_dict())
        with torch.device("meta"):
            return cls(kind(copy.deepcopy(config)))

    def as_in_checkpoints(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undoes what from_pretrained does, such as renaming weights and stacking experts."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._skeleton, layer))
