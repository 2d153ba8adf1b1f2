"""tcgen05 against CuTe's descriptors and layouts, and the forms that no other compiler emits against PTX's rules."""

import ml_dtypes
import numpy as np
import pytest

from tests.sim.support import aligned, small_integers, vectors
from tilec import sim
from tilec.sim import descriptors, tmem_layouts
from tilec.sim.instructions.tensor_core import operand_chunks

pytestmark = pytest.mark.filterwarnings("error")

SHARED_BYTES, B_START = 32768, 16384
A_COLUMN, SCALE_COLUMNS = 256, (288, 320)
DTYPES = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "s32": np.int32,
    "u8": np.uint8, "s8": np.int8, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn, "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu, "ue4m3": ml_dtypes.float8_e4m3fn,
}  # fmt: skip
DEPTHS = {"f16": 16, "tf32": 8, "mxf4": 64, "mxf4nvf4": 64}
F16_128_BY_16 = 0x08040010


def cases(name, **wanted):
    chosen = [case for case in vectors(name) if all(case[key] in values for key, values in wanted.items())]
    return pytest.mark.parametrize("case", chosen)


def execute(text, shared, tmem):
    """Runs `text` in one thread. Each block starts with its row of `shared` and its (lane, column) cells of `tmem`."""
    blocks, registers = len(tmem), "{r0, r1, r2, r3, r4, r5, r6, r7}"
    group, meet = f"cta_group::{blocks}", "barrier.cluster.arrive; barrier.cluster.wait;"
    meet = f"tcgen05.fence::before_thread_sync; {meet} tcgen05.fence::after_thread_sync;"

    def for_all_columns(label, body):
        return f"""mov.u32 cell, lanes; mov.u64 at, row;
          {label}: {body} add.u32 cell, cell, 8; add.u64 at, at, 32;
          sub.u32 i, cell, lanes; setp.lt.u32 p, i, 352; @p bra {label};"""

    ptx = f"""
    .extern .shared .align 1024 .b8 smem[];
    .entry timer(.param .u64 image, .param .u64 cells) {{
      .reg .b32 r<8>, t, rank, i, lanes, cell, bar; .reg .b64 at, row; .reg .pred p, first;
      mov.u32 t, %tid.x; mov.u32 rank, %cluster_ctarank; mov.u32 bar, smem+{SHARED_BYTES}; setp.eq.u32 first, t, 0;
      setp.lt.u32 p, t, 32; @p tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [bar+8], 512;
      ld.param.u64 at, [image]; mad.wide.u32 at, rank, {SHARED_BYTES}, at;
      @first mbarrier.init.shared.b64 [bar], 1;
      @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], {SHARED_BYTES};
      @first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [smem], [at], {SHARED_BYTES}, [bar];
      @first mbarrier.try_wait.parity.shared.b64 p, [bar], 0;
      and.b32 lanes, t, 96; shl.b32 lanes, lanes, 16;
      ld.param.u64 row, [cells]; mad.lo.u32 i, rank, 128, t; mad.wide.u32 row, i, 2048, row;
      {meet}
      {for_all_columns("FILL", f"ld.global.v8.b32 {registers}, [at]; tcgen05.st.32x32b.x8.b32 [cell], {registers};")}
      tcgen05.wait::st; {meet}
      or.b32 i, t, rank; setp.ne.u32 p, i, 0; @p bra WAIT;
      {text};
      tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [bar], {2 * blocks - 1};
      WAIT: mbarrier.try_wait.parity.shared.b64 p, [bar], 1; {meet}
      {for_all_columns("DUMP", f"tcgen05.ld.32x32b.x8.b32 {registers}, [cell]; tcgen05.wait::ld; st.global.v8.b32 [at], {registers};")}
      {meet} setp.lt.u32 p, t, 32; @p tcgen05.dealloc.{group}.sync.aligned.b32 0, 512;
    }}"""  # noqa: E501
    sim.run_ptx(ptx, [shared, tmem], grid=blocks, cluster=blocks, block=128, shared_bytes=SHARED_BYTES + 16)


