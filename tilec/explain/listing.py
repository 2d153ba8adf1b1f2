"""Python beside the generated code, linked line by line."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from tilec.backends.cuda.types import string_literal
from tilec.errors import Loc, lines_of
from tilec.explain import tables
from tilec.explain.facts import ProgramFacts
from tilec.explain.html import badge, highlighted, line_key, prose
from tilec.explain.opcodes import source_lines
from tilec.explain.speed.facts import Finding
from tilec.explain.terms import with_term
from tilec.markup import Content, tag

Place = tuple[str, int]
Listing = Sequence[tuple[str, Place | None]]
_GAP = 12  # lines without code, beyond which the listing skips them
_MARGIN = 3


def linked_source(explanation: ProgramFacts, findings: Sequence[Finding]) -> list[Element]:
    notes: defaultdict[Place, list[Element]] = defaultdict(list)
    reach: defaultdict[Place, set[Place]] = defaultdict(set)  # a call of a macro stands for the macro's lines too
    troubled: set[Place] = set()
    for loc, note, is_trouble in _notes(explanation, findings):
        for place in _callers(loc):
            notes[place].append(note)
            reach[place].add((loc.file, loc.line))
            troubled |= {place} if is_trouble else set()
    cuda = _cuda_lines(explanation._cuda, explanation._files)
    coded = {place for _, place in cuda if place}
    shown = coded | set(notes) | {(explanation.loc.file, explanation.loc.line)}
    listings: dict[str, Listing] = {"CUDA": cuda}
    if explanation._ptx:
        listings["PTX"] = [(text, place if place in shown else None) for text, place in source_lines(explanation._ptx)]

    def python_line(place: Place, content: Content) -> Element:
        if place not in coded and place not in notes:
            return _row(place[1], content)
        keys = " ".join(sorted(line_key(*other) for other in reach[place] | {place}))
        style = (
            "row linked"
            + (" coded" if coded & (reach[place] | {place}) else "")
            + (" trouble" if place in troubled else "")
        )
        return _row(place[1], content, style, data_key=line_key(*place), data_shows=keys, tabindex=0)

    python: list[Element] = []
    for file in sorted({file for file, _ in shown}, key=lambda file: (file != explanation.loc.file, file)):
        source = highlighted("".join(lines_of(file)), "python")
        python.append(tag("div", os.path.basename(file), class_="file"))
        for part in _ranges(sorted(line for other, line in shown if other == file), len(source) - 1):
            if python[-1].get("class") != "file":
                python.append(tag("div", "...", class_="gap"))
            python += [python_line((file, line), source[line - 1] if line <= len(source) else "") for line in part]

    hint = tag(
        "p", "Click a line on either side, to see its counterpart and what the compiler decided there.", class_="hint"
    )
    details = [tag("ul", items, data_about=line_key(*place), hidden="") for place, items in notes.items() if items]
    tabs = [tag("button", name, data_tab=name, aria_pressed=str(name == "CUDA").lower()) for name in listings]
    steps = [
        tag("span", id="count"),
        *(tag("button", sign, data_step=step, title=title) for sign, step, title in _STEPS),
    ]
    left = [tag("div", tag("b", "Python"), class_="bar"), tag("div", tag("div", python), class_="code", id="python")]
    right = [tag("div", tabs, tag("span", steps, class_="steps"), class_="bar"), *map(_pane, listings.items())]
    inspector = tag("div", hint, details, id="inspector", aria_live="polite")
    return [
        tag(
            "div",
            tag("div", left, inspector, class_="card pane"),
            tag("div", right, class_="card pane"),
            class_="panes",
        )
    ]


_STEPS = (("↑", -1, "The previous place"), ("↓", 1, "The next place"))


def _row(number: int, content: Content, style: str = "row", **attributes: object) -> Element:
    return tag("div", content, class_=style, data_n=number, **attributes)


def _pane(entry: tuple[str, Listing]) -> Element:
    name, listing = entry
    contents = highlighted("\n".join(text for text, _ in listing), "cuda" if name == "CUDA" else None)
    rows = [
        _row(number, content, "row linked" if place else "row", data_from=place and line_key(*place))
        for number, (content, (_, place)) in enumerate(zip(contents, listing, strict=False), 1)
    ]
    return tag("div", tag("div", rows), class_="code generated", data_pane=name, hidden=None if name == "CUDA" else "")


def _callers(loc: Loc | None) -> Iterator[Place]:
    while loc is not None:
        yield loc.file, loc.line
        loc = loc.caller


def _notes(explanation: ProgramFacts, findings: Sequence[Finding]) -> Iterator[tuple[Loc, Element, bool]]:
    """What there is to say of each line, and whether it is trouble."""

    def note(label: Content, text: str) -> Element:
        return tag("li", tag("span", label), tag("span", prose(text)))

    for finding in findings:
        yield finding.loc, note("finding", f"{finding.cause}. {finding.advice}."), False
    for kernel in explanation.kernels:
        for op in kernel.operations:
            role = f" ({op.role})" if len(kernel.roles) > 1 else ""
            yield op.loc, note(op.kind, f"{op.what}: {op.method}{role}"), False
        for access in kernel.accesses:
            text = f"{access.instruction} on `{access.buffer}`; conflict: {tables.conflict(access)}"
            yield access.loc, note("banks", text), (access.ways or 1) > 1
        for buffer in (buffer for buffer in kernel.buffers if buffer.form is not None):
            yield buffer.decided_at, note("layout", f"`{buffer.name}`: {buffer.reason}"), False
    for remark in explanation.remarks:
        label = badge(tables.VERDICTS[remark.verdict])
        yield (
            remark.loc,
            note(label, f"{with_term(remark.topic)}: {remark.message}"),
            remark.verdict in ("slow", "suspect"),
        )


def _cuda_lines(source: str, files: Iterable[str]) -> Listing:
    """A #line stands before each statement. The comments and pragmas that lead up to it belong with it."""
    named = {string_literal(file): file for file in files}
    lines: list[tuple[str, Place | None]] = []
    place = None
    for text in source.rstrip("\n").split("\n"):
        if match := re.fullmatch(r"#line (\d+) (.*)", text):
            place = (named[match[2]], int(match[1])) if match[2] in named else None
            for at in reversed(range(len(lines))):
                if not lines[at][0].lstrip().startswith(("//", "#pragma")):
                    break
                lines[at] = lines[at][0], place
        else:
            lines.append((text, place))
            place = None
    opened: list[Place | None] = []
    for at, (text, place) in enumerate(lines):  # a closing brace belongs with its opening one
        if text.lstrip().startswith("}") and opened:
            lines[at] = text, (place := opened.pop())
        if text.endswith("{"):
            opened.append(place)
    return lines


def _ranges(lines: Sequence[int], count: int) -> Iterator[range]:
    first = lines[0]
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        if following is None or following - line > _GAP:
            yield range(max(first - _MARGIN, 1), max(min(line + _MARGIN, count), line) + 1)
            first = following or 0
