"""Which overlaps a program can be compiled for, and the words for those that it cannot."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tilec.errors import ArgumentError
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var, as_int
from tilec.ir.program import Program
from tilec.runtime.aliasing.overlaps import Overlap
from tilec.runtime.aliasing.races import (
    Numbers,
    Param,
    Placement,
    Race,
    find_race,
    find_repeat,
    kernels_unaware,
    race_between_kernels,
)
from tilec.runtime.signature import Signature

SEPARATE = "Pass a copy of the one that is read, or a new tensor for the one that is written."
_DECLARE = "If they cannot meet, or the program orders them itself, declare them with T.annotate_restrict_buffers."


def needs_variant(program: Program, overlap: Overlap, has_barriers: bool) -> bool:
    """Whether the compiler must be told of this overlap. Raises if that would not be enough."""
    first, second = overlap.first, overlap.second
    is_proven = overlap.placement.is_in_place and not find_race(program, first, second, Placement(), has_barriers)
    if not is_proven and (race := find_race(program, first, second, overlap.placement, has_barriers)):
        message = f"`{first.name}` and `{second.name}` share memory, and {race.between} may reach one element"
        raise ArgumentError(f"{program.name}: {message}", program.loc, _meeting(race), SEPARATE, _DECLARE)
    return not _are_pointers(first, second) and bool(kernels_unaware(program, first, second))


def require_no_repeat(program: Program, tensor: Buffer, strides: tuple[int, ...], values: Numbers) -> None:
    """A program without kernels, as in an export, cannot show that it keeps to one of an element's indices."""
    race = find_repeat(program, tensor, values)
    if race or not program.kernels:
        message = f"`{tensor.name}` is written, but with strides {strides} several of its elements share memory"
        notes = [_meeting(race)] if race else []
        raise ArgumentError(f"{program.name}: {message}", program.loc, *notes, "Pass a contiguous copy.")


class Tolerated(NamedTuple):
    """Pairs of positions among the parameters, of which at least one is written."""

    in_any_way: tuple[tuple[int, int], ...]  # as the program stands
    in_place: tuple[tuple[int, int], ...]  # as one tensor, in a variant that is told so


def overlaps_for_any_sizes(signature: Signature, has_barriers: bool) -> Tolerated:
    """For an export, which cannot look at the program when it is called."""
    program = signature.program
    used = [(at, x) for at, x in enumerate(program.params) if x in signature.touched or x in program.pointers]
    in_any_way, in_place = [], []
    for (at, first), (other, second) in itertools.combinations(used, 2):
        if first not in signature.changed and second not in signature.changed:
            continue
        if race_between_kernels(program, first, second):
            continue
        if _are_pointers(first, second) or not kernels_unaware(program, first, second):
            in_any_way.append((at, other))
        elif _may_be_one(first, second) and not find_race(program, first, second, Placement(), has_barriers):
            in_place.append((at, other))
    return Tolerated(tuple(in_any_way), tuple(in_place))


def _are_pointers(first: Param, second: Param) -> bool:
    """The compiler takes any two to overlap."""
    return isinstance(first, Var) and isinstance(second, Var)


def _may_be_one(first: Param, second: Param) -> bool:
    if isinstance(first, Var) or isinstance(second, Var):
        return True
    if first.dtype.bytes != second.dtype.bytes or len(first.shape) != len(second.shape):
        return False
    return not any(as_int(a - b) for a, b in zip(first.shape, second.shape, strict=True))


def _meeting(race: Race) -> str:
    first, second = (
        f"{site.loc} {'writes' if site.writes else 'reads'} `{site.buffer.name}`" for site in (race.first, race.second)
    )
    return f"{first}, and {second}, in no fixed order."
