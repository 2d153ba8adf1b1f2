"""One warp's mma.sync and ldmatrix, on local arrays whose elements the program places itself."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.frontend.barriers import as_int32, issue
from tilec.frontend.buffers import as_place
from tilec.frontend.diagnostics import choice, error, here, operation
from tilec.frontend.element_types import as_dtype
from tilec.frontend.memory import flat_offset
from tilec.frontend.scalar import static_bool, static_int
from tilec.hardware.mma import MMA_N, atom_for
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Region
from tilec.ir.explicit import LoadMatrices, MmaAtom
from tilec.ir.expr import Expr

__all__ = ["ptx_ldmatrix", "ptx_mma"]

_ABBREVIATIONS = {
    "fp16": dtypes.float16, "bf16": dtypes.bfloat16, "fp32": dtypes.float32, "tf32": dtypes.float32,
    "fp64": dtypes.float64, "e4m3": dtypes.float8_e4m3fn, "e5m2": dtypes.float8_e5m2,
}  # fmt: skip


def _registers(pointer: Any, offset: Any, nbytes: int, what: str) -> tuple[Region, Expr]:
    """A local array, and the first of the elements that an instruction uses."""
    place = as_place(pointer, what)
    array = place.buffer
    if array.scope != "local" or len(array.shape) != 1:
        raise error(f"{what} must be a local array of one dimension, unlike the {array.scope} buffer `{array}`")
    first = as_int32(flat_offset(place), "an index") + as_int32(offset, "an index")
    if (max(first.lo, 0) * array.dtype.bytes + nbytes) > array.size * array.dtype.bytes:
        raise error(f"{what} takes {nbytes} bytes from element `{first!r}` of `{array}`, which has {array.size}")
    return array.whole(), first


@operation
def ptx_mma(
    dtype: Any, shape: str, A_layout: str, B_layout: str, A_dtype: Any, B_dtype: Any, C_dtype: Any,
    multiplicand_a: Any, a_index: Any, multiplicand_b: Any, b_index: Any, accumulator: Any, c_index: Any,
    saturate: Any = False,
) -> None:  # fmt: skip
    """One warp's mma.sync, on local arrays. The indices count the elements of each array.

    For example: `T.ptx_mma(dtype, "m16n8k16", "row", "col", a_type, b_type, c_type, a.data, i, b.data, j, c.data, k)`.
    """
    types = [_ABBREVIATIONS.get(name) or as_dtype(name).storage for name in (A_dtype, B_dtype, C_dtype)]
    atom, found = atom_for(types[0], types[1]), re.fullmatch(rf"m(\d+)n{MMA_N}k(\d+)", str(shape))
    if atom is None or types[2] not in atom.accumulators:
        raise error(f"no mma.sync multiplies {types[0]} by {types[1]} into {types[2]}")
    depths = (atom.k,) if types[0] is dtypes.float64 else (atom.k, atom.k // 2)
    if found is None or int(found[1]) != atom.m or int(found[2]) not in depths:
        shapes = " or ".join(f"m{atom.m}n{MMA_N}k{k}" for k in depths)
        raise error(f"the shape of an mma.sync on {types[0]} is {shapes}, not {shape!r}")
    if (A_layout, B_layout) != ("row", "col") or static_bool(saturate, "`saturate`"):
        raise error('T.ptx_mma takes the layouts "row" and "col", and does not saturate')
    atom = replace(atom, k=int(found[2]))

    def operand(name: str, pointer: Any, index: Any, element: DType, elements: int) -> tuple[Region, Expr]:
        array, first = _registers(pointer, index, elements // WARP * element.bytes, f"operand {name} of T.ptx_mma")
        if array.buffer.dtype.storage is not element:
            way_out = f"Pass the `.data` of a T.view of it as {element}."
            raise error(f"operand {name} is named as {element}, but `{array!r}` holds {array.buffer.dtype}", way_out)
        return array, first

    a = operand("A", multiplicand_a, a_index, types[0], atom.m * atom.k)
    b = operand("B", multiplicand_b, b_index, types[1], MMA_N * atom.k)
    c = operand("C", accumulator, c_index, types[2], atom.m * MMA_N)
    issue("T.ptx_mma", MmaAtom(atom, MMA_N, *a, *b, *c, loc=here()))


@operation
def ptx_ldmatrix(trans: Any, num: int, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """Loads `num` matrices of 8 rows of 16 bytes. Each lane names one row, and gets 4 bytes of each matrix."""
    count, row = static_int(num, "`num`"), as_place(src_access_ptr, "the source of T.ptx_ldmatrix")
    choice("`num`", count, (1, 2, 4))
    if row.buffer.scope != "shared":
        raise error(f"T.ptx_ldmatrix reads shared memory, and `{row.buffer}` is {row.buffer.scope}")
    array, first = _registers(dst_access_ptr, 0, 4 * count, "the destination of T.ptx_ldmatrix")
    issue("T.ptx_ldmatrix", LoadMatrices(array.at([first]), row, count, static_bool(trans, "`trans`"), loc=here()))
