"""Each illegal use of tensor memory is an error at its own line."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import refused
from tilec.intrinsics import TCGEN05TensorCoreIntrinEmitter as Emitter


def program(body, threads=128, cluster=1):
    @T.prim_func
    def kernel(A: T.Tensor((128, 64)), At: T.Tensor(1, "int32")):
        with T.ClusterKernel(cluster, cluster_dims=cluster, threads=threads):
            body(A, At[0])

    return kernel


def shared(rows=128, columns=64, dtype="float16"):
    return T.alloc_shared((rows, columns), dtype)


def tmem(rows=128, columns=64, dtype="float32"):
    return T.alloc_tmem((rows, columns), dtype)


def fragment():
    return T.alloc_fragment((128, 64), "float32")


def laid_out(tile, function):
    T.annotate_layout({tile: function})  # here
    return tile


def scales(columns=4):
    return tmem(128, columns, "uint32")


def block_scaled(dtype="float8_e4m3fn", rows=128, n=128, each=32, **options):
    tiles = shared(rows, 64, dtype), shared(n, 64, dtype), tmem(rows, n), scales(), scales()
    options = {"k_start": 0, "sf_a_granularity_k": each, "sf_b_granularity_k": each, **options}
    T.tcgen05_gemm_blockscaled(*tiles, transpose_B=True, clear_accum=True, **options)  # here


def multiply(a=None, b=None, c=None, **options):
    tiles = (usual() if given is None else given for given, usual in ((a, shared), (b, lambda: shared(64)), (c, tmem)))
    T.tcgen05_gemm(*tiles, clear_accum=True, **options)  # here


@T.macro
def by_one_warp(A, at):
    if T.get_warp_idx() == 1:
        T.copy(tmem(), A)  # here


@T.macro
def by_scattered_threads(A, at):
    if T.get_thread_binding() % 2 == 0:
        T.tcgen05_mma_arrive(T.alloc_barrier(1))  # here


@T.macro
def part_of_a_warp_returns(A, at):
    if T.get_thread_binding() > 200:
        T.thread_return()  # here
    with T.ws(0):
        T.copy(A, tmem())


@T.macro
def used_after_it_is_freed(A, at):
    tile = tmem()
    T.deallocate_tmem(tile)
    T.copy(tile, A)  # here


@T.macro
def one_element(A, at):
    A[0, 0] = tmem()[0, 0]  # here


@T.macro
def own_columns(A, at):
    T.copy(tmem(128, 128)[0, T.get_warp_group_idx() * 64], A)  # here


@T.macro
def written_twice(A, at):
    tile = tmem()
    for i, j in T.Parallel(128, 32):
        tile[i, j] = 1
        A[i, j] = tile[i, j + at]  # here


def one_block_and_two(A, at):
    multiply(b=shared(64, 32), use_2cta=True)
    T.gemm(shared(), shared(64), tmem(), clear_accum=True)  # here


def view_of_scattered_halves(A, at):
    T.clear(T.view(laid_out(tmem(dtype="float16"), lambda i, j: (i, 2 * j)), (128, 32), "float32"))  # here


def from_tensor_memory_to_a_fragment(A, at):
    T.gemm(tmem(dtype="float16"), shared(64), fragment())  # here


def wgmma_descriptor(A, at):
    e, a = Emitter("float16", "float16", "float32", False, True, 1, 1, 128, 64, 64), shared()
    e.init_tcgen05_a_desc(T.alloc_wgmma_desc(), a, e.compute_tcgen05_a_desc_params(a))  # here


CASES = [
    (lambda A, at: T.alloc_tmem(128, "float32"), "has rows and columns", {}),  # here
    (lambda A, at: T.alloc_tmem((128, 8), "float64"), "cells of 32 bits", {}),  # here
    (lambda A, at: laid_out(tmem(256), lambda i, j: (i, j)), "a lane below 128", {}),
    (view_of_scattered_halves, "do not lie together", {}),
    (lambda A, at: T.deallocate_tmem(shared()), "frees what T.alloc_tmem gave", {}),  # here
    (lambda A, at: T.copy(tmem(256)[at, 0], A), "change at run time", {}),  # here
    (lambda A, at: T.clear(tmem(dtype="float16")[:, 1:4]), "whole cells", {}),  # here
    (lambda A, at: T.reduce_sum(tmem(), T.alloc_fragment(128, "float32")), "T.copy moves the data", {}),  # here
    (by_one_warp, "no whole warp of threads 32 to 63 reaches", {}),
    (by_scattered_threads, "where they may disagree", {}),
    (part_of_a_warp_returns, "only a whole warp can free", {"threads": 256}),
    (used_after_it_is_freed, "has freed it", {}),
    (one_element, "only whole warps can reach", {}),
    (own_columns, "must move it together", {"threads": 256}),
    (written_twice, "through other indices", {}),
    (lambda A, at: multiply(c=fragment(), mbar=T.alloc_barrier(1)), "T.alloc_tmem, or use T.gemm", {}),
    (lambda A, at: multiply(b=tmem(64, 64, "float16")), "operand B .* cannot be the tmem", {}),
    (lambda A, at: multiply(a=tmem(64, 128, "float16"), transpose_A=True), "transposes only", {}),
    (lambda A, at: multiply(b=shared(64, 64, "bfloat16")), "cannot multiply", {}),
    (lambda A, at: multiply(c=tmem(dtype="int32")), "accumulates float16 in float32 or float16", {}),
    (lambda A, at: multiply(a=shared(48), c=tmem(48)), "no tcgen05 instruction divides", {}),
    (lambda A, at: multiply(a=shared(128, 24), b=shared(24)), "K in steps of 16", {}),
    (lambda A, at: multiply(a=shared(256)[4:132, :]), "multiple of 8 rows", {}),
    (lambda A, at: multiply(a=laid_out(shared(), lambda i, j: i * 72 + j)), "no matrix descriptor", {}),
    (lambda A, at: multiply(c=laid_out(tmem(), lambda i, j: (127 - i, j))), "cannot reach", {}),
    (lambda A, at: multiply(c=tmem(128, 128)[:, at : at + 64]), "known to be a multiple of 8", {}),
    (lambda A, at: multiply(shared(dtype="float32"), shared(64, 16, "float32"), tmem(128, 16)), "128 bytes", {}),
    (lambda A, at: multiply(use_2cta=True), "made of pairs of blocks", {}),
    (lambda A, at: multiply(use_2cta=True), "N / 2 of B", {"cluster": 2}),
    (one_block_and_two, "cannot have both", {"cluster": 2}),
    (from_tensor_memory_to_a_fragment, "needs an accumulator from", {}),
    (lambda A, at: block_scaled("float16"), "no block-scaled instruction", {}),
    (lambda A, at: block_scaled(each=16), "for each 32 or a multiple", {}),
    (lambda A, at: block_scaled("uint8", sf_dtype="float8_e4m3fn"), "float8_e4m3fn for each 16", {}),
    (lambda A, at: block_scaled(k_start=16), "multiple of 32", {}),
    (lambda A, at: block_scaled(rows=64), "M a multiple of 128", {}),
    (lambda A, at: block_scaled(n=256), "take 8 columns", {}),
    (lambda A, at: T.tcgen05_cp_warpx4(shared(1, 64, "uint32"), scales()), "multiple of 512 bytes", {}),  # here
    (lambda A, at: T.tcgen05_cp_warpx4(shared(1, 256, "uint32"), scales(8), 4), "fills 8 columns", {}),  # here
    (lambda A, at: T.tcgen05_cp_warpx4(shared(1, 128, "uint32"), scales(8), 2), "multiple of 4", {}),  # here
    (wgmma_descriptor, "T.alloc_tcgen05_smem_desc", {}),
]  # fmt: skip


@pytest.mark.parametrize(("body", "message", "launch"), CASES, ids=[message for _, message, _ in CASES])
def test_illegal_uses(body, message, launch):
    with refused("# here", message):
        tilec.compile(program(body, **launch), target="sm_100a").get_kernel_source()


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        (lambda A, at: T.copy(A, tmem()), "sm_90a", "sm_90a has no tcgen05"),  # here
        (lambda A, at: multiply(c=fragment()), "sm_90a", "sm_90a has no tcgen05"),
        (lambda A, at: multiply(), "sm_120a", "Build for sm_100a, sm_103a"),
        (lambda A, at: T.tcgen05_before_thread_sync(), "sm_80", "sm_80 has no tcgen05"),  # here
        (lambda A, at: multiply(shared(dtype="int8"), shared(64, 64, "int8"), tmem(dtype="int32")), "sm_103a", "int8"),
        (lambda A, at: T.wait_wgmma(0), "sm_100a", "sm_100a has no wgmma"),  # here
    ],
)
def test_what_the_target_lacks(body, target, message):
    with refused("# here", message):
        tilec.compile(program(body), target=target).get_kernel_source()


def test_too_many_columns_name_each_tile():
    with pytest.raises(tilec.ResourceError, match="520 columns"):
        tilec.compile(program(lambda A, at: [T.clear(tmem(128, n)) for n in (256, 264)]), target="sm_100a")


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (lambda A, at: block_scaled(), "T.tcgen05_gemm_blockscaled"),
        (lambda A, at: multiply(b=shared(64, 32), use_2cta=True), "a pair of blocks"),
        (lambda A, at: T.tcgen05_cp_warpx4(shared(1, 128, "uint32"), scales()), "T.tcgen05_cp_warpx4"),  # here
    ],
)
def test_the_interpreter_names_what_it_cannot_run(body, name):
    kernel = tilec.compile(program(body, cluster=2), target="sm_100a")
    with refused("# here", f"cannot run .*{name}"):
        kernel.interpret(np.zeros((128, 64), "float32"), np.zeros(1, "int32"))
