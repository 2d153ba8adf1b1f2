"""Random expressions, built through the simplifier, against the same formulas on plain Python numbers."""

import itertools
import math
import operator
import random
from typing import NamedTuple

import numpy as np
import pytest

from tilec import dtypes
from tilec.dtypes import bool_, int32, int64
from tilec.interpreter.lanes import Lanes, evaluate
from tilec.ir import expr as E
from tilec.ir.buffer import flatten, unflatten

POINTS = 48
NUMBERS = [0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 24, 31, 32, 64, 128, -1, -2, -3, -8]
NARROW = [dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16, dtypes.uint32, dtypes.uint64]


def truncdiv(a, b):
    return -(-a // b) if (a < 0) != (b < 0) else a // b


BINARY = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max,
    "floordiv": operator.floordiv, "floormod": operator.mod, "truncdiv": truncdiv,
    "truncmod": lambda a, b: a - truncdiv(a, b) * b, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "shl": operator.lshift, "shr": operator.rshift,
}  # fmt: skip
UNARY = {"neg": operator.neg, "abs": abs, "not": operator.invert}
INDEXING = ["add", "add", "add", "sub", "mul", "mul", "floordiv", "floordiv", "floormod", "floormod"]


class Undefined(Exception):
    """The formula divides by zero, shifts too far, or overflows a type that is taken not to."""


class Sample(NamedTuple):
    expr: E.Expr
    values: list
    text: str


def wrapped(value, dtype):
    limits = np.iinfo(dtype.as_numpy())
    return (value - limits.min) % 2**dtype.bits + limits.min


class Generator:
    """Grows a pool of expressions from one another, so that they share parts, and checks each."""

    def __init__(self, seed, names, mixed):
        self.rng, self.names, self.mixed = random.Random(seed), names, mixed
        self.variables = [self.variable(name) for name in "xyz"]
        self.pool = list(self.variables)
        columns = {var: np.array(values, var.dtype.as_numpy()) for var, values, _ in self.variables}
        self.lanes = Lanes(columns, np.arange(POINTS), np.arange(POINTS))

    def variable(self, name):
        rng, multiple = self.rng, self.rng.choice([1, 1, 1, 2, 3, 8])
        lo = rng.choice([0, 0, 0, 1, 5, -1, -9]) * multiple
        hi = lo + rng.choice([0, 1, 3, 7, 15, 31, 127, 1000, *[2**27] * self.mixed]) * multiple
        values = [rng.choice([lo, hi, rng.randrange(lo, hi + 1, multiple)]) for _ in range(POINTS // 2)]
        values += [rng.randrange(lo, hi + 1, multiple) for _ in range(POINTS // 2)]
        bounds = rng.choice([(lo, hi), (lo, hi), (lo, hi), (lo, math.inf), (-math.inf, hi), (-math.inf, math.inf)])
        var = E.Var(name, rng.choice([int32, int32, int64]) if self.mixed else int32, *bounds, multiple)
        return Sample(var, values, f"{name}:{var.dtype}{list(bounds)}/{multiple}")

    def pick(self, dtype=None):
        return self.rng.choice(
            [sample for sample in self.pool[-8:] + self.variables if dtype in (None, sample.expr.dtype)]
            or [self.number(dtype)]
        )

    def number(self, dtype, value=None):
        large = [255, 2**16, 2**30, 2**31 - 1, -(2**31)] * self.mixed
        value = wrapped(self.rng.choice(NUMBERS + large) if value is None else value, dtype)
        return Sample(E.const(value, dtype), [value] * POINTS, str(value))

    def checked(self, expr, values, text):
        with np.errstate(all="ignore"):
            actual = self.lanes.each(evaluate(expr, self.lanes)).tolist()
        context = f"{text} became {expr!r}, in [{expr.lo}, {expr.hi}] by {expr.multiple}"
        assert actual == values, context
        assert expr.lo <= min(values) and max(values) <= expr.hi, context
        assert all(value % expr.multiple == 0 if expr.multiple else value == 0 for value in values), context
        return Sample(expr, values, text)

    def apply(self, name, *args):
        dtype = args[0].expr.dtype
        if (name.endswith(("div", "mod")) and 0 in args[1].values) or (
            name in ("shl", "shr") and not set(args[1].values) <= set(range(dtype.bits))
        ):
            raise Undefined
        exact = list(map({**BINARY, **UNARY}[name], *(arg.values for arg in args)))
        values = [wrapped(value, dtype) for value in exact]
        if values != exact and dtype in (int32, int64) and name != "shl":
            raise Undefined
        text = f"{name}({', '.join(arg.text for arg in args)})"
        return self.checked(E.op(name, *(arg.expr for arg in args)), values, text)

    def condition(self, depth=0):
        kind = self.rng.choice([*E.COMPARISONS, "and", "or", "not"] if depth < 2 else E.COMPARISONS)
        if kind in E.COMPARISONS:
            a = self.pick()
            near = self.number(a.expr.dtype, self.rng.choice([min, max])(a.values) + self.rng.randint(-1, 1))
            args, function = [a, self.rng.choice([near, self.pick(a.expr.dtype)])], getattr(operator, kind)
            self.rng.shuffle(args)
        else:
            args = [self.condition(depth + 1) for _ in range(E.ARITY[kind])]
            function = operator.not_ if kind == "not" else BINARY[kind]
        text = f"{kind}({', '.join(arg.text for arg in args)})"
        values = list(map(function, *(arg.values for arg in args)))
        return self.checked(E.op(kind, *(arg.expr for arg in args)), values, text)

    def step(self):
        rng, name, a = self.rng, self.rng.choice(self.names), self.pick()
        dtype = a.expr.dtype
        if name == "cast":
            source, to = rng.choice([a, a, a, self.condition()]), rng.choice([int32, int32, int64, int64, *NARROW])
            values = [wrapped(int(value), to) for value in source.values]
            return self.checked(E.cast(source.expr, to), values, f"{to}({source.text})")
        if name == "select":
            test, b = self.condition(), self.pick(dtype)
            values = [x if chosen else y for chosen, x, y in zip(test.values, a.values, b.values, strict=True)]
            return self.checked(E.select(test.expr, a.expr, b.expr), values, f"select({test.text}, {a.text}, {b.text})")
        if name == "digits":
            radix, extent, scale = (self.number(dtype, rng.choice([2, 3, 4, 8])) for _ in range(3))
            high = self.apply("floordiv", a, radix)
            high = rng.choice([high, self.apply("floormod", high, extent)])
            step = rng.choice([radix, radix, scale])
            return self.apply("add", self.apply("mul", high, step), self.apply("floormod", a, radix))
        if name in UNARY:
            return self.apply(name, a)
        b = self.number(dtype) if rng.random() < (0.3 if name in ("add", "sub") else 0.75) else self.pick(dtype)
        return self.apply(name, *((b, a) if rng.random() < 0.1 else (a, b)))

    def grow(self, steps):
        for _ in range(steps):
            try:
                sample = self.step()
            except Undefined:
                continue
            if len(sample.text) < 1500 and not isinstance(sample.expr, E.Const):
                self.pool.append(sample)
        return self.pool


MIXES = {
    "indexing": ([*INDEXING, "digits"], False),
    "int32": ([*INDEXING, *BINARY, *UNARY, "select", "select", "digits"], False),
    "all types": ([*INDEXING, *BINARY, *UNARY, "select", "select", *["cast"] * 8], True),
}


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 4000), marks=pytest.mark.sweep)], ids=str)
@pytest.mark.parametrize("mix", MIXES)
def test_values_intervals_and_divisors_survive_simplification(mix, seeds):
    built = 0
    for seed in seeds:
        generator = Generator(seed, *MIXES[mix])
        for expr, values, text in generator.grow(40):
            point = {var: E.const(column[seed % POINTS], var.dtype) for var, column, _ in generator.variables}
            assert E.as_int(expr.substitute(point)) == values[seed % POINTS], text
            built += 1
    assert built > 15 * len(seeds)


