"""The scales of a block-scaled mma.sync. One load brings a row's for as many steps of K as fit a word."""

from __future__ import annotations

import math
from dataclasses import replace

from tilec import dtypes as t
from tilec.backends.calls import pointer
from tilec.backends.loops import lower_parallel
from tilec.backends.state import Site, unrolled
from tilec.hardware.mma import Atom
from tilec.hardware.tcgen05 import SCALES_IN_CELL
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var, op
from tilec.ir.scaled import LEFT, SIDES, ScaledGemm
from tilec.ir.stmt import Block, For, Stmt, parallel, store, substitute


class Scales:
    """For the loop `steps` of a GEMM, whose instructions cover so many `rows` of A and of B."""

    def __init__(self, gemm: ScaledGemm, atom: Atom, rows: tuple[int, int], steps: For, site: Site) -> None:
        assert gemm.scaling is not None
        self._gemm, self._scaling, self._steps = gemm, gemm.scaling, steps
        self._together = math.gcd(gemm.depth // gemm.scaling.depth, SCALES_IN_CELL // gemm.scaling.count)
        words = steps.extent // self._together
        self._words = replace(steps, var=Var.counter("word", words), extent=words)
        self._loads: list[Stmt] = []
        self._registers = [self._load(side, atom, rows[side], site) for side in SIDES]

    def _load(self, side: int, atom: Atom, rows: int, site: Site) -> Buffer:
        gemm, scaling, plan, loc = self._gemm, self._scaling, self._gemm.plan, self._gemm.loc
        assert plan is not None
        count, source = self._together * scaling.count, gemm.scales[side]
        layout = atom.scales(rows, count, plan.warps_m, plan.warps_n, side == LEFT)
        tile = Buffer.new(f"{source.buffer.name}_step" if source else "ones", layout.shape, t.uint8, "fragment", loc)
        site.context.fragments[tile] = layout

        def element(at: tuple[Var, ...]) -> list[Stmt]:
            row: Expr = at[0] // 16 * 16 + at[0] % 8 * 2 + at[0] // 8 % 2 if plan.paired[side] else at[0]
            k = (self._words.var * count + at[1]) * scaling.block
            return [store(tile[at], gemm.scale_code(side, op("min", row, gemm.mnk[side] - 1), k), loc)]

        self._loads += lower_parallel(
            replace(parallel(layout.shape, element, loc), layout=layout), site.inside(self._words)
        )
        return site.context.registers_of(tile)

    def arguments(self, *atoms: Expr) -> list[Expr]:
        """For the instruction of a warp's atoms of these numbers, along M and N."""
        within = self._steps.var % self._together
        pairs = zip(self._registers, atoms, strict=True)
        return [pointer(held[(number * self._together + within) * self._scaling.count,]) for held, number in pairs]

    def loop(self, body: Block) -> Block:
        """`body` is one step."""

        def word(number: Expr) -> Block:
            def step(within: Expr) -> Block:
                return substitute(body, {self._steps.var: number * self._together + within})

            loads = substitute(self._loads, {self._words.var: number})
            return *loads, *unrolled("k", self._together, step, self._gemm.loc)

        return unrolled("word", int(self._words.extent.hi), word, self._gemm.loc)
