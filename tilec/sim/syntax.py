"""Reads PTX text into functions, scopes and instructions, and follows `.loc` back to the source lines."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from tilec.errors import Loc, lines_of
from tilec.sim.faults import UnsupportedError

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"pred": 1, "b128": 128, "u16x2": 32, "s16x2": 32},
    **{"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "tf32": 32, "f32": 32, "f32x2": 64, "f64": 64},
    **{"e4m3": 8, "e5m2": 8, "e4m3x2": 16, "e5m2x2": 16, "e2m1x2": 8, "ue8m0x2": 16},
    **{"e2m3x2": 16, "e3m2x2": 16},
}


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or a tensor's `[base, {coordinates}]`."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


Operand = str | tuple[str, ...] | Address


@dataclass(eq=False, slots=True)
class Variable:
    """Anything declared in a state space. `nbytes` is 0 for an array of open size."""

    name: str
    space: str
    type: str
    nbytes: int
    align: int
    initial: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Label:
    """A place in a function's body, or the table of a `brx.idx`."""

    targets: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Scope:
    parent: Scope | None = None
    names: dict[str, Variable | Label] = field(default_factory=dict)
    register_ranges: dict[str, str] = field(default_factory=dict)

    def find(self, name: str) -> Variable | Label | None:
        found = self.names.get(name)
        if found is None and (kind := self.register_ranges.get(name.rstrip("0123456789"))):
            found = self.names[name] = Variable(name, "reg", kind, TYPE_BITS[kind] // 8, 1)
        return self.parent.find(name) if found is None and self.parent else found


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    scope: Scope
    loc: Loc | None
    ptx_line: int
    used_bytes: int | None = None  # of a load that nvcc has widened, a bit for each byte that the program asked for

    def __str__(self) -> str:
        return f"`{self.opcode}` (PTX line {self.ptx_line})"


@dataclass(eq=False, slots=True)
class Function:
    name: str
    is_entry: bool
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    body: list[Instruction | Label] = field(default_factory=list)


_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.S)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"((?:[^"\\]|\\.)*)"', re.M)
_STATEMENT = re.compile(
    r"""\s*(?:
      (?P<loc>\.loc\s[^\n]*)
    | (?P<open>\{) | (?P<close>\})
    | (?P<table>[\w$]+)\s*:\s*\.branchtargets(?P<targets>[^;]*);
    | (?P<label>[\w$%]+)\s*:(?!:)
    | (?:@(?P<guard>!?\s*[\w$%]+)\s+)?(?P<opcode>[a-z]\w*(?:\s*\.[\w:]+)*)(?P<operands>[^;]*);
    | \.pragma\s*"used_bytes_mask\s+(?P<used>\w+)"\s*;
    | (?P<skip>\.(?:version|target|address_size|file)\s[^\n]* | \.section\s[^{]*\{[^}]*\} | \.pragma[^;]*; | ;)
    | (?:\.(?:visible|extern|weak)\s+)*\.(?P<kind>entry|func)\b(?P<header>[^{;]*)(?P<body>[{;])
    | (?P<declaration>\.[^;]*);
    )""",
    re.X,
)
_HEADER = re.compile(r"\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$%]+)\s*(?:\((?P<parameters>[^)]*)\))?(.*)", re.S)
_DECLARATION = re.compile(r"\s*((?:\.[\w:]+(?:\s+\d+\b|\([^)]*\))?\s*)+)([^=]*)(?:=(.*))?", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_ADDRESS = re.compile(r"([^+,-]+)(?:\+?(-?\w+))?(?:,\{?([^}]*)\}?)?")
_SPACES = ("reg", "param", "local", "shared", "global", "const")


def integer_literal(text: str) -> int:
    if text[0] == "~":
        return ~integer_literal(text[1:])
    text = text.rstrip("U")
    digits = text.lstrip("-")
    return int(text, 8 if len(digits) > 1 and digits[0] == "0" and digits.isdigit() else 0)


def read_functions(ptx: str) -> dict[str, Function]:
    """The functions that `ptx` defines, by name."""
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx).rstrip()
    lines = _SourceLines({int(number): name for number, name in _FILE.findall(text)})
    functions: dict[str, Function] = {}
    scope, body = Scope(), list[Instruction | Label]()
    position, counted, line = 0, 0, 1
    used_bytes = None
    while position < len(text):
        match = _STATEMENT.match(text, position)
        if match is None:
            raise UnsupportedError(f"cannot read this as PTX: {text[position:].strip().splitlines()[0][:100]!r}")
        position = match.end()
        if opcode := match["opcode"]:
            line += text.count("\n", counted, match.start("opcode"))
            counted = match.start("opcode")
            operands = tuple(map(_operand, _OPERAND.findall(match["operands"])))
            guard = match["guard"] and match["guard"].replace(" ", "")
            body.append(Instruction("".join(opcode.split()), operands, guard, scope, lines.current, line, used_bytes))
            used_bytes = None
        elif match["used"]:
            used_bytes = integer_literal(match["used"])
        elif match["loc"]:
            lines.advance(match["loc"])
        elif match["open"]:
            scope = Scope(scope)
        elif match["close"]:
            scope = scope.parent or scope
        elif match["table"]:
            scope.names[match["table"]] = Label(tuple(match["targets"].replace(",", " ").split()))
        elif match["label"]:
            label = scope.names[match["label"]] = Label()
            body.append(label)
        elif match["declaration"]:
            _declare(match["declaration"], scope)
        elif match["body"] == "{":
            scope, lines.current = Scope(scope), None
            function = _function(match["header"], match["kind"] == "entry", scope)
            functions[function.name], body = function, function.body
    return functions


