"""Which swizzles let a matrix descriptor address a GEMM's operands."""

from __future__ import annotations

from tilec.hardware.mma import WGMMA_K_BYTES
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.stmt import Gemm
from tilec.layout.shared import CHUNK, SharedLayout


def shared_operands(gemm: Gemm) -> list[tuple[Region, bool]]:
    """The operands in shared memory, and whether K is the last dimension of each."""
    operands = [(gemm.a, not gemm.transpose_a), (gemm.b, gemm.transpose_b)]
    return [(region, k_major) for region, k_major in operands if region.buffer.scope == "shared"]


def usable_panels(gemm: Gemm, rows: int, columns: int, context: Context) -> dict[Buffer, set[int]]:
    """The swizzles of each shared operand that suit instructions of this M and N, the earlier GEMMs and the user."""
    allowed: dict[Buffer, set[int]] = {}
    for region, k_major in shared_operands(gemm):
        tile, size = region.buffer, region.buffer.dtype.bytes
        layouts = [context.tiles[tile]] if tile in context.tiles else SharedLayout.candidates(tile.extents, size)
        panels = {layout.panel for layout in layouts if layout.panel and (layout.chunk == CHUNK or not k_major)}
        corner = context.multiple(region.start[-1]) * size
        if k_major and region is gemm.b and gemm.metadata:  # a sparse instruction reads twice as far along B's rows
            depth = WGMMA_K_BYTES * gemm.sparsity
            panels = {panel for panel in panels if panel >= depth and corner % depth == 0}
        elif k_major:
            panels = {panel for panel in panels if corner % min(panel, WGMMA_K_BYTES) == 0}
        else:
            # An instruction starts at the edge of a panel, or stays within one.
            width = size * (rows if region is gemm.a else columns)
            alone = width == region.extents[-1] * size
            panels = {
                panel
                for panel in panels
                if (corner % panel == 0 and (alone or width % panel == 0))
                or (panel % width == 0 and corner % width == 0 and width >= CHUNK)
            }
        allowed[tile] = panels & allowed.get(tile, context.panels.get(tile, panels))
    return allowed
