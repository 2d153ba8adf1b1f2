"""What PyTorch must learn of a kernel call that is no operator: what it wrote, and that it has no derivative.

Whatever would miss the call, or hand it memory that does not hold the tensor's values, is refused.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilec.ir.buffer import Buffer
from tilec.runtime.arrays import is_torch
from tilec.runtime.signature import Signature

if TYPE_CHECKING:
    from tilec.runtime.runnable import Runnable

Arguments = tuple[Any, ...]
Run = Callable[[Arguments], Any]

_AS_OPERATOR = "Register it with tilec.ops.custom_op, and call that operator."

# The usual call: plain tensors, and nothing of torch's is looking on. It is generated, as it runs before each launch.
_TEMPLATE = """\
def enter(args):
    try:
        [{names}] = args
    except ValueError:
        return unusual(args)
    if (
        {unplain}modes._is_in_torch_dispatch_mode or forward_ad._current_level >= 0 or in_transform() or is_tracing()
        or (is_grad_enabled() and ({require_grad}))
    ):
        return unusual(args)
    launcher = kernel._launcher
    result = launcher(args) if launcher else kernel._check_and_run(args, None)
    {count_writes}
    return result
"""


def entry(kernel: Runnable) -> Run:
    """What a kernel's `__call__` passes its arguments to. The first call with a torch tensor puts in a faster one."""

    def launch(args: Arguments) -> Any:
        return kernel._launcher(args) if kernel._launcher else kernel._check_and_run(args, None)

    def first(args: Arguments) -> Any:
        if any(map(is_torch, args)):
            kernel._enter = _make_entry(kernel, functools.partial(run_visibly, kernel._signature, launch))
        return run_visibly(kernel._signature, launch, args)

    return first


def _make_entry(kernel: Runnable, unusual: Run) -> Run:
    torch, signature = sys.modules["torch"], kernel._signature
    names, unplain, require_grad, written = [], [], [], []
    for position, param in enumerate(signature.inputs):
        names.append(name := f"arg{position}")
        if not isinstance(param, Buffer) and param not in signature.program.pointers:
            unplain.append(f"(type({name}) not in numbers and isinstance({name}, Tensor))")
            continue
        is_required = isinstance(param, Buffer) and param in signature.touched
        present = "" if is_required else f"{name} is not None and "
        unplain.append(f"({present}(type({name}) is not Tensor and type({name}) is not Parameter or {name}.is_neg()))")
        require_grad.append(f"({present}{name}.requires_grad)")
        if param in signature.changed:
            written.append(f"{name}, " if is_required else f"*(() if {name} is None else ({name},)), ")
    source = _TEMPLATE.format(
        names=", ".join(names),
        unplain="".join(f"{test} or " for test in unplain),
        require_grad=" or ".join(require_grad) or "False",
        count_writes=f"increment_version(({''.join(written)}))" if written else "",
    )
    namespace: dict[str, Any] = {
        "kernel": kernel, "unusual": unusual, "numbers": {int, float, bool},
        "Tensor": torch.Tensor, "Parameter": torch.nn.Parameter,
        "modes": torch.utils._python_dispatch, "forward_ad": torch.autograd.forward_ad,
        "in_transform": torch._C._are_functorch_transforms_active, "is_tracing": torch._C._is_tracing,
        "is_grad_enabled": torch.is_grad_enabled, "increment_version": torch._C._increment_version,
    }  # fmt: skip
    exec(compile(source, "<tilec entry>", "exec"), namespace)
    enter: Run = namespace["enter"]
    return enter


def run_visibly(signature: Signature, run: Run, args: Arguments) -> Any:
    """`run(args)`, for any arguments and under any of torch's modes."""
    if (torch := sys.modules.get("torch")) is None:
        return run(args)
    signature.require_count(args)
    _refuse_recorders(signature)
    pairs = list(zip(signature.inputs, args, strict=True))
    args = tuple(_stored(signature, param, arg) if is_torch(arg) else arg for param, arg in pairs)
    written = {param.name: arg for param, arg in pairs if is_torch(arg) and param in signature.changed}
    tensors = [arg for arg in args if is_torch(arg)]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    has_tangents = torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
    if is_recorded or has_tangents or torch._C._are_functorch_transforms_active():
        from tilec.runtime.autograd import run_without_derivative

        return run_without_derivative(signature, run, args, written)
    result = run(args)
    torch.autograd.graph.increment_version(list(written.values()))
    return result


def _refuse_recorders(signature: Signature) -> None:
    """They see only operators: the graph would allocate the outputs, and never run the kernel."""
    torch = sys.modules["torch"]
    keys = torch._C._TorchDispatchModeKey
    if torch._C._is_tracing():
        recorder = "torch.jit.trace"
    elif torch._C._get_dispatch_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
        recorder = "make_fx or torch.export"
    elif torch._C._get_dispatch_mode(keys.FAKE):
        recorder = "FakeTensorMode"
    else:
        return
    raise signature.error(f"a plain kernel cannot be called under {recorder}, which sees only operators", _AS_OPERATOR)


def _stored(signature: Signature, param: Any, tensor: Any) -> Any:
    """A tensor whose memory holds its values."""
    torch, name = sys.modules["torch"], f"`{param.name}`"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"{name} is a {type(tensor).__name__}, whose values only its own operators know"
        raise signature.error(problem, "Pass the plain tensor that it holds.", _AS_OPERATOR)
    if torch._is_functional_tensor(tensor):
        raise signature.error(f"{name} is being functionalized, which works only on operators", _AS_OPERATOR)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise signature.error(f"{name} is sparse or nested", "Pass a dense tensor.")
    if not tensor.is_neg() and not tensor.is_conj():
        return tensor
    if param in signature.changed:
        problem = f"the kernel writes {name}, a view that torch negates or conjugates on each access"
        raise signature.error(problem, "Pass a tensor of its own, and copy that into the view.")
    return tensor.resolve_conj().resolve_neg()
