"""Pictures of layouts, as SVG: a fragment by warp and by lane, and a shared tile by bank."""

from __future__ import annotations

import colorsys
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from tilec.layout.banks import BANK_BYTES, BANKS
from tilec.layout.fragment import FragmentLayout, Table
from tilec.layout.shared import CHUNK, SharedLayout
from tilec.layout.tmem import CELL, QUARTER, TmemLayout
from tilec.markup import as_html, tag
from tilec.math import cdiv

_LANES = 32
_ROWS = 16  # of a picture's cells
_ROW_HEIGHT, _LEFT, _TOP, _GAP = 18, 34, 46, 28  # pixels
_CAPTION = 480  # pixels, at most
_OVERVIEW = 200  # pixels, at most
_MOST_BOXES = 2048
_INK, _FAINT = "#1c2230", "#5b6475"

Cell = Callable[[int, int], tuple[str, str, str]]  # (row, column) to its colour, its label and its tooltip


@dataclass(frozen=True)
class Picture:
    """Draws itself in a notebook; `str` gives the SVG."""

    element: Element

    def __str__(self) -> str:
        return as_html(self.element)

    def _repr_svg_(self) -> str:
        return str(self)


def draw(layout: object) -> Picture | None:
    """For the compiler's own forms."""
    if isinstance(layout, SharedLayout):
        return draw_banks(layout.table, layout.itemsize)
    if isinstance(layout, FragmentLayout):
        numbers = np.arange(np.prod(layout.shape, dtype=int)).reshape(layout.shape)
        return draw_owners(layout.first_holder(numbers), layout.register_of(numbers), layout.replicas)
    if isinstance(layout, TmemLayout):
        return _draw_lanes(*layout.tables, layout.itemsize)
    return None


