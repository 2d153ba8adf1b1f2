"""Integer arithmetic, logic and comparisons.

Each operation is defined on Python integers, which serves uniform values. The common ones have an array form as well.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilec.sim.decode import Op, dtype_of, lanewise, translates
from tilec.sim.lanes import ALL_LANES, LANES, UNSIGNED, WARP, Array, Value, collapse, signed
from tilec.sim.machine import Step, Strand
from tilec.sim.syntax import TYPE_BITS

LOGIC: dict[str, Callable[[Any, Any], Any]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_UNSIGNED_ORDERINGS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def integer_op(
    op: Op, scalar: Callable[..., int], vector: Callable[..., Array] | None, inputs: Sequence[str], output: str
) -> Step:
    """`d = scalar(a, b, ...)` in every lane. Without `vector`, lanes that differ are computed one by one."""
    unsigned = UNSIGNED.get(TYPE_BITS[output])

    def one_by_one(*arrays: Array) -> Array:
        columns = [array.tolist() * (WARP // len(array)) for array in arrays]
        return np.array([result & ones for result in map(scalar, *columns)], unsigned)

    per_lane = lanewise(op, vector or one_by_one, inputs, output)
    d = op.written[-1]
    ones = ALL_LANES if output == "pred" else (1 << TYPE_BITS[output]) - 1
    extends = op.bits(d) > TYPE_BITS[output] and output[0] == "s"
    sources = [
        (op.source(operand, kind), (1 << TYPE_BITS[kind]) - 1, (kind[0] == "s") << TYPE_BITS[kind] - 1)
        for operand, kind in zip(op.operands[1:], inputs, strict=True)
    ]

    def step(strand: Strand) -> None:
        registers, values = strand.registers, []
        for slot, width, sign in sources:
            value = registers[slot]
            if value.__class__ is not int:
                per_lane(strand)
                return
            values.append((value & width ^ sign) - sign)
        registers[d] = scalar(*values) & ones

    return per_lane if extends else step


def _wrapping(op: Op, function: Callable[[Value, Value], Value], kind: str) -> Step:
    """An operation that needs no sign, and that integers and arrays spell alike."""
    a, b = (op.source(operand, kind) for operand in op.operands[1:])
    d, ones = op.target(op.operands[0]), ALL_LANES if kind == "pred" else (1 << TYPE_BITS[kind]) - 1

    def step(strand: Strand) -> None:
        registers = strand.registers
        result = function(registers[a], registers[b])
        registers[d] = result & ones if result.__class__ is int else result

    if b not in op.storage.constants or kind == "pred":
        return step
    # numpy takes twice as long over a Python integer as over an array.
    number = op.storage.initial[b]
    array = np.array(number, UNSIGNED[TYPE_BITS[kind]])

    def with_immediate(strand: Strand) -> None:
        value = strand.registers[a]
        strand.registers[d] = function(value, number) & ones if value.__class__ is int else function(value, array)

    return with_immediate


def _then_collapse(op: Op, step: Step) -> Step:
    """For operations that often drop what tells lanes apart, as `threadIdx.x / 32` does."""
    d = op.written[-1]

    def collapsing(strand: Strand) -> None:
        step(strand)
        if strand.registers[d].__class__ is not int:
            strand.registers[d] = collapse(strand.registers[d])

    return collapsing


def _wide(kind: str) -> str:
    return f"{kind[0]}{2 * TYPE_BITS[kind]}"


def _clamp_s32(value: int) -> int:
    return min(max(value, -(2**31)), 2**31 - 1)


def _pairs(op: Op, function: Callable[[Array, Array], Array]) -> Step:
    (kind,) = op.types
    half = dtype_of(kind[:3])
    return lanewise(op, lambda a, b: function(*(x.view(half).reshape(-1, 2) for x in (a, b))).ravel(), [kind] * 2, kind)


@translates("and", "or", "xor")
def _logic(op: Op) -> Step:
    step = _wrapping(op, LOGIC[op.name], op.types[0])
    return _then_collapse(op, step) if op.name == "and" and op.types != ["pred"] else step


@translates("not")
def _not(op: Op) -> Step:
    op.operands = (*op.operands, "-1")
    return _wrapping(op, operator.xor, op.types[0])


@translates("add", "sub", "addc", "subc")
def _add(op: Op) -> Step:
    (kind,), function = op.types, getattr(operator, op.name[:3])
    if op.name[3:] or "cc" in op.modifiers:
        return _with_carry(op, lambda a, b, carry: function(function(a, b), carry))
    if "x2" in kind:
        return _pairs(op, function)
    if op.take("sat"):
        return integer_op(op, lambda a, b: _clamp_s32(function(a, b)), None, [kind] * 2, kind)
    return _wrapping(op, function, kind)


def _with_carry(op: Op, function: Callable[..., int]) -> Step:
    """Extended precision. `function` takes unsigned operands and the carry, and returns the sum uncut."""
    (kind,), bits = op.types, TYPE_BITS[op.types[0]]
    carry, d = op.storage.slot("carry", 32), op.target(op.operands[0])
    sources = [op.source(operand, kind) for operand in op.operands[1:]]
    sources.append(carry if op.name.endswith("c") else op.storage.constant(0, 32))
    if carries_out := op.take("cc"):
        op.written.append(carry)

    def step(strand: Strand) -> None:
        registers = strand.registers
        values = [registers[slot] for slot in sources]
        sums = list(map(function, *([v] * WARP if v.__class__ is int else v.tolist() for v in values)))
        registers[d] = np.array([total % (1 << bits) for total in sums], UNSIGNED[bits])
        if carries_out:
            registers[carry] = np.array([total >> bits & 1 for total in sums], np.uint32)

    return step


@translates("mul", "mad", "madc", "mul24", "mad24")
def _multiply(op: Op) -> Step:
    (kind,), part, adds = op.types, op.take("lo", "hi", "wide"), op.name.startswith("mad")
    bits, output = TYPE_BITS[kind], _wide(kind) if part == "wide" else kind
    shift, inputs = bits * (part == "hi"), [kind, kind, output][: 2 + adds]

    def narrowed(value: int, width: int) -> int:
        return signed(value % (1 << width), width) if kind[0] == "s" else value % (1 << width)

    if op.name == "madc" or "cc" in op.modifiers:
        return _with_carry(
            op, lambda a, b, c, carry: (narrowed(a, bits) * narrowed(b, bits) >> shift) % (1 << bits) + c + carry
        )
    if op.name.endswith("24"):
        return integer_op(
            op, lambda a, b, c=0: (narrowed(a, 24) * narrowed(b, 24) >> shift // 2) + c, None, inputs, kind
        )
    if part == "lo" and not adds:
        return _wrapping(op, operator.mul, kind)

    wide = dtype_of(_wide(kind) if bits < 64 else kind)

    def vector(a: Array, b: Array, c: Array | None = None) -> Array:
        product: Array = a * b if part == "lo" else a.astype(wide) * b.astype(wide)
        if shift:
            product = (product >> shift).astype(a.dtype)
        return product if c is None else product + c

    return integer_op(op, lambda a, b, c=0: (a * b >> shift) + c, None if shift == 64 else vector, inputs, output)


@translates("div", "rem")
def _divide(op: Op) -> Step:
    """The quotient is cut towards zero. Dividing by zero is not defined, and gives all ones."""
    (kind,), wants_quotient = op.types, op.name == "div"

    def scalar(a: int, b: int) -> int:
        if b == 0:
            return -1
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return quotient if wants_quotient else a - quotient * b

    def vector(a: Array, b: Array) -> Array:
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~b, (a - remainder) // b if wants_quotient else remainder)

    return _then_collapse(op, integer_op(op, scalar, vector, [kind] * 2, kind))


@translates("min", "max")
def _extreme(op: Op) -> Step:
    (kind,), floor = op.types, 0 if op.take("relu") else None
    scalar, vector = (min, np.minimum) if op.name == "min" else (max, np.maximum)

    def rectified(a: Array, b: Array) -> Array:
        return np.asarray(vector(a, b) if floor is None else np.maximum(vector(a, b), floor))

    if "x2" in kind:
        return _pairs(op, rectified)
    return integer_op(op, scalar if floor is None else lambda a, b: max(scalar(a, b), 0), rectified, [kind] * 2, kind)


@translates("shl", "shr")
def _shift(op: Op) -> Step:
    (kind,), function = op.types, operator.lshift if op.name == "shl" else operator.rshift
    bits = TYPE_BITS[kind]
    step = integer_op(
        op,
        lambda a, n: function(a, min(n, bits)),
        lambda a, n: function(a, np.minimum(n, bits).astype(a.dtype)),  # numpy too shifts everything out
        [kind, "u32"],
        kind,
    )
    if str(op.operands[2]).isdigit() and int(str(op.operands[2])) < bits:
        count = int(str(op.operands[2]))
        if kind[0] != "s":
            step = _wrapping(op, function, kind)
        else:
            step = integer_op(op, function, lambda a, _: a >> count, [kind, "u32"], kind)
    return _then_collapse(op, step) if op.name == "shr" else step


@translates("shf")
def _funnel_shift(op: Op) -> Step:
    left, wraps = op.take("l", "r") == "l", op.take("wrap", "clamp") == "wrap"

    def vector(low: Array, high: Array, n: Array) -> Array:
        both, n = high.astype(np.uint64) << 32 | low, n & 31 if wraps else np.minimum(n, 32)
        return np.asarray(both << n >> 32 if left else both >> n).astype(np.uint32)

    return lanewise(op, vector, ["u32"] * 3, "b32")


@translates("lop3")
def _lookup_logic(op: Op) -> Step:
    table, op.operands = op.immediate(op.operands[4]), op.operands[:4]

    def function(a: Any, b: Any, c: Any) -> Any:
        result = (a | b | c) & 0
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return integer_op(op, function, function, ["b32"] * 3, "b32")


# For each mode of prmt, the selector that each value of the operand's low two bits stands for.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@lru_cache(maxsize=1024)
def _byte_picks(selectors: bytes) -> tuple[Array, Array | None]:
    """Which of each lane's 8 bytes make its result, and which of them are to be replaced by their sign."""
    nibbles = np.frombuffer(selectors, np.uint32)[:, None] >> np.arange(0, 16, 4) & 15
    return 8 * LANES[:, None] + (nibbles & 7), nibbles >= 8 if (nibbles >= 8).any() else None


