"""Loads an 8-bit operand whose K is not contiguous, with the ldmatrix that transposes 16-bit elements.

That gives a lane two neighbouring rows of the operand at two values of K, and two such words hold four values of K for
both rows. An instruction wants rows that are 8 apart, not neighbours, so the accumulator's layout is permuted to match:
see `Atom.accumulator`.
"""

from __future__ import annotations

from collections.abc import Callable

from tilec.backends.calls import pointer, run
from tilec.backends.matrices import matrix_instruction
from tilec.backends.shuffles import BYTE_PERM, as_words
from tilec.backends.state import Site, unrolled
from tilec.dtypes import uint32
from tilec.errors import Loc
from tilec.hardware.mma import TRANSPOSED_BYTES
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, lt, select
from tilec.ir.stmt import Block, Parallel, Store
from tilec.selection.transposes import transposing_load

ROWS = 16  # of the operand, that one ldmatrix takes for 32 values of K
SELECTORS = ((0x6420, 0x2064), (0x7531, 0x3175))  # for the even and the odd row: in K's order, and swapped


def lower_as_transposed_bytes(loop: Parallel, site: Site) -> Block | None:
    move = transposing_load(loop, site.context)
    if move is None or not site.threads.are_whole():
        return None
    layout = site.context.fragments[move.dst.buffer]

    def source(band: Expr, k: Expr) -> Load:
        first_k, first_row = layout.element(site.warp * WARP, band * TRANSPOSED_BYTES.registers)
        values = {var: var * 0 + index for var, index in zip(loop.vars, (first_k + k, first_row), strict=True)}
        return Load(move.src.buffer, [index.substitute(values) for index in move.src.args])

    return load_transposed_bytes(source, site.context.registers_of(move.dst.buffer), True, site, loop.loc)


def load_transposed_bytes(
    source: Callable[[Expr, Expr], Load], to: Buffer, is_left: bool, site: Site, loc: Loc
) -> Block:
    """Fills the registers `to` by bands of 16 rows and 32 values of K. `source(band, k)` is in a band's first row."""
    words, lane = as_words(to, 4), site.lane
    raw = Buffer.new(f"{to.name}_matrices", (4,), uint32, "local")
    # Lanes 2 and 3 of each quad take their pairs of K in the other order, so that a matrix's rows differ modulo 8.
    quad, matrix = lane % 8 // 2, lane // 8
    k = matrix // 2 * 16 + quad * 4 + (matrix + quad // 2) % 2 * 2 + lane % 2

    def band(number: Expr) -> Block:
        steps = [run(matrix_instruction(False, 4, True)(pointer(raw[0,]), pointer(source(number, k))), loc)]
        stores = []
        for half in range(2):
            for row, (straight, swapped) in enumerate(SELECTORS):
                selector = select(lt(lane % 4, 2), straight, swapped)
                value = BYTE_PERM(raw[half * 2,], raw[half * 2 + 1,], selector, dtype=uint32)
                place = half * 2 + row if is_left else row * 2 + half
                stores.append(Store(words[number * 4 + place,], value, loc=loc))
        return *steps, *stores

    return unrolled("band", words.size // 4, band, loc)
