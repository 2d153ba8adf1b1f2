"""Allocates and frees tensor memory, and moves it to and from registers."""

from __future__ import annotations

import functools
import textwrap
from typing import Any

import numpy as np

from tilec import dtypes as t
from tilec.backends import clusters, library
from tilec.backends.calls import Comment, Helper, helper, pointer, run
from tilec.backends.state import Site, lower_instruction
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.hardware.tmem import LANE_SHIFT, SHAPES
from tilec.inference.uses import table_lookup
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, eq
from tilec.ir.stmt import Block, Let, Stmt, guarded, store
from tilec.ir.tmem import TMEM_BASE, FreeTmem, ReuseColumns, TmemFence, TmemMove
from tilec.layout.tmem import CELL, QUARTER
from tilec.plan.storage import Storage
from tilec.schedule.memory.tmem_lifetime import has_return


def _bare(name: str, instruction: str) -> Helper:
    return helper(f'DEVICE void {name}() {{ asm volatile("tcgen05.{instruction};" ::: "memory"); }}')


FENCE_BEFORE = _bare("tcgen05_before_thread_sync", "fence::before_thread_sync")
FENCE_AFTER = _bare("tcgen05_after_thread_sync", "fence::after_thread_sync")
_AWAIT_LOADS = _bare("tmem_await_loads", "wait::ld.sync.aligned")
_AWAIT_STORES = _bare("tmem_await_stores", "wait::st.sync.aligned")
_IS_FIRST_WARP = helper("DEVICE bool is_first_warp() { return (int(threadIdx.x) >> 5) == 0; }")
_IS_LAST_WARP_OUT = helper(
    """
    // Each warp calls this once. The last one is ordered after all that the others did before.
    template <int WARPS> DEVICE bool is_last_warp_out(void* counter) {
      unsigned earlier = 0;
      __syncwarp();
      if (threadIdx.x % 32 == 0)
        asm volatile("atom.acq_rel.cta.shared::cta.add.u32 %0, [%1], 1;"
                     : "=r"(earlier) : "r"(shared_address(counter)) : "memory");
      __syncwarp();
      return __shfl_sync(0xffffffff, earlier, 0) == WARPS - 1;
    }
    """,
    library.SHARED_ADDRESS,
)


@functools.cache
def _allocate(blocks: int) -> Helper:
    return helper(
        f"""
        // Run by one warp. It waits until the columns are free, and writes their address to shared memory.
        template <int COLUMNS> DEVICE void tmem_allocate{"_pair" if blocks > 1 else ""}(void* address) {{
          asm volatile("tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [%0], %1;"
                       :: "r"(shared_address(address)), "n"(COLUMNS) : "memory");
          asm volatile("tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;" ::: "memory");
        }}""",
        library.SHARED_ADDRESS,
    )


@functools.cache
def _deallocate(blocks: int) -> Helper:
    return helper(f"""
        template <int COLUMNS> DEVICE void tmem_free{"_pair" if blocks > 1 else ""}(int address) {{
          asm volatile("tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 %0, %1;"
                       :: "r"(address), "n"(COLUMNS) : "memory");
        }}""")


def prologue(storage: Storage, blocks: int, site: Site, have_met: bool = False) -> Block:
    """What all the launch's threads run first. A pair allocates together, once both blocks have started and met."""
    if storage.tmem_address is None:
        return ()
    kernel, slot, loc = site.context.kernel, storage.tmem_address[0,], site.context.kernel.loc
    in_cluster = [clusters.CLUSTER_ARRIVE(), clusters.CLUSTER_WAIT()] if blocks > 1 and not have_met else []
    allocate: list[Stmt] = [run(_allocate(blocks)(pointer(slot), template=storage.tmem_allocation), loc)]
    if has_return(kernel.body):
        allocate.append(store(storage.tmem_address[1,], 0, loc))
    return (
        *(run(call, loc) for call in in_cluster),
        *guarded(_IS_FIRST_WARP(dtype=t.bool_), allocate, loc),
        *(run(call, loc) for call in (FENCE_BEFORE(), *(in_cluster or [library.SYNC_BLOCK()]), FENCE_AFTER())),
        Let(TMEM_BASE, library.UNIFORM(slot), loc=loc),
    )