@translates("prmt")
def _permute(op: Op) -> Step:
    mode = _PERMUTE_MODES.get(op.take(*_PERMUTE_MODES))

    def vector(a: Array, b: Array, selector: Array) -> Array:
        both = np.empty((WARP, 2), np.uint32)
        both[:, 0], both[:, 1] = a, b
        picks, signs = _byte_picks((np.array(mode, np.uint32)[selector & 3] if mode else selector).tobytes())
        picked = both.view(np.int8).take(picks)
        result: Array = (picked if signs is None else np.where(signs, picked >> 7, picked)).view(np.uint32).ravel()
        return result[: max(len(a), len(b), len(selector))]

    return lanewise(op, vector, ["b32"] * 3, "b32")


@translates("bfe")
def _extract(op: Op) -> Step:
    (kind,), bits = op.types, TYPE_BITS[op.types[0]]

    def scalar(a: int, start: int, length: int) -> int:
        length &= 255
        field = a >> (start & 255) & (1 << length) - 1
        return signed(field, length) if kind[0] == "s" and length else field

    vector = None
    if all(str(operand).isdigit() for operand in op.operands[2:]):
        start, length = map(op.immediate, op.operands[2:])
        if length > 0 and start + length <= bits:

            def vector(a: Array, *_: Array) -> Array:
                return a << bits - start - length >> bits - length

    return _then_collapse(op, integer_op(op, scalar, vector, [kind, "u32", "u32"], kind))


