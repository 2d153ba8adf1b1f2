"""Prints scalar expressions, with only the parentheses that a reader or C++ needs."""

from __future__ import annotations

from collections.abc import Callable

from tilec import dtypes as t
from tilec.backends.addresses import offset_of
from tilec.backends.calls import UNSWIZZLED, Call, Helper
from tilec.backends.cuda.conversions import spelled_out
from tilec.backends.cuda.functions import BIT_CAST, as_call
from tilec.backends.cuda.narrow import has_instruction, instruction
from tilec.backends.cuda.types import C_TYPES, NARROW_FLOATS, hexadecimal, literal
from tilec.ir.context import Context
from tilec.ir.expr import COMPARISONS, PREDICATES, Const, Expr, Load, Op, Sum, Var, as_int, cast, const, is_op, op

SELECT, OR, AND, COMPARE, BITS, ADD, MULTIPLY, UNARY, ATOM = range(9)
_OPERATORS = {
    "add": ("+", ADD), "sub": ("-", ADD), "mul": ("*", MULTIPLY), "div": ("/", MULTIPLY),
    "lt": ("<", COMPARE), "le": ("<=", COMPARE), "eq": ("==", COMPARE), "ne": ("!=", COMPARE),
    "shl": ("<<", BITS), "shr": (">>", BITS), "and": ("&", BITS), "or": ("|", BITS), "xor": ("^", BITS),
}  # fmt: skip
_INTEGER_OPERATORS = {"truncdiv": ("/", MULTIPLY), "truncmod": ("%", MULTIPLY)}
_LOGICAL_OPERATORS = {"and": ("&&", AND), "or": ("||", OR)}
_LEAST_HEXADECIMAL = 0x80  # `lane & 31` is how people write it

Text = tuple[str, int]  # and how tightly it binds


