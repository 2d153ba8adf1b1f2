"""Writes each kernel's launcher for torch tensors: two dictionary look-ups, then one driver call a launch.

The first key is all that the checks depend on, so arguments that find a plan have passed them before.
"""

from __future__ import annotations

import operator
import struct
import sys
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from tilec.ir.expr import Var
from tilec.runtime import driver
from tilec.runtime.gpu import GpuPlan
from tilec.runtime.signature import Signature

Arguments = tuple[Any, ...]
# Checks and runs any call. It is given the key under which to keep its plan, if the arguments have one.
General = Callable[[Arguments, Hashable], Any]


class Launcher(Protocol):
    layout_of: Callable[[Arguments], Hashable]

    def __call__(self, args: Arguments) -> Any: ...


_TEMPLATE = """\
def layout_of(args):
    [{names}] = args
    return ({layout})

def launch(args):
    try:
        layout = layout_of(args)
        plan = find_plan(layout)
    except Exception:
        layout = plan = None
    if plan is None:
        return general(args, layout)
    [{names}] = args
{run}    return result
"""
_RUN = """\
{allocations}key = (current_stream(plan.device), {addresses})
for config, function, parameters, owner in plan.prepared.get(key) or plan.prepare(key, args):
    if launch_kernel(config, function, parameters, None):
        plan.retry(config, function, parameters)
result = {result}
"""


def argument_names(signature: Signature) -> list[str]:
    return [f"arg{position}" for position in range(len(signature.inputs))]


def launcher_source(signature: Signature) -> str:
    names, layout = argument_names(signature), []
    for name, param in zip(names, signature.inputs, strict=True):
        if isinstance(param, Var):
            layout.append(_scalar_key(name, param, signature))
            continue
        strides = "is_contiguous" if param.strides is None else "stride"
        parts = f"{name}.shape, {name}.dtype, {name}.get_device(), {name}.{strides}()"
        layout.append(parts if param in signature.touched else f"None if {name} is None else ({parts})")
    return _TEMPLATE.format(
        names=", ".join(names),
        layout="".join(f"\n        {part}," for part in layout),
        run=textwrap.indent(run_source(signature), "    "),
    )


def run_source(signature: Signature) -> str:
    """Statements that launch `plan` on the arguments, and set `result`. They need the `driver_names`."""
    made = [f"new{position}" for position in range(len(signature.allocated))]
    addresses, storages = [], []
    for name, param in zip(argument_names(signature), signature.inputs, strict=True):
        if isinstance(param, Var):
            continue
        if param in signature.touched:
            addresses.append(f"{name}.data_ptr()")
            storages.append(f"{name}.untyped_storage().nbytes()")  # one that has shrunk may lie where a whole one did
        else:
            addresses.append(f"0 if {name} is None else {name}.data_ptr()")
    returned = made[: len(signature.outputs)]
    return _RUN.format(
        allocations="".join(f"{name} = plan.allocators[{i}]()\n" for i, name in enumerate(made)),
        addresses=", ".join(addresses + [f"{name}.data_ptr()" for name in made] + storages),
        result=f"[{', '.join(returned)}]" if len(returned) > 1 else "".join(returned) or "None",
    )


def driver_names() -> dict[str, Any]:
    return {
        "current_stream": sys.modules["torch"]._C._cuda_getCurrentRawStream,
        "launch_kernel": driver.kernel_launcher(),
    }


def _scalar_key(name: str, param: Var, signature: Signature) -> str:
    if param in signature.program.pointers:
        pointee = f"{name}.data_ptr(), {name}.get_device(), {name}.untyped_storage().nbytes()"
        return f"{name} if {name} is None or type({name}) is int else ({pointee})"
    return f"float_bytes({name})" if param.dtype.is_float else f"index({name})"  # as floats, 0.0 and -0.0 are equal


def make_launcher(signature: Signature, plans: dict[Hashable, GpuPlan], general: General) -> Launcher:
    namespace: dict[str, Any] = {
        "find_plan": plans.get,
        "general": general,
        "float_bytes": struct.Struct("d").pack,
        "index": operator.index,
        **driver_names(),
    }
    exec(compile(launcher_source(signature), "<tilec launcher>", "exec"), namespace)
    launcher: Launcher = namespace["launch"]
    launcher.layout_of = namespace["layout_of"]
    return launcher
