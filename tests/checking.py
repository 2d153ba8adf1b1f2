"""Checks a kernel against expected arrays twice: in the interpreter, and as built code."""

import contextlib
import dataclasses
import functools

import numpy as np
import pytest

import tilec
from tests.sim.witnessed import MMA_WITNESSED, WITNESSED

BLACKWELL = (10, 0)  # from here on, kernels are checked under every completion order
GUARD = 256  # bytes before and after each tensor
POISON = 0xFF  # NaN in every float type


def as_type(values, dtype):
    return np.asarray(values).astype(tilec.DataType(dtype).as_numpy())


class Draw:
    """Seeded random arrays."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def integers(self, *shape, dtype="float16", low=-3, high=3):
        """Small integers, whose sums and products are exact in any order."""
        return as_type(self.rng.integers(low, high + 1, shape), dtype)

    def normal(self, *shape, dtype="float16", scale=1.0):
        return as_type(self.rng.normal(0, scale, shape), dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def product(a, b):
    return wide(a) @ wide(b)


@dataclasses.dataclass
class Out:
    """An argument that the kernel writes. It starts as `initial`, or else poisoned."""

    expected: np.ndarray
    dtype: str = "float32"
    initial: object = None
    tolerance: float = 0  # a share of each value, and of the mean magnitude


def _between_guards(array, skew):
    """A copy with the same strides, `skew` bytes past an aligned address, and the poisoned allocation around it."""
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
    block = np.full(high - low + 3 * GUARD + skew, POISON, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % GUARD + GUARD + skew, array.strides)
    copy[...] = array
    return copy, block


def _starting_value(arg):
    if not isinstance(arg, Out):
        return arg
    start = as_type(np.full(np.shape(arg.expected), 0 if arg.initial is None else arg.initial), arg.dtype)
    if arg.initial is None:
        start.reshape(-1).view(np.uint8)[:] = POISON
    return start


def agree(run, kernel, *args, skew=0):
    """Each `Out` ends as expected, and nothing else changes: neither the inputs nor the memory around them."""
    exact = not any(arg.tolerance for arg in args if isinstance(arg, Out))
    witnesses = {"interpreter": kernel.interpret, "built code": functools.partial(run, kernel, exact=exact)}
    if kernel.target.capability >= BLACKWELL and "order" not in getattr(run, "keywords", ()):
        witnesses |= {order: functools.partial(run, kernel, exact=exact, order=order) for order in ("early", "random")}
    for witness, call in witnesses.items():
        starts = list(map(_starting_value, args))
        placed = [_between_guards(arg, skew) if isinstance(arg, np.ndarray) else (arg, None) for arg in starts]
        before = [None if block is None else block.copy() for _, block in placed]
        call(*(value for value, _ in placed))
        for position, (arg, (value, block)) in enumerate(zip(args, placed, strict=True)):
            where = f"{witness}, argument {position}"
            if isinstance(arg, Out):
                if arg.tolerance:
                    slack = arg.tolerance * np.abs(arg.expected).mean()
                    np.testing.assert_allclose(wide(value), arg.expected, arg.tolerance, slack, err_msg=where)
                else:
                    expected = as_type(arg.expected, arg.dtype)
                    comparable = np.asarray if value.dtype.kind in "iub" else wide
                    np.testing.assert_array_equal(comparable(value), comparable(expected), err_msg=where)
                value[...] = starts[position]
            if block is not None:
                assert np.array_equal(block, before[position]), f"{where}: a write to an input, or outside a tensor"


def check(run, target, program, *args, skew=0, unwitnessed=(), may_spill=False, **options):
    """Compiles `program`, checks it with `agree`, and returns the kernel.

    No card vouches for Blackwell code, so that must not spill, and must keep to the forms of its MMAs that other
    compilers' kernels confirm.
    """
    kernel = tilec.compile(program, target=target, **options)
    agree(run, kernel, *args, skew=skew)
    if kernel.target.capability >= BLACKWELL and kernel.last_report:
        assert kernel.last_report.forms <= WITNESSED | MMA_WITNESSED | set(unwitnessed)
        assert may_spill or not any(usage.spill_bytes for usage in kernel.usage.values())
    return kernel


@contextlib.contextmanager
def refused(line, match=None):
    """Expects a TilecError at the source line that contains `line`."""
    with pytest.raises(tilec.TilecError, match=match) as caught:
        yield
    assert caught.value.loc is not None and line in caught.value.loc.text, str(caught.value)
