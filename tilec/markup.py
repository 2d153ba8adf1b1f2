"""Builds HTML and SVG as trees, so that every string ends up as text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

Content: TypeAlias = "str | Element | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """`class_` stands for "class", and `data_line` for "data-line". An attribute that is None is left out.

    >>> as_html(tag("p", "a < b", [tag("br"), None], class_="x", title=None))
    '<p class="x">a &lt; b<br></p>'
    """
    given = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items() if value is not None}
    element = Element(name, given)
    _append(element, content)
    return element


def _append(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + content
    elif isinstance(content, str):
        element.text = (element.text or "") + content
    elif content is not None:
        for part in content:
            _append(element, part)


def as_html(element: Element) -> str:
    return tostring(element, "unicode", "html")
