"""TileLang's decorators for stepping into a compilation."""

from __future__ import annotations

from typing import Any, TypeVar

from tilec.runtime.variants import SourceHook, set_source_hook

Function = TypeVar("Function")


def register_cuda_postproc_callback(func: SourceHook | bool | None = None, override: bool = True) -> Any:
    """From now on `func(source, target)` gives the CUDA source to build. The latest callback is the one in force."""
    if not callable(func):
        return register_cuda_postproc_callback
    set_source_hook(func)
    return func


def simplify_prim_func(func: Function) -> Function:
    """Nothing to do: tilec simplifies expressions as it builds them."""
    return func
