"""The kinds of value that keys take.

Each function returns the plain value, or raises ValueError with what it expected.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

Kind = Callable[[Any], Any]

_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "off", "0", "0.0"), False),
}
_DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp32", "float32", "float"), "float32"),
}


def word(value: Any) -> str:
    return str(value).strip().lower()


def flag(value: Any) -> bool:
    if word(value) not in _FLAGS:
        raise ValueError("true or false")
    return _FLAGS[word(value)]


def _as_float(value: Any) -> float:
    """Returns NaN, which is in no range, for a value that is not a number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number(value: Any) -> float:
    if not 0 <= (result := _as_float(value)) < math.inf:
        raise ValueError("a number, 0 or more")
    return result


def fraction(value: Any) -> float:
    if not 0 <= (result := _as_float(value)) < 1:
        raise ValueError("a number from 0 to below 1")
    return result


def whole(low: int, high: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        result = _as_float(value)
        if not (low <= result <= high and result.is_integer()):
            limits = f", {low} or more" if high == math.inf else f" from {low} to {high}"
            raise ValueError(f"a whole number{limits}")
        return int(result)

    return convert


def stage(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else whole(0, 3)(value)


def betas(value: Any) -> tuple[float, ...]:
    pair = tuple(map(_as_float, value)) if isinstance(value, list | tuple) else ()
    if len(pair) != 2 or not all(0 <= beta < 1 for beta in pair):
        raise ValueError("two numbers from 0 to below 1")
    return pair


def by_group(kind: Kind) -> Kind:
    """Accepts one value, or a list with one for each parameter group."""
    return lambda value: tuple(map(kind, value)) if isinstance(value, list | tuple) else kind(value)


def one_of(*choices: str) -> Kind:
    def convert(value: Any) -> Any:
        if value not in choices:
            raise ValueError(" or ".join(f'"{choice}"' for choice in choices))
        return value

    return convert


def device(value: Any) -> Any:
    return one_of("none", "cpu", "nvme")(word(value))


def device_from_flag(value: Any) -> str:
    return "cpu" if flag(value) else "none"


def dtype(value: Any) -> str:
    """Returns the name of a torch dtype."""
    if (name := word(value).removeprefix("torch.")) not in _DTYPES:
        raise ValueError('"fp16", "bf16" or "fp32"')
    return _DTYPES[name]
