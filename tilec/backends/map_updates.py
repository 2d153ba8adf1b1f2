"""Lowers the statements of `schedule.map_updates`."""

from __future__ import annotations

from tilec.backends.state import Site
from tilec.ir.stmt import Block


def prologue(body: Block, site: Site) -> Block:
    """What all the launch's threads run first."""
    return ()
