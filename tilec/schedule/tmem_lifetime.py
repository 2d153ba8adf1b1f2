"""Frees a kernel's tensor memory once all threads are done with it."""

from __future__ import annotations

from tilec.ir.context import Context
from tilec.ir.stmt import Barrier, Block
from tilec.ir.tmem import FreeTmem, TmemFence
from tilec.schedule.storage import Storage


def free_tensor_memory(body: Block, storage: Storage, context: Context) -> Block:
    if not storage.columns:
        return body
    loc = context.kernel.loc
    meet = TmemFence(True, loc=loc), Barrier(loc=loc), TmemFence(False, loc=loc)
    return *body, *meet, FreeTmem(storage.tmem_allocation, loc=loc)
