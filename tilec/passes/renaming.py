"""Gives each result of a reduction a fragment of its own, where one iteration uses a fragment for several.

A maximum and a sum that share a temporary would otherwise look like one value to the passes that follow them.

>>> from tests.passes import show
>>> show("rename_results", '''
... for k in T.serial(8):
...     T.reduce_max(s, row, dim=1)
...     T.copy(row, C[k, 0])
...     T.reduce_sum(s, row, dim=1)
... ''')
  for k in range(8):
-   row = max of s
-   parallel C[k, i] = row[i]
+   row_max = max of s
+   parallel C[k, i] = row_max[i]
    row = sum of s
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.liveness import overwrites
from tilec.analysis.slicing import escapes
from tilec.ir.context import Context
from tilec.ir.stmt import Block, For, Reduce, Stmt, accesses, redirect, transform


def rename_results(body: Block, context: Context) -> Block:
    fixed = {access.buffer.base for access in accesses(body)} | context.kernel.layouts.keys()

    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, For) or escapes(loop.body):
            return (loop,)
        block = loop.body
        for at, stmt in enumerate(loop.body):
            if not isinstance(stmt, Reduce) or (old := stmt.dst.buffer).scope != "fragment" or old in fixed:
                continue
            ends = (n for n, x in enumerate(block[at + 1 :], at + 1) if isinstance(x, Reduce) and overwrites(x, old))
            if not old.base and overwrites(stmt, old) and (end := next(ends, None)):
                new = replace(old, name=f"{old.name}_{stmt.kind}")
                block = *block[:at], *redirect(block[at:end], {old: new}), *block[end:]
        return (replace(loop, body=block),)

    return transform(body, rule)
