"""Arguments that share memory give the serial result, or are refused."""

import contextlib
import functools
import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilec
import tilec.language as T
from tests.runtime.in_place import F32, gemm_plus, normalise, shift_add
from tests.runtime.programs import integers
from tilec.runtime.aliasing.footprints import Footprint, overlaps_itself, share_elements
from tilec.runtime.aliasing.integers import ONE, may_hold
from tilec.runtime.aliasing.races import Placement, find_race
from tilec.runtime.arrays import HOST, Array

assert_equal = np.testing.assert_array_equal
WALKS = ("grid", "flat", "persistent", "scheduler")


@functools.cache
def affine():
    return tilec.compile(shift_add())


def overlaps_built(kernel):
    return {facts.overlaps for facts in kernel._variants.built}


def test_an_elementwise_update_in_place(run):
    x = integers(10, 64)
    expected = 2 * x + 1
    run(affine(), x, x)
    assert_equal(x, expected)
    assert ((0, 1),) in overlaps_built(affine())


@pytest.mark.filterwarnings("error")
def test_threads_that_stride_through_a_tensor_update_it_in_place(run):
    n = T.dynamic("n")

    @T.prim_func
    def square(X: T.Tensor((n,), F32), Y: T.Tensor((n,), F32)):
        with T.Kernel(3, threads=64) as b:
            for i in T.serial(b * 64 + T.get_thread_binding(), n, 3 * 64):
                Y[i] = X[i] * X[i]

    x = integers(500)
    run(tilec.compile(square), x, x)
    assert_equal(x, integers(500) ** 2)


@pytest.mark.sweep
@pytest.mark.parametrize("walk", WALKS)
def test_a_product_is_added_in_place_however_blocks_find_their_tiles(run, walk, target):
    a, b, c = (integers(*shape, dtype="float16") for shape in ((136, 128), (128, 328), (136, 328)))
    expected = a.astype(F32) @ b.astype(F32) + c
    run(tilec.compile(gemm_plus(T.dynamic("m"), T.dynamic("n"), 128, walk), target=target), a, b, c, c)
    assert_equal(c, expected)


def test_rows_are_normalised_in_place(run):
    x = integers(7, 48)
    expected = x - x.max(1, keepdims=True)
    run(tilec.compile(normalise()), x, x)
    assert_equal(x, expected)


def test_a_product_is_added_in_place_on_an_odd_grid_of_clusters(run):
    kernel = tilec.compile(gemm_plus(192, 64, 128), target="sm_90a", pass_configs={"tilec.multicast": True})
    a, b, c = (integers(*shape, dtype="float16") for shape in ((192, 128), (128, 64), (192, 64)))
    expected = a.astype(F32) @ b.astype(F32) + c
    run(kernel, a, b, c, c)
    assert_equal(c, expected)


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("size", [1000, 8192, "dynamic"])
def test_however_blocks_find_their_tiles_only_the_addend_may_be_the_result(walk, size):
    program = gemm_plus(*(T.dynamic(name) if size == "dynamic" else size for name in "mnk"), walk).program
    a, b, d, c = program.params
    values = tuple((variable, 1400) for variable in program.sizes)
    assert find_race(program, d, c, Placement(values), True) is None
    assert find_race(program, d, c, Placement(values, 2, False), True).between == "two blocks"
    assert all(find_race(program, operand, c, Placement(values), True).between == "two blocks" for operand in (a, b))


@pytest.mark.parametrize("views", ["columns", "rows"])
def test_disjoint_views_of_one_allocation_take_the_usual_variant(run, views):
    kernel, whole = tilec.compile(shift_add()), integers(12, 192)
    x, y = (whole[:, :64], whole[:, 128:]) if views == "columns" else (whole[::2, :64], whole[1::2, :64])
    before = whole.copy()
    run(kernel, x, y)
    assert_equal(y, 2 * x + 1)
    assert_equal(whole[:, 64:128], before[:, 64:128])
    assert overlaps_built(kernel) == {()}


