"""The compiled kernel that users hold."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilec.dtypes import DType
from tilec.errors import ProgramError, Remark
from tilec.hardware.targets import Target
from tilec.ir.buffer import Buffer
from tilec.ir.expr import as_int
from tilec.runtime import driver
from tilec.runtime.arrays import HOST, Array, describe, is_cupy, is_tensor, is_torch
from tilec.runtime.formulas import show
from tilec.runtime.frameworks import CUPY, TORCH, framework_for
from tilec.runtime.gpu import GpuPlan
from tilec.runtime.host import HostCall
from tilec.runtime.launcher import Launcher, launcher_source, make_launcher
from tilec.runtime.plan import MapArgument, Plan
from tilec.runtime.signature import Signature
from tilec.runtime.supply import TensorSupplyType
from tilec.runtime.tensor_map import TensorMap
from tilec.runtime.variants import HOPEFUL, Variants
from tilec.toolchain.nvcc import disassemble
from tilec.toolchain.report import Usage

if TYPE_CHECKING:
    from tilec.explain import Explanation
    from tilec.explain.replay import Replay
    from tilec.frontend import PrimFunc
    from tilec.runtime.profiler import Profiler
    from tilec.sim import Order, Report

_MOST_PLANS = 256
_LINE_DIRECTIVE = re.compile(r"^#line .*\n", re.MULTILINE)
_log = logging.getLogger("tilec")
FilePath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class KernelParam:
    """A parameter. A dynamic extent is its formula, as text."""

    name: str
    element_type: DType
    shape: tuple[int | str, ...]
    is_tensor: bool

    @property
    def dtype(self) -> Any:
        """The torch dtype."""
        return self.element_type.as_torch()

    def torch_dtype(self) -> Any:
        return self.dtype

    def is_scalar(self) -> bool:
        return not self.is_tensor


class JITKernel:
    """A compiled program, made by `tilec.compile` or `tilec.jit`.

    Call it with its parameters in order, less those of `out_idx`, which it allocates and returns. GPU tensors run on
    their GPU, on the current stream; numpy arrays and CPU tensors run in the simulator.
    """

    def __init__(self, func: PrimFunc, signature: Signature, variants: Variants) -> None:
        self.prim_func = func
        self.last_report: Report | None = None
        """What the latest simulation counted."""
        # The autotuner fills these in for its winner; the times are in milliseconds.
        self.config: dict[str, Any] | None = None
        self.latency: float | None = None
        self.ref_latency: float | None = None
        self.tuning: Any = None  # its report
        self._signature, self._variants = signature, variants
        self._keywords: dict[str, Any] = {}  # those of `compile`, with which to compile it again
        self._plans: dict[Hashable, GpuPlan] = {}
        self._launcher: Launcher | None = None

    def __repr__(self) -> str:
        names = ", ".join(param.name for param in self._signature.inputs)
        return f"<tilec kernel {self._signature.program.name}({names}) for {self.target}>"

    def __class_getitem__(cls, _: object) -> type[JITKernel]:
        return cls

    def __call__(self, *args: Any) -> Any:
        launcher = self._launcher
        return launcher(args) if launcher else self._check_and_run(args, None)

    def _check_and_run(self, args: tuple[Any, ...], layout: Hashable) -> Any:
        signature = self._signature
        device = signature.device(args)
        if device == HOST or (device is None and not driver.is_available()):
            _announce_simulation()
            return self.simulate(*args)
        tensors = [arg for arg in args if is_tensor(arg)]
        if self._launcher is None and tensors and all(map(is_torch, tensors)):
            self._launcher = make_launcher(signature, self._plans, self._check_and_run)
            return self._launcher(args)
        index = driver.current_device().index if device is None else device
        framework = framework_for(tensors, bool(signature.outputs))
        stream = framework.stream(index)

        def on_gpu(value: Any, name: str) -> Array:
            return describe(value, name, index, None if framework is CUPY and is_cupy(value) else stream)

        call = signature.bind(args, on_gpu)
        plan = GpuPlan(Plan(signature, self._variants, call), self._variants, framework, index)
        if layout is not None and device is not None and framework is TORCH and all(map(is_torch, tensors)):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[layout] = plan
        made = [allocate() for allocate in plan.allocators]
        given = [call.arrays[p].address if p in call.arrays else 0 for p in signature.inputs if isinstance(p, Buffer)]
        plan.run((stream, *given, *map(framework.address, made)))
        return signature.result(made)

    def simulate(
        self,
        *args: Any,
        order: Order = "late",
        seed: int = 0,
        memory: Sequence[Any] = (),
        checks: bool = True,
        progress: bool | None = None,
        resident_blocks: int | None = None,
        strict_tcgen05: bool = True,
    ) -> Any:
        """Runs the kernel's PTX on the CPU, looking for races, deadlocks and bad accesses. See `last_report` after.

        `order` says when asynchronous work completes: "late", "early", or "random" by `seed`. `memory` lists the
        arrays that the kernel reaches only through a table of addresses. `resident_blocks` is how many blocks the
        simulated card holds at once; by default a persistent kernel gets two clusters. `strict_tcgen05=False`
        grants tcgen05 the order that other compilers count on.
        """
        call = HostCall(self._signature, args, memory)
        options = {
            "order": order,
            "seed": seed,
            "checks": checks,
            "progress": progress,
            "strict_tcgen05": strict_tcgen05,
        }
        self.last_report = call.simulate(self._variants, resident_blocks, options)
        return call.result()

    def interpret(
        self,
        *args: Any,
        block: Sequence[int] | int | None = None,
        trap_nan: bool = False,
        memory: Sequence[Any] = (),
    ) -> Any:
        """Runs the program as written, in order, with numpy. It needs no nvcc.

        With `block`, only that block runs, and the result is its tiles by name. `trap_nan` stops at the first NaN.
        """
        call = HostCall(self._signature, args, memory)
        tiles = call.interpret({"block": block, "trap_nan": trap_nan})
        return call.result() if block is None else tiles

    def tensor_maps(self, *args: Any) -> list[TensorMap]:
        """The tensor maps that a call with these arguments passes. Those of what it would allocate have address 0."""
        signature = self._signature
        device = signature.device(args)
        call = signature.bind(args, lambda value, name: describe(value, name, HOST if device is None else device, 0))
        addresses = defaultdict(int, {buffer: array.address for buffer, array in call.arrays.items()})
        _, steps = Plan(signature, self._variants, call).steps(addresses, lambda *_: None)
        maps = []
        for arg in (arg for step in steps for arg in step.args if isinstance(arg, MapArgument)):
            maps.append(TensorMap.from_arguments(**asdict(arg.at(addresses[arg.buffer]))))
            maps[-1].name = arg.buffer.name
        return maps

    def explain(self) -> Explanation:
        """Layouts, instructions, bank conflicts, memory, roles, registers and decisions, for aligned arguments."""
        from tilec.explain.explanation import explain

        built = self._variants.hopeful_build
        return explain(self._replay, built.binary if built else None, self._variants.hopeful_remarks)

    def get_stage(self, name: str) -> str:
        """The kernel as text: "ir", "scheduled", "cuda", "ptx" or "sass", or the IR after one of `passes`."""
        finished = {"cuda": self.get_kernel_source, "ptx": self.get_ptx, "sass": self.get_sass}
        if name == "ir":
            return self.prim_func.script() + "\n"
        return finished[name]() if name in finished else self._replay.ir_after(name)

    @property
    def passes(self) -> list[str]:
        """The compiler's passes, in order. Their names may change between releases."""
        return self._replay.passes

    @functools.cached_property
    def _replay(self) -> Replay:
        from tilec.explain.replay import Replay

        variants, built = self._variants, self._variants.hopeful_build
        return Replay(variants.program, variants.target, built.options if built else variants.options)

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        from tilec.runtime.profiler import Profiler

        return Profiler(self, tensor_supply_type)

    def run_once(self, func: Any = None) -> Any:
        """Runs the kernel, or `func`, on random inputs."""
        return self.get_profiler().run_once(func)

    @property
    def target(self) -> Target:
        return self._variants.target

    @property
    def params(self) -> list[KernelParam]:
        """All parameters, the outputs too."""
        params = []
        for param in self._signature.program.params:
            extents = param.shape if isinstance(param, Buffer) else ()
            shape = tuple(show(extent) if (n := as_int(extent)) is None else n for extent in extents)
            params.append(KernelParam(param.name, param.dtype, shape, isinstance(param, Buffer)))
        return params

    @property
    def out_idx(self) -> list[int]:
        return list(self._signature.out_idx)

    @property
    def remarks(self) -> list[Remark]:
        """What the compiler decided and why, for every variant built so far."""
        return list(self._variants.remarks)

    @property
    def layouts(self) -> dict[str, str]:
        """Each tile's layout, in words."""
        layouts: dict[str, str] = {}
        for name, words in self._variants.hopeful.layouts:
            while name in layouts:  # two tiles may share a name
                name += "'"
            layouts[name] = words
        return layouts

    @property
    def usage(self) -> dict[str, Usage]:
        """For each launch's entry function, ptxas's count of registers and spills."""
        return dict(self._variants.get(HOPEFUL).binary.usage)

    @property
    def kernel_source(self) -> str:
        return _LINE_DIRECTIVE.sub("", self._variants.hopeful.source)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """Self-contained CUDA. Unless `kernel_only`, the launcher follows as a comment."""
        launcher = "" if kernel_only else "".join(f"\n// {line}" for line in self.get_host_source().splitlines()) + "\n"
        return self.kernel_source + launcher

    def get_host_source(self) -> str:
        """The Python function that launches the kernel on torch tensors."""
        launches = "".join(
            f"# {launch.entry}: grid ({', '.join(map(show, launch.grid))}), {launch.threads} threads, "
            f"{launch.shared_bytes} bytes of shared memory\n"
            for launch in self._variants.hopeful.launches
        )
        return launches + launcher_source(self._signature)

    def get_ptx(self) -> str:
        return self._variants.get(HOPEFUL).binary.ptx

    def get_sass(self) -> str:
        return disassemble(self._variants.get(HOPEFUL).binary.cubin)

    def show_source(self) -> None:
        print(self.kernel_source)

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def show_sass(self) -> None:
        print(self.get_sass())

    def export_sources(self, kernel_path: FilePath | None = None, host_path: FilePath | None = None) -> None:
        for path, text in ((kernel_path, self.kernel_source), (host_path, self.get_host_source())):
            if path is not None:
                _export(path, text)

    def export_ptx(self, path: FilePath) -> None:
        _export(path, self.get_ptx())

    def export_sass(self, path: FilePath) -> None:
        _export(path, self.get_sass())

    def export_library(self, *_: object, **__: object) -> None:
        advice = "Use export_sources or export_ptx; builds are kept in TILEC_CACHE_DIR."
        raise ProgramError("export_library is not supported", self._signature.program.loc, advice)


def _export(path: FilePath, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


@functools.cache
def _announce_simulation() -> None:
    _log.warning("tilec: the arguments are in host memory, so kernels run in the PTX simulator, on the CPU")
