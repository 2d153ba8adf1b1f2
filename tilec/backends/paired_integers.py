"""Computes two small integers in the halves of one register, as the decoding of quantised weights needs them.

Bit operations keep the halves apart by themselves. A sum, a product or a shift does so if no half can pass 16 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilec import dtypes as t
from tilec.backends.calls import helper
from tilec.ir.expr import Const, Expr, Op, Sum, Var, as_int, cast, const, is_op, op

HALF = 16  # bits
FULL = (1 << HALF) - 1
Halves = tuple[Expr, Expr]  # a value in the even iteration, and in the odd one

_MASK_AND_FLIP = helper("""
    // (x & mask) ^ flip. From the two operators ptxas makes the same instruction, but sets up the mask again for each.
    DEVICE unsigned mask_and_flip(unsigned x, unsigned mask, unsigned flip) {
      asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flip));
      return x;
    }
""")


class Word(NamedTuple):
    bits: Expr  # a uint32, with the even iteration's value in the low half
    highest: int  # of either half


def twice(bits: int) -> Expr:
    return const(bits << HALF | bits, t.uint32)


def flipped(word: Expr, bits: int) -> Expr:
    """With these bits of each half inverted."""
    flip = twice(bits)
    if is_op(word, "xor") and isinstance(word.args[1], Const):
        word, flip = word.args[0], op("xor", word.args[1], flip)
    if is_op(word, "and") and isinstance(word.args[1], Const):
        return _MASK_AND_FLIP(*word.args, flip, dtype=t.uint32)
    return op("xor", word, flip)


def _is_small(number: Expr) -> bool:
    return number.dtype.is_integer and number.lo >= 0 and number.hi <= FULL


def _ones_up_to(highest: int) -> int:
    return (1 << highest.bit_length()) - 1


class PairedIntegers:
    """`pair` counts the pairs of iterations. `definitions` are of the variables that may be computed again."""

    def __init__(self, pair: Var, halves: Callable[[Expr], Halves], definitions: Mapping[Expr, Expr]) -> None:
        self._pair, self._halves, self._definitions = pair, halves, definitions
        self.operations = 0  # that it has done for both iterations at once

    def word(self, number: Expr) -> Word:
        """Of a number from 0 to 65,535."""
        if isinstance(number, Const):
            return Word(twice(int(number.value)), int(number.value))
        if number in self._definitions:
            return self.word(self._definitions[number])
        if is_op(number, "cast") and _is_small(number.args[0]) and number.args[0].hi <= number.dtype.highest:
            return self.word(number.args[0])
        if (word := self._fields(number) or self._computed(number)) is not None:
            self.operations += 1
            return word
        even, odd = (cast(half, t.uint32) for half in self._halves(number))
        return Word(op("or", even, op("shl", odd, HALF)), int(number.hi))

    def _computed(self, number: Expr) -> Word | None:
        if not isinstance(number, Op | Sum) or not all(map(_is_small, number.args)):
            return None
        if isinstance(number, Sum):
            return self._sum(dict(zip(number.args, number.factors, strict=True)), number.offset, number.dtype)
        if len(number.args) != 2:
            return None
        name, (a, b), constant = number.name, number.args, as_int(number.args[1])
        if name in ("and", "or", "xor"):
            x, y = self.word(a), self.word(b)
            highest = min(x.highest, y.highest) if name == "and" else _ones_up_to(max(x.highest, y.highest))
            return Word(op(name, x.bits, y.bits), highest)
        if name == "add":
            return self._sum({a: 2} if a == b else {a: 1, b: 1}, 0, number.dtype)
        if constant is None or (name in ("shl", "shr") and constant >= HALF):
            return None
        if name in ("mul", "shl"):
            return self._sum({a: constant if name == "mul" else 1 << constant}, 0, number.dtype)
        is_power = constant.bit_count() == 1
        if name == "floormod" and is_power:
            return Word(op("and", self.word(a).bits, twice(constant - 1)), constant - 1)
        if name == "shr" or (name == "floordiv" and is_power):
            x, shift = self.word(a), constant if name == "shr" else constant.bit_length() - 1
            return Word(op("and", op("shr", x.bits, shift), twice(_ones_up_to(x.highest >> shift))), x.highest >> shift)
        return None

    def _sum(self, terms: Mapping[Expr, int], offset: int, dtype: t.DType) -> Word | None:
        if min(offset, *terms.values()) < 0 or offset > FULL:
            return None
        words = [(self.word(term), factor) for term, factor in terms.items()]
        highest = offset + sum(word.highest * factor for word, factor in words)
        if highest > min(FULL, dtype.highest):
            return None
        first, *others = (word.bits * factor if factor != 1 else word.bits for word, factor in words)
        total = sum(others, first)
        return Word(total + twice(offset) if offset else total, highest)

    def _fields(self, number: Expr) -> Word | None:
        """`x >> shift & mask` of one `x`. A product copies both fields upwards, and a mask keeps one of each copy."""
        if not (is_op(number, "and") or is_op(number, "floormod")) or not is_op(shifted := number.args[0], "shr"):
            return None
        mask = (as_int(number.args[1]) or 0) - int(is_op(number, "floormod"))
        is_mask = 0 < mask <= FULL and (is_op(number, "and") or mask == _ones_up_to(mask))
        if not is_mask or len(set(self._halves(shifted.args[0]))) > 1:
            return None
        even, odd = self._halves(shifted.args[1])
        pairs = ({self._pair: const(n, self._pair.dtype)} for n in range(int(self._pair.hi) + 1))
        gaps = {as_int(odd.substitute(pair) - even.substitute(pair)) or 0 for pair in pairs}
        gap = gaps.pop()
        width = gap + mask.bit_length()
        if gaps or gap <= 0 or (gap != HALF and width > HALF - gap):
            return None
        both = cast(self._halves(shifted)[0], t.uint32)
        if gap != HALF:
            both = op("and", both, (1 << width) - 1) * (1 + (1 << HALF - gap))
        return Word(op("and", both, twice(mask)), mask)