def address_of(element: Load, context: Context) -> Expr:
    layout = context.tmem[element.buffer]
    lane, slot = map(as_expr, layout.place([cast(index, t.int32) for index in element.args]))
    column = context.columns[element.buffer.root].start + slot * layout.itemsize // CELL
    return TMEM_BASE + lane * (1 << LANE_SHIFT) + column


@lower_instruction.register
def _fence(stmt: TmemFence, site: Site, _: Any) -> Block:
    return (run(FENCE_BEFORE() if stmt.is_before else FENCE_AFTER(), stmt.loc),)


@lower_instruction.register
def _reuse(stmt: ReuseColumns, site: Site, _: Any) -> Block:
    return (Comment(f"from here on `{stmt.tile.buffer.name}` has its columns", loc=stmt.loc),)


@lower_instruction.register
def _free(stmt: FreeTmem, site: Site, _: Any) -> Block:
    kernel, loc, blocks = site.context.kernel, stmt.loc, stmt.blocks_in_group
    free = _deallocate(blocks)(TMEM_BASE, template=stmt.columns)
    if stmt.counter is None:
        return guarded(eq(site.warp, 0), [run(free, loc)], loc)
    is_last = _IS_LAST_WARP_OUT(pointer(stmt.counter), dtype=t.bool_, template=kernel.threads // WARP)
    with_peer = [clusters.CLUSTER_ARRIVE(), clusters.CLUSTER_WAIT()] if blocks > 1 else []
    return run(FENCE_BEFORE(), loc), *guarded(is_last, (run(c, loc) for c in (*with_peer, FENCE_AFTER(), free)), loc)


@lower_instruction.register
def _move(stmt: TmemMove, site: Site, _: Any) -> Block:
    context, transfer, loc, warps = site.context, stmt.transfer, stmt.loc, WARPGROUP // WARP
    registers = context.registers_of(stmt.fragment.buffer)
    starts = np.array(transfer.starts) - min(transfer.starts)
    quarter = (site.warp + site.threads.first // WARP) % warps
    own = quarter * (QUARTER << LANE_SHIFT) + table_lookup(starts, site.warp // warps) + min(transfer.starts)
    address, per_word = Var("address"), CELL // registers.dtype.bytes
    word = "float" if registers.dtype.storage is t.float32 else "unsigned"
    moves = (
        _instruction(stmt.is_store, transfer.shape, piece.repeats, transfer.packs, word)(
            pointer(registers[piece.word * per_word,]), address + piece.offset
        )
        for piece in transfer.pieces
    )
    pin = library.PIN(pointer(registers[0,]), template=registers.size // per_word)
    return (
        Comment(f"{'to' if stmt.is_store else 'from'} tensor memory", loc=loc),
        Let(address, address_of(stmt.tile.at(()), context) + own, loc=loc),
        run(library.SYNC_WARP(), loc),
        *(run(call, loc) for call in (*moves, *([_AWAIT_STORES()] if stmt.is_store else [_AWAIT_LOADS(), pin]))),
    )


@functools.cache
def _instruction(is_store: bool, shape: str, repeats: int, packs: bool, word: str) -> Helper:
    count, letter = repeats * SHAPES[shape].words, "f" if word == "float" else "r"
    name = f"tcgen05_{'st' if is_store else 'ld'}_{shape}_x{repeats}{'_halves' if packs else ''}_{word}"
    packing = (".unpack::16b" if is_store else ".pack::16b") * packs
    opcode = f"tcgen05.{'st' if is_store else 'ld'}.sync.aligned.{shape}.x{repeats}{packing}.b32"
    operands = (
        f"[%0], {library.operand_list(1, count)};" if is_store else f"{library.operand_list(0, count)}, [%{count}];"
    )
    words = library.constraints(letter if is_store else f"={letter}", "d", count)
    constraints = f':: "r"(address), {words}' if is_store else f': {words} : "r"(address)'
    text = "\n".join(f'    "{line} "' for line in textwrap.wrap(operands, 110))
    return helper(
        f"DEVICE void {name}(void* registers, int address) {{\n"
        f"  {word}* d = ({word}*)registers;\n"
        f'  asm volatile("{opcode} "\n{text}\n'
        + textwrap.fill(f'{constraints} : "memory");', 116, initial_indent="    ", subsequent_indent="      ")
        + "\n}"
    )
