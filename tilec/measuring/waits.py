"""`tilec.profile`: how long each role waits, at which line and for what."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.compiler import compile_program
from tilec.errors import Loc, Remark
from tilec.explain.tables import Table
from tilec.frontend import PrimFunc
from tilec.ir.launch import Compiled
from tilec.measuring.inputs import Inputs, require_kernel
from tilec.measuring.tensors import span_of, strides_of
from tilec.measuring.wait_timers import CYCLE_BITS, WARPS, TimedKernel, Timers
from tilec.options import Facts, Options
from tilec.runtime import driver, memory
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature
from tilec.runtime.variants import HOPEFUL, Variants

_SOURCE_WIDTH = 44
_SIMULATED = (
    "These figures are not times. The simulator's clock counts the instructions that all warps run, so it shows where "
    "each role waits and how often, but not for how long."
)
_MEASURED = "Cycles are of the SM's clock, for the average warp. The timers slow the kernel somewhat."


@dataclass(frozen=True)
class Wait:
    """The figures are those of the role's average warp."""

    loc: Loc
    what: str
    count: float
    cycles: float
    share: float  # of the warp's time


@dataclass(frozen=True)
class RoleWaits:
    """The waits of one role."""

    kernel: str
    role: str
    warps: int  # over all blocks
    cycles: float  # from the average warp's start to its end
    waits: tuple[Wait, ...]  # the longest first


@dataclass(frozen=True, repr=False)
class Profile:
    """Where each role of a kernel waits. `print` shows it as a table."""

    name: str
    loc: Loc
    device: str | None  # None is the simulator, whose "cycles" are not times
    roles: tuple[RoleWaits, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        unit, several = "cycles" if self.device else "ticks", len({role.kernel for role in self.roles}) > 1
        parts = [Table(f"{self.name} on {self.device or 'the simulator'}", (), [], " ".join(self.notes)).text()]
        for role in self.roles:
            title = (
                f"{role.kernel}, " if several else ""
            ) + f"{role.role}: {role.warps:,} warps of {role.cycles:,.0f} {unit}, "
            title += f"waiting for {sum(wait.share for wait in role.waits):.1%} of them"
            rows = [
                (
                    w.loc,
                    f"{w.share:.1%}",
                    f"{w.cycles:,.0f}",
                    f"{w.count:,.4g}",
                    f"{w.cycles / w.count:,.0f}",
                    w.what,
                    textwrap.shorten(w.loc.text, _SOURCE_WIDTH, placeholder=" ..."),
                )
                for w in role.waits
            ]
            header = ("line", "share", unit, "waits", "each", "for", "source")
            parts.append(Table(title, header, rows, numeric=(1, 2, 3, 4)).text(self.loc.file))
        return "\n\n".join(parts)


class _TimedVariants(Variants):
    """They keep the options that the plain kernel settled on: to step back would be to time another schedule."""

    def __init__(self, plain: Variants, timers: Timers) -> None:
        self._timers = timers
        program = replace(plain.program, params=(*plain.program.params, timers.buffer))
        super().__init__(program, plain.target, plain.get(HOPEFUL).options, strict=False)

    def _translate(self, options: Options, facts: Facts) -> Compiled:
        return compile_program(self.program, self.target, options, facts, self._timers.watch)

    def _next_best(self, options: Options, facts: Facts, spill_bytes: int) -> Options | None:
        return None

    def _announce(self, remarks: tuple[Remark, ...]) -> None:
        self.remarks.update(dict.fromkeys(remarks))


def profile(kernel: JITKernel, inputs: Mapping[str, Any] | None = None, *, simulate: bool = False) -> Profile:
    """Builds the kernel again with a timer around each wait, and runs it on random inputs.

    Args:
        inputs: By name, the dynamic sizes, the scalars, and the tensors that must not be random.
        simulate: Uses the simulator even if there is a GPU. Its figures are not times.
    """
    plain, timers = require_kernel(kernel, "profile")._signature, Timers()
    made, variants = Inputs(plain, inputs or {}), _TimedVariants(kernel._variants, timers)
    program = variants.program
    timed = JITKernel(PrimFunc(program), Signature(program, None if program.outputs else plain.out_idx), variants)
    slots, device = np.zeros(timers.buffer.extents, np.uint64), None
    if simulate or not driver.is_available():
        timed.simulate(*made.args, slots, checks=False)
    else:
        slots, device = _on_gpu(timed, made, slots), driver.current_device().name
    losses = (r for r in variants.remarks if r.topic in ("spills", "ptxas", "step back") and r not in kernel.remarks)
    notes = [
        _MEASURED if device else _SIMULATED,
        *(f"With timers, {loss.message.partition(';')[0]}." for loss in losses),
    ]
    roles = tuple(role for each in timers.kernels for role in _roles(each, slots))
    return Profile(f"{program.name} for {kernel.target}", program.loc, device, roles, tuple(notes))


def _on_gpu(timed: JITKernel, made: Inputs, zeros: NDArray[Any]) -> NDArray[Any]:
    """The first run warms up the card and the instruction cache."""
    for _ in range(2):
        args: Sequence[Any] = [_upload(arg) if isinstance(arg, np.ndarray) else arg for arg in (*made.args, zeros)]
        outputs = timed(*args)
        slots = memory.download(args[-1])
        del outputs
    return slots


def _upload(array: NDArray[Any]) -> Any:
    return replace(memory.upload(span_of(array)), shape=array.shape, strides=strides_of(array))


def _roles(kernel: TimedKernel, slots: NDArray[Any]) -> Iterator[RoleWaits]:
    counts, cycles = (slots >> np.uint64(CYCLE_BITS)).sum(0), (slots & np.uint64((1 << CYCLE_BITS) - 1)).sum(0)
    for role in kernel.roles.all:
        own = [warp for warp in range(WARPS) if kernel.roles.of_warp(warp) is role]
        count, spent = counts[own].sum(0).tolist(), cycles[own].sum(0).tolist()
        if warps := count[kernel.life]:
            waits = (
                Wait(loc, what, count[site] / warps, spent[site] / warps, spent[site] / max(spent[kernel.life], 1))
                for (loc, what), site in kernel.sites.items()
                if count[site]
            )
            ordered = tuple(sorted(waits, key=lambda wait: -wait.cycles))
            yield RoleWaits(kernel.entry, role.name, warps, spent[kernel.life] / warps, ordered)