@pytest.mark.parametrize(
    ("rows", "views", "between"),
    [
        (9, lambda x: (x[1:, :64], x[:-1, :64]), "two blocks"),
        (4, lambda x: (x[:, :64], x[:, 4:68]), "two iterations of a parallel loop"),
        (8, lambda x: (x[::2, :64], x[:4, :64]), "two iterations of a parallel loop"),
    ],
)
def test_an_overlap_that_would_race_is_refused_with_names_and_a_way_out(rows, views, between):
    whole = integers(rows, 128)
    with pytest.raises(tilec.ArgumentError, match=rf"(?s)`X` and `Y` share memory, and {between}.*reads `X`.*a copy"):
        affine().simulate(*views(whole))
    assert_equal(whole, integers(rows, 128))


def test_a_written_tensor_must_not_repeat_an_element_unless_it_only_takes_atomic_sums(run):
    x, row = integers(8, 64), np.zeros(64, F32)
    repeated = as_strided(row, (8, 64), (0, 4))
    with pytest.raises(tilec.ArgumentError, match=r"`Y` is written, but with strides \(0, 1\)"):
        affine().simulate(x, repeated)
    affine().simulate(repeated, x)
    assert_equal(x, 1)

    @T.prim_func
    def total(X: T.Tensor((8, 64), F32), Y: T.StridedTensor((8, 64), (0, 1), F32)):
        with T.Kernel(8, threads=32) as b:
            for j in T.Parallel(64):
                T.atomic_add(Y[b, j], X[b, j])

    run(tilec.compile(total), x, repeated)
    assert_equal(row, 8)


def test_kernels_of_one_program_follow_each_other(run):
    vector = T.Tensor((96,), F32)

    @T.prim_func
    def reverse(X: vector, Y: vector):
        kept = T.alloc_global((96,), F32)
        with T.Kernel(3, threads=32) as b:
            T.copy(X[b * 32 : b * 32 + 32], kept[b * 32 : b * 32 + 32])
        with T.Kernel(3, threads=32) as b:
            for i in T.Parallel(32):
                Y[b * 32 + i] = kept[95 - b * 32 - i]

    kernel, x = tilec.compile(reverse), integers(96)
    run(kernel, x, x)
    assert_equal(x, integers(96)[::-1])
    assert overlaps_built(kernel) == {()}


def test_a_kernel_that_starts_early_must_not_read_what_its_predecessor_writes():
    def chain(reads_early):
        @T.prim_func
        def both(X: T.Tensor((32,), F32), Y: T.Tensor((32,), F32), Out: T.Tensor((32,), F32)):
            with T.Kernel(1, threads=32):
                T.fill(Y, 1)
            with T.Kernel(1, threads=32):
                x = T.alloc_fragment((32,), F32)
                if reads_early:
                    T.copy(X, x)
                T.pdl_sync()
                T.copy(X, x)
                T.copy(x, Out)

        return find_race(both.program, *both.program.params[:2], Placement(), True)

    assert chain(reads_early=False) is None
    assert chain(reads_early=True).between == "two kernels that run at once"


def test_one_block_may_move_a_tensor_through_a_tile(run):
    @T.prim_func
    def transpose(X: T.Tensor((32, 32), F32), Y: T.Tensor((32, 32), F32)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 32), F32)
            T.copy(X, tile)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = tile[j, i]

    x = integers(32, 32)
    run(tilec.compile(transpose), x, x)
    assert_equal(x, integers(32, 32).T)


def test_indices_from_memory_may_meet_unless_the_program_vouches_for_them():
    def scatter(is_declared):
        @T.prim_func
        def double(Rows: T.Tensor((2,), "int32"), X: T.Tensor((4, 32), F32), Y: T.Tensor((4, 32), F32)):
            with T.Kernel(2, threads=32) as b:
                if is_declared:
                    T.annotate_restrict_buffers(X, Y)
                for j in T.Parallel(32):
                    Y[Rows[b], j] = 2 * X[Rows[b], j]

        return tilec.compile(double)

    rows, x = np.array([3, 1], "int32"), integers(4, 32)
    with pytest.raises(tilec.ArgumentError, match="annotate_restrict_buffers"):
        scatter(False).simulate(rows, x, x)
    scatter(True).simulate(rows, x, x)
    assert_equal(x, integers(4, 32) * [[1], [2], [1], [2]])


