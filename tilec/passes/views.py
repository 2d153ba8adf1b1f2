"""Turns accesses through a view of a tile into accesses to the tile itself, whose layout then serves both.

A tile is stored in the shape in which its GEMMs see it, and a fragment in the narrowest type in which it is written. A
view of a fragment in another type joins or splits registers. Views that change the type of shared or local memory stay:
they are resolved by bytes when addresses are formed.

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

from tilec.dtypes import DType, bool_, unsigned
from tilec.errors import ProgramError
from tilec.ir.buffer import Access, Buffer, Region, flatten, unflatten
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, Var, cast, op, reinterpret
from tilec.ir.scaled import LEFT, RIGHT, ScaledGemm
from tilec.ir.stmt import Block, Gemm, Let, Parallel, Stmt, Store, accesses, copy, redirect, transform, walk
from tilec.ir.tmem import is_left_running
from tilec.passes.gathers import name_nested_gathers


def resolve_views(body: Block, context: Context) -> Block:
    views = dict.fromkeys(a.buffer for a in accesses(body) if _is_resolved(a.buffer))
    if not views:
        return body
    body = name_nested_gathers(body, context)
    for root in dict.fromkeys(view.root for view in views):
        body = _stored_as_needed(body, root, context)
    body = transform(body, lambda stmt: _with_plain_operands(stmt, context) if isinstance(stmt, Gemm) else [stmt])
    uses = [access for access in accesses(body) if access.buffer.scope == "fragment" and _is_resized(access.buffer)]
    for fragment in dict.fromkeys(use.buffer.root for use in uses if not _stays_in_registers(use)):
        resized = dict.fromkeys(a.buffer for a in accesses(body) if a.buffer.base is fragment)
        body = _moved_to_shared(body, fragment, list(resized), context)
    return transform(body, _on_roots)


def _stored_as_needed(body: Block, root: Buffer, context: Context) -> Block:
    """Makes one of a buffer's views the buffer, and the buffer a view of that, where this spares a copy."""
    uses = [(access, stmt) for stmt in walk(body) for access in stmt.accesses() if access.buffer.root is root]
    whole = [(access.buffer, stmt) for access, stmt in uses if access.indices is None]
    if root in context.kernel.layouts or root in context.kernel.mbarriers or root.coded:
        return body
    if root.scope == "shared" and whole:
        wanted = whole[0][0]
        is_alike = all(isinstance(stmt, Gemm) and view.extents[-2:] == wanted.extents[-2:] for view, stmt in whole)
        is_plain = all(access.buffer.dtype is root.dtype for access, _ in uses)
        if not (is_alike and is_plain) or wanted.extents[-2:] == root.extents[-2:]:
            return body
    elif root.scope == "fragment" and not whole:
        stored = (access.buffer for access, _ in uses if access.mode != "read")
        wanted = min(stored, key=lambda view: view.dtype.bytes, default=root)
        if wanted.dtype.bytes >= root.dtype.bytes:
            return body
    else:
        return body
    new = replace(wanted, name=root.name, loc=root.loc, base=None)
    buffers = dict.fromkeys(access.buffer for access, _ in uses)
    return redirect(body, {old: new if old is wanted else replace(old, base=new) for old in buffers})


def _is_resized(buffer: Buffer) -> bool:
    return buffer.dtype.bytes != buffer.root.dtype.bytes


def _stays_in_registers(use: Access) -> bool:
    """A store to part of an element would race with those to its other parts, which other threads may make."""
    is_partial = use.mode != "read" and use.buffer.dtype.bytes < use.buffer.root.dtype.bytes
    return use.indices is not None and not is_partial and bool_ not in (use.buffer.dtype, use.buffer.root.dtype)


def _is_resolved(buffer: Buffer) -> bool:
    """A view of tensor memory stays, with a layout of its own."""
    return buffer.base is not None and buffer.scope not in ("global", "tmem")


