"""The wgmma emitter."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Self

from tilec.dtypes import DType, float16
from tilec.frontend import asynchronous
from tilec.frontend.annotate import symbolic
from tilec.frontend.barriers import as_int32, issue
from tilec.frontend.buffers import as_slice
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here
from tilec.frontend.scalar import condition, static_int
from tilec.hardware.mma import ROW, WGMMA_K_BYTES, WGMMA_M, WGMMA_SWIZZLE_CODES, descriptor_offsets
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.intrinsics.mma import Digits, TensorCoreIntrinEmitter
from tilec.intrinsics.operands import matrix, unroll
from tilec.ir.buffer import Buffer, Region
from tilec.ir.explicit import WgmmaAtom, WgmmaForm
from tilec.ir.expr import Expr, Load, negate, op
from tilec.layout import Layout
from tilec.layout.shared import CHUNK, SharedLayout

_WARPS = WARPGROUP // WARP


class SwizzleMode(enum.IntEnum):
    """The codes of a matrix descriptor."""

    NONE = 0
    SWIZZLE_128B = 1
    SWIZZLE_64B = 2
    SWIZZLE_32B = 3

    @property
    def span(self) -> int:
        """The bytes in one row of a panel."""
        return next(panel for panel, code in WGMMA_SWIZZLE_CODES.items() if code == self)


@dataclass(frozen=True, slots=True)
class DescriptorParams:
    """The fields of an operand's descriptor. Offsets are in units of 16 bytes.

    A swizzled K-major descriptor does not say how far apart its panels are. That is `panel_offset`, by default what
    the emitter's own tile has.
    """

    swizzle_mode: SwizzleMode
    leading_byte_offset: int
    stride_byte_offset: int
    is_k_major: bool
    panel_offset: int | None = None


class WGMMATensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """Issues wgmma instructions one at a time. It takes the arguments of `TensorCoreIntrinEmitter`.

    `inst_n` sets the instruction's width, which is otherwise the largest multiple of 16 that fits, or 8.
    """

    def __init__(self, *args: Any, inst_n: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        widths = [n for n in self._atom.wgmma_widths if self.warp_col_tiles % n == 0]
        if not widths:
            raise error(f"wgmma does not take {self.a_dtype}", "Use TensorCoreIntrinEmitter.")
        if self.block_row_warps % _WARPS or (self.is_m_first and self.block_col_warps > 1):
            raise error(
                f"the {_WARPS} warps of a wgmma lie along M, but block_row_warps is {self.block_row_warps}"
                + " and is_m_first numbers the warps along N" * self.is_m_first
            )
        if inst_n is not None and inst_n not in widths:
            raise error(f"inst_n is {inst_n}; the widths that divide warp_col_tiles for {self.a_dtype} are {widths}")
        self.wgmma_inst_m = WGMMA_M
        self.wgmma_inst_n = inst_n or max(n for n in widths if n % 16 == 0 or n == 8)
        self.wgmma_num_inst_m, self.wgmma_num_inst_n = self.warp_rows, self.warp_col_tiles // self.wgmma_inst_n
        self.wgmma_num_k_atoms = self.chunk // self.micro_size_k
        self.a_shared_layout: Layout | None = None
        self.b_shared_layout: Layout | None = None

    def _depth(self, usual: int) -> int:
        return usual

    def _accumulators(self) -> tuple[DType, ...]:
        is_fp8 = self.a_dtype.is_float and self.a_dtype.bits == 8
        return (*self._atom.accumulators, *[float16] * is_fp8)

    def _row_digits(self) -> tuple[Digits, int]:
        groups = self.block_row_warps // _WARPS
        return [(_WARPS, ROW, self.micro_size_x), (groups, ROW, WGMMA_M * self.warp_rows)], WGMMA_M

    def _assign_a_shared_layout(self, layout: Layout) -> Self:
        """Records the layout of A's tile. Without one, the tile's annotation counts, or else the widest swizzle."""
        self.a_shared_layout = layout
        return self

    def _assign_b_shared_layout(self, layout: Layout) -> Self:
        self.b_shared_layout = layout
        return self

    def compute_wgmma_a_desc_params(self, A_region: Any) -> DescriptorParams:
        return self._params("A", self._tile("A", A_region).buffer)

    def compute_wgmma_b_desc_params(self, B_region: Any) -> DescriptorParams:
        return self._params("B", self._tile("B", B_region).buffer)

    def init_wgmma_a_desc(self, desc_a: Any, A_region: Any, a_params: DescriptorParams) -> None:
        """Points a descriptor at a tile or a slice."""
        self._point("A", desc_a, self._tile("A", A_region), a_params)

    def init_wgmma_b_desc(self, desc_b: Any, B_region: Any, b_params: DescriptorParams) -> None:
        self._point("B", desc_b, self._tile("B", B_region), b_params)

    def wgmma_ss_atom(
        self,
        desc_a: Any,
        desc_b: Any,
        C_local_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: DescriptorParams,
        b_params: DescriptorParams,
        clear_accum: Any = False,
        *,
        scale_a: int = 1,
        scale_b: int = 1,
    ) -> None:
        """One instruction. `clear_accum` acts only where `ki` is 0, and a scale of -1 negates its operand."""
        m, n, step = (as_int32(value, "an atom's index") for value in (inst_m_idx, inst_n_idx, ki))
        row = (self._warp() % self.block_row_warps // _WARPS * self.warp_rows + m) * WGMMA_M
        a = self._moved("A", desc_a, a_params, row, step)
        self._issue(a, a_params, desc_b, b_params, C_local_buf, (m, n, step), clear_accum, (scale_a, scale_b))

    def wgmma_rs_atom(
        self,
        A_buf: Any,
        desc_b: Any,
        C_local_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        b_params: DescriptorParams,
        clear_accum: Any = False,
        *,
        scale_a: int = 1,
        scale_b: int = 1,
    ) -> None:
        """As `wgmma_ss_atom`, with A in registers."""
        m, n, step = (as_int32(value, "an atom's index") for value in (inst_m_idx, inst_n_idx, ki))
        a = self._registers("A", A_buf, (step * self.warp_rows + m) * self.local_size_a, self.local_size_a)
        self._issue(a, None, desc_b, b_params, C_local_buf, (m, n, step), clear_accum, (scale_a, scale_b))

    def wgmma_fence_c(self, C_local_buf: Any) -> None:
        asynchronous.warpgroup_fence_operand(C_local_buf)

    def wgmma_fence_a(self, A_buf: Any) -> None:
        asynchronous.warpgroup_fence_operand(A_buf)

    def wgmma_arrive(self) -> None:
        asynchronous.warpgroup_arrive()

    def wgmma_commit(self) -> None:
        asynchronous.warpgroup_commit_batch()

    def wgmma_wait(self, n: int = 0) -> None:
        asynchronous.warpgroup_wait(n)

    def wgmma(
        self,
        A_region: Any,
        B_region: Any,
        C_region: Any,
        clear_accum: Any = False,
        wg_wait: int = 0,
        *,
        scale_a: int = 1,
        scale_b: int = 1,
    ) -> None:
        """All atoms of the tiles as one group. It then leaves `wg_wait` groups in flight, or with -1 does not wait."""
        clear, scales = current().snapshot(condition(clear_accum), "clear"), {"scale_a": scale_a, "scale_b": scale_b}
        b, b_params = self._descriptor("B", B_region)
        if as_slice(A_region, "operand A").source.scope == "shared":
            a, a_params = self._descriptor("A", A_region)

            def atom(k: Any, m: Any, n: Any) -> None:
                self.wgmma_ss_atom(a, b, C_region, m, n, k, a_params, b_params, clear, **scales)
        else:
            self.wgmma_fence_a(A_region)

            def atom(k: Any, m: Any, n: Any) -> None:
                self.wgmma_rs_atom(A_region, b, C_region, m, n, k, b_params, clear, **scales)

        self.wgmma_fence_c(C_region)
        self.wgmma_arrive()
        unroll("kmn", (self.wgmma_num_k_atoms, self.wgmma_num_inst_m, self.wgmma_num_inst_n), atom)
        self.wgmma_commit()
        if static_int(wg_wait, "wg_wait") >= 0:
            self.wgmma_wait(wg_wait)

    def _descriptor(self, name: str, operand: Any) -> tuple[Any, DescriptorParams]:
        tile, descriptor = self._tile(name, operand), asynchronous.alloc_wgmma_desc()
        current().christen(descriptor.source, f"{tile.buffer.name}_descriptor")
        self._point(name, descriptor, tile, params := self._params(name, tile.buffer))
        return descriptor, params

    def _tile(self, name: str, operand: Any) -> Region:
        shape, dtype = (
            ((self._rows, self.chunk), self.a_dtype) if name == "A" else ((self._columns, self.chunk), self.b_dtype)
        )
        self._check_major(name, self._is_k_major(name))
        tile = matrix(operand, (0, 0), shape if self._is_k_major(name) else shape[::-1], f"the tile of {name}")
        buffer = tile.buffer
        if buffer.scope != "shared" or buffer.base is not None or buffer.dtype.storage is not dtype.storage:
            raise error(f"a descriptor of {name} needs a shared tile of {dtype} that is no view, unlike `{buffer}`")
        return tile

    def _check_major(self, name: str, is_k_major: bool) -> None:
        if not is_k_major and self.a_dtype.bits != 16:
            raise error(
                f"wgmma transposes only 16-bit types, and K is not the last dimension of this {self.a_dtype} {name}",
                "Store A as [M, K] and B as [N, K]: a_transposed=False, b_transposed=True.",
            )

    def _params(self, name: str, tile: Buffer) -> DescriptorParams:
        given, layouts = self.a_shared_layout if name == "A" else self.b_shared_layout, current().kernel().layouts
        size, k_major = tile.dtype.bytes, self._is_k_major(name)
        if given is not None:
            panel = given.as_shared(given.get_input_shape(), size, symbolic).panel
        elif isinstance(annotated := layouts.get(tile, (None,))[0], SharedLayout):
            panel = annotated.panel
        else:
            candidates = (layout.panel for layout in SharedLayout.candidates(tile.extents, size) if layout.panel)
            panel = next((panel for panel in candidates if k_major or self._fits_panels(name, panel, 0)), None)
        if panel is None:
            raise error(
                f"no matrix descriptor can address `{tile}` in its layout",
                "Give it rows in multiples of 8, and a layout from tilec.layout.make_wgmma_swizzled_layout.",
            )
        layouts.setdefault(tile, (SharedLayout(tile.extents, size, panel), here()))
        rows, columns = tile.extents[-2:]
        leading, stride = descriptor_offsets(rows, panel, k_major)
        if not k_major and CHUNK < panel == columns * size:
            leading = 0  # there is no second panel
        mode = SwizzleMode(WGMMA_SWIZZLE_CODES[panel])
        return DescriptorParams(mode, leading // CHUNK, stride // CHUNK, k_major, rows * panel // CHUNK)

    def _fits_panels(self, name: str, panel: int, corner: int) -> bool:
        """Whether each instruction on an MN-major tile starts at the edge of a panel, or stays within one."""
        size = self.a_dtype.bytes
        width, total = (WGMMA_M, self._rows) if name == "A" else (self.wgmma_inst_n, self._columns)
        at_edges = corner % panel == 0 and (width == total or width * size % panel == 0)
        return at_edges or (panel % (width * size) == 0 and corner % (width * size) == 0)

    def _point(self, name: str, descriptor: Any, tile: Region, params: DescriptorParams) -> None:
        panel, corner = SwizzleMode(params.swizzle_mode).span, tile.start[-1] * tile.buffer.dtype.bytes
        if params.is_k_major:
            fits = corner.multiple % min(panel, WGMMA_K_BYTES) == 0
        else:
            fits = self._fits_panels(name, panel, corner.multiple)
        if not fits:
            raise error(
                f"an instruction on `{tile!r}` could run over the edge of one of its {panel}-byte panels",
                "Start the slice at a multiple of the instruction's width, or give the tile a narrower swizzle.",
            )
        current().kernel().layouts.setdefault(
            tile.buffer, (SharedLayout(tile.buffer.extents, tile.buffer.dtype.bytes, panel), here())
        )
        asynchronous.set_descriptor(
            descriptor, tile, panel, params.leading_byte_offset, params.stride_byte_offset, False
        )

    def _moved(self, name: str, value: Any, params: DescriptorParams, across: Expr, step: Expr) -> tuple[Load, Expr]:
        """A descriptor, and the bytes from its corner to row or column `across` of K step `step`."""
        self._check_major(name, params.is_k_major)
        descriptor, panel = asynchronous.as_descriptor(value), SwizzleMode(params.swizzle_mode).span
        leading, stride = params.leading_byte_offset * CHUNK, params.stride_byte_offset * CHUNK
        if params.is_k_major:
            rows = self._rows if name == "A" else self._columns
            between = rows * panel if params.panel_offset is None else params.panel_offset * CHUNK
            groups, along, steps = across // 8, step * WGMMA_K_BYTES, (stride, leading if panel == CHUNK else between)
        else:
            groups, along = step * (self.micro_size_k // 8), across * self.a_dtype.bytes
            steps = (leading, stride) if panel == CHUNK else (stride, leading)
        if (skew := descriptor.skew) is None:
            raise error(
                f"the descriptor `{descriptor}` is used before it is set", f"See init_wgmma_{name.lower()}_desc."
            )
        along += skew
        return Load(descriptor.source), groups * steps[0] + along // panel * steps[1] + along % panel - skew

    def _issue(
        self,
        a: tuple[Load | Region, Expr],
        a_params: DescriptorParams | None,
        desc_b: Any,
        b_params: DescriptorParams,
        result: Any,
        indices: tuple[Expr, Expr, Expr],
        clear: Any,
        scales: tuple[int, int],
    ) -> None:
        (m, n, step), width = indices, self.wgmma_inst_n
        scale_a, scale_b = (static_int(scale, "a scale") for scale in scales)
        if not {scale_a, scale_b} <= ({1, -1} if self.a_dtype.is_float else {1}):
            raise error(f"wgmma scales floats by 1 or -1 and integers by 1, not {self.a_dtype} by {scale_a}, {scale_b}")
        column = n * width
        if self.block_col_warps > 1:
            column += self._warp() // self.block_row_warps % self.block_col_warps * self.warp_col_tiles
        form = WgmmaForm(
            self._atom, width, self.a_dtype, self.b_dtype, self.accum_dtype,
            None if a_params is None else not a_params.is_k_major, not b_params.is_k_major, scale_a, scale_b,
        )  # fmt: skip
        b = self._moved("B", desc_b, b_params, column, step)
        c = self._registers("C", result, m * (self.warp_col_tiles // 2) + n * (width // 2), width // 2)
        accumulates = op("or", negate(condition(clear)), op("ne", step, 0))
        issue("an atom", WgmmaAtom(form, *a, *b, *c, accumulates, loc=here()))
