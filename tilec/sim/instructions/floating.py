"""Floating-point arithmetic and comparisons."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from tilec.sim.approximations import APPROXIMATIONS, reciprocal
from tilec.sim.decode import Op, lanewise, reader, translates
from tilec.sim.formats import F32, F64, FORMATS, larger, round_directed, round_to_odd, smaller, two_sum
from tilec.sim.instructions.integer import LOGIC, ORDERINGS, combine_predicates, integer_ordering
from tilec.sim.lanes import UNSIGNED, WARP, Array, mask_of, spread
from tilec.sim.machine import Step, Strand, Wait
from tilec.sim.races import mention
from tilec.sim.report import Form
from tilec.sim.syntax import TYPE_BITS

ROUNDINGS = ("rn", "rz", "rm", "rp")
_HARMLESS_ERROR = 2.0**-10
_Function = Callable[..., Any]

# Operations with one rounding. The same spelling serves arrays and fractions.
_EXACT: dict[str, _Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
}


def _decoder(kind: str, flush: bool) -> Callable[[Array], Array]:
    """Registers to float64, with a column for each half of a pair."""
    form, pairs = FORMATS[kind.removesuffix("x2")], kind.endswith("x2")
    codes = UNSIGNED[form.bits]

    def decode(bits: Array) -> Array:
        values = form.decode(bits.view(codes).reshape(-1, 2) if pairs else bits.view(codes))
        return form.flush(values) if flush else values

    return decode


def _in_float64(op: Op, function: _Function, mode: str = "rn") -> Step:
    """Applies `function` to the operands as float64, then the modifiers, and rounds to the instruction's type."""
    (kind,), flush, saturate, rectify = op.types, bool(op.take("ftz")), op.take("sat"), op.take("relu")
    form, decode = FORMATS[kind.removesuffix("x2")], _decoder(kind, flush)

    def compute(*operands: Array) -> Array:
        result = function(*map(decode, operands))
        if saturate:
            result = np.where(result > 0, np.minimum(result, 1), 0.0)
        if rectify:
            result = np.where(result <= 0, 0.0, result)
        codes = form.encode(result, mode)
        if flush:
            sign = codes & 1 << form.bits - 1
            codes = np.where(codes ^ sign < 1 << form.fraction, sign, codes)
        return codes.ravel()

    return lanewise(op, compute, [kind] * (len(op.operands) - 1), kind)


def _sum(a: Array, b: Array, mode: str) -> Array:
    """a + b for a second rounding. An exact zero is negative only when rounding down."""
    if mode == "rm":
        return -round_to_odd(*two_sum(-a, -b))
    return round_to_odd(*two_sum(a, b))


def _fma32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)
    total: Array = product + c
    nearest = total.astype(np.float32)
    # Rounding twice can go wrong only if the float64 sum lies half way between two float32 values.
    if np.count_nonzero(total.view(np.uint64) << 36) < len(total) and np.count_nonzero(nearest != total):
        return _sum(product, c.astype(np.float64), "rn").astype(np.float32)
    return nearest


def _exact64(name: str, mode: str) -> _Function:
    """A float64 operation that numpy lacks, lane by lane in rational arithmetic."""

    def one(plain: float, *operands: float) -> tuple[float, int]:
        if name == "fma" and math.isinf(operands[2]) and all(map(math.isfinite, operands[:2])):
            return operands[2], 0
        if not all(map(math.isfinite, operands)) or (name in ("div", "rcp", "sqrt") and operands[-1] == 0):
            return plain, 0
        if name == "sqrt":
            lacking = Fraction(operands[0]) - Fraction(plain) ** 2 if plain == plain else 0
            return plain, (lacking > 0) - (lacking < 0)
        exact = _EXACT[name](*map(Fraction, operands))
        if exact == 0:
            return (plain if plain == 0 else 0.0), 0
        try:
            nearest = float(exact)
        except OverflowError:
            return (math.inf, -1) if exact > 0 else (-math.inf, 1)
        return nearest, 0 if mode == "rn" else (exact > nearest) - (exact < nearest)

    def compute(*operands: Array) -> Array:
        columns = [array.tolist() for array in np.broadcast_arrays(_EXACT[name](*operands), *operands)]
        nearest, lacking = np.array(list(map(one, *columns))).T
        return np.ascontiguousarray(round_directed(nearest, lacking, mode))

    return compute


@translates(*_EXACT, "mad", floats=True)
def _arithmetic(op: Op) -> Step:
    if len(op.types) == 2:
        return _mixed_precision(op)
    step = _fusable(op) if op.name in ("add", "sub", "mul") and op.modifiers in ([], ["ftz"]) else _rounded(op)
    if op.types != ["f32x2"]:
        return step
    form = Form("packed float32", op.name)

    def noted(strand: Strand) -> Wait | None:
        strand.warp.launch.forms.add(form)
        return step(strand)

    return noted


