"""`run_ptx`: checks a launch as the driver would, lays out its arguments and runs it."""

from __future__ import annotations

import random
import struct
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any, get_args

import numpy as np

from tilec.errors import NOWHERE, ArgumentError, Loc, SimulationError, TilecWarning
from tilec.sim import scheduler
from tilec.sim.decode import aligned_zeros
from tilec.sim.formats import FORMATS
from tilec.sim.lanes import Array
from tilec.sim.machine import Dim3, Launch, Order
from tilec.sim.memory import SHARED_START, GlobalMemory, SharedBuffer, Span, address_of
from tilec.sim.program import Kernel, Module, parse
from tilec.sim.report import Report, Traffic
from tilec.sim.syntax import Variable
from tilec.sim.tensormap import WIDE_ATOMS, TensorMap

Argument = Array | TensorMap | np.generic | int | float | bytes | None

_MOST_THREADS = 1024
_MOST_BLOCKS_IN_CLUSTER = 16
_MOST_SHARED_BYTES = 227 * 1024
_WORKSPACE_BYTES = 8
_SECONDS_BEFORE_PROGRESS = 2.0


def run_ptx(
    ptx: str | Module,
    args: Sequence[Argument],
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    entry: str | None = None,
    shared_bytes: int = 0,
    cluster: int | Sequence[int] = (1, 1, 1),
    cooperative: bool = False,
    dependent_launch: bool = False,
    resident_clusters: int = 2,
    order: Order = "late",
    seed: int = 0,
    memory: Sequence[Array] = (),
    names: Sequence[str] = (),
    shared_buffers: Sequence[SharedBuffer] = (),
    checks: bool = True,
    fenced_reads: bool = False,
    strict_tcgen05: bool = True,
    progress: bool | None = None,
    max_instructions: int | None = None,
) -> Report:
    """Runs a kernel on the CPU. Its stores land in the arrays of `args`, and a fault raises a `SimulationError`.

    Args:
        ptx: PTX text, or what `parse` made of it.
        args: For each parameter an array (passed as its address), a `TensorMap`, a number, bytes, or None for null.
        grid: A number, or up to three; so are `block` and `cluster`.
        entry: The kernel's name, if the PTX has several.
        shared_bytes: The size of dynamic shared memory, which starts at address 1024 or after the static variables.
        cooperative: Whether all blocks start together, as they must if they wait for each other. `%envreg1` and
            `%envreg2` then point to the workspace of a grid barrier.
        dependent_launch: Whether the previous kernel may still run until `griddepcontrol.wait`.
        resident_clusters: How many clusters start at once, and so share the others' work by launch control.
        order: When asynchronous work completes: as late as is legal, at once, or at random by `seed`, which also
            shuffles the warps.
        memory: Further arrays, which the kernel reaches only through their addresses.
        names: What reports call each of `args`.
        shared_buffers: What reports call the parts of dynamic shared memory. These may overlap.
        checks: Whether to look for races, early exits and reads of unwritten memory. Bounds and deadlocks are
            always checked.
        fenced_reads: Whether to warn where only an mbarrier orders a thread's read before a TMA load to that place.
            On a GPU an arrival can overtake its warp's `ldmatrix`. Code that has already used the values is safe, but
            is warned of too. It is on for tilec's own kernels.
        strict_tcgen05: Whether tcgen05 gets only what PTX promises, and not what other compilers rely on besides.
            Turn it off for Triton's or TileLang's kernels.
        progress: Whether to show a progress bar. By default a long run on a terminal does.
        max_instructions: Gives up after about this many warp instructions.
    """
    kernel = (parse(ptx) if isinstance(ptx, str) else ptx).kernel(entry)
    if order not in get_args(Order):
        raise ArgumentError(f"order must be one of {', '.join(get_args(Order))}, not {order!r}")
    if resident_clusters < 1:
        raise ArgumentError(f"resident_clusters must be positive, not {resident_clusters}")
    shapes = _shapes(kernel, _dim3("grid", grid), _dim3("block", block), _dim3("cluster", cluster))
    spans = _shared_spans(kernel, shared_bytes, shared_buffers)
    names = [*names, *(f"argument {index}" for index in range(len(names), len(args)))]
    parameters = _parameters(kernel, args, names)
    workspace = aligned_zeros(_WORKSPACE_BYTES * cooperative)
    arrays = [
        *((name, arg.array if isinstance(arg, TensorMap) else arg) for name, arg in zip(names, args, strict=False)),
        *((f"memory[{index}]", array) for index, array in enumerate(memory)),
        *((variable.name, array) for variable, array in kernel.data.arrays.items()),
        ("the kernel's parameters", parameters),
        ("the grid's barrier", workspace),
    ]
    reachable = GlobalMemory((name, array) for name, array in arrays if isinstance(array, np.ndarray))
    draws, starts_early = random.Random(seed), checks and dependent_launch
    launch = Launch(kernel, *shapes, shared_bytes, spans, parameters, reachable, order, draws, checks, starts_early)
    launch.fenced_reads, launch.strict_tcgen05 = fenced_reads, strict_tcgen05
    launch.resident_clusters = resident_clusters
    launch.workspace = address_of(workspace) if cooperative else 0
    with np.errstate(all="ignore"), _blas().limit(limits=1), _progress_bar(launch, progress) as show:

        def tick(blocks_done: int) -> None:
            if max_instructions is not None and launch.instructions > max_instructions:
                raise SimulationError(f"`{kernel.name}` has not ended after {max_instructions:,} warp instructions")
            show(blocks_done)

        scheduler.run(launch, tick, cooperative)
    launch.discard()
    report = _report(launch)
    if report.warnings:
        more = f" (and {len(report.warnings) - 1} more in the report)" if report.warnings[1:] else ""
        warnings.warn(report.warnings[0] + more, TilecWarning, stacklevel=2)
    return report


