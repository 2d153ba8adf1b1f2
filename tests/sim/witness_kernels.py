"""Gluon and Triton kernels for sm_100a. Every descriptor and every address in tensor memory is Triton's own work."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell as bw


@gluon.constexpr_function
def over_rows(blocks):
    """The layout of a tile whose rows a pair of blocks shares out."""
    return [[1, 0]] * (blocks - 1)


@gluon.constexpr_function
def in_registers(bits, transposed, spread):
    if transposed:
        return gl.BlockedLayout([128 // bits, 1], [2, 16], [4, 1], [0, 1], spread)
    return gl.BlockedLayout([1, 128 // bits], [16, 2], [4, 1], [1, 0], spread)


@gluon.constexpr_function
def in_shared(shape, swizzle, bits, transposed, padded, spread):
    if swizzle:
        return gl.NVMMASharedLayout(swizzle, bits, 2, transposed, padded, spread)
    # Panels that are 16 bytes wide, one after another.
    (height, width), chunk = shape[:: -1 if transposed else 1], 128 // bits
    along, down = ([1 << bit for bit in range(extent.bit_length() - 1)] for extent in (width, height))
    bases = [[0, step] for step in along if step < chunk] + [[step, 0] for step in down]
    bases += [[0, step] for step in along if step >= chunk]
    return gl.SharedLinearLayout([basis[:: -1 if transposed else 1] for basis in bases])


@gluon.constexpr_function
def scales_in_shared(rows, columns, spread):
    """The order in which 32x128b.warpx4 takes scales: four of a row, then those of the rows 32, 64 and 96 below."""
    own_rows = rows // 2 if spread == [[1, 0]] else rows
    bases = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    bases += [[0, step] for step in (4, 8) if step < columns] + [[128, 0]] * (own_rows > 128)
    return gl.SharedLinearLayout(bases, [[own_rows * row, 0] for row, _ in spread])


@gluon.jit
def addresses(tile, ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr, TRANSPOSED: gl.constexpr = False):
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    return tile + (column * ROWS + row if TRANSPOSED else row * COLUMNS + column)


@gluon.jit
def to_shared(
    tile, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWIZZLE: gl.constexpr, MN: gl.constexpr, PADDED: gl.constexpr
):
    dtype: gl.constexpr = tile.dtype.element_ty
    spread: gl.constexpr = over_rows(gl.num_ctas())
    values = gl.load(addresses(tile, ROWS, COLUMNS, in_registers(dtype.primitive_bitwidth, MN, spread), MN))
    layout: gl.constexpr = in_shared([ROWS, COLUMNS], SWIZZLE, dtype.primitive_bitwidth, MN, PADDED, spread)
    shared = gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], layout, values)
    return shared


@gluon.jit
def publish():
    bw.fence_async_shared()
    if gl.num_ctas() == 2:
        bw.cluster.barrier()


@gluon.jit
def fill(target, tile, HOW: gl.constexpr, SWIZZLE: gl.constexpr = None):
    """Brings a tile into tensor memory, by tcgen05.cp or by the tcgen05.st of the shape `HOW`. Scales have no swizzle.

    It returns the buffers that must outlive the copy.
    """
    rows: gl.constexpr = target.shape[0]
    columns: gl.constexpr = target.shape[1]
    if HOW == "cp":
        if SWIZZLE is None:
            spread: gl.constexpr = target.layout.cga_layout
            values = gl.load(addresses(tile, rows, columns, gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0], spread)))
            source = gl.allocate_shared_memory(
                values.dtype, values.shape, scales_in_shared(rows, columns, spread), values
            )
        else:
            source = to_shared(tile, rows, columns, SWIZZLE, False, False)
        publish()
        bw.tcgen05_copy(source, target)
        return (source,)
    else:
        layout: gl.constexpr = target.get_reg_layout(instr_variant=HOW)
        target.store(gl.load(addresses(tile, rows, columns, layout)))
        return ()


@gluon.jit
def scales_for(tile, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPREAD: gl.constexpr):
    return bw.allocate_tensor_memory(tile.dtype.element_ty, [ROWS, COLUMNS], bw.TensorMemoryScalesLayout(SPREAD))


@gluon.constexpr_function
def in_tmem(rows, columns, stride, blocks, padded=False):
    return bw.TensorMemoryLayout((rows // blocks, columns << padded), stride, over_rows(blocks), blocks == 2, padded)


@gluon.constexpr_function
def in_every_block(blocks):
    return [[0, 0]] * (blocks - 1)


@gluon.jit
def product(
    a, b, a_scales, b_scales, c,
    M: gl.constexpr, N: gl.constexpr, A_DEPTH: gl.constexpr, B_DEPTH: gl.constexpr, SCALES: gl.constexpr,
    A_FORMAT: gl.constexpr, A_SWIZZLE: gl.constexpr, A_MN: gl.constexpr, A_PADDED: gl.constexpr, A_BY: gl.constexpr,
    B_FORMAT: gl.constexpr, B_SWIZZLE: gl.constexpr, B_MN: gl.constexpr, B_PADDED: gl.constexpr,
    SCALES_BY: gl.constexpr, C_BY: gl.constexpr, C_SWIZZLE: gl.constexpr, LOAD: gl.constexpr, COLUMNS: gl.constexpr,
):  # fmt: skip
    """c = a @ b.T, plus c if `C_BY` says how to bring that in. An instruction takes `COLUMNS` of N."""
    blocks: gl.constexpr = gl.num_ctas()
    dtype: gl.constexpr = c.dtype.element_ty
    sums = bw.allocate_tensor_memory(dtype, [M, N], in_tmem(M, COLUMNS, 32 // dtype.primitive_bitwidth, blocks))
    done = bw.mbarrier.allocate_mbarrier()
    bw.mbarrier.init(done, count=1)
    sources = ()
    if C_BY is not None:
        sources += fill(sums, c, C_BY, C_SWIZZLE)
    if A_BY is None:
        left = to_shared(a, M, A_DEPTH, A_SWIZZLE, A_MN, A_PADDED)
    else:
        left = bw.allocate_tensor_memory(a.dtype.element_ty, [M, A_DEPTH], in_tmem(M, A_DEPTH, 1, blocks, A_PADDED))
        sources += fill(left, a, A_BY, A_SWIZZLE)
    right = to_shared(b, N, B_DEPTH, B_SWIZZLE, B_MN, B_PADDED).permute((1, 0))
    if SCALES:
        of_a = scales_for(a_scales, M, SCALES, over_rows(blocks))
        of_b = scales_for(b_scales, N, SCALES, in_every_block(blocks))
        sources += fill(of_a, a_scales, SCALES_BY) + fill(of_b, b_scales, SCALES_BY)
    publish()
    if SCALES:
        bw.tcgen05_mma_scaled(
            left, right, sums, of_a, of_b, A_FORMAT, B_FORMAT, use_acc=C_BY is not None, mbarriers=[done]
        )
    else:
        bw.tcgen05_mma(left, right, sums, use_acc=C_BY is not None, mbarriers=[done])
    bw.mbarrier.wait(done, 0, deps=sources)
    layout: gl.constexpr = sums.get_reg_layout(instr_variant=LOAD)
    gl.store(addresses(c, M, N, layout), sums.load(layout))


@gluon.jit
def staged_product(a, b, c, steps, SPREAD: gl.constexpr, PAIRS: gl.constexpr, MULTICAST: gl.constexpr):
    """c = a @ b.T in a cluster, through two stages that TMA fills and that commits free."""
    m: gl.constexpr = a.block_type.shape[0]
    n: gl.constexpr = b.block_type.shape[0]
    depth: gl.constexpr = a.block_type.shape[1]
    lefts = gl.allocate_shared_memory(a.dtype, [2, m, depth], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [2, n, depth], b.layout)
    sums = bw.allocate_tensor_memory(gl.float32, [m, n], bw.TensorMemoryLayout((128, n), 1, SPREAD, PAIRS))
    full, empty = bw.mbarrier.allocate_mbarrier(2, PAIRS), bw.mbarrier.allocate_mbarrier(2)
    commits: gl.constexpr = bw.tcgen05_mma_barrier_count([lefts.index(0), rights.index(0)], MULTICAST, PAIRS)
    for stage in gl.static_range(2):
        bw.mbarrier.init(full.index(stage), count=1)
        bw.mbarrier.init(empty.index(stage), count=commits)
    for step in range(steps):
        left, right = lefts.index(step % 2), rights.index(step % 2)
        filled, freed = full.index(step % 2), empty.index(step % 2)
        bw.mbarrier.wait(freed, step // 2 % 2 ^ 1)
        bw.mbarrier.expect(filled, a.nbytes_per_cta + b.nbytes_per_cta)
        bw.tma.async_load(a, [0, step * depth], filled, left, multicast=MULTICAST)
        bw.tma.async_load(b, [0, step * depth], filled, right, multicast=MULTICAST)
        bw.mbarrier.wait(filled, step // 2 % 2)
        bw.tcgen05_mma(left, right.permute((1, 0)), sums, use_acc=step > 0, multicast=MULTICAST, mbarriers=[freed])
    bw.mbarrier.wait(empty.index((steps - 1) % 2), (steps - 1) // 2 % 2, deps=[lefts, rights])
    gl.store(addresses(c, m, n, sums.get_reg_layout()), sums.load())


@gluon.jit
def gathered_rows(source, numbers, out, column):
    """Triton reads the tile back by its own idea of where each row has landed."""
    width: gl.constexpr = source.block_type.shape[1]
    tile, landed = gl.allocate_shared_memory(source.dtype, [32, width], source.layout), bw.mbarrier.allocate_mbarrier()
    bw.mbarrier.init(landed, count=1)
    in_fours: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 4], [32, 1], [1, 4], [1, 0]))
    rows = gl.load(numbers + gl.arange(0, 32, in_fours))
    bw.mbarrier.expect(landed, 32 * width * 2)
    bw.tma.async_gather(source, rows, column, landed, tile)
    bw.mbarrier.wait(landed, 0)
    layout: gl.constexpr = in_registers(16, False, [])
    gl.store(addresses(out, 32, width, layout), tile.load(layout))


@gluon.jit
def _issue(left, right, sums, done):
    bw.tcgen05_mma(left, right, sums, use_acc=False, mbarriers=[done])


@gluon.jit
def _store_when_done(c, sums, done):
    bw.mbarrier.wait(done, 0)
    gl.store(addresses(c, 128, 64, sums.get_reg_layout()), sums.load())


@gluon.jit
def _store_both(c, upper, lower, upper_done, lower_done):
    _store_when_done(c, upper, upper_done)
    _store_when_done(c + 128 * 64, lower, lower_done)


@gluon.jit
def two_issuers(a, b, c):
    """Two warps each multiply 128 rows by the same B, and each commits its own MMAs."""
    top, bottom = to_shared(a, 128, 64, 128, False, False), to_shared(a + 128 * 64, 128, 64, 128, False, False)
    right = to_shared(b, 64, 64, 128, False, False).permute((1, 0))
    upper = bw.allocate_tensor_memory(gl.float32, [128, 64], in_tmem(128, 64, 1, 1))
    lower = bw.allocate_tensor_memory(gl.float32, [128, 64], in_tmem(128, 64, 1, 1))
    done = bw.mbarrier.allocate_mbarrier(2)
    for part in gl.static_range(2):
        bw.mbarrier.init(done.index(part), count=1)
    publish()
    gl.warp_specialize(
        [
            (_store_both, (c, upper, lower, done.index(0), done.index(1))),
            (_issue, (top, right, upper, done.index(0))),
            (_issue, (bottom, right, lower, done.index(1))),
        ],
        [1, 1],
        [24, 24],
    )


@gluon.jit
def row_maxima(values, maxima):
    """On sm_103a a load from tensor memory can reduce what it brings."""
    tile = bw.allocate_tensor_memory(gl.float32, [128, 32], in_tmem(128, 32, 1, 1))
    fill(tile, values, "32x32b")
    _, largest = tile.load_max(abs=True)
    gl.store(maxima + gl.arange(0, 128, largest.type.layout), largest)


@gluon.jit
def packed_products(values):
    at = values + gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    a, b, c = gl.load(at), gl.load(at + 256), gl.load(at + 512)
    gl.store(at, bw.fma2(bw.mul2(a, b), a, c))


@gluon.constexpr_function
def in_all_blocks(blocks):
    return [[0]] * (blocks - 1)


@gluon.jit
def cancelling(takers):
    """Each cluster of the grid gets the number of the one that has done its work."""
    answer = gl.allocate_shared_memory(
        gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0], in_all_blocks(gl.num_ctas()))
    )
    landed = bw.mbarrier.allocate_mbarrier()
    bw.mbarrier.init(landed, count=1)
    x, y, phase, goes_on = gl.program_id(0), gl.program_id(1), 0, gl.to_tensor(True)
    own = x + y * gl.num_programs(0)
    while goes_on:
        gl.atomic_add(takers + x + y * gl.num_programs(0), 1 + own, sem="relaxed")
        bw.mbarrier.expect(landed, 16)
        bw.clc.try_cancel(answer, landed)
        bw.mbarrier.wait(landed, phase)
        result = bw.clc.load_result(answer)
        goes_on, x, y, phase = result.is_canceled(), result.program_id(0), result.program_id(1), phase ^ 1


@triton.jit
def specialised_gemm(a, b, c, k):
    row, column = 128 * tl.program_id(0), 128 * tl.program_id(1)
    sums = tl.zeros((128, 128), tl.float32)
    for start in tl.range(0, k, 64, warp_specialize=True):
        sums = tl.dot(a.load([row, start]), b.load([start, column]), sums)
    c.store([row, column], sums)


@triton.jit
def scaled_gemm(a, b, a_scales, b_scales, c, k, FORMAT: tl.constexpr, PACKED: tl.constexpr, BLOCK: tl.constexpr):
    rows, bytes_, groups = tl.arange(0, 128)[:, None], tl.arange(0, 128 // PACKED), tl.arange(0, 128 // BLOCK)
    sums = tl.zeros((128, 128), tl.float32)
    for start in range(0, k, 128):
        at, scales_at = (rows * k + start) // PACKED + bytes_, (rows * k + start) // BLOCK + groups
        left, right = tl.load(a + at), tl.load(b + at)
        sums = tl.dot_scaled(
            left, tl.load(a_scales + scales_at), FORMAT, right.T, tl.load(b_scales + scales_at), FORMAT, sums
        )
    tl.store(c + rows * 128 + tl.arange(0, 128), sums)
