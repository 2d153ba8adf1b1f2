"""The statements that scheduling adds: channels, tensor copies, waits and fences."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilec.ir.buffer import Access, Buffer, Region
from tilec.ir.expr import Expr
from tilec.ir.stmt import Block, Queue, Stmt


@dataclass(frozen=True, eq=False)
class Channel:
    """A ring of tiles that the producer fills and the consumers read. Each role counts its own way round."""

    name: str
    tiles: tuple[Buffer, ...]  # the stage is their first index
    stages: int
    full: Buffer  # mbarriers, one a stage
    empty: Buffer
    stage: Buffer  # these three are scalars of each thread
    phase: Buffer
    previous: Buffer

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class ChannelOp(Stmt):
    """The producer does acquire, its loads, and commit. A consumer does wait, its reads, advance, and release.

    Release frees the stage that the last advance left behind, so it may be put off until just before the next.
    """

    kind: Literal["acquire", "commit", "wait", "advance", "release"]
    channel: Channel
    nbytes: int = 0  # what an acquire expects to land

    def accesses(self) -> Iterator[Access]:
        # Readers index by `stage`, so these effects also keep them between the wait and the advance.
        if self.kind != "release":
            yield Access(self.channel.stage, "write", ())
        if self.kind in ("acquire", "advance", "release"):
            yield Access(self.channel.previous, "read" if self.kind == "release" else "write", ())


@dataclass(frozen=True, eq=False)
class TensorCopy(Stmt):
    """A TMA copy between a box of a tensor and a box of a shared tile: a load into `channel`, or else a store.

    `pairs` are the (tensor, tile) dimensions that the copy runs along, and `box` what one instruction takes of each.
    """

    tensor: Region
    tile: Region
    pairs: tuple[tuple[int, int], ...]
    box: tuple[int, ...]
    eviction: str
    channel: Channel | None = None
    multicast: Expr | None = None  # a mask of the cluster's blocks that receive a load
    map_address: Expr | None = None  # of a tensor map in global memory, where the launch passes none

    @property
    def queue(self) -> Queue | None:
        return None if self.channel else "tma_store"

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.tensor.buffer, "read" if self.channel else "write", async_proxy=True)
        yield Access(self.tile.buffer, "write" if self.channel else "read", async_proxy=True)


@dataclass(frozen=True, eq=False)
class Instruction(Stmt):
    """A statement whose lowering is registered with `backends.state.lower_instruction`."""


@dataclass(frozen=True, eq=False)
class Commit(Stmt):
    """Closes a group of cp.async copies."""


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Leaves at most `pending` groups of a queue in flight. What the others did takes effect here."""

    on: Queue
    pending: int
    completed: tuple[Access, ...] = ()
    reads_only: bool = False  # a TMA store need only have read its tile

    def accesses(self) -> Iterator[Access]:
        yield from self.completed


@dataclass(frozen=True, eq=False)
class Prefetch(Stmt):
    """Copies for a later trip. Their loop holds the waits and barriers that order them, so no pass adds any."""

    body: Block
    block_fields = ("body",)


@dataclass(frozen=True, eq=False)
class ProxyFence(Stmt):
    """Makes this thread's stores to shared memory visible to TMA and the tensor cores."""
