"""Writes the function through which a kernel's calls enter. It runs before each launch.

A call takes the first of three ways that is open to it:

- Its tensors are like those of an earlier launch, which torch tells in one step. It goes straight to that plan.
- They are plain tensors, which need no gradient. It goes to the launcher, which finds or makes their plan.
- Any other goes through `run_visibly`, as do all while torch records or transforms what runs.
"""

from __future__ import annotations

import functools
import struct
import sys
import textwrap
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.runtime.arrays import is_torch
from tilec.runtime.gpu import GpuPlan
from tilec.runtime.launcher import argument_names, driver_names, run_source
from tilec.runtime.signature import Signature
from tilec.runtime.torch_calls import Arguments, Run, run_visibly

if TYPE_CHECKING:
    from tilec.runtime.runnable import Runnable

_NUMBERS = {int, float, bool, np.int32, np.int64, np.float32, np.float64}
_MOST_KEYS = 256
_MOST_FOR_A_KEY = 4

_TEMPLATE = """\
def enter(args):
    if modes._is_in_torch_dispatch_mode or forward_ad._current_level >= 0:
        return unusual(args)
    try:
        [{names}] = args
        key = ({key})
        known = find_known(key, ())
    except Exception:
        known = None
    if known is None:
        return unusual(args)
    for are_alike, require_grad, plan in known:
        if are_alike({tensors}) and not (require_grad and is_grad_enabled()):
{run}            break
    else:
        if in_transform() or is_tracing() or {unplain} or (is_grad_enabled() and ({require_grad})):
            return unusual(args)
        result = launch(args)
        {remember}
    {count_writes}
    return result
"""


def entry(kernel: Runnable) -> Run:
    """What a kernel's `__call__` passes its arguments to. The first call with a torch tensor puts in a faster one."""

    def first(args: Arguments) -> Any:
        if any(map(is_torch, args)):
            kernel._enter = _make_entry(kernel)
        return run_visibly(kernel._signature, functools.partial(_launch, kernel), args)

    return first


def _launch(kernel: Runnable, args: Arguments) -> Any:
    return kernel._launcher(args) if kernel._launcher else kernel._check_and_run(args, None)


class _Known:
    """Plans, by the scalars and the shapes that set the sizes. Each comes with a test of the tensors that it serves."""

    def __init__(self, kernel: Runnable, namespace: dict[str, Any]) -> None:
        self._kernel, self._namespace = kernel, namespace
        self.by_key: dict[Hashable, tuple[tuple[Callable[..., bool], bool, GpuPlan], ...]] = {}

    def remember(self, key: Hashable, args: Arguments, *tensors: Any) -> None:
        """After a launch with plain tensors. Torch's test takes no tensor twice."""
        launcher, others = self._kernel._launcher, self.by_key.get(key, ())
        if launcher is None or len(others) >= _MOST_FOR_A_KEY or len(set(map(id, tensors))) < len(tensors):
            return
        torch = sys.modules["torch"]
        if not {*map(type, tensors)} <= {torch.Tensor, torch.nn.Parameter}:  # a subclass may answer for itself
            return
        if (plan := self._kernel._plans.get(launcher.layout_of(args))) is None:
            return
        # It compares classes, dtypes, devices, shapes, strides, requires_grad and dispatch keys. Those include the
        # thread's own, so it fails under a transform or a trace.
        guards = torch._C._dynamo.guards
        are_alike = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._namespace.update(driver_names())  # there may have been no driver when the entry was written
        if len(self.by_key) >= _MOST_KEYS:
            self.by_key.clear()
        self.by_key[key] = (*others, (are_alike, any(tensor.requires_grad for tensor in tensors), plan))


def _make_entry(kernel: Runnable) -> Run:
    namespace: dict[str, Any] = {}
    torch, known, launch = sys.modules["torch"], _Known(kernel, namespace), functools.partial(_launch, kernel)
    namespace |= {
        "launch": launch, "unusual": functools.partial(run_visibly, kernel._signature, launch),
        "find_known": known.by_key.get, "remember": known.remember,
        "numbers": _NUMBERS, "float_bytes": struct.Struct("d").pack,
        "plain_dispatch": torch.Tensor.__torch_dispatch__, "strided": torch.strided,
        "modes": torch.utils._python_dispatch, "forward_ad": torch.autograd.forward_ad,
        "in_transform": torch._C._are_functorch_transforms_active, "is_tracing": torch._C._is_tracing,
        "is_grad_enabled": torch.is_grad_enabled, "increment_version": torch._C._increment_version,
    }  # fmt: skip
    exec(compile(_source(kernel._signature), "<tilec entry>", "exec"), namespace)
    enter: Run = namespace["enter"]
    return enter


def _source(signature: Signature) -> str:
    names = argument_names(signature)
    tensors, unplain, require_grad, written = [], [], [], []
    for name, param in zip(names, signature.inputs, strict=True):
        if isinstance(param, Var) and param not in signature.program.pointers:
            unplain.append(f"type({name}) not in numbers")
            continue
        if isinstance(param, Var):
            is_given = f"({name} is not None and type({name}) is not int)"
        else:
            is_given = "" if param in signature.touched else f"{name} is not None"
        given_and = is_given and f"{is_given} and "
        oddities = f"getattr(type({name}), '__torch_dispatch__', None) is not plain_dispatch or {name}.is_neg()"
        oddities += f" or {name}.layout is not strided"
        if isinstance(param, Var):  # it may be complex
            oddities += f" or {name}.is_conj()"
        unplain.append(f"({given_and}({oddities}))")
        require_grad.append(f"({given_and}{name}.requires_grad)")
        tensors.append(f"*(({name},) if {is_given} else ()), " if is_given else f"{name}, ")
        if param in signature.changed:
            written.append(tensors[-1])
    is_remembered = not signature.program.pointers  # a plan holds their addresses
    return _TEMPLATE.format(
        names=", ".join(names),
        key="".join(f"{part}, " for part in _key(signature, names)) if is_remembered else "",
        tensors="".join(tensors),
        run=textwrap.indent(run_source(signature), " " * 12),
        unplain=" or ".join(unplain) or "False",
        require_grad=" or ".join(require_grad) or "False",
        remember=f"remember(key, args, {''.join(tensors)})" if is_remembered else "",
        count_writes=f"increment_version(({''.join(written)}))" if written else "",
    )


def _key(signature: Signature, names: Sequence[str]) -> list[str]:
    """All that a plan depends on besides the tensors, and enough of their shapes to tell most plans apart."""
    parts: list[str] = []
    sizes: set[Var] = set()
    for name, param in zip(names, signature.inputs, strict=True):
        if not isinstance(param, Buffer):
            parts += f"type({name})", f"float_bytes({name})" if param.dtype.is_float else name
        elif param not in signature.touched:
            parts.append(f"{name} is None")
        elif new := {size for extent in param.shape for size in extent.variables} - sizes:
            parts.append(f"{name}.shape")
            sizes |= new
    return parts