class ExpressionPrinter:
    def __init__(self, context: Context, name_of: Callable[[object], str], helpers: dict[str, Helper]) -> None:
        self.context, self.name_of, self.helpers = context, name_of, helpers

    def use(self, helper: Helper) -> str:
        if helper.name not in self.helpers:
            for need in helper.needs:
                self.use(need)
            self.helpers[helper.name] = helper
        return helper.name

    def c_type(self, dtype: t.DType) -> str:
        return self.use(NARROW_FLOATS[dtype]) if dtype in NARROW_FLOATS else C_TYPES[dtype]

    def text(self, expr: Expr, at_least: int = SELECT) -> str:
        text, level = self._print(expr)
        return text if level >= at_least else f"({text})"

    def argument(self, expr: Expr) -> str:
        """An address is a pointer to a function, and an integer to arithmetic."""
        if isinstance(expr, Op) and expr.name == "address" and isinstance(element := expr.args[0], Load):
            return "&" + self.element(element, swizzled=expr.mode != UNSWIZZLED)
        return self.text(expr)

    def element(self, element: Load, swizzled: bool = True) -> str:
        buffer, root = element.buffer, element.buffer.root
        if root.address is not None:
            name = f"(({self.c_type(buffer.dtype)}*){self.text(root.address, UNARY)})"
        else:
            name = self.name_of(root)
            if root.scope == "local" and not root.shape:
                if buffer is root:
                    return name
                name = f"&{name}"
            if buffer.dtype.storage is not root.dtype.storage or name.startswith("&"):
                name = f"(({self.c_type(buffer.dtype)}*){name})"
        return f"{name}[{self.text(offset_of(element, self.context, swizzled))}]"

    def _print(self, expr: Expr) -> Text:
        if isinstance(expr, Const):
            self.c_type(expr.dtype)
            return (text := literal(expr)), UNARY if text.startswith("-") else ATOM
        if isinstance(expr, Var):
            return self.name_of(expr), ATOM
        if isinstance(expr, Load):
            return self.element(expr), ATOM
        if isinstance(expr, Call):
            return f"{self.use(expr.helper)}{expr.template}({', '.join(map(self.argument, expr.args))})", ATOM
        if isinstance(expr, Sum):
            return self._sum(expr)
        assert isinstance(expr, Op)
        return self._special(expr) or self._arithmetic(expr)

    def _sum(self, expr: Sum) -> Text:
        parts = [
            (k < 0, self.text(term, MULTIPLY) + (f" * {literal(const(abs(k), expr.dtype))}" if abs(k) != 1 else ""))
            for term, k in zip(expr.args, expr.factors, strict=True)
        ]
        if expr.offset:
            parts.append((expr.offset < 0, literal(const(abs(expr.offset), expr.dtype))))
        parts.sort(key=lambda part: part[0])
        (negative, text), *rest = parts
        text = f"-({text})" if negative else text
        return text + "".join(f" {'-' if minus else '+'} {part}" for minus, part in rest), ADD if rest else MULTIPLY

    def _special(self, node: Op) -> Text | None:
        first = node.args[0]
        if node.name == "select":
            condition, a, b = (self.text(arg, COMPARE) for arg in node.args)
            return f"{condition} ? {a} : {b}", SELECT
        if node.name == "address":
            return f"(long long){self.argument(node)}", UNARY
        if node.name == "reinterpret":
            return (
                f"{self.use(BIT_CAST)}<{self.c_type(node.dtype)}, {self.c_type(first.dtype)}>({self.text(first)})",
                ATOM,
            )
        if node.name == "cast":
            steps = spelled_out(first, node.dtype, node.mode)
            return (f"({C_TYPES[node.dtype]}){self.text(first, UNARY)}", UNARY) if steps is None else self._print(steps)
        if has_instruction(node):
            return self._print(instruction(node.name, node.dtype, False)(*node.args, dtype=node.dtype))
        is_logic = first.dtype is t.bool_ and node.name in ("and", "or", "not", "eq", "ne")
        if first.dtype.bits < 32 and not is_logic:  # computed in 32 bits, and rounded or wrapped back
            wide = t.float32 if first.dtype.is_float else t.int32
            args = [cast(arg, wide) for arg in node.args]
            if node.name in ("popcount", "clz"):
                args = [op("and", args[0], (1 << first.dtype.bits) - 1)]
            result = op(node.name, *args, mode=node.mode)
            if node.name == "clz":
                result -= 32 - first.dtype.bits
            return self._print(
                result if node.name in (*COMPARISONS, *PREDICATES) else Op("cast", (result,), node.dtype)
            )
        return None

    def _arithmetic(self, node: Op) -> Text:
        name, (a, *_), b = node.name, node.args, node.args[-1]
        if name in ("neg", "not"):
            sign = "-" if name == "neg" else "!" if a.dtype is t.bool_ else "~"
            return sign + self.text(a, ATOM), UNARY
        if name in ("floordiv", "floormod") and not a.dtype.is_float:
            divisor = as_int(b) or 0
            if divisor > 0 and divisor & (divisor - 1) == 0:  # these round down for negative numbers too
                name, b = (
                    ("shr", const(divisor.bit_length() - 1, t.int32))
                    if name == "floordiv"
                    else ("and", const(divisor - 1, b.dtype))
                )
            elif a.lo >= 0 and b.lo >= 0:
                name = name.replace("floor", "trunc")
        table = _OPERATORS | (
            _LOGICAL_OPERATORS if a.dtype is t.bool_ else _INTEGER_OPERATORS if a.dtype.is_integer else {}
        )
        if name not in table:
            return self._print(as_call(node))
        symbol, level = table[name]
        if level in (OR, AND):
            sides = (self.text(arg, level if is_op(arg, name) else COMPARE) for arg in (a, b))
            return f" {symbol} ".join(sides), level
        left, right = (ADD, ADD) if level == COMPARE else (UNARY, UNARY) if level == BITS else (level, level + 1)
        if name in ("and", "or", "xor") and (mask := as_int(b) or 0) >= _LEAST_HEXADECIMAL:
            return f"{self.text(a, left)} {symbol} {hexadecimal(mask, b.dtype)}", level
        return f"{self.text(a, left)} {symbol} {self.text(b, right)}", level
