"""Real inputs for the trials."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

chosen_inputs: ContextVar[Sequence[Any] | None] = ContextVar("chosen_inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Trials in this block run on these arguments, given one by one or as a list. They are never changed."""
    token = chosen_inputs.set(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    try:
        yield
    finally:
        chosen_inputs.reset(token)