@pytest.mark.parametrize("shape", [(4, 8), (3, 5, 7), (2, 3, 6, 4)])
def test_splitting_and_joining_digits_cancel(shape):
    indices, offset = tuple(E.Var.counter("i", n) for n in shape), E.Var.counter("offset", math.prod(shape))
    assert flatten(unflatten(offset, shape), shape) == offset
    assert unflatten(flatten(indices, shape), shape) == indices


def test_differences_cancel_and_products_widen_first():
    k, n = E.Var("k"), E.Var("n")
    assert E.as_int((k + 1) * 64 + n - (n + k * 64)) == 64
    wide = E.cast(k * n + k * 4096, int64)
    assert evaluate(wide, Lanes.one({k: np.int32(2**20), n: np.int32(2**20)})) == 2**40 + 2**32


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64])
def test_float_constants_fold_in_their_own_type(dtype):
    numbers = [0.0, -0.0, 0.1, -3.0, 257.0, 6e4, 1e-7, 3e38, math.inf, math.nan]
    for name, a, b in itertools.product(["add", "sub", "mul", *E.COMPARISONS], numbers, numbers):
        x, y = E.const(a, dtype), E.const(b, dtype)
        with np.errstate(all="ignore"):
            expected = getattr(operator, name)(*np.array([x.value, y.value]).astype(dtype.as_numpy()))
        folded = E.op(name, x, y)
        assert repr(folded.value) == repr(bool(expected) if folded.dtype is bool_ else float(expected))


def test_float_identities_that_nan_or_signed_zero_would_break_are_left_alone():
    x = E.Var("x", dtypes.float32)
    lanes = Lanes({x: np.float32([math.nan, -0.0, math.inf])}, np.arange(3), np.arange(3))
    with np.errstate(all="ignore"):
        results = [evaluate(e, lanes).tolist() for e in (x * 0, x - x, x + 0, E.eq(x, x), E.negate(E.lt(x, 1)))]
    assert repr(results) == repr(
        [
            [math.nan, -0.0, math.nan],
            [math.nan, 0.0, math.nan],
            [math.nan, 0.0, math.inf],
            [False, True, True],
            [True, False, True],
        ]
    )
