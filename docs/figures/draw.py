"""Draws the manual's figures into this folder. The swizzles and the fragment are read from tilec's own layouts."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from tilec import layout
from tilec.markup import as_html, tag

INK, FAINT, EMPTY = "#1c2230", "#5b6475", "#eef0f4"
BLUE, GREEN, ORANGE, VIOLET = "#a9cdf5", "#b5e3b9", "#fbd1a0", "#d5c2f2"
EIGHT = [BLUE, GREEN, ORANGE, VIOLET, "#f6b8c0", "#a5e3e0", "#efe79d", "#d9c6b4"]


def text(words: object, x: float, y: float, anchor: str = "middle", **style: object) -> Element:
    return tag("text", str(words), x=f"{x:g}", y=f"{y:g}", text_anchor=anchor, **style)


def heading(words: str, x: float, y: float) -> Element:
    return text(words, x, y, "start", font_weight=600)


def box(x: float, y: float, width: float, height: float, fill: str, *lines: object, **style: object) -> list[Element]:
    top = y + height / 2 + 4 - 8 * (len(lines) - 1)
    shape = tag("rect", x=f"{x:g}", y=f"{y:g}", width=width - 2, height=height - 2, rx=3, fill=fill, **style)
    return [shape, *(text(line, x + width / 2 - 1, top - 1 + 16 * n) for n, line in enumerate(lines))]


def arrow(path: str, **style: object) -> Element:
    return tag("path", d=path, fill="none", stroke=FAINT, stroke_width=1.5, marker_end="url(#tip)", **style)


def figure(width: int, height: int, parts: Iterator[Element | list[Element]]) -> str:
    tip = tag("path", d="M0 0L6 3L0 6z", fill=FAINT)
    marker = tag("marker", tip, id="tip", markerWidth=6, markerHeight=6, refX=5, refY=3, orient="auto")
    paper = tag("rect", width=width, height=height, rx=6, fill="#fff")  # the page may be dark
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    style = {"font_family": "system-ui, sans-serif", "font_size": 12, "fill": INK}
    return as_html(tag("svg", marker, paper, parts, xmlns="http://www.w3.org/2000/svg", **size, **style)) + "\n"


def swizzles() -> Iterator[Element | list[Element]]:
    """Eight rows of float16, in which a cell is a 16-byte chunk."""
    left = 16
    for title, make, chunks in [
        ("Row-major", layout.make_linear_layout, 8),
        ("128-byte swizzle", layout.make_full_bank_swizzled_layout, 8),
        ("64-byte", layout.make_half_bank_swizzled_layout, 4),
        ("32-byte", layout.make_quarter_bank_swizzled_layout, 2),
    ]:
        tile = make(np.empty((8, 8 * chunks), "float16"))
        yield heading(title, left, 24)
        for row, chunk in np.ndindex(8, chunks):
            offset = np.ravel_multi_index(tile.map_forward_index([row, 8 * chunk]), tile.get_output_shape())
            banks = offset // 8 % 8
            yield box(left + 26 * chunk, 38 + 22 * row, 26, 22, EIGHT[banks], banks)
        yield box(left - 1, 37, 28, 178, "none", stroke=INK, stroke_width=1.5)
        left += 26 * chunks + 32
    yield text("A cell is 16 bytes of a row. Its number n says that it lies in banks 4n to 4n + 3.", 16, 238, "start")
    yield text("Reading the outlined column takes 8 passes when row-major, and 1 when swizzled.", 16, 256, "start")


def fragment() -> Iterator[Element | list[Element]]:
    """A 64 x 16 accumulator on four warps, and the first warp's part in detail."""
    warp = layout.make_gemm_fragment_8x8().repeat([2, 2], lower_dim_first=False)
    block = warp.repeat([4, 1], repeat_on_thread=True)
    yield heading("A 64 x 16 tile", 16, 24)
    for top in range(0, 64, 16):
        number = block.map_forward_thread([top, 0])[0] // 32
        yield box(16, 52 + 4.5 * top, 108, 72, EMPTY if number else BLUE, f"warp {number}", f"rows {top}-{top + 15}")
    yield tag("path", d="M122 52H172M122 122L172 338", stroke=FAINT, stroke_dasharray="3 3")
    yield heading("Warp 0: the lane and registers that hold each pair of columns", 176, 24)
    for pair in range(8):
        yield text(f"{2 * pair}-{2 * pair + 1}", 228 + 66 * pair, 46, fill=FAINT, font_size=10)
    cells = []
    for row, pair in np.ndindex(16, 8):
        [lane], [register] = block.map_forward_thread([row, 2 * pair]), block.map_forward_index([row, 2 * pair])
        fill = EIGHT[lane] if lane < 4 else EMPTY
        cells += box(196 + 66 * pair, 52 + 18 * row, 66, 18, fill, f"{lane}: r{register}, r{register + 1}")
    rows = (text(row, 190, 64 + 18 * row, "end", fill=FAINT) for row in range(16))
    yield tag("g", rows, cells, font_size=10)
    yield text("Lanes 0 to 3 are coloured. Together they hold all of rows 0 and 8.", 196, 360, "start")


