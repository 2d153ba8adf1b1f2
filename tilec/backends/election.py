"""Picks the one thread that issues an instruction for a range of threads."""

from __future__ import annotations

from tilec.backends import library
from tilec.backends.state import Site
from tilec.dtypes import bool_
from tilec.hardware.targets import WARP, Feature
from tilec.ir.expr import Expr, all_of, eq


def elected(site: Site, scope: int | None = None) -> Expr:
    """True in one of the site's threads, or in one of each `scope`. After elect.sync, ptxas knows that it is one."""
    if not (site.threads.are_whole() and site.context.target.has(Feature.TMA)) or (scope or WARP) % WARP:
        return eq(site.thread if scope is None else site.thread % scope, 0)
    return all_of([eq(site.warp if scope is None else site.warp % (scope // WARP), 0), library.ELECT(dtype=bool_)])
