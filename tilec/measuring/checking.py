"""`tilec.check`: the simulator's results, against the interpreter's or a reference function's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tilec.backends.float_rules import FloatRules
from tilec.dtypes import BY_NAME, float32
from tilec.errors import ArgumentError, ProgramError, SimulationError
from tilec.ir.expr import Const, Load, is_op
from tilec.ir.launch import RESIDENT_BLOCKS
from tilec.ir.program import Program
from tilec.ir.stmt import Block, Gemm, Store, walk
from tilec.measuring.inputs import Inputs, require_kernel
from tilec.measuring.references import by_reference
from tilec.measuring.tensors import listed
from tilec.runtime.host import poisoned
from tilec.runtime.kernel import JITKernel

if TYPE_CHECKING:
    from tilec.sim import Order

_TF32_MANTISSA = 10
_FAST_TANH_MANTISSA = 11
_ROUNDINGS = 4  # of the narrowest type, that the default tolerance allows
_TIGHTEST, _LOOSEST = 1e-4, 0.25  # long float32 sums need the first, and the second is two steps of an 8-bit float


@dataclass(frozen=True)
class Mismatch:
    """How one result compares. It is right if `wrong` is 0."""

    name: str
    elements: int
    wrong: int  # NaNs included
    nans: int
    largest_error: float
    rtol: float
    atol: float
    first: str  # the first wrong element, in words

    def __str__(self) -> str:
        bounds = f"rtol={self.rtol:.2g}, atol={self.atol:.2g}" if self.rtol or self.atol else "exactly"
        if not self.wrong:
            largest = f"the largest error is {self.largest_error:.3g}"
            return f"{self.name}: all {self.elements:,} elements agree ({bounds}); {largest}"
        nans = f", {self.nans:,} of them NaN" if self.nans else ""
        return f"{self.name}: {self.wrong:,} of {self.elements:,} elements are wrong{nans} ({bounds}); {self.first}"


@dataclass(frozen=True, repr=False)
class Check:
    """True if the kernel ran without a fault, and all its results agree."""

    name: str
    against: str
    fault: SimulationError | None
    instructions: int
    results: tuple[Mismatch, ...]
    warnings: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.fault is None and not any(result.wrong for result in self.results)

    def __repr__(self) -> str:
        clean = f"simulated {self.instructions:,} warp instructions: no race, deadlock or bad access"
        lines = [str(self.fault) if self.fault else clean, *self.warnings, *map(str, self.results)]
        verdict = f"{self.name} agrees with {self.against}" if self else f"FAILED: {self.name}, against {self.against}"
        return "\n".join([*lines, verdict])


def check(
    kernel: JITKernel,
    ref: Callable[..., Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    order: Order = "late",
) -> Check:
    """Simulates the kernel on random inputs. A fault, a NaN and an element that is never written all fail.

    Args:
        ref: Takes the arguments that the kernel reads, and returns the tensors that it writes; or takes all the
            parameters, and writes in place. By default the interpreter is the reference.
        inputs: By name, the dynamic sizes, the scalars, and the tensors that must not be random.
        rtol: By default four roundings of the narrowest type that the program computes in; integers are exact.
        atol: By default `rtol` times the root mean square of the expected tensor, not counting huge values.
    """
    signature = require_kernel(kernel, "check")._signature
    if not (ref is None or callable(ref)) or not isinstance(inputs, Mapping | None):
        advice = 'Tensors go by name, as in check(kernel, inputs={"A": a}).'
        raise ArgumentError("`ref` must be a function, and `inputs` a dict", None, advice)
    program, made = signature.program, Inputs(signature, inputs or {}, seed)
    if not all(bound is None or bound >= 0 for bound in (rtol, atol)):
        raise ArgumentError(f"a tolerance must be a number from 0 up, but rtol={rtol} and atol={atol}")
    against = "the interpreter" if ref is None else f"`{getattr(ref, '__name__', 'the reference')}`"
    name = f"{program.name} for {kernel.target}"
    expected = None if ref is None else by_reference(ref, made)
    simulate = functools.partial(kernel.simulate, order=order, seed=seed)
    try:
        runs = [_results(made, functools.partial(simulate, resident_blocks=n)) for n in _residencies(kernel)]
    except SimulationError as fault:
        return Check(name, against, fault, 0, ())
    assert kernel.last_report is not None
    if not runs[0]:
        raise ProgramError(f"{program.name} writes none of its tensors, so there is nothing to compare", program.loc)
    if expected is None:
        try:
            expected = _results(made, kernel.interpret)
        except SimulationError as fault:
            return Check(name, against, fault, kernel.last_report.instructions, ())
        except ProgramError as refusal:
            advice = "The simulator found no fault. To check the numbers too, give a reference: --ref FILE.py:FN."
            raise ProgramError(refusal.message, refusal.loc, advice) from None
    usual = _usual_tolerance(program, FloatRules.of(program, kernel._variants.options).fast_math)
    results = (
        max((_compare(key, run[key], expected.get(key), usual, rtol, atol) for run in runs), key=lambda r: r.wrong)
        for key in runs[0]
    )
    return Check(
        name, against, None, kernel.last_report.instructions, tuple(results), tuple(kernel.last_report.warnings)
    )


def _residencies(kernel: JITKernel) -> tuple[int | None, ...]:
    """A persistent kernel runs with a block for each tile, so that any two may race, and with many tiles a block."""
    is_persistent = any((remark.topic, remark.verdict) == ("persistent", "applied") for remark in kernel.remarks)
    return (int(RESIDENT_BLOCKS.hi), None) if is_persistent else (None,)


def _results(made: Inputs, run: Callable[..., Any]) -> dict[str, NDArray[Any]]:
    signature, args = made.signature, made.fresh()
    returned = run(*args)
    arrays = dict(zip(signature.inputs, args, strict=True))
    arrays |= dict(zip(signature.outputs, listed(returned), strict=True))
    return {param.name: arrays[param] for param in made.results}


def _usual_tolerance(program: Program, fast_math: bool) -> float:
    mantissa = min((bits for kernel in program.kernels for bits in _precisions(kernel.body)), default=float32.mantissa)
    return min(max(_ROUNDINGS * 2.0**-mantissa, _TIGHTEST * (10 if fast_math else 1)), _LOOSEST)


def _precisions(body: Block) -> Iterator[int]:
    """The mantissas of the types that results are rounded to. A plain copy rounds nothing."""
    for stmt in walk(body):
        if isinstance(stmt, Store) and isinstance(stmt.value, Load | Const):
            continue
        if isinstance(stmt, Gemm) and stmt.a.buffer.dtype.storage is float32 and not stmt.is_compensated:
            yield _TF32_MANTISSA
        if any(is_op(node, "fast_tanh") for expr in stmt.expressions() for node in expr.walk()):
            yield _FAST_TANH_MANTISSA
        dtypes = (access.buffer.dtype for access in stmt.accesses() if access.mode != "read")
        yield from (dtype.mantissa for dtype in dtypes if dtype.is_float)


def _typical_size(expected: NDArray[Any]) -> float:
    """The root mean square, unless that is a few huge values' or a mask's, which would excuse any error in the rest."""
    sizes = np.abs(expected[np.isfinite(expected)])
    largest = sizes.max(initial=0)
    if not largest:
        return 0.0
    ordinary = sizes[(sizes > 0) & (sizes < largest)]
    small = np.quantile(ordinary, 0.1) if ordinary.size else 0  # an eighth of the deviation, if they are normal
    return float(min(largest * np.sqrt(np.mean((sizes / largest) ** 2)), max(32 * small, 1)))


def _compare(
    name: str, actual: NDArray[Any], expected: Any, usual: float, rtol: float | None, atol: float | None
) -> Mismatch:
    """Where the reference gives None, only NaNs are looked for."""
    dtype, expected = BY_NAME[str(actual.dtype)], np.asarray(actual if expected is None else expected)
    if expected.shape != actual.shape:
        raise ArgumentError(f"the reference gives `{name}` the shape {expected.shape}, and the kernel {actual.shape}")
    poison = poisoned((), (), dtype).view(f"u{dtype.bytes}")
    unwritten = (actual.view(poison.dtype) == poison) & (dtype.is_float or dtype.bits >= 32)
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        rtol = usual * dtype.is_float if rtol is None else rtol
        atol = rtol * _typical_size(theirs) if atol is None else atol
        is_exact = not (dtype.is_float or rtol or atol)  # float64 cannot tell large integers apart
        wrong = unwritten | (actual != expected if is_exact else ~np.isclose(ours, theirs, rtol, atol))
        errors = np.abs(ours - theirs)
    first = ""
    if wrong.any():
        at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
        first = f"{name}[{', '.join(map(str, at))}] is {ours[at]:.6g}"
        first += f", not {theirs[at]:.6g}" if ours[at] != theirs[at] and not np.isnan(theirs[at]) else " on both sides"
        if unwritten[at]:
            first = f"{name}[{', '.join(map(str, at))}] is never written, or comes from memory that never was"
    largest = float(errors[np.isfinite(errors)].max(initial=0))
    return Mismatch(name, actual.size, int(wrong.sum()), int(np.isnan(ours).sum()), largest, rtol, atol, first)
