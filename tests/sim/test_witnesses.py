"""The model of tcgen05 gives right numbers for Triton's kernels, and a model with any one fault in it does not."""

import dataclasses
import functools
import re

import numpy as np
import pytest

pytest.importorskip("triton", minversion="3.9")

from tests.sim import witnesses
from tests.sim.support import ORDERS
from tests.sim.witnessed import WITNESSED
from tests.sim.witnesses import WITNESSES
from tilec.errors import SimulationError
from tilec.sim import Form, descriptors, parse, tmem_layouts
from tilec.sim.instructions import bulk, floating, launch_control, tcgen05, tcgen05_mma, tcgen05_operands, tensor_core

pytestmark = pytest.mark.filterwarnings("error::tilec.errors.TilecWarning")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", WITNESSES)
def test_a_witness_is_right_and_draws_no_report(name, order):
    assert WITNESSES[name](order=order).forms


def with_all_that_ptx_asks_for(ptx):
    """Adds the waits and fences that Triton leaves out."""
    ptx = re.sub(r"tcgen05\.ld\.[^;]*;", r"\g<0> tcgen05.wait::ld.sync.aligned;", ptx)
    ptx = re.sub(r"tcgen05\.wait::[^;]*;", r"\g<0> tcgen05.fence::before_thread_sync;", ptx)
    ptx = re.sub(r"(@\S+\s+)?tcgen05\.(mma|ld|st|cp|dealloc)\.", r"tcgen05.fence::after_thread_sync; \g<0>", ptx)
    return parse(re.sub(r"tcgen05\.relinquish[^;]*;", r"\g<0> fence.proxy.async; bar.sync 0;", ptx))


@pytest.mark.parametrize("name", WITNESSES)
def test_a_witness_keeps_the_strict_rules_once_it_has_every_fence(name, monkeypatch):
    monkeypatch.setattr(witnesses, "parsed", with_all_that_ptx_asks_for)
    assert WITNESSES[name](order="random", strict_tcgen05=True).forms


@functools.cache
def forms_of_each():
    return {name: witness().forms for name, witness in WITNESSES.items()}


def test_the_witnessed_forms_are_those_that_the_witnesses_use():
    assert frozenset().union(*forms_of_each().values()) == WITNESSED


def forget():
    for cached in (tcgen05._move, tcgen05_mma._plan, tensor_core.operand_chunks):
        cached.cache_clear()


@pytest.fixture
def patch(monkeypatch):
    """Breaks the model for one test."""
    forms_of_each()
    forget()
    yield monkeypatch
    monkeypatch.undo()
    forget()


def some_witness_fails(field, value):
    """Among those that use this form. A fault in the model must show in the numbers, unless it ends the run."""
    names = [name for name, forms in forms_of_each().items() if Form(field, str(value)) in forms]
    assert names
    for name in names:
        try:
            WITNESSES[name](checks=False)
        except (AssertionError, SimulationError):
            return True
    return False


def values_of(field):
    return sorted(form.value for form in WITNESSED if form.field == field)


def test_no_witness_fails_while_the_model_is_whole(patch):
    assert not some_witness_fails("M", 64)


def layout_faults():
    for operand in ("A", "B", "cp"):
        for layout in values_of(f"{operand} layout"):
            is_swizzled = "no swizzle" not in layout
            is_one_panel = layout.startswith("K") or (operand, layout) == ("A", "MN-major 8-bit, 128-byte swizzle")
            fields = ["start", "stride", "swizzle", *["leading"] * (not (is_swizzled and is_one_panel))]
            yield from ((operand, layout, field) for field in fields)


@pytest.mark.parametrize(("operand", "layout", "field"), list(layout_faults()))
def test_each_field_of_each_operands_descriptor_matters(patch, operand, layout, field):
    def find_tile(block, bits, tile):
        first, width = descriptors.SHARED_FIELDS[field]
        old = bits >> first & (1 << width) - 1
        new = {0: 6, 6: 4, 4: 6, 2: 4}[old] if field == "swizzle" else old ^ 1 if field == "start" else old // 2
        return tcgen05_operands.find_tile(block, bits ^ (old ^ new) << first if tile.name == operand else bits, tile)

    patch.setattr(tcgen05_mma, "find_tile", find_tile)
    assert some_witness_fails(f"{operand} layout", layout)


@pytest.mark.parametrize("operand", ["A", "B", "cp"])
@pytest.mark.parametrize("span", [32, 64, 128])
def test_each_swizzle_must_move_its_chunks(patch, operand, span):
    whole = tensor_core.swizzle
    patch.setattr(
        tensor_core, "swizzle", lambda at, its_span, *rest: at if its_span == span else whole(at, its_span, *rest)
    )
    assert some_witness_fails(f"{operand} layout", f"K-major, {span}-byte swizzle")


