"""A comparison as one HTML page, with the sources side by side."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from xml.etree.ElementTree import Element

from tilec.comparing.changes import Changes, near_changes
from tilec.comparing.lines import Line
from tilec.comparing.matching import Row
from tilec.explain.html import document, folded, header, html_table, section
from tilec.explain.tables import Table
from tilec.markup import Content, tag

_CONTEXT = 3
_ALIKE = 0.6  # of their words, for two lines to be shown as one edited line
_MOST_COMPARED = 2500  # pairs of lines in one change


def difference_page(difference: Changes) -> str:
    a, b = difference.labels
    summary = [section(table.title, _with_marks(table)) for table in difference._tables()]
    helpers, kernel = _helpers_and_kernel(difference._rows)
    changed = sum(row.is_change for row in helpers)
    about = f"Helper functions: {changed:,} line{'s' if changed != 1 else ''} removed or added"
    note = "Comments, spacing and the numbers of temporaries do not count. Moved lines are grey."
    source = section(
        "Source",
        _sides(kernel, a, b),
        folded(about, _sides(helpers, a, b)) if helpers else None,
        tag("p", note, class_="note"),
    )
    verdict = difference._verdict().replace(" (from < to >)", "")
    names = tag(
        "dl",
        (
            tag("div", tag("dt", x), tag("dd", tag("code", label)), class_="card")
            for x, label in zip("ab", (a, b), strict=True)
        ),
        class_="figures",
    )
    notes = [tag("p", note, class_="note") for note in difference.notes]
    main = tag("main", names, notes, tag("div", summary, class_="summary"), source)
    return document(f"{a} against {b}", header("tilec diff", verdict, [*summary, source]), main)


def _with_marks(table: Table) -> list[Element]:
    """The words in which the columns a and b differ are marked."""
    parts = html_table(table)
    for row, (_, a, b, *_) in zip(parts[0].iterfind(".//tbody/tr"), table.rows, strict=True):
        if a != b and not table.numeric:
            marks = _marked(str(a).replace("`", ""), str(b).replace("`", ""), least=0)
            for column, style, content in zip((1, 2), ("removed", "added"), marks, strict=True):
                row[column] = tag("td", content, class_=style)
    return parts


def _helpers_and_kernel(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """In CUDA, whatever stands before the first kernel is a helper."""
    sides = ([row.left for row in rows], [row.right for row in rows])
    starts = [next((line.number for line in side if line and "__global__" in line.shape), 0) for side in sides]

    def is_kernel(row: Row) -> bool:
        return any(line and line.number >= start for line, start in zip((row.left, row.right), starts, strict=True))

    return list(itertools.filterfalse(is_kernel, rows)), list(filter(is_kernel, rows))


def _sides(rows: Sequence[Row], a: str, b: str) -> Element:
    head = tag("thead", tag("tr", tag("th", f"a: {a}", colspan=2), tag("th", f"b: {b}", colspan=2)))
    columns = tag("colgroup", (tag("col", class_=style) for style in ("at", None, "at", None)))
    return tag("div", tag("table", columns, head, _bodies(rows), class_="sides"), class_="card scroll")


def _bodies(rows: Sequence[Row]) -> Iterator[Element]:
    for is_shown, group in itertools.groupby(
        zip(near_changes(rows, _CONTEXT), rows, strict=True), lambda pair: pair[0]
    ):
        part = [row for _, row in group]
        is_folded = not is_shown and len(part) > _CONTEXT
        if is_folded:
            heading = part[-1].right.heading if part[-1].right else ""
            button = tag("button", f"Show {len(part):,} equal lines    {heading}", data_unfold="")
            yield tag("tbody", tag("tr", tag("td", button, colspan=4)), class_="fold")
        yield tag("tbody", _table_rows(part), hidden="" if is_folded else None)


def _table_rows(rows: Sequence[Row]) -> Iterator[Element]:
    for is_common, group in itertools.groupby(rows, lambda row: row.is_common):
        part = list(group)
        if is_common:
            yield from (tag("tr", _cells(row.left), _cells(row.right)) for row in part)
            continue
        for old, new in _paired([row for row in part if row.left], [row for row in part if row.right]):
            left, right = old.left if old else None, new.right if new else None
            before, after = _marked(left.text, right.text) if left and right else (None, None)
            yield tag(
                "tr",
                _cells(left, "moved" if old and old.is_moved else "removed", before),
                _cells(right, "moved" if new and new.is_moved else "added", after),
            )


def _cells(line: Line | None, style: str | None = None, content: Content = None) -> list[Element]:
    if line is None:
        return [tag("td", class_="absent"), tag("td", class_="absent")]
    return [
        tag("td", str(line.number), class_=f"at {style or ''}".strip()),
        tag("td", content or line.text, class_=style),
    ]


def _paired(old: Sequence[Row], new: Sequence[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    """Lines that look alike stand side by side."""

    def likeness(x: Row, y: Row) -> float:
        assert x.left and y.right
        return 0 if x.is_moved or y.is_moved else SequenceMatcher(None, x.left.shape, y.right.shape).ratio()

    if 0 < len(old) * len(new) <= _MOST_COMPARED:
        score, _, i, j = max((likeness(x, y), -i - j, i, j) for i, x in enumerate(old) for j, y in enumerate(new))
        if score >= _ALIKE:
            yield from (*_paired(old[:i], new[:j]), (old[i], new[j]), *_paired(old[i + 1 :], new[j + 1 :]))
            return
    yield from itertools.zip_longest(old, new)


def _marked(old: str, new: str, least: float = _ALIKE) -> tuple[Content, Content]:
    """Two lines that are alike, with the words that differ marked."""
    a, b = (re.findall(r"\d+(?:,\d{3})+|\w+|\s+|.", text) for text in (old, new))
    matcher = SequenceMatcher(None, a, b, autojunk=False)
    if matcher.ratio() < least:
        return None, None

    def piece(kind: str, words: list[str]) -> Content:
        text = "".join(words)
        return tag("mark", text) if kind != "equal" and text.strip() else text

    steps = matcher.get_opcodes()
    return [piece(kind, a[i:j]) for kind, i, j, _, _ in steps], [piece(kind, b[i:j]) for kind, _, _, i, j in steps]
