"""Prints the README's plot as SVG, from the table of a training step in docs/benchmarks.md."""

import re
from collections.abc import Iterator
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
# How each row of the table begins, and its label.
ROWS = {
    "**paramd, `shm`": "paramd, shared memory",
    "**paramd, `grpc`": "paramd, gRPC alone",
    "ZeRO-3 |": "DeepSpeed ZeRO-3",
    "FSDP2 |": "FSDP2",
    "One plain process": "One plain process",
}
PANELS = ("Seconds a step", "A trainer's own memory, GiB")
LABEL_WIDTH, PANEL_WIDTH, LONGEST_BAR, ROW_HEIGHT = 180, 280, 220, 28


def figures(row: str) -> list[float]:
    table = BENCHMARKS.read_text().partition("## A training step")[2]
    line = next(line for line in table.splitlines() if line.startswith(f"| {row}"))
    return [float(re.findall(r"[\d.]+", cell)[0]) for cell in line.split("|")[2:4]]


def shapes() -> Iterator[str]:
    values = {label: figures(row) for row, label in ROWS.items()}
    for panel, title in enumerate(PANELS):
        left = LABEL_WIDTH + panel * PANEL_WIDTH
        scale = LONGEST_BAR / max(each[panel] for each in values.values())
        yield f'<text x="{left}" y="22" font-weight="bold">{title}</text>'
        for index, (label, each) in enumerate(values.items(), 1):
            top, width = 6 + index * ROW_HEIGHT, round(each[panel] * scale)
            colour = "#1f6feb" if label.startswith("paramd") else "#afb8c1"
            if panel == 0:
                yield f'<text x="{left - 10}" y="{top + 15}" text-anchor="end">{label}</text>'
            yield f'<rect x="{left}" y="{top}" width="{width}" height="20" fill="{colour}"/>'
            yield f'<text x="{left + width + 6}" y="{top + 15}">{each[panel]:.1f}</text>'


def main() -> None:
    width, height = LABEL_WIDTH + len(PANELS) * PANEL_WIDTH, (len(ROWS) + 1) * ROW_HEIGHT + 12
    size = f'width="{width}" height="{height}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    print(f'<rect {size} fill="white"/>', *shapes(), "</svg>", sep="\n")


if __name__ == "__main__":
    main()
