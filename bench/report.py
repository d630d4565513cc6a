"""Prints figures and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


def spread(samples: Sequence[float], digits: int = 2) -> str:
    return f"{median(samples):.{digits}f} ({min(samples):.{digits}f} to {max(samples):.{digits}f})"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "   ".join(map(str.ljust, row, widths)).rstrip())


@dataclass(frozen=True)
class Ratio:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    digits: int = 2

    def verdict(self) -> tuple[str, str]:
        if self.at_least is not None:
            target, met = f"at least {self.at_least:.2f}", self.value >= self.at_least
        elif self.at_most is not None:
            target, met = f"at most {self.at_most:.2f}", self.value <= self.at_most
        else:
            return "", ""
        return f"target: {target}", "met" if met else "MISSED"


def print_section(title: str, rows: Sequence[Sequence[str]], ratios: Sequence[Ratio]) -> None:
    print(f"\n{title}\n")
    print_table(rows)
    if ratios:
        print()
        print_table([(x.name, f"{x.value:.{x.digits}f}", *x.verdict()) for x in ratios])
