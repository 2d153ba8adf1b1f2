"""Finds the text that a function was compiled from, which its file may have lost since.

A file is read when it imports the language or defines a program. A text counts only if it compiles to the same code.
"""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import inspect
import linecache
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.machinery import BuiltinImporter, ModuleSpec, SourceFileLoader
from types import CodeType, FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from tilec import errors
from tilec.errors import Loc

Value = TypeVar("Value")

# These differ with how the code came to be compiled: as a file or a notebook's statement, by this release or another.
_INCIDENTAL = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "GET_ITER", "NOT_TAKEN")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}
_PLAIN_LOADERS = (None, BuiltinImporter, SourceFileLoader)


class ByCode(Generic[Value]):
    """A table by code object, for as long as that lives. Equal ones may come from different texts."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, Value]] = {}

    def get(self, code: CodeType) -> Value | None:
        entry = self._entries.get(id(code))
        return entry[1] if entry else None

    def setdefault(self, code: CodeType, value: Value) -> Value:
        entries, key = self._entries, id(code)
        return entries.setdefault(key, (weakref.ref(code, lambda _: entries.pop(key, None)), value))[1]


class Text:
    """A file, or a notebook's cell, as it was at one time."""

    def __init__(self, file: str, lines: list[str]) -> None:
        self.file, self.lines = file, lines
        self._compiled: dict[int, list[CodeType]] = {}

    def loc(self, line: int, caller: Loc | None = None) -> Loc:
        errors.held_lines[self.file] = self.lines
        return Loc(self.file, line, caller)

    @functools.cached_property
    def definitions(self) -> dict[tuple[str, int], tuple[ast.FunctionDef, str | None]]:
        """Its functions by name and first line, each with the class whose private names it sees."""
        found = {}

        def search(node: ast.AST, class_name: str | None) -> None:
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.FunctionDef):
                    first_line = child.decorator_list[0].lineno if child.decorator_list else child.lineno
                    found[child.name, first_line] = child, class_name
                if not isinstance(child, ast.expr):
                    search(child, child.name if isinstance(child, ast.ClassDef) else class_name)

        try:
            search(ast.parse("".join(self.lines), self.file), None)
        except (SyntaxError, ValueError):
            return {}
        return found

    def twin_of(self, code: CodeType) -> CodeType | None:
        """The nearest function in this text that does the same."""
        flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        if flags not in self._compiled:
            try:
                module = compile("".join(self.lines), self.file, "exec", flags, dont_inherit=True)
                self._compiled[flags] = list(nested_codes(module))
            except (SyntaxError, ValueError):
                self._compiled[flags] = []
        namesakes = [other for other in self._compiled[flags] if other.co_name == code.co_name]
        namesakes.sort(key=lambda other: abs(other.co_firstlineno - code.co_firstlineno))
        return next((other for other in namesakes if other == code or _meaning(other) == _meaning(code)), None)


class Origin(NamedTuple):
    text: Text
    first_line: int  # of the function in that text
    has_same_lines: bool  # so that the line numbers of its frames hold in that text


_texts: defaultdict[str, weakref.WeakSet[Text]] = defaultdict(weakref.WeakSet)  # by file
_read_for = ByCode[Text]()
_origins = ByCode[Origin]()
_lost = ByCode[bool]()  # no text has their lines


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of all the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _meaning(code: CodeType) -> object:
    """The code, without its positions in the file."""
    instructions = list(dis.get_instructions(code))
    places: dict[int, int] = {}
    steps: list[dis.Instruction] = []
    for instruction in instructions:
        places[instruction.offset] = len(steps)
        if instruction.opname not in _INCIDENTAL:
            steps.append(instruction)

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return places[step.argval]
        return _constant(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)

    parameters = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return parameters, stars, [(_SYNONYMS.get(step.opname, step.opname), operand(step)) for step in steps]


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _meaning(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)  # 1 is not 1.0


def _read(file: str, namespace: Mapping[str, Any]) -> Text | None:
    entry = linecache.cache.get(file, ())
    if len(entry) > 1 and entry[1] is not None:  # from a file, which may change within one tick of its clock
        linecache.cache.pop(file, None)
    if not (lines := linecache.getlines(file, dict(namespace))):
        return None
    text = next((text for text in list(_texts[file]) if text.lines == lines), None) or Text(file, lines)
    _texts[file].add(text)
    return text


def remember(frame: FrameType) -> None:
    """Keeps the present text of the frame's file for all the functions that the frame defines."""
    if _read_for.get(frame.f_code) is None and (text := _read(frame.f_code.co_filename, frame.f_globals)):
        for code in nested_codes(frame.f_code):
            _read_for.setdefault(code, text)


def adopt(code: CodeType, text: Text) -> None:
    """Says that this code is what tilec made of a part of that text."""
    if _origins.get(code) is None:
        for each in nested_codes(code):
            _origins.setdefault(each, Origin(text, each.co_firstlineno, True))


def origin_of(code: CodeType, namespace: Mapping[str, Any]) -> Origin | None:
    """`namespace` is the function's globals."""
    if origin := _origins.get(code):
        return origin
    loader = namespace.get("__loader__")
    # An import hook, such as pytest's, changes the code. A notebook compiles a cell in pieces.
    is_checkable = (loader in _PLAIN_LOADERS or type(loader) in _PLAIN_LOADERS) and code.co_name != "<module>"
    for text in _candidates(code, namespace):
        if not is_checkable:
            origin = Origin(text, code.co_firstlineno, True)
        elif twin := text.twin_of(code):
            origin = Origin(text, twin.co_firstlineno, _lines_of(twin) == _lines_of(code))
        else:
            continue
        for each in nested_codes(code):
            _read_for.setdefault(each, text)
        return _origins.setdefault(code, origin)
    return None


def _candidates(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[Text]:
    """The earliest text comes first: annotations in a function's body leave no mark in its code."""
    if text := _read_for.get(code):
        yield text
    if text := _read(code.co_filename, namespace):
        yield text
    yield from list(_texts[code.co_filename])


def _lines_of(code: CodeType) -> set[int | None]:
    return {line for _, _, line in code.co_lines()}


def frame_loc(frame: FrameType, line: int, caller: Loc | None) -> Loc:
    """It quotes no line rather than one that the frame does not run."""
    code = frame.f_code
    origin = None if _lost.get(code) else origin_of(code, frame.f_globals)
    if origin is not None and origin.has_same_lines:
        return origin.text.loc(line, caller)
    _lost.setdefault(code, True)
    return Loc(code.co_filename, line, caller, "")


class _WatchedSpec(ModuleSpec):
    """Python asks a module's spec for `_initializing` at every `import` of it, also when it is loaded already."""

    @property
    def _initializing(self) -> bool:
        _remember_importer()
        return bool(vars(self).get("_initializing"))

    @_initializing.setter
    def _initializing(self, value: bool) -> None:
        vars(self)["_initializing"] = value


def _remember_importer() -> None:
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals is globals() or frame.f_code.co_filename.startswith("<frozen")):
        frame = frame.f_back
    if frame is not None:
        remember(frame)


def watch_importers(*names: str) -> None:
    """Reads each file as it imports one of these modules, since no other code of tilec's need run before it changes."""
    for name in names:
        sys.modules[name].__spec__.__class__ = _WatchedSpec
    for frame, _ in traceback.walk_stack(inspect.currentframe()):  # those that are importing them now
        if frame.f_code.co_name == "<module>":
            remember(frame)