def _operand(text: str) -> Operand:
    text = "".join(text.split())
    if text[0] in "{(":
        return tuple(filter(None, text[1:-1].split(",")))
    if text[0] != "[":
        return text
    match = _ADDRESS.fullmatch(text[1:-1])
    if match is None:
        raise UnsupportedError(f"cannot read the address {text}")
    return Address(match[1], integer_literal(match[2] or "0"), tuple(match[3].split(",")) if match[3] else ())


def _function(header: str, is_entry: bool, scope: Scope) -> Function:
    match = _HEADER.match(header)
    if match is None:
        raise UnsupportedError(f"cannot read the function header {header.strip()!r}")
    parameters, results = (
        [variable for part in (match[group] or "").split(",") if part.strip() for variable in _declare(part, scope)]
        for group in ("parameters", "results")
    )
    directives = {
        name: tuple(map(int, numbers.replace(",", " ").split()))
        for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match[4])
    }
    return Function(match["name"], is_entry, parameters, results, directives)


def _declare(text: str, scope: Scope) -> list[Variable]:
    match = _DECLARATION.match(text)
    words = re.findall(r"\w+", match[1]) if match else []
    space = next((word for word in words if word in _SPACES), None)
    kind = next((word for word in words if word in TYPE_BITS), None)
    if match is None or space is None or kind is None or (space == "reg" and {"v2", "v4"} & set(words)):
        raise UnsupportedError(f"the simulator does not know the declaration `{' '.join(text.split())[:100]}`")
    size = TYPE_BITS[kind] // 8 * (4 if "v4" in words else 2 if "v2" in words else 1)
    # After `.ptr`, an alignment is that of what the parameter points to.
    align = int(words[words.index("align") + 1]) if "align" in words and "ptr" not in words else size
    initial = tuple(re.findall(r"[^\s{},]+", match[3] or ""))
    variables = []
    for declarator in "".join(match[2].split()).split(","):
        if "<" in declarator:
            scope.register_ranges[declarator.partition("<")[0]] = kind
            continue
        name, nbytes = declarator.partition("[")[0], size
        for extent in re.findall(r"\[(\d*)\]", declarator):
            nbytes *= int(extent or len(initial))
        variable = scope.names[name] = Variable(name, space, kind, nbytes, align, initial)
        variables.append(variable)
    return variables


class _SourceLines:
    """Follows `.loc`. An entry names only its caller, whose own callers are in the latest entry for that place."""

    def __init__(self, files: dict[int, str]) -> None:
        self.files = files
        self.chains: dict[tuple[int, ...], Loc] = {}
        self.current: Loc | None = None
        self._is_readable: dict[str, bool] = {}

    def advance(self, directive: str) -> None:
        place = tuple(map(int, directive.partition(",")[0].split()[1:4]))
        caller = None
        if inlined_at := tuple(map(int, directive.partition("inlined_at")[2].split())):
            caller = self.chains.get(inlined_at) or self._loc(inlined_at, None)
        loc = self.chains[place] = self._loc(place, caller)
        if loc.line:
            self.current = _python_frames(loc) or loc

    def _loc(self, place: tuple[int, ...], caller: Loc | None) -> Loc:
        file = self.files.get(place[0], "<ptx>")
        if file not in self._is_readable:  # the search for a file that is not there is slow, and nothing else remembers
            self._is_readable[file] = bool(lines_of(file))
        return Loc(file, place[1], caller) if self._is_readable[file] else Loc(file, place[1], caller, text="")


def _python_frames(loc: Loc | None) -> Loc | None:
    """The call chain without the CUDA helpers, which the user did not write."""
    if loc is None:
        return None
    caller = _python_frames(loc.caller)
    if loc.file.endswith((".cu", ".cuh", ".h", ".hpp")) or not loc.line:
        return caller
    if caller and (caller.file, caller.line) == (loc.file, loc.line):
        return caller
    return Loc(loc.file, loc.line, caller, loc.text)
