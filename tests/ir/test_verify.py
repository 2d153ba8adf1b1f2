import pytest

from tests.ir.building import HERE, TX, buffer, program
from tilec.dtypes import float32, uint8
from tilec.ir import stmt as ir
from tilec.ir.expr import Var, as_expr, cast, lt
from tilec.ir.verify import MalformedIR, verify

OUT, X = buffer("Out", [64]), Var("x")
TILE, WIDE = buffer("tile", [16, 16], "float16", "shared"), buffer("wide", [16, 32], "float16", "fragment")
USE = ir.store(OUT[TX,], X, HERE)
BIND = ir.Let(X, TX, loc=HERE)


def in_parallel(stmt):
    return ir.parallel([4], lambda at: [stmt], HERE)


def test_a_binding_reaches_the_blocks_after_it():
    verify(program([OUT], BIND, in_parallel(USE)))
    with pytest.raises(MalformedIR, match="`x` is used where it is not bound"):
        verify(program([OUT], in_parallel(USE), BIND))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ([ir.If(lt(TX, 3), (BIND,), loc=HERE), USE], "not bound"),
        ([ir.For(X, as_expr(3), (), loc=HERE), USE], "not bound"),
        ([BIND, BIND], "bound again"),
        ([ir.store(OUT[TX, TX], 0, HERE)], "rank 1, but 2 indices"),
        ([ir.store(OUT[cast(TX, uint8),], 0, HERE)], "an index of `Out`.* is uint8"),
        ([ir.Store(OUT[TX,], cast(TX, float32), loc=HERE)], "is int32, but is given a float32"),
        ([ir.store(buffer("Stray", [4])[0,], 0, HERE)], "`Stray` has no memory"),
        ([ir.If(TX, (), loc=HERE)], "condition"),
        ([ir.For(X, OUT[0,], (), loc=HERE)], "reads memory"),
        ([in_parallel(in_parallel(BIND))], "inside a Parallel"),
        ([ir.For(X, TX, (in_parallel(ir.Jump("break", loc=HERE)),), loc=HERE)], "outside a serial loop"),
        ([ir.Gemm(TILE.whole(), TILE.whole(), WIDE.whole(), loc=HERE)], "has operands of"),
        ([ir.Reduce("sum", WIDE.whole(), TILE.whole(), 1, loc=HERE)], "does not give"),
    ],
)
def test_broken_rules_are_reported(body, text):
    with pytest.raises(MalformedIR, match=text) as caught:
        verify(program([OUT], *body))
    assert caught.value.loc == HERE
