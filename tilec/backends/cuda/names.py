"""Turns the user's names into C++ identifiers that clash with nothing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq
"""
_PREDEFINED = """
    blockDim blockIdx gridDim threadIdx warpSize uint2 uint4 size_t linux unix errno stdin stdout stderr assert offsetof
    math_errhandling printf main shared_memory TensorMap float16 bfloat16 float8_e4m3 float8_e5m2
"""
_RESERVED = frozenset((_KEYWORDS + _PREDEFINED).split())
# nvcc includes the C library's headers unasked, and their macros look like this.
_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9_]{2,}|[MLP]_[A-Za-z0-9_]{2,}|(cuda|CU)\w+|NAN")


class Names:
    """Names are unique among those that are visible together."""

    def __init__(self, functions: set[str]) -> None:
        self._taken = set(_RESERVED | functions)
        self._scopes: list[dict[Hashable, str]] = [{}]
        self.used: set[str] = set()

    def __getitem__(self, thing: Hashable) -> str:
        for scope in reversed(self._scopes):
            if thing in scope:
                return scope[thing]
        raise KeyError(thing)

    def declare(self, thing: Hashable, wanted: str) -> str:
        stem = identifier(wanted)
        if _MACRO_LIKE.fullmatch(stem):
            stem += "_"
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem.rstrip('_')}_{number}" + ("_" if stem.endswith("_") else "")
        self._taken.add(name)
        self.used.add(name)
        self._scopes[-1][thing] = name
        return name

    def open_scope(self) -> None:
        self._scopes.append({})

    def close_scope(self) -> None:
        self._taken -= set(self._scopes.pop().values())


def identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    stem = re.sub(r"[\W_]+", "_", plain).strip("_")
    return stem if stem[:1].isalpha() else f"v{stem}"