def _with_plain_operands(gemm: Gemm, context: Context) -> list[Stmt]:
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
        if view.scope == "shared":
            reason = f"`{root.name}` has another shape or type than this GEMM reads, so `{view.name}` is copied"
            context.remarks.declined("view", gemm.loc, reason)
        if is_result:
            after.append(copy(tile, region, gemm.loc))
        return tile

    def plain_scales(region: Region | None) -> Region | None:
        """They may have any rank."""
        if region is None or not _is_resolved(view := region.buffer):
            return region
        if view.dtype is view.root.dtype and view.extents == view.root.extents:
            return replace(region, buffer=view.root)
        tile = Buffer.new(f"{view.name}_tile", region.extents, view.dtype, view.scope, gemm.loc).whole()
        before.append(copy(region, tile, gemm.loc))
        return tile

    if isinstance(gemm, ScaledGemm):
        gemm = replace(gemm, scales=(plain_scales(gemm.scales[LEFT]), plain_scales(gemm.scales[RIGHT])))
    gemm = replace(gemm, a=plain(gemm.a), b=plain(gemm.b), c=plain(gemm.c, is_result=True))
    return [*before, gemm, *after]


def _moved_to_shared(body: Block, fragment: Buffer, views: list[Buffer], context: Context) -> Block:
    """The fragment's views see a copy of it in shared memory."""
    mirror = replace(fragment, name=f"{fragment.name}_bytes", scope="shared")
    moved = {view: replace(view, scope="shared", base=mirror) for view in views}
    reason = f"a view writes parts of the elements of `{fragment.name}`, so that goes through shared memory"

    def rule(stmt: Stmt) -> Block:
        modes = {access.mode for access in accesses([stmt]) if access.buffer in moved}
        if not modes:
            return (stmt,)
        if stmt.blocks and not isinstance(stmt, Parallel):
            return (stmt.map_blocks(lambda block: [new for inner in block for new in rule(inner)]),)
        context.remarks.declined("view", stmt.loc, reason)
        changed = modes != {"read"} or any(a.buffer is fragment and a.mode != "read" for a in accesses([stmt]))
        back = [copy(mirror.whole(), fragment.whole(), stmt.loc)] if changed else []
        return (copy(fragment.whole(), mirror.whole(), stmt.loc), *redirect([stmt], {**moved, fragment: mirror}), *back)

    return tuple(new for stmt in body for new in rule(stmt))


def _root_elements(element: Load) -> list[Load] | None:
    """The elements of the root that hold an element of a view, lowest first."""
    view, root = element.buffer, element.buffer.root
    if not _is_resolved(view) or (view.dtype is not root.dtype and view.scope != "fragment"):
        return None
    first = flatten(element.args, view.extents) * view.dtype.bytes // root.dtype.bytes
    return [root[unflatten(first + n, root.extents)] for n in range(max(view.dtype.bytes // root.dtype.bytes, 1))]


def _bits(value: Expr) -> Expr:
    return reinterpret(value, unsigned(8 * value.dtype.bytes))


def _part(whole: Expr, number: Expr | int, dtype: DType) -> Expr:
    """One of the narrower elements that make up `whole`."""
    bits = _bits(whole)
    shifted = op("shr", bits, cast(number * (8 * dtype.bytes), bits.dtype))
    return reinterpret(cast(shifted, unsigned(8 * dtype.bytes)), dtype)


def _read(element: Expr) -> Expr:
    if not isinstance(element, Load) or (parts := _root_elements(element)) is None:
        return element
    own, size = element.dtype.bytes, parts[0].dtype.bytes
    if own == size:
        return reinterpret(parts[0], element.dtype)
    if own < size:
        return _part(parts[0], flatten(element.args, element.buffer.extents) % (size // own), element.dtype)
    value, *others = (cast(_bits(part), unsigned(8 * own)) for part in parts)
    for number, other in enumerate(others, 1):
        value = op("or", value, op("shl", other, 8 * size * number))
    return reinterpret(value, element.dtype)


def _on_roots(stmt: Stmt) -> list[Stmt]:
    steps = [stmt]
    if isinstance(stmt, Store) and (places := _root_elements(stmt.place)) is not None:
        if len(places) == 1:
            steps = [replace(stmt, place=places[0], value=reinterpret(stmt.value, places[0].dtype))]
        else:
            whole = Var("whole", stmt.value.dtype)
            steps = [Let(whole, stmt.value, loc=stmt.loc)]
            steps += [replace(stmt, place=place, value=_part(whole, n, place.dtype)) for n, place in enumerate(places)]
    return [step.map_operands(lambda expr: expr.rewrite(_read)) for step in steps]
