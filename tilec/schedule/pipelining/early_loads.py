"""Starts a pipelined loop's small loads into registers, such as a GEMM's scales, one iteration before they are used.

Legal since the kernel does not write the tensor, the address follows from the loop's variable, and a load for an
iteration that never comes is harmless: all are held to the tensor's shape.

>>> from tests.passes import show
>>> show("load_early", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.gemm(a, b, s, clear_accum=True)
...     for i, j in T.Parallel(64, 64):
...         acc[i, j] += s[i, j] * C[0, k]
... ''')
  parallel acc[i, j] = 0.0
  parallel a_held[i, j] = a[i, j]
+ next_C = C[0, 0]
  for k in range(8):
    wgmma s = a_held @ b
-   parallel acc[i, j] = acc[i, j] + s[i, j] * C[0, k]
+   parallel acc[i, j] = acc[i, j] + s[i, j] * next_C
+   next_C = C[0, k + 1]
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.slicing import escapes
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var
from tilec.ir.stmt import Block, For, Gemm, Let, Parallel, Stmt, Store, store, transform, walk, written

MOST_REGISTERS = 8


def load_early(body: Block, context: Context) -> Block:
    changed = {None, *map(context.memory, written(body))}

    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, For) or not loop.stages or not any(isinstance(stmt, Gemm) for stmt in loop.body):
            return (loop,)
        before: Block = ()
        for at in reversed(range(len(loop.body))):
            if isinstance(user := loop.body[at], Parallel) and (loads := _loads(loop, user, changed, context)):
                first, loop = _moved(loop, user, loads, context)
                before += first
        return *before, loop

    return transform(body, rule)


def _loads(loop: For, user: Parallel, changed: set[Buffer | None], context: Context) -> dict[Load, Expr]:
    """Each load that moves with the loop, and the same in terms of nothing else that an iteration computes."""
    if not all(isinstance(stmt, Let | Store) for stmt in user.body):
        return {}
    if any(buffer.scope != "fragment" for buffer in written([user])):
        return {}
    formulas: dict[Var, Expr] = {}
    for stmt in (*loop.body, *user.body):
        if isinstance(stmt, Let) and not stmt.value.reads_memory:
            formulas[stmt.var] = stmt.value.substitute(formulas)
    unknown = {var for stmt in walk(loop.body) if stmt is not user for var in stmt.binds} - formulas.keys()
    loads = {}
    for load in (element for stmt in user.body for element in stmt.elements()):
        plain, tensor = load.substitute(formulas), load.buffer
        if tensor.scope != "global" or tensor.root.address is not None or context.memory(tensor) in changed:
            continue
        is_known = unknown.isdisjoint(plain.variables) and not any(index.reads_memory for index in load.args)
        is_fixed = all(x.variables.isdisjoint((*unknown, *formulas, loop.var)) for x in tensor.geometry)
        if is_known and is_fixed and loop.var in plain.variables:
            loads[load] = plain
    return loads


def _moved(loop: For, user: Parallel, loads: Mapping[Load, Expr], context: Context) -> tuple[Block, For]:
    """The loads for the first iteration, and the loop in which each iteration starts those of the next."""
    assert user.layout is not None
    spread = [load for load, plain in loads.items() if not plain.variables.isdisjoint(user.vars)]
    needed = len(loads) + (user.layout.registers - 1) * len(spread)
    names = " and ".join(dict.fromkeys(f"`{load.buffer.name}`" for load in loads))
    obstacle = "the loop has a break or a continue" if escapes(loop.body) else None
    effects = Effects(loop.body, context)
    if effects.acquire and any(effects.may_change(load.buffer) for load in loads):
        obstacle = f"{names} may change at the acquire of line {effects.acquire.loc.line}"
    doubt = f"{names} would hold {needed} more registers" if needed > MOST_REGISTERS else None
    if all(
        x.substitute({loop.var: loop.var * 0}) == x.substitute({loop.var: loop.var * 0 + 1}) for x in loads.values()
    ):
        doubt = f"iterations in a row read the same elements of {names}, which are then in the cache"
    if not context.decide("early_loads", user.loc, f"the loads of {names} start an iteration early", obstacle, doubt):
        return (), loop
    held: dict[Expr, Load] = {}
    for load in loads:
        name = f"next_{load.buffer.name}"
        if load in spread:
            held[load] = Buffer.new(name, user.shape, load.dtype, "fragment", user.loc)[user.vars]
            context.fragments[held[load].buffer] = user.layout
        else:
            held[load] = Buffer.new(name, (), load.dtype, "local", user.loc)[()]

    def fetch(iteration: Expr) -> Block:
        stores = {x: store(held[x], plain.substitute({loop.var: iteration}), user.loc) for x, plain in loads.items()}
        together = tuple(stores.pop(load) for load in spread)
        return *([replace(user, body=together)] if together else []), *stores.values()

    def from_registers(expr: Expr) -> Expr:
        return expr.rewrite(lambda node: held.get(node, node))

    at, fed = loop.body.index(user), replace(user, body=tuple(stmt.map_operands(from_registers) for stmt in user.body))
    ahead = [replace(stmt, lag=-1) for stmt in fetch(loop.var + 1)]
    return fetch(loop.var * 0), replace(loop, body=(*loop.body[:at], fed, *ahead, *loop.body[at + 1 :]))
