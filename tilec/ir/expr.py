"""Scalar expressions, simplified as they are built.

Every integer expression knows an interval (`lo`, `hi`) and a divisor (`multiple`). As in C, int32 and int64
arithmetic is taken not to overflow; it is kept as a sum of terms, so that differences cancel. Other integer types wrap.
Build nodes with the functions here (`const`, `op`, `cast`, `select`) or with operators, never with the classes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tilec.dtypes import DType, bool_, float32, int32, int64

if TYPE_CHECKING:
    from tilec.ir.buffer import Buffer

INF = math.inf
Bound = int | float  # an int, or an infinity

_remembered = functools.lru_cache(maxsize=4096)  # layouts take the same digits of the same numbers again and again

COMPARISONS = ("lt", "le", "eq", "ne")
PREDICATES = ("isnan", "isinf", "isfinite")
# What `op` accepts. Operands share one type, which is the result's too, except for COMPARISONS and PREDICATES.
# On bool, "and", "or" and "not" are logical and lazy. Float "min" and "max" ignore a NaN operand.
# The "ieee_" functions carry a rounding mode: "rn", "rz", "ru" or "rd".
ARITY: dict[str, int] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max"), 2),
    **dict.fromkeys(("shl", "shr", "and", "or", "xor", *COMPARISONS), 2),
    **dict.fromkeys(("neg", "not", "abs", "popcount", "clz", "ffs", *PREDICATES), 1),
    **dict.fromkeys(("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "erf"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("floor", "ceil", "trunc", "nearbyint", "round_away"), 1),
    **dict.fromkeys(("atan2", "pow", "fmod", "copysign"), 2),
    **dict.fromkeys(("fast_exp", "fast_exp2", "fast_exp10", "fast_log", "fast_log2", "fast_log10", "fast_rcp"), 1),
    **dict.fromkeys(("fast_sin", "fast_cos", "fast_tan", "fast_tanh", "fast_sigmoid"), 1),
    **dict.fromkeys(("ieee_rcp", "ieee_sqrt", "ieee_rsqrt"), 1),
    **dict.fromkeys(("ieee_add", "ieee_sub", "ieee_mul", "ieee_div"), 2),
    **dict.fromkeys(("ieee_fma", "fns", "dp4a"), 3),
}


class Expr:
    """An immutable scalar. `==` compares structure; `lt`, `eq` and their kin build conditions."""

    __slots__ = ("_hash", "_key", "args", "depth", "dtype", "hi", "lo", "multiple", "reads_memory", "size", "variables")

    def __init__(self, key: object, dtype: DType, args: tuple[Expr, ...], lo: Bound, hi: Bound, multiple: int) -> None:
        self._key = (key, dtype, args)
        self._hash = hash(self._key)
        self.dtype, self.args = dtype, args
        if not _is_exact(dtype) and not dtype.is_float and (lo < dtype.lowest or hi > dtype.highest):
            lo, hi, multiple = dtype.lowest, dtype.highest, math.gcd(multiple, 1 << dtype.bits)
        self.lo, self.hi = lo, hi
        self.multiple = multiple  # 0 only for the constant zero
        self.size: int = 1
        self.depth: int = 1
        self.reads_memory: bool = False
        self.variables: frozenset[Var] = frozenset()
        for arg in args:  # one loop, since no code runs more often than this
            self.size += arg.size
            self.depth = max(self.depth, 1 + arg.depth)
            self.reads_memory |= arg.reads_memory
            self.variables |= arg.variables

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._hash == other._hash and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return self

    def walk(self) -> Iterator[Expr]:
        """Every node, each before its arguments."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += node.args[::-1]

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Expr:
        """Applies `rule` to every node, leaves first."""
        args = [arg.rewrite(rule) for arg in self.args]
        return rule(self if all(map(operator.is_, args, self.args)) else self.with_args(args))

    def replaced(self, old: Expr, new: Expr) -> Expr:
        """With `new` for each subexpression that equals `old`."""
        return self.rewrite(lambda node: new if node == old else node)

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        if isinstance(self, Var):
            return values[self]
        return self.with_args([arg.substitute(values) for arg in self.args])

    def __add__(self, other: Operand) -> Expr:
        return op("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return op("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return op("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return op("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return op("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return op("mul", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return op("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return op("floormod", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return op("xor", self, other)

    def __neg__(self) -> Expr:
        return op("neg", self)


Operand = Expr | int | float


class Const(Expr):
    __slots__ = ("value",)

    def __init__(self, value: int | float, dtype: DType) -> None:
        self.value = value
        if dtype.is_float:  # keyed by text, to tell 0.0 from -0.0 and to make NaN equal itself
            super().__init__(repr(value), dtype, (), -INF, INF, 1)
        else:
            super().__init__(value, dtype, (), value, value, abs(int(value)))

    def __repr__(self) -> str:
        return repr(self.value)


class Var(Expr):
    """A value bound once: by a loop, a `Let`, a launch or an op's result. Equal only to itself."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: DType = int32, lo: Bound = -INF, hi: Bound = INF, multiple: int = 1) -> None:
        super().__init__(id(self), dtype, (), lo, hi, multiple)
        self.name = name
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name

    @staticmethod
    def like(name: str, value: Expr) -> Var:
        """A variable to bind to `value`, which keeps what is known about it."""
        return Var(name, value.dtype, value.lo, value.hi, value.multiple or 1)

    @staticmethod
    def counter(name: str, extent: Expr | int) -> Var:
        """A variable that runs from 0 to below `extent`."""
        extent = as_expr(extent)
        return Var(name, extent.dtype, 0, max(extent.hi - 1, 0))


class Sum(Expr):
    """offset + the sum of factors[i] * args[i], in int32 or int64."""

    __slots__ = ("factors", "offset")

    def __init__(self, terms: Mapping[Expr, int], offset: int, dtype: DType) -> None:
        self.factors, self.offset = tuple(terms.values()), offset
        lo = offset + sum(k * (term.lo if k > 0 else term.hi) for term, k in terms.items())
        hi = offset + sum(k * (term.hi if k > 0 else term.lo) for term, k in terms.items())
        multiple = math.gcd(offset, *(k * term.multiple for term, k in terms.items()))
        super().__init__((self.factors, offset), dtype, tuple(terms), lo, hi, multiple)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return linear(zip(args, self.factors, strict=True), self.offset, self.dtype)

    def __repr__(self) -> str:
        parts = [repr(arg) if k == 1 else f"{arg!r} * {k}" for arg, k in zip(self.args, self.factors, strict=True)]
        return "(" + " + ".join(parts + ([str(self.offset)] if self.offset else [])) + ")"


class Op(Expr):
    """A function in ARITY, or "select" (lazy), "cast", "reinterpret", or "address" of the `Load` that is its operand.

    `mode` is a rounding mode; for "address" it is "r", "w" or "rw", the use that will be made of the memory.
    """

    __slots__ = ("mode", "name")

    def __init__(self, name: str, args: tuple[Expr, ...], dtype: DType, mode: str = "") -> None:
        self.name, self.mode = name, mode
        facts = (-INF, INF, 1) if dtype.is_float else _facts(name, args)
        super().__init__((name, mode), dtype, args, *facts)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        if self.name in ARITY:
            return op(self.name, *args, mode=self.mode)
        if self.name == "select":
            return select(*args)
        if self.name == "cast":
            return cast(args[0], self.dtype, self.mode)
        if isinstance(args[0], Const) and args[0].dtype is self.dtype:
            return args[0]
        return Op(self.name, tuple(args), self.dtype, self.mode)

    def __repr__(self) -> str:
        name = self.dtype if self.name == "cast" else self.name
        return f"{name}({', '.join(map(repr, self.args))})"


class Load(Expr):
    """An element of a buffer, read when the statement that holds the expression runs."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, indices: Sequence[Expr | int] = ()) -> None:
        self.buffer = buffer
        super().__init__(buffer, buffer.dtype, tuple(map(as_expr, indices)), -INF, INF, 1)
        self.reads_memory = True

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Load(self.buffer, args)

    def __repr__(self) -> str:
        return self.buffer.name + (f"[{', '.join(map(repr, self.args))}]" if self.args else "")


def _is_exact(dtype: DType) -> bool:
    return dtype is int32 or dtype is int64


def const(value: int | float, dtype: DType) -> Const:
    return _whole_constant(value, dtype) if isinstance(value, int) else Const(dtype.nearest(value), dtype)


@_remembered
def _whole_constant(value: int, dtype: DType) -> Const:
    return Const(dtype.nearest(value), dtype)


TRUE, FALSE, ZERO = const(True, bool_), const(False, bool_), const(0, int32)


def as_expr(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        return TRUE if value else FALSE
    if isinstance(value, float):
        return const(value, float32)
    return _whole_constant(int(value), int32 if -(2**31) <= value < 2**31 else int64)


def as_int(value: Expr | int) -> int | None:
    """The value of an integer constant."""
    if isinstance(value, Expr):
        return int(value.value) if isinstance(value, Const) and not value.dtype.is_float else None
    return value


def is_op(expr: Expr, name: str) -> bool:
    return isinstance(expr, Op) and expr.name == name


def op(name: str, *operands: Operand, mode: str = "") -> Expr:
    """Python numbers take the type of the other operands, and int32 widens to int64. Nothing else is converted."""
    return _simplified(name, _unify(operands), mode)


@_remembered
def _simplified(name: str, args: tuple[Expr, ...], mode: str) -> Expr:
    dtype = args[0].dtype
    result_type = bool_ if name in COMPARISONS or name in PREDICATES else dtype
    folded = _fold(name, args, result_type)
    if folded is None and dtype is bool_:
        folded = _simplify_logic(name, args)
    if folded is None and dtype.is_integer:
        folded = _simplify_integer(name, args)
    return Op(name, args, result_type, mode) if folded is None else folded


def cast(value: Operand, dtype: DType, mode: str = "") -> Expr:
    """Converts by value. Floats round by `mode` ("" is nearest even; "rz", "ru", "rd"), and to integers truncate."""
    if not isinstance(value, Expr):
        return cast(as_expr(value), dtype, mode) if mode else const(value, dtype)
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and not mode:
        return const(value.value, dtype)
    if value.dtype is int32 and dtype is int64:  # widen before multiplying
        if isinstance(value, Sum):
            return linear(((cast(term, dtype), k) for term, k in terms_of(value)[0].items()), value.offset, dtype)
        if is_op(value, "mul"):
            return cast(value.args[0], dtype) * cast(value.args[1], dtype)
    if is_op(value, "cast") and value.dtype is int64 and value.args[0].dtype is dtype is int32:
        return value.args[0]
    return Op("cast", (value,), dtype, mode)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Op("reinterpret", (value,), dtype)


def address_of(element: Load, use: str = "rw") -> Expr:
    return Op("address", (element,), int64, use)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    a, b = _unify((if_true, if_false))
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a == b else Op("select", (condition, a, b), a.dtype)


def lt(a: Operand, b: Operand) -> Expr:
    return op("lt", a, b)


def le(a: Operand, b: Operand) -> Expr:
    return op("le", a, b)


def eq(a: Operand, b: Operand) -> Expr:
    return op("eq", a, b)


def negate(condition: Expr) -> Expr:
    return op("not", condition)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    return [part for arg in condition.args for part in conjuncts(arg)] if is_op(condition, "and") else [condition]


def disjuncts(condition: Expr) -> list[Expr]:
    return [part for arg in condition.args for part in disjuncts(arg)] if is_op(condition, "or") else [condition]


def lazy_conditions(expr: Expr, first: Expr) -> list[Expr]:
    """For each operand of `expr`, where it is evaluated, if `first` stands for the first."""
    if is_op(expr, "select"):
        return [TRUE, first, negate(first)]
    if expr.dtype is bool_ and (is_op(expr, "and") or is_op(expr, "or")):
        return [TRUE, first if is_op(expr, "and") else negate(first)]
    return [TRUE] * len(expr.args)


def ceildiv(a: Expr | int, b: Expr | int) -> Expr:
    return (as_expr(a) + b - 1) // b


def terms_of(expr: Expr) -> tuple[dict[Expr, int], int]:
    """An integer expression as ({term: factor}, constant)."""
    if isinstance(expr, Sum):
        return dict(zip(expr.args, expr.factors, strict=True)), expr.offset
    return ({}, int(expr.value)) if isinstance(expr, Const) else ({expr: 1}, 0)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0, dtype: DType = int32) -> Expr:
    """offset + the sum of expr * factor."""
    terms: dict[Expr, int] = {}
    for part, factor in parts:
        inner, constant = terms_of(cast(part, dtype))
        offset += constant * factor
        for term, k in inner.items():
            terms[term] = terms.get(term, 0) + k * factor
    terms = {term: k for term, k in terms.items() if k}
    if not terms:
        return const(offset, dtype)
    if min(offset, *terms.values()) < dtype.lowest or max(offset, *terms.values()) > dtype.highest:
        # With wrapped constants only the bits are right, so hide the sum from the rules that reason about its value.
        bits = linear(((term, int(dtype.nearest(k))) for term, k in terms.items()), int(dtype.nearest(offset)), dtype)
        return bits if isinstance(bits, Const) else Op("reinterpret", (bits,), dtype)
    if len(terms) > 1 and (joined := _join_digits(terms)):
        return linear(joined, offset, dtype)
    if offset == 0 and list(terms.values()) == [1]:
        return next(iter(terms))
    return Sum(terms, offset, dtype)


def _join_digits(terms: dict[Expr, int]) -> list[tuple[Expr, int]] | None:
    """Undoes a split into digits: x // c * c + x % c is x."""
    for low, k in terms.items():
        if is_op(low, "floormod") and (radix := as_int(low.args[1])) and k * radix in terms.values():
            whole = low.args[0]
            quotient = whole // radix
            for high in (term for term, factor in terms.items() if factor == k * radix):
                if is_op(high, "floormod") and high.args[0] == quotient and (extent := as_int(high.args[1])):
                    whole = whole % (radix * extent)
                elif high != quotient:
                    continue
                return [(term, factor) for term, factor in terms.items() if term not in (low, high)] + [(whole, k)]
    return None


def _unify(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    if len(operands) == 2 and isinstance(a := operands[0], Expr):  # short cuts for the usual cases
        b = operands[1]
        if isinstance(b, Expr) and b.dtype is a.dtype:
            return a, b
        if isinstance(b, int) and -(2**31) <= b < 2**31:
            return a, _whole_constant(b, a.dtype)
    dtypes = [x.dtype for x in operands if isinstance(x, Expr)] or [as_expr(operands[0]).dtype]
    dtype = dtypes[0]
    if _is_exact(dtype) and any(as_expr(x).dtype is int64 for x in operands):
        dtype = int64
    assert all(other is dtype or (_is_exact(other) and dtype is int64) for other in dtypes), operands
    return tuple(cast(x, dtype) for x in operands)


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_FOLD_ANY: dict[str, Callable[..., int | float]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": abs,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
}  # fmt: skip
FOLD_INTEGER: dict[str, Callable[..., int | float]] = {
    **_FOLD_ANY, "min": min, "max": max, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "floordiv": operator.floordiv, "floormod": operator.mod, "shl": operator.lshift, "shr": operator.rshift,
    "truncdiv": _truncdiv, "truncmod": lambda a, b: a - b * _truncdiv(a, b),
}  # fmt: skip


def _fold(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) < len(args):
        return None
    if name == "not":
        return const(not values[0] if dtype is bool_ else ~int(values[0]), dtype)
    function = (_FOLD_ANY if args[0].dtype.is_float else FOLD_INTEGER).get(name)
    undefined = (name.endswith(("div", "mod")) and not values[1]) or (name[:2] == "sh" and not 0 <= values[-1] < 64)
    return None if function is None or undefined else const(function(*values), dtype)


def _simplify_logic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if name in ("and", "or"):
        neutral = TRUE if name == "and" else FALSE
        if isinstance(a, Const):
            return b if a == neutral else a
        if isinstance(b, Const):
            return a if b == neutral else b
        return a if a == b else None
    if name == "not" and isinstance(a, Op):
        if a.name == "not":
            return a.args[0]
        if a.name in ("eq", "ne"):
            return op("ne" if a.name == "eq" else "eq", *a.args)
        if a.name in ("lt", "le") and not a.args[0].dtype.is_float:
            return op("le" if a.name == "lt" else "lt", *a.args[::-1])
    return None


def _simplify_integer(name: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    dtype, number = a.dtype, as_int(b)
    if name in COMPARISONS or name in ("min", "max"):
        gap = b - a if _is_exact(dtype) else None
        lo, hi = (b.lo - a.hi, b.hi - a.lo) if gap is None else (gap.lo, gap.hi)
        if name in ("min", "max"):
            smaller, larger = (a, b) if lo >= 0 else (b, a) if hi <= 0 else (None, None)
            return smaller if name == "min" else larger
        same, apart = lo == hi == 0, lo > 0 or hi < 0
        verdicts = {"lt": (lo > 0, hi <= 0), "le": (lo >= 0, hi < 0), "eq": (same, apart), "ne": (apart, same)}
        always, never = verdicts[name]
        return TRUE if always else FALSE if never else None
    if name in ("xor", "or") and 0 in (as_int(a), number):
        return a if number == 0 else b
    if not _is_exact(dtype):
        return None
    if name in ("add", "sub"):
        return linear([(a, 1), (b, 1 if name == "add" else -1)], 0, dtype)
    if name == "neg":
        return linear([(a, -1)], 0, dtype)
    if name == "mul":
        if isinstance(a, Const):
            number, a = int(a.value), b
        return None if number is None else linear([(a, number)], 0, dtype)
    if name in ("truncdiv", "truncmod") and a.lo >= 0 and b.lo > 0:
        return op(name.replace("trunc", "floor"), a, b)
    if number is None or number < 0:
        return None
    if name in ("floordiv", "floormod") and 0 < number < dtype.highest // 2:  # the rules add up to a divisor to `a`
        return (_floordiv if name == "floordiv" else _floormod)(a, number)
    if a.lo >= 0 and a.hi <= dtype.highest:  # bit tricks on an index are arithmetic; on data they may overflow
        if name == "shr" and number < dtype.bits - 1:
            return a // (1 << number)
        if name == "shl" and number < dtype.bits - 1 and a.hi * (1 << number) <= dtype.highest:
            return a * (1 << number)
        if name == "and" and number & (number + 1) == 0 and number < dtype.highest:
            return a % (number + 1)
    return None


def _remainder(terms: list[tuple[Expr, int]], offset: int, divisor: int, dtype: DType) -> tuple[int, Expr]:
    """The sum of the terms and the offset, with multiples of the divisor taken out of the offset; and how many.

    Data may fill their type, so that `x - 1` fits where `x + 2` does not. Beside them the offset keeps its sign.
    """
    taken, left = divmod(offset, divisor)
    rest = linear(terms, left, dtype)
    if offset < 0 < left and (rest.lo == -INF or dtype.highest < rest.hi < INF):
        return taken + 1, linear(terms, left - divisor, dtype)
    return taken, rest


def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(q, r) with x == q * divisor + r, moving into q the terms whose factor allows it."""
    terms, offset = terms_of(x)
    taken, rest = _remainder([(t, k) for t, k in terms.items() if k % divisor], offset, divisor, x.dtype)
    return linear(((t, k // divisor) for t, k in terms.items() if k % divisor == 0), taken, x.dtype), rest


def _split_off_low_digits(x: Expr, divisor: int) -> tuple[Expr, int, Expr] | None:
    """(high, g, low) with x == high * g + low, where g divides `divisor` and 0 <= low < g."""
    for g in sorted({math.gcd(k, divisor) for k in terms_of(x)[0].values()} - {1, divisor}, reverse=True):
        high, low = _split(x, g)
        if low.lo >= 0 and low.hi < g:
            return high, g, low
    return None


def _only_quotient(x: Expr, divisor: int) -> int | None:
    bounded = math.isfinite(x.lo) and math.isfinite(x.hi)
    return int(x.lo // divisor) if bounded and x.lo // divisor == x.hi // divisor else None


@_remembered
def _floordiv(x: Expr, divisor: int) -> Expr:
    if (only := _only_quotient(x, divisor)) is not None:
        return const(only, x.dtype)
    quotient, rest = _split(x, divisor)
    if as_int(quotient) != 0:
        return quotient + rest // divisor
    if parts := _split_off_low_digits(x, divisor):
        return parts[0] // (divisor // parts[1])
    if isinstance(x, Op) and (inner := as_int(x.args[-1]) or 0) > 0:
        if x.name == "floordiv":
            return x.args[0] // (inner * divisor)
        if x.name == "floormod" and inner % divisor == 0:
            return x.args[0] // divisor % (inner // divisor)
    return Op("floordiv", (x, const(divisor, x.dtype)), x.dtype)


@_remembered
def _floormod(x: Expr, divisor: int) -> Expr:
    if (only := _only_quotient(x, divisor)) is not None:
        return x - only * divisor
    terms, offset = terms_of(x)
    _, rest = _remainder([(t, k) for t, k in terms.items() if k * t.multiple % divisor], offset, divisor, x.dtype)
    if rest != x:
        return rest % divisor
    if parts := _split_off_low_digits(x, divisor):
        high, g, low = parts
        return high % (divisor // g) * g + low
    if is_op(x, "floormod") and (inner := as_int(x.args[1]) or 0) > 0 and inner % divisor == 0:
        return x.args[0] % divisor
    return Op("floormod", (x, const(divisor, x.dtype)), x.dtype)


def _facts(name: str, args: tuple[Expr, ...]) -> tuple[Bound, Bound, int]:
    """The interval and the divisor of an integer result."""
    a, b = args[0], args[-1]
    if name == "select":
        return min(args[1].lo, b.lo), max(args[1].hi, b.hi), math.gcd(args[1].multiple, b.multiple)
    if a.dtype.is_float:
        return -INF, INF, 1
    if name == "cast":
        narrowed = a.dtype.bits >= 32 and a.dtype is not int32 and not (a.lo >= -(2**31) and a.hi < 2**31)
        return (-INF, INF, math.gcd(a.multiple, 1 << 31)) if narrowed else (a.lo, a.hi, a.multiple)
    if name in ("min", "max"):
        pick = min if name == "min" else max
        return pick(a.lo, b.lo), pick(a.hi, b.hi), math.gcd(a.multiple, b.multiple)
    if name == "mul":
        corners = [x * y if x and y else 0 for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        return min(corners), max(corners), a.multiple * b.multiple or 1
    if name == "floordiv" and b.lo >= 0:
        least = max(b.lo, 1)
        lo = a.lo if math.isinf(a.lo) else a.lo // least if a.lo < 0 else a.lo // b.hi if 0 < b.hi < INF else 0
        hi = a.hi if math.isinf(a.hi) else max(a.hi, 0) // least
        return lo, hi, a.multiple // int(least) if b.lo == b.hi and a.multiple and a.multiple % least == 0 else 1
    if name == "floormod" and b.lo >= 0:
        step = math.gcd(a.multiple, b.multiple) or 1
        return 0, max(min(b.hi - step, a.hi if a.lo >= 0 else INF), 0), step
    if name == "and" and max(a.lo, b.lo) >= 0:
        return 0, min(x.hi for x in args if x.lo >= 0), 1
    if name in ("or", "xor") and min(a.lo, b.lo) >= 0 and max(a.hi, b.hi) < INF:
        return 0, (1 << int(max(a.hi, b.hi)).bit_length()) - 1, math.gcd(a.multiple, b.multiple, 1 << 31)
    if name == "shr" and a.lo >= 0:
        return 0, a.hi, 1
    return -INF, INF, 1
