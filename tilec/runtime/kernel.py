"""The compiled kernel that users hold."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilec import callbacks
from tilec.errors import ProgramError, Remark
from tilec.frontend.untraced import untraced
from tilec.runtime.formulas import show
from tilec.runtime.host import HostCall
from tilec.runtime.launcher import launcher_source
from tilec.runtime.runnable import Runnable
from tilec.runtime.signature import Signature
from tilec.runtime.torch_calls import run_visibly
from tilec.runtime.variants import HOPEFUL, Variants
from tilec.toolchain.report import Usage

if TYPE_CHECKING:
    from tilec.explain import Explanation
    from tilec.explain.replay import Replay
    from tilec.frontend import PrimFunc
    from tilec.profiler import Profiler, TensorSupplyType

FilePath = str | os.PathLike[str]


class JITKernel(Runnable):
    """A compiled program, made by `tilec.compile` or `tilec.jit`.

    Call it with its parameters in order, less those of `out_idx`, which it allocates and returns. GPU tensors run on
    their GPU, on the current stream; numpy arrays and CPU tensors run in the simulator.

    `prim_func` is its program. A tuned kernel also has `config`, `latency` and `ref_latency` in milliseconds, and the
    report `tuning`.
    """

    _variants: Variants

    def __init__(self, func: PrimFunc, signature: Signature, variants: Variants) -> None:
        super().__init__(signature, variants)
        self.prim_func = func
        # The autotuner fills these in for its winner; the times are in milliseconds.
        self.config: dict[str, Any] | None = None
        self.latency: float | None = None
        self.ref_latency: float | None = None
        self.tuning: Any = None  # its report
        self._keywords: dict[str, Any] = {}  # those of `compile`, with which to compile it again

    def __class_getitem__(cls, _: object) -> type[JITKernel]:
        return cls

    def _labels(self) -> dict[str, Any]:
        names = ("prim_func", "config", "latency", "ref_latency", "tuning", "_keywords")
        return {name: getattr(self, name) for name in names}

    @untraced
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

        def run(plain: tuple[Any, ...]) -> Any:
            call = HostCall(self._signature, plain, memory)
            has_own_barriers = not self._variants.options.insert_barriers
            tiles = call.interpret({"block": block, "trap_nan": trap_nan, "has_own_barriers": has_own_barriers})
            return call.result() if block is None else tiles

        return run_visibly(self._signature, run, args)

    def explain(self, /, **sizes: int) -> Explanation:
        """Why the kernel takes its time, and its layouts, instructions, memory and decisions, for aligned arguments.

        `sizes` gives dynamic sizes and integer scalars by name, for the estimate.
        """
        from tilec.explain.explanation import explain

        variants, built = self._variants, self._variants.hopeful_build
        return explain(self._replay, built.binary if built else None, variants.hopeful_remarks, variants.options, sizes)

    def get_stage(self, name: str) -> str:
        """The kernel as text: "ir", "plan", "scheduled", "cuda", "ptx" or "sass", or the IR after one of `passes`."""
        finished = {"cuda": self.get_kernel_source, "ptx": self.get_ptx, "sass": self.get_sass}
        if name == "ir":
            return self.prim_func.script() + "\n"
        if name == "plan":
            return self._replay.plans()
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

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        """TileLang's `Profiler` for this kernel. It needs torch."""
        profiler: Profiler = callbacks.make_profiler(self, tensor_supply_type)
        return profiler

    def run_once(self, func: Any = None) -> Any:
        """Runs the kernel, or `func`, on random inputs."""
        return self.get_profiler().run_once(func)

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

    def show_source(self) -> None:
        """Prints the CUDA."""
        print(self.kernel_source)

    def show_ptx(self) -> None:
        """Prints the PTX."""
        print(self.get_ptx())

    def show_sass(self) -> None:
        """Prints the SASS."""
        print(self.get_sass())

    def export(self, path: FilePath, *, c: bool | str = False) -> None:
        """Writes a folder that `tilec.load` runs with no nvcc and no program, in this and every later release.

        With `c` it also gets a .cu and a header with a plain C launch function; a string names that function.
        """
        from tilec.runtime.export.writing import export_kernel

        export_kernel(self._signature, self._variants, Path(path), c)

    def export_sources(self, kernel_path: FilePath | None = None, host_path: FilePath | None = None) -> None:
        """Writes the CUDA, the Python launcher, or both."""
        for path, text in ((kernel_path, self.kernel_source), (host_path, self.get_host_source())):
            if path is not None:
                _export(path, text)

    def export_ptx(self, path: FilePath) -> None:
        """Writes the PTX."""
        _export(path, self.get_ptx())

    def export_sass(self, path: FilePath) -> None:
        """Writes the SASS."""
        _export(path, self.get_sass())

    def export_library(self, *_: object, **__: object) -> None:
        advice = "Use kernel.export(path), which tilec.load runs; with c=True it also writes a C launch function."
        raise ProgramError("export_library is not supported", self._signature.program.loc, advice)


def _export(path: FilePath, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
