"""Reads instructions out of PTX, SASS and inline assembly, whichever compiler wrote them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from tilec.backends.calls import Call
from tilec.ir.stmt import Block, walk

_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DIRECTIVE_LINE = re.compile(
    r"^\s*\.(?:loc|file|section|b8|b16|b32|b64|maxntid|reqntid|minnctapersm)\b.*", re.MULTILINE
)
_STATEMENT = re.compile(r"(?:[\s{}]|[$%\w]+\s*:(?!:))*(?:@!?[%\w]+\s+)?([a-z][\w:]*(?:\s?\.[\w:]+)*)")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\([^)]*\))?[^{;]*\{")
_SASS = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][A-Z0-9_]*)", re.MULTILINE)
_TYPE = re.compile(r"[bsu]\d+|t?f\d+(x2)?|bf16(x2)?|e\dm\d(x2)?|pred")
_NOISE = re.compile(
    r"sync|aligned|row|col|parity|relaxed|acquire|release|cta|gpu|L[12]::.*|mbarrier::.*|bulk_group|tile|m8n8|uni|nc"
    r"|c[ag]|r[nzmp]i?|ftz|noftz|sat|satfinite|approx|full|lo|hi|wide|to|volatile|[lg][te]u?|eq|neu?"
)
_ARITHMETIC = re.compile(r"(setp|selp|cvta?|mov|shfl)\b")
# What moves tiles, multiplies them or synchronises; the rest is arithmetic and control flow.
NOTABLE = re.compile(
    r"(wgmma|mma|tcgen05|cp|ldmatrix|stmatrix|mbarrier|bar|barrier|fence|membar|atom|red|shfl|setmaxnreg|tensormap"
    r"|griddepcontrol|(ld|st)\.(global|shared|local))\b"
)


def shorten(opcode: str, keep_types: bool = False) -> str:
    """
    >>> shorten("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16"), shorten("ld.shared::cta.v4.b32")
    ('wgmma.mma_async.m64n256k16', 'ld.shared.v4')
    """
    head, *modifiers = opcode.replace(" ", "").split(".")
    if _ARITHMETIC.match(head):
        return head
    if head in ("mma", "bar") and modifiers:
        head = f"{head}.{modifiers.pop(0)}"
    kept = (m for m in modifiers if not _NOISE.fullmatch(m) and (keep_types or not _TYPE.fullmatch(m)))
    return ".".join([head, *(re.sub(r"^shared::.*", "shared", modifier) for modifier in kept)])


def _opcodes(text: str) -> Iterator[str]:
    for statement in text.split(";"):
        if match := _STATEMENT.match(statement):
            yield match[1]


def count_ptx(ptx: str) -> dict[str, Counter[str]]:
    """For each entry, how often each instruction stands in it."""
    _, *parts = _ENTRY.split(_DIRECTIVE_LINE.sub("", _COMMENT.sub("", ptx)))
    bodies = (re.split(r"^(?:\.\w+\s+)*\.func\b", text, flags=re.MULTILINE)[0] for text in parts[1::2])
    return {entry: Counter(map(shorten, _opcodes(body))) for entry, body in zip(parts[::2], bodies, strict=True)}


def count_sass(sass: str) -> Counter[str]:
    return Counter(opcode for opcode in _SASS.findall(sass) if opcode != "NOP")


def assembly_of(call: Call) -> list[str]:
    """The opcodes in a helper's inline assembly."""
    statements = re.findall(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)', call.helper.source)
    return [opcode for text in statements for opcode in _opcodes("".join(re.findall(r'"([^"]*)"', text)))]


def calls_in(block: Block) -> Iterator[Call]:
    nodes = (node for stmt in walk(block) for expr in stmt.expressions() for node in expr.walk())
    return (node for node in nodes if isinstance(node, Call))


def shared_widths(ptx: str) -> dict[tuple[str, int, str], set[int]]:
    """The bytes of the loads and stores of shared memory, by file, line, and "read" or "write"."""
    widths: dict[tuple[str, int, str], set[int]] = {}
    for text, place in source_lines(ptx):
        if place and (match := re.search(r"\b(ld|st)\.shared(?:\.v(\d))?\.[a-z]+(\d+)", text)):
            mode = "read" if match[1] == "ld" else "write"
            widths.setdefault((*place, mode), set()).add(int(match[2] or 1) * int(match[3]) // 8)
    return widths


def source_lines(ptx: str) -> list[tuple[str, tuple[str, int] | None]]:
    """PTX without its line information, each line with the outermost file and line that it was inlined from."""
    escaped = re.findall(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', ptx, re.MULTILINE)
    files = {
        n: name.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace") for n, name in escaped
    }
    outermost: dict[tuple[str, ...], tuple[str, int]] = {}
    lines: list[tuple[str, tuple[str, int] | None]] = []
    current = None
    for line in re.split(r"^\s*\.(?:file|section)\b", ptx, maxsplit=1, flags=re.MULTILINE)[0].splitlines():
        if line.lstrip().startswith(".loc\t") or line.lstrip().startswith(".loc "):
            own, *caller = re.findall(r"(\d+) (\d+) (\d+)", line)
            place = caller[0] if caller else own
            current = (files.get(place[0], ""), int(place[1]))
            outermost[own] = current = outermost.get(place, current) if caller else current
        elif line.strip() and "inline asm" not in line:
            current = current if line[0].isspace() or line[0] in "$ {" else None
            lines.append((line.expandtabs(4), current))
    return lines
