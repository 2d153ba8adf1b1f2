"""Who may change a program's float arithmetic: tilec fuses products, and tilec or nvcc approximates under fast math."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilec.backends.contraction import contract
from tilec.backends.cuda.functions import approximation
from tilec.backends.lowering import Lowered
from tilec.dtypes import float32
from tilec.ir.exact import is_exact
from tilec.ir.expr import Const, Expr, Op, cast, const, is_op, op
from tilec.ir.program import Program
from tilec.ir.stmt import transform, walk
from tilec.options import Options

_FAST_MATH = ("--use_fast_math", "-use_fast_math")
_LOG2 = {"exp": math.log2(math.e), "exp10": math.log2(10), "log": math.log(2), "log10": math.log10(2)}


@dataclass(frozen=True)
class FloatRules:
    flags: tuple[str, ...]  # for nvcc, with the user's
    fast_math: bool
    fuses: bool

    @staticmethod
    def of(program: Program, options: Options) -> FloatRules:
        """nvcc's fast math knows no exceptions, so a program with exact operations goes without it."""
        fast_math = options.fast_math or any(flag in _FAST_MATH for flag in options.compile_flags)
        flags, fuses = _without_fmad([flag for flag in options.compile_flags if flag not in _FAST_MATH])
        by_nvcc = ("--use_fast_math",) if fast_math and not _has_exact_operations(program) else ()
        return FloatRules((*by_nvcc, "--fmad=false", *flags), fast_math, fuses)

    def apply(self, lowered: Lowered) -> Lowered:
        body = lowered.body
        if self.fast_math and "--use_fast_math" not in self.flags:
            body = transform(body, lambda stmt: (stmt.map_operands(lambda expr: expr.rewrite(_approximated)),))
        return replace(lowered, body=contract(body, self.fast_math) if self.fuses else body)


def _without_fmad(flags: list[str]) -> tuple[list[str], bool]:
    """The other flags, and whether products may be fused. What follows `-Xptxas` is not nvcc's own flag."""
    kept: list[str] = []
    fuses = True
    remaining = iter(flags)
    for flag in remaining:
        name, _, value = flag.partition("=")
        if name in ("-fmad", "--fmad") and kept[-1:] not in (["-Xptxas"], ["--ptxas-options"]):
            fuses = (value or next(remaining, "")) != "false"
        else:
            kept.append(flag)
    return kept, fuses


def _has_exact_operations(program: Program) -> bool:
    """The other "ieee_" functions are single instructions, which are written in PTX and so escape nvcc."""
    expressions = (expr for kernel in program.kernels for stmt in walk(kernel.body) for expr in stmt.expressions())
    return any(is_exact(node) or is_op(node, "ieee_rsqrt") for expr in expressions for node in expr.walk())


def _approximated(node: Expr) -> Expr:
    """What nvcc's fast math would make of an operation."""
    if not isinstance(node, Op) or node.mode or not node.dtype.is_float or node.dtype.bits > 32:
        return node
    result = _approximation(node.name, *(cast(arg, float32) for arg in node.args))
    return node if result is None else cast(result, node.dtype)


def _approximation(name: str, x: Expr, *more: Expr) -> Expr | None:
    match name:
        case "div":
            (y,) = more
            return x * (const(1 / y.value, float32) if isinstance(y, Const) and y.value else op("fast_rcp", y))
        case "exp" | "exp10":
            return op("fast_exp2", x * _LOG2[name])
        case "log" | "log10":
            return approximation("log2")(x, dtype=float32) * _LOG2[name]
        case "sigmoid":
            return op("fast_rcp", 1 + op("fast_exp2", x * -_LOG2["exp"]))
        case "exp2" | "log2" | "sqrt" | "rsqrt" | "tanh":
            return approximation(name)(x, dtype=float32)
        case "sin" | "cos" | "tan":
            return op(f"fast_{name}", x)
    return None
