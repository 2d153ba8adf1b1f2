"""What PyTorch must learn of a kernel call that is no operator: what it wrote, and that it has no derivative.

Whatever would miss the call, or hand it memory that does not hold the tensor's values, is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tilec.runtime.arrays import is_torch
from tilec.runtime.signature import Signature

Arguments = tuple[Any, ...]
Run = Callable[[Arguments], Any]

_AS_OPERATOR = "Register it with tilec.ops.custom_op, and call that operator."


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
