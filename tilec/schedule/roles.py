"""Splits a kernel into its producer, its issuer and its consumers. Each keeps the control flow and scalars it needs.

>>> from tests.passes import show
>>> show("split_roles", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=3):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc)
... ''')
+ producer:
    for k in range(8):
      acquire a
      tma A to a
      commit a
+ consumer:
+   for k in range(8):
      wait a
      wgmma acc += a @ a, from 0 if k == 0
      if 0 < k:
        release a
      advance a
    release a
"""

from __future__ import annotations

from tilec.analysis.slicing import backward_slice, without_dead_code
from tilec.ir.explicit import awaits_last_kernel
from tilec.ir.map_updates import MapUpdate
from tilec.ir.scheduled import BySpareWarps, ChannelOp, channel_of
from tilec.ir.stmt import Block, Let, Stmt, read, transform, walk
from tilec.ir.tmem import ByIssuer


def _is_producers(stmt: Stmt) -> bool:
    if isinstance(stmt, ChannelOp):
        return stmt.kind in ("acquire", "commit")
    if isinstance(stmt, MapUpdate):
        return stmt.by_producer
    return channel_of(stmt) is not None


def split_roles(body: Block) -> tuple[Block, Block]:
    """(producer, consumers); the producer is empty if there are no channels."""
    consumers = transform(body, lambda stmt: [] if _is_producers(stmt) else [stmt])
    spare = set(walk(stmt for stmt in walk(body) if isinstance(stmt, BySpareWarps)))
    producer = backward_slice(body, lambda stmt: _is_producers(stmt) or awaits_last_kernel(stmt) or stmt in spare)
    return producer if any(map(_is_producers, walk(producer))) else (), without_dead_code(consumers)


def split_spare_warps(producer: Block) -> tuple[Block, Block]:
    """What the producer's first warp runs, and what the other three do. They go round a ring as its commits do."""
    own = set(walk(stmt for stmt in walk(producer) if isinstance(stmt, BySpareWarps)))
    loader = without_dead_code(transform(producer, lambda stmt: [] if isinstance(stmt, BySpareWarps) else [stmt]))
    own |= {s for s in walk(producer) if isinstance(s, ChannelOp) and s.kind == "commit" and s.channel.landed}
    return loader, backward_slice(producer, lambda stmt: stmt in own or awaits_last_kernel(stmt))


def split_issuer(consumer: Block) -> tuple[Block, Block]:
    """(issuer, consumers). The issuer also reads the channels that tell it which tile comes next."""
    own = {stmt for wrapper in walk(consumer) if isinstance(wrapper, ByIssuer) for stmt in walk(wrapper.body)}
    messages = read(stmt for stmt in walk(backward_slice(consumer, own.__contains__)) if isinstance(stmt, Let))
    own |= {s for s in walk(consumer) if isinstance(s, ChannelOp) and not messages.isdisjoint(s.channel.tiles)}
    own.update(filter(awaits_last_kernel, walk(consumer)))
    issuer = transform(backward_slice(consumer, own.__contains__), lambda s: s.body if isinstance(s, ByIssuer) else [s])
    return issuer, without_dead_code(transform(consumer, lambda stmt: [] if isinstance(stmt, ByIssuer) else [stmt]))