def _rounded(op: Op) -> Step:
    (kind,), name, mode = op.types, op.name.replace("mad", "fma"), op.take(*ROUNDINGS) or "rn"
    function, inputs, approximate = _EXACT[name], op.types * (len(op.operands) - 1), op.take("approx", "full")
    if kind == "f64" and approximate:
        return _upper_word(op, function)
    if kind == "f64":
        return lanewise(op, function if mode == "rn" and name != "fma" else _exact64(name, mode), inputs, kind)
    if approximate:
        return _quotient(op, is_full_range=approximate == "full") if name == "div" else _approximate(op)
    if kind == "f32" and mode == "rn" and op.modifiers in ([], ["ftz"]):
        return _in_float32(op, _fma32 if name == "fma" else function)
    sums: dict[str, _Function] = {
        "add": lambda a, b: _sum(a, b, mode),
        "sub": lambda a, b: _sum(a, -b, mode),
        "fma": lambda a, b, c: _sum(a * b, c, mode),
    }
    return _in_float64(op, sums.get(name, function), mode)


def _fusable(op: Op) -> Step:
    """An instruction that names no rounding. ptxas may fuse such a product into such a sum, and nearly always does."""
    (kind,), flush, storage = op.types, "ftz" in op.modifiers, op.storage
    apart, bits = _rounded(op), TYPE_BITS[kind]
    readers = [reader(op, operand, f"b{bits}") for operand in op.operands[1:]]
    d = op.written[0]
    if op.name == "mul":
        kept = storage.factors.setdefault(d, [storage.slot((d, n, "factor"), bits) for n in range(2)])
        op.written += kept

        def keep_factors(strand: Strand) -> None:
            for slot, read in zip(kept, readers, strict=True):
                strand.registers[slot] = np.resize(read(strand.registers), WARP)
            apart(strand)

        return keep_factors
    slots = [op.source(operand, kind) for operand in op.operands[1:]]
    at = next((n for n, slot in enumerate(slots) if slot in storage.factors), None)
    if at is None:
        return apart
    form, decode, signs = FORMATS[kind.removesuffix("x2")], _decoder(kind, flush), (1, -1 if op.name == "sub" else 1)
    fma = _exact64("fma", "rn") if kind == "f64" else lambda a, b, c: _sum(a * b, c, "rn")

    def fuse(strand: Strand) -> None:
        registers = strand.registers
        a, b = (decode(spread(registers[slot], bits)) for slot in storage.factors[slots[at]])
        terms = [decode(read(registers)) for read in readers]
        apart(strand)
        plain = decode(spread(registers[d], bits))
        is_product = form.round(a * b) == terms[at]  # unless the register has since been given something else
        total = np.where(is_product, fma(signs[at] * a, b, signs[1 - at] * terms[1 - at]), plain)
        registers[d] = form.encode(form.flush(total) if flush else total).ravel().view(UNSIGNED[bits])
        differs = np.abs(total - plain) > np.maximum(np.abs(plain), _HARMLESS_ERROR)
        if mask_of(differs.reshape(WARP, -1).any(axis=1)) & strand.mask:
            lead = "a product cancels, so the result depends on whether ptxas fuses it (build with --fmad=false), in"
            strand.warp.launch.warnings.setdefault(op.instruction, " ".join(mention(lead, op.instruction)))

    return fuse


def _quotient(op: Op, is_full_range: bool) -> Step:
    """a times 1 / b. Only div.full scales a huge b, whose reciprocal is otherwise flushed to zero."""
    return _in_float64(op, lambda a, b: a * (reciprocal(b) if is_full_range else F32.flush(reciprocal(b))))


def _mixed_precision(op: Op) -> Step:
    """An f32 sum of which the first term is 16 bits wide, or a product of two such."""
    (wide, narrow), mode = op.types, op.take(*ROUNDINGS) or "rn"
    sign, inputs = {"add": 1, "fma": 1, "sub": -1}[op.name], [narrow] * (len(op.operands) - 2) + [wide]

    def function(*operands: Array) -> Array:
        term = reduce(operator.mul, map(FORMATS[narrow].decode, operands[:-1]))
        return F32.encode(_sum(term, sign * F32.decode(operands[-1]), mode), mode)

    return lanewise(op, function, inputs, wide)


def _in_float32(op: Op, function: _Function) -> Step:
    inputs = ["f32"] * (len(op.operands) - 1)
    if op.take("ftz"):
        return lanewise(op, lambda *operands: F32.flush(function(*map(F32.flush, operands))), inputs, "f32")
    return lanewise(op, function, inputs, "f32")


def _upper_word(op: Op, function: _Function) -> Step:
    """The seeds of float64 division and roots, which take and give only the upper 32 bits."""
    upper = np.uint64(0xFFFFFFFF << 32)
    if not op.take("ftz"):
        return lanewise(op, function, ["f64"], "f64")

    def seed(bits: Array) -> Array:
        return F64.flush(function(F64.flush((bits & upper).view(np.float64)))).view(np.uint64) & upper

    return lanewise(op, seed, ["b64"], "b64")


