"""mma.sync. Independent instructions that follow one another are multiplied in one batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tilec.sim.decode import Op, translates
from tilec.sim.formats import FORMATS
from tilec.sim.instructions.tcgen05_operands import elements, scale_values
from tilec.sim.instructions.tensor_core import (
    codes_of,
    decode,
    encode,
    fragment,
    register_order,
    round_sums,
    spread_out,
)
from tilec.sim.lanes import WARP, Array, Value, spread, stack
from tilec.sim.machine import Step, Strand, Wait
from tilec.sim.report import Form
from tilec.sim.syntax import TYPE_BITS, Instruction, Operand

_INPUTS = ("f16", "bf16", "tf32", "s8", "u8", "e4m3", "e5m2", "f64")
_Reader = Callable[[list[Value]], Array]


def _names(operand: Operand) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (str(operand),)


def _is_narrow(opcode: str) -> bool:
    return any(word in opcode for word in ("block_scale", "e2m1", "e2m3", "e3m2"))


def can_join(batch: list[Instruction], following: Instruction) -> bool:
    first = batch[0]
    if following.opcode != first.opcode or not first.opcode.startswith("mma.") or first.guard or following.guard:
        return False
    if _is_narrow(first.opcode) or ".sp" in first.opcode:
        return False
    used = {name for operand in following.operands for name in _names(operand)}
    independent = not any(used.intersection(_names(earlier.operands[0])) for earlier in batch)
    return independent and following.scope is first.scope and following.loc == first.loc


def join_operands(batch: list[Instruction]) -> tuple[Operand, ...]:
    columns = zip(*(instruction.operands for instruction in batch), strict=True)
    return tuple(tuple(name for operand in column for name in _names(operand)) for column in columns)


def _matrix_reader(op: Op, operand: Operand, name: str, rows: int, columns: int, kind: str) -> _Reader:
    """Reads one operand of every instruction in a batch. They share registers, and each is decoded once."""
    bits, places = max(32, TYPE_BITS[kind]), fragment(name, rows, columns, kind)
    distinct, uses = np.unique(op.sources(operand, "f64" if bits == 64 else "b32"), return_inverse=True)
    slots, per_register = distinct.tolist(), WARP * bits // TYPE_BITS[kind]
    indices = (
        uses.reshape(-1, places.size // per_register)[:, places // per_register] * per_register + places % per_register
    )
    return lambda registers: decode(codes_of(stack([registers[slot] for slot in slots], bits), kind), kind).take(
        indices
    )


@translates("mma", blocking=True)
def _multiply(op: Op) -> Step:
    if _is_narrow(op.instruction.opcode):
        return _multiply_narrow(op)
    shape, saturate = op.take_matching(r"m(\d+)n(\d+)k(\d+)"), bool(op.take("satfinite"))
    d_kind, a_kind, b_kind, c_kind = op.types
    if not shape or [op.take("row", "col"), op.take("row", "col")] != ["row", "col"] or a_kind not in _INPUTS:
        raise op.unsupported()
    op.ignore("sync", "aligned", "rn", "kind::f8f6f4")
    m, n, k = map(int, shape.groups())
    if m * k * TYPE_BITS[a_kind] < 32 * WARP:
        raise op.unsupported()
    is_sparse = bool(op.take("sp", "sp::ordered_metadata"))
    if is_sparse and k * TYPE_BITS[a_kind] != 512:
        raise op.unsupported()
    metadata, selector = (op.source(op.operands[4], "b32"), op.immediate(op.operands[5])) if is_sparse else (0, 0)
    targets = op.targets(op.operands[0])
    shapes = [("A", m, k // 2 if is_sparse else k, a_kind), ("B", k, n, b_kind), ("D", m, n, c_kind)]
    readers = [_matrix_reader(op, operand, *shape) for operand, shape in zip(op.operands[1:4], shapes, strict=True)]
    order = register_order(m, n, d_kind)

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        strand.require_whole_warp()
        registers = strand.registers
        a, b, c = [read(registers) for read in readers]
        if is_sparse:
            a = spread_out(a[0], spread(registers[metadata], 32), a_kind, selector)
        sums = round_sums(a @ b + c, d_kind, saturate).reshape(-1, m * n).take(order, axis=1)
        for slot, row in zip(targets, encode(sums, d_kind).reshape(-1, WARP), strict=True):
            registers[slot] = row
        return None

    return step


def scale_places(rows: int, count: int) -> tuple[Array, Array]:
    """With selectors of 0, the lane that gives the scales of each of A's 16 rows or B's 8 columns, and their bytes."""
    half, quad = np.divmod(np.arange(rows), 8)
    return 4 * quad + half, np.arange(count)


def _scale_reader(op: Op, operands: Sequence[Operand], rows: int, count: int, kind: str) -> _Reader:
    """The `count` scales of each row or column. Selectors pick their lane of four, and their bytes."""
    data, (byte, thread) = op.sources(operands[0])[0], op.sources(operands[1], "b16")

    def read(registers: list[Value]) -> Array:
        lanes, places = scale_places(rows, count)
        lanes = lanes + rows // 8 * spread(registers[thread], 32)[lanes // 4 * 4]
        first = spread(registers[byte], 32)[lanes, None]
        return scale_values(spread(registers[data], 32)[lanes, None] >> 8 * (first + places) & 0xFF, kind)

    return read


def _multiply_narrow(op: Op) -> Step:
    """The kinds of sm_120a: floats of up to 8 bits, with or without block scales."""
    words = op.instruction.opcode.split(".")
    d_kind, a_kind, b_kind, c_kind, *scale = (word for word in words if word in FORMATS or word.startswith("ue"))
    k = int(op.take("m16n8k32", "m16n8k64")[-2:])
    vector, is_scaled = op.take_matching(r"scale_vec::([124])X"), op.take("block_scale")
    family = op.take_matching(r"kind::((mx)?f.*)")
    op.ignore("sync", "aligned", "row", "col", "e2m1", "e2m3", "e3m2", "ue8m0", "ue4m3")
    count, targets, order = (
        int(vector[1]) if vector else k // 32,
        op.targets(op.operands[0]),
        register_order(16, 8, d_kind),
    )
    left = _matrix_reader(op, op.operands[1], "A", 16, 32, "u8")
    right = _matrix_reader(op, op.operands[2], "B", 32, 8, "u8")
    sums = _matrix_reader(op, op.operands[3], "D", 16, 8, c_kind)
    scales = [_scale_reader(op, op.operands[at:], rows, count, scale[0]) for at, rows in ((4, 16), (6, 8)) if is_scaled]
    name = family[1] if family else ""
    forms = {Form("mma.sync A type", f"{name}: {a_kind}"), Form("mma.sync B type", f"{name}: {b_kind}")}
    if is_scaled:
        forms.add(Form("mma.sync scales", f"{name}: {count} {scale[0]}"))
        forms.update(Form("mma.sync selectors", ", ".join(_names(op.operands[at]))) for at in (5, 7))

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        strand.require_whole_warp()
        strand.warp.launch.forms |= forms
        registers = strand.registers
        a, b = (
            elements(raw.astype(np.uint8, order="C"), kind, k, in_bytes=True).reshape(-1, k)
            for raw, kind in ((left(registers)[0], a_kind), (right(registers)[0].T, b_kind))
        )
        if scales:
            a, b = (x * read(registers).repeat(k // count, axis=1) for x, read in zip((a, b), scales, strict=True))
        result = round_sums(a @ b.T + sums(registers)[0], d_kind, False).take(order)
        for slot, row in zip(targets, encode(result, d_kind).reshape(-1, WARP), strict=True):
            registers[slot] = row
        return None

    return step
