"""TVM's scalar helpers and thread-level spellings."""

import numpy as np
import pytest
from tilec.tvm import DataType, tirx

import tilec
import tilec.language as T
from tests.checking import Draw, Out, agree, check, refused
from tilec import tvm

SM80 = "sm_80"


def test_scalar_helpers_unpack_nibbles(run):
    def nibble(word: tirx.PrimExpr, place: tirx.PrimExpr, unused: tvm.ir.Range | None = None):
        assert isinstance(word, tirx.PrimExpr) and word.dtype == T.uint32
        bits = (word >> (place.astype("uint32") * tirx.const(4, "uint32"))) & tvm.tir.const(15, T.uint32)
        return (tirx.Cast("int32", bits) << tirx.IntImm("int32", 28)) >> 28

    @T.prim_func
    def main(W: T.Tensor((16,), "uint32"), Y: T.Tensor((3, 128), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                value = nibble(W[i // 8], i % 8)
                Y[0, i] = tirx.Select(tirx.all(tirx.GE(value, -5), value != 2), tirx.Div(value, 3), tirx.Min(value, 0))
                Y[1, i] = tirx.reinterpret("float32", tirx.shift_left(value + 127, 23))
                Y[2, i] = tirx.call_intrin(
                    "float32", tirx.op.Op.get("tirx.floor"), value * tirx.FloatImm("float32", 0.5)
                )

    words = Draw().integers(16, dtype="uint32", low=0, high=2**32 - 1)
    x = ((words[:, None] >> np.arange(0, 32, 4)).ravel() % 16 + 8) % 16 - 8
    expected = [np.where((x >= -5) & (x != 2), np.trunc(x / 3), np.minimum(x, 0)), 2.0**x, x // 2]
    check(run, SM80, main, words, Out(np.array(expected)))
    assert (DataType("bfloat16").bits, tvm.DataType("int64").itemsize) == (16, 8)
    assert isinstance(tirx.const(1), tirx.IntImm) and isinstance(tvm.te.var("n"), tirx.Var)
    assert not isinstance(tirx.const(1.0), tirx.IntImm | tirx.Var)


def test_shuffles_and_pointers(run):
    @T.prim_func
    def main(X: T.Tensor((4, 16), "float16"), Y: T.Tensor((5, 32), "float16")):
        with T.Kernel(1, threads=32):
            t, tile, own = T.get_thread_binding(), T.alloc_shared((8, 8), "float16"), T.alloc_local((1,), "float16")
            T.annotate_layout({own: T.Fragment((1,), forward_thread_fn=lambda i: i)})
            word = T.type_annotation("uint32")
            T.ptx_cp_async(T.tvm_access_ptr(word, tile.data, t, 1, 2), T.tvm_access_ptr(word, X.data, 31 - t, 1, 1), 1)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.tvm_storage_sync("shared")
            own[0], mask = tile[t // 4, t % 4 * 2], T.tvm_warp_activemask()
            Y[0, t] = own[0]
            Y[1, t] = T.tvm_warp_shuffle(mask, own[0], 3, 8, 32)
            Y[2, t] = T.tvm_warp_shuffle_up(mask, own[0], 2, 32, 32)
            Y[3, t] = T.tvm_warp_shuffle_down(mask, own[0], 1, 16, 32)
            Y[4, t] = T.tvm_warp_shuffle_xor(mask, own[0], 5, 32, 32)

    x, y, t = Draw().normal(4, 16), np.full((5, 32), np.nan, "float16"), np.arange(32)
    run(tilec.compile(main, target=SM80), x, y)
    lanes = [t, t // 8 * 8 + 3, np.where(t >= 2, t - 2, t), np.where(t % 16 < 15, t + 1, t), t ^ 5]
    np.testing.assert_array_equal(y, x.ravel()[-2::-2][np.array(lanes)])


@pytest.mark.parametrize(
    ("threads", "axes", "needs_shared"),
    [
        ((8, 8, 1), (0,), False),
        ((4, 24, 1), (1,), True),
        ((3, 5, 2), (0, 2), True),
        pytest.param((96, 1, 1), (0,), True, marks=pytest.mark.sweep),
        pytest.param((2, 4, 8), (0, 1), False, marks=pytest.mark.sweep),
    ],
)
def test_all_reduce_of_two_values(run, threads, axes, needs_shared):
    shape = (2, *threads[::-1])

    @T.prim_func
    def main(X: T.Tensor(shape, "int32"), Sum: T.Tensor(shape, "int32"), Most: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=threads):
            x, y, z = at = T.get_thread_bindings()
            total, most = T.alloc_local((1,), "int32"), T.alloc_var("float32")
            reducer = T.comm_reducer(lambda a, b, c, d: (a + c, T.max(b, d)), [0, T.float32(-99)])
            for step in T.serial(2):
                own = X[step, z, y, x]
                with T.attr(reducer, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                    T.tvm_thread_allreduce(2, own, own * 0.5, own % 3 != 0, total[0], most, *(at[dim] for dim in axes))
                Sum[step, z, y, x], Most[step, z, y, x] = total[0], most

    x, over = Draw().integers(*shape, dtype="int32", low=-50, high=50), tuple(3 - dim for dim in axes)
    total = np.where(x % 3, x, 0).sum(over, keepdims=True) + 0 * x
    most = np.where(x % 3, x / 2, -99).max(over, keepdims=True) + 0 * x
    kernel = tilec.compile(main, target=SM80)
    agree(run, kernel, x, Out(total, "int32"), Out(most))
    assert ("__syncthreads" in kernel.get_kernel_source()) == needs_shared


def test_all_reduce_refuses_what_is_no_coordinate():
    with refused("tvm_thread_allreduce", "none of them"):

        @T.prim_func
        def main(X: T.Tensor((128,))):
            with T.Kernel(1):
                t = T.get_thread_binding()
                T.attr(T.comm_reducer(T.max, [0.0]), "reduce_scope", 0)
                T.tvm_thread_allreduce(1, X[t], True, X[t], t % 8)


@pytest.mark.parametrize("given", ["source", "target", "loop"])
def test_updates_of_one_place_under_a_given_layout(run, given):
    by_rows = T.Fragment((32, 24), forward_fn=lambda i, j: (i * 2 + j // 12, j % 12))

    @T.prim_func
    def main(X: T.Tensor((32, 24)), Y: T.Tensor((32, 2))):
        with T.Kernel(1, threads=64):
            x, part = T.alloc_fragment((32, 24), "float32"), T.alloc_fragment((32, 2), "float32")
            if given == "source":
                T.annotate_layout({x: by_rows})
            if given == "target":
                T.annotate_layout({part: T.Fragment((32, 2), forward_fn=lambda i, j: (i * 2 + j, 0))})
            T.copy(X, x)
            T.clear(part)
            for i, j in T.Parallel(32, 24, loop_layout=by_rows if given == "loop" else None):
                part[i, j // 12] += x[i, j]
            T.copy(part, Y)

    x = Draw().integers(32, 24, dtype="float32")
    kernel = check(run, SM80, main, x, Out(x.reshape(32, 2, 12).sum(2)))
    assert given != "source" or "shared_memory +" not in kernel.get_kernel_source()
