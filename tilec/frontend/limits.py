"""How large a program may be. Each limit is far above real use, and is met while tracing, so refusal is quick."""

from __future__ import annotations

from typing import NamedTuple

from tilec.frontend.diagnostics import error


class Limit(NamedTuple):
    most: int
    what: str
    way_out: str

    def check(self, count: float) -> None:
        if count > self.most:
            raise error(self.what.format(f"{self.most:,}"), self.way_out)


_NAME_PARTS = "Compute it in a T.macro, where each `x = ...` stores its value, or in a loop with T.alloc_var."

ELEMENTS = Limit(1 << 19, "a tile may have at most {} elements", "Use a smaller tile, in a loop.")
STATEMENTS = Limit(
    8192,
    "a program may have at most {} statements",
    "A `for` over a tuple or list is copied out; use range or T.serial.",
)
UNROLLED = Limit(1 << 16, "unrolled loops may make at most {} copies of a line", "Use T.serial, or an unroll_factor.")
NESTING = Limit(48, "loops and branches may nest at most {} deep", "Join some of them; `elif` nests too.")
MACRO_DEPTH = Limit(64, "macros may call each other at most {} deep", "Check that the recursion ends, or use a loop.")
OPERATIONS = Limit(20_000, "a formula may have at most {} operations, once each name is written out", _NAME_PARTS)
FORMULA_DEPTH = Limit(160, "a formula's operations may nest at most {} deep", _NAME_PARTS)
