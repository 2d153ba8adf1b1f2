"""Keeps on disk what the compiler made of a ready kernel, so that a later process need not run the compiler.

A ready kernel's program follows from tilec's source and its factory's arguments. Those two are therefore the key.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tilec
from tilec.runtime import shipping
from tilec.toolchain import cache

Value = TypeVar("Value")


def stored(
    factory: Callable[..., Any], key: object, compute: Callable[[], Value], shared: Sequence[object] = ()
) -> Value:
    """`compute()`, or what it gave for the same factory and `repr(key)`. It may refer to the `shared` objects."""
    if not factory.__module__.startswith("tilec."):  # the digest does not cover its source
        return compute()
    name = cache.key_of(_SOURCE, factory.__module__, factory.__qualname__, repr(key))
    if payload := cache.load(name):
        found: Value = shipping.loads(payload, shared)
        return found
    value = compute()
    if _digest_of_source() == _SOURCE:  # after an edit, this process may run a mix of old and new modules
        cache.store(name, shipping.dumps(value, shared))
    return value


def _digest_of_source() -> str:
    """With the folder, which generated code names in its `#line` directives."""
    folder = Path(tilec.__file__).parent
    digest = hashlib.sha256(bytes(folder))
    for path in sorted(path for path in folder.rglob("*.*") if path.suffix in (".py", ".cuh", ".inc")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE = _digest_of_source()