def _dim3(what: str, extents: int | Sequence[int]) -> Dim3:
    given = [int(extent) for extent in np.atleast_1d(extents)]
    if not 1 <= len(given) <= 3 or min(given) < 1:
        raise ArgumentError(f"{what} must be one to three positive numbers, not {extents}")
    x, y, z = [*given, 1, 1][:3]
    return x, y, z


def _shapes(kernel: Kernel, grid: Dim3, block: Dim3, cluster: Dim3) -> tuple[Dim3, Dim3, Dim3]:
    directives = kernel.directives
    most = min(_MOST_THREADS, prod(directives.get("maxntid", (_MOST_THREADS,))))
    if prod(block) > most:
        raise ArgumentError(f"`{kernel.name}` allows {most} threads in a block, not {prod(block)}")
    if "reqntid" in directives and block != _dim3("block", directives["reqntid"]):
        raise ArgumentError(f"`{kernel.name}` requires blocks of {directives['reqntid']} threads, not {block}")
    if "reqnctapercluster" in directives:
        required = _dim3("cluster", directives["reqnctapercluster"])
        if cluster not in (required, (1, 1, 1)):
            raise ArgumentError(f"`{kernel.name}` requires clusters of {required} blocks, not {cluster}")
        cluster = required
    if prod(cluster) > _MOST_BLOCKS_IN_CLUSTER or any(g % c for g, c in zip(grid, cluster, strict=True)):
        raise ArgumentError(
            f"a cluster has up to {_MOST_BLOCKS_IN_CLUSTER} blocks and divides the grid {grid}: {cluster}"
        )
    return grid, block, cluster


def _shared_spans(kernel: Kernel, shared_bytes: int, buffers: Sequence[SharedBuffer]) -> list[Span]:
    start = kernel.dynamic_shared_start
    if not 0 <= shared_bytes <= _MOST_SHARED_BYTES - (start - SHARED_START):
        raise ArgumentError(f"no target gives a block {shared_bytes:,} bytes of dynamic shared memory")
    static = [Span(v.name, at, at + v.nbytes) for v, at in kernel.registers.offsets.items() if v.space == "shared"]
    return static + [Span(name, start + offset, start + offset + nbytes) for name, offset, nbytes in buffers]


