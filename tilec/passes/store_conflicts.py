"""Refuses a parallel loop whose iterations store different values to one place.

A program that lays out its fragments may count on all the updates of a place falling to one thread. There they become
a serial loop within one iteration, which is right under any layout and costs nothing under the intended one.

>>> from tests.passes import show
>>> show("check_parallel_stores", '''
... T.annotate_layout({s: T.Fragment((64, 64), forward_fn=lambda i, j: (i, j))})
... for i, j in T.Parallel(64, 64):
...     row[i] += s[i, j]
... ''')
- parallel row[i] = row[i] + s[i, j]
+ parallel for j in range(64): row[i] = row[i] + s[i, j]
"""

from __future__ import annotations

from tilec.analysis.store_conflicts import first_conflict, serialise_updates
from tilec.ir.context import Context
from tilec.ir.stmt import Block, Parallel, walk


def check_parallel_stores(body: Block, context: Context) -> Block:
    body = serialise_updates(body, context.kernel)
    for loop in walk(body):
        if isinstance(loop, Parallel) and (conflict := first_conflict(loop)):
            raise conflict.error
    return body
