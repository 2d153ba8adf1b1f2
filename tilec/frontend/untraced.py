"""Keeps `torch.compile` out of tilec's own Python: it breaks its graph there, and runs the call as it is."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_WAY_OUT = "a tilec kernel enters a graph only as an operator: see tilec.ops.custom_op"


def untraced(function: Function) -> Function:
    """`torch.compiler.disable` for a function that may be defined before torch is imported, or without it."""

    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None and sys.modules.get("torch._dynamo"):
            disabled = sys.modules["torch"].compiler.disable(function)
        return (disabled or function)(*args, **kwargs)

    return cast(Function, never_inlined(call))


def never_inlined(function: Function) -> Function:
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_WAY_OUT)
    return function
