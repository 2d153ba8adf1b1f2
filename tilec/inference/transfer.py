"""Carries a layout across an access: from a fragment to the loop that indexes it, and from a loop to a fragment."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilec.inference.uses import LARGEST_TABLE, Use, elements_used, linear_in, projected
from tilec.ir.evaluate import evaluate_indices, grid
from tilec.ir.expr import TRUE, Expr
from tilec.ir.stmt import Parallel
from tilec.layout.fragment import Digit, FragmentLayout, flat_index
from tilec.math import cdiv

MOST_REGISTERS = 512  # beyond this, replicating a fragment costs more than converting it


def loop_layout_from(use: Use, loop: Parallel, held: FragmentLayout) -> FragmentLayout | None:
    """The layout in which each iteration runs where its element lies, if each iteration has an element of its own."""
    if use.counters is None:
        return None
    if use.indices == loop.vars and held.shape == loop.shape:
        return held
    indices = [index.substitute({var: var * 0 for var in use.counters}) for index in use.indices]
    layout = _through_linear_indices(indices, loop, held) or _through_table(indices, loop, held)
    return layout if layout is not None and layout.covers_shape else None


def _through_linear_indices(indices: list[Expr], loop: Parallel, held: FragmentLayout) -> FragmentLayout | None:
    forms = [form for index in indices if (form := linear_in(index, loop.vars))]
    moving = [var for var, _, _ in forms if var is not None]
    if len(forms) < len(indices) or len(set(moving)) < len(moving):
        return None

    def carried(digit: Digit, is_register: bool) -> Digit | None:
        var, factor, _ = forms[digit.dim] if digit.step else (None, 0, 0)
        if var is None:
            return Digit(1 if is_register else digit.extent)
        if digit.step % factor == 0:
            return Digit(digit.extent, loop.vars.index(var), digit.step // factor)
        skipped = factor // digit.step  # the loop takes one in so many of this digit's registers
        fits = is_register and factor > 0 and factor % digit.step == 0 and digit.extent % skipped == 0
        return Digit(digit.extent // skipped, loop.vars.index(var), 1) if fits else None

    thread = [new for digit in held.thread_digits if (new := carried(digit, False))]
    register = [new for digit in held.register_digits if (new := carried(digit, True))]
    if len(thread) < len(held.thread_digits) or len(register) < len(held.register_digits):
        return None
    origin = [0] * len(loop.vars)
    for (var, factor, constant), first in zip(forms, held.origin, strict=True):
        if var is not None:
            origin[loop.vars.index(var)] = -((constant - first) // factor)
    layout = FragmentLayout.of(loop.shape, thread, register, origin)
    useful = (layout.flat >= 0).any(axis=0)
    trimmed = (
        None
        if useful.all() or not useful.any()
        else FragmentLayout.from_elements(loop.shape, layout.elements[:, useful])
    )
    return trimmed or layout


def _through_table(indices: list[Expr], loop: Parallel, held: FragmentLayout) -> FragmentLayout | None:
    forward = flat_index(evaluate_indices(indices, grid(loop.vars, loop.shape), loop.shape), held.shape).ravel()
    if not loop.shape or (forward < 0).any() or len(np.unique(forward)) < len(forward):
        return None
    inverse = np.full(math.prod(held.shape) + 1, -1)
    inverse[forward] = np.arange(len(forward))
    iterations = inverse[held.flat]
    iterations = iterations[:, (iterations >= 0).any(axis=0)]
    if (iterations < 0).any():
        return None
    return FragmentLayout.from_elements(loop.shape, np.stack(np.unravel_index(iterations, loop.shape), axis=-1))


def fragment_layout_from(use: Use, loop: Parallel, layout: FragmentLayout) -> FragmentLayout | None:
    """The layout in which each thread holds what its iterations touch, repeated to cover the rest of the fragment."""
    shape = use.buffer.extents
    if use.counters is None or layout.threads * layout.registers * math.prod(use.counters.values()) > LARGEST_TABLE:
        return None
    if use.indices == loop.vars and shape == layout.shape:
        return layout
    if (broadcast := projected(use, loop, layout)) is not None:
        return broadcast
    elements, flat = elements_used(replace(use, condition=TRUE), loop, layout)
    _, firsts = np.unique(
        flat_index(elements[0] - elements[0].min(axis=0), np.ptp(elements[0], axis=0) + 1), return_index=True
    )
    part = FragmentLayout.from_elements(shape, elements[:, np.sort(firsts)])
    if part is None or not (flat >= 0).any():
        return None
    registers, origin = list(part.register_digits), list(part.origin)
    for dim, extent in enumerate(shape):
        used = np.unique(elements[..., dim][flat >= 0])
        if len(used) < extent:
            stride = int(np.gcd.reduce(np.diff(used))) if len(used) > 1 else 1
            span = int(used[-1] - used[0]) + stride
            registers = [Digit(stride, dim, 1), *registers, Digit(cdiv(extent, span), dim, span)]
            origin[dim] -= int(used[0])
    whole = FragmentLayout.of(shape, part.thread_digits, registers, origin)
    is_modest = whole.registers <= max(MOST_REGISTERS, layout.registers)
    return whole if is_modest and whole.covers_shape and whole.is_one_to_one() else None
