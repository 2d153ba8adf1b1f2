"""Reducers: fragments that many iterations of a parallel loop may update at one place.

While tracing, a reducer is a plain fragment and an update a plain store. When the kernel ends, each update that
iterations share is redirected to a buffer of partial results. Those are folded into the reducer before anything else
touches it, and hold the identity whenever nothing is pending.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tilec.dtypes import DType, bool_, float32, int32
from tilec.errors import Loc, ProgramError
from tilec.frontend.buffers import Element, Tile, as_buffer, write
from tilec.frontend.builder import KernelDraft, current
from tilec.frontend.diagnostics import choice, error, here, hints, operation
from tilec.frontend.memory import allocate
from tilec.frontend.scalar import binary, convert, static_int
from tilec.ir import stmt
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, Op, Sum, Var, as_expr, as_int, cast, const, is_op, op, terms_of
from tilec.ir.stmt import Atomic, Block, For, If, Jump, Parallel, Reduce, ReduceKind, Stmt, Store

__all__ = ["alloc_reducer", "finalize_reducer", "reducer_init", "reducer_update"]

_OPERATORS = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}
_MOST_PARTIALS = 128  # registers a thread


def identity(kind: ReduceKind, dtype: DType) -> Expr:
    if kind in ("max", "min"):
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
        return const(low if kind == "max" else high, dtype)
    return const(-1 if kind == "bitand" else 0, dtype)


def combine(kind: ReduceKind, a: Expr, b: Expr) -> Expr:
    return convert(binary(_OPERATORS[kind], a, b), a.dtype)


def _reducer(buffer: Buffer, what: str) -> ReduceKind:
    kind = current().kernel(what).reducers.get(buffer)
    if kind is None:
        raise error(f"{what} needs a buffer from T.alloc_reducer, which `{buffer}` is not")
    return kind


@operation
def alloc_reducer(shape: Any, dtype: Any, op: ReduceKind = "sum", replication: str | None = None) -> Tile:
    """A fragment whose elements many iterations of a `T.Parallel` may update.

    `op` is "sum", "max", "min", "bitand", "bitor" or "bitxor".
    """
    choice("a reducer's `op`", op, tuple(_OPERATORS))
    choice("`replication`", replication, (None, "all", "none"))
    buffer = allocate(shape, dtype, "fragment")
    if op.startswith("bit") and buffer.dtype.is_float:
        raise error(f"a {op} reducer holds integers, not {buffer.dtype}")
    current().kernel().reducers[buffer] = op
    return Tile(buffer)


@operation
def reducer_init(reducer: Any, init: Any = None) -> None:
    """Starts a reduction, from `init` or else from the identity."""
    buffer = as_buffer(reducer, "what T.reducer_init starts")
    kind = _reducer(buffer, "T.reducer_init")
    value = identity(kind, buffer.dtype) if init is None else current().snapshot(convert(init, buffer.dtype))
    current().emit(_fill(buffer, value, here()))


@operation
def reducer_update(element: Any, value: Any) -> None:
    """Contributes `value` to one element of a reducer."""
    if not isinstance(element, Element):
        raise error(f"T.reducer_update takes one element of a reducer, as in r[i], not `{element!r}`")
    place = element.place
    write(place, combine(_reducer(place.buffer, "T.reducer_update"), place, convert(value, place.dtype)))


@operation
def finalize_reducer(
    reducer: Any, dst: Any = None, batch: int = 1, annotations: Mapping[str, Any] | None = None
) -> None:
    """Ends a reduction. The result is then in `dst`, if that is given, and in the reducer itself."""
    hints("finalize_reducer", annotations)
    static_int(batch, "`batch`", least=1)
    builder, buffer = current(), as_buffer(reducer, "what T.finalize_reducer ends")
    _reducer(buffer, "T.finalize_reducer")
    if builder.in_parallel:
        raise error("T.finalize_reducer cannot stand inside T.Parallel", "Call it after the loop.")
    if dst is not None:
        target = as_buffer(dst, "the destination of T.finalize_reducer")
        if target.scope not in ("fragment", "shared") or target.shape != buffer.shape:
            raise error(f"the result of `{buffer}` needs a fragment or a shared tile of the shape {list(buffer.shape)}")
        builder.emit(stmt.parallel(buffer.extents, lambda at: [stmt.store(target[at], buffer[at], here())], here()))


def _fill(buffer: Buffer, value: Expr, loc: Loc) -> Stmt:
    return stmt.parallel(
        buffer.extents or (1,), lambda at: [Store(buffer[at[: len(buffer.shape)]], value, loc=loc)], loc
    )


def _contribution(kind: ReduceKind, value: Expr, place: Load) -> Expr | None:
    """The x for which `value` combines the element at `place` with x, if there is one."""

    def mentions(expr: Expr) -> bool:
        return any(isinstance(part, Load) and part.buffer is place.buffer for part in expr.walk())

    def without(expr: Expr) -> Expr | None:
        if expr == place:
            return identity(kind, expr.dtype)
        holders = [at for at, arg in enumerate(expr.args) if mentions(arg)]
        if len(holders) != 1 or (rest := without(expr.args[holders[0]])) is None:
            return None
        if isinstance(expr, Sum):
            is_combination = kind == "sum" and terms_of(expr)[0][expr.args[holders[0]]] == 1
        else:
            is_difference = kind == "sum" and is_op(expr, "sub") and holders == [0]
            is_combination = is_difference or is_op(expr, "cast") or is_op(expr, _OPERATORS[kind])
        if not is_combination:
            return None
        if isinstance(expr, Op) and expr.name == _OPERATORS[kind] and rest == identity(kind, expr.dtype):
            return expr.args[1 - holders[0]]
        return expr.with_args([rest if at in holders else arg for at, arg in enumerate(expr.args)])

    return without(value)


@dataclass(frozen=True, eq=False)
class _InRegisters:
    """One partial result for each iteration of a loop whose variables, less `dropped`, index the reducer."""

    reducer: Buffer
    kind: ReduceKind
    partials: Buffer
    dropped: tuple[int, ...]

    def reset(self, loc: Loc) -> Stmt:
        return _fill(self.partials, identity(self.kind, self.partials.dtype), loc)

    def update(self, loop: Parallel | None, place: Load, value: Expr, loc: Loc) -> Block:
        assert loop is not None
        own = self.partials[loop.vars]
        return (Store(own, combine(self.kind, own, cast(value, own.dtype)), loc=loc),)

    def fold(self, loc: Loc) -> Iterable[Stmt]:
        source = self.partials
        for dim in self.dropped[:0:-1]:
            shape = [extent for at, extent in enumerate(source.extents) if at != dim]
            fewer = Buffer.new(source.name, shape, source.dtype, "fragment", loc)
            yield Reduce(self.kind, source.whole(), fewer.whole(), dim, loc=loc)
            source = fewer
        yield Reduce(self.kind, source.whole(), self.reducer.whole(), self.dropped[0], clear=False, loc=loc)


@dataclass(frozen=True, eq=False)
class _InShared:
    """Atomics on a shared copy of the reducer. An `and` is the `or` of complements; a `xor` counts each bit."""

    reducer: Buffer
    kind: ReduceKind
    partials: Buffer

    def reset(self, loc: Loc) -> Stmt:
        return _fill(self.partials, identity("bitor" if self.kind == "bitand" else self.kind, self.partials.dtype), loc)

    def update(self, loop: Parallel | None, place: Load, value: Expr, loc: Loc) -> Block:
        value = cast(value, self.partials.dtype)
        if self.kind == "bitxor":
            bit = Var.counter("bit", self.partials.extents[-1])
            digit = op("and", op("shr", value, cast(bit, value.dtype)), 1)
            count = Atomic("add", self.partials[(*place.args, bit)], digit, loc=loc)
            return (For(bit, as_expr(self.partials.extents[-1]), (count,), loc=loc),)
        kind: Any = "or" if self.kind == "bitand" else _OPERATORS[self.kind]
        return (Atomic(kind, self.partials[place.args], op("not", value) if self.kind == "bitand" else value, loc=loc),)

    def _total(self, at: tuple[Expr, ...]) -> Expr:
        if self.kind != "bitxor":
            return op("not", self.partials[at]) if self.kind == "bitand" else self.partials[at]
        total: Expr = const(0, self.partials.dtype)
        for bit in range(self.partials.extents[-1]):
            total = op("or", total, op("shl", op("and", self.partials[(*at, bit)], 1), bit))
        return total

    def fold(self, loc: Loc) -> Iterable[Stmt]:
        def body(at: tuple[Var, ...]) -> list[Stmt]:
            own = self.reducer[at[: len(self.reducer.shape)]]
            return [Store(own, combine(self.kind, own, self._total(own.args)), loc=loc)]

        yield stmt.parallel(self.reducer.extents or (1,), body, loc)


_Partials = _InRegisters | _InShared
_Pending = frozenset[_Partials]


class _Expansion:
    def __init__(self, draft: KernelDraft) -> None:
        self._draft = draft
        self.partials: dict[object, _Partials] = {}

    def redirect(self, block: Block) -> Block:
        """Sends the updates that iterations or threads share to buffers of partial results."""
        replacements: dict[Stmt, Block] = {}
        varying = _varying(block, self._draft.thread)
        for update, parents in stmt.walk_paths(block):
            if not isinstance(update, Store) or (kind := self._draft.reducers.get(update.place.buffer)) is None:
                continue
            loop = next((parent for parent in parents if isinstance(parent, Parallel)), None)
            value = _contribution(kind, update.value, update.place)
            is_own = loop is not None and all(var in update.place.args or var.hi == 0 for var in loop.vars)
            if value is None and loop is not None and not is_own and update.place in _loads(loop):
                problem = f"this store to `{update.place.buffer}` is not a {kind} of the element and a contribution"
                raise ProgramError(problem, update.loc, "Write T.reducer_update(element, contribution).")
            if value is None or is_own:
                continue
            inputs = (expr for part in (*parents, update) for expr in part.expressions())
            if loop is None and not any(_varies(expr, varying) for expr in inputs):
                continue  # every thread makes the same contribution, which counts once
            partials = self._choose(update.place, kind, loop)
            replacements[update] = partials.update(loop, update.place, value, update.loc)
        return stmt.replace_statements(block, replacements)

    def _choose(self, place: Load, kind: ReduceKind, loop: Parallel | None) -> _Partials:
        reducer = place.buffer
        name, dtype = f"{reducer.name}_partial", reducer.dtype
        if loop is not None and all(as_int(extent) is not None for extent in loop.extents):
            used = [(at, n) for at, n in zip(place.args, reducer.extents, strict=True) if n != 1]
            kept = [(var, n) for var, n in zip(loop.vars, loop.shape, strict=True) if n != 1 and var in place.args]
            if used == kept and math.prod(loop.shape) <= _MOST_PARTIALS * self._draft.threads:
                dropped = tuple(dim for dim, var in enumerate(loop.vars) if var not in place.args and var.hi > 0)
                buffer = Buffer.new(name, loop.shape, dtype, "fragment", reducer.loc)
                key = (reducer, loop.shape, dropped)
                return self.partials.setdefault(key, _InRegisters(reducer, kind, buffer, dropped))
        wide = dtype.storage if dtype.bits >= 32 else float32 if dtype.is_float else int32
        bits = [1 if dtype is bool_ else dtype.bits] if kind == "bitxor" else []
        buffer = Buffer.new(name, [*reducer.extents, *bits], wide, "shared", reducer.loc)
        return self.partials.setdefault(reducer, _InShared(reducer, kind, buffer))

    def settle(self, block: Block, pending: _Pending) -> tuple[Block, _Pending]:
        """Folds what is pending into each reducer before a statement touches that. Returns what is pending after."""
        result: list[Stmt] = []
        for statement in block:
            touched = stmt.touched([statement])
            updated = frozenset(part for part in self.partials.values() if part.partials in touched)
            is_compound = bool(statement.blocks) and not isinstance(statement, Parallel)
            own = {access.buffer.root for access in statement.accesses()} if is_compound and updated else touched
            for part in self.partials.values():
                if part in pending and part.reducer in own:
                    result += [*part.fold(statement.loc), part.reset(statement.loc)]
                    pending -= {part}
            if not is_compound or not updated:
                for part in updated:
                    if part.reducer in touched:
                        problem = f"the reducer `{part.reducer}` is used in the parallel loop that also updates it"
                        raise ProgramError(problem, statement.loc, "Use it after T.finalize_reducer.")
                result.append(statement)
                pending |= updated
            elif isinstance(statement, If):
                (then, after), (otherwise, after_else) = (self.settle(arm, pending) for arm in statement.blocks)
                result.append(dataclasses.replace(statement, then=then, otherwise=otherwise))
                pending = after | after_else
            else:
                jumps = any(isinstance(inner, Jump) for inner in stmt.walk([statement]))
                pending |= updated if jumps else self.settle(statement.blocks[0], pending)[1]
                body: dict[str, Any] = {statement.block_fields[0]: self.settle(statement.blocks[0], pending)[0]}
                result.append(dataclasses.replace(statement, **body))
        return tuple(result), pending


def _loads(loop: Parallel) -> set[Load]:
    reads = (access for access in stmt.accesses(loop.body) if access.mode == "read")
    return {Load(access.buffer, access.indices) for access in reads if access.indices is not None}


def _varies(expr: Expr, varying: set[Var]) -> bool:
    private = any(isinstance(part, Load) and part.buffer.scope == "local" for part in expr.walk())
    return private or not varying.isdisjoint(expr.variables)


def _varying(block: Block, thread: Var) -> set[Var]:
    """The variables that may differ between threads."""
    varying = {thread}
    for statement in stmt.walk(block):
        is_formula = isinstance(statement, stmt.Let | For)
        if not is_formula or any(_varies(expr, varying) for expr in statement.expressions()):
            varying.update(statement.binds)
    return varying


def expand_reducers(body: Block, draft: KernelDraft) -> Block:
    if not draft.reducers:
        return body
    expansion = _Expansion(draft)
    body = expansion.settle(expansion.redirect(body), frozenset())[0]
    return (*(part.reset(part.reducer.loc) for part in expansion.partials.values()), *body)
