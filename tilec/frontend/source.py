"""Finds a function's source, and the values of the names that it mentions."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from tilec.errors import Loc, ProgramError
from tilec.frontend import texts
from tilec.frontend.diagnostics import error


class Definition:
    """A function as it was written. Make one while the scope that defines the function is still running."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise error(f"a tile program must be a function written with `def`, not {function!r}")
        self.function = function
        self._parts, code = parts_of(function), function.__code__
        _remember_definers(code)
        origin = texts.origin_of(code, function.__globals__)
        found = origin and origin.text.definitions.get((code.co_name, origin.first_line))
        if not origin or not found:
            raise ProgramError(
                f"the source of `{code.co_name}` cannot be read, or has changed since Python compiled it",
                Loc(code.co_filename, code.co_firstlineno, None, ""),
                "Write it with `def`, in a file or a notebook cell. If its file has changed, import it again.",
            )
        self.text = origin.text
        self.node, self.class_name = found
        self.loc = self.text.loc(self.node.lineno)
        self.annotation_scope = _enclosing_values(code, _annotation_names(self.node))

    @property
    def is_outdated(self) -> bool:
        """Whether the function has been given other code or defaults, as by a notebook's autoreload."""
        return not are_same(self._parts, parts_of(self.function))

    def annotation(self, parameter: str) -> Any:
        """A parameter's annotation in the signature, evaluated; None if it has none."""
        annotation = self.function.__annotations__.get(parameter)
        if not isinstance(annotation, str) or type(annotation) is not str:  # an element type is a str too
            return annotation
        line = next(arg.lineno for arg in parameters(self.node) if arg.arg == parameter)
        code = compile("\n" * (line - 1) + f"({annotation})", self.loc.file, "eval")
        return eval(code, {**self.function.__globals__, **self.annotation_scope})


def parts_of(function: FunctionType) -> tuple[object, ...]:
    return function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()


def are_same(these: Collection[object], those: Collection[object]) -> bool:
    """Whether they hold the very same objects."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


def parameters(node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    """In the order of the signature."""
    args = node.args
    return [arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg]


def last_name(node: ast.AST) -> str:
    """`Kernel`, of `T.Kernel` and of `T.Kernel(...)`."""
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _remember_definers(code: CodeType) -> None:
    """Their other functions may be traced only after the file has changed."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename == code.co_filename:
            texts.remember(frame)
        frame = frame.f_back


def annotations_in(node: ast.AST) -> Iterator[ast.expr]:
    """Those of all parameters and variables in it. One that is written as a string is parsed."""
    for part in ast.walk(node):
        if not isinstance(part, ast.arg | ast.AnnAssign) or (annotation := part.annotation) is None:
            continue
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            with contextlib.suppress(SyntaxError):
                yield ast.increment_lineno(ast.parse(annotation.value, mode="eval").body, annotation.lineno - 1)
        else:
            yield annotation


@functools.lru_cache(maxsize=256)
def _annotation_names(node: ast.FunctionDef) -> frozenset[str]:
    parts = (part for annotation in annotations_in(node) for part in ast.walk(annotation))
    return frozenset(part.id for part in parts if isinstance(part, ast.Name))


def _enclosing_values(code: CodeType, names: frozenset[str]) -> dict[str, Any]:
    """Python makes no closure for a name that only a postponed annotation uses, so look in the defining frames."""
    values: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            if (local := frame.f_locals) is not frame.f_globals:
                values = {name: local[name] for name in names if name in local} | values
            code = frame.f_code
        frame = frame.f_back
    return values