def misread(**changes):
    """A decoder that gets these fields wrong, past the check that would refuse them."""
    whole = descriptors.decode_mma

    def decode(bits, variant):
        mma = whole(bits, variant)
        return dataclasses.replace(mma, **{name: change(mma) for name, change in changes.items()})

    return decode


OTHER_TYPE = {"f16": "bf16", "bf16": "f16", "tf32": "s32", "e4m3": "e5m2", "e5m2": "e4m3", "s8": "u8", "e2m1": "e2m3"}
OTHER_SUM = {"f16": "f32", "f32": "f16", "s32": "f32"}


def instruction_faults():
    for operand in "ab":
        name = operand.upper()
        for value in values_of(f"{name} type"):
            yield f"{name} type", value, {operand: lambda mma, o=operand: OTHER_TYPE[getattr(mma, o)]}
        for value in values_of(f"{name} layout"):
            major = f"{operand}_mn_major"
            yield f"{name} layout", value, {major: lambda mma, m=major: not getattr(mma, m)}
        for value in values_of(f"{name} scale byte"):
            byte = f"{operand}_scale_byte"
            yield (
                f"{name} scale byte",
                value,
                {byte: lambda mma, b=byte, v=int(value): getattr(mma, b) ^ (getattr(mma, b) == v)},
            )
        yield "kind", "f16", {f"negate_{operand}": lambda mma: True}
    for value in values_of("D type"):
        yield "D type", value, {"d": lambda mma: OTHER_SUM[mma.d]}
    for value in values_of("M"):
        yield "M", value, {"m": lambda mma, v=value: (384 if "pair" in v else 192) - mma.m}
    for value in values_of("N bit"):
        yield "N bit", value, {"n": lambda mma: mma.n // 2}
    for value in values_of("scales"):
        yield "scales", value, {"scale": lambda mma: {"ue8m0": "ue4m3", "ue4m3": "ue8m0"}[mma.scale]}


@pytest.mark.parametrize(
    ("field", "value", "changes"),
    [pytest.param(*fault, id=f"{fault[0]} {fault[1]}: {next(iter(fault[2]))}") for fault in instruction_faults()],
)
def test_each_field_of_the_instruction_descriptor_matters(patch, field, value, changes):
    patch.setattr(descriptors, "decode_mma", misread(**changes))
    assert some_witness_fails(field, value)


def swap_bits(numbers, low):
    """Exchanges bits `low` and `low + 1`."""
    return numbers ^ ((numbers >> low ^ numbers >> low + 1) & 1) * (3 << low)


@pytest.mark.parametrize("shape", values_of("ld shape"))
@pytest.mark.parametrize(("axis", "low"), [*(("thread", low) for low in range(4)), ("register", 0), ("register", 1)])
def test_each_bit_of_each_load_and_store_shape_matters(patch, shape, axis, low):
    whole = tmem_layouts.register_cells

    def register_cells(name, registers, *rest):
        cells = whole(name, registers, *rest)
        if name != shape or registers < 8:
            return cells
        order = swap_bits(np.arange(32 if axis == "thread" else registers), low)
        return tuple(part.take(order, axis=int(axis == "thread")) for part in cells)

    patch.setattr(tmem_layouts, "register_cells", register_cells)
    assert some_witness_fails("ld shape", shape)


def altered(function, change):
    return lambda *args: change(function(*args))


ROW_LANES, SCALE_CELLS, REGISTER_CELLS = tmem_layouts.row_lanes, tmem_layouts.scale_cells, tmem_layouts.register_cells
LAYOUT_FAULTS = {
    "M 64 in lanes 0-63": ("M", 64, tmem_layouts, "row_lanes", lambda rows, folded: np.arange(rows)[None]),
    "M 64 in the upper halves": ("M", 64, tmem_layouts, "row_lanes", altered(ROW_LANES, lambda lanes: lanes ^ 16)),
    "M 128 in other lanes": ("M", 128, tmem_layouts, "row_lanes", altered(ROW_LANES, lambda lanes: lanes ^ 32)),
    "M 256 in other lanes": ("M", "256 on a pair", tmem_layouts, "row_lanes", altered(ROW_LANES, np.fliplr)),
    "a pair does not fold N": ("M", "128 on a pair", tmem_layouts, "row_lanes", lambda rows, _: ROW_LANES(rows, False)),
    "the folds change places": ("M", "128 on a pair", tmem_layouts, "row_lanes", altered(ROW_LANES, np.flipud)),
    "B's halves swap": ("cta_group", 2, tcgen05_mma, "cta_group", altered(tcgen05.cta_group, lambda g: g[::-1])),
    "an address has no lane": (
        "flag", "accumulator at lane 16", tcgen05_mma, "split_address", lambda address: (0, address & 0xFFFF)
    ),
    "packing keeps the columns": (
        "ld packing", "16-bit", tmem_layouts, "register_cells", lambda s, r, _, half: REGISTER_CELLS(s, r, False, half)
    ),
    "16x32bx2 has no second half": (
        "ld shape", "16x32bx2", tmem_layouts, "register_cells", lambda s, r, packed, _: REGISTER_CELLS(s, r, packed, 0)
    ),
    "e2m1 is padded byte by byte": ("A type", "mxf8f6f4: e2m1", tcgen05_operands, "_unpad", lambda raw, bits: raw & 15),
    **{
        f"{scales}: {fault}": ("scales", scales, tmem_layouts, "scale_cells", altered(SCALE_CELLS, change))
        for scales in values_of("scales")
        for fault, change in {
            "lanes": lambda cells: (cells[0] ^ 1, cells[1]),
            "columns": lambda cells: (cells[0], cells[1] ^ 1),
        }.items()
    },
    **{
        f"the columns of A run backwards, {width}": (
            "A in tensor memory", width, tcgen05_mma, "elements",
            lambda raw, kind, k, in_bytes=False: tcgen05_operands.elements(
                raw[:, ::-1].copy() if in_bytes else raw, kind, k, in_bytes
            ),
        )
        for width in values_of("A in tensor memory")
    },
}  # fmt: skip


@pytest.mark.parametrize("fault", LAYOUT_FAULTS)
def test_each_layout_in_tensor_memory_matters(patch, fault):
    field, value, module, name, broken = LAYOUT_FAULTS[fault]
    patch.setattr(module, name, broken)
    assert some_witness_fails(field, value)


@pytest.mark.parametrize("shape", values_of("cp shape"))
@pytest.mark.parametrize("low", range(4))
def test_each_copy_shape_matters(patch, shape, low):
    whole = tmem_layouts.COPY_SHAPES[shape]
    patch.setitem(tmem_layouts.COPY_SHAPES, shape, whole._replace(row=lambda lane: whole.row(swap_bits(lane, low))))
    assert some_witness_fails("cp shape", shape)


@pytest.mark.parametrize("commit", ["cta_group::1, multicast", "cta_group::2, multicast"])
def test_a_commit_must_reach_every_block_of_its_mask(patch, commit):
    patch.setattr(tcgen05_mma, "multicast_ranks", lambda warp, mask: (warp.block.rank,))
    assert some_witness_fails("commit", commit)


ANSWER_FAULTS = {
    "x and y change places": lambda first: first and (first[1], first[0], first[2]),
    "it names the cluster, not its first block": lambda first: first and (first[0] // 2, *first[1:]),
    "a success reads as a failure": lambda first: None,
}


@pytest.mark.parametrize("fault", ANSWER_FAULTS)
def test_each_part_of_launch_controls_answer_matters(patch, fault):
    whole = launch_control.answer_for
    patch.setattr(launch_control, "answer_for", lambda first: whole(ANSWER_FAULTS[fault](first)))
    assert some_witness_fails("launch control", "multicast")


def test_an_answer_must_reach_every_block_of_the_cluster(patch):
    patch.setattr(bulk, "multicast_ranks", lambda warp, mask: (warp.block.rank,))
    assert some_witness_fails("launch control", "multicast")


def test_each_half_of_a_packed_float32_matters(patch):
    whole = floating._decoder
    patch.setattr(floating, "_decoder", lambda kind, flush: altered(whole(kind, flush), lambda x: x[..., ::-1]))
    patch.setattr(witnesses, "parsed", parse)  # the fault is planted as the PTX is translated
    assert some_witness_fails("packed float32", "fma")


GATHER_FAULTS = {
    "the rows change places": lambda rows: [(rows[n ^ 1][0], offset) for n, (_, offset) in enumerate(rows)],
    "a row's coordinates change places": lambda rows: [(corner[::-1], offset) for corner, offset in rows],
    "the rows lie further apart": lambda rows: [(corner, 2 * offset) for corner, offset in rows],
}


@pytest.mark.parametrize("fault", GATHER_FAULTS)
def test_where_gather4_puts_each_row_matters(patch, fault):
    patch.setattr(bulk, "gathered_rows", altered(bulk.gathered_rows, GATHER_FAULTS[fault]))
    assert some_witness_fails("TMA load", "gather4")
