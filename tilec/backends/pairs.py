"""Runs two iterations of an unrolled loop at once, where 16-bit floats or 8-bit floats then share an instruction.

>>> from tests.passes import show_cuda
>>> show_cuda("pair_up", '''
... x = T.alloc_local((8,), "float16")
... for i in T.unroll(8):
...     x[i] = x[i] * x[i]
... A[tx, 0] = x[7]
... ''')
- for (int i = 0; i < 8; ++i) {
-   x[i] = mul_f16(x[i], x[i]);
+ for (int pair = 0; pair < 4; ++pair) {
+   ((unsigned*)x)[pair] = mul_f16x2(((unsigned*)x)[pair], ((unsigned*)x)[pair]);
  }
  A[thread * 256] = x[7];

Each statement runs for both iterations before the next one does. That is legal if the two iterations have their own
elements of each array that they write, or if only one statement uses it. The results are the same bit for bit, but for
the payloads of NaNs.

On Blackwell, products and fused multiply-adds of float32 share an instruction too (`packed_floats`). Sums do not:
ptxas 13.0 fuses a packed product into a packed sum, whatever its rounding and --fmad say.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace

from tilec import dtypes as t
from tilec.backends.calls import Call, Helper, helper
from tilec.backends.contraction import FMA
from tilec.backends.cuda.narrow import (
    HALVES,
    JOIN,
    SECOND,
    fits,
    has_instruction,
    instruction,
    narrowed,
    pair_conversion,
)
from tilec.backends.cuda.types import C_TYPES, NARROW_FLOATS
from tilec.backends.divisions import may_divide_by_zero
from tilec.backends.paired_integers import Halves, PairedIntegers, flipped, twice
from tilec.backends.shuffles import BYTE_PERM
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer, flatten
from tilec.ir.context import Context
from tilec.ir.expr import (
    ARITY,
    Const,
    Expr,
    Load,
    Op,
    Var,
    as_expr,
    as_int,
    cast,
    is_op,
    op,
    reinterpret,
    select,
)
from tilec.ir.stmt import Block, For, Let, Stmt, Store, reads_of, transform, walk, written

_FP8_CONVERSIONS = (8, 9)  # the first capability that has them


def pair_up(body: Block, context: Context) -> Block:
    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Let | Store) and _has_narrow_floats(stmt.value):
            return (replace(stmt, value=stmt.value.rewrite(narrowed)),)
        is_candidate = isinstance(stmt, For) and _is_candidate(stmt, packs)
        return _Pairs(stmt, packs, context).loop() if isinstance(stmt, For) and is_candidate else (stmt,)

    packs = _packs_float32(context)
    values = (stmt.value for stmt in walk(body) if isinstance(stmt, Let | Store))
    return transform(body, rule) if packs or any(map(_has_narrow_floats, values)) else body


def _packs_float32(context: Context) -> bool:
    """These instructions keep subnormal numbers, which fast math allows, but a flag that asks to flush does not."""
    flushes = any("ftz" in flag for flag in context.options.compile_flags)
    return context.target.has(Feature.PACKED_FLOAT32) and context.options.packed_floats and not flushes


def _packed_name(expr: Expr) -> str | None:
    """Of the instruction that does this operation on two float32."""
    if isinstance(expr, Call):
        return "fma" if expr.helper is FMA[t.float32] else None
    is_product = isinstance(expr, Op) and expr.name == "mul" and not expr.mode
    return "mul" if is_product and expr.dtype is t.float32 else None


@functools.cache
def _packed_float32(name: str, arity: int) -> Helper:
    """Takes each operand's two values, and gives the two results in one word."""
    letters = "abc"[:arity]
    moves = " ".join(f"mov.b64 {x}, {{%{2 * n + 1}, %{2 * n + 2}}};" for n, x in enumerate(letters))
    values = [f"{x}{half}" for x in letters for half in range(2)]
    return helper(f"""
        DEVICE unsigned long long {name}_f32x2({", ".join(f"float {x}" for x in values)}) {{
          unsigned long long both;
          asm("{{ .reg .b64 {", ".join(letters)}; {moves} "
              "{name}.rn.f32x2 %0, {", ".join(letters)}; }}"
              : "=l"(both) : {", ".join(f'"f"({x})' for x in values)});
          return both;
        }}""")


def _has_narrow_floats(expr: Expr) -> bool:
    """Whether it computes or converts any."""
    return any(
        isinstance(node, Op) and any(x.dtype in NARROW_FLOATS for x in (node, *node.args)) for node in expr.walk()
    )


