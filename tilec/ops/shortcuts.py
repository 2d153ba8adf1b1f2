"""Lets an eager call skip its checks, its views and torch's dispatcher, if an earlier call had the same layouts.

The first call of each kind is a dry run, which gives a `Script`. It and all later ones run that. A call goes the whole
way, through the registered operator, wherever anything in torch may want to see it, or if it has no script.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.utils._pytree import tree_leaves, tree_map_only

from tilec.hardware.targets import VECTOR_BYTES
from tilec.ops import blocks
from tilec.ops.scripted_gradients import DifferentiableCall
from tilec.ops.scripts import DryRun, UnscriptableError, stand_in, viewed
from tilec.runtime.dynamo import skip_frames

Function = TypeVar("Function", bound=Callable[..., Any])
# Takes the call's distinct tensors. NotImplemented says that the call must go the whole way.
Shortcut = Callable[[list[Tensor]], Any]

_MOST_KINDS = 4096
_CONSTANTS = frozenset((type(None), bool, int, float, str, torch.dtype))
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_C = torch._C
_known: dict[tuple[Any, ...], Shortcut] = {}


def with_shortcuts(function: Function) -> Function:
    """For a function whose work depends only on its arguments, and on torch's modes: a public one, or an operator."""
    eager = _eager(function)

    def enter(*args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords) if torch.compiler.is_compiling() else eager(args, keywords)

    if isinstance(function, types.FunctionType):
        # torch.compile counts recompilations by code object.
        enter.__code__ = enter.__code__.replace(co_name=function.__name__)
        functools.update_wrapper(enter, function)
    return cast(Function, enter)


def operator_with_shortcuts(operator: Any) -> Any:
    """Calls that still come through the registered operator, as a compiled graph's do, take one from there on."""
    operator.register_kernel(None, with_shortcuts(operator._init_fn))
    return with_shortcuts(operator)


def _eager(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    def eager(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if (
            _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or forward_ad._current_level >= 0
            or _C._are_functorch_transforms_active() or _C._is_tracing() or profiler._is_profiler_enabled
            or blocks._dry_run.note or blocks._options.tune
        ):  # fmt: skip
            return function(*args, **keywords)
        tensors: list[Tensor] = []
        parts = [
            function, blocks._options, _C.is_grad_enabled(), _C._get_deterministic_algorithms(),
            _C._is_any_autocast_enabled() and _autocast_state(), *keywords,
        ]  # fmt: skip
        if _describe((*args, *keywords.values()) if keywords else args, parts, tensors):
            if (shortcut := _known.get(key := tuple(parts))) is None:
                if len(_known) >= _MOST_KINDS:
                    _known.clear()
                shortcut = _known[key] = _shortcut(function, args, keywords, tensors)
            if (result := shortcut(tensors)) is not NotImplemented:
                return result
        return function(*args, **keywords)

    skip_frames(eager)
    return eager


def _autocast_state() -> Hashable:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))


def _describe(values: Iterable[Any], parts: list[Any], tensors: list[Tensor]) -> bool:
    """Adds all that a script depends on to `parts`, and the distinct tensors to `tensors`. False if it cannot."""
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            for number, earlier in enumerate(tensors):
                if value is earlier:
                    parts += Tensor, number
                    break
            else:
                try:
                    parts += (
                        value.shape, value.stride(), value.dtype, value.device, value.requires_grad,
                        value.data_ptr() % VECTOR_BYTES,
                    )  # fmt: skip
                except RuntimeError:  # it is sparse or nested, or has no memory
                    return False
                if value.is_neg():
                    return False
                tensors.append(value)
        elif kind in _CONSTANTS or _is_torchs_function(value):
            parts += kind, value
        elif kind is list or kind is tuple:
            parts += kind, len(value)
            if not _describe(value, parts, tensors):
                return False
        else:
            return False
    return True


def _is_torchs_function(value: object) -> bool:
    """Such as `F.gelu`. A user's own may compute something else at each call, by what it reads."""
    name = getattr(value, "__name__", None)
    return isinstance(name, str) and any(vars(owner).get(name) is value for owner in (torch, torch.nn.functional))


def _shortcut(
    function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], tensors: Sequence[Tensor]
) -> Shortcut:
    if not all((x.is_cuda or x.is_cpu) and (x.data_ptr() or not x.numel()) for x in tensors):
        return _no_shortcut
    stand_ins = {id(tensor): stand_in(tensor) for tensor in tensors}
    args, keywords = tree_map_only(Tensor, lambda tensor: stand_ins[id(tensor)], (args, keywords))
    run = DryRun(list(stand_ins.values()))
    try:
        result = run.call(function, args, keywords)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return DifferentiableCall(run, result, with_shortcuts)
        script = run.script([leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)])
        places = run.places(result)
    except UnscriptableError:
        return _no_shortcut
    if script.written:
        return lambda tensors: NotImplemented if script.meets_overlap(tensors) else viewed(places, script.run(tensors))
    if isinstance(result, Tensor) and (number := script.wholes.get(places)) is not None:
        return lambda tensors: script.run(tensors)[number]
    return lambda tensors: viewed(places, script.run(tensors))


def _no_shortcut(tensors: list[Tensor]) -> Any:
    return NotImplemented
