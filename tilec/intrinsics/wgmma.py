"""The wgmma emitter."""

from __future__ import annotations

from typing import Any

from tilec.dtypes import DType, float16
from tilec.frontend import asynchronous
from tilec.frontend.barriers import as_int32, issue
from tilec.frontend.buffers import as_slice
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here
from tilec.frontend.scalar import condition, static_int
from tilec.hardware.mma import ROW, WGMMA_M
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.intrinsics.descriptors import DescriptorEmitter, DescriptorParams
from tilec.intrinsics.mma import Digits
from tilec.intrinsics.operands import unroll
from tilec.ir.buffer import Region
from tilec.ir.explicit import WgmmaAtom, WgmmaForm
from tilec.ir.expr import Expr, Load, negate, op

_WARPS = WARPGROUP // WARP


class WGMMATensorCoreIntrinEmitter(DescriptorEmitter):
    """Issues wgmma instructions one at a time. It takes the arguments of `TensorCoreIntrinEmitter`.

    `inst_n` sets the instruction's width, which is otherwise the largest multiple of 16 that fits, or 8.

    Its attributes are the instruction's M and N (`wgmma_inst_m`, which is 64, and `wgmma_inst_n`), and a warpgroup's
    instructions (`wgmma_num_inst_m`, `wgmma_num_inst_n`, `wgmma_num_k_atoms`).
    """

    _reader = "wgmma"

    def __init__(self, *args: Any, inst_n: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        widths = [n for n in self._atom.wgmma_widths if self.warp_col_tiles % n == 0]
        if not widths:
            raise error(f"wgmma does not take {self.a_dtype}", "Use TensorCoreIntrinEmitter.")
        if self.block_row_warps % _WARPS or (self.is_m_first and self.block_col_warps > 1):
            raise error(
                f"the {_WARPS} warps of a wgmma lie along M, but block_row_warps is {self.block_row_warps}"
                + (" and is_m_first numbers the warps along N" if self.is_m_first else "")
            )
        if inst_n is not None and inst_n not in widths:
            raise error(f"inst_n is {inst_n}; the widths that divide warp_col_tiles for {self.a_dtype} are {widths}")
        self.wgmma_inst_m = WGMMA_M
        self.wgmma_inst_n = inst_n or max(n for n in widths if n % 16 == 0 or n == 8)
        self.wgmma_num_inst_m, self.wgmma_num_inst_n = self.warp_rows, self.warp_col_tiles // self.wgmma_inst_n
        self.wgmma_num_k_atoms = self.chunk // self.micro_size_k

    def _accumulators(self) -> tuple[DType, ...]:
        is_fp8 = self.a_dtype.is_float and self.a_dtype.bits == 8
        return (*self._atom.accumulators, *([float16] if is_fp8 else []))

    def _row_digits(self) -> tuple[Digits, int]:
        groups = self.block_row_warps // _WARPS
        return [(_WARPS, ROW, self.micro_size_x), (groups, ROW, WGMMA_M * self.warp_rows)], WGMMA_M

    def compute_wgmma_a_desc_params(self, A_region: Any) -> DescriptorParams:
        """A's `DescriptorParams`, for its assigned or annotated layout, or else the widest swizzle.

        `_assign_a_shared_layout` assigns one.
        """
        return self._params("A", self._tile("A", A_region).buffer)

    def compute_wgmma_b_desc_params(self, B_region: Any) -> DescriptorParams:
        """The same for B."""
        return self._params("B", self._tile("B", B_region).buffer)

    def init_wgmma_a_desc(self, desc_a: Any, A_region: Any, a_params: DescriptorParams) -> None:
        """Points a `T.alloc_wgmma_desc()` at a tile or a slice of A."""
        self._point("A", desc_a, self._tile("A", A_region), a_params)

    def init_wgmma_b_desc(self, desc_b: Any, B_region: Any, b_params: DescriptorParams) -> None:
        """The same for B."""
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
        """`T.warpgroup_fence_operand` on the accumulator."""
        asynchronous.warpgroup_fence_operand(C_local_buf)

    def wgmma_fence_a(self, A_buf: Any) -> None:
        """`T.warpgroup_fence_operand` on an A in registers."""
        asynchronous.warpgroup_fence_operand(A_buf)

    def wgmma_arrive(self) -> None:
        """`T.warpgroup_arrive`."""
        asynchronous.warpgroup_arrive()

    def wgmma_commit(self) -> None:
        """`T.warpgroup_commit_batch`."""
        asynchronous.warpgroup_commit_batch()

    def wgmma_wait(self, n: int = 0) -> None:
        """`T.warpgroup_wait`."""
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

    def _widths(self, name: str) -> tuple[int, int]:
        return (WGMMA_M, self._rows) if name == "A" else (self.wgmma_inst_n, self._columns)

    def _check_major(self, name: str, is_k_major: bool) -> None:
        if not is_k_major and self.a_dtype.bits != 16:
            raise error(
                f"wgmma transposes only 16-bit types, and K is not the last dimension of this {self.a_dtype} {name}",
                "Store A as [M, K] and B as [N, K]: a_transposed=False, b_transposed=True.",
            )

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
