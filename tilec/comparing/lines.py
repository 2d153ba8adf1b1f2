"""Reduces each line of a source to what matters in it: its shape, and the temporaries that fill the shape's holes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = re.compile(rf"({_STRING}|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/", re.DOTALL)
# Operators stay whole, since `a - -b` is not `a --b`.
_TOKEN = re.compile(rf"{_STRING}|[%$]?\w[\w$]*|\+\+|--|&&|\|\||\S")
_HEADING = re.compile(r"\s*// (\S.*:\d+  .*)")
_NUMBER_SUFFIX = re.compile(r"_*\d*_?$")
_NO_TYPES = ("return", "else", "goto", "case", "do", "throw", "new", "delete", "struct", "class", "typename", "unroll")
_DECLARATION = re.compile(
    r"(?:^|[(;{])\s*(?:(?:alignas|__align__)\(\d+\)\s+)?(?:(\w+)(?:<[^;=]*>)?[\s*&]+)+(\w+)\s*[=;\[]"
)
_IR_BINDING = re.compile(r"^\s*(?:for (.*?) in |(\w+): \w+ = |(\w+) = [a-zA-Z]+\()")
_PTX_TEMPORARY = re.compile(r"%(?!envreg|clock|pm)[a-z]+\d+|\$\w+|__local_depot\d+")
_PTX_NOISE = re.compile(r"\s*(\.loc\s|\.file\s|\.reg\s[^;]*<\d+>;\s*$|\$L__(tmp|func_|info_)\w*:)")
_PTX_SECTION = re.compile(r"\.section\s+\.debug\w*\s*\{[^}]*\}")
_SASS_LINE = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(.*?);")
_SASS_JUMP = re.compile(r"\b(?:BRA|BSSY|CALL|JMP|WARPSYNC\.COLLECTIVE)\b.*\b0x([0-9a-f]+)\s*$")
_SASS_RESULT = re.compile(r"(?:@\S+\s+)?(?!ST|RED|UTMA|BAR|WARPSYNC|BRA)[A-Z][\w.]*\s+(U?[RP]\d+)\b")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    shape: tuple[str, ...]
    temporaries: tuple[object, ...]
    heading: str = ""  # the line of Python that the last comment cited
    may_move: bool = True


Temporary = Callable[[str], tuple[str, object] | None]  # a token's stem and its identity, if it is a temporary


def _line(number: int, text: str, code: str, temporary: Temporary, heading: str = "", may_move: bool = True) -> Line:
    tokens = _TOKEN.findall(code)
    found = list(map(temporary, tokens))
    shape = tuple(token if each is None else f"<{each[0]}>" for token, each in zip(tokens, found, strict=True))
    return Line(number, text.rstrip(), shape, tuple(each[1] for each in found if each), heading, may_move)


class _Bindings:
    """A name stands for its latest declaration, so that one temporary's number can serve another later."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, object]] = {}
        self._serial = itertools.count()
        self.get = self._known.get

    def declare(self, names: Iterable[str]) -> None:
        self._known.update({name: (_NUMBER_SUFFIX.sub("", name), next(self._serial)) for name in names})

    def rename(self, old: str, new: str) -> None:
        self._known[new] = _NUMBER_SUFFIX.sub("", new), self._known.pop(old)[1]

    def forget(self) -> None:
        self._known.clear()


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)


def _cuda(text: str) -> Iterator[Line]:
    """Only locals are temporaries. Parameters keep their names and their order, on which a launch relies."""
    bindings, braces, parentheses, heading = _Bindings(), 0, 0, ""
    for number, (raw, code) in enumerate(zip(text.split("\n"), _without_comments(text).split("\n"), strict=True), 1):
        heading = match[1].strip() if (match := _HEADING.match(raw)) else heading
        if raw.startswith("// nvcc "):  # the flags change what the source means
            code = raw
        if not code.strip() or re.match(r"\s*#\s*line\b", code):
            continue
        bare = re.sub(_STRING, '""', code)
        if braces:
            bindings.declare(name for kind, name in _DECLARATION.findall(bare) if kind not in _NO_TYPES)
        else:
            bindings.forget()
        yield _line(number, raw, code, bindings.get, heading, may_move=bool(braces) or not parentheses)
        braces += bare.count("{") - bare.count("}")
        parentheses += bare.count("(") - bare.count(")")


def _ptx(text: str) -> Iterator[Line]:
    def temporary(token: str) -> tuple[str, object] | None:
        return (re.sub(r"[\d_]+$", "", token), (function, token)) if _PTX_TEMPORARY.fullmatch(token) else None

    plain = _PTX_SECTION.sub(lambda match: "\n" * match[0].count("\n"), _without_comments(text))
    function = 0
    for number, (raw, code) in enumerate(zip(text.split("\n"), plain.split("\n"), strict=True), 1):
        function += bool(re.search(r"\.(entry|func)\b", code))
        if code.strip() and not _PTX_NOISE.match(code):
            yield _line(number, raw.expandtabs(4), code, temporary, may_move=not code.lstrip().startswith(".param"))


def _sass(text: str) -> Iterator[Line]:
    """Each write starts a new temporary, and the address that a jump names is one too."""

    def temporary(token: str) -> tuple[str, object] | None:
        if token.startswith("$"):
            return "label", token
        if re.fullmatch(r"U?[RPB]\d+", token) and not bindings.get(token):
            bindings.declare([token])
        return bindings.get(token)

    bindings = _Bindings()
    found = [(n, match) for n, raw in enumerate(text.split("\n"), 1) if (match := _SASS_LINE.match(raw))]
    targets = {int(jump[1], 16) for _, match in found if (jump := _SASS_JUMP.search(match[2]))}
    for number, match in found:
        address, code = int(match[1], 16), match[2].replace(".reuse", "").strip()
        if jump := _SASS_JUMP.search(code):
            code = f"{code[: jump.start(1) - 2]}${int(jump[1], 16)}"
        if result := _SASS_RESULT.match(code):
            code = f"{code[: result.start(1)]}new_{code[result.start(1) :]}"
            bindings.declare([f"new_{result[1]}"])
        if code != "NOP":
            yield _line(
                number,
                f"/*{match[1]}*/ {match[2].strip()}",
                (f"${address}: " if address in targets else "") + code,
                temporary,
            )
        if result:
            bindings.rename(f"new_{result[1]}", result[1])


def _ir(text: str) -> Iterator[Line]:
    bindings = _Bindings()
    for number, raw in enumerate(text.split("\n"), 1):
        if raw.strip():
            if match := _IR_BINDING.match(raw):
                bindings.declare(re.findall(r"\w+", "".join(match.groups(""))))
            yield _line(number, raw, f"{len(raw) - len(raw.lstrip())} {raw}", bindings.get)


def lines_of(text: str, stage: str) -> list[Line]:
    """Comments, line information, blank lines and spacing are left out."""
    return list({"cuda": _cuda, "ptx": _ptx, "sass": _sass}.get(stage, _ir)(text))