def _draw_lanes(lanes: Table, slots: Table, itemsize: int) -> Picture:
    """Tensor memory, coloured by the warp of a warpgroup that can reach each lane."""
    lanes, slots = _as_matrix(lanes), _as_matrix(slots)
    run = _run(8, slots, lanes)

    def cell(row: int, column: int) -> tuple[str, str, str]:
        lane, start = int(lanes[row, column]), int(slots[row, column]) * itemsize
        first, last = start // CELL, (start + run * itemsize - 1) // CELL
        tip = f"row {row}, {_span('column', column, column + run - 1)}: lane {lane}, {_span('cell', first, last)}"
        return _warp_colour(lane // QUARTER), f"L{lane}:{_range(first, last)}", tip

    cells, width, height = _grid(lanes.shape, run, 8, 64, cell)
    detail = [_caption("Lane : cells", _corner(lanes.shape, run * 8)), cells]
    return _with_overview(detail, width, height, lanes // QUARTER, "A tile in tensor memory, coloured by warp")


def draw_banks(offsets: Table, itemsize: int) -> Picture:
    """`offsets` has each element's place, in elements. A cell is what lies together, up to 16 bytes."""
    offsets = _as_matrix(offsets)
    run = _run(CHUNK // itemsize, offsets)

    def cell(row: int, column: int) -> tuple[str, str, str]:
        start = int(offsets[row, column]) * itemsize
        first, last = (byte // BANK_BYTES % BANKS for byte in (start, start + run * itemsize - 1))
        where = f"row {row}, {_span('column', column, column + run - 1)}"
        return _colour(first / BANKS), _range(first, last), f"{where}: byte {start}, {_span('bank', first, last)}"

    cells, width, height = _grid(offsets.shape, run, 16, 44, cell)
    caption = _caption("Banks", f"{_corner(offsets.shape, run * 16)}, {itemsize}-byte elements")
    return _picture([caption, cells], max(width, _CAPTION), height, "A shared tile, coloured by bank")


def draw_owners(threads: Table, registers: Table, replicas: int) -> Picture:
    """Each element's first holder, and its register there."""
    # A vector stands upright, as the rows' sums and maxima do that most vectors hold.
    threads, registers = (table[:, None] if table.ndim == 1 else _as_matrix(table) for table in (threads, registers))
    run = _run(16, registers, threads)

    def cell(row: int, column: int) -> tuple[str, str, str]:
        thread, first = int(threads[row, column]), int(registers[row, column])
        held = f"thread {thread}, {_span('register', first, first + run - 1)}"
        tip = f"row {row}, {_span('column', column, column + run - 1)}: {held}"
        return _colour(thread % _LANES / _LANES), f"T{thread}:{_range(first, first + run - 1)}", tip

    cells, width, height = _grid(threads.shape, run, 8, 64, cell)
    copies = f"; the first of {replicas} replicas" if replicas > 1 else ""
    detail = [_caption("Thread : registers", _corner(threads.shape, run * 8) + copies), cells]
    return _with_overview(detail, width, height, threads // _LANES, "A fragment, coloured by thread")


def _with_overview(detail: list[Element], width: int, height: int, warps: Table, label: str) -> Picture:
    overview, overview_width, overview_height = _warps(warps)
    shift = max(width, _CAPTION) + _GAP
    parts = [*detail, tag("g", overview, transform=f"translate({shift})")]
    return _picture(parts, shift + overview_width, max(height, overview_height), label)


def _warps(warps: Table) -> tuple[list[Element], int, int]:
    whole = warps.shape
    while len(boxes := list(_boxes(warps))) > _MOST_BOXES:
        warps = warps[: cdiv(len(warps), 2)] if len(warps) > 1 else warps[:, : warps.shape[1] // 2]
    rows, columns = warps.shape
    down = min(_ROW_HEIGHT, _ROWS * _ROW_HEIGHT / rows)
    across = min(64, _OVERVIEW / columns)
    paths: defaultdict[int, str] = defaultdict(str)
    labels = []
    for warp, row, column, height, width in boxes:
        x, y, dx, dy = column * across, _TOP + row * down, width * across, height * down
        paths[warp] += f"M{x:.1f} {y:.1f}h{dx:.1f}v{dy:.1f}h{-dx:.1f}z"
        if dx >= 16 and dy >= 11:
            labels.append(
                _text(f"{'warp ' if dx >= 52 else ''}{warp}", x + dx / 2, y + dy / 2 + 3.5, text_anchor="middle")
            )
    areas = [tag("path", tag("title", f"warp {w}"), d=d, fill=_warp_colour(w)) for w, d in paths.items()]
    extent = f"all {rows} x {columns}" if warps.shape == whole else f"the first {rows} x {columns}"
    return [_caption("Warps", extent, 0), *areas, *labels], _OVERVIEW + 12, int(_TOP + rows * down) + 12


def _boxes(values: Table) -> Iterator[tuple[int, int, int, int, int]]:
    """(value, row, column, height, width) of rectangles that cover a table."""
    row = 0
    for line, equal_lines in itertools.groupby(values.tolist()):
        height, column = len(list(equal_lines)), 0
        for value, equal in itertools.groupby(line):
            width = len(list(equal))
            yield value, row, column, height, width
            column += width
        row += height


def _grid(shape: tuple[int, ...], run: int, most: int, width: int, cell: Cell) -> tuple[Element, int, int]:
    rows, columns = min(shape[0], _ROWS), min(shape[1] // run, most)
    parts = [_text(str(n * run), _LEFT + n * width + 2, _TOP - 4, fill=_FAINT) for n in range(columns)]
    for row in range(rows):
        y = _TOP + row * _ROW_HEIGHT
        parts.append(_text(str(row), _LEFT - 6, y + 12, fill=_FAINT, text_anchor="end"))
        for n in range(columns):
            colour, label, tip = cell(row, n * run)
            x = _LEFT + n * width
            box = tag("rect", x=x, y=y, width=width - 1, height=_ROW_HEIGHT - 1, rx=2, fill=colour)
            parts.append(tag("g", tag("title", tip), box, _text(label, x + width / 2, y + 12, text_anchor="middle")))
    return tag("g", parts), _LEFT + columns * width + 12, _TOP + rows * _ROW_HEIGHT + 12


def _as_matrix(table: Table) -> Table:
    return np.reshape(table, (-1, table.shape[-1] if table.shape else 1))


def _run(most: int, counting: Table, constant: Table | None = None) -> int:
    """The longest groups along a row within which one table counts up and the other stays the same."""
    for run in (n for n in (16, 8, 4, 2) if n <= most and counting.shape[1] % n == 0):
        counts = (np.diff(counting.reshape(-1, run)) == 1).all()
        if counts and (constant is None or not np.diff(constant.reshape(-1, run)).any()):
            return run
    return 1


def _corner(shape: tuple[int, ...], columns: int) -> str:
    shown, whole = f"{min(shape[0], _ROWS)} x {min(shape[1], columns)}", f"{shape[0]} x {shape[1]}"
    return f"all {whole}" if shown == whole else f"the first {shown} of {whole}"


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"


def _colour(hue: float) -> str:
    return "#" + "".join(f"{round(part * 255):02x}" for part in colorsys.hls_to_rgb((0.58 + hue) % 1, 0.8, 0.7))


def _warp_colour(warp: int) -> str:
    return _colour(warp * 0.382 % 1)  # the golden angle keeps neighbours apart


def _text(text: str, x: float, y: float, **attributes: object) -> Element:
    return tag("text", text, x=f"{x:g}", y=f"{y:g}", **attributes)


def _caption(title: str, detail: str, x: int = _LEFT) -> Element:
    parts = tag("tspan", title, font_weight=600), tag("tspan", detail, fill=_FAINT, dx=8)
    return tag("text", parts, x=x, y=20, font_size=11)


def _picture(parts: list[Element], width: int, height: int, label: str) -> Picture:
    paper = tag("rect", width=width, height=height, rx=6, fill="#fff")  # a notebook may be dark
    style = {"font_family": "system-ui, sans-serif", "font_size": 10, "fill": _INK}
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return Picture(
        tag("svg", paper, parts, xmlns="http://www.w3.org/2000/svg", role="img", aria_label=label, **size, **style)
    )
