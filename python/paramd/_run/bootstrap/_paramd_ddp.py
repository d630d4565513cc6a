"""Tells the launcher of a model in DistributedDataParallel, which trains without paramd."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any


def install() -> None:
    """It runs while torch is being imported, which is too early to import paramd."""
    ddp_class: Any = sys.modules["torch.nn.parallel.distributed"].DistributedDataParallel
    plain_init = ddp_class.__init__

    @functools.wraps(plain_init)
    def init(*args: Any, **kwargs: Any) -> None:
        plain_init(*args, **kwargs)
        importlib.import_module("paramd._io.notes").wrapped_in_ddp()

    ddp_class.__init__ = init
