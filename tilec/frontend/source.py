"""Finds a function's source, and the values of the names that it mentions."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from tilec.errors import Loc, ProgramError
from tilec.frontend.diagnostics import error


class Definition:
    """A function as it was written. Make one while the scope that defines the function is still running."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise error(f"a tile program must be a function written with `def`, not {function!r}")
        self.function = function
        code = function.__code__
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        found = _definitions(text).get((code.co_name, code.co_firstlineno))
        if found is None:
            raise ProgramError(
                f"the source of `{code.co_name}` cannot be read",
                Loc(code.co_filename, code.co_firstlineno),
                "Write it with `def`, in a file or a notebook cell. If its file has changed, import it again.",
            )
        self.node, self.class_name = found
        self.loc = Loc(code.co_filename, self.node.lineno)
        self.annotation_scope = _enclosing_values(code, _annotation_names(self.node))

    def annotation(self, parameter: str) -> Any:
        """A parameter's annotation in the signature, evaluated; None if it has none."""
        annotation = self.function.__annotations__.get(parameter)
        if not isinstance(annotation, str) or type(annotation) is not str:  # an element type is a str too
            return annotation
        line = next(arg.lineno for arg in parameters(self.node) if arg.arg == parameter)
        code = compile("\n" * (line - 1) + f"({annotation})", self.loc.file, "eval")
        return eval(code, {**self.function.__globals__, **self.annotation_scope})


def parameters(node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    """In the order of the signature."""
    args = node.args
    return [arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg]


def last_name(node: ast.AST) -> str:
    """`Kernel`, of `T.Kernel` and of `T.Kernel(...)`."""
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, str | None]]:
    """A file's functions by name and first line, each with the class whose private names it sees."""
    found = {}

    def search(node: ast.AST, class_name: str | None) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef):
                first_line = child.decorator_list[0].lineno if child.decorator_list else child.lineno
                found[child.name, first_line] = child, class_name
            if not isinstance(child, ast.expr):
                search(child, child.name if isinstance(child, ast.ClassDef) else class_name)

    try:
        search(ast.parse(text), None)
    except SyntaxError:
        return {}
    return found


@functools.lru_cache(maxsize=256)
def _annotation_names(node: ast.FunctionDef) -> frozenset[str]:
    names = set()
    pending = [part.annotation for part in ast.walk(node) if isinstance(part, ast.arg | ast.AnnAssign)]
    for annotation in filter(None, pending):
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            try:
                annotation = ast.parse(annotation.value, mode="eval").body
            except SyntaxError:
                continue
        names |= {part.id for part in ast.walk(annotation) if isinstance(part, ast.Name)}
    return frozenset(names)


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
