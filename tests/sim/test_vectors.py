"""The simulator repeats what an H200 did."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from tests.sim.support import aligned, run, small_integers, vectors
from tilec import sim
from tilec.errors import ArgumentError

DTYPES = {
    **{"f16": np.float16, "bf16": bfloat16, "tf32": np.float32, "f32": np.float32, "f64": np.float64},
    **{"s8": np.int8, "u8": np.uint8, "s32": np.int32, "e4m3": float8_e4m3fn, "e5m2": float8_e5m2},
}
SHARED_START = 1024


def cases(name):
    return pytest.mark.parametrize("case", vectors(name), ids=lambda case: case.get("name", name))


def registers(first, count):
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def bound(constraint, array, count):
    return ", ".join(f'"{constraint}"({array}[TID * {count} + {i}])' for i in range(count))


def places(layout):
    return np.add.outer(layout["thread"], layout["element"])


# Tensor maps and TMA


def tensor_map(array, fields, offset=0):
    fields = {name: value for name, value in fields.items() if name not in ("address", "rank")}
    return sim.TensorMap(array, offset=offset, **fields)


@cases("tensor_map")
def test_tensor_map_has_the_drivers_verdict_and_bytes(case):
    fields, array = dict(case["map"]), np.zeros(1, np.uint8)
    rank = fields.get("rank", len(fields["dims"]))
    for name, length in [("dims", rank), ("box", rank), ("strides", max(rank - 1, 0))]:
        fields[name] = (fields[name] + [16] * rank)[:length]
    offset = fields.get("address", 0x7F1234560000) - array.ctypes.data
    if case["ok"]:
        assert bytes(tensor_map(array, fields, offset)) == bytes.fromhex(case["bytes"]).ljust(128, b"\0")
    else:
        with pytest.raises(ArgumentError, match="would refuse"):
            hopper = ".target sm_90a\n.entry k(.param .align 64 .b8 map[128]) {}"
            sim.run_ptx(hopper, [tensor_map(array, fields, offset)], grid=1, block=1)


TMA_BYTES = 8192
TMA = f"constexpr int BYTES = {TMA_BYTES};" + "".join(
    f"""
KERNEL load{rank}(MAP map, const int* at, u32 to, u32 expected, uint4* image, int* completed) {{
  for (int i = 0; i < BYTES / 16; i += 32) view<uint4>()[i + TID] = image[i + TID];
  const u32 bar = shared(BYTES);
  proxy_fence();
  __syncwarp();
  if (TID == 0) {{
    bar_init(bar, 1);
    bar_expect(bar, expected);
    asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "[%0], [%1, {registers(3, rank)}], [%2];"
                 :: "r"(to), "l"(&map), "r"(bar), {", ".join(f'"r"(at[{i}])' for i in range(rank))} : "memory");
    for (int i = 0; i < 8; ++i) *completed = bar_test(bar, 0);
  }}
  __syncwarp();
  for (int i = 0; i < BYTES / 16; i += 32) image[i + TID] = view<uint4>()[i + TID];
}}"""
    for rank in range(1, 6)
)
TMA += "".join(
    f"""
