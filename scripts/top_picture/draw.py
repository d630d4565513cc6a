"""Prints docs/top.svg. It runs pretrain.py, and draws what `paramctl top` shows of it in tmux."""

import html
import itertools
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

PROGRAMS = Path(sysconfig.get_path("scripts"))
COLUMNS, ROWS, STEP = 110, 31, 250
WIDTH, HEIGHT, MARGIN = 8, 17, 14  # These are a cell's size and the border, in pixels.
BACKGROUND, PLAIN, BRIGHT, FAINT = "#14171f", "#c9d1dc", "#ffffff", "#727c8e"
COLORS = {31: "#f7768e", 32: "#8fd18a", 33: "#e8c070", 34: "#6f9cf5", 35: "#c39bf5", 36: "#62cfe8"}
# Fonts differ in whether these characters fill their cells, so each is a path from its corner.
SHAPES = {
    "─": ("m0 8.5h8", 1),
    "│": ("m4 0v17", 1),
    "╭": ("m4 17v-4.5q0-4 4-4", 1),
    "╮": ("m4 17v-4.5q0-4-4-4", 1),
    "╰": ("m4 0v4.5q0 4 4 4", 1),
    "╯": ("m4 0v4.5q0 4-4 4", 1),
    "━": ("m0 8.5h8", 3),
    "■": ("m.5 8.5h7", 8),
}
BRAILLE_DOTS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]


def capture(folder: Path) -> str:
    """Returns the screen with its escape codes, once the run has reached STEP."""
    environment = os.environ | {"PARAMD_REGISTRY": str(folder / "registry"), "LC_ALL": "C.UTF-8"}
    for name in ("PARAMD_ADDRESS", "NO_COLOR"):
        environment.pop(name, None)

    def tmux(*words: object) -> str:
        command = ["tmux", "-f", os.devnull, "-S", str(folder / "tmux"), *map(str, words)]
        return subprocess.check_output(command, env=environment, text=True)

    shutil.copy(Path(__file__).with_name("pretrain.py"), folder)
    launch = [str(PROGRAMS / "paramd-run"), "--nproc-per-node=2", "--shards=2", "--job-name=llama"]
    tmux("new-session", "-d", "-x", COLUMNS, "-y", ROWS, PROGRAMS / "paramctl", "top")
    with subprocess.Popen([*launch, "pretrain.py"], cwd=folder, env=environment, stdout=2) as run:
        try:
            while run.poll() is None:
                shown = re.search(r"step (\d+) of", tmux("capture-pane", "-p"))
                if shown and int(shown[1]) >= STEP:
                    return tmux("capture-pane", "-p", "-e")
                time.sleep(1)
            raise SystemExit(f"the run ended before step {STEP}")
        finally:
            run.terminate()
            tmux("kill-server")


def cells(screen: str) -> Iterator[tuple[int, int, str, frozenset[int]]]:
    """Gives each character with its row, its column and the SGR codes that are in force."""
    codes: frozenset[int] = frozenset()
    for row, line in enumerate(screen.splitlines()):
        columns = itertools.count()
        for escape, character in re.findall(r"\x1b\[([\d;]*)m|(.)", line):
            if character:
                yield row, next(columns), character, codes
                continue
            for code in map(int, (escape or "0").split(";")):
                kept = codes - COLORS.keys() if 30 <= code <= 39 else codes
                codes = kept | {code} if code else frozenset()


def color_of(codes: frozenset[int]) -> str:
    fallback = (
        BACKGROUND if 7 in codes else FAINT if 2 in codes else BRIGHT if 1 in codes else PLAIN
    )
    return next((color for code, color in COLORS.items() if code in codes), fallback)


def elements(screen: str) -> Iterator[str]:
    for (row, codes), group in itertools.groupby(cells(screen), lambda cell: (cell[0], cell[3])):
        top, color = row * HEIGHT, color_of(codes)
        run = [(column * WIDTH, character) for _, column, character, _ in group]
        if 7 in codes:
            size = f'width="{len(run) * WIDTH}" height="{HEIGHT}" rx="3"'
            yield f'<rect x="{run[0][0]}" y="{top}" {size} fill="{PLAIN}"/>'
        paths: dict[float, str] = {}  # The keys are the widths of the strokes.
        letters = []
        for left, character in run:
            if character in SHAPES:
                path, stroke = SHAPES[character]
                paths[stroke] = paths.get(stroke, "") + f"M{left} {top}{path}"
            elif "\u2800" <= character <= "\u28ff":
                for bit, (x, y) in enumerate(BRAILLE_DOTS):
                    if ord(character) >> bit & 1:
                        dot = f"M{left + 4 * x + 1} {top + 4.25 * y + 2:g}h2.2"
                        paths[2.2] = paths.get(2.2, "") + dot
            elif character != " ":
                letters.append((left, character))
        for width, path in paths.items():
            yield f'<path d="{path}" stroke="{color}" stroke-width="{width}" fill="none"/>'
        # Each word has a place of its own, so that a font's widths cannot add up.
        for _, pairs in itertools.groupby(enumerate(letters), lambda at: at[1][0] - at[0] * WIDTH):
            lefts, word = zip(*(letter for _, letter in pairs), strict=True)
            weight = ' font-weight="bold"' if 1 in codes else ""
            text = html.escape("".join(word))
            yield f'<text x="{lefts[0]}" y="{top + 13}" fill="{color}"{weight}>{text}</text>'


def draw(screen: str) -> str:
    size = f'width="{COLUMNS * WIDTH + 2 * MARGIN}" height="{ROWS * HEIGHT + 2 * MARGIN}"'
    font = 'font-family="Menlo, DejaVu Sans Mono, Consolas, monospace" font-size="13.2"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        f'<rect {size} rx="10" fill="{BACKGROUND}"/>',
        f'<g transform="translate({MARGIN} {MARGIN})">',
        *elements(screen),
        "</g></svg>",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="llama-") as temporary:
        print(draw(capture(Path(temporary))))
