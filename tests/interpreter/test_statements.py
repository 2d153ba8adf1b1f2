import dataclasses

import numpy as np
import pytest

from tests.ir.building import BX, HERE, TX, buffer, program
from tilec import dtypes
from tilec.errors import ArgumentError, Loc, ProgramError, SimulationError
from tilec.interpreter import interpret
from tilec.ir import stmt as ir
from tilec.ir.buffer import Buffer, Region
from tilec.ir.expr import TRUE, ZERO, Var, as_expr, cast, const, eq, lt, op, select
from tilec.ir.verify import verify

OUT = buffer("Out", [64])
THREADS = np.arange(64)


def put(place, value):
    return ir.store(place, value, HERE)


def when(condition, *then, otherwise=()):
    return ir.If(condition, then, tuple(otherwise), loc=HERE)


def result(*body):
    out, built = np.full(64, -1, "int32"), program([OUT], *body)
    verify(built)
    interpret(built, [out])
    return out


def test_each_thread_takes_its_own_way_through_loops_and_jumps():
    total, k = buffer("total", [], scope="local"), Var("k")
    body = (
        when(eq(k % 3, TX % 3), ir.Jump("continue", loc=HERE)),
        when(lt(100, total[()]), ir.Jump("break", loc=HERE)),
        when(eq(k + TX, 70), ir.Jump("return", loc=HERE)),
        put(total[()], total[()] + k),
    )

    def expected(thread):
        total = 0
        for k in range(thread - 4):
            if k % 3 == thread % 3:
                continue
            if total > 100:
                break
            if k + thread == 70:
                return -1
            total += k
        return total

    out = result(put(total[()], 0), ir.For(k, TX - 4, body, loc=HERE), put(OUT[TX,], total[()]))
    assert out.tolist() == [expected(thread) for thread in range(64)]


def test_a_select_does_not_evaluate_the_other_side():
    tile = buffer("tile", [5], scope="shared")
    fill = ir.parallel([5], lambda at: [put(tile[at], at[0] * 2)], HERE)
    out = result(fill, put(OUT[TX,], select(lt(TX, 5), tile[TX,], 9)))
    np.testing.assert_array_equal(out, np.where(THREADS < 5, 2 * THREADS, 9))


def test_a_tile_operation_runs_once_on_a_range_of_threads():
    bump = ir.parallel([64], lambda at: [put(OUT[at], OUT[at] + 5)], HERE)
    assert set(result(when(lt(TX, 32), bump), ir.OnThreads(32, 32, (bump,), loc=HERE))) == {9}


def test_a_thread_carries_its_locals_through_its_iterations():
    total = buffer("total", [], scope="local")
    add = ir.parallel([200], lambda at: [put(total[()], total[()] + at[0])], HERE)
    assert result(put(total[()], 0), add, put(OUT[TX,], total[()])).sum() == sum(range(200))


def test_every_thread_has_its_own_copy_of_a_fragment_outside_tile_operations():
    one = buffer("one", [1], scope="fragment")
    np.testing.assert_array_equal(result(put(one[0,], TX * 3), put(OUT[TX,], one[0,])), THREADS * 3)


