"""Finds the wide loads that serve a few neighbouring iterations of one thread."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, as_int, cast


@dataclass(frozen=True)
class Span:
    """Neighbouring elements that hold what all the iterations read. Each `run` of them can be one access."""

    element: Load
    position: Var  # counts through the span
    length: int
    run: int
    own: Expr  # the position that an iteration reads

    def at(self, position: Expr) -> Load:
        return _at(self.element, self.position, position)


def span_of(element: Load, lane: Var, width: int, context: Context) -> Span | None:
    """For `lane` below `width`. The lanes have an element each, or share them as packed values do, or skip some.

    >>> from tests.passes import before
    >>> _, context = before("form_channels", "I[tx] = A[0, tx]")
    >>> from tilec.ir.stmt import read
    >>> (tensor,), v = read(context.kernel.body), Var.counter("v", 8)
    >>> spans = (span_of(tensor[0, column], v, 8, context) for column in (v, v // 2, v * 2 + 1))
    >>> [(span.length, span.run) for span in spans]
    [(8, 8), (4, 4), (16, 8)]
    """
    if not element.args or lane not in element.args[-1].variables:
        return None
    if (run := context.run_length(element, lane, width)) > 1:
        return Span(element, lane, width, run, lane)
    return _shared(element, lane, width, context) or _interleaved(element, lane, width, context)


def _at(element: Load, var: Var, value: Expr) -> Load:
    return Load(element.buffer, [index.substitute({var: cast(value, var.dtype)}) for index in element.args])


def _shared(element: Load, lane: Var, width: int, context: Context) -> Span | None:
    for sharers in (n for n in (2, 4, 8) if n < width):
        length = width // sharers
        position, sharer = Var.counter("position", length), Var.counter("sharer", sharers)
        shared = _at(element, lane, position * sharers + sharer)
        if sharer in shared.variables:
            break
        if (run := context.run_length(shared, position, length)) > 1:
            return Span(shared, position, length, run, lane // sharers)
    return None


def _interleaved(element: Load, lane: Var, width: int, context: Context) -> Span | None:
    """The elements in between are read too, so the tensor must be one that nothing writes."""
    tensor, (*outer, last) = element.buffer, element.args
    start = last.substitute({lane: lane * 0})
    stride = as_int(last.substitute({lane: lane * 0 + 1}) - start)
    if stride not in (2, 4) or as_int(last - start - cast(lane, last.dtype) * stride) != 0:
        return None
    skipped = as_int(start % stride)
    if skipped is None or not context.is_constant(tensor) or tensor.root.address is not None:
        return None
    position = Var.counter("position", width * stride)
    dense = Load(tensor, [*outer, start - skipped + position])
    run = 1 if lane in dense.variables else context.run_length(dense, position, width * stride)
    return Span(dense, position, width * stride, run, lane * stride + skipped) if run > stride else None
