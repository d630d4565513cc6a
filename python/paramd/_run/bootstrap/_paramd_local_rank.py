"""Gives --local_rank to every parser that declares it, as the deepspeed launcher would.

On the command line itself it would break the scripts that are written for torchrun.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Container, Iterable
from typing import Any


def install_in_argparse() -> None:
    parser_class: Any = sys.modules["argparse"].ArgumentParser
    # From Python 3.12.7 on, parsing intermixed arguments does not call the first.
    for name in ("parse_known_args", "parse_known_intermixed_args"):
        setattr(parser_class, name, _with_local_rank(getattr(parser_class, name)))


def _with_local_rank(plain_parse: Any) -> Any:
    @functools.wraps(plain_parse)
    def parse(parser: Any, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        actions = parser._option_string_actions
        declared = {option for option, action in actions.items() if action.nargs in (None, "?")}
        if added := _argument_for(declared):
            args = [*added, *(sys.argv[1:] if args is None else args)]
        return plain_parse(parser, args, namespace)

    return parse


def install_in_click() -> None:
    command_class: Any = sys.modules["click.core"].Command
    plain_parse = command_class.parse_args

    @functools.wraps(plain_parse)
    def parse_args(command: Any, ctx: Any, args: list[str]) -> Any:
        options = (each for each in command.params if not getattr(each, "is_flag", True))
        declared = {name for option in options for name in option.opts}
        return plain_parse(command, ctx, [*_argument_for(declared), *args])

    command_class.parse_args = parse_args


def _argument_for(declared: Container[str]) -> list[str]:
    """It goes before the user's arguments, so that one of theirs wins."""
    for option in ("--local_rank", "--local-rank"):
        if option in declared and "LOCAL_RANK" in os.environ:
            return [f"{option}={os.environ['LOCAL_RANK']}"]
    return []
