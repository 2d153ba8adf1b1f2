"""The descriptors through which wgmma and tcgen05 find a matrix in shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilec import dtypes as t
from tilec.backends import library
from tilec.backends.calls import Helper, engine_pointer, helper
from tilec.errors import Loc
from tilec.hardware.mma import WGMMA_SWIZZLE_CODES, descriptor_offsets
from tilec.hardware.tcgen05 import DESCRIPTOR_VERSION, WIDE_CHUNK_MODE, WIDE_CHUNK_ROWS
from tilec.ir.buffer import Region
from tilec.ir.context import Context
from tilec.ir.explicit import Reader
from tilec.ir.expr import Expr, Var, as_expr, cast, const, op
from tilec.ir.stmt import Let, Stmt
from tilec.layout.shared import CHUNK

_DESCRIPTOR_AT = helper("""
    // Only the low word moves, so the high one stays a constant.
    DEVICE unsigned long long descriptor_at(unsigned long long descriptor, int bytes) {
      unsigned long long moved;
      asm("mov.b64 %0, {%1, %2};" : "=l"(moved)
          : "r"((unsigned)descriptor + (bytes >> 4)), "r"((unsigned)(descriptor >> 32)));
      return moved;
    }
""")


@functools.cache
def _initialize(reader: Reader) -> Helper:
    version = f" | {DESCRIPTOR_VERSION >> 32:#x}" if reader == "tcgen05" else ""
    return helper(
        f"""
        // Names a matrix in shared memory. The offsets are in bytes.
        template <int SWIZZLE, int LEADING, int STRIDE>
        DEVICE unsigned long long initialize_{reader}_descriptor(const void* start) {{
          const unsigned low = (shared_address(start) & 0x3ffff) >> 4 | LEADING >> 4 << 16;
          return (unsigned long long)(STRIDE >> 4{version} | (unsigned)SWIZZLE << 30) << 32 | low;
        }}
        """,
        library.SHARED_ADDRESS,
    )


def descriptor(corner: Expr, panel: int, leading: int, stride: int, reader: Reader = "wgmma") -> Expr:
    return _initialize(reader)(corner, dtype=t.uint64, template=f"{WGMMA_SWIZZLE_CODES[panel]}, {leading}, {stride}")


def moved(descriptor: Expr, nbytes: Expr) -> Expr:
    return _DESCRIPTOR_AT(descriptor, nbytes, dtype=t.uint64)


def bind_descriptor(
    region: Region, k_major: bool, first: Expr | int, context: Context, loc: Loc, reader: Reader = "wgmma"
) -> tuple[list[Stmt], Callable[[Expr, Expr], Expr]]:
    """Binds the descriptor of the part from row or column `first`, and moves it by rows or columns, and along K."""
    layout = context.tiles[region.buffer]
    assert layout.panel is not None

    def corner(across: Expr | int, k: Expr | int) -> tuple[Expr, ...]:
        element = region.at((first + across, k) if k_major else (k, first + across))
        return tuple(cast(index, t.int32) for index in element.args)

    leading, stride = descriptor_offsets(layout.shape[-2], layout.panel, k_major)
    bound = Var(f"{region.buffer.name}_descriptor", t.uint64)
    start = engine_pointer(region.buffer[corner(0, 0)])
    if layout.chunk == CHUNK:
        value = descriptor(start, layout.panel, leading, stride, reader)
    else:
        unswizzled = descriptor(start, CHUNK, leading, WIDE_CHUNK_ROWS * layout.panel, reader)
        value = op("or", unswizzled, const(WIDE_CHUNK_MODE, t.uint64))

    def at(across: Expr, k: Expr) -> Expr:
        distance = as_expr(
            layout.offset(corner(across, k), swizzled=False) - layout.offset(corner(0, 0), swizzled=False)
        )
        return moved(bound, distance * layout.itemsize)

    return [Let(bound, value, loc=loc)], at
