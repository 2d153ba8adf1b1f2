"""The diagnosis as parts of the HTML page."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tilec.explain.html import figure, folded, html_table, line_key, prose
from tilec.explain.speed import tables
from tilec.explain.speed.facts import HotLoop, Interval, Speed
from tilec.explain.speed.timeline import ITERATIONS
from tilec.markup import Content, tag

_LABELLED = 1 / 55  # of the width, from which on a bar has room for its line's number


def overview(speed: Speed, target: str, home: str) -> Content:
    first, rest = speed.findings[: tables.COSTLIEST], speed.findings[tables.COSTLIEST :]
    return [
        tag("dl", (figure(*each) for each in tables.headlines(speed)), class_="figures"),
        tag("div", html_table(tables.findings(first), home), class_="findings"),
        folded(f"{len(rest)} more", html_table(tables.findings(rest), home)) if rest else None,
        tag("p", prose(tables.caveat(speed, target)), class_="note"),
    ]


def loop_tables(loops: Sequence[HotLoop], home: str) -> list[Content]:
    return [[tag("h3", table.title), html_table(table, home)] for table in (tables.hot_loop(x, home) for x in loops)]


def timeline_chart(intervals: Sequence[Interval]) -> list[Element]:
    if not intervals:
        return []
    end = max(interval.end for interval in intervals)
    lines = list(dict.fromkeys(interval.loc for interval in intervals if not interval.is_stall))

    def bar(interval: Interval) -> Element:
        loc, width = interval.loc, (interval.end - interval.start) / end
        style = f"left:{interval.start / end:.3%};width:{width:.3%}"
        tip = f"line {loc.line}, {interval.end - interval.start:,.0f} cycles: {interval.what}"
        if interval.is_stall:
            return tag("span", style=style, title=tip, class_="stall")
        style += f";--hue:{(210 + lines.index(loc) * 137) % 360}"
        label = str(loc.line) if width >= _LABELLED else ""
        return tag("button", label, style=style, title=tip, aria_label=tip, data_go=line_key(loc.file, loc.line))

    rows = (
        [tag("b", row), tag("div", map(bar, group), class_="lane")]
        for row, group in itertools.groupby(intervals, lambda interval: interval.row)
    )
    scale = [tag("b"), tag("div", tag("span", "0"), tag("span", f"{end:,.0f} cycles"), class_="scale")]
    note = (
        f"One tile as planned, with each loop cut to {ITERATIONS} iterations, and the cost model's durations. "
        "Bars carry their Python line, and hatching is a stall. Warpgroups that drift apart overlap more than this."
    )
    return [tag("div", rows, scale, class_="card map timeline"), tag("p", note, class_="note")]