def memories(blocks=1):
    tmem = aligned(blocks * 128 * 2048).view(np.uint32).reshape(blocks, 128, 512)
    return aligned(blocks * SHARED_BYTES).reshape(blocks, -1), tmem


def descriptor(start, leading=128, stride=256, swizzle=0):
    return (1024 + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | swizzle << 61


def place(shared, start, values, kind, mn_major=False):
    """Writes each block's share of an (mn, k) operand in the plainest layout that it has, and gives its descriptor."""
    codes = values.astype(DTYPES[kind]).view(np.uint8).reshape(len(shared), len(values) // len(shared), -1)
    if kind in ("e2m1", "e2m3", "e3m2"):
        bits = np.unpackbits(codes[..., None], axis=-1, count=4 if kind == "e2m1" else 6, bitorder="little")
        packed = np.packbits(bits.reshape(*codes.shape[:2], 2, -1), axis=-1, bitorder="little")
        codes = np.pad(packed, [(0, 0)] * 3 + [(0, 16 - packed.shape[-1])], constant_values=0xA5).reshape(
            len(shared), -1, 32
        )
    size = np.dtype(DTYPES[kind]).itemsize
    row, byte = np.mgrid[: codes.shape[1], :32]
    k, along = byte // size, row * size + byte % size
    if not mn_major:
        offsets, fields = row // 8 * 256 + byte // 16 * 128 + row % 8 * 16 + byte % 16, ()
    elif size < 4:
        offsets, fields = along // 16 * 512 + k * 16 + along % 16, (128, 512)
    else:
        offsets, fields = along // 128 * 1024 + k * 128 + (along % 128 ^ k % 4 * 32), (1024, 512, 1)
    shared[:, start + offsets] = codes
    return descriptor(start, *fields)


def cells_of(case):
    addresses = np.add.outer(case["row_addr"], case["col_addr"])
    return addresses >> 16, addresses & 0xFFFF


def sums_in(cells, kind):
    return cells.astype(np.uint16).view(np.float16) if kind == "f16" else cells.view(DTYPES[kind])


@cases("tcgen05_smem")
def test_shared_descriptors_address_what_cute_does(case):
    size, mn_major, rows = case["elem_bytes"], case["major"] == "MN", case["inst_mn"]
    for step, mn, k, address in case["points"]:
        *fields, base_offset, swizzle = descriptors.decode_shared(int(case["steps"][step][2], 16), size, mn_major)
        chunks = operand_chunks(*fields, swizzle.span, base_offset, range(rows), mn_major, size, swizzle.atom)
        chunk, byte = divmod((k * rows + mn) * size if mn_major else 32 * mn + k * size, 16)
        assert chunks.origin + chunks.offsets[chunk] + byte == address


@cases("tcgen05_ldst")
def test_loads_and_stores_reach_the_cells_that_cute_does(case):
    count, half = len(case["reg_addr"]), case.get("half_offset", 0)
    assert count == case["num"] * tmem_layouts.MOVE_SHAPES[case["shape"]].registers
    lanes, columns = tmem_layouts.register_cells(case["shape"], count, case["pack16"], half)
    np.testing.assert_array_equal(lanes << 16 | columns, np.add.outer(case["reg_addr"], case["thread_addr"]))


@cases("tcgen05_tmem", operand=["SFA", "SFB"])
def test_scales_lie_where_cute_has_them(case):
    lanes, columns = tmem_layouts.scale_cells(case["mn"])
    np.testing.assert_array_equal(lanes << 16 | columns, case["row_addr"])


@cases("tcgen05_idesc")
def test_an_mma_does_what_cutes_instruction_descriptor_says(case):
    m, n, k, blocks = case["m"], case["n"], DEPTHS.get(case["kind"], 32), 1 + (case["m"] == 256)
    (shared, tmem), operands, factors, rest = memories(blocks), [], [], ""
    for seed, (name, rows, start) in enumerate([("a", m, 0), ("b", n, B_START)]):
        values = small_integers(seed, (rows, k), np.float64)
        values = values % 256 if case[name] == "u8" else values
        operands.append(place(shared, start, values, case[name], case[f"{name}_mn_major"]))
        factors.append(-values if case[f"negate_{name}"] else values)
        if "scale" in case:
            block, first = 16 if case["scale"] == "ue4m3" else 32, case[f"sf{name}_id"]
            scales = 2.0 ** np.random.default_rng(seed).integers(-1, 3, (rows, 4))
            words = scales.astype(DTYPES[case["scale"]]).view(np.uint32).reshape(blocks if name == "a" else 1, -1, 32)
            tmem[..., SCALE_COLUMNS[seed] :][..., : words.shape[1]] = np.tile(words.swapaxes(1, 2), (1, 4, 1))
            factors[-1] = factors[-1] * scales[:, first : first + k // block].repeat(block, axis=1)
            rest += f"[{SCALE_COLUMNS[seed]}], "
    opcode = f"tcgen05.mma.cta_group::{blocks}.kind::{case['kind']}{f'.block_scale.block{block}' if rest else ''}"
    execute(f"{opcode} [0], {operands[0]}, {operands[1]}, {case['idesc']}, {rest} 0", shared, tmem)
    used = tmem.reshape(8 * blocks, 16, 512)[:: 2 if m == 64 else 1].reshape(m, 512)[:, :n]
    np.testing.assert_array_equal(sums_in(used, case["d"]), factors[0] @ factors[1].T)


@cases("tcgen05_tmem", operand=["D"])
def test_the_accumulator_lies_where_cute_has_it(case):
    m, n, blocks, kind = case["m"], case["cols"], case["cta_group"], f"f{case['bits']}"
    (shared, tmem), a, b = memories(blocks), small_integers(0, (m, 16), "f8"), small_integers(1, (n, 16), "f8")
    operands = (
        f"{place(shared, 0, a, 'f16')}, {place(shared, B_START, b, 'f16')}, {(kind == 'f32') << 4 | n << 14 | m << 20}"
    )
    execute(f"tcgen05.mma{'.ws' * case['ws']}.cta_group::{blocks}.kind::f16 [0], {operands}, 0", shared, tmem)
    np.testing.assert_array_equal(sums_in(tmem[:, *cells_of(case)].reshape(m, n), kind), a @ b.T)


@cases("tcgen05_tmem", operand=["A"])
def test_a_is_read_from_where_cute_has_it(case):
    m, k, blocks = case["m"], case["cols"], case["cta_group"]
    kind, element, types = {8: ("f8f6f4", "e4m3", 0x10), 16: ("f16", "f16", 0x10), 32: ("tf32", "tf32", 0x910)}[
        case["bits"]
    ]
    (shared, tmem), a, b = memories(blocks), small_integers(0, (m, k), "f8"), small_integers(1, (32, k), "f8")
    (lanes, columns), codes = cells_of(case), a.astype(DTYPES[element]).view(f"u{case['bits'] // 8}").astype(np.uint32)
    for cells, own in zip(tmem, np.split(codes, blocks), strict=True):
        shifted = np.tile(own, (len(lanes) // len(own), 1)) << np.uint32(case.get("col_bit", 0))
        np.bitwise_or.at(cells, (lanes, A_COLUMN + columns), shifted)
    operands = f"[{A_COLUMN}], {place(shared, B_START, b, element)}, {types | 32 << 14 | m << 20}"
    execute(f"tcgen05.mma.cta_group::{blocks}.kind::{kind} [0], {operands}, 0", shared, tmem)
    wanted = {"operand": "D", "m": m, "cta_group": blocks, "cols": 32}
    (sums,) = (other for other in vectors("tcgen05_tmem") if wanted.items() <= other.items())
    np.testing.assert_array_equal(tmem[:, *cells_of(sums)].reshape(m, 32).view(np.float32), a @ b.T)


def test_disabled_lanes_keep_their_sums_and_the_others_scale_them():
    (shared, tmem), a, b = memories(), small_integers(0, (128, 16), "f8"), small_integers(1, (16, 16), "f8")
    tmem[...] = np.float32(12).view(np.uint32)
    operands = f"{place(shared, 0, a, 'f16')}, {place(shared, B_START, b, 'f16')}, {F16_128_BY_16}"
    execute(f"tcgen05.mma.cta_group::1.kind::f16 [0], {operands}, {{2, 0, 0, 0x80000000}}, 1, 2", shared, tmem)
    expected = a @ b.T + 3
    expected[[1, 127]] = 12
    np.testing.assert_array_equal(tmem[0, :, :16].view(np.float32), expected)


@pytest.mark.parametrize(("saturate", "expected"), [(0, -(2**31) + 31), (1, 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(saturate, expected):
    shared, tmem = memories()
    shared[...], tmem[...] = 1, 2**31 - 1
    operands = f"{descriptor(0)}, {descriptor(0)}, {0x08040020 | saturate << 3}"
    execute(f"tcgen05.mma.cta_group::1.kind::i8 [0], {operands}, 1", shared, tmem)
    np.testing.assert_array_equal(tmem[0, :, :16].view(np.int32), expected)


@pytest.mark.parametrize(
    ("shape", "quarters"),
    [("128x128b", [0, 1, 2, 3]), ("64x128b.warpx2::02_13", [0, 1, 0, 1]), ("64x128b.warpx2::01_23", [0, 0, 1, 1])],
)
def test_a_copy_gives_each_warp_its_rows(shape, quarters):
    shared, tmem = memories()
    shared.view(np.uint32)[0] = np.arange(SHARED_BYTES // 4)
    execute(f"tcgen05.cp.cta_group::1.{shape} [8], {descriptor(0, stride=128)}", shared, tmem)
    np.testing.assert_array_equal(tmem[0, :, 8:12].reshape(4, -1), np.arange(512).reshape(4, -1)[quarters])
    assert not tmem[0, :, 12:].any()


def test_tma_writes_the_swizzle_of_32_byte_atoms():
    source, image = aligned(2048).view(np.uint32), aligned(2048).view(np.uint32)
    source[:] = np.arange(512)
    ptx = """
    .extern .shared .align 1024 .b8 smem[];
    .entry k(.param .align 64 .b8 map[128], .param .u64 image) {
      .reg .b64 at; .reg .pred p;
      cvta.param.u64 at, map;
      mbarrier.init.shared.b64 [smem+2048], 1; mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 2048;
      cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [smem], [at, {0, 0}], [smem+2048];
      mbarrier.try_wait.parity.shared.b64 p, [smem+2048], 0;
      ld.param.u64 at, [image]; cp.async.bulk.global.shared::cta.bulk_group [at], [smem], 2048;
      cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    }"""
    tensor_map = sim.TensorMap(source, 7, (32, 16), (128,), (32, 16), swizzle=4)
    sim.run_ptx(ptx, [tensor_map, image], grid=1, block=1, shared_bytes=2056)
    np.testing.assert_array_equal(image, source ^ source // 32 % 4 * 8)


SCALED = ".block_scale.block32"


@pytest.mark.parametrize(
    ("kind", "shared_bits", "bits", "words"),
    [
        ("f16", 1 << 46, F16_128_BY_16, "bits 46-48 must hold 1"),
        ("f16", 1 << 14, F16_128_BY_16, "bit 14 is reserved"),
        ("f16", 1 << 55, F16_128_BY_16, "bit 55 is reserved"),
        *(("f16", code << 61, F16_128_BY_16, f"no swizzle has the code {code}") for code in (3, 5, 7)),
        ("f16", 1 << 61, F16_128_BY_16, "32-byte atoms"),
        ("tf32", 0, 0x08048910, "32-byte atoms"),
        ("f16", 0, 0xFFFFFFFF, "bit 29 is reserved"),
        ("f16", 0, F16_128_BY_16 | 1 << 2, "sparse"),
        ("f16", 0, F16_128_BY_16 | 1 << 3, "saturates"),
        ("f16", 0, F16_128_BY_16 | 1 << 30, "has a shift"),
        ("f16", 0, F16_128_BY_16 | 1 << 5, "no type of code 3 for D"),
        ("f16", 0, F16_128_BY_16 | 1 << 7, "cannot be mixed"),
        ("f16", 0, 0x08040480, "bf16 needs an f32 accumulator"),
        ("tf32", 0, F16_128_BY_16, "no type of code 0 for A"),
        ("f16", 0, 0x10040010, "M is 256, and this instruction takes 64 or 128"),
        ("f16", 0, 0x08000010, "N is 0"),
        ("f16", 0, 0x08420010, "N is 264"),
        ("i8", 0, 0x080A0020, "N is 40"),
        ("i8", 0, 0x08042020, "cannot negate"),
        ("f8f6f4", 0, 0x08070010, "N is 24"),
        ("f8f6f4", 0, 0x08048290, "e2m1 cannot be MN-major"),
        ("mxf8f6f4" + SCALED, 0, 0x04840000, "M is 64"),
        ("mxf8f6f4" + SCALED, 0, 0x08040000, "takes no ue4m3 scales"),
        ("mxf4" + SCALED, 0, 0x28840480, "2 scales cannot begin at byte 1"),
    ],
)
def test_an_undefined_descriptor_is_reported(kind, shared_bits, bits, words):
    operands = f"{descriptor(0) ^ shared_bits}, {descriptor(0)}, {bits}{', [288], [320]' * ('scale' in kind)}"
    with pytest.raises(sim.ProtocolError, match=f"the hardware does not define .*{words}"):
        execute(f"tcgen05.mma.cta_group::1.kind::{kind} [0], {operands}, 0", *memories())


@pytest.mark.parametrize(
    ("operands", "error", "words"),
    [
        (
            f"[0], {descriptor(SHARED_BYTES - 256)}, TILE, {F16_128_BY_16}",
            sim.AccessError,
            "descriptor .* of A touches",
        ),
        (f"[504], TILE, TILE, {F16_128_BY_16}", sim.AccessError, "columns 504-519"),
        (f"[0x100000], TILE, TILE, {F16_128_BY_16}", sim.AccessError, "M = 128 cannot begin at lane 16"),
        ("[0x100000], [256], TILE, 0x04040010", sim.AccessError, "A must begin at lane 16"),
        (f"[0], [256], TILE, {F16_128_BY_16 | 1 << 15}", sim.ProtocolError, "cannot be MN-major"),
        (f"[0], [8], TILE, {F16_128_BY_16}", sim.ProtocolError, "overwrites its own"),
    ],
)
def test_a_misplaced_operand_is_reported(operands, error, words):
    with pytest.raises(error, match=words):
        execute(f"tcgen05.mma.cta_group::1.kind::f16 {operands.replace('TILE', str(descriptor(0)))}, 0", *memories())


def test_scales_must_be_repeated_for_each_warp():
    shared, tmem = memories()
    tmem[0, :32] = 127
    operands = f"{descriptor(0)}, {descriptor(0)}, 0x08840000, [288], [320]"
    with pytest.raises(sim.ProtocolError, match="same in all four groups"):
        execute(f"tcgen05.mma.cta_group::1.kind::mxf8f6f4{SCALED} [0], {operands}, 0", shared, tmem)
