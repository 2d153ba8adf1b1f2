"""The races of `tilec selftest --speed`: a plain program against torch, with each decision of its schedule reversed.

Run as a module, it prints the rows of one race.
"""

from __future__ import annotations

import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import Any

from tilec.cli import programs
from tilec.compiler import compile_program
from tilec.errors import PerformanceWarning, TilecError
from tilec.hardware.targets import TARGETS, Feature, Target
from tilec.ir.buffer import Buffer
from tilec.measuring.racing import REP_MS, WARMUP_MS, Timing
from tilec.measuring.tensors import require_torch
from tilec.measuring.timers import Budget, GpuTimer
from tilec.options import DECISIONS, Options
from tilec.runtime.api import compile
from tilec.runtime.configs import make_options

HEADER = "Race", "Kernel", "Setting", "ms", "TFLOP/s", "Speed over torch's", "Speed over the default's", "Noise"
HEADS, HEAD_SIZE = 16, 128
_MOST_ERROR = 0.02  # the root of the mean square, as a share of the results'
_SAFEGUARDS = "insert_barriers", "insert_fences"  # the other options that are on by default change speed only
_Settings = dict[str, bool]


@dataclass(frozen=True)
class Race:
    name: str
    program: Callable[[], Any]
    rival: Callable[..., Any]  # takes torch, and then the program's inputs
    flops: float


def races(target: Target, size: int) -> list[Race]:
    """`size` is a GEMM's M, N and K, and attention's length."""
    is_large = target.has(Feature.WGMMA) or target.has(Feature.TCGEN05)
    columns, stages = (256, 4) if is_large else (128, 2)
    flops = 2.0 * size**3

    def gemm(name: str, dtype: str, depth: int, rival: Callable[..., Any]) -> Race:
        program = functools.partial(
            programs.matmul, size, size, size, 128, columns, depth, dtype, True, False, stages, 256
        )
        return Race(f"GEMM, {name}", program, rival, flops)

    def scaled(format: str, depth: int) -> Race:
        shape = 128, columns if target.has(Feature.TCGEN05) else 128, depth
        program = functools.partial(programs.scaled_matmul, size, size, size, format, *shape, min(stages, 3), 256)
        return Race(f"GEMM, {format}", program, _scaled_product, flops)

    def attention(causal: bool) -> Race:
        program = functools.partial(programs.attention, size, HEAD_SIZE, 128, columns // 2, HEADS, causal)
        work = 4.0 * HEADS * size**2 * HEAD_SIZE / (1 + causal)
        return Race("attention" + ", causal" * causal, program, functools.partial(_attention, causal), work)

    return [
        gemm("float16", "float16", 64, lambda _, a, b: a @ b.T),
        attention(causal=False),
        attention(causal=True),
        *([gemm("fp8", "float8_e4m3fn", 128, _scaled_product)] if target.has(Feature.MMA_FP8) else []),
        scaled("MXFP8", 128),
        scaled("NVFP4", 256),
    ]


def _scaled_product(torch: Any, a: Any, b: Any, *scales: Any) -> Any:
    flat = [x.flatten() for x in scales] or [_one(torch, a.device)] * 2
    return torch._scaled_mm(a, b.T, *flat, out_dtype=torch.float16, use_fast_accum=not scales)


@functools.cache
def _one(torch: Any, device: Any) -> Any:
    return torch.ones((), device=device)


def _attention(causal: bool, torch: Any, *qkv: Any) -> Any:
    q, k, v = (x.view(1, HEADS, -1, HEAD_SIZE) for x in qkv)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=math.log(2)).flatten(0, 2)


def _configs(settings: _Settings) -> dict[str, bool]:
    return {"tl.enable_fast_math": True} | {f"tilec.{name}": value for name, value in settings.items()}


def reversals(function: Any, target: Target) -> list[_Settings]:
    """The default, and then the opposite of each switch and each decision weighed, if that gives other code."""

    def translated(settings: _Settings) -> Any:
        return compile_program(function.program, target, make_options(function.program, _configs(settings), None))

    default = translated({})
    weighed = {remark.topic for remark in default.remarks}
    taken = {remark.topic for remark in default.remarks if remark.verdict == "applied"}
    found: dict[str, _Settings] = {default.source: {}}
    for field in fields(Options):
        if field.name in _SAFEGUARDS or not (field.default is True or field.name in weighed.intersection(DECISIONS)):
            continue
        settings = {field.name: not (field.default or field.name in taken)}
        try:
            found.setdefault(translated(settings).source, settings)
        except TilecError:  # the tiles may fit only as the compiler has decided
            continue
    return list(found.values())


