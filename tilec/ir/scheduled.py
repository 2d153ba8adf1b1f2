"""The statements that scheduling adds: channels, tensor copies, waits and fences."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tilec.hardware.tma import Im2col
from tilec.ir.buffer import Access, Buffer, Mode, Region
from tilec.ir.expr import Expr, Load, Op, Var
from tilec.ir.stmt import Block, Parallel, Queue, Stmt, walk

Step = Literal[
    "acquire", "commit", "reserve", "publish", "drain", "wait", "advance", "release", "claim", "finish", "retire"
]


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
    blocks: int = 1  # of the cluster, which fill each other's rings and so free a stage together
    # It hands tensor memory from the issuer of tcgen05.mma to the threads, and has no tiles.
    is_accumulator: bool = False
    parts: int = 1  # of that accumulator's rows, each with its own issuer, warpgroup and mbarriers
    gathers: bool = False  # all the producer's threads fill it, by cp.async, and each arrives when its own part is in
    counts_bytes: bool = True  # one thread fills it, or a part of it, and arrives for that
    # One issuer serves a pair of blocks. It waits on the even block's barriers, where both blocks' loads or releases
    # count, and its commits arrive in both.
    is_paired: bool = False
    has_answers: bool = False  # launch control fills it, and the producer reads each stage too, before its commit
    landed: Buffer | None = None  # mbarriers on which the loads count instead, if a `Conversion` follows them
    is_relayed: bool = False  # it has no tiles, and is full while the block has its turn at a semaphore

    def __repr__(self) -> str:
        return self.name

    @property
    def barriers(self) -> list[Buffer]:
        return [self.full, self.empty, *([self.landed] if self.landed else [])]


@dataclass(frozen=True, eq=False)
class ChannelOp(Stmt):
    """The producer does acquire, its loads, and commit. A consumer does wait, its reads, advance, and release.

    Release frees the stage that the last advance left behind, so it may be put off until just before the next.
    A producer that fills a stage with its own stores does reserve and publish. Drain waits until all stages are free.
    The issuer of tcgen05.mma fills a stage between claim and finish, and retires one in place of a release. Finish and
    retire take effect when its MMAs are over.
    """

    kind: Step
    channel: Channel
    nbytes: int = 0  # what an acquire expects to land
    is_fenced: bool = False  # a release that follows a proxy fence and a barrier
    spared: Expr | None = None  # of `nbytes`, what trimmed boxes leave out

    @property
    def position_effects(self) -> tuple[set[Buffer], set[Buffer]]:
        """(reads, writes) that keep it in order. Readers index by `stage`, so they stay between wait and advance."""
        channel = self.channel
        if self.kind == "release":
            return set(), {channel.previous}
        return set(), {channel.stage, channel.previous} if self.kind in ("acquire", "advance") else {channel.stage}


def channels_of(block: Block) -> list[Channel]:
    return list(dict.fromkeys(stmt.channel for stmt in walk(block) if isinstance(stmt, ChannelOp | Relay)))


def has_gathers(block: Block) -> bool:
    return any(channel.gathers for channel in channels_of(block))


def has_wide_producer(block: Block) -> bool:
    """Whether the producer of this role, or this producer, is a whole warpgroup."""
    return has_busy_producer(block) or any(channel.is_relayed for channel in channels_of(block))


def narrowing_options(block: Block) -> str:
    """The options with which a wide producer would be one thread, as a remark spells them."""
    channels = channels_of(block)
    reasons = {
        "producer_gathers": any(channel.gathers for channel in channels),
        "producer_converts": any(channel.landed for channel in channels),
        "relay_semaphores": any(channel.is_relayed for channel in channels),
    }
    return " and ".join(f"{name}=False" for name, holds in reasons.items() if holds)


def has_busy_producer(block: Block) -> bool:
    """Whether its warps move data themselves, for which they need more registers."""
    return any(channel.gathers or channel.landed for channel in channels_of(block))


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
    receivers: int = 1  # their number
    by_each_warp: bool = False  # each warp stores a box of its own
    adds: bool = False  # a store adds to the tensor, atomically
    map_address: Expr | None = None  # of a tensor map in global memory, where the launch passes none
    im2col: Im2col | None = None  # the box's rows are the pixels of this walk, from the corner on
    taps: tuple[Expr, ...] = ()  # and each is read so far along W and H
    trimmed_if: Expr | None = None  # where this holds, `trimmed` is loaded in its place
    trimmed_extents: tuple[int, ...] = ()  # these two go along `pairs`
    trimmed_box: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.tile.extents) * self.tile.buffer.dtype.bytes

    @property
    def dimensions(self) -> list[tuple[int, int]]:
        """As `pairs`, which were made before the tile got its leading dimension of stages."""
        shift = len(self.tile.extents) - 1 - self.pairs[-1][1]
        return [(outer, inner + shift) for outer, inner in self.pairs]

    @property
    def trimmed(self) -> TensorCopy:
        """The parts of a multicast move up, so that the shorter ones adjoin too."""
        tensor, tile = self.tensor, self.tile
        for (outer, inner), kept in zip(self.dimensions, self.trimmed_extents, strict=True):
            if cut := tensor.extents[outer] - kept:
                shift = tile.start[inner] // tile.extents[inner] * -cut
                tensor, tile = tensor.part(outer, shift, kept), tile.part(inner, shift, kept)
        return replace(self, tensor=tensor, tile=tile, box=self.trimmed_box, trimmed_if=None)

    @property
    def queue(self) -> Queue | None:
        return None if self.channel else "tma_store"

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        mode: Mode = "read" if self.channel else "atomic" if self.adds else "write"
        yield Access(self.tensor.buffer, mode, None, True, "add" if self.adds else "")
        yield Access(self.tile.buffer, "write" if self.channel else "read", async_proxy=True)


@dataclass(frozen=True, eq=False)
class Gather(Parallel):
    """A load into `channel` that is no box. The producer's whole warpgroup makes it, by cp.async or by gather4."""

    channel: Channel | None = None
    nbytes: int = 0  # that TMA brings


