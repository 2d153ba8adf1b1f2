"""mma.sync. Independent instructions that follow one another are multiplied in one batch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.sim.decode import Op, translates
from tilec.sim.instructions.tensor_core import codes_of, decode, encode, fragment, register_order, round_sums
from tilec.sim.lanes import WARP, Array, Value, stack
from tilec.sim.machine import Step, Strand, Wait
from tilec.sim.syntax import TYPE_BITS, Instruction, Operand

_INPUTS = ("f16", "bf16", "tf32", "s8", "u8", "e4m3", "e5m2", "f64")


def _names(operand: Operand) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (str(operand),)


def can_join(batch: list[Instruction], following: Instruction) -> bool:
    first = batch[0]
    if following.opcode != first.opcode or not first.opcode.startswith("mma.") or first.guard or following.guard:
        return False
    used = {name for operand in following.operands for name in _names(operand)}
    independent = not any(used.intersection(_names(earlier.operands[0])) for earlier in batch)
    return independent and following.scope is first.scope and following.loc == first.loc


def join_operands(batch: list[Instruction]) -> tuple[Operand, ...]:
    columns = zip(*(instruction.operands for instruction in batch), strict=True)
    return tuple(tuple(name for operand in column for name in _names(operand)) for column in columns)


def _matrix_reader(
    op: Op, operand: Operand, name: str, rows: int, columns: int, kind: str
) -> Callable[[list[Value]], Array]:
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
    shape, saturate = op.take_matching(r"m(\d+)n(\d+)k(\d+)"), bool(op.take("satfinite"))
    d_kind, a_kind, b_kind, c_kind = op.types
    if not shape or [op.take("row", "col"), op.take("row", "col")] != ["row", "col"] or a_kind not in _INPUTS:
        raise op.unsupported()
    op.ignore("sync", "aligned", "rn", "kind::f8f6f4")
    m, n, k = map(int, shape.groups())
    if m * k * TYPE_BITS[a_kind] < 32 * WARP:
        raise op.unsupported()
    targets = op.targets(op.operands[0])
    shapes = [("A", m, k, a_kind), ("B", k, n, b_kind), ("D", m, n, c_kind)]
    readers = [_matrix_reader(op, operand, *shape) for operand, shape in zip(op.operands[1:], shapes, strict=True)]
    order = register_order(m, n, d_kind)

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        strand.require_whole_warp()
        registers = strand.registers
        a, b, c = [read(registers) for read in readers]
        sums = round_sums(a @ b + c, d_kind, saturate).reshape(-1, m * n).take(order, axis=1)
        for slot, row in zip(targets, encode(sums, d_kind).reshape(-1, WARP), strict=True):
            registers[slot] = row
        return None

    return step