def _insert(field: int, base: int, start: int, length: int) -> int:
    mask = (1 << (length & 255)) - 1 << (start & 255)
    return base & ~mask | field << (start & 255) & mask


def _find_nth_set(mask: int, base: int, offset: int) -> int:
    places = range(base, -1, -1) if offset < 0 else range(base, WARP if offset else base + 1)
    found = [place for place in places if mask >> place & 1]
    return found[max(abs(offset), 1) - 1] if len(found) >= max(abs(offset), 1) else -1


@translates("abs", "neg", "cnot", "popc", "clz", "brev", "bfi", "fns", "sad")
def _plain(op: Op) -> Step:
    (kind,), bits = op.types, TYPE_BITS[op.types[0]]
    forms: dict[str, tuple[Callable[..., int], Callable[..., Array] | None, list[str], str]] = {
        "abs": (abs, np.abs, [kind], kind),
        "neg": (operator.neg, np.negative, [kind], kind),
        "cnot": (lambda a: int(a == 0), None, [kind], kind),
        "popc": (int.bit_count, lambda a: np.bitwise_count(a).astype(np.uint32), [kind], "u32"),
        "clz": (lambda a: bits - a.bit_length(), None, [kind], "u32"),
        "brev": (lambda a: int(f"{a:0{bits}b}"[::-1], 2), None, [kind], kind),
        "bfi": (_insert, None, [kind, kind, "u32", "u32"], kind),
        "fns": (_find_nth_set, None, ["b32", "u32", "s32"], "b32"),
        "sad": (lambda a, b, c: abs(a - b) + c, None, [kind] * 3, kind),
    }
    return integer_op(op, *forms[op.name])