def channel_of(stmt: Stmt) -> Channel | None:
    """For a step of a channel, or a load into one."""
    return stmt.channel if isinstance(stmt, ChannelOp | TensorCopy | Gather | BySpareWarps) else None


@dataclass(frozen=True, eq=False)
class Instruction(Stmt):
    """A statement whose lowering is registered with `backends.state.lower_instruction`."""


@dataclass(frozen=True, eq=False)
class PrefetchBox(Instruction):
    """Fetches into L2 what `load` will bring from this box of its tensor. It has no effect on any value."""

    tensor: Region
    load: TensorCopy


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
class SelfOrdered(Stmt):
    """Work that comes with the waits and barriers that order it, so that no later pass adds any inside."""

    body: Block
    block_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Prefetch(SelfOrdered):
    """The cp.async copies for a later iteration of a loop."""


@dataclass(frozen=True, eq=False)
class BySpareWarps(SelfOrdered):
    """Work for the producer's warps besides the one that loads. It fills a stage of `channel`."""

    channel: Channel


@dataclass(frozen=True, eq=False)
class Conversion(BySpareWarps):
    """Parallel loops that run once a stage's loads have landed.

    They keep the consumers' layouts. Each spare warp does the work of several of theirs, one after another.
    """


@dataclass(frozen=True, eq=False)
class Relay(BySpareWarps):
    """A semaphore's wait and its signal. Between the two, the consumers have the stage."""


@dataclass(frozen=True, eq=False)
class WarpStore(SelfOrdered):
    """Each warp stores one piece of a fragment through a buffer of its own."""

    columns: range  # of those that the warp holds


@dataclass(frozen=True, eq=False)
class DrawTile(Stmt):
    """Takes the next number below `count` from the launch's counter, which the last draw sets back to zero."""

    result: Var
    count: Expr
    binding_fields = ("result",)


@dataclass(frozen=True, eq=False)
class CancelLaunch(Instruction):
    """Tries to cancel a cluster that has yet to start, and waits until the answer is in the channel's stage."""

    channel: Channel


def cancelled_block(answer: Load) -> Expr:
    """From the first word of an answer: the first block of the cancelled cluster, or -1 if there was none."""
    return Op("cancelled_block", (answer,), answer.dtype)


@dataclass(frozen=True, eq=False)
class PingPongBarrier(Stmt):
    """The block's warpgroups hand one token round, in order. The last starts it, and the first takes it in the end."""

    kind: Literal["start", "take", "pass", "end"]


@dataclass(frozen=True, eq=False)
class Hold(Stmt):
    """Keeps the arithmetic on `fragment` ahead of the next wait, by waiting again for a stage that is already full."""

    channel: Channel
    fragment: Buffer


@dataclass(frozen=True, eq=False)
class KeepAlive(Stmt):
    """Uses every register of an array in a way that does nothing, and that ptxas cannot remove."""

    array: Buffer


@dataclass(frozen=True, eq=False)
class Anchor(Instruction):
    """Writes each register of a fragment with its own value, in a way that ptxas cannot move."""

    fragment: Buffer


def warp_uniform(value: Expr) -> Expr:
    """Says that all lanes have the same value, which lets ptxas use uniform registers."""
    return Op("warp_uniform", (value,), value.dtype)


@dataclass(frozen=True, eq=False)
class ProxyFence(Stmt):
    """Makes this thread's stores to shared memory visible to TMA and the tensor cores."""