def test_atomics_act_one_after_another():
    counter, old = buffer("counter", [1], scope="shared"), Var("old")
    take = ir.Atomic("add", counter[0,], as_expr(2), result=old, loc=HERE)
    assert sorted(result(put(counter[0,], 0), take, put(OUT[TX,], old))) == list(range(0, 128, 2))
    out = result(ir.Atomic("add", OUT[TX % 3 - 1,], TX, loc=HERE))
    assert out.tolist() == [THREADS[1::3].sum() - 1, THREADS[2::3].sum() - 1] + [-1] * 62


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("shfl_idx", (TX, 3, 8), THREADS // 8 * 8 + 3),
        ("shfl_xor", (TX, 5, 32), THREADS ^ 5),
        ("shfl_up", (TX, 2, 16), np.where(THREADS % 16 < 2, THREADS, THREADS - 2)),
        ("shfl_down", (TX, 2, 16), np.where(THREADS % 16 < 14, THREADS + 2, THREADS)),
        ("any", (eq(TX, 40),), THREADS >= 32),
        ("all", (lt(TX, 40),), THREADS < 32),
        ("ballot", (lt(TX, 35),), np.where(THREADS < 32, -1, 7)),
        ("match_any", (TX // 16,), np.where(THREADS % 32 < 16, 0xFFFF, -0x10000)),
        ("match_all", (op("min", TX, 32),), np.where(THREADS < 32, 0, -1)),
    ],
)
def test_warp_functions(name, args, expected):
    value = Var("value", dtypes.uint32 if name in ("ballot", "match_any", "match_all") else dtypes.int32)
    call = ir.Collective(name, (const(-1, dtypes.uint32), *map(as_expr, args)), value, loc=HERE)
    np.testing.assert_array_equal(result(call, put(OUT[TX,], value)), expected)


def test_each_dimension_of_a_tensor_is_guarded_and_sizes_come_from_shapes():
    n = Var("n", lo=0)
    src, dst = buffer("Src", [2 * n + 1, 3]), buffer("Dst", [n + 4, 5])
    copy = ir.copy(Region(src, (as_expr(-1), ZERO), (9, 6)), Region(dst, (ZERO, ZERO), (9, 6)), HERE)
    data, out = np.arange(15, dtype="int32").reshape(5, 3), np.zeros((6, 5), "int32")
    built = program([src, dst], copy, sizes=[n], safe_values={src: as_expr(77)})
    interpret(built, [data, out])
    np.testing.assert_array_equal(out, np.pad(data, ((1, 0), (0, 2)), constant_values=77))
    with pytest.raises(ArgumentError, match=r"`Dst` must have shape \(6, 5\)"):
        interpret(built, [data, out[1:]])


def test_tensors_at_addresses_loaded_by_each_thread():
    table, address = buffer("Table", [2], "int64"), Var("address", dtypes.int64)
    row = dataclasses.replace(buffer("row", [32]), address=address)
    rows = [np.arange(32, dtype="int32") * factor for factor in (2, 3)]
    args = [np.array([row.ctypes.data for row in rows]), np.zeros(64, "int32")]
    built = program([table, OUT], ir.Let(address, table[TX // 32,], loc=HERE), put(OUT[TX,], row[TX % 32,]))
    interpret(built, args, memory=rows)
    np.testing.assert_array_equal(args[1], np.concatenate(rows))
    with pytest.raises(SimulationError, match="outside every array given"):
        interpret(built, args, memory=rows[:1])


def test_one_block_returns_its_tiles_and_their_views():
    words = buffer("words", [4], "float32", "shared")
    halves = Buffer("halves", (as_expr(4), as_expr(2)), dtypes.bfloat16, "shared", base=words)
    body = ir.parallel([3], lambda at: [put(words[at], BX + at[0])], HERE), put(OUT[BX,], halves[1, 1])
    out = np.zeros(64, "int32")
    tiles = interpret(program([OUT], *body, blocks=9), [out], block=(5, 0, 0))
    np.testing.assert_array_equal(tiles["words"], [5, 6, 7, np.nan])
    assert tiles["halves"][:3, 1].tolist() == [5, 6, 7]
    assert out.tolist() == [0] * 5 + [6] + [0] * 58
    with pytest.raises(ArgumentError, match="outside the grid"):
        interpret(program([OUT], *body, blocks=9), [out], block=(9, 0, 0))


def test_gemm_reduce_and_scan():
    rng = np.random.default_rng(0)
    data = rng.integers(-3, 4, (8, 8)).astype("float32")
    src = buffer("Src", [8, 8], "float32")
    a, c, sums = (buffer(name, [8, 8], "float32", "fragment") for name in ("a", "c", "sums"))
    peak = buffer("peak", [8], "float32", "fragment")
    built = program(
        [src],
        ir.copy(src.whole(), a.whole(), HERE),
        ir.Gemm(a.whole(), a.whole(), c.whole(), transpose_a=True, clear=TRUE, loc=HERE),
        ir.Gemm(a.whole(), a.whole(), c.whole(), loc=HERE),
        ir.Reduce("absmax", c.whole(), peak.whole(), 0, loc=HERE),
        ir.Reduce("sum", c.whole(), peak.whole(), 1, clear=False, loc=HERE),
        ir.Scan("sum", c.whole(), sums.whole(), 1, reverse=True, loc=HERE),
    )
    verify(built)
    tiles = interpret(built, [data * np.float32(1 + 2**-12)], block=0)  # TF32 cuts the extra bits off
    expected = data.T @ data + data @ data
    np.testing.assert_array_equal(tiles["c"], expected)
    np.testing.assert_array_equal(tiles["peak"], np.abs(expected).max(0) + expected.sum(1))
    np.testing.assert_array_equal(tiles["sums"], expected[:, ::-1].cumsum(1)[:, ::-1])


def test_the_first_nan_is_traced_to_its_line_block_iteration_and_element():
    tile, k = buffer("tile", [4, 8], "float32", "fragment"), Var("k")
    culprit = Loc("user.py", 21)

    def root(at):
        return [ir.store(tile[at], op("sqrt", cast(13 - BX - k - at[0] - at[1], dtypes.float32)), culprit)]

    built = program([], ir.For(k, as_expr(3), (ir.parallel([4, 8], root, HERE),), loc=HERE), blocks=4)
    interpret(built, [])
    with pytest.raises(SimulationError, match=r"(?s)`tile\[3, 7\]`.*user.py:21.*block \(2, 0, 0\).*iteration 2 "):
        interpret(built, [], trap_nan=True)


def test_print(capsys):
    result(when(lt(TX, 2), ir.Print(("100% of ", TX, " is ", cast(TX, dtypes.float16) * 0.5), loc=HERE)))
    assert capsys.readouterr().out == "100% of 0 is 0\n100% of 1 is 0.5\n"


@pytest.mark.parametrize(
    ("stmt", "error", "text"),
    [
        (put(buffer("tile", [63], scope="shared")[TX,], 0), SimulationError, r"`tile\[63\]` \(thread 63\) is outside"),
        (ir.Assert(lt(TX, 9), "too far", loc=HERE), SimulationError, "thread 9: too far"),
        (put(OUT[TX,], as_expr(8) // TX), SimulationError, "division by zero"),
        (ir.parallel([TX], lambda at: [put(OUT[at], 0)], HERE), SimulationError, "disagree on `tx`"),
        (ir.Forever((put(OUT[TX,], 1),), loc=HERE), SimulationError, "never ends"),
        (ir.Extern("mystery", (), loc=HERE), ProgramError, "external function `mystery`"),
        (when(lt(TX, 32), ir.Barrier(as_expr(1), as_expr(64), loc=HERE)), ProgramError, "named barrier"),
    ],
)
def test_faults_name_the_line(stmt, error, text):
    with pytest.raises(error, match=text) as caught:
        result(stmt)
    assert caught.value.loc == HERE
