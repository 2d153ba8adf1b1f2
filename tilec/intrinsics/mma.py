"""The mma.sync emitter."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilec.dtypes import DType, float64
from tilec.frontend.barriers import as_int32, issue
from tilec.frontend.buffers import as_slice
from tilec.frontend.diagnostics import choice, error, here
from tilec.frontend.element_types import as_dtype
from tilec.frontend.scalar import index, static_bool, static_int
from tilec.hardware.mma import COLUMN, MMA_N, ROW, atom_for
from tilec.hardware.targets import MAX_THREADS, WARP
from tilec.intrinsics.operands import matrix, registers, unroll
from tilec.ir.explicit import MmaAtom, MoveAtoms, RoleWarp
from tilec.ir.expr import ZERO, Expr, Var
from tilec.layout import Fragment
from tilec.layout.fragment import FragmentLayout
from tilec.layout.mapping import static_shape
from tilec.math import cdiv

Digits = list[tuple[int, int, int]]


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    """An atom's M, N and K.

    >>> get_mma_micro_size("int8")
    (16, 16, 32)
    """
    element = as_dtype(dtype)
    return (8, 8, 4) if element is float64 else (16, 16, 256 // element.bits)


def mma_store_index_map(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """The row and column of a lane's register in a 16 x 16 atom of the accumulator.

    >>> mma_store_index_map(5, 6)
    (9, 10)
    """
    return thread_id // 4 + local_id % 4 // 2 * 8, thread_id % 4 * 2 + local_id % 2 + local_id // 4 * 8


class TensorCoreIntrinEmitter:
    """Loads operands, multiplies them by mma.sync and stores the result, one atom or one K step at a time.

    Each warp has `warp_row_tiles` by `warp_col_tiles` elements of the result, and an operand tile is `chunk` deep.
    Warps count from the first of their role, M fastest unless `is_m_first`; `thread_var` numbers the threads otherwise.
    It is built and queried anywhere; its other methods add statements to the kernel that is being traced.

    Its attributes are an atom's M, N and K (`micro_size_x`, `micro_size_y`, `micro_size_k`), a warp's atoms
    (`warp_rows` or `mma_num_inst_m`, `warp_cols` or `mma_num_inst_n`), a lane's elements in one atom (`local_size_a`,
    `local_size_b`, `local_size_out`), and the `threads` of all warps.
    """

    WARP_SIZE = WARP

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Any = None,
    ) -> None:
        self.a_dtype, self.b_dtype, self.accum_dtype = map(as_dtype, (a_dtype, b_dtype, accum_dtype))
        self.a_transposed = static_bool(a_transposed, "a_transposed")
        self.b_transposed = static_bool(b_transposed, "b_transposed")
        self.block_row_warps = static_int(block_row_warps, "block_row_warps", least=1)
        self.block_col_warps = static_int(block_col_warps, "block_col_warps", least=1)
        self.warp_row_tiles = static_int(warp_row_tiles, "warp_row_tiles", least=1)
        self.warp_col_tiles = static_int(warp_col_tiles, "warp_col_tiles", least=1)
        self.chunk, self.reduce_k = static_int(chunk, "chunk", least=1), static_int(reduce_k, "reduce_k", least=1)
        self.num_elems_per_byte, self.is_m_first, self.thread_var = num_elems_per_byte, bool(is_m_first), thread_var
        self.threads = WARP * self.block_row_warps * self.block_col_warps * self.reduce_k
        if num_elems_per_byte != 1:
            raise error("packed operands (num_elems_per_byte) are not supported", "Unpack them into a tile first.")
        if self.threads > MAX_THREADS:
            raise error(f"these warps are {self.threads} threads, and a block may have {MAX_THREADS}")

        atom = atom_for(self.a_dtype, self.b_dtype)
        if atom is None:
            raise error(f"no tensor-core instruction multiplies {self.a_dtype} by {self.b_dtype}")
        self._atom = replace(atom, k=self._depth(atom.k))
        if self.accum_dtype.storage not in (allowed := self._accumulators()):
            raise error(f"this atom accumulates {self.a_dtype} in {' or '.join(allowed)}, not in {self.accum_dtype}")
        is_wide = atom.m > MMA_N and self.warp_col_tiles % (2 * MMA_N) == 0
        self.micro_size_x, self.micro_size_y, self.micro_size_k = atom.m, MMA_N * (1 + is_wide), self._atom.k
        for name, size, unit in (
            ("warp_row_tiles", self.warp_row_tiles, self.micro_size_x),
            ("warp_col_tiles", self.warp_col_tiles, self.micro_size_y),
            ("chunk", self.chunk, self.micro_size_k),
        ):
            if size % unit:
                raise error(f"{name} counts elements and must be a multiple of the atom's {unit}, but is {size}")
        self.warp_rows = self.mma_num_inst_m = self.warp_row_tiles // self.micro_size_x
        self.warp_cols = self.mma_num_inst_n = self.warp_col_tiles // self.micro_size_y
        self.local_size_a = self.micro_size_x * self.micro_size_k // WARP
        self.local_size_b = self.micro_size_y * self.micro_size_k // WARP
        self.local_size_out = self.micro_size_x * self.micro_size_y // WARP
        self._rows, self._columns = (
            self.block_row_warps * self.warp_row_tiles,
            self.block_col_warps * self.warp_col_tiles,
        )

    def _depth(self, usual: int) -> int:
        return usual // 2 if self.chunk == usual // 2 and self.a_dtype is not float64 else usual

    def _accumulators(self) -> tuple[DType, ...]:
        return self._atom.accumulators

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads the warp's atoms of A at `k = rk * chunk + ki * micro_size_k`, from a tile of any layout."""
        self._load("A", A_local_buf, A_shared_buf, ki, rk)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """As `ldmatrix_a`, for B."""
        self._load("B", B_local_buf, B_shared_buf, ki, rk)

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        """Adds one atom's product to C. `k_inner` picks the K step of a fragment; a local array holds only one."""
        m, n, step = (as_int32(value, "an atom's index") for value in (inst_m_idx, inst_n_idx, k_inner))

        def operand(name: str, value: Any, number: Expr, atoms: int, size: int) -> tuple[Any, Expr]:
            if as_slice(value, f"operand {name}").source.scope == "fragment":
                number += step * atoms
            return self._registers(name, value, number * size, size)

        a = operand("A", A_local_buf, m, self.warp_rows, self.local_size_a)
        b = operand("B", B_local_buf, n, self.warp_cols, self.local_size_b)
        c = self._registers("C", C_local_buf, (m * self.warp_cols + n) * self.local_size_out, self.local_size_out)
        issue("an atom", MmaAtom(self._atom, self.micro_size_y, *a, *b, *c, loc=here()))

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """All the warp's atoms of one K step."""
        atoms = self.warp_rows, self.warp_cols
        unroll("mn", atoms, lambda m, n: self.mma_atom(A_local_buf, B_local_buf, C_local_buf, m, n, k_inner))

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Stores and converts the result.

        `C_buf` is a tile, or a tile indexed (atom row, atom column, row, column), or with both ids a matrix, of which
        this block's part is written.
        """
        if (pid_m is None) != (pid_n is None):
            raise error("stmatrix takes both pid_m and pid_n, or neither")
        layout, atom_shape = self._result_layout(), None
        if pid_m is not None:
            corner = index(pid_m) * self._rows, index(pid_n) * self._columns
            target = matrix(C_buf, corner, layout.shape, "the destination of stmatrix")
        elif sum(as_slice(C_buf, "the destination of stmatrix").is_sliced) == 4:
            x, y = atom_shape = self.micro_size_x, self.micro_size_y
            target = matrix(C_buf, [0] * 4, (self._rows // x, self._columns // y, x, y), "the destination of stmatrix")
        else:
            target = matrix(C_buf, (0, 0), layout.shape, "the destination of stmatrix")
        held = self._registers("C", C_local_buf, ZERO, layout.registers)
        issue("stmatrix", MoveAtoms(target, *held, layout, self._warp(), True, atom_shape, loc=here()))

    def make_mma_store_layout(self, local_buf: Any) -> Fragment:
        """The layout of the accumulator."""
        return self._fitted(self._result_layout(), local_buf, "C")

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The layout of operand "A" or "B", for a fragment of any number of K steps."""
        choice("`matrix`", matrix, ("A", "B"))
        shape = static_shape(local_buf.shape, "a fragment's shape")
        steps = cdiv(shape[-1 if self._is_k_major(matrix) else 0], self.micro_size_k)
        return self._fitted(self._operand_layout(matrix, steps), local_buf, matrix)

    def _fitted(self, layout: FragmentLayout, buffer: Any, name: str) -> Fragment:
        if (shape := static_shape(buffer.shape, "a fragment's shape")) != layout.shape:
            raise error(f"this emitter's {name} has the shape {list(layout.shape)}, but `{buffer!r}` has {list(shape)}")
        return Fragment.from_digits(layout)

    def _is_k_major(self, name: str) -> bool:
        return not self.a_transposed if name == "A" else self.b_transposed

    def _registers(self, name: str, value: Any, first: Expr, count: int) -> tuple[Any, Expr]:
        if name == "C":
            return registers(value, self.accum_dtype, first, count, self.make_mma_store_layout)
        dtype = self.a_dtype if name == "A" else self.b_dtype
        return registers(value, dtype, first, count, lambda fragment: self.make_mma_load_layout(fragment, name))

    def _load(self, name: str, array: Any, tile: Any, ki: Any, rk: Any) -> None:
        layout = self._operand_layout(name, 1)
        k = as_int32(rk, "`rk`") * self.chunk + as_int32(ki, "`ki`") * self.micro_size_k
        source = matrix(tile, (0, k) if self._is_k_major(name) else (k, 0), layout.shape, f"the tile of {name}")
        held = self._registers(name, array, ZERO, layout.registers)
        issue("ldmatrix", MoveAtoms(source, *held, layout, self._warp(), loc=here()))

    def _warp(self) -> Expr:
        """Counted from the first thread of the role, unless the user has numbered the threads."""
        if self.thread_var is not None:
            return as_int32(self.thread_var, "thread_var") // WARP
        issue("an atom", RoleWarp(warp := Var.counter("warp", MAX_THREADS // WARP), loc=here()))
        return warp

    def _row_digits(self) -> tuple[Digits, int]:
        """How the warps divide the rows, and the rows from one of a warp's atoms to the next."""
        return [(self.block_row_warps, ROW, self.warp_row_tiles)], self.micro_size_x

    def _warps(self, rows: Digits, columns: Digits) -> Digits:
        return [*columns, *rows] if self.is_m_first else [*rows, *columns]

    def _result_layout(self) -> FragmentLayout:
        rows, step = self._row_digits()
        warps = self._warps(rows, [(self.block_col_warps, COLUMN, self.warp_col_tiles)])
        own = [(self.warp_col_tiles // MMA_N, COLUMN, MMA_N), (self.warp_rows, ROW, step)]
        return self._layout((self._rows, self._columns), self._atom.accumulator(self._atom.m, MMA_N, 1, 1), warps, own)

    def _operand_layout(self, name: str, steps: int) -> FragmentLayout:
        atom, (rows, step) = self._atom, self._row_digits()
        if name == "A":
            size, one = self._rows, atom.operand_a(atom.m, atom.k, 1, 1)
            warps, own = self._warps(rows, [(self.block_col_warps, 0, 0)]), (self.warp_rows, ROW, step)
        else:
            size, one = self._columns, atom.operand_b(MMA_N, atom.k, 1, 1)
            warps = self._warps([(self.block_row_warps, 0, 0)], [(self.block_col_warps, ROW, self.warp_col_tiles)])
            own = self.warp_col_tiles // MMA_N, ROW, MMA_N
        layout = self._layout((size, steps * atom.k), one, warps, [own, (steps, COLUMN, atom.k)])
        return layout if self._is_k_major(name) else layout.transposed()

    def _layout(self, shape: tuple[int, int], one: FragmentLayout, warps: Digits, own: Digits) -> FragmentLayout:
        """The layout of `one` instruction, repeated over the warps and then over each warp's own atoms."""
        return FragmentLayout.of(shape, [*one.thread_digits, *warps], [*one.register_digits, *own])
