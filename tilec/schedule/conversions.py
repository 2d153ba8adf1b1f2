"""Moves the loops that only turn a loaded tile into a GEMM's operand to the producer's three spare warps.

The operand joins the loaded tile's ring. The loads of a stage signal those warps, and they signal the consumers. Legal
if the loops are the loaded tile's only readers, need nothing that only the consumers know, and set all of the operand.

>>> from tests.passes import show
>>> show("convert_in_producer", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=3):
...     T.copy(A[k * 64, 0], a)
...     for i, j in T.Parallel(64, 64):
...         b[i, j] = a[j, i] * 2
...     T.gemm(b, b, acc)
... ''', producer_converts=True)
  for k in range(8):
    acquire a
    tma A to a
+   Conversion:
+     parallel b[a_stage, i, j] = a[a_stage, j, i] * 2.0
    commit a
    wait a
-   parallel b[i, j] = a[a_stage, j, i] * 2.0
+   wgmma acc += b @ b, from 0 if k == 0
    advance a
    release a
-   wgmma acc += b @ b, from 0 if k == 0
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.moves import move_of
from tilec.analysis.versions import Version, find_versions
from tilec.dtypes import uint64
from tilec.hardware.targets import WARPGROUP, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.scheduled import Channel, ChannelOp, Conversion, has_gathers
from tilec.ir.stmt import (
    Block,
    Draw,
    For,
    Gemm,
    If,
    Let,
    Parallel,
    Store,
    read,
    replace_statements,
    touched,
    walk,
    written,
)
from tilec.schedule.channels import new_channel, producers_view, with_channel
from tilec.schedule.memory.registers import may_share_sm
from tilec.schedule.memory.shared import spare_shared_bytes


def convert_in_producer(body: Block, context: Context) -> Block:
    if not context.target.has(Feature.WGMMA):
        return body
    for name in [stmt.channel.name for stmt in walk(body) if isinstance(stmt, ChannelOp) and stmt.kind == "wait"]:
        steps = [stmt for stmt in walk(body) if isinstance(stmt, ChannelOp) and stmt.channel.name == name]
        loop = next((x for x in walk(body) if isinstance(x, For) and all(step in x.body for step in steps)), None)
        if loop is None or [step.kind for step in steps] != ["acquire", "commit", "wait", "advance", "release"]:
            continue
        wait, advance, release = map(loop.body.index, steps[2:])
        loops = _with_their_readers(loop.body[wait + 1 : advance], loop.body[release + 1 :])
        if (operand := _operand_of(loops, loop, body)) is None:
            continue
        channel = steps[0].channel
        benefit = f"the producer's spare warps compute `{operand.tile.name}`, ahead of its GEMM"
        obstacle = _obstacle(channel, loops, operand.tile, body, context)
        doubt = _doubt(channel, loops, operand.tile, loop, body, context)
        if context.decide("producer_converts", loops[0].loc, benefit, obstacle, doubt):
            body = _converted(steps, loops, operand, body, context)
    return body


def _with_their_readers(loops: Block, later: Block) -> Block:
    """A conversion may pass through registers."""
    for stmt in later:
        if not isinstance(stmt, Parallel) or not any(x.scope == "fragment" for x in written(loops) & read([stmt])):
            break
        loops += (stmt,)
    return loops


def _operand_of(loops: Block, around: For, body: Block) -> Version | None:
    """The one shared tile that these parallel loops fill, if only later GEMMs of the same iteration use it."""
    tiles = [buffer for buffer in written(loops) if buffer.scope != "fragment"]
    if len(tiles) != 1 or tiles[0].scope != "shared" or not all(isinstance(stmt, Parallel) for stmt in loops):
        return None
    match find_versions(tiles[0], body):
        case [Version() as version] if version.block is around.body and version.filled.all() and version.users:
            are_gemms = all(isinstance(user, Gemm) and user.queue for user in version.users)
            return version if are_gemms and all(fill in loops for fill in version.fills) else None
    return None


def _more_bytes(channel: Channel, tile: Buffer, context: Context) -> int:
    return (channel.stages - 1) * context.tiles[tile].nbytes


def _obstacle(channel: Channel, loops: Block, tile: Buffer, body: Block, context: Context) -> str | None:
    if has_gathers(body) or context.teams > 1 or not context.block.are_whole(WARPGROUP):
        return "that takes a producer of four warps which does not gather, for one team of whole warpgroups"
    own = written(loops) - {tile}
    if shared := own & touched(replace_statements(body, dict.fromkeys(loops, ()))).keys():
        return f"the consumers need `{min(x.name for x in shared)}` too"
    others = read(loops) - {*own, *channel.tiles, channel.stage}
    if other := next((x for x in touched(loops) if x in others and not context.is_constant(x)), None):
        return f"it also reads `{other.name}`, which does not arrive with `{channel.name}`"
    taint = producers_view(body, context)
    outer = {var for stmt in walk(loops) for expr in stmt.expressions() for var in expr.variables}
    outer -= {var for stmt in walk(loops) for var in stmt.binds}
    is_plain = all(isinstance(x, Parallel | Let | Store | If | For) and not isinstance(x, Draw) for x in walk(loops))
    if not is_plain or any(map(taint.in_value, outer)):
        return "it does more than compute, or depends on the block's own results"
    if _more_bytes(channel, tile, context) > spare_shared_bytes(body, context):
        return f"shared memory has no room for {channel.stages} stages of `{tile.name}`; use fewer stages"
    return None


def _doubt(channel: Channel, loops: Block, tile: Buffer, around: For, body: Block, context: Context) -> str | None:
    if not all(isinstance(loop, Parallel) and move_of(loop.body) for loop in loops):
        return "three warps would do the arithmetic of all the others"
    taken = context.target.shared_bytes - spare_shared_bytes(body, context)
    more = taken + _more_bytes(channel, tile, context)
    if may_share_sm(body, taken, context) and not may_share_sm(body, more, context):
        return "the operand's ring would keep a second block off the SM"
    return None


def _converted(steps: list[ChannelOp], loops: Block, operand: Version, body: Block, context: Context) -> Block:
    _, commit, wait, advance, release = steps
    old, loc = commit.channel, loops[0].loc
    (ring,) = new_channel([operand.tile], old.stages, context).tiles
    edits = Edits()
    edits.replaced = dict.fromkeys((commit, wait, advance, release, *loops), ())
    edits.replaced[loops[0]] = [Conversion(loops, old, loc=loc), commit]
    edits.before[operand.users[0]].append(wait)
    edits.after[operand.users[-1]] += [advance, release]
    for stmt in (loops[0], *operand.users):
        edits.rename(stmt, operand.tile, ring, (old.stage[()],))
    landed = Buffer.new(f"{old.name}_landed", old.full.shape, uint64, "shared")
    return with_channel(edits.apply(body), old, replace(old, tiles=(*old.tiles, ring), landed=landed))
