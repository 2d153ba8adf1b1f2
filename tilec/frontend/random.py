"""Random numbers: a Philox 4x32-10 stream for each thread, with the words that cuRAND gives for the same arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilec.dtypes import DType, bool_, float32, float64, int64, uint32, uint64
from tilec.frontend.buffers import Variable, write
from tilec.frontend.builder import current
from tilec.frontend.control import Guard, choose
from tilec.frontend.diagnostics import choice, error, here, operation, warn
from tilec.frontend.scalar import Scalar, convert, static_int, to_expr
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, const, eq, op, select
from tilec.ir.stmt import Draw, For

__all__ = ["rng_init", "rng_rand", "rng_rand_float"]

_PHILOX = "curandStatePhilox4_32_10_t"
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORDS = 4  # that one counter gives


def _variable(name: str, dtype: DType) -> Load:
    return Load(current().allocate(f"rng_{name}", (), dtype, "local"))


def _halves(value: Expr) -> tuple[Expr, Expr]:
    """The low and the high word."""
    return cast(value, uint32), cast(op("shr", value, 32), uint32)


@contextmanager
def _where(test: Expr) -> Iterator[None]:
    with Guard(Scalar(test)):
        yield


class Stream:
    """One thread's generator. `words` holds the four words among which `position` lies, unless it is their first."""

    def __init__(self) -> None:
        self.seed, self.sequence, self.position = (_variable(name, uint64) for name in ("seed", "sequence", "position"))
        self.words = [_variable(name, uint32) for name in "xyzw"]
        # Box-Muller makes normal numbers in pairs: for each type, the second one, and whether it is still to be used.
        self.spares: dict[DType, Load] = {dtype: _variable("spare", dtype) for dtype in (float32, float64)}
        self.has_spare: dict[DType, Load] = {dtype: _variable("has_spare", bool_) for dtype in (float32, float64)}

    def start(self, seed: Expr, sequence: Expr, position: Expr) -> None:
        for place, value in zip((self.seed, self.sequence, self.position), (seed, sequence, position), strict=True):
            write(place, value)
        for place in (*self.words, *self.spares.values(), *self.has_spare.values()):
            write(place, 0)
        if position.multiple % _WORDS:
            self._refill()

    def _refill(self) -> None:
        builder = current()
        counter = *_halves(op("shr", self.position, 2)), *_halves(self.sequence)
        for word, value in zip(self.words, counter, strict=True):
            write(word, value)
        builder.open("loop", [turn := Var.counter("round", _ROUNDS)])
        x, y, z, w = self.words
        (x_low, x_high), (z_low, z_high) = (
            _halves(builder.let(cast(word, uint64) * factor, "product"))
            for word, factor in zip((x, z), _MULTIPLIERS, strict=True)
        )
        keys = [
            half + cast(turn, uint32) * const(step, uint32)
            for half, step in zip(_halves(self.seed), _KEY_STEPS, strict=True)
        ]
        for word, value in ((x, z_high ^ y ^ keys[0]), (y, z_low), (z, x_high ^ w ^ keys[1]), (w, x_low)):
            write(word, value)
        builder.append(For(turn, as_expr(_ROUNDS), builder.close(), "unrolled", loc=here()))

    def word(self) -> Expr:
        builder = current()
        place = builder.let(op("and", cast(self.position, uint32), _WORDS - 1), "rng_word")
        with _where(eq(place, 0)):
            self._refill()
        chosen: Expr = self.words[-1]
        for number in reversed(range(_WORDS - 1)):
            chosen = select(eq(place, number), self.words[number], chosen)
        builder.emit(Draw(drawn := builder.result("drawn", uint32), chosen, loc=here()))
        write(self.position, self.position + 1)
        return drawn

    def uniform(self, dtype: DType) -> Expr:
        """In (0, 1], from one word."""
        return cast(self.word(), dtype) * 2.0**-32 + (2.0**-33 if dtype is float32 else 2.0**-32)

    def _fine_uniform(self, dtype: DType) -> Expr:
        """With as many random bits as the type can use."""
        if dtype is float32:
            return self.uniform(dtype)
        low, high = cast(self.word(), uint64), cast(self.word(), uint64)
        return cast(low ^ op("shl", high, 53 - 32), float64) * 2.0**-53 + 2.0**-54

    def normal(self, dtype: DType) -> Scalar:
        builder, spare, has_spare = current(), self.spares[dtype], self.has_spare[dtype]

        def first_of_pair() -> Expr:
            radius = builder.let(op("sqrt", op("log", self._fine_uniform(dtype)) * -2.0), "radius")
            angle = builder.let(self._fine_uniform(dtype) * math.tau, "angle")
            write(spare, radius * op("fast_cos", angle))
            return radius * op("fast_sin", angle)

        value: Scalar = choose(Variable(has_spare), lambda: spare, first_of_pair)
        write(has_spare, op("not", has_spare))
        return value


def _thread_in_launch() -> Expr:
    draft = current().kernel()
    block: Expr = const(0, int64)
    for coordinate, extent in zip(draft.block[::-1], draft.grid[::-1], strict=True):
        block = block * extent + coordinate
    return block * draft.threads + draft.thread


def _integer(value: Any, what: str) -> Expr:
    if to_expr(value).dtype.is_float:
        raise error(f"{what} of T.rng_init must be an integer, not `{value!r}`")
    return current().snapshot(convert(value, uint64))


@operation
def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts this thread's stream at word `off` of sequence `seq`, by default the thread's number in the launch."""
    draft = current().kernel("T.rng_init")
    if choice("`generator`", generator, (_PHILOX, "curandStateXORWOW_t", "curandStateMRG32k3a_t")) != _PHILOX:
        warn(f"tilec draws from Philox, so the numbers differ from those of {generator}", "Leave out `generator`.")
    sequence = _integer(_thread_in_launch() if seq is None else seq, "`seq`")
    arguments = _integer(seed, "`seed`"), sequence, _integer(off, "`off`")
    draft.random = draft.random or Stream()
    draft.random.start(*arguments)


def _stream(what: str) -> Stream:
    stream = current().kernel(what).random
    if not isinstance(stream, Stream):
        raise error(f"{what} has no stream to draw from", "Call T.rng_init(seed) first, in the same kernel.")
    return stream


@operation
def rng_rand() -> Scalar:
    """The next 32 bits of this thread's stream, as a uint32."""
    return Scalar(_stream("T.rng_rand").word())


@operation
def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Scalar:
    """A float of `bit` bits: "uniform" in (0, 1], or standard "normal"."""
    stream, dtype = _stream("T.rng_rand_float"), {32: float32, 64: float64}.get(static_int(bit, "`bit`"))
    if dtype is None:
        raise error(f"a random float has 32 or 64 bits, not {bit}", "Convert it afterwards.")
    is_uniform = choice("`dist`", dist, ("uniform", "normal")) == "uniform"
    return Scalar(stream.uniform(dtype)) if is_uniform else stream.normal(dtype)
