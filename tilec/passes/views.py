"""Turns accesses through a view of a tile into accesses to the tile itself, whose layout then serves both.

Views that change the type of shared or local memory stay: they are resolved by bytes when addresses are formed.

>>> from tests.passes import show
>>> show("resolve_views", '''
... flat = T.reshape(a, (4096,))
... flat[tx] = 1
... ''')
- flat[thread] = 1.0
+ a[thread // 64, thread % 64] = 1.0
"""

from __future__ import annotations

from dataclasses import replace

from tilec.errors import ProgramError
from tilec.ir.buffer import Buffer, Region, flatten, unflatten
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, reinterpret
from tilec.ir.stmt import Block, Gemm, Parallel, Stmt, Store, accesses, copy, redirect, transform
from tilec.ir.tmem import is_left_running
from tilec.passes.gathers import name_nested_gathers


def resolve_views(body: Block, context: Context) -> Block:
    views = dict.fromkeys(a.buffer for a in accesses(body) if _is_resolved(a.buffer))
    if not views:
        return body
    body = name_nested_gathers(body, context)
    body = transform(body, lambda stmt: _with_plain_operands(stmt) if isinstance(stmt, Gemm) else [stmt])
    resized = dict.fromkeys(v.root for v in views if v.scope == "fragment" and v.dtype.bits != v.root.dtype.bits)
    for fragment in resized:
        body = _moved_to_shared(body, fragment, [view for view in views if view.root is fragment], context)
    return transform(body, lambda stmt: [_on_roots(stmt)])


def _is_resolved(buffer: Buffer) -> bool:
    """A view of tensor memory stays, with a layout of its own."""
    return buffer.base is not None and buffer.scope not in ("global", "tmem")


def _with_plain_operands(gemm: Gemm) -> list[Stmt]:
    before: list[Stmt] = []
    after: list[Stmt] = []

    def plain(region: Region, is_result: bool = False) -> Region:
        view, root = region.buffer, region.buffer.root
        if not _is_resolved(view):
            return region
        if view.dtype is root.dtype and view.extents[-2:] == root.extents[-2:]:
            leading = unflatten(flatten(region.start[:-2], view.extents[:-2]), root.extents[:-2])
            return Region(root, (*leading, *region.start[-2:]), (1,) * len(leading) + region.extents[-2:])
        tile = Buffer.new(f"{view.name}_tile", region.extents[-2:], view.dtype, view.scope, gemm.loc).whole()
        if not (is_result and gemm.clear == TRUE):
            before.append(copy(region, tile, gemm.loc))
        if is_left_running(gemm):
            problem = f"a GEMM that does not wait cannot take the view `{view.name}`"
            raise ProgramError(problem, gemm.loc, "Use T.gemm, which copies it.")
        if is_result:
            after.append(copy(tile, region, gemm.loc))
        return tile

    gemm = replace(gemm, a=plain(gemm.a), b=plain(gemm.b), c=plain(gemm.c, is_result=True))
    return [*before, gemm, *after]


def _moved_to_shared(body: Block, fragment: Buffer, views: list[Buffer], context: Context) -> Block:
    """An element of such a view would span several threads' registers, so the views see a copy in shared memory."""
    mirror = replace(fragment, name=f"{fragment.name}_bytes", scope="shared")
    moved = {view: replace(view, scope="shared", base=mirror) for view in views}
    context.remarks.declined(
        "view", views[0].loc, f"a view of `{fragment.name}` changes the element size, so it goes through shared memory"
    )

    def rule(stmt: Stmt) -> Block:
        modes = {access.mode for access in accesses([stmt]) if access.buffer in moved}
        if not modes:
            return (stmt,)
        if stmt.blocks and not isinstance(stmt, Parallel):
            return (stmt.map_blocks(lambda block: [new for inner in block for new in rule(inner)]),)
        changed = modes != {"read"} or any(a.buffer is fragment and a.mode != "read" for a in accesses([stmt]))
        back = [copy(mirror.whole(), fragment.whole(), stmt.loc)] if changed else []
        return (copy(fragment.whole(), mirror.whole(), stmt.loc), *redirect([stmt], {**moved, fragment: mirror}), *back)

    return tuple(new for stmt in body for new in rule(stmt))


def _root_element(element: Expr) -> Load | None:
    if not isinstance(element, Load) or not _is_resolved(element.buffer):
        return None
    view, root = element.buffer, element.buffer.root
    if view.dtype is not root.dtype and view.scope != "fragment":
        return None
    return root[unflatten(flatten(element.args, view.extents), root.extents)]


def _on_roots(stmt: Stmt) -> Stmt:
    def rule(expr: Expr) -> Expr:
        element = _root_element(expr)
        return expr if element is None else reinterpret(element, expr.dtype)

    if isinstance(stmt, Store) and (place := _root_element(stmt.place)) is not None:
        stmt = replace(stmt, place=place, value=reinterpret(stmt.value, place.dtype))
    return stmt.map_operands(lambda expr: expr.rewrite(rule))