def pipeline() -> Iterator[Element | list[Element]]:
    """Each bar is (start, length, iteration, label). The lengths are schematic."""
    trips = range(4)
    in_order = {
        "tensor cores": [bar for i in trips for bar in ((7 * i, 2, i, "Q K"), (7 * i + 5, 2, i, "P V"))],
        "threads": [(7 * i + 2, 3, i, "softmax") for i in trips],
    }
    starts = [0, 5, 10, 15, 20]
    pipelined = {
        "tensor cores": [(starts[i], 2, i, "Q K") for i in trips]
        + [(starts[i + 1] + 2 * (i < trips[-1]), 2, i, "P V") for i in trips],
        "threads": [(starts[i] + 2, 3, i, "softmax") for i in trips],
    }
    for top, title, rows in [(24, "In program order", in_order), (128, "Software-pipelined", pipelined)]:
        yield heading(title, 16, top)
        for n, (unit, bars) in enumerate(rows.items()):
            y = top + 10 + 30 * n
            yield text(unit, 16, y + 18, "start", fill=FAINT)
            yield box(104, y, 28 * 22, 28, EMPTY)
            for start, length, trip, label in bars:
                yield box(104 + 22 * start, y, 22 * length, 28, EIGHT[trip], label)
    yield arrow("M104 212H718")
    yield text(
        "Time, not to scale. Each colour is one iteration; the producer's loads run ahead of all.", 104, 232, "start"
    )


def roles() -> Iterator[Element | list[Element]]:
    yield heading("Producer", 16, 24)
    yield box(16, 76, 140, 68, ORANGE, "1 added warpgroup", "issues TMA loads")
    yield heading("Ring buffer in shared memory", 230, 24)
    stages = [(ORANGE, "loading k + 2"), (GREEN, "full: k + 1"), (BLUE, "in use: k"), (EMPTY, "empty")]
    for n, (fill, state) in enumerate(stages):
        yield box(230, 38 + 36 * n, 200, 36, fill, state)
    yield heading("Consumers", 540, 24)
    yield box(540, 76, 176, 68, BLUE, "the program's threads", "T.gemm, epilogue")
    yield arrow("M154 96L226 58")
    yield text("TMA", 178, 68)
    yield arrow("M430 127H536")
    yield text("wait on full", 483, 118)
    yield arrow("M628 144V204H86V148", stroke_dasharray="4 3")
    yield text("arrive on empty, so that the producer may refill the stage", 357, 222)


FIGURES = {swizzles: (700, 270), fragment: (736, 374), pipeline: (736, 246), roles: (732, 236)}


def drawn() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {folder / f"{parts.__name__}.svg": figure(*size, parts()) for parts, size in FIGURES.items()}


if __name__ == "__main__":
    for path, svg in drawn().items():
        path.write_text(svg)