@translates("ex2", "lg2", "sin", "cos", "tanh", "rsqrt", floats=True)
def _transcendental(op: Op) -> Step:
    op.ignore("approx")
    if op.types == ["f64"] and op.name == "rsqrt":
        return _upper_word(op, lambda a: 1 / np.sqrt(a))
    return _approximate(op)


def _approximate(op: Op) -> Step:
    function, form = APPROXIMATIONS[op.name], FORMATS[op.types[0].removesuffix("x2")]
    if form is F32:
        return _in_float32(op, lambda a: function(a.astype(np.float64), form).astype(np.float32))
    return _in_float64(op, lambda a: function(a, form))


@translates("min", "max", floats=True)
def _extreme(op: Op) -> Step:
    pick, keeps_nan = smaller if op.name == "min" else larger, op.take("NaN")
    xor_sign, magnitudes = op.take("xorsign"), op.take("abs")

    def function(*operands: Array) -> Array:
        result = reduce(pick, map(np.abs, operands) if magnitudes else operands)
        if xor_sign:
            result = np.where(np.signbit(operands[0]) ^ np.signbit(operands[1]), -result, result)
        if keeps_nan:
            result = np.where(reduce(operator.or_, map(np.isnan, operands)), np.nan, result)
        return result

    return _in_float32(op, function) if op.types == ["f32"] else _in_float64(op, function)


@translates("abs", "neg", "copysign", floats=True)
def _sign(op: Op) -> Step:
    (kind,), bits = op.types, TYPE_BITS[op.types[0]]
    if "ftz" in op.modifiers:
        return _in_float64(op, np.abs if op.name == "abs" else np.negative)
    unsigned = UNSIGNED[bits]
    sign = unsigned.type(1 << bits - 1 | kind.endswith("x2") << bits // 2 - 1)
    forms: dict[str, _Function] = {
        "abs": lambda a: a.view(unsigned) & ~sign,
        "neg": lambda a: a.view(unsigned) ^ sign,
        "copysign": lambda a, b: a.view(unsigned) & sign | b.view(unsigned) & ~sign,
    }
    return lanewise(op, forms[op.name], op.types * (len(op.operands) - 1), kind)


@translates("testp", floats=True)
def _classify(op: Op) -> Step:
    least = 2.0 ** FORMATS[op.types[0]].min_exponent
    tests: dict[str, _Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= least) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < least) & (a != 0),
    }
    return lanewise(op, tests[op.take(*tests)], op.types, "pred")


_COMPARISONS: dict[str, _Function] = {
    **ORDERINGS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _comparison(op: Op, kind: str) -> _Function:
    if "f" not in kind:
        return integer_ordering(op)
    compare, flush = _COMPARISONS[op.take(*_COMPARISONS)], bool(op.take("ftz"))
    if kind in ("f32", "f64") and not flush:
        return compare
    decode = _decoder(kind, flush)
    return lambda a, b: compare(decode(a), decode(b))


@translates("setp", floats=True)
def _compare(op: Op) -> Step:
    (kind,), compare = op.types, _comparison(op, op.types[0])
    if not kind.endswith("x2"):
        return combine_predicates(op, lambda: lanewise(op, compare, [kind] * 2, "pred"))
    (low, high), a, b = op.target_pair(op.operands[0], 1), *map(op.source, op.operands[1:])

    def step(strand: Strand) -> None:
        registers = strand.registers
        flags = compare(spread(registers[a], 32), spread(registers[b], 32))
        registers[low], registers[high] = mask_of(flags[:, 0]), mask_of(flags[:, 1])

    return step


@translates("set")
def _set(op: Op) -> Step:
    (output, kind), logic = op.types, op.take(*LOGIC)
    compare, bits = _comparison(op, kind), 16 if kind.endswith("x2") else TYPE_BITS[output]
    true = FORMATS[output.removesuffix("x2")].encode(np.ones(1)) if "f" in output else ~np.zeros(1, UNSIGNED[bits])

    def function(a: Array, b: Array, c: Array | None = None) -> Array:
        flags = compare(a, b)
        if c is not None:
            flags = LOGIC[logic](flags.reshape(len(flags), -1), c.reshape(WARP, 1))
        return np.asarray(flags * true).ravel()

    return lanewise(op, function, [kind, kind, "pred"][: 2 + bool(logic)], output)


@translates("slct")
def _select_by_sign(op: Op) -> Step:
    (kind, test), flush = op.types, op.take("ftz")

    def function(a: Array, b: Array, c: Array) -> Array:
        return np.where((F32.flush(c) if flush else c) >= 0, a, b)

    return lanewise(op, function, [kind, kind, test], kind)
