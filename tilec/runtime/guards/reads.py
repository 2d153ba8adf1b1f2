"""What a function can read besides its arguments, going by its bytecode and its annotations."""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from tilec.frontend import texts
from tilec.frontend.source import annotations_in

_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_OF_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_OF_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PADDING = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP")
_PROBES = ("getattr", "hasattr")
_LISTINGS = ("vars", "dir")
_OPEN_ATTRIBUTES = ("__dict__", "__getattribute__")
_GETTERS = ("attrgetter", "methodcaller", "getmembers", "getattr_static")

Scope = Literal["global", "cell", "first", "local"]  # "first" is the first parameter, which in a method is `self`


class Opening(IntEnum):
    """Which attributes of an object may be read without being named."""

    NONE = 0
    DATA = 1  # as by `vars`
    ALL = 2  # its methods too, as by `getattr` with a computed name


class Step(NamedTuple):
    kind: Literal["attribute", "item", "call"]  # a call has a constant as its first argument
    key: Any


class Path(NamedTuple):
    """A name, and what is taken from it at once, as in `config.sizes["rows"]`."""

    scope: Scope
    root: str
    steps: tuple[Step, ...]
    opening: Opening = Opening.NONE  # of the result


class _Instruction(NamedTuple):
    opname: str
    argval: Any
    is_joined: bool  # a jump leads here too, as to the attribute in `(given or default).rows`


@dataclass
class Reads:
    paths: dict[Path, None] = field(default_factory=dict)  # from globals and cells
    attributes: set[str] = field(default_factory=set)  # taken from objects that no path shows
    probed: set[str] = field(default_factory=set)  # attributes whose absence is no error
    imports: list[tuple[str, int]] = field(default_factory=list)  # each with its number of leading dots
    opens_first: Opening = Opening.NONE
    opens_any: Opening = Opening.NONE  # of objects that no path shows
    opens_globals: bool = False

    def open_any(self, opening: Opening) -> None:
        self.opens_any = max(self.opens_any, opening)


_known = texts.ByCode[Reads]()


def reads_of(function: FunctionType) -> Reads:
    """With those of the functions that it defines."""
    code = function.__code__
    if (reads := _known.get(code)) is None:
        reads = Reads()
        _scan(code, reads, dict.fromkeys(code.co_freevars, "cell"), code.co_varnames[: min(code.co_argcount, 1)])
        _scan_annotations(function, reads)
        _known.setdefault(code, reads)
    return reads


def _scan_annotations(function: FunctionType, reads: Reads) -> None:
    """Tracing evaluates annotations that Python leaves out of the code."""
    code = function.__code__
    origin = texts.origin_of(code, function.__globals__)
    if not origin or not (found := origin.text.definitions.get((code.co_name, origin.first_line))):
        return
    for statement in found[0].body:
        for annotation in annotations_in(statement):
            scopes: dict[str, Scope] = dict.fromkeys(code.co_freevars, "cell")
            for inner in texts.nested_codes(code):
                lines = [line + origin.first_line - code.co_firstlineno for *_, line in inner.co_lines() if line]
                if inner is code or (lines and min(lines) <= annotation.lineno <= max(lines)):
                    scopes |= dict.fromkeys((*inner.co_varnames, *inner.co_cellvars), "local")
            expression = ast.Expression(ast.copy_location(ast.Tuple([annotation], ast.Load()), annotation))
            _scan(compile(expression, code.co_filename, "eval", dont_inherit=True), reads, scopes, ())


def _scan(code: CodeType, reads: Reads, outer: dict[str, Scope], first: Sequence[str]) -> None:
    """`outer` has the names of the functions around this code."""
    own = {*code.co_varnames, *code.co_cellvars} - {*code.co_freevars}
    scopes: dict[str, Scope] = {**outer, **dict.fromkeys(own, "local"), **dict.fromkeys(first, "first")}
    instructions = _instructions(code)
    seen: set[str] = set()
    at = 0
    while at < len(instructions):
        instruction = instructions[at]
        path, after = _path_at(instructions, at, scopes)
        if path is not None:
            if path.scope == "global" and path.root in (*_PROBES, *_LISTINGS) and not path.steps:
                path, after = _reflection_at(instructions, after, scopes, path.root, reads)
            if path is not None:
                _add(path, reads, seen)
        elif instruction.opname in (*_OF_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            owner: Scope = "first" if first and "super" in code.co_names else "local"
            _add(Path(owner, "", (Step("attribute", instruction.argval),)), reads, seen)
        elif instruction.opname == "IMPORT_NAME":
            reads.imports.append((instruction.argval, instructions[at - 2].argval))
        elif instruction.opname == "MATCH_CLASS":
            reads.open_any(Opening.DATA)
        at = after
    if "AttributeError" in code.co_names:
        reads.probed |= seen
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, reads, scopes, ())
        elif isinstance(constant, str) and "format" in code.co_names:
            reads.attributes.update(re.findall(r"\.(\w+)", constant))


