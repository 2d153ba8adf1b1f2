"""Spends the shared memory that a persistent block has left on more stages."""

from __future__ import annotations

from collections.abc import Iterable

from tilec.ir.context import Context
from tilec.ir.scheduled import Channel, ChannelOp, TensorCopy, channels_of
from tilec.ir.stmt import Block, For, walk
from tilec.schedule.channels import deepened, with_channel
from tilec.schedule.memory.shared import spare_shared_bytes

_Change = tuple[Channel, int, str]  # the stages that a channel gets, and why


def deepen_rings(producer: Block, consumer: Block, context: Context) -> tuple[Block, Block]:
    steps = [_second_stages] if context.teams == 1 else [_second_stages, _stages_for_teams, _second_stages_for_teams]
    for changes in steps:
        for channel, stages, reason in changes(producer, consumer, context):
            deeper = deepened(channel, stages, context)
            context.remarks.applied("tma", channel.tiles[0].loc, reason)
            producer, consumer = (with_channel(role, channel, deeper) for role in (producer, consumer))
    return producer, consumer


def stages_to_add(channels: Iterable[Channel], spare: int, context: Context) -> int:
    """To each ring of two teams, which may have as many stages as two blocks would have together."""
    rings = [channel for channel in channels if channel.stages > 1]
    nbytes = sum(_stage_bytes(channel, context) for channel in rings)
    return max(min(spare // nbytes, *(channel.stages for channel in rings)), 0) if nbytes else 0


def _stage_bytes(channel: Channel, context: Context) -> int:
    return sum(context.tiles[ring].stage_bytes for ring in channel.tiles)


def _second_stages(_: Block, consumer: Block, context: Context) -> list[_Change]:
    """For a tile that is loaded once and read through a loop."""

    def spans_a_loop(channel: Channel) -> bool:
        ops = [n for n, stmt in enumerate(consumer) if isinstance(stmt, ChannelOp) and stmt.channel is channel]
        return bool(ops) and any(isinstance(stmt, For) for stmt in walk(consumer[ops[0] : ops[-1]]))

    return _doubled(filter(spans_a_loop, channels_of(consumer)), consumer, context)


def _second_stages_for_teams(_: Block, consumer: Block, context: Context) -> list[_Change]:
    """With one, a team could not have its tile while the other still reads its own."""
    return _doubled(channels_of(consumer), consumer, context)


def _doubled(channels: Iterable[Channel], consumer: Block, context: Context) -> list[_Change]:
    changes, spare = list[_Change](), spare_shared_bytes(consumer, context)
    for channel in channels:
        if channel.stages == 1 and (nbytes := _stage_bytes(channel, context)) <= spare:
            reason = f"`{channel.name}` gets a second stage, so that the next tile's can land early"
            changes.append((channel, 2, reason))
            spare -= nbytes
    return changes


def _stages_for_teams(producer: Block, consumer: Block, context: Context) -> list[_Change]:
    """A ring that two teams drain without a pause between tiles has no time to catch up."""
    loops = [stmt for stmt in walk(consumer) if isinstance(stmt, For)]
    # A ring whose loads go through rewritten tensor maps has been given a map for each stage.
    mapped = {stmt.channel for stmt in walk(producer) if isinstance(stmt, TensorCopy) and stmt.map_address is not None}
    rings = [channel for channel in channels_of(tuple(loops)) if channel.stages > 1 and channel not in mapped]
    more = stages_to_add(rings, spare_shared_bytes(consumer, context), context)
    reason = "`{}` gets {} stages, since two warpgroups share its ring"
    return [(ring, ring.stages + more, reason.format(ring.name, ring.stages + more)) for ring in rings if more]
