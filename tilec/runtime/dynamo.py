"""Keeps `torch.compile` out of a kernel's call, at no cost to the launch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from tilec.frontend.untraced import Function, never_inlined, untraced


def untraced_call(method: Function) -> Function:
    """`untraced` for a class's `__call__`, which cannot afford a wrapper: once torch is there, its code is marked."""

    @functools.wraps(method)
    def until_torch_is_imported(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules.get("torch"):
            _unwrap(type(self), method)
        return method(self, *args, **kwargs)

    if sys.modules.get("torch"):
        skip_frames(method)
        return never_inlined(method)
    never_inlined(method)
    return cast(Function, never_inlined(until_torch_is_imported))


@untraced
def _unwrap(kind: type, method: Callable[..., Any]) -> None:
    skip_frames(method)
    for owner in kind.__mro__:
        if getattr(vars(owner).get("__call__"), "__wrapped__", None) is method:
            owner.__call__ = method  # type: ignore[method-assign]


def skip_frames(function: Callable[..., Any]) -> None:
    """After a graph break, torch would compile the function's frame, and those of all that it calls."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
