"""Prints the cases of a dispatch, which differ only in their numbers, as one unrolled loop.

It works on the printed text, so that each iteration reaches nvcc as the very expressions that it stands for. Even so,
a loop can change the machine code, so this keeps to the form for which nvcc 13.0 and 13.5 have always made the same:
cases that step evenly through a fragment of 16-bit values, as deferred stores do. Stores in a row, cases that walk in
two dimensions and 32-bit fragments each came out in another order, and stay written out.

>>> rerolled(["if (n == 0) put(x[r], top + 3);",
...           "if (n == 1) put(x[r + 8], top + 67);",
...           "if (n == 2) put(x[r + 16], top + 131);"], "i")
'if (n == i) put(x[r + i * 8], top + i * 64 + 3);'
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilec.ir.expr import as_int, is_op
from tilec.ir.stmt import Block, Extern, If, Jump, Stmt, touched, walk

LEAST_CASES = 3
# An integer that ends a sum or a test for equality; but none in a comment or a string.
_NUMBER = re.compile(r'//.*|"(?:\\.|[^"\\])*"|( \+ | == )\d+(?=[]),;])')


def count_cases(block: Block) -> int:
    """How many of the first statements are `if x == 0`, `if x == 1` and so on, and may be rerolled."""

    def is_case(number: int, stmt: Stmt) -> bool:
        if not isinstance(stmt, If) or not is_op(stmt.condition, "eq") or as_int(stmt.condition.args[1]) != number:
            return False
        if {buffer.root.dtype.bits for buffer in touched([stmt]) if buffer.root.scope == "fragment"} != {16}:
            return False
        # A jump would leave the new loop, and the user's function may be a macro that needs constants.
        return not any(isinstance(inner, Jump | Extern) for inner in walk([stmt]))

    return next((number for number, stmt in enumerate(block) if not is_case(number, stmt)), len(block))


def rerolled(cases: Sequence[str], counter: str) -> str | None:
    """The body of the loop, or None if the cases differ in more than numbers that follow from the counter."""
    model = max(cases, key=len)  # the others may lack a term that is 0
    numbers = [match for match in _NUMBER.finditer(model) if match[1]]
    cuts = [0, *(at for match in numbers for at in match.span()), len(model)]
    first, *texts = (model[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True))
    holes = [r"(?: \+ (\d+))?" if match[1] == " + " else r" == (\d+)" for match in numbers]
    pattern = re.escape(first) + "".join(hole + re.escape(text) for hole, text in zip(holes, texts, strict=True))
    matches = [match for case in cases if (match := re.fullmatch(pattern, case))]
    if len(matches) < len(cases) or re.search(rf"\b{counter}\b", model):
        return None
    body = first
    for position, (number, text) in enumerate(zip(numbers, texts, strict=True), 1):
        if (formula := _formula([int(match[position] or 0) for match in matches], counter)) is None:
            return None
        body += number[1] + formula + text
    return body


def _formula(values: Sequence[int], counter: str) -> str | None:
    start, step = values[0], values[1] - values[0]
    if step < 0 or any(value != start + number * step for number, value in enumerate(values)):
        return None
    scaled = counter if step == 1 else f"{counter} * {step}"
    return str(start) if not step else f"{scaled} + {start}" if start else scaled
