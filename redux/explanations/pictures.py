"""A grid of coloured, numbered cells, as SVG."""

from collections.abc import Mapping
from itertools import groupby

_CELL, _LEFT, _TOP, _LEGEND = 15, 72, 78, 80  # pixels
_TICK = 8
_LEAST_WIDTH = 520


def grid(
    cells: Mapping[tuple[int, int], tuple[int, int]],
    shape: tuple[int, int],
    title: str,
    subtitle: str,
    axes: tuple[str, str],
    legend: str,
) -> str:
    """The SVG text of the first `shape` cells. Equal neighbours in a row are drawn as one.

    Each of `cells` has the number of its colour, and its label. `legend` says what a colour stands for.
    """
    rows, columns = shape
    parts = [_text(_LEFT, 20, title, "title"), _text(_LEFT, 38, subtitle, "note")]
    for x, name in ((2, f"{axes[0]} ↓"), (_LEFT, f"{axes[1]} →")):
        parts.append(_text(x, _TOP - 20, name, "note"))
    parts += [_text(_LEFT + _CELL * (n + 0.5), _TOP - 4, n) for n in range(0, columns, _TICK)]
    parts += [_text(_LEFT - 14, _TOP + _CELL * (n + 0.75), n) for n in range(0, rows, _TICK)]
    for row in range(rows):
        first = 0
        for (colour, label), run in groupby(cells[row, column] for column in range(columns)):
            x, y = _LEFT + _CELL * first, _TOP + _CELL * row
            count = len(list(run))
            parts += [_box(x, y, count, colour), _text(x + _CELL * count / 2, y + 11, label)]
            first += count
    colours = sorted({cells[row, column][0] for row in range(rows) for column in range(columns)})
    right = _LEFT + _CELL * (columns + 1)
    for n, colour in enumerate(colours if legend else []):
        y = _TOP + _CELL * n
        parts += [_box(right, y, 1, colour), _text(right + 20, y + 12, f"{legend} {colour}", "note")]
    fills = "".join(f".c{n}{{fill:hsl({n * 137.5 % 360:g},70%,{82 - n // 8 % 2 * 10}%)}}" for n in colours)
    width, height = max(right + _LEGEND, _LEAST_WIDTH), _TOP + _CELL * rows + 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="redux" width="{width}" viewBox="0 0 {width} {height}">\n'
        "<style>.redux text{font:9px sans-serif;text-anchor:middle;fill:#111}.redux rect{stroke:#fff}"
        ".redux .title{font-size:15px;text-anchor:start}.redux .note{font-size:11px;text-anchor:start}"
        f'{fills}</style>\n<rect width="{width}" height="{height}" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _text(x: float, y: float, content: object, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f'<text x="{x:g}" y="{y:g}"{attribute}>{content}</text>'


def _box(x: int, y: int, cells: int, colour: int) -> str:
    return f'<rect x="{x}" y="{y}" width="{_CELL * cells}" height="{_CELL}" class="c{colour}"/>'
