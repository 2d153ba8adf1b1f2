"""What compiled and loaded kernels share: checking a call, and running it."""

from __future__ import annotations

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from tilec.dtypes import DType
from tilec.frontend.untraced import untraced
from tilec.hardware.targets import Target
from tilec.hardware.tensor_maps import Im2colArguments
from tilec.ir.buffer import Buffer
from tilec.ir.expr import as_int
from tilec.runtime import copying, driver, torch_calls
from tilec.runtime.arrays import HOST, Array, describe, is_cupy, is_jax, is_tensor, is_torch, is_traced
from tilec.runtime.dynamo import untraced_call
from tilec.runtime.entry import entry
from tilec.runtime.formulas import show
from tilec.runtime.frameworks import CUPY, TORCH, framework_for
from tilec.runtime.gpu import GpuPlan
from tilec.runtime.host import HostCall
from tilec.runtime.launcher import Launcher, make_launcher
from tilec.runtime.plan import MapArgument, Plan
from tilec.runtime.signature import Signature
from tilec.runtime.tensor_map import TensorMap
from tilec.runtime.variants import HOPEFUL, Builds
from tilec.toolchain.nvcc import disassemble

if TYPE_CHECKING:
    from tilec.sim import Order, Report

_MOST_PLANS = 256
_LINE_DIRECTIVE = re.compile(r"^#line .*\n", re.MULTILINE)
_log = logging.getLogger("tilec")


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


class Runnable(copying.Kernel):
    def __init__(self, signature: Signature, variants: Builds) -> None:
        self._set_up(signature, variants)

    def _set_up(self, signature: Signature, variants: Builds) -> None:
        self.last_report: Report | None = None
        """What the latest simulation counted."""
        self._signature, self._variants = signature, variants
        self._plans: dict[Hashable, GpuPlan] = {}
        self._launcher: Launcher | None = None
        self._enter = entry(self)

    def __repr__(self) -> str:
        names = ", ".join(param.name for param in self._signature.inputs)
        return f"<tilec kernel {self._signature.program.name}({names}) for {self.target}>"

    @untraced_call
    def __call__(self, *args: Any) -> Any:
        return self._enter(args)

    def _check_and_run(self, args: tuple[Any, ...], layout: Hashable) -> Any:
        signature = self._signature
        if any(map(is_jax, args)) and _is_for_jax(signature, args):
            from tilec.runtime.xla.calls import call_with_jax

            return call_with_jax(self, args)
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

    @untraced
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
        """Runs the kernel's PTX on the CPU, and raises on a race, a deadlock or a bad access.

        Outputs start as NaN. Afterwards `last_report` has the counts of instructions and memory traffic.

        Args:
            order: When asynchronous work completes: "late", "early", or "random" by `seed`.
            memory: Arrays that the kernel reaches only through a table of addresses.
            checks: Whether to look for races. Bounds and deadlocks are always checked.
            resident_blocks: How many blocks the simulated GPU holds at once. By default a persistent kernel gets two
                clusters, and a cooperative one all that it asks for.
            strict_tcgen05: If false, tcgen05 gets the ordering that other compilers rely on, beyond what PTX promises.
        """
        options = {
            "order": order,
            "seed": seed,
            "checks": checks,
            "progress": progress,
            "strict_tcgen05": strict_tcgen05,
        }

        def run(plain: tuple[Any, ...]) -> Any:
            call = HostCall(self._signature, plain, memory)
            self.last_report = call.simulate(self._variants, resident_blocks, options)
            return call.result()

        return torch_calls.run_visibly(self._signature, run, args)

    def tensor_maps(self, *args: Any) -> list[TensorMap]:
        """The tiled tensor maps that a call with these arguments would pass, each with its tensor's `name`.

        A tensor that the call would allocate has address 0. Types are unsigned integers, since a copy only moves bits.
        """
        signature = self._signature
        device = signature.device(args)
        call = signature.bind(args, lambda value, name: describe(value, name, HOST if device is None else device, 0))
        addresses = defaultdict(int, {buffer: array.address for buffer, array in call.arrays.items()})
        _, steps = Plan(signature, self._variants, call).steps(addresses, lambda *_: None)
        maps = []
        for arg in (arg for step in steps for arg in step.args if isinstance(arg, MapArgument)):
            if not isinstance(arg.fields, Im2colArguments):
                maps.append(TensorMap.from_arguments(**asdict(arg.at(addresses[arg.buffer]))))
                maps[-1].name = arg.buffer.name
        return maps

    @property
    def target(self) -> Target:
        """The GPU architecture that it was compiled for."""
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
        """The positions of the parameters that a call allocates and returns."""
        return list(self._signature.out_idx)

    @property
    def kernel_source(self) -> str:
        """The CUDA source."""
        return _LINE_DIRECTIVE.sub("", self._variants.hopeful.source)

    def get_ptx(self) -> str:
        """The PTX, which is also what the simulator runs."""
        return self._variants.get(HOPEFUL).binary.ptx

    def get_sass(self) -> str:
        """The machine code. It needs `pip install "tilec[sass]"`."""
        return disassemble(self._variants.get(HOPEFUL).binary.cubin)


def _is_for_jax(signature: Signature, args: Sequence[Any]) -> bool:
    """Beside another library's tensors, a JAX array that has its values is just one more with DLPack."""
    pairs = zip(signature.inputs, args, strict=False)
    tensors = [arg for x, arg in pairs if (isinstance(x, Buffer) or x in signature.program.pointers) and is_tensor(arg)]
    return any(map(is_traced, args)) or (bool(tensors) and all(map(is_jax, tensors)))


@functools.cache
def _announce_simulation() -> None:
    _log.warning("tilec: the arguments are in host memory, so kernels run in the PTX simulator, on the CPU")