def test_a_pointer_counts_as_the_tensor_that_is_made_of_it():
    @T.prim_func
    def add(X: T.Tensor((64,), F32), other: T.ptr, result: T.ptr):
        with T.Kernel(2, threads=32) as b:
            Other, Result = T.make_tensor(other, (64,), F32), T.make_tensor(result, (64,), F32)
            for i in T.Parallel(32):
                Result[b * 32 + i] = X[b * 32 + i] + Other[b * 32 + i]

    kernel, whole, spare = tilec.compile(add), integers(72), integers(64, seed=1)
    x, shifted = whole[:64], whole[8:]
    for args, names in (((x, spare, shifted), "`X` and `result`"), ((spare, x, shifted), "`other` and `result`")):
        with pytest.raises(tilec.ArgumentError, match=f"{names} share memory"):
            kernel.simulate(*args)
    kernel.simulate(x, x, x)
    assert_equal(x, 2 * integers(72)[:64])


def test_without_barriers_threads_must_keep_to_their_own_elements():
    def moved(shift):
        @T.prim_func
        def move(X: T.Tensor((64,), F32), Y: T.Tensor((64,), F32)):
            with T.Kernel(1, threads=64):
                thread = T.get_thread_binding()
                Y[thread] = X[(thread + shift) % 64]

        return move.program

    for shift, has_barriers, is_safe in ((0, False, True), (1, False, False), (1, True, True)):
        program = moved(shift)
        assert (find_race(program, *program.params, Placement(), has_barriers) is None) == is_safe


def test_an_export_takes_one_tensor_for_both_and_refuses_other_overlaps(run, tmp_path):
    affine().export(tmp_path / "out")
    kernel, x = tilec.load(tmp_path / "out"), integers(5, 64)
    run(kernel, x, x)
    assert_equal(x, 2 * integers(5, 64) + 1)
    with pytest.raises(tilec.ArgumentError, match="`X` and `Y` share memory, and this export holds no variant"):
        kernel.simulate(x[1:], x[:-1])


def test_an_operator_updates_in_place_and_refuses_a_race():
    torch = pytest.importorskip("torch")
    operator, x = tilec.ops.custom_op("tilec_tests::affine_in_place", affine()), torch.from_numpy(integers(9, 64))
    operator(x, x)
    assert_equal(x, 2 * integers(9, 64) + 1)
    with pytest.raises(tilec.ArgumentError, match="`X` and `Y` share memory"):
        operator(x[1:], x[:-1])


@pytest.mark.parametrize("size", [0, 1024])
def test_a_storage_that_was_freed_or_shrunk_is_refused(size):
    torch = pytest.importorskip("torch")
    x, y = torch.ones(8, 64)[4:], torch.ones(4, 64)
    x.untyped_storage().resize_(size)
    for call in (affine(), affine().interpret):
        with pytest.raises(tilec.ArgumentError, match=f"`X` needs 2,048 bytes of its storage, which has only {size:,}"):
            call(x, y)
    affine()(torch.ones(0, 64), y[:0])  # an empty tensor needs none


def test_a_null_address_is_refused():
    y = integers(4, 64)
    with pytest.raises(tilec.ArgumentError, match="`X` is not empty, but its address is null"):
        affine().tensor_maps(Array(0, (4, 64), (64, 1), F32, HOST, y.copy()), y)


def test_the_solver_never_misses_a_solution_and_seldom_makes_one_up():
    draw, made_up = random.Random(0).randint, 0
    for _ in range(300):
        rows = [{**{x: k for x in (1, 2, 3) if (k := draw(-7, 7))}, ONE: draw(-9, 9)} for _ in range(draw(2, 5))]
        rows += [{x: sign, ONE: 3} for x in (1, 2, 3) for sign in (1, -1)]
        points = ((1, *point) for point in itertools.product(range(-3, 4), repeat=3))
        holds = any(all(sum(k * point[x] for x, k in row.items()) >= 0 for row in rows) for point in points)
        assert may_hold(rows) or not holds, rows
        made_up += may_hold(rows) != holds
    assert made_up <= 3