KERNEL tma_{op}(MAP map, int x, int y, u32 from, const uint4* image) {{
  for (int i = 0; i < BYTES / 16; i += 32) view<uint4>()[i + TID] = image[i + TID];
  proxy_fence();
  __syncwarp();
  if (TID == 0) asm volatile("{opcode} [%0, {{%1, %2}}], [%3]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                             :: "l"(&map), "r"(x), "r"(y), "r"(from) : "memory");
}}"""
    for op, opcode in {
        "store": "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group",
        **{
            op: f"cp.reduce.async.bulk.tensor.2d.global.shared::cta.{op}.tile.bulk_group"
            for op in ("add", "min", "max")
        },
    }.items()
)


def counting(nbytes):
    data = aligned(nbytes)
    data.view(np.uint16)[:] = np.arange(1, nbytes // 2 + 1)
    return data


def from_hex(text, nbytes):
    data = aligned(nbytes)
    data[: len(text) // 2] = list(bytes.fromhex(text))
    return data


def expected_image(entries, source, nbytes, first=0):
    image = aligned(nbytes, 0xAB).reshape(-1, 16)
    for chunk, entry in zip(image, entries, strict=False):
        if isinstance(entry, str):
            chunk[:] = list(bytes.fromhex(entry))
        elif entry != -1:
            chunk[:] = 0 if entry == -2 else source[entry - first :][:16]
    return image.ravel()


@cases("tma_load")
def test_tma_load(case):
    source = from_hex(case["global"], 1024) if "global" in case else counting(32768)
    image, completed = aligned(TMA_BYTES, 0xAB), np.zeros(1, np.int32)
    args = [tensor_map(source, case["map"], case["base"]), np.array(case["coords"], np.int32), case["smem"]]
    args += [case["expect_tx"], image, completed]
    # A barrier that expects the wrong count orders nothing, so those cases race on purpose.
    checks = not case["name"].startswith("expect")
    run(TMA, f"load{len(case['coords'])}", *args, shared_bytes=TMA_BYTES + 8, checks=checks)
    np.testing.assert_array_equal(image, expected_image(case["image"], source, TMA_BYTES))
    # With too few bytes expected, the card ended the phase part-way through the box. Here a box lands at once.
    assert completed[0] == (case["completed"] and case["name"] != "expect too few")


@cases("tma_store")
def test_tma_store(case):
    if case["op"] == "store":
        source, target = counting(TMA_BYTES), aligned(4096, 0xAB)
        expected = expected_image(case["image"], source, 4096, SHARED_START)
    else:
        source, target = from_hex(case["smem_bytes"], TMA_BYTES), from_hex(case["before"], 4096)
        expected = from_hex(case["after"], 4096)
    args = [tensor_map(target, case["map"]), *case["coords"], case["smem"], source]
    run(TMA, f"tma_{case['op']}", *args, shared_bytes=TMA_BYTES)
    np.testing.assert_array_equal(target, expected)


# mbarriers

BARRIER_STEPS = {
    "init": "mbarrier.init.shared.b64",
    "arrive": "mbarrier.arrive.shared.b64 _,",
    "arrive_drop": "mbarrier.arrive_drop.shared.b64 _,",
    "arrive.expect_tx": "mbarrier.arrive.expect_tx.shared.b64 _,",
    "expect_tx": "mbarrier.expect_tx.shared.b64",
    "complete_tx": "mbarrier.complete_tx.shared.b64",
}
BARRIER = """
KERNEL steps(const int2* steps, int count, int2* passes) {
  for (int i = 0; i < count; ++i) {
    switch (steps[i].x) { CASES }
    passes[i] = {bar_test(shared(0), 0), bar_test(shared(0), 1)};
  }
}""".replace(
    "CASES",
    "".join(
        f'case {number}: asm volatile("{opcode} [%0], %1;" :: "r"(shared(0)), "r"(steps[i].y)); break;\n'
        for number, opcode in enumerate(BARRIER_STEPS.values())
    ),
)


@cases("mbarrier")
def test_mbarrier(case):
    steps = np.array([(list(BARRIER_STEPS).index(name), operand) for name, operand, *_ in case["steps"]], np.int32)
    passes = np.full_like(steps, -1)
    run(BARRIER, "steps", steps, len(steps), passes, block=1, shared_bytes=8)
    assert passes.tolist() == [step[2:] for step in case["steps"]]


# ldmatrix, stmatrix and mma.sync


def matrix_kernel(case):
    name, n = f"{case['op']}{case['num']}{case['trans']:d}", case["num"]
    opcode = f"{case['op']}.sync.aligned.m8n8.x{n}{'.trans' * case['trans']}.shared.b16"
    if case["op"] == "ldmatrix":
        move = f'"{opcode} {registers(0, n)}, [%{n}];" : {bound("=r", "held", n)} : "r"(shared(rows[TID]))'
    else:
        move = f'"{opcode} [%{n}], {registers(0, n)};" :: {bound("r", "held", n)}, "r"(shared(rows[TID]))'
    return name, (
        f"KERNEL {name}(const u32* rows, u32* held, u32* image) {{"
        "  for (int i = TID; i < 512; i += 32) view<u32>()[i] = image[i];"
        f' __syncwarp(); asm volatile({move} : "memory"); __syncwarp();'
        "  for (int i = TID; i < 512; i += 32) image[i] = view<u32>()[i]; }\n"
    )


@cases("ldmatrix")
def test_ldmatrix_and_stmatrix(case):
    source = "".join(dict(map(matrix_kernel, vectors("ldmatrix"))).values())
    image, held = np.arange(1024, dtype=np.uint16), np.arange(5000, 5000 + 64 * case["num"], dtype=np.uint16)
    elements, expected_image = np.array(case["element_addr"]) // 2, image.copy()
    if case["op"] == "stmatrix":
        expected_image[elements] = held
    run(source, matrix_kernel(case)[0], np.array(case["lane_addr"], np.uint32), held, image, shared_bytes=2048)
    np.testing.assert_array_equal(image, expected_image)
    np.testing.assert_array_equal(held, expected_image[elements])


def mma_kernel(case):
    (m, n, k), kind, acc = case["shape"], case["type"], case["acc"]
    name, (word, constraint, size) = (
        f"mma_{m}_{k}_{kind}_{acc}",
        ("double", "d", 8) if kind == "f64" else ("u32", "r", 4),
    )
    a, b, d = (
        len(case[x]) // 32 * np.dtype(DTYPES[t]).itemsize // size for x, t in [("a", kind), ("b", kind), ("d", acc)]
    )
    return name, (
        f"KERNEL {name}(const {word}* a, const {word}* b, {word}* d) {{"
        f'asm("mma.sync.aligned.m{m}n{n}k{k}.row.col.{acc}.{kind}.{kind}.{acc}'
        f' {registers(0, d)}, {registers(d, a)}, {registers(d + a, b)}, {registers(0, d)};"'
        f": {bound('+' + constraint, 'd', d)} : {bound(constraint, 'a', a)}, {bound(constraint, 'b', b)}); }}\n"
    )


def run_mma(case, a, b, c):
    source = "".join(dict(map(mma_kernel, vectors("mma_sync"))).values())
    a, b = (np.array(x, np.float64).astype(DTYPES[case["type"]]) for x in (a, b))
    d = np.array(c, DTYPES[case["acc"]])
    run(source, mma_kernel(case)[0], a, b, d)
    return d


@cases("mma_sync")
def test_mma_sync(case):
    np.testing.assert_array_equal(run_mma(case, case["a"], case["b"], case["c"]), case["d"])


def test_mma_sync_cuts_tf32_operands_and_the_sum():
    (case,) = [case for case in vectors("mma_sync") if case["type"] == "tf32"]
    a, b, c = np.zeros((16, 8)), np.eye(8), np.zeros((16, 8))
    a[0, :3], c[0, :3] = [1 + 2**-10 - 2**-20, 1.5, -1.5], [0, 2**23, -(2**23)]
    d = np.zeros(128)
    d[places(case["d_map"])] = run_mma(
        case, *(x.ravel()[places(case[f"{name}_map"])] for x, name in zip((a, b, c), "abd", strict=True))
    )
    assert d[:3].tolist() == [1, 2**23 + 1, -(2**23) - 1]


# wgmma

WGMMA_BYTES = 96 * 1024
PLAIN_START = WGMMA_BYTES  # of an unswizzled K-major tile with rows of 32 bytes, 8 rows to 256 bytes
PLAIN_DESCRIPTOR = PLAIN_START >> 4 | 128 >> 4 << 16 | 256 >> 4 << 32


def wgmma_kernel(kind, acc, n, a_in_registers, transposed="", scale=1):
    count, k = n // 4 if acc == "f16" else n // 2, 32 // np.dtype(DTYPES[kind]).itemsize
    tail = "" if kind == "s8" else f", {scale}, 1"
    if k == 16:
        tail += f", {transposed == 'A':d}" * (not a_in_registers) + f", {transposed == 'B':d}"
    a = registers(count + 2, 4) if a_in_registers else f"%{count}"
    name = f"wgmma_{kind}_{acc}_{n}_{a_in_registers:d}{transposed}_{scale + 1}"
    return name, (
        f"KERNEL {name}(const uint4* image, u64 a_tile, u64 b_tile, const u32* a, u32* d) {{"
        f"  for (int i = TID; i < {WGMMA_BYTES // 16 + 128}; i += 128) view<uint4>()[i] = image[i];"
        "  proxy_fence(); __syncthreads();"
        f' asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n{n}k{k}.{acc}.{kind}.{kind}'
        f"   {registers(0, count)}, {a}, %{count + 1}, 1{tail};"
        '    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"'
        f'   : {bound("+r", "d", count)} : "l"(a_tile), "l"(b_tile), {bound("r", "a", 4)} : "memory"); }}\n'
    )


def smem_form(case):
    n, acc = case["mn"] if case["operand"] == "B" else 8, "s32" if case["type"] == "s8" else "f32"
    return case["type"], acc, n, case["operand"] == "B", case["operand"] * (case["major"] == "MN")


OTHER_FORMS = [("bf16", "f32", 16, True, "", -1), ("f16", "f16", 24, True), ("e5m2", "f16", 32, True)]
OTHER_FORMS += [("tf32", "f32", 8, True), ("e4m3", "f32", 32, True), ("s8", "s32", 32, True)]


def fragment(operand, columns, size=4):
    """Where a warpgroup's elements lie, from the measured map. D repeats every 8 columns."""
    case = next(
        case
        for case in vectors("wgmma_fragments")
        if case["operand"] == operand and (operand == "D" or case["cols"] * size == 32)
    )
    if operand == "A":
        return places(case)
    rows, within = np.divmod(places(case)[:, :4], case["cols"])
    return np.hstack([rows * columns + within + first for first in range(0, columns, 8)])


def test_the_accumulators_map_repeats_as_measured():
    for case in vectors("wgmma_fragments"):
        if case["operand"] == "D":
            np.testing.assert_array_equal(fragment("D", case["cols"]), places(case))


def check_wgmma(form, case=None):
    kind, acc, n, a_in_registers, *rest = form
    dtype = np.dtype(DTYPES[kind])
    image = small_integers(n, (WGMMA_BYTES + 2048) // dtype.itemsize, dtype)

    def matrix(chunks, mn_major=False):
        values = image.reshape(-1, 16 // dtype.itemsize)[(np.array(chunks) - SHARED_START) // 16].astype(np.float64)
        return values.reshape(16, -1).T if mn_major else values.reshape(len(chunks) // 2, -1)

    a = small_integers(1, (64, 32 // dtype.itemsize), dtype)
    held = a.ravel()[fragment("A", 0, dtype.itemsize)]
    tiles = {"A": PLAIN_DESCRIPTOR, "B": PLAIN_DESCRIPTOR}
    values = {"A": a.astype(np.float64)}
    if not case or case["operand"] == "A":
        values["B"] = matrix(
            [PLAIN_START + row // 8 * 256 + row % 8 * 16 + half for row in range(n) for half in (0, 128)]
        )
    if case:
        tiles[case["operand"]] = int(case["desc"], 16)
        values[case["operand"]] = matrix(case["chunks"], case["major"] == "MN")
    c = small_integers(2, (64, n), DTYPES[acc])
    d = c.ravel()[fragment("D", n)]
    forms = [*map(smem_form, vectors("wgmma_smem")), *OTHER_FORMS]
    source = "".join(dict(wgmma_kernel(*form) for form in forms).values())
    args = [image, tiles["A"], tiles["B"], held, d]
    run(source, wgmma_kernel(*form)[0], *args, block=128, shared_bytes=WGMMA_BYTES + 2048)
    expected = (rest[1] if rest[1:] else 1) * values["A"] @ values["B"].T + c
    np.testing.assert_array_equal(d, expected.ravel()[fragment("D", n)])


@cases("wgmma_smem")
def test_wgmma_reads_what_its_descriptor_says(case):
    check_wgmma(smem_form(case), case)


@pytest.mark.parametrize("form", OTHER_FORMS, ids=str)
def test_wgmma_types_and_negation(form):
    check_wgmma(form)
