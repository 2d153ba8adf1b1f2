"""Calls of device functions: the only nodes that lowering adds to the IR."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tilec.dtypes import DType, int32
from tilec.errors import Loc
from tilec.ir.expr import INF, Expr, Load, Operand, address_of, as_expr
from tilec.ir.stmt import Stmt


@dataclass(frozen=True, slots=True)
class Helper:
    """A function or type that the emitted file defines if it is used. One with no source is built into nvcc."""

    name: str
    source: str = ""
    needs: tuple[Helper, ...] = ()

    def __call__(self, *args: Operand | Load, dtype: DType = int32, template: object = None) -> Call:
        return Call(self, "" if template is None else f"<{template}>", tuple(map(as_expr, args)), dtype)


def helper(source: str, *needs: Helper) -> Helper:
    """Takes its name from the first function that `source` defines, or else from its struct."""
    source = textwrap.dedent(source).strip()
    name = re.search(r"DEVICE [^(]*?(\w+)\(", source) or re.search(r"struct (?:alignas\(\d+\) )?(\w+)", source)
    assert name, source
    return Helper(name[1], source, needs)


class Call(Expr):
    __slots__ = ("helper", "template")

    def __init__(self, helper: Helper, template: str, args: tuple[Expr, ...], dtype: DType) -> None:
        super().__init__((helper.name, helper.source, template), dtype, args, -INF, INF, 1)
        self.helper, self.template = helper, template

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Call(self.helper, self.template, tuple(args), self.dtype)

    def __repr__(self) -> str:
        return f"{self.helper.name}{self.template}({', '.join(map(repr, self.args))})"


@dataclass(frozen=True, eq=False)
class Evaluate(Stmt):
    call: Expr


@dataclass(frozen=True, eq=False)
class Comment(Stmt):
    """Heads the code of a source line: the line itself, and then `note`."""

    note: str = ""


def is_pure(expr: Expr) -> bool:
    """Whether it is a function of its variables alone."""
    return not expr.reads_memory and not any(isinstance(node, Call) for node in expr.walk())


def run(call: Expr, loc: Loc) -> Evaluate:
    return Evaluate(call, loc=loc)


UNSWIZZLED = "unswizzled"


def pointer(element: Load) -> Expr:
    return address_of(element)


def engine_pointer(element: Load) -> Expr:
    """Where TMA or a descriptor finds an element: the hardware applies the swizzle itself."""
    return address_of(element, UNSWIZZLED)
