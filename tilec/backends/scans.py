"""Lowers a scan within each warp. Each level hands its totals to the next, and gets back what comes before them."""

from __future__ import annotations

import math

from tilec.backends.state import Site, unrolled
from tilec.dtypes import int32, uint32
from tilec.hardware.targets import WARP
from tilec.inference.warp_scans import Level, scan_identity, scan_levels, within_warp
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var, as_expr, const, le, lt, select
from tilec.ir.stmt import Block, Collective, Scan, Stmt, store
from tilec.passes.reductions import combine


def lower_scan(scan: Scan, site: Site) -> Block:
    layout, loc = site.context.fragments[scan.src.buffer], scan.loc
    values = site.context.registers_of(scan.src.buffer)
    levels = scan_levels(layout, scan.dim, site.threads)
    assert levels is not None
    scanner = _Scanner(scan, site)

    def blank_overhang(r: Expr) -> list[Stmt]:
        index = r * 0 + layout.element(site.thread, r)[scan.dim]
        return [store(values[r,], select(lt(index, layout.shape[scan.dim]), values[r,], scanner.neutral), loc)]

    steps, before = scanner.exclusive(values, within_warp(levels))
    return (
        *(unrolled("r", values.size, blank_overhang, loc) if layout.overhangs else ()),
        *steps,
        *unrolled("r", values.size, lambda r: [store(values[r,], scanner.joined(before[r,], values[r,]), loc)], loc),
    )


class _Scanner:
    def __init__(self, scan: Scan, site: Site) -> None:
        self.scan, self.lane, self.loc = scan, site.lane, scan.loc
        self.neutral = scan_identity(scan, scan.src.buffer.dtype)

    def joined(self, a: Expr, b: Expr) -> Expr:
        return combine(self.scan.kind, a, b)

    def array(self, name: str, size: int) -> Buffer:
        return Buffer.new(f"{self.scan.src.buffer.name}_{name}", (size,), self.neutral.dtype, "local")

    def exclusive(self, items: Buffer, levels: list[Level]) -> tuple[Block, Buffer]:
        """The statements that find all that comes before each item, and the array that they leave it in."""
        before = self.array("before", items.size)
        if not levels:
            return unrolled("r", items.size, lambda r: [store(before[r,], self.neutral, self.loc)], self.loc), before
        step = self.over_registers if levels[0].among == "registers" else self.over_lanes
        return step(items, before, levels[0], levels[1:]), before

    def over_registers(self, items: Buffer, before: Buffer, level: Level, outer: list[Level]) -> Block:
        loc, count = self.loc, level.extent
        totals = self.array("total", items.size // count)
        # The totals are numbered as the items are, but for this digit.
        outer = [
            x._replace(stride=x.stride // count) if x.among == "registers" and x.stride > level.stride else x
            for x in outer
        ]

        def register(run: Expr, position: Expr | int) -> Expr:
            digit = count - 1 - position if self.scan.reverse else position
            return (run // level.stride * count + digit) * level.stride + run % level.stride

        def add_up(run: Expr) -> Block:
            def add(n: Expr) -> list[Stmt]:
                return [store(totals[run,], self.joined(totals[run,], items[register(run, n + 1),]), loc)]

            return store(totals[run,], items[register(run, 0),], loc), *unrolled("n", count - 1, add, loc)

        def hand_down(run: Expr) -> Block:
            def add(n: Expr) -> list[Stmt]:
                last = register(run, n)
                return [store(before[register(run, n + 1),], self.joined(before[last,], items[last,]), loc)]

            return store(before[register(run, 0),], starts[run,], loc), *unrolled("n", count - 1, add, loc)

        steps, starts = self.exclusive(totals, outer)
        sums = unrolled("r", totals.size, add_up, loc) if outer else ()
        return *sums, *steps, *unrolled("r", totals.size, hand_down, loc)

    def over_lanes(self, items: Buffer, before: Buffer, level: Level, outer: list[Level]) -> Block:
        loc, count = self.loc, level.extent
        totals = self.array("total", items.size)
        digit = self.lane // level.stride % count
        position = count - 1 - digit if self.scan.reverse else digit
        from_earlier = "shfl_down" if self.scan.reverse else "shfl_up"

        def shuffle(name: str, value: Expr, operand: Expr | int) -> tuple[Stmt, Var]:
            other = Var("other", value.dtype)
            operands = const(-1, uint32), value, as_expr(operand), const(WARP, int32)
            return Collective(name, operands, other, loc=loc), other

        def climb(r: Expr) -> list[Stmt]:
            own = totals[r,]
            steps: list[Stmt] = [store(own, items[r,], loc)]
            for distance in (1 << bit for bit in range(int(math.log2(count)))):
                fetch, other = shuffle(from_earlier, own, distance * level.stride)
                steps += [fetch, store(own, select(le(distance, position), self.joined(other, own), own), loc)]
            fetch, other = shuffle(from_earlier, own, level.stride)
            steps += [fetch, store(before[r,], select(lt(0, position), other, self.neutral), loc)]
            if outer:
                last = self.lane + ((0 if self.scan.reverse else count - 1) - digit) * level.stride
                fetch, other = shuffle("shfl_idx", own, last)
                steps += [fetch, store(own, other, loc)]
            return steps

        climbing = unrolled("r", items.size, climb, loc)
        if not outer:
            return climbing
        steps, starts = self.exclusive(totals, outer)
        adding = unrolled("r", items.size, lambda r: [store(before[r,], self.joined(starts[r,], before[r,]), loc)], loc)
        return *climbing, *steps, *adding
