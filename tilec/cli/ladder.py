"""The rungs of `tilec selftest`, each of which adds one thing to those before. Run as a module, it tries one."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilec.cli import programs
from tilec.errors import PerformanceWarning, TilecError
from tilec.hardware.targets import TARGETS, Feature, Target
from tilec.hardware.tcgen05 import SCALES_IN_CELL, tiled_scale
from tilec.ir.buffer import Buffer
from tilec.runtime import driver, memory
from tilec.runtime.api import compile
from tilec.runtime.functions import load_function
from tilec.runtime.kernel import JITKernel
from tilec.runtime.variants import HOPEFUL

Array = NDArray[Any]
RAGGED = (200, 248, 176)  # no tile divides these
TMA_LOAD = "cp.async.bulk.tensor"


@dataclass(frozen=True)
class Rung:
    name: str
    program: Callable[[], Any]
    reference: Callable[..., Array]
    instruction: str  # the PTX must hold this, or the rung would not show what it claims to
    options: Mapping[str, object] = field(default_factory=dict)
    tolerance: float = 0
    on_card: Callable[[], Any] | None = None  # a larger program, which would take the simulator too long
    counts_blocks: bool = False  # on a card, the driver must agree on how many blocks an SM holds


def _attended(q: Array, k: Array, v: Array) -> Array:
    scores = np.where(np.tri(len(q), dtype=bool), q @ k.T, -np.inf)
    weights = np.exp2(scores - scores.max(1, keepdims=True))
    return np.asarray(weights @ v / weights.sum(1, keepdims=True))


def _gemm(
    name: str, instruction: str, sizes: tuple[int, ...] = RAGGED, options: Mapping[str, object] = {}, **how: Any
) -> Rung:
    factory: Callable[..., Any] = programs.matmul
    program = functools.partial(factory, *sizes, **how)
    return Rung(name, program, lambda a, b: a @ (b.T if how.get("b_is_nk") else b), instruction, options)


def _scaled_gemm(format: str, instruction: str, sizes: tuple[int, int, int] = (128, 128, 128)) -> Rung:
    def numbers(values: Array, scales: Array) -> Array:
        rows, k = np.indices(values.shape)
        position = tiled_scale(rows, k // programs.FORMATS[format][2], SCALES_IN_CELL * scales.shape[1])
        return np.asarray(values * scales.reshape(-1)[position])

    name = f"{format}, one tile" if max(sizes) == programs.SIDE else f"GEMM in {format}"
    program = functools.partial(programs.scaled_matmul, *sizes, format)
    return Rung(name, program, lambda a, b, x, y: numbers(a, x) @ numbers(b, y).T, instruction)


def _scaled_rungs(target: Target, best: str) -> list[Rung]:
    if not (target.has(Feature.TCGEN05) or target.has(Feature.MMA_SCALED)):
        return [_scaled_gemm("NVFP4", best)]
    rungs = [_scaled_gemm(format, "block_scale") for format in programs.FORMATS]
    if target.has(Feature.MMA_SCALED):
        rungs.insert(
            0, _gemm("fp8, with scales of 1", "block_scale", (128, 64, 64, 128, 64, 64), dtype="float8_e4m3fn")
        )
    return [*rungs, _scaled_gemm("NVFP4", "block_scale", (200, 120, 416))]


def _tcgen05_start() -> list[Rung]:
    def step(name: str, steps: int, instruction: str) -> Rung:
        def reference(a: Array, b: Array) -> Array:
            return np.asarray(a @ b.T if steps == 3 else np.ones((len(a), len(b))))

        return Rung(name, functools.partial(programs.first_steps, steps), reference, instruction)

    return [
        step("allocate and free tensor memory", 1, "tcgen05.alloc"),
        step("one MMA, its commit and its wait", 2, "tcgen05.commit"),
        step("one load from tensor memory", 3, "tcgen05.ld"),
        Rung("a store to tensor memory", functools.partial(programs.round_trip, 32), np.asarray, "tcgen05.st"),
    ]


def _tcgen05_schedules() -> list[Rung]:
    def cancelling(name: str, instruction: str, on_pairs: bool) -> Rung:
        """Only a grid of more blocks than run at once has any to cancel."""
        options = {"persistent": True, "block_pairs": on_pairs, "multicast": False}
        few, many = (_gemm(name, instruction, (128 * tiles, 16, 32, 128, 16, 16), options) for tiles in (6, 2000))
        return replace(few, on_card=many.program)

    wide = 128, 256, 16, 128, 256, 16
    return [
        _gemm("GEMM, on pairs of blocks", "cta_group::2", options={"block_pairs": True}),
        cancelling("GEMM, by launch control", "try_cancel", on_pairs=False),
        cancelling("GEMM, on pairs by launch control", "cluster::all", on_pairs=True),
        _gemm("GEMM, in both halves of the lanes", "tcgen05.mma", (64, 64, 16, 64, 64, 16), {"stack_halves": True}),
        _gemm("TF32, B along N", "kind::tf32", (128, 64, 32, 128, 64, 32), {"wide_chunks": True}, dtype="float32"),
        Rung("GEMM, of rows that TMA gathers", programs.gathered_matmul, lambda a, b: a[::-1] @ b, "gather4"),
        replace(_gemm("blocks on an SM, as the driver counts", "tcgen05.mma", wide), counts_blocks=True),
    ]


def ladder(target: Target) -> list[Rung]:
    has_tcgen05, has_tma = target.has(Feature.TCGEN05), target.has(Feature.TMA)
    best = "tcgen05.mma" if has_tcgen05 else "wgmma" if target.has(Feature.WGMMA) else "mma.sync"
    plain = {"wgmma": False, "tcgen05": False, "warp_specialize": False, "tma": False}

    def doubling(name: str, stages: int, instruction: str, options: Mapping[str, object]) -> Rung:
        return Rung(name, functools.partial(programs.doubling, 200, 64, stages), lambda x: 2 * x, instruction, options)

    rungs = _tcgen05_start() if has_tcgen05 else []
    rungs += [
        doubling("cp.async", 0, "cp.async", plain),
        _gemm("mma.sync, one tile", "mma.sync", (64, 64, 16, 64, 64, 16), plain),
        _gemm("mma.sync, pipelined", "mma.sync", options=plain),
    ]
    if has_tma:
        rungs.append(doubling("TMA, with a producer warp", 2, TMA_LOAD, {}))
    if best != "mma.sync":
        rungs += [
            _gemm(f"{best}, 64 rows", best, (64, 64, 16, 64, 64, 16), b_is_nk=True),
            _gemm(f"{best}, B along N", best, (128, 128, 64, 128, 128, 64)),
            _gemm(f"{best}, A from registers", best, (128, 64, 64, 128, 64, 64), a_in_registers=True),
            _gemm(f"{best}, TF32", best, (128, 64, 32, 128, 64, 32), dtype="float32", b_is_nk=True),
            _gemm(f"{best}, fp8", best, (128, 64, 64, 128, 64, 64), dtype="float8_e4m3fn", b_is_nk=True),
        ]
    if target.has(Feature.TCGEN05_INT8):
        rungs.append(_gemm(f"{best}, int8", "kind::i8", (128, 64, 64, 128, 64, 64), dtype="int8", b_is_nk=True))
    if has_tcgen05:
        rungs.append(_gemm("GEMM, issued by its first warp", TMA_LOAD, options={"issuer_warp": False}))
    rungs.append(_gemm("GEMM", best))
    if has_tma:
        rungs.append(_gemm("GEMM, persistent", "nctaid", options={"max_sms": 1}))
    if target.has(Feature.FAST_MULTICAST):
        rungs.append(_gemm("GEMM, multicast", "multicast", options={"multicast": True}))
    if has_tcgen05:
        rungs += _tcgen05_schedules()
    rungs += _scaled_rungs(target, best)
    attention = Rung("attention", functools.partial(programs.attention, 300, 64), _attended, best, tolerance=0.01)
    if has_tcgen05:
        plainest = {"packed_floats": False, "skip_ones": False}
        shared = plainest | {"share_columns": True, "rotate": False}
        rungs.append(replace(attention, name="attention, with scalar arithmetic", options=plainest))
        rungs.append(replace(attention, name="attention, in shared columns", options=shared))
        two_tiles = functools.partial(programs.attention, 300, 64, block_M=256)
        rungs.append(replace(attention, name="attention, with two issuers", program=two_tiles))
    return [*rungs, attention]


def _draw(param: Buffer, random: np.random.Generator) -> tuple[Array, Array]:
    """Small integers, which keep a GEMM exact, and the array that holds them. Scales, of rank 4, are 1 or 2."""
    shape, dtype = [int(n.hi) for n in param.declared[0]], param.passed_as
    numbers = random.integers(1, 3, shape) if len(shape) == 4 else random.integers(-1, 2, shape)
    stored = numbers.astype(float).astype(getattr(ml_dtypes, dtype, str(dtype))).view(dtype.as_numpy())
    return numbers.astype(float), stored[:, ::2] | stored[:, 1::2] << 4 if dtype.bits == 4 else stored


def attempt(rung: Rung, target: Target, simulate: bool) -> str | None:
    """What is wrong, if anything."""
    configs = {f"tilec.{name}": value for name, value in rung.options.items()}
    function = rung.program() if simulate or rung.on_card is None else rung.on_card()
    kernel = compile(function, target=target.name, pass_configs=configs)
    if rung.instruction not in kernel.get_ptx():
        return f"the kernel has no {rung.instruction}"
    random = np.random.default_rng(0)
    numbers, arrays = zip(*(_draw(param, random) for param in function.program.params), strict=True)
    expected, result = rung.reference(*numbers[:-1]), arrays[-1]
    result.view(np.uint8)[...] = 0xFE  # far from any expected value, in every type
    if simulate:
        kernel.simulate(*arrays, progress=False)
    else:
        on_card = [memory.upload(array) for array in arrays]
        kernel(*on_card)
        result = memory.download(on_card[-1])
        if rung.counts_blocks and (dispute := residency_dispute(kernel)):
            return dispute
    if not (wrong := np.argwhere(~(np.abs(result.astype(float) - expected) <= rung.tolerance))).size:
        return None
    first = tuple(wrong[0].tolist())
    return f"{len(wrong):,} of {result.size:,} values are wrong; {first} is {result[first]:g}, not {expected[first]:g}"


def residency_dispute(kernel: JITKernel) -> str | None:
    card, variant = driver.current_device(), kernel._variants.get(HOPEFUL)
    (launch,), resources = variant.compiled.launches, kernel.explain().kernels[0].resources
    assert resources is not None
    function = load_function(card, kernel._variants.cubin_for(variant, card), launch.entry, launch.shared_bytes)
    ours, theirs = resources.blocks_per_sm, function.resident_blocks(launch) // card.multiprocessors
    return None if ours == theirs else f"tilec counts on {ours} blocks on an SM, and the driver on {theirs}"


def main(number: str, target_name: str, where: str) -> str | None:
    warnings.simplefilter("ignore", PerformanceWarning)
    target = TARGETS[target_name]
    try:
        return attempt(ladder(target)[int(number)], target, where == "simulator")
    except TilecError as error:
        return f"{type(error).__name__}: {error.message}" + (f" ({error.loc})" if error.loc else "")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
