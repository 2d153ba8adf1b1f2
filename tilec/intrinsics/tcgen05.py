"""The tcgen05 emitter. Assembled and simulated, not yet run on hardware."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, Self

from tilec.dtypes import DType, uint32
from tilec.frontend import tensor_memory
from tilec.frontend.annotate import tmem_layout
from tilec.frontend.barriers import as_int32, issue
from tilec.frontend.buffers import as_slice
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import choice, error, here
from tilec.frontend.gemm import blocks_for
from tilec.frontend.scalar import condition, convert, index, static_bool, static_int
from tilec.hardware import tcgen05
from tilec.hardware.tcgen05 import PAIR, Form
from tilec.intrinsics.descriptors import DescriptorEmitter, DescriptorParams
from tilec.intrinsics.operands import unroll
from tilec.ir.buffer import Region
from tilec.ir.expr import ZERO, Expr, Load, negate, op
from tilec.ir.tmem import Tcgen05Atom
from tilec.layout import Layout
from tilec.layout.mapping import static_shape
from tilec.layout.tmem import LANES, TmemLayout


@dataclass(frozen=True, slots=True, eq=False)
class TensorMemoryParams:
    """The part of a tile in tensor memory that an emitter's atoms cover."""

    _region: Region


class TCGEN05TensorCoreIntrinEmitter(DescriptorEmitter):
    """Issues tcgen05.mma instructions one at a time. It takes the arguments of `TensorCoreIntrinEmitter`.

    Only the block's whole tile counts, however the warps divide it. One thread of the role's first warp issues.
    """

    _reader = "tcgen05"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.a_tmem_layout: Layout | None = None
        self.c_tmem_layout: Layout | None = None
        self._chosen: Form | None = None

    def _accumulators(self) -> tuple[DType, ...]:
        if (kind := tcgen05.kind_for(self.a_dtype, self.b_dtype)) is None:
            raise error(f"tcgen05 does not take {self.a_dtype}", "Use TensorCoreIntrinEmitter.")
        return kind.accumulators

    def get_tcgen5_mma_meta(self, m: int, n: int, k: int, disable_2cta: bool, disable_ws: bool = False) -> None:
        """Chooses the instruction for a block's tile of this size, which `meta` then describes.

        Unless they are disabled, it takes a pair of blocks, and `.ws` for fewer than 128 rows.
        """
        m, n, k = (static_int(size, "a tile's size", least=1) for size in (m, n, k))
        pairs, stationary = (not static_bool(flag, "a flag") for flag in (disable_2cta, disable_ws))
        a, b, c = (dtype.storage for dtype in (self.a_dtype, self.b_dtype, self.accum_dtype))
        wanted = Form(a, b, c, m, n, self.a_transposed, not self.b_transposed)
        forms = [*tcgen05.forms_dividing(replace(wanted, m=PAIR * m, blocks=PAIR))] if pairs else []
        alone = (form for form in tcgen05.forms_dividing(wanted) if stationary or not form.weight_stationary)
        forms += sorted(alone, key=lambda form: (-form.rows, not form.weight_stationary))
        form = next((form for form in forms if self._rows % form.rows == 0 and self._columns % form.n == 0), None)
        if form is None or k % form.k:
            raise error(
                f"no tcgen05 instruction divides {m} x {n} x {k} and this emitter's {self._rows} x {self._columns}",
                f"It has 64 or 128 rows, a multiple of {wanted.n_step} columns, and a depth of {wanted.k}.",
            )
        self._chosen = form

    @property
    def _form(self) -> Form:
        """A program that does not choose gets one block, and no `.ws` unless it has too few rows."""
        if self._chosen is None:
            self.get_tcgen5_mma_meta(self._rows, self._columns, self.chunk, True, self._rows % (LANES // 2) == 0)
        assert self._chosen is not None
        return self._chosen

    @property
    def meta(self) -> tuple[int, int, int, int, int]:
        """The instruction's M, N and K, whether it is `.ws`, and whether a pair of blocks runs it."""
        form = self._form
        return form.m, form.n, form.k, int(form.weight_stationary), int(form.blocks == PAIR)

    @property
    def tcgen05_num_inst_m(self) -> int:
        """The instructions along M of the block's tile."""
        return self._rows // self._form.rows

    @property
    def tcgen05_num_inst_n(self) -> int:
        """The instructions along N."""
        return self._columns // self._form.n

    @property
    def tcgen05_num_k_atoms(self) -> int:
        """The instructions along K."""
        return self.chunk // self._form.k

    def compute_tcgen05_instr_desc(self) -> int:
        """The instruction descriptor."""
        return self._form.descriptor

    def make_mma_store_layout(  # type: ignore[override]
        self, tmem_buf: Any, *, operand: Literal["A", "C"] = "C", is_ts: bool = False
    ) -> Layout:
        """Maps the accumulator, or an A in tensor memory, to (lane, column). `is_ts` says that A is there."""
        if choice("`operand`", operand, ("A", "C")) == "A" or is_ts:
            self._form_with_a_in_tmem()
        layout = self._tmem_layout(operand, static_shape(tmem_buf.shape, "a tile's shape"))
        return Layout(layout.shape, lambda *indices: layout.place(indices))

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> NoReturn:
        raise error("tcgen05 reads no operand from registers", 'See make_mma_store_layout(tile, operand="A").')

    def _assign_a_tmem_layout(self, layout: Layout) -> Self:
        """Records the layout of A's tile. It counts if the tile has no annotation."""
        self.a_tmem_layout = layout
        return self

    def _assign_c_tmem_layout(self, layout: Layout) -> Self:
        self.c_tmem_layout = layout
        return self

    def compute_tcgen05_a_desc_params(self, A_buf: Any) -> DescriptorParams:
        """The `DescriptorParams` of an A in shared memory."""
        return self._params("A", self._tile("A", A_buf).buffer)

    def compute_tcgen05_b_desc_params(self, B_buf: Any) -> DescriptorParams:
        """The same for B."""
        return self._params("B", self._tile("B", B_buf).buffer)

    def compute_tcgen05_a_tmem_params(self, A_region: Any) -> TensorMemoryParams:
        """Names an A in tensor memory for the atoms."""
        self._form_with_a_in_tmem()
        return self._tmem_params("A", A_region, self.a_dtype, self.chunk, self.a_tmem_layout)

    def compute_tcgen05_c_tmem_params(self, C_region: Any) -> TensorMemoryParams:
        """Names the accumulator for the atoms."""
        return self._tmem_params("C", C_region, self.accum_dtype, self._columns, self.c_tmem_layout)

    def init_tcgen05_a_desc(self, desc_a: Any, A_buf: Any, a_params: DescriptorParams) -> None:
        """Points a descriptor at a tile or a slice."""
        self._point("A", desc_a, self._tile("A", A_buf), a_params)

    def init_tcgen05_b_desc(self, desc_b: Any, B_buf: Any, b_params: DescriptorParams) -> None:
        """The same for B."""
        self._point("B", desc_b, self._tile("B", B_buf), b_params)

    def tcgen05_ss_atom(
        self,
        desc_a: Any,
        desc_b: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: DescriptorParams,
        b_params: DescriptorParams,
        c_params: TensorMemoryParams,
        instr_desc: Any,
        clear_accum: Any = False,
    ) -> None:
        """One instruction. `clear_accum` acts only where `ki` is 0."""
        m, n, step = (as_int32(value, "an atom's index") for value in (inst_m_idx, inst_n_idx, ki))
        a = self._moved("A", desc_a, a_params, m * self._form.rows, step)
        self._issue(self._form, a, desc_b, b_params, c_params, (m, n, step), instr_desc, clear_accum)

    def tcgen05_ts_atom(
        self,
        desc_b: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: TensorMemoryParams,
        b_params: DescriptorParams,
        c_params: TensorMemoryParams,
        instr_desc: Any,
        clear_accum: Any = False,
    ) -> None:
        """As `tcgen05_ss_atom`, with A in tensor memory."""
        m, n, step = (as_int32(value, "an atom's index") for value in (inst_m_idx, inst_n_idx, ki))
        form = self._form_with_a_in_tmem()
        a = _atom_of(a_params, (m, step), (form.rows, form.k)), ZERO
        self._issue(form, a, desc_b, b_params, c_params, (m, n, step), instr_desc, clear_accum)

    def tcgen05_atom_arrive(self, mbar: Any) -> None:
        """Arrives once, when the atoms so far are over."""
        tensor_memory.tcgen05_mma_arrive(mbar, arrive_2cta=self._form.blocks == PAIR)

    def tcgen05mma(self, A_region: Any, B_region: Any, C_region: Any, mbar: Any, clear_accum: Any = False) -> None:
        """All atoms of the tiles, and the arrival on `mbar` unless that is None."""
        clear, bits = current().snapshot(condition(clear_accum), "clear"), self.compute_tcgen05_instr_desc()
        (b, b_params), c_params = self._descriptor("B", B_region), self.compute_tcgen05_c_tmem_params(C_region)
        if as_slice(A_region, "operand A").source.scope == "tmem":
            held = self.compute_tcgen05_a_tmem_params(A_region)

            def atom(k: Any, m: Any, n: Any) -> None:
                self.tcgen05_ts_atom(b, m, n, k, held, b_params, c_params, bits, clear)
        else:
            a, a_params = self._descriptor("A", A_region)

            def atom(k: Any, m: Any, n: Any) -> None:
                self.tcgen05_ss_atom(a, b, m, n, k, a_params, b_params, c_params, bits, clear)

        unroll("kmn", (self.tcgen05_num_k_atoms, self.tcgen05_num_inst_m, self.tcgen05_num_inst_n), atom)
        if mbar is not None:
            self.tcgen05_atom_arrive(mbar)

    def _widths(self, name: str) -> tuple[int, int]:
        form = self._form
        return (form.rows, self._rows) if name == "A" else (form.n // form.blocks, self._columns // form.blocks)

    def _check_major(self, name: str, is_k_major: bool) -> None:
        if not is_k_major and self.a_dtype.bits == 32:
            raise error(
                f"the atoms transpose no 32-bit type, and K is not the last dimension of this {self.a_dtype} {name}",
                "Use T.tcgen05_gemm, or store A as [M, K] and B as [N, K].",
            )

    def _form_with_a_in_tmem(self) -> Form:
        form = replace(self._form, a_in_tmem=True)
        if self.a_transposed or form not in tcgen05.forms_dividing(form):
            raise error(
                f"{form} cannot take A from tensor memory",
                f"That needs a_transposed=False, disable_ws=True, N in steps of {form.n_step}, and 128 rows on a pair.",
            )
        return form

    def _tmem_layout(self, name: str, shape: tuple[int, ...]) -> TmemLayout:
        form = self._form
        rows, columns = form.rows, form.k if name == "A" else form.n
        if len(shape) < 2 or shape[-2] % rows or shape[-1] % columns:
            raise error(f"a tile of the shape {list(shape)} is not made of this emitter's {rows} x {columns} atoms")
        return form.operand_layout(shape) if name == "A" else form.sum_layout(shape)

    def _tmem_params(
        self, name: str, value: Any, dtype: DType, columns: int, given: Layout | None
    ) -> TensorMemoryParams:
        region = as_slice(value, f"the tile of {name}").region("an atom")
        tile, wanted = region.buffer, (1,) * (len(region.extents) - 2) + (self._rows, columns)
        if tile.scope != "tmem" or tile.dtype.storage is not dtype.storage or region.extents != wanted:
            raise error(f"{name} must be {self._rows} x {columns} of {dtype} in tensor memory, unlike `{region!r}`")
        layouts = current().kernel().layouts
        if tile.base is None and tile not in layouts:
            layouts[tile] = self._tmem_layout(name, tile.extents) if given is None else tmem_layout(tile, given), here()
        return TensorMemoryParams(region)

    def _issue(
        self,
        form: Form,
        a: tuple[Load | Region, Expr],
        desc_b: Any,
        b_params: DescriptorParams,
        c_params: TensorMemoryParams,
        indices: tuple[Expr, Expr, Expr],
        instr_desc: Any,
        clear: Any,
    ) -> None:
        (m, n, step), blocks = indices, blocks_for(form.blocks == PAIR, "an emitter that does not disable 2cta")
        b = self._moved("B", desc_b, b_params, n * (form.n // blocks), step)
        c, bits = _atom_of(c_params, (m, n), (form.rows, form.n)), convert(index(instr_desc, "instr_desc"), uint32)
        accumulates = op("or", negate(condition(clear)), op("ne", step, 0))
        issue("an atom", Tcgen05Atom(form, *a, *b, c, bits, accumulates, blocks_in_group=blocks, loc=here()))


def _atom_of(params: Any, numbers: tuple[Expr, Expr], shape: tuple[int, int]) -> Region:
    if not isinstance(params, TensorMemoryParams):
        raise error(f"`{params!r}` is not what compute_tcgen05_c_tmem_params or compute_tcgen05_a_tmem_params gives")
    region = params._region
    for number, size, extent in zip(numbers, shape, region.extents[-2:], strict=True):
        if number.hi < 0 or number.lo >= extent // size:
            raise error(f"`{region!r}` has atoms 0 to {extent // size - 1} this way, not {number!r}")
    corner = region.at([number * size for number, size in zip(numbers, shape, strict=True)])
    return Region(region.buffer, corner.args, (*region.extents[:-2], *shape))
