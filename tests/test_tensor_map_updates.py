"""Copies through tensors made from pointers, by tensor maps that the kernel rewrites."""

import functools

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.grouped_gemm import grouped_gemm, grouped_gemm_by_hand, list_tiles
from tests.checking import POISON, Draw, as_type, product, refused, wide
from tests.conftest import card_runs
from tilec.runtime import driver, memory

BF16 = "bfloat16"
SMALL = {"block_M": 64, "block_N": 64, "block_K": 64, "stages": 2, "threads": 128}
RAGGED = [(70, 72, 200), (1, 8, 8), (0, 64, 64), (64, 64, 0), (130, 40, 64), (33, 136, 72)]
ORDERS = ["late", "early", "random"]


class Heap:
    """Poisoned memory that a kernel reaches only by address: the GPU's if it can run the kernel, or else the host's."""

    def __init__(self, kernel, simulate=False, nbytes=1 << 19):
        spare = np.full(nbytes + 256, POISON, np.uint8)
        self.kernel, self.bytes, self.used = kernel, spare[-spare.ctypes.data % 256 :][:nbytes], 256
        self.on_card = None if simulate or not card_runs(kernel.target) else memory.upload(self.bytes)

    def put(self, values, skew=0):
        array = np.ndarray(values.shape, values.dtype, self.bytes, self.used + skew)
        array[...] = values
        array_address = (self.on_card.address if self.on_card else self.bytes.ctypes.data) + self.used + skew
        self.used += (values.nbytes + skew) // 256 * 256 + 512
        return array, array_address

    def run(self, *args, expected, **options):
        """`expected` pairs the arrays that change with their new values. Every other byte must stay."""
        before = self.bytes.copy()
        if self.on_card:
            with driver.current_device().current():
                driver.call("cuMemcpyHtoD", self.on_card.address, self.bytes.ctypes.data, self.bytes.nbytes)
            tables = [memory.upload(arg) for arg in args]
            self.kernel(*tables)
            self.bytes[:] = memory.download(self.on_card)
        else:
            self.kernel.simulate(*args, memory=[self.bytes], **options)
        for array, values in expected:
            np.testing.assert_array_equal(wide(array), wide(as_type(values, array.dtype.name)))
            start = array.ctypes.data - self.bytes.ctypes.data
            before[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        np.testing.assert_array_equal(self.bytes, before)


def check_groups(kernel, sizes, skews=(), simulate=False, block=64, **options):
    heap, draw, pointers, expected = Heap(kernel, simulate, 1 << 22), Draw(), [], []
    for group, (m, n, k) in enumerate(sizes):
        skew = 2 * (group in skews)
        (a, a_at), (b, b_at) = (heap.put(draw.integers(rows, k, dtype=BF16), skew) for rows in (m, n))
        c, c_at = heap.put(as_type(np.full((m, n), np.nan), BF16), skew)
        pointers.append((a_at, b_at, c_at))
        expected += [(c, product(a, b.T))] if c.size else []
    tables = np.array(pointers, np.int64), np.array(sizes, np.int32), list_tiles(sizes, block, block)
    heap.run(*tables, expected=expected, **options)


@functools.cache
def automatic(target="sm_90a", **configs):
    pass_configs = {f"tilec.{name}": value for name, value in configs.items()}
    return tilec.compile(grouped_gemm(**SMALL), target=target, pass_configs=pass_configs, max_sms=2)


@functools.cache
def by_hand(mode):
    return tilec.compile(grouped_gemm_by_hand(mode, 2, **SMALL), target="sm_90a")


@pytest.mark.parametrize("order", ORDERS)
def test_a_pipelined_copy_through_a_pointer_uses_tma(order, no_slow_paths):
    check_groups(automatic(), RAGGED, order=order)
    assert "tensormap.replace" in automatic().get_ptx()


def test_only_groups_that_tma_cannot_reach_take_plain_loads():
    def wavefronts_of_loads(sizes, skews=()):
        check_groups(automatic(), sizes, skews, simulate=True)
        lines = automatic().last_report.lines
        return sum(traffic.wavefronts for loc, traffic in lines.items() if loc.text.startswith("T.copy(A"))

    assert wavefronts_of_loads([(64, 64, 64)]) == 0
    assert wavefronts_of_loads([(64, 64, 64)], skews=[0]) > 0
    assert wavefronts_of_loads([(64, 64, 63)]) > 0


@pytest.mark.parametrize(
    "configs", [{}, {"target": "sm_80"}, {"tile_counter": False}], ids=["plain", "sm_80", "no counter"]
)
def test_aligned_and_misaligned_groups_mix(configs):
    check_groups(automatic(**configs), [(70, 9, 136), (20, 64, 67), (65, 64, 72), (8, 8, 64), (9, 70, 128)], [2])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("mode", ["global", "shared"])
def test_a_grouped_gemm_that_updates_its_own_maps(mode, order, no_slow_paths):
    check_groups(by_hand(mode), RAGGED, order=order)
    assert ("tensormap.cp_fenceproxy" in by_hand(mode).get_ptx()) == (mode == "shared")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "global", "shared"])