@translates("bfind")
def _find_top_bit(op: Op) -> Step:
    (kind,), as_shift = op.types, op.take("shiftamt")

    def scalar(a: int) -> int:
        place = (~a if a < 0 else a).bit_length() - 1
        return TYPE_BITS[kind] - 1 - place if as_shift and place >= 0 else place

    return integer_op(op, scalar, None, [kind], "u32")


@translates("szext", "bmsk")
def _field(op: Op) -> Step:
    (kind,), wraps = op.types, op.take("wrap", "clamp") == "wrap"

    def width(n: int) -> int:
        return n & 31 if wraps else min(n, 32)

    def extend(a: int, n: int) -> int:
        field = a % (1 << width(n))
        return signed(field, width(n)) if kind[0] == "s" and width(n) else field

    if op.name == "szext":
        return integer_op(op, extend, None, [kind, "u32"], kind)
    return integer_op(op, lambda start, n: (1 << width(n)) - 1 << width(start), None, ["u32"] * 2, kind)


@translates("dp4a", "dp2a")
def _dot(op: Op) -> Step:
    count = 4 if op.name == "dp4a" else 2
    a_part, b_part = dtype_of(f"{op.types[0][0]}{32 // count}"), dtype_of(f"{op.types[1][0]}8")
    chosen = slice(2, 4) if op.take("lo", "hi") == "hi" else slice(count)

    def vector(a: Array, b: Array, c: Array) -> Array:
        products = a.view(a_part).reshape(-1, count).astype(np.int64) * b.view(b_part).reshape(-1, 4)[:, chosen]
        return np.asarray(products.sum(axis=1) + c).astype(np.uint32)

    return lanewise(op, vector, ["b32"] * 3, "b32")


def combine_predicates(op: Op, compare: Callable[[], Step]) -> Step:
    """`setp p|q, a, b, c`: `compare` translates the plain form, and this adds `q` and the logic with `c`."""
    logic, operands = op.take(*LOGIC), op.operands
    if not logic and "|" not in str(operands[0]):
        return compare()
    (p, q), (c, flip) = op.target_pair(operands[0], 1), op.predicate(operands[3] if logic else "1")
    op.operands = (str(operands[0]).partition("|")[0], *operands[1:3])
    plain, function = compare(), LOGIC[logic or "and"]

    def step(strand: Strand) -> None:
        registers = strand.registers
        other = registers[c] ^ flip
        plain(strand)
        registers[q] = function(registers[p] ^ ALL_LANES, other)
        registers[p] = function(registers[p], other)

    return step


def integer_ordering(op: Op) -> Callable[[Any, Any], Any]:
    name = op.take(*ORDERINGS, *_UNSIGNED_ORDERINGS)
    return ORDERINGS[_UNSIGNED_ORDERINGS.get(name, name)]


@translates("setp")
def _compare(op: Op) -> Step:
    function = integer_ordering(op)
    return combine_predicates(op, lambda: integer_op(op, lambda a, b: -function(a, b), function, op.types * 2, "pred"))
