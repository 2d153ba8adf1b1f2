"""What a compilation depends on, besides the program and the target."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Options:
    fast_math: bool = False
    bounds_checks: bool = True
    insert_barriers: bool = True
    compile_flags: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # pass_configs that were accepted and have no effect

    # These change speed only. Each allows a decision, which is then taken where it is legal and pays.
    wgmma: bool = True
    tma: bool = True
    warp_specialize: bool = True
    defer_release: bool = True  # keep one K step of wgmma in flight
    rotate: bool = True
    guard_masks: bool = True
    dependent_launch: bool = True
    share_sm: bool = True  # limit registers so that two blocks fit an SM


@dataclass(frozen=True, slots=True)
class Facts:
    """Where a call falls short of what the compiler hopes for. Empty in the usual case."""

    alignments: tuple[tuple[int, int], ...] = ()  # (position in Program.params, bytes), if less than 16
    divisors: tuple[tuple[int, int], ...] = ()  # (position in Compiled.hoped_divisors, greatest common divisor)