def test_many_groups_at_full_size(mode, no_slow_paths):
    rng = np.random.default_rng(0)
    sizes = [(int(rng.integers(200)), 8 * int(rng.integers(1, 30)), 8 * int(rng.integers(12))) for _ in range(30)]
    kernel = tilec.compile(grouped_gemm_by_hand(mode, 7) if mode else grouped_gemm(), target="sm_90a")
    for _ in range(3):  # later launches find old maps in the scratch memory, and in the card's caches
        rng.shuffle(sizes)
        check_groups(kernel, sizes, block=128)


def test_a_broken_promise_of_alignment_is_reported_at_the_update():
    with refused("T.update_tensor_map", "off 16 bytes"):
        check_groups(by_hand("global"), [(8, 8, 8)], skews=[0], simulate=True)


def summed_pages(page_of, store_inside=False):
    """Adds up the pages that `page_of(Table, Rows, step)` makes, into the tensor at Table[0]."""

    @T.prim_func
    def kernel(Table: T.Tensor((8,), T.ptr), Rows: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            Out = T.make_tensor(Table[0], (16, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(7, num_stages=3):
                T.copy(page_of(Table, Rows, step)[0, 0], tile)
                for i, j in T.Parallel(16, 64):
                    total[i, j] += tile[i, j]
                if store_inside:
                    T.copy(total, Out)
            T.copy(total, Out)

    return kernel


def check_pages(program, aliased=False, consecutive=False):
    kernel = tilec.compile(program, target="sm_90a")
    heap, rows = Heap(kernel), np.array([0, 16, 3, 0, 16, 9, 1, 16], np.int32)
    pages, first = heap.put(Draw().integers(7, 16, 64, dtype="float32"))
    out, out_at = (pages[6], first + 6 * 4096) if aliased else heap.put(np.zeros((16, 64), "float32"))
    kept = [wide(page) * (consecutive or np.arange(16)[:, None] < n) for page, n in zip(pages, rows[1:], strict=True)]
    table = np.array([out_at, *(first + 4096 * n for n in range(7))], np.int64)
    heap.run(table, rows, expected=[(out, 2 * sum(kept[:6]) if aliased else sum(kept))])
    return kernel


def aligned_page(Table, Rows, step):
    return T.make_tensor(Table[step + 1] // 16 * 16, (Rows[step + 1], 64), "float32")


def promised_page(Table, Rows, step):
    return T.update_tensor_map(T.make_tensor(Table[step + 1], (Rows[step + 1], 64), "float32"))


@pytest.mark.parametrize("page_of", [aligned_page, promised_page])
def test_a_new_and_perhaps_empty_tensor_on_every_iteration(page_of, no_slow_paths):
    assert "tensormap.replace" in check_pages(summed_pages(page_of)).get_ptx()


@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
@pytest.mark.parametrize("unit", [4, 16])
def test_an_address_that_is_a_formula_of_the_iteration(unit):
    @T.prim_func
    def kernel(Table: T.Tensor((8,), T.ptr), Rows: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            first = Table[1] // unit * unit
            T.clear(total)
            for step in T.Pipelined(7, num_stages=3):
                T.copy(T.make_tensor(first + step * 4096, (16, 64), "float32"), tile)
                for i, j in T.Parallel(16, 64):
                    total[i, j] += tile[i, j]
            T.copy(total, T.make_tensor(Table[0], (16, 64), "float32"))

    assert ("tensormap.replace" in check_pages(kernel, consecutive=True).get_ptx()) == (unit == 16)


@pytest.mark.parametrize("configs", [{}, {"tilec.multicast": True, "tilec.persistent": True}], ids=["plain", "forced"])
@pytest.mark.parametrize("skew", [0, 1])
def test_a_strided_pointer_parameter_beside_a_tensor(run, configs, skew):
    @T.prim_func
    def kernel(
        first: T.ptr,
        rows: T.int64,
        pitch: T.int64,
        B: T.Tensor((64, 128), BF16),
        C: T.Tensor((2, 256, 64), "float32"),
    ):
        with T.Kernel(4, 2, threads=128) as (row, batch):
            a, b = T.alloc_shared((64, 64), BF16), T.alloc_shared((64, 64), BF16)
            acc = T.alloc_fragment((64, 64), "float32")
            A = T.make_tensor(first, (2, rows, 120), BF16, strides=(256 * pitch, pitch, 1))
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[batch, row * 64, step * 64], a)
                T.copy(B[0, step * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[batch, row * 64, 0])

    a, b = Draw().integers(2, 256, 136, dtype=BF16)[:, :, skew:], Draw(1).integers(64, 128, dtype=BF16)
    built = tilec.compile(kernel, out_idx=-1, target="sm_90a", pass_configs=configs, strict=True)
    expected = product(a[:, :, :120], b[:, :120].T) * (np.arange(256)[:, None] < 200)
    np.testing.assert_array_equal(run(built, a, 200, 136, b), expected)
    assert "tensormap.replace" in built.get_ptx()


def test_a_load_that_a_store_through_another_pointer_may_change_stays_in_order():
    with pytest.warns(tilec.PerformanceWarning, match="has no tensor map"):
        kernel = check_pages(summed_pages(aligned_page, store_inside=True), aliased=True)
    assert any("through another pointer" in remark.message for remark in kernel.remarks)


def copier(update, waits=True, runs=None):
    """Loads a box from each of two tensors."""

    @T.prim_func
    def kernel(Table: T.Tensor((2,), T.ptr), Out: T.Tensor((2, 8, 32), "float32")):
        with T.Kernel(1, threads=64):
            tiles, landed = T.alloc_shared((2, 8, 32), "float32"), T.alloc_barrier([64, 64])
            for turn in T.serial(2):
                if runs is None or runs(T.get_thread_binding(), Out):
                    source = update(T.make_tensor(Table[turn], (8, 32), "float32"), turn)
                    T.tma_copy(source, tiles[turn, :, :], barrier=landed[turn])
                T.mbarrier_arrive(landed[turn])
                if waits:
                    T.mbarrier_wait_parity(landed[turn], 0)
            for turn in T.serial(2):
                T.mbarrier_wait_parity(landed[turn], 0)
            T.copy(tiles, Out)

    return tilec.compile(kernel, out_idx=-1, target="sm_90a")


def simulate_copier(kernel):
    heap = Heap(kernel, simulate=True)
    arrays, addresses = zip(*(heap.put(Draw(seed).normal(8, 32, dtype="float32")) for seed in range(2)), strict=True)
    np.testing.assert_array_equal(kernel.simulate(np.array(addresses, np.int64), memory=[heap.bytes]), arrays)


def test_a_map_may_be_rewritten_once_its_loads_have_landed_or_in_another_slot():
    simulate_copier(copier(lambda tensor, turn: T.update_tensor_map(tensor), runs=lambda thread, _: thread == 33))
    simulate_copier(copier(lambda tensor, turn: T.update_tensor_map(tensor, "shared", slot=turn), waits=False))
    with refused("T.update_tensor_map", "rewritten while in use"):
        simulate_copier(copier(lambda tensor, turn: T.update_tensor_map(tensor), waits=False))


@pytest.mark.parametrize(
    ("update", "runs", "complaint"),
    [
        (lambda tensor, turn: tensor, None, "T.update_tensor_map"),
        (lambda tensor, turn: T.update_tensor_map(tensor, "local"), None, "mode"),
        (lambda tensor, turn: T.update_tensor_map(tensor, slot=turn - 1), None, "from 0 to 63"),
        (lambda tensor, turn: T.update_tensor_map(T.view(tensor, (8, 30), strides=(30, 1))), None, "multiples of 16"),
        (lambda tensor, turn: T.update_tensor_map(tensor, "shared"), lambda thread, _: thread == 0, "whole warp"),
        (lambda tensor, turn: T.update_tensor_map(tensor), lambda thread, Out: Out[0, 0, thread] > 0, "disagree"),
    ],
)
def test_a_wrong_update_is_refused(update, runs, complaint):
    with pytest.raises(tilec.ProgramError, match=complaint):
        copier(update, runs=runs)
