from dataclasses import dataclass

from tests.ir.building import BX, HERE, TX, buffer, program
from tilec.ir import stmt as ir
from tilec.ir.buffer import Region
from tilec.ir.expr import ZERO, Expr, Var, as_expr, lt
from tilec.ir.printer import format_block, format_program


def test_a_program_reads_like_python():
    src, tile, k = buffer("A", [64, 8], "float16"), buffer("a", [8, 8], "float32", "shared"), Var("k")
    body = (
        ir.copy(Region(src, (BX * 8, ZERO), (8, 8)), tile.whole(), HERE),
        ir.If(lt(TX, 32), (ir.Jump("break", loc=HERE),), (ir.Barrier(loc=HERE),), loc=HERE),
        ir.Scan("sum", Region(tile, (k, ZERO), (1, 8)), Region(tile, (ZERO, ZERO), (1, 8)), 1, True, loc=HERE),
    )
    assert format_program(program([src], ir.For(k, as_expr(4), body, stages=2, loc=HERE))).splitlines() == [
        "def main(A: float16[64, 8]):",
        "    with kernel('main', grid=(1, 1, 1), threads=64) as (bx, by, bz, tx):",
        "        a = shared(float32[8, 8])",
        "        for k in For(4, stages=2):",
        "            for i, j in Parallel(8, 8):",
        "                a[i, j] = float32(A[bx * 8 + i, j])",
        "            if tx < 32:",
        "                break",
        "            else:",
        "                Barrier()",
        "            Scan('sum', a[k, 0 : 8], a[0, 0 : 8], 1, reverse=True)",
    ]


def test_unknown_statements_and_clashing_names():
    @dataclass(frozen=True, eq=False)
    class Repeat(ir.Stmt):
        times: Expr
        body: ir.Block
        eager: bool = False
        block_fields = ("body",)

    outer, inner = Var("x"), Var("x")
    block = [ir.Let(outer, TX, loc=HERE), Repeat(outer, (ir.Let(inner, outer - 1, loc=HERE),), True, loc=HERE)]
    assert format_block(block) == "x: int32 = tx\nwith Repeat(x, eager=True):\n    x_1: int32 = x - 1"