def _draw(torch: Any, param: Buffer, device: str) -> Any:
    """Floats from -1 to 1, any 4-bit codes, and scales from 1/8 to 1."""
    shape, dtype = param.extents, param.passed_as
    if dtype.bits == 4:
        return torch.randint(256, shape, dtype=torch.uint8, device=device).view(dtype.as_torch())
    is_scale = len(shape) > 2
    values = torch.randint(-3, 1, shape, device=device).exp2() if is_scale else torch.rand(shape, device=device) * 2 - 1
    return values.to(dtype.as_torch())


@dataclass
class _Copies:
    tensors: Sequence[Any]
    are_updated = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def sets(self, count: int) -> list[list[Any]]:
        as_bytes = require_torch().uint8  # torch copies no 4-bit floats
        return [[x.view(as_bytes).clone().view(x.dtype) for x in self.tensors] for _ in range(count)]

    def restore(self) -> None:
        """The inputs stay as they are."""


def run_race(race: Race, target: Target, timer: GpuTimer) -> tuple[list[tuple[str, ...]], bool]:
    """Each row's cells from its setting on, and whether all results were right. A wrong kernel is not timed."""
    torch, function = require_torch(), race.program()
    choices = reversals(function, target)
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(lambda x: compile(function, target=target.name, pass_configs=_configs(x)), choices))
    torch.manual_seed(0)
    *inputs, out = (_draw(torch, param, timer.device) for param in function.program.params)
    contenders: dict[str, Any] = {}
    notes: dict[str, str] = {}
    try:
        expected = race.rival(torch, *inputs).float()
        contenders["torch"] = lambda *args: race.rival(torch, *args[:-1])
    except (RuntimeError, ValueError) as error:  # it has block scales on Blackwell only
        expected, notes["torch"] = None, f"does not run: {str(error).splitlines()[0]}"
    names = [", ".join(f"{name}={value}" for name, value in settings.items()) or "default" for settings in choices]
    for name, kernel in zip(names, kernels, strict=True):
        print(f"it was running `{name}`", file=sys.stderr, flush=True)
        timer.run(kernel, [*inputs, out.fill_(math.nan)])
        expected = out.float() if expected is None else expected
        if (error_share := float((out.float() - expected).norm() / expected.norm())) <= _MOST_ERROR:
            contenders[name] = kernel
        else:
            notes[name] = f"WRONG: its error is {error_share:.1%}"
    rounds = (
        timer.rounds(list(contenders.values()), _Copies([*inputs, out]), Budget(WARMUP_MS, REP_MS))
        if contenders
        else []
    )
    timings = {
        name: Timing(name, timer.device, tuple(ms / 1e3 for ms in times), race.flops, 0)
        for name, times in zip(contenders, rounds, strict=True)
    }

    def cells(name: str) -> tuple[str, ...]:
        if (own := timings.get(name)) is None:
            return name, notes[name], "", "", "", ""
        ratios = (f"{timings[x].seconds / own.seconds:.3f}" if x in timings else "" for x in ("torch", "default"))
        return name, f"{own.seconds * 1e3:.3f}", f"{own.tflops:.0f}", *ratios, f"{own.noise:.1%}"

    return [cells(name) for name in ("torch", *names)], notes.keys() <= {"torch"}


def row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def main(number: str, target_name: str, size: str) -> str | None:
    warnings.simplefilter("ignore", PerformanceWarning)
    target = TARGETS[target_name]
    race = races(target, int(size))[int(number) - 1]
    try:
        rows, is_right = run_race(race, target, GpuTimer())
    except (TilecError, RuntimeError) as error:  # torch reports a kernel's fault, and then several lines of advice
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    print(*(row((number, race.name, *cells)) for cells in rows), sep="\n")
    return None if is_right else "a result is wrong"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
