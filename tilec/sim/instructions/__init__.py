"""The instruction set, a family to a file. Importing a family registers its translators."""

from tilec.sim.instructions import (
    atomics,
    bulk,
    calls,
    collectives,
    convert,
    cp_async,
    floating,
    integer,
    loads,
    map_updates,
    mbarrier,
    mma,
    moves,
    sync,
    wgmma,
)

__all__ = [
    "atomics",
    "bulk",
    "calls",
    "collectives",
    "convert",
    "cp_async",
    "floating",
    "integer",
    "loads",
    "map_updates",
    "mbarrier",
    "mma",
    "moves",
    "sync",
    "wgmma",
]
