"""Roles, mbarriers, asynchronous copies, clusters and grids, scheduled by hand."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.specialised_gemm import specialised_gemm
from tests.checking import Draw, product, refused, wide
from tests.explicit.support import gives


@pytest.mark.parametrize(
    ("size", "block"), [((136, 264, 392), ()), ((72, 136, 40), (64, 128, 32, 3, 128))], ids=["usual", "short"]
)
def test_the_specialised_gemm(run, no_slow_paths, size, block):
    (m, n, k), draw = size, Draw()
    a, b = draw.integers(m, k, dtype="bfloat16"), draw.integers(n, k, dtype="bfloat16")
    kernel = gives(run, specialised_gemm(*size, *block), [a, b], product(a, b.T), "bfloat16")
    assert kernel.get_kernel_source().count("__syncthreads()") == 1  # after the mbarriers are set up


def test_roles_take_turns_in_one_loop(run, target):
    """Threads fill the tile, so a wgmma needs their fence; and T.gemm is over before the tile is handed back."""
    draw = Draw()
    a, b = draw.integers(3, 64, 32), draw.integers(32, 32)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), B: T.Tensor(b.shape, "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=256):
            x, y = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.copy(B, y)
            T.clear(acc)
            for step in T.serial(3):
                with T.ws(0):
                    T.barrier_wait(empty, step + 1)
                    for i, j in T.Parallel(64, 32):
                        x[i, j] = A[step, i, j] * 2
                    T.barrier_arrive(full)
                with T.ws(1):
                    T.barrier_wait(full, step % 2)
                    T.gemm(x, y, acc)
                    T.barrier_arrive(empty)
            T.copy(acc, C)

    built = gives(run, kernel, [a, b], 2 * product(wide(a).sum(0), b), target=target)
    assert built.get_kernel_source().count("__syncthreads()") == 2  # for the mbarriers, and for `y`
    with refused("T.barrier_wait(empty", "interpreter cannot run an mbarrier"):
        built.interpret(a, b, np.zeros((64, 32), "float32"))


def test_no_barrier_of_the_compiler_stands_between_a_role_and_one_that_it_waits_for(run):
    a = Draw().integers(3, 64, dtype="float32")

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float32"), B: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=96):
            common, given, sums = (T.alloc_shared(64, "float32") for _ in "abc")
            full, thread = T.alloc_barrier(32), T.get_thread_binding()
            T.copy(A[0, :], common)
            if thread < 64:
                T.barrier_wait(full, 0)
                for i in T.Parallel(64):
                    sums[i] = given[63 - i] + A[1, i]
            if thread < 32:
                T.copy(sums, B)
            if thread >= 64:
                for i in T.Parallel(64):
                    given[i] = common[63 - i] + A[2, 63 - i]
                T.barrier_arrive(full)

    gives(run, kernel, [a], a.sum(axis=0))


def test_lanes_have_read_a_tile_before_they_hand_it_back_to_tma(run):
    a = Draw().integers(8, 128, 32, dtype="float32")

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float32"), B: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=160):
            tile, row = T.alloc_shared((128, 32), "float32"), T.alloc_local(32, "float32")
            T.annotate_layout({tile: tilec.layout.make_linear_layout(tile)})  # bank conflicts slow the loads down
            full, empty, thread = T.alloc_barrier(32), T.alloc_barrier(128), T.get_thread_binding()
            total = T.alloc_var("float32")
            for step in T.serial(8):
                if thread >= 128:
                    T.barrier_wait(empty, step + 1)
                    T.tma_copy(A[step, :, :], tile, barrier=full)
                    T.barrier_arrive(full)
                else:
                    T.barrier_wait(full, step)
                    T.copy(tile[thread, :], row)
                    T.barrier_arrive(empty)
                    for i in T.unroll(32):
                        total += row[i]
            if thread < 128:
                B[thread] = total

    ptx = gives(run, kernel, [a], a.sum(axis=(0, 2))).get_ptx()
    assert "fence.proxy.async" in ptx  # the simulator does not miss it, but a card does


def test_a_plain_copy_has_landed_when_one_thread_signals_for_all(run):
    a = Draw().integers(16, 64, dtype="float32")

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float32"), B: T.Tensor(a.shape, "float32")):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared(a.shape, "float32"), T.alloc_barrier(1)
            with T.ws(0):
                T.copy(A, tile)
                T.sync_threads()
                if T.shuffle_elect(128):
                    T.barrier_arrive(full)
            with T.ws(1):
                T.barrier_wait(full, 0)
                T.copy(tile, B)

    gives(run, kernel, [a], a)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_wgmma_stays_in_flight_round_a_loop_that_may_not_run(run, no_slow_paths, by_hand):
    a = Draw().integers(64, 64)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), iterations: T.int32, C: T.Tensor(a.shape, "float32")):
        with T.Kernel(1):
            tile, acc = T.alloc_shared(a.shape, "float16"), T.alloc_fragment(a.shape, "float32")
            T.copy(A, tile)
            T.clear(acc)
            for _ in T.serial(iterations):
                T.gemm(tile, tile, acc, wg_wait=int(by_hand))
            if by_hand:
                T.wait_wgmma(0)
            T.copy(acc, C)

    gives(run, kernel, [a, 3], 3 * product(a, a))


def test_named_barriers_and_a_while_loop_in_each_role(run, target):
    a = Draw().integers(4, 96, dtype="float32")

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float32"), B: T.Tensor(a.shape, "float32")):
        with T.Kernel(1, threads=96):
            tile, row = T.alloc_shared(96, "float32"), T.alloc_var("int32")
            if T.get_thread_binding() < 32:
                while row < 4:
                    if row > 0:
                        T.sync_threads(15, 96)
                    T.copy(A[row, :], tile)
                    T.named_barrier_arrive(14, 96)
                    row += 1
            else:
                while row < 4:
                    T.sync_threads(14, 96)
                    for i in T.Parallel(96):
                        B[row, i] = tile[95 - i]
                    if row < 3:
                        T.named_barrier_arrive(15, 96)
                    row += 1

    gives(run, kernel, [a], a[:, ::-1], target=target)


def test_a_pipeline_of_async_copies(run, target):
    draw = Draw()
    a, b = draw.integers(60, 152), draw.integers(152, 32)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), B: T.Tensor(b.shape, "float16"), C: T.Tensor((60, 32), "float32")):
        with T.Kernel(1):
            x, y = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.clear(acc)
            for step in T.serial(6):
                T.async_copy(A[0, step * 32], x[step % 2, :, :])
                for i, j in T.Parallel(32, 4):
                    T.ptx_cp_async(T.access_ptr(y[step % 2, i, j * 8], "w"), T.access_ptr(B[step * 32 + i, j * 8]), 8)
                T.ptx_commit_group()
                T.ptx_wait_group(2)
                if step > 0:
                    T.gemm(x[(step - 1) % 2, :, :], y[(step - 1) % 2, :, :], acc)
            T.ptx_wait_group(0)
            T.copy(acc, C[0, 0])

    source = gives(run, kernel, [a, b], product(a, b), target=target).get_kernel_source()
    assert source.count("cp_async_wait<") == 2


def test_gathered_rows_arrive_on_an_mbarrier(run):
    draw = Draw()
    a, b, rows = draw.integers(80, 16), draw.integers(16, 16), draw.integers(64, dtype="int32", low=-1, high=79)

    @T.prim_func
    def kernel(
        A: T.Tensor(a.shape, "float16"),
        B: T.Tensor(b.shape, "float16"),
        Rows: T.Tensor(64, "int32"),
        C: T.Tensor((64, 16), "float32"),
    ):
        with T.Kernel(1, threads=256):
            x, y = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 16), "float16")
            acc, landed = T.alloc_fragment((64, 16), "float32"), T.alloc_barrier(128)
            thread = T.get_thread_binding()
            T.copy(B, y)
            if thread < 128:
                row, column = thread // 2, thread % 2 * 8
                T.ptx_cp_async(T.address_of(x[row, column]), T.address_of(A[Rows[row], column]), 8, row != 5)
                T.cp_async_barrier_noinc(landed)
            else:
                T.barrier_wait(landed, 0)
                T.wgmma_gemm(x, y, acc, clear_accum=True)
                T.wait_wgmma(0)
                T.copy(acc, C)

    is_read = (rows >= 0) & (np.arange(64) != 5)
    gives(run, kernel, [a, b, rows], product(a[rows], b) * is_read[:, None] + 0.0)


def test_each_warp_issues_its_own_tma_copies(run):
    a = Draw().integers(4, 512, dtype="float32")

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float32"), B: T.Tensor(a.shape, "float32")):
        with T.Kernel(1):
            tile, landed, warp = T.alloc_shared(a.shape, "float32"), T.alloc_barrier([1] * 4), T.get_warp_idx()
            T.tma_copy(A[warp, :], tile[warp, :], barrier=landed[warp], leader_scope_threads=32)
            if T.shuffle_elect(32):
                T.mbarrier_arrive_expect_tx(landed[warp], 0)
            T.mbarrier_wait_parity(landed[warp], 0)
            T.tma_copy(tile[warp, :], B[3 - warp, :], leader_scope_threads=32)
            T.tma_store_wait()

    gives(run, kernel, [a], a[::-1])


@pytest.mark.parametrize("columns", [32, 13])
def test_blocks_pass_tiles_round_their_cluster(run, columns):
    a = Draw().integers(8, 8, columns)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), B: T.Tensor(a.shape, "float16")):
        with T.ClusterKernel(2, 4, cluster_dims=(2, 2), threads=64) as (x, y):
            own, given = T.alloc_shared((8, columns), "float16"), T.alloc_shared((8, 40), "float16")
            landed, next_block = T.alloc_cluster_barrier(1), (T.block_rank_in_cluster() + 1) % 4
            T.copy(A[y * 2 + x, :, :], own)
            T.copy_cluster(own, given[:, 8 : 8 + columns], dst_block=next_block, remote_barrier=landed)
            T.barrier_wait(landed, 0)
            T.copy(given[:, 8 : 8 + columns], B[y * 2 + x, :, :])

    gives(run, kernel, [a], np.roll(a.reshape(2, 4, 8, columns), 1, axis=1).reshape(a.shape), "float16")


def test_a_multicast_load_serves_the_blocks_of_its_mask(run):
    a = Draw().integers(2, 4, 16, 64)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), B: T.Tensor(a.shape, "float16")):
        with T.Kernel(4, cluster_dims=4) as block:
            tile = T.alloc_shared((16, 64), "float16")
            for step in T.serial(2):
                T.copy_cluster(A[step, block, :, :], tile, cluster_mask=0b1010)
                T.copy(tile, B[step, block, :, :])
                T.cluster_arrive()
                T.cluster_wait()

    gives(run, kernel, [a], a[:, [0, 1, 2, 1]], "float16")


def test_a_grid_barrier_orders_all_blocks(run, target):
    a = Draw().integers(192, dtype="float32")

    @T.prim_func
    def kernel(A: T.Tensor(192, "float32"), B: T.Tensor(192, "float32")):
        with T.Kernel(3, threads=64) as block:
            held = T.alloc_fragment(64, "float32")
            T.copy(A[block * 64 : block * 64 + 64], B[block * 64 : block * 64 + 64])
            for _ in T.serial(2):
                T.sync_grid()
                for i in T.Parallel(64):
                    held[i] = B[(block * 64 + i + 70) % 192]
                    T.sync_grid()
                    B[block * 64 + i] = held[i] + 1

    gives(run, kernel, [a], np.roll(a, -140) + 2, target=target)


def roles(*budgets, threads=384):
    @T.prim_func
    def kernel():
        with T.Kernel(1, threads=threads):
            for group, (count, grows) in list(enumerate(budgets)):
                with T.ws(group):
                    T.set_max_nreg(count, grows)

    return kernel


def test_register_budgets_are_checked_when_compiling():
    with refused("T.set_max_nreg(", r"40 \+ 240 \+ 240 registers a thread, and have 3 x 168"):
        tilec.compile(roles((40, False), (240, True), (240, True)), target="sm_90a")
    with refused("T.set_max_nreg(", "has 168 registers a thread, and cannot raise that to 160"):
        tilec.compile(roles((160, True)), target="sm_90a")
    with refused("T.set_max_nreg(", "whole warpgroups"):
        tilec.compile(roles((24, False), threads=416), target="sm_90a")
    with refused("T.set_max_nreg(", "multiple of 8"):
        roles((30, False))


def test_budgets_for_the_compilers_own_roles(run):
    a = Draw().integers(128, 192)

    def program(producer, consumer):
        @T.prim_func
        def kernel(A: T.Tensor(a.shape, "float16"), C: T.Tensor((128, 128), "float32")):
            with T.Kernel(1, threads=256):
                T.annotate_producer_reg_dealloc(producer)
                T.annotate_consumer_reg_alloc(consumer)
                tile, acc = T.alloc_shared((128, 64), "float16"), T.alloc_fragment(C.shape, "float32")
                T.clear(acc)
                for step in T.Pipelined(3, num_stages=2):
                    T.copy(A[0, step * 64], tile)
                    T.gemm(tile, tile, acc, transpose_B=True)
                T.copy(acc, C)

        return kernel

    ptx = gives(run, program(56, 216), [a], product(a, a.T)).get_ptx()
    assert "dec.sync.aligned.u32 56;" in ptx and "inc.sync.aligned.u32 216;" in ptx
    with pytest.warns(tilec.PerformanceWarning, match="no producer warp.*3 x 168 to share"):
        tilec.compile(program(56, 232), target="sm_90a")


def with_tile(action, cluster=1):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), Odd: T.Tensor((64, 67), "float16")):
        with T.Kernel(2, cluster_dims=cluster):
            action(A, Odd, T.alloc_shared((64, 64), "float16"), T.alloc_barrier(1))

    return kernel


@pytest.mark.parametrize(
    ("action", "target", "match"),
    [
        (lambda A, Odd, tile, bar: T.tma_copy(A, tile, barrier=bar), "sm_80", "sm_80 has no TMA"),
        (lambda A, Odd, tile, bar: T.mbarrier_expect_tx(bar, 16), "sm_89", "sm_89 has no mbarriers that count"),
        (lambda A, Odd, tile, bar: T.cluster_sync(), "sm_80", "sm_80 has no clusters"),
        (lambda A, Odd, tile, bar: T.pdl_sync(), "sm_80", "sm_80 has no dependent launch"),
        (lambda A, Odd, tile, bar: T.wait_wgmma(0), "sm_100a", "sm_100a has no wgmma"),
        (lambda A, Odd, tile, bar: T.wgmma_gemm(tile, tile, T.alloc_fragment(A.shape, "float32")), "sm_80", "no wgmma"),
        (lambda A, Odd, tile, bar: T.tma_copy(Odd[0, 0], tile, barrier=bar), "sm_90a", "pitch of `Odd`"),
        (lambda A, Odd, tile, bar: T.tma_copy(A, tile), "sm_90a", "needs `barrier=`"),
        (lambda A, Odd, tile, bar: T.tma_copy(A, tile, barrier=bar, cluster_mask=3), "sm_90a", "only blocks 0 to 0"),
        (lambda A, Odd, tile, bar: T.barrier_wait(tile, 0), "sm_90a", "not a barrier"),
        (lambda A, Odd, tile, bar: T.barrier_wait(bar, 2), "sm_90a", "a parity is 0 or 1"),
        (lambda A, Odd, tile, bar: T.ptx_cp_async(tile[0, 0], A[0, 0], 3), "sm_80", "4, 8 or 16 bytes"),
    ],
)
def test_what_cannot_be_done_is_refused_at_its_line(action, target, match):
    with refused("lambda A, Odd", match):
        tilec.compile(with_tile(action), target=target)


def test_a_grid_is_whole_clusters():
    with refused("T.Kernel(", "whole clusters of 4"):
        with_tile(lambda *_: None, cluster=4)