def _instructions(code: CodeType) -> list[_Instruction]:
    kept, is_joined = [], False
    for each in dis.get_instructions(code):
        is_joined |= each.is_jump_target
        if each.opname not in _PADDING:
            opname = "BINARY_SUBSCR" if each.opname == "BINARY_OP" and each.argrepr == "[]" else each.opname
            kept.append(_Instruction(opname, each.argval, is_joined))
            is_joined = False
    return kept


def _add(path: Path, reads: Reads, seen: set[str]) -> None:
    for length, step in enumerate(path.steps):
        if step.kind == "attribute" and step.key in _OPEN_ATTRIBUTES:
            path = Path(path.scope, path.root, path.steps[:length], Opening.DATA)
            break
    names = attributes_in(path.steps)
    seen |= names
    if path.root in _GETTERS or not names.isdisjoint(_GETTERS):
        reads.open_any(Opening.ALL)
    if path.scope in ("global", "cell"):
        reads.paths[path] = None
        reads.opens_globals |= path.root in ("globals", "eval", "exec")
        return
    reads.attributes |= names
    if path.scope == "first" and not path.steps:
        reads.opens_first = max(reads.opens_first, path.opening)
    else:
        reads.open_any(path.opening)


def attributes_in(steps: Sequence[Step]) -> Set[str]:
    return {step.key for step in steps if step.kind == "attribute"}


def _path_at(instructions: list[_Instruction], at: int, scopes: dict[str, Scope]) -> tuple[Path | None, int]:
    """The path that starts here, if one does, and where the next may start."""
    opname, root = instructions[at].opname, instructions[at].argval
    scope: Scope
    if opname == "LOAD_GLOBAL":
        scope = "global"
    elif opname in (*_OF_GLOBALS, *_OF_CELLS):
        scope = scopes.get(root, "global" if opname in _OF_GLOBALS else "local")
    elif opname.startswith("LOAD_FAST") and isinstance(root, str):
        scope = scopes.get(root, "local")
    else:
        return None, at + 1
    steps: list[Step] = []
    at += 1
    while True:
        if (this := instructions[at]).is_joined:
            return Path(scope, root, tuple(steps)), at
        if this.opname in _OF_ATTRIBUTES:
            steps.append(Step("attribute", this.argval))
            at += 1
        elif this.opname in _OF_CONSTANTS and instructions[at + 1].opname == "BINARY_SUBSCR":
            steps.append(Step("item", this.argval))
            at += 2
        else:
            if _is_whole_argument(instructions, at, 1):
                steps.append(Step("call", this.argval))
            return Path(scope, root, tuple(steps)), at


def _is_whole_argument(instructions: list[_Instruction], at: int, position: int) -> bool:
    """Whether a constant here is a call's last argument, or the last before a constant or a name."""
    if instructions[at].opname not in _OF_CONSTANTS or not isinstance(instructions[at].argval, str | int):
        return False
    following = instructions[at + 1]
    if following.opname in (*_OF_CONSTANTS, *_OF_GLOBALS, "LOAD_DEREF", "LOAD_FAST"):
        following, position = instructions[at + 2], position + 1
    return following.opname == "CALL" and following.argval == position


def _reflection_at(
    instructions: list[_Instruction], at: int, scopes: dict[str, Scope], builtin: str, reads: Reads
) -> tuple[Path | None, int]:
    """The path that a call of `getattr` or its like takes, given where its arguments start."""
    path, after = _path_at(instructions, at, scopes)
    opening = Opening.ALL if builtin in _PROBES else Opening.DATA
    if path is None:
        reads.open_any(opening)
        return None, at
    following = instructions[after]
    if builtin in _PROBES and _is_whole_argument(instructions, after, 2):
        reads.probed.add(following.argval)
        return path._replace(steps=(*path.steps, Step("attribute", following.argval))), after + 1
    # Unless the call follows at once, or after one name, the path may be only the start of the first argument.
    is_single = builtin in _PROBES and _path_at(instructions, after, scopes)[0] is not None
    call = instructions[after + 1] if is_single else following
    is_whole = call.opname == "CALL" and call.argval == (2 if is_single else 1) and (is_single or builtin in _LISTINGS)
    if not is_whole:
        reads.open_any(opening)
    return path._replace(opening=opening), after
