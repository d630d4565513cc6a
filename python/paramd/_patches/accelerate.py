"""Makes every Accelerator that the script imports train on paramd."""

from __future__ import annotations

from typing import Any

from accelerate import PartialState, utils
from accelerate.utils import deepspeed

from paramd._upstream.patching import patch, wrap
from paramd.accelerate import Accelerator, _state


def patch_accelerate() -> None:
    Accelerator._shows_engine = True
    patch("accelerate", Accelerator=Accelerator)
    patch("accelerate.accelerator", Accelerator=Accelerator)

    @wrap("accelerate.state:PartialState", "__init__")
    def init(plain: Any, state: Any, cpu: bool = False, **kwargs: Any) -> Any:
        """Some scripts create the state before an Accelerator."""
        if PartialState._shared_state:
            return plain(state, cpu, **kwargs)
        with _state.deepspeed_not_asked_for():
            return plain(state, cpu or _state.has_only_cpu_ranks(), **kwargs)

    @wrap("accelerate.utils.deepspeed", "get_active_deepspeed_plugin")
    def get_active_plugin(plain: Any, state: Any) -> Any:
        return _state.selected_plugin(state) or plain(state)

    utils.get_active_deepspeed_plugin = deepspeed.get_active_deepspeed_plugin  # It had a copy.
