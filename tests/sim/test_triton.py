"""Kernels that another compiler wrote give right numbers and no report."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.sim.support import aligned, attention, small_integers
from tilec import sim

triton = pytest.importorskip("triton", minversion="3.9")  # the code of 3.6 lacks fences that PTX asks for
tl = pytest.importorskip("triton.language")
GPUTarget = pytest.importorskip("triton.backends.compiler").GPUTarget

pytestmark = pytest.mark.filterwarnings("error::tilec.errors.TilecWarning")


@triton.jit
def gemm_with_pointers(a, b, c, m, n, k):
    rows, columns = 64 * tl.program_id(0) + tl.arange(0, 64)[:, None], 64 * tl.program_id(1) + tl.arange(0, 64)[None, :]
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 32):
        ks = start + tl.arange(0, 32)
        left = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        right = tl.load(b + ks[:, None] * n + columns, (ks[:, None] < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def gemm_with_maps(a, b, c, k):
    row, column = 128 * tl.program_id(0), 64 * tl.program_id(1)
    sums = tl.zeros((128, 64), tl.float32)
    for start in range(0, k, 64):
        sums = tl.dot(a.load([row, start]), b.load([start, column]), sums)
    c.store([row, column], sums.to(tl.bfloat16))


@triton.jit
def causal_attention(q, k, v, o, length):
    rows, dims = 64 * tl.program_id(0) + tl.arange(0, 64), tl.arange(0, 64)[None, :]
    queries = tl.load(q + rows[:, None] * 64 + dims, rows[:, None] < length, 0.0)
    top, mass, out = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32), tl.zeros((64, 64), tl.float32)
    for start in range(0, 64 * tl.program_id(0) + 64, 32):
        keys = start + tl.arange(0, 32)
        at, inside = keys[:, None] * 64 + dims, keys[:, None] < length
        scores = tl.dot(queries, tl.load(k + at, inside, 0.0).T) * 0.125
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        out = tl.dot(weights.to(tl.bfloat16), tl.load(v + at, inside, 0.0), out * shrink[:, None])
        top, mass = new_top, mass * shrink + tl.sum(weights, 1)
    tl.store(o + rows[:, None] * 64 + dims, (out / mass[:, None]).to(tl.bfloat16), rows[:, None] < length)


def compiled(function, types, capability):
    signature = dict(zip(function.arg_names, types, strict=True))
    by_16 = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if not kind.startswith("tensordesc")}
    source = triton.compiler.ASTSource(function, signature, attrs=by_16)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": 4, "num_stages": 3})


def simulate(kernel, args, grid, order):
    scratch = [None, None]  # Triton ends every parameter list with two pointers that these kernels do not use
    sim.run_ptx(
        kernel.asm["ptx"], args + scratch, grid=grid, block=128, shared_bytes=kernel.metadata.shared, order=order
    )


@pytest.mark.parametrize("order", ["late", "random"])
@pytest.mark.parametrize("capability", [80, 90])
def test_gemm_with_pointers(capability, order):
    m, n, k = 80, 112, 176
    a, b, c = small_integers(0, (m, k), bfloat16), small_integers(1, (k, n), bfloat16), np.full((m, n), np.nan, "f4")
    kernel = compiled(gemm_with_pointers, ["*bf16", "*bf16", "*fp32", "i32", "i32", "i32"], capability)
    simulate(kernel, [a, b, c, m, n, k], (2, 2), order)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize("order", ["late", "random"])
def test_gemm_with_tensor_maps(order):
    m, n, k = 136, 72, 336
    a, b = small_integers(0, (m, k), bfloat16), small_integers(1, (k, n), bfloat16)
    c = np.full((m, n), np.nan, bfloat16)
    kernel = compiled(gemm_with_maps, [f"tensordesc<bf16[{rows},64]>" for rows in (128, 64, 128)] + ["i32"], 90)
    args = []
    for array, meta in zip((a, b, c), kernel.metadata.tensordesc_meta, strict=True):
        tensor_map = sim.TensorMap(
            array, 9, array.shape[::-1], array.strides[:1], meta["block_size"][::-1], meta["swizzle"]
        )
        args += [tensor_map, *array.shape, array.shape[1], 1]
    simulate(kernel, [*args, k], (2, 2), order)
    np.testing.assert_array_equal(c.astype("f4"), (a.astype("f4") @ b.astype("f4")).astype(bfloat16).astype("f4"))


@pytest.mark.parametrize("order", ["late", "random"])
@pytest.mark.parametrize("capability", [80, 90])
def test_attention(capability, order):
    q, k, v = np.random.default_rng(0).standard_normal((3, 176, 64)).astype(bfloat16)
    o = np.full_like(q, np.nan)
    simulate(compiled(causal_attention, ["*bf16"] * 4 + ["i32"], capability), [q, k, v, o, 176], 3, order)
    np.testing.assert_allclose(o.astype(np.float64), attention(q, k, v, causal=True), atol=0.016)


@triton.jit
def double_with_maps_made_on_the_device(x, y, rows):
    source = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [16, 64])
    target = tl.make_tensor_descriptor(y, [rows, 64], [64, 1], [16, 64])
    target.store([16 * tl.program_id(0), 0], 2 * source.load([16 * tl.program_id(0), 0]))


def test_maps_made_on_the_device():
    x, y = small_integers(0, (40, 64), bfloat16), np.full((40, 64), np.nan, bfloat16)
    kernel = compiled(double_with_maps_made_on_the_device, ["*bf16", "*bf16", "i32"], 90)
    args = [x, y, 40, aligned(3 * kernel.metadata.global_scratch_size), None]
    sim.run_ptx(kernel.asm["ptx"], args, grid=3, block=128, shared_bytes=kernel.metadata.shared)
    np.testing.assert_array_equal(y.astype("f4"), 2 * x.astype("f4"))