def random_footprint(draw):
    rank = draw(0, 3)
    shape, strides = (tuple(draw(*limits) for _ in range(rank)) for limits in ((1, 4), (-9, 17)))
    return Footprint(1 << draw(0, 2), shape, strides)


def covered(footprint, address=0):
    starts = (np.dot(index, footprint.strides) * footprint.element_bytes for index in np.ndindex(footprint.shape))
    return [address + start + byte for start in starts for byte in range(footprint.element_bytes)]


def test_shared_elements_are_those_that_enumeration_finds():
    draw = random.Random(1).randint
    for _ in range(400):
        first, second, distance = random_footprint(draw), random_footprint(draw), draw(-40, 40)
        assert share_elements(first, second, distance) == bool({*covered(first)} & {*covered(second, distance)})
        assert overlaps_itself(first) == (len({*covered(first)}) < len(covered(first)))


INDICES = [
    lambda b, t, i: b * 8 + t * 4 + i,
    lambda b, t, i: t * 12 + b * 4 + i,
    lambda b, t, i: i * 6 + b * 2 + t,
    lambda b, t, i: 23 - (b * 8 + t * 4 + i),
    lambda b, t, i: (b + 1) % 3 * 8 + t * 4 + i,
    lambda b, t, i: b * 8 + (1 - t) * 4 + (i + 1) % 4,
    lambda b, t, i: (b * 8 + t * 4 + i) // 2,
    lambda b, t, i: T.min(b * 8 + t * 4 + i, 20),
    lambda b, t, i: b * 16 + t * 4 + i - 4,
]


@pytest.mark.parametrize("write", INDICES)
def test_races_are_those_that_enumeration_finds(write):
    points = list(itertools.product(range(3), range(2), range(4)))
    for read in INDICES:

        @T.prim_func
        def move(X: T.Tensor((24,), F32), Y: T.Tensor((24,), F32)):
            with T.Kernel(3, threads=32) as b:
                for t in T.serial(2):
                    for i in T.Parallel(4):
                        Y[write(b, t, i)] = X[read(b, t, i)]

        reads, writes = ([(p, int(at)) for p in points if 0 <= (at := index(*p)) < 24] for index in (read, write))
        for shift in (0, 4, -8, 23):
            met = [(p, q) for p, x in reads for q, y in writes if x == y + shift]
            races = any(p[0] != q[0] or (p[1] == q[1] and p[2] != q[2]) for p, q in met)
            race = find_race(move.program, *move.program.params, Placement((), 4 * shift, shift == 0), True)
            assert bool(race) == races, (INDICES.index(read), shift)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_any_overlap_gives_the_serial_result_or_is_refused(run, seed):
    draw = random.Random(seed).choice
    read = draw(INDICES)
    write, via = draw((read, read, *INDICES[:6])), draw(("shared", "fragment", None))
    write = write if write in INDICES[:6] else INDICES[0]  # the others store to one element twice
    rows = T.Tensor((24, 32), F32)

    @T.prim_func
    def move(X: rows, Y: rows):
        with T.Kernel(3, threads=64) as b:
            tile = T.alloc_shared((4, 32), F32) if via == "shared" else T.alloc_fragment((4, 32), F32)
            for t in T.Pipelined(2, num_stages=seed % 3):
                if via:
                    for i, j in T.Parallel(4, 32):
                        tile[i, j] = X[read(b, t, i), j]
                for i, j in T.Parallel(4, 32):
                    Y[write(b, t, i), j] = 1 + 2 * (tile[i, 31 - j] if via else X[read(b, t, i), j])

    kernel, accepted = tilec.compile(move), []
    for shift in (0, 4, 32, 4 * 32, 8 * 32, 23 * 32, 24 * 32):
        got, expected = integers(48 * 32), integers(48 * 32)
        pairs = [[whole[at : at + 24 * 32].reshape(24, 32) for at in (0, shift)] for whole in (got, expected)]
        with contextlib.suppress(tilec.ArgumentError):
            run(kernel, *pairs[0])
            kernel.interpret(*pairs[1])
            accepted.append(shift)
        assert_equal(got, expected)
    assert 24 * 32 in accepted and (read is not write or 0 in accepted)