def _is_candidate(loop: For, packs: bool) -> bool:
    statements = [stmt for stmt in loop.body if isinstance(stmt, Let | Store)]
    if (
        loop.kind != "unrolled"
        or loop.unroll_factor
        or (as_int(loop.extent) or 1) % 2
        or len(statements) < len(loop.body)
    ):
        return False
    has_products = packs and any(_packed_name(node) for stmt in statements for node in stmt.value.walk())
    if not has_products and not any(_has_narrow_floats(stmt.value) for stmt in statements):
        return False
    bound = {loop.var, *(stmt.var for stmt in statements if isinstance(stmt, Let))}
    geometry = (part for stmt in statements for element in stmt.elements() for part in element.buffer.geometry)
    return all(bound.isdisjoint(part.variables) for part in geometry) and all(
        _has_no_effects(x.value) for x in statements
    )


def _has_no_effects(expr: Expr) -> bool:
    """Of the calls in a value, only the arithmetic of floats has no effects."""
    calls = (node for node in expr.walk() if isinstance(node, Call))
    return all(call.dtype.is_float and not call.helper.name.startswith("__shfl") for call in calls)


class _Pairs:
    """A word is a uint32 or a uint16 that holds a value of both iterations, the even one's in its low half."""

    def __init__(self, loop: For, packs: bool, context: Context) -> None:
        self._loop, self._packs, self._context = loop, packs, context
        self._pair = Var.counter("pair", loop.extent // 2)
        even = cast(self._pair * 2 if self._pair.hi else 0, loop.var.dtype)
        self._values: tuple[dict[Var, Expr], ...] = {loop.var: even}, {loop.var: even + 1}  # in each iteration
        self._words: dict[Expr, Expr] = {}  # of the named halves
        self._statements: list[Stmt] = []
        self._loc = loop.loc
        self._gains = False
        self._definitions: dict[Expr, Expr] = {}  # of the integers that read nothing which the loop writes
        self._integers = PairedIntegers(self._pair, self._halves, self._definitions)
        self._chained = self._chained_memory()

    def loop(self) -> Block:
        """The loop by pairs, or as it was if that gains nothing."""
        memories = ({self._context.memory(access.buffer) for access in stmt.accesses()} for stmt in self._loop.body)
        users = Counter(memory for used in memories for memory in used)
        if any(users[memory] > 1 for memory in self._chained):
            return (self._loop,)
        for stmt in self._loop.body:
            self._loc = stmt.loc
            if isinstance(stmt, Let):
                self._bind(stmt)
            elif isinstance(stmt, Store):
                self._store(stmt)
        if not (self._gains or self._integers.operations):
            return (self._loop,)
        paired = replace(self._loop, var=self._pair, extent=self._loop.extent // 2, body=tuple(self._statements))
        return (paired,) if self._pair.hi else paired.body

    def _chained_memory(self) -> set[Buffer | None]:
        """What the loop writes, and through which one iteration of a pair may reach the other."""
        chained = set()
        for place in (stmt.place for stmt in self._loop.body if isinstance(stmt, Store)):
            memory = self._context.memory(place.buffer)
            elements = {x for stmt in self._loop.body for x in stmt.elements()}
            same = [element for element in elements if self._context.memory(element.buffer) is memory]
            if not all(x.dtype is place.dtype and self._word_at(x) is not None for x in same):
                chained.add(memory)
        return chained

    def _word_at(self, element: Load) -> Load | None:
        """The two iterations' elements of a thread's array as one, if they are an aligned pair."""
        array = element.buffer
        if array.scope != "local" or any(index.reads_memory for index in element.args):
            return None
        position = flatten([cast(index, t.int32) for index in element.args], array.extents)
        if any(position.variables & set(stmt.binds) for stmt in self._loop.body):
            return None
        even, odd = self._in_each(position)
        if even.multiple % 2 or as_int(odd - even) != 1:
            return None
        word = t.unsigned(min(2 * array.dtype.bits, 64))
        return Buffer(array.name, (as_expr(array.size // 2),), word, "local", base=array.root)[even // 2,]

    def _in_each(self, expr: Expr) -> Halves:
        return expr.substitute(self._values[0]), expr.substitute(self._values[1])

    def _named(self, name: str, value: Expr) -> Expr:
        if not value.args:
            return value
        self._statements.append(Let(var := Var.like(name, value), value, loc=self._loc))
        return var

    def _bind(self, binding: Let) -> None:
        var, value = binding.var, binding.value
        changed = set(map(self._context.memory, written(self._loop.body)))
        is_as_exact = var.dtype.is_integer and var.lo <= value.lo and value.hi <= var.hi
        if is_as_exact and changed.isdisjoint(self._context.memory(x.buffer) for x in reads_of(value)):
            self._definitions[var] = value
        if var.dtype in HALVES and (self._is_packed(value) or self._is_stored_pair(value)):
            self._words[var] = self._named(var.name, self._word(value))
            halves = _split(self._words[var], var.dtype)
        else:
            even, odd = self._halves(value)
            first = self._named(var.name, even)
            halves = first, (first if odd == even else self._named(var.name, odd))
        for values, half in zip(self._values, halves, strict=True):
            values[var] = half

    def _store(self, store: Store) -> None:
        value, word = store.value, self._word_at(store.place)
        if word is not None and value.dtype in HALVES and not self._reads_chained(value):
            self._statements.append(Store(word, self._word(value), loc=store.loc))
        elif word is not None and (bytes_ := self._as_fp8_pair(value)) is not None:
            self._statements.append(Store(word, bytes_, loc=store.loc))
        else:
            for place, half in zip(self._in_each(store.place), self._halves(value), strict=True):
                assert isinstance(place, Load)
                self._statements.append(Store(place, half, loc=store.loc))

    def _reads_chained(self, expr: Expr) -> bool:
        return any(self._context.memory(access.buffer) in self._chained for access in reads_of(expr))

    def _is_stored_pair(self, expr: Expr) -> bool:
        return isinstance(expr, Load) and self._word_at(expr) is not None

    def _is_packed(self, expr: Expr) -> bool:
        """Whether one instruction gives both iterations' values of this half, if only by rounding two float32."""
        if expr.dtype not in HALVES or not isinstance(expr, Op) or self._reads_chained(expr):
            return False
        even, odd = self._in_each(expr)
        if even == odd:
            return False
        if expr.name == "reinterpret":
            return expr.args[0].dtype is t.uint16
        if expr.name == "cast":
            return not expr.mode and fits(expr.args[0], t.float32)
        return has_instruction(expr) or expr.name in ARITY

    def _halves(self, expr: Expr) -> Halves:
        """Still to be evaluated, but for the parts that are computed as pairs."""
        if self._is_packed(expr):
            both = self._named("both", self._word(expr))
            return _split(both, expr.dtype)[0], SECOND(both, dtype=expr.dtype, template=C_TYPES[expr.dtype])
        if (
            self._packs
            and (name := _packed_name(expr))
            and len(set(self._in_each(expr))) > 1
            and not self._reads_chained(expr)
        ):
            return self._float32_halves(name, expr)
        if is_op(expr, "cast") and (word := self._from_fp8_pair(expr.args[0])) is not None:
            args = [[half] for half in _split(self._named("both", word), t.float16)]
        elif expr.args and not isinstance(expr, Load) and _may_run_eagerly(expr, self._context):
            args = [list(side) for side in zip(*map(self._halves, expr.args), strict=True)]
        else:
            return self._in_each(expr)
        return expr.with_args(args[0]), expr.with_args(args[1])

    def _float32_halves(self, name: str, expr: Expr) -> Halves:
        self._gains = True
        self._context.remarks.applied("packed_floats", self._loc, "two float32 products share each instruction")
        operands = (half for arg in expr.args for half in self._halves(arg))
        both = self._named("both", _packed_float32(name, len(expr.args))(*operands, dtype=t.uint64))
        return reinterpret(cast(both, t.uint32), t.float32), reinterpret(cast(op("shr", both, 32), t.uint32), t.float32)

    def _word(self, expr: Expr) -> Expr:
        """Of a float16 or a bfloat16."""
        dtype = expr.dtype
        if isinstance(expr, Const):
            return twice(dtype.to_bits(expr.value))
        if expr in self._words:
            return self._words[expr]
        if isinstance(expr, Load) and (word := self._word_at(expr)) is not None:
            return word
        if (
            is_op(expr, "select")
            and _may_run_eagerly(expr, self._context)
            and len(set(tests := self._in_each(expr.args[0]))) == 1
        ):
            return select(tests[0], *map(self._word, expr.args[1:]))
        if not self._is_packed(expr):
            return JOIN(*self._halves(expr), dtype=t.uint32)
        assert isinstance(expr, Op)
        if expr.name == "reinterpret":
            return self._integers.word(expr.args[0]).bits
        self._gains = True
        if has_instruction(expr):
            return instruction(expr.name, dtype, True)(*map(self._word, expr.args), dtype=t.uint32)
        if expr.name == "cast":
            (source,) = expr.args
            if not source.dtype.is_float and (converted := self._from_integers(source, dtype)) is not None:
                return converted
            if dtype is t.float16 and (converted := self._from_fp8_pair(source)) is not None:
                return converted
            wide = cast(source, t.float32)
        else:
            wide = op(expr.name, *(cast(arg, t.float32) for arg in expr.args), mode=expr.mode)
        return pair_conversion(t.float32, dtype)(*self._halves(wide), dtype=t.uint32)

    def _from_integers(self, number: Expr, dtype: t.DType) -> Expr | None:
        """In the fraction of 2 ** mantissa, a small integer adds itself. A subtraction is then all the conversion."""
        base, lowest = 1 << dtype.mantissa, int(min(number.lo, 0))
        span = max(number.hi, 0) - lowest  # with 0 inside it, what is subtracted is exact too
        if span > max(base - 1, t.uint8.highest):
            return None
        number = self._definitions.get(number, number)
        while is_op(number, "cast") and (number.args[0].lo, number.args[0].hi) == (number.lo, number.hi):
            number = number.args[0]
        if number.dtype is t.int8 and lowest == t.int8.lowest:  # adding 128 flips the top bit
            fraction, flip = reinterpret(number, t.uint8), -lowest
        else:
            fraction, flip = cast(number, t.int32) - lowest, 0
        bits, subtract = dtype.to_bits(base), instruction("sub", dtype, True)
        word = self._bytes_at(number) if flip or lowest == 0 else None
        word = self._integers.word(fraction).bits if word is None else word
        if span < base:
            return subtract(flipped(word, bits | flip), twice(dtype.to_bits(base - lowest)), dtype=t.uint32)
        # bfloat16 has room for seven bits. The eighth falls into the exponent of what is subtracted, and doubles it.
        word = self._named("both", word)
        low = flipped(op("and", word, twice(base - 1)), bits)
        top = flipped(op("and", word, twice(base)), bits | base ^ flip)
        centred = subtract(low, top, dtype=t.uint32)
        return centred if lowest == -base else subtract(centred, twice(dtype.to_bits(-base - lowest)), dtype=t.uint32)

    def _bytes_at(self, number: Expr) -> Expr | None:
        """The bits of two neighbouring bytes of a thread's array, one in each half of a word."""
        both = self._word_at(number) if isinstance(number, Load) and number.dtype.bits == 8 else None
        return None if both is None else BYTE_PERM(cast(both, t.uint32), 0, 0x4140, dtype=t.uint32)

    def _from_fp8_pair(self, value: Expr) -> Expr | None:
        """An 8-bit float as a word of float16, which holds all its values."""
        if not self._converts_pairs(value) or len(set(self._in_each(value))) == 1:
            return None
        self._gains = True
        word: Expr | None = self._word_at(value) if isinstance(value, Load) else None
        if word is None:
            even, odd = (cast(reinterpret(half, t.uint8), t.uint32) for half in self._halves(value))
            word = cast(op("or", even, op("shl", odd, 8)), t.uint16)
        return pair_conversion(value.dtype, t.float16)(word, dtype=t.uint32)

    def _as_fp8_pair(self, value: Expr) -> Expr | None:
        if not (isinstance(value, Op) and value.name == "cast" and not value.mode and self._converts_pairs(value)):
            return None
        (source,) = value.args
        if not fits(source, t.float32):
            return None
        self._gains = True
        if source.dtype is t.float16:
            return pair_conversion(t.float16, value.dtype)(self._word(source), dtype=t.uint16)
        return pair_conversion(t.float32, value.dtype)(*self._halves(cast(source, t.float32)), dtype=t.uint16)

    def _converts_pairs(self, value: Expr) -> bool:
        is_fp8 = value.dtype.is_float and value.dtype.bits == 8
        return is_fp8 and self._context.target.capability >= _FP8_CONVERSIONS and not self._reads_chained(value)


def _may_run_eagerly(expr: Expr, context: Context) -> bool:
    """A lazy operand may be computed in any case if it only works on registers."""
    if not (is_op(expr, "select") or (expr.dtype is t.bool_ and (is_op(expr, "and") or is_op(expr, "or")))):
        return True
    loads = [node for arg in expr.args[1:] for node in arg.walk() if isinstance(node, Load)]
    return all(map(_is_surely_in_array, loads)) and not may_divide_by_zero(expr, context)


def _is_surely_in_array(element: Load) -> bool:
    sides = zip(element.args, element.buffer.shape, strict=True)
    return element.buffer.scope == "local" and all(index.lo >= 0 and index.hi < extent.lo for index, extent in sides)


def _split(word: Expr, dtype: t.DType) -> Halves:
    return reinterpret(cast(word, t.uint16), dtype), reinterpret(cast(op("shr", word, 16), t.uint16), dtype)
