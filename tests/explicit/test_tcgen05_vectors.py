"""tilec's descriptors and its layouts of tensor memory are those that CuTe computes."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as T
from tilec import MatrixDescriptor, dtypes
from tilec.compiler import compile_program
from tilec.hardware import tcgen05, tmem
from tilec.hardware.targets import TARGETS
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import TmemLayout

TYPES = {
    "f16": dtypes.float16, "bf16": dtypes.bfloat16, "tf32": dtypes.float32, "f32": dtypes.float32,
    "e4m3": dtypes.float8_e4m3fn, "e5m2": dtypes.float8_e5m2, "s8": dtypes.int8, "u8": dtypes.uint8,
    "s32": dtypes.int32,
}  # fmt: skip
BY_BYTES = {1: dtypes.float8_e4m3fn, 2: dtypes.float16, 4: dtypes.float32}


def cases(name):
    return json.loads((Path(__file__).parents[1] / "vectors" / f"tcgen05_{name}.json").read_text())["cases"]


def addresses(layout):
    lanes, slots = layout.tables
    return lanes << tmem.LANE_SHIFT | slots * layout.itemsize // 4, slots * layout.itemsize % 4 * 8


def test_instruction_descriptors():
    kinds = set()
    for case in cases("idesc"):
        types = TYPES | ({"e2m1": tcgen05.PACKED_E2M1} if case["kind"].startswith("mxf4") else {})
        if case["negate_a"] or case["negate_b"] or case.get("saturate") or not {case["a"], case["b"]} <= types.keys():
            continue
        scale = {"ue8m0": tcgen05.E8M0, "ue4m3": tcgen05.E4M3}.get(case.get("scale"))
        scaling = next((s for s in tcgen05.SCALINGS if (s.kind.name, s.dtype) == (case["kind"], scale)), None)
        majors = bool(case["a_mn_major"]), bool(case["b_mn_major"])
        form = tcgen05.Form(*(types[case[x]] for x in "abd"), case["m"], case["n"], *majors, scaling=scaling)
        ids = zip((case.get("sfa_id", 0), case.get("sfb_id", 0)), tcgen05.SCALE_BYTE_BITS, strict=True)
        assert form.kind.name == case["kind"]
        assert form.descriptor | sum(byte << bit for byte, bit in ids) == int(case["idesc"], 16), case
        kinds.add(case["kind"])
    assert len(kinds) == 7


@pytest.mark.parametrize("case", [case for case in cases("tmem") if case["operand"] in "DA"])
def test_accumulators_and_operands_in_tensor_memory(case):
    dtype, blocks, is_sum = BY_BYTES[case["bits"] // 8], case["cta_group"], case["operand"] == "D"
    form = tcgen05.Form(dtype, dtype, dtype, case["m"], 64, a_in_tmem=not is_sum, blocks=blocks)
    form = replace(form, n=case["cols"] if is_sum else 64, weight_stationary=bool(case["ws"]))
    if len(case["row_addr"]) > form.rows:  # stored twice
        assert not list(tcgen05.forms_dividing(form))
        return
    assert form in tcgen05.forms_dividing(form)
    cells, bits = addresses((form.sum_layout if is_sum else form.operand_layout)((form.rows, case["cols"])))
    assert np.array_equal(cells, np.add.outer(case["row_addr"], case["col_addr"]))
    assert (bits == case.get("col_bit", 0)).all()


@pytest.mark.parametrize("case", [case for case in cases("tmem") if case["operand"].startswith("SF")])
def test_scales_take_their_bytes_and_then_further_columns(case):
    groups, bytes_ = np.divmod(np.arange(len(case["col_addr"])), tcgen05.SCALES_IN_CELL)
    assert np.array_equal(groups * tcgen05.scale_columns(case["mn"]), case["col_addr"])
    assert np.array_equal(8 * bytes_, case["col_bit"])


@pytest.mark.parametrize("case", [case for case in cases("ldst") if case["shape"] in tmem.SHAPES])
def test_what_each_register_of_a_load_holds(case):
    shape, packs = tmem.SHAPES[case["shape"]], case["pack16"]
    rows, columns = 4 * shape.lanes, case["num"] * shape.columns
    layout = TmemLayout((rows, columns * (1 + packs)), 2 if packs else 4, rows, 1 + packs)
    transfer = tmem.plan_transfer(*layout.tables, layout.itemsize, 128, shape)
    held = transfer.layout.elements[:32, :: 1 + packs]
    assert transfer.packs == packs
    assert np.array_equal(
        addresses(layout)[0][held[..., 0], held[..., 1]], np.add.outer(case["thread_addr"], case["reg_addr"])
    )


@pytest.mark.parametrize("case", cases("smem"))
def test_matrix_descriptors_are_taken_apart(case):
    for step, mn, k, address in case["points"]:
        descriptor = MatrixDescriptor.from_int(bits := int(case["steps"][step][2], 16))
        assert (int(descriptor), descriptor.reader) == (bits, "tcgen05")
        assert descriptor.address(mn, k, case["elem_bytes"], case["major"] == "K") == address
    with pytest.raises(tilec.ArgumentError, match="chunk"):
        replace(descriptor, reader="wgmma", swizzle=128, chunk=32)


# tilec's panels hold all the rows of a tile, as CuTe's atoms do when they repeat across the contiguous dimension last.
@pytest.mark.parametrize("case", [case for case in cases("smem") if case["major"] != case["atoms_along"]])
def test_the_descriptors_that_a_kernel_gets(case):
    size, k_major, (mn, k) = case["elem_bytes"], case["major"] == "K", case["tile"]
    theirs, shape = MatrixDescriptor.from_int(int(case["steps"][0][2], 16)), (mn, k) if k_major else (k, mn)
    layout = SharedLayout(shape, size, theirs.swizzle or 16, chunk=theirs.chunk)

    @T.prim_func
    def kernel():
        with T.Kernel(1, threads=128):
            a, b = T.alloc_tmem((128, k), BY_BYTES[size]), T.alloc_shared(shape, BY_BYTES[size])
            if theirs.chunk == 16:
                T.annotate_layout({b: lambda i, j: layout.offset((i, j))})
            T.tcgen05_gemm(a, b, T.alloc_tmem((128, mn), "float32"), transpose_B=k_major, clear_accum=True)

    source = compile_program(kernel.program, TARGETS["sm_100a"]).source
    *fields, mode = re.search(
        r"= initialize_tcgen05_descriptor<(\d+), (\d+), (\d+)>.*?(?: \| (\w+)ULL)?;", source
    ).groups("0")
    swizzle, leading, stride = map(int, fields)
    ours = MatrixDescriptor.from_int(swizzle << 62 | int(mode, 0) | 1 << 46 | stride << 28 | leading << 12)
    assert (ours.swizzle, ours.chunk, ours.sbo) == (theirs.swizzle, theirs.chunk, theirs.sbo)
    for step, across, depth, address in case["points"]:
        corner = case["steps"][step][:2][:: 1 if k_major else -1]
        start = case["base"] + layout.offset(corner, swizzled=False) * size
        assert replace(ours, start=start).address(across, depth, size, k_major) == address