def _parameters(kernel: Kernel, args: Sequence[Argument], names: Sequence[str]) -> Array:
    storage = kernel.registers
    if len(args) != len(storage.parameters):
        raise ArgumentError(f"`{kernel.name}` takes {len(storage.parameters)} arguments, not {len(args)}")
    data = aligned_zeros(storage.sizes["param"])
    for parameter, arg, name in zip(storage.parameters, args, names, strict=False):
        if isinstance(arg, TensorMap) and arg.fields.swizzle == WIDE_ATOMS and (kernel.capability or 100) < 100:
            raise ArgumentError(f"the driver would refuse {name}: sm_{kernel.capability} has no swizzle {WIDE_ATOMS}")
        raw = _argument_bytes(parameter, arg)
        if raw is None or len(raw) != parameter.nbytes:
            given = repr(arg) if isinstance(arg, int | float | np.generic) else type(arg).__name__
            raise ArgumentError(f"{name} is a .{parameter.type} parameter of {parameter.nbytes} bytes, and got {given}")
        data[storage.offsets[parameter] :][: len(raw)] = np.frombuffer(raw, np.uint8)
    data.flags.writeable = False
    return data


def _argument_bytes(parameter: Variable, arg: Argument) -> bytes | None:
    if arg is None or isinstance(arg, np.ndarray):
        return struct.pack("<Q", 0 if arg is None else address_of(arg))
    if isinstance(arg, np.generic):
        if arg.nbytes == parameter.nbytes and not (parameter.type in FORMATS and arg.dtype.kind in "iub"):
            return arg.tobytes()
        arg = arg.item()
    if isinstance(arg, bytes | TensorMap):
        return bytes(arg)
    bits = 8 * parameter.nbytes
    if isinstance(arg, int) and parameter.type not in FORMATS:
        fits = -(1 << bits - 1) <= arg < 1 << bits
        return (arg & (1 << bits) - 1).to_bytes(parameter.nbytes, "little") if fits else None
    # Some compilers declare floats as untyped bits.
    kind = f"f{bits}" if parameter.type in ("b32", "b64") else parameter.type
    if isinstance(arg, int | float) and kind in FORMATS:
        with np.errstate(all="ignore"):
            return FORMATS[kind].encode(np.array([float(arg)])).tobytes()
    return None


@cache
def _blas() -> Any:
    """The products are tiny, so more BLAS threads only get in each other's way."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _progress_bar(launch: Launch, wanted: bool | None) -> Iterator[Any]:
    if wanted is False or (wanted is None and not sys.stderr.isatty()):
        yield lambda blocks_done: None
        return
    due, bar = time.monotonic() + (0 if wanted else _SECONDS_BEFORE_PROGRESS), None

    def show(blocks_done: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() >= due:
            from tqdm import tqdm

            total, title = prod(launch.grid), f"simulating {launch.kernel.name}"
            bar = tqdm(total=total, initial=blocks_done, desc=title, unit="block", leave=False, miniters=0)
        if bar is not None:
            bar.set_postfix_str(f"{launch.instructions:,} instructions", refresh=False)
            bar.update(blocks_done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()


def _report(launch: Launch) -> Report:
    lines: dict[Loc, Traffic] = {}
    for instruction, traffic in launch.traffic.items():
        loc = instruction.loc or NOWHERE
        lines.setdefault(Loc(loc.file, loc.line), Traffic()).add(traffic)
    in_order = dict(sorted(lines.items(), key=lambda item: (item[0].file, item[0].line)))
    one_for_each_line = {instruction.loc or instruction: text for instruction, text in launch.warnings.items()}
    return Report(launch.instructions, in_order, list(one_for_each_line.values()), frozenset(launch.forms))
