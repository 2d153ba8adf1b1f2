"""Ready-made layouts for shared tiles. A `buffer` is anything with a `shape` and a `dtype`."""

from __future__ import annotations

from typing import Any, NoReturn

from tilec.errors import ProgramError
from tilec.layout.mapping import Layout, itemsize_of, row_major, static_shape
from tilec.layout.shared import CHUNK, LINE

__all__ = [
    "get_swizzle_layout",
    "make_full_bank_swizzled_layout",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_mma_swizzle_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_tcgen05mma_swizzled_layout",
    "make_volta_swizzled_layout",
    "make_wgmma_swizzled_layout",
]

_PANELS = (128, 64, 32)  # the bytes in one row of a panel, for each of the hardware's swizzles


def make_linear_layout(buffer: Any) -> Layout:
    """The row-major layout."""
    shape, itemsize = _geometry(buffer)
    return _of_items(itemsize, Layout(shape, lambda *at: row_major(at, shape)))


def make_full_bank_swizzled_layout(buffer: Any) -> Layout:
    """The hardware's 128-byte swizzle."""
    return _bank_swizzle(buffer, 128)


def make_half_bank_swizzled_layout(buffer: Any) -> Layout:
    """The hardware's 64-byte swizzle."""
    return _bank_swizzle(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: Any) -> Layout:
    """The hardware's 32-byte swizzle."""
    return _bank_swizzle(buffer, 32)


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """The widest swizzle that divides a row, or else row-major.

    An 8-bit tile that is not K-major has its rows padded by 16 bytes instead. With `allow_pad=False` this is
    `make_wgmma_swizzled_layout`. Like the other constructors, it takes anything with a `shape` and a `dtype`.
    """
    shape, itemsize = _geometry(buffer)
    if not allow_pad:
        return make_wgmma_swizzled_layout(buffer)
    if len(shape) < 2 or (panel := _widest_panel(shape[-1] * itemsize)) is None:
        return make_linear_layout(buffer)
    if itemsize == 1 and not k_major:
        return _of_items(itemsize, Layout(shape[-2:], lambda i, j: i * (shape[-1] + CHUNK) + j).expand(shape[:-2]))
    return _bank_swizzle(buffer, panel)


def make_wgmma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> Layout:
    """The widest swizzle that divides a row, if the rows are a multiple of 8; otherwise row-major.

    A swizzle serves both orientations of an operand, so `continuity` and `k_major` make no difference.
    """
    shape, itemsize = _geometry(buffer)
    panel = _widest_panel(shape[-1] * itemsize) if len(shape) >= 2 and shape[-2] % 8 == 0 else None
    return make_linear_layout(buffer) if panel is None else _bank_swizzle(buffer, panel)


def make_tcgen05mma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> Layout:
    """The same as `make_wgmma_swizzled_layout`."""
    return make_wgmma_swizzled_layout(buffer, continuity, k_major)


def make_mma_swizzle_layout(buffer: Any, is_smooth: bool = False) -> Layout:
    """The widest swizzle, if a row is a multiple of 64 bytes and not `is_smooth`; otherwise row-major."""
    shape, itemsize = _geometry(buffer)
    panel = _widest_panel(shape[-1] * itemsize) if len(shape) >= 2 and not is_smooth else None
    if panel is None or panel < 64:
        return _of_items(itemsize, Layout(shape, lambda *at: at))
    return _of_items(itemsize, Layout(shape[-2:], lambda i, j: _swizzled(i, j, panel, itemsize)).expand(shape[:-2]))


def get_swizzle_layout(
    row_idx: Any, col_idx: Any, row_size: int, dtype: Any, swizzle_bytes: int | None = None
) -> tuple[Any, Any]:
    """(row, column) of an element once the 16-byte chunks of its row, of `row_size` elements, have been swizzled.

    It is for use inside a layout's function. Rows stay whole, so it is a hardware swizzle only if a row is one panel.

    >>> get_swizzle_layout(3, 9, 64, "float16")
    (3, 17)
    """
    itemsize = itemsize_of(dtype)
    row_bytes = static_shape([row_size], "`row_size`")[0] * itemsize
    panel = swizzle_bytes or _widest_panel(row_bytes)
    if panel is None or panel not in _PANELS or row_bytes % panel:
        wanted = f"by {swizzle_bytes} bytes" if swizzle_bytes else "at all"
        raise ProgramError(f"rows of {row_bytes} bytes cannot be swizzled {wanted}: 32, 64 or 128 must divide them")
    number, row, column = _swizzled(row_idx, col_idx, panel, itemsize)
    return row, number * (panel // itemsize) + column


def make_volta_swizzled_layout(*args: Any, **kwargs: Any) -> NoReturn:
    """Refused, since the oldest target is sm_80."""
    raise ProgramError(
        "`make_volta_swizzled_layout` is not supported: tilec builds for sm_80 and later",
        None,
        "Use `make_swizzled_layout`, or leave the layout to the compiler.",
    )


def _of_items(itemsize: int, layout: Layout) -> Layout:
    layout._itemsize = itemsize
    return layout


def _geometry(buffer: Any) -> tuple[tuple[int, ...], int]:
    if not hasattr(buffer, "shape") or not hasattr(buffer, "dtype"):
        raise ProgramError(f"a layout is made for a buffer, not for {buffer!r}")
    return static_shape(buffer.shape, "a tile's shape"), itemsize_of(buffer.dtype)


def _widest_panel(row_bytes: int) -> int | None:
    return next((panel for panel in _PANELS if row_bytes % panel == 0), None)


def _swizzled(row: Any, column: Any, panel: int, itemsize: int) -> tuple[Any, Any, Any]:
    """(panel, row, column within the panel)"""
    per_chunk, chunks = CHUNK // itemsize, panel // CHUNK
    chunk = (column // per_chunk % chunks) ^ (row % 8 // (LINE // panel))
    return column // (panel // itemsize), row, chunk * per_chunk + column % per_chunk


def _bank_swizzle(buffer: Any, panel: int) -> Layout:
    shape, itemsize = _geometry(buffer)
    if len(shape) < 2 or shape[-1] * itemsize % panel:
        raise ProgramError(
            f"the {panel}-byte swizzle needs rows of a multiple of {panel // itemsize} elements, not shape {shape}",
            None,
            "`make_swizzled_layout` picks the widest swizzle that fits.",
        )

    def place(i: Any, j: Any) -> tuple[Any, Any, Any]:
        number, row, column = _swizzled(i, j, panel, itemsize)
        return number, row // 8, row % 8 * (panel // itemsize) + column

    return _of_items(itemsize, Layout(shape[-2:], place).expand(shape[:-2]))
