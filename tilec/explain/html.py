"""What the pages of `explain` and `diff` have in common."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Number, String

from tilec.errors import Loc
from tilec.explain.tables import Cell, Table, line_name
from tilec.markup import Content, as_html, tag

_TOKEN_CLASSES = ((Comment, "c"), (Keyword, "k"), (String, "s"), (Number, "n"))
_MOODS = {"taken": "good", "declined": "quiet", "slow": "bad", "suspect": "bad", "none": "good"}
_SHORT = 30  # characters of a column that never wraps
_BADGE_COLUMNS = ("verdict", "conflict")


def document(title: str, *body: Content) -> str:
    style, script = (resources.files(__package__).joinpath(f"page.{end}").read_text("utf-8") for end in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    ]
    page = tag("html", tag("head", head), tag("body", body, tag("script", script)), lang="en")
    return f"<!doctype html>\n{as_html(page)}\n"


def framed(page: str, title: str) -> str:
    """For a notebook, whose own style and scripts the page must not meet."""
    style = "width: 100%; height: 820px; border: 1px solid #8884; border-radius: 6px"
    return as_html(tag("div", tag("iframe", srcdoc=page, title=title, sandbox="allow-scripts", style=style)))


def header(title: str, subtitle: Content, sections: list[Element]) -> Element:
    links = [tag("button", section[0].text, data_section=section.get("id")) for section in sections]
    return tag("header", tag("div", tag("h1", title), tag("p", subtitle)), tag("nav", links))


def section(title: str, *content: Content) -> Element:
    return tag("section", tag("h2", title), content, id=re.sub(r"\W+", "-", title.lower()))


def figure(name: str, value: str, detail: str, is_bad: bool = False) -> Element:
    """One card of a list of figures."""
    content = tag("dt", name), tag("dd", tag("b", value), tag("span", detail))
    return tag("div", content, class_="card alarm" if is_bad else "card")


def folded(summary: str, *content: Content) -> Element:
    return tag("details", tag("summary", summary), content)


def highlighted(text: str, language: str | None) -> list[list[Content]]:
    """The content of each line."""
    if language is None:
        return [[line] for line in text.split("\n")]
    lines: list[list[Content]] = [[]]
    tokens: Iterable[tuple[Any, str]] = get_lexer_by_name(language, stripnl=False).get_tokens(text)
    for kind, token in tokens:
        style = next((name for family, name in _TOKEN_CLASSES if kind in family), None)
        for number, piece in enumerate(token.split("\n")):
            if number:
                lines.append([])
            lines[-1].append(tag("span", piece, class_=style) if style and piece else piece)
    return lines


def prose(text: str) -> list[Content]:
    """`Names` in backquotes are set as code."""
    return [tag("code", part) if number % 2 else part for number, part in enumerate(text.split("`"))]


def line_key(file: str, line: int) -> str:
    return f"{hashlib.sha256(file.encode(errors='replace')).hexdigest()[:6]}-{line}"


def line_link(loc: Loc, home: str | None) -> Element:
    return tag("button", line_name(loc, home), class_="line", data_go=line_key(loc.file, loc.line), title=loc.text)


def badge(text: str) -> Element:
    return tag("span", text, class_=f"badge {_MOODS.get(text, 'bad' if text.endswith('-way') else 'quiet')}")


def html_table(table: Table, home: str | None = None) -> list[Element]:
    def cell(name: str, column: int, value: Cell) -> Element:
        if isinstance(value, Loc):
            return tag(name, line_link(value, home))
        is_badge = name == "td" and table.header and table.header[column] in _BADGE_COLUMNS
        is_short = all(len(str(row[column])) <= _SHORT for row in table.rows)
        style = "number" if column in table.numeric else "short" if is_short else None
        return tag(name, badge(value) if is_badge else prose(value), class_=style)

    head = tag("thead", tag("tr", (cell("th", *each) for each in enumerate(table.header)))) if table.header else None
    body = tag("tbody", (tag("tr", (cell("td", *each) for each in enumerate(row))) for row in table.rows))
    parts = [tag("div", tag("table", head, body), class_="card scroll")] if table.rows else []
    return parts + ([tag("p", table.note, class_="note")] if table.note else [])
