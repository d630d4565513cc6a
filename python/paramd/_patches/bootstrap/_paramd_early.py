"""The patches that cannot import paramd, because they apply before or while torch is imported."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any


def watch_for_ddp() -> None:
    """Tells the launcher of a model in DistributedDataParallel, which trains without paramd."""
    ddp_class = sys.modules["torch.nn.parallel.distributed"].DistributedDataParallel

    def notice(parent: object, name: str, child: object) -> None:
        if isinstance(parent, ddp_class):
            importlib.import_module("paramd._io.notes").wrapped_in_ddp()

    sys.modules["torch.nn.modules.module"].register_module_module_registration_hook(notice)


def patch_argparse() -> None:
    def parse(plain: Any, parser: Any, args: Any = None, namespace: Any = None) -> Any:
        actions = parser._option_string_actions
        if added := _local_rank(name for name in actions if actions[name].nargs in (None, "?")):
            args = [*added, *(sys.argv[1:] if args is None else args)]
        return plain(parser, args, namespace)

    # From Python 3.12.7 on, the second method does not call the first.
    _wrap("argparse:ArgumentParser", "parse_known_args", parse)
    _wrap("argparse:ArgumentParser", "parse_known_intermixed_args", parse)


def patch_click() -> None:
    def parse(plain: Any, command: Any, ctx: Any, args: list[str]) -> Any:
        options = (each for each in command.params if not getattr(each, "is_flag", True))
        return plain(command, ctx, [*_local_rank(x for each in options for x in each.opts), *args])

    _wrap("click.core:Command", "parse_args", parse)


def _local_rank(declared: Iterable[str]) -> list[str]:
    """The argument that the deepspeed launcher would pass, if the parser declares it.

    On the command line itself, it would break scripts that are written for torchrun. It goes before
    the user's arguments, so that theirs wins.
    """
    options = [name for name in declared if name in ("--local_rank", "--local-rank")]
    rank = os.environ.get("LOCAL_RANK")
    return [f"{options[0]}={rank}"] if options and rank is not None else []


def _wrap(owner: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Does what paramd's `wrap` does, and imports paramd only to report a missing name."""
    module, class_name = owner.split(":")
    parser_class = getattr(sys.modules[module], class_name, None)
    if not hasattr(parser_class, name):
        importlib.import_module("paramd._upstream").check("--local_rank")
    plain = getattr(parser_class, name)
    setattr(parser_class, name, functools.wraps(plain)(lambda *a, **k: wrapper(plain, *a, **k)))
