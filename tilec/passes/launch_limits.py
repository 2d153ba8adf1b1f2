"""What a launch must check for its kernel to be right: that no index overflows, and that no pointer in use is null."""

from __future__ import annotations

from collections.abc import Iterator, Set

from tilec.dtypes import int32, int64
from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.expr import COMPARISONS, TRUE, Expr, Op, Sum, Var, all_of, cast, conjuncts, is_op, le, lt, negate, op
from tilec.ir.extremes import ARITHMETIC, Extremes
from tilec.ir.launch import Requirement
from tilec.ir.printer import format_expr
from tilec.ir.program import Kernel, Program
from tilec.ir.stmt import Block, For, If, Jump, Parallel, Stmt, accesses, reads_of, walk, walk_paths

_WIDEN = 'declare its sizes as "int64", or launch on smaller parts'


def launch_limits(program: Program, kernel: Kernel, lowered: Block) -> tuple[Requirement, ...]:
    known = {x for x in (*program.params, *program.sizes) if isinstance(x, Var)}
    extremes = Extremes(kernel, known)
    widest = {x: Var(x.name, x.dtype, max(x.lo, x.dtype.lowest), min(x.hi, x.dtype.highest)) for x in known}
    sums = {**_of_sizes(lowered, sizes_of(kernel) & known), **_Indices(extremes).of(kernel.body)}
    found = [
        *(each for value, loc in sums.items() for each in _fits(value, loc, extremes)),
        *_pointers_in_use(kernel, program.pointers, extremes),
    ]
    by_condition = {each[0]: each for each in reversed(found) if each[0].substitute(widest) != TRUE}
    return tuple(reversed(by_condition.values()))


def _fits(value: Expr, loc: Loc, extremes: Extremes) -> Iterator[Requirement]:
    if (exact := extremes.exact(value)) is None:
        return
    for side, limit, static in ((exact, int32.highest, value.hi), (-exact, -int32.lowest, -value.lo)):
        if static > limit and (bound := extremes.highest(side)) is not None:
            yield le(bound, limit), f"`{format_expr(value)}` would overflow 32 bits; {_WIDEN}", loc


def _may_overflow(expr: Expr) -> bool:
    return expr.dtype is int32 and (isinstance(expr, Sum) or is_op(expr, "mul"))


def sizes_of(kernel: Kernel) -> set[Var]:
    """As against scalars, such as a seed, that the program may mean to wrap."""
    tensors = dict.fromkeys(access.buffer for access in accesses(kernel.body) if access.buffer.scope == "global")
    extents = [*kernel.grid, *(x for tensor in tensors for x in tensor.geometry)]
    extents += [x for stmt in walk(kernel.body) for x in _extents(stmt)]
    return {var for extent in extents for var in extent.variables}


def _extents(stmt: Stmt) -> tuple[Expr, ...]:
    return stmt.extents if isinstance(stmt, Parallel) else (stmt.extent,) if isinstance(stmt, For) else ()


def _nodes(block: Block) -> Iterator[tuple[Expr, Loc]]:
    """Each distinct part of the block's expressions, once."""
    seen: set[Expr] = set()
    for stmt in walk(block):
        pending = list(stmt.expressions())
        while pending:
            if (expr := pending.pop()) not in seen:
                seen.add(expr)
                pending += expr.args
                yield expr, stmt.loc


def _of_sizes(lowered: Block, sizes: Set[Var]) -> dict[Expr, Loc]:
    """All that the kernel works out from sizes alone, for the program or for its schedule."""
    nodes = _nodes(lowered) if sizes else ()
    return {x: loc for x, loc in nodes if _may_overflow(x) and x.variables <= sizes and not x.reads_memory}


class _Indices:
    """The sums and products behind the program's indices, extents and comparisons."""

    def __init__(self, extremes: Extremes) -> None:
        self._names = extremes.names
        self._found: dict[Expr, Loc] = {}
        self._seen: set[tuple[Expr, bool, bool]] = set()

    def of(self, body: Block) -> dict[Expr, Loc]:
        for stmt in walk(body):
            for expr in _extents(stmt):
                self._follow(expr, stmt.loc, is_index=True)
            for access in stmt.accesses():
                if access.buffer.scope == "global":
                    for expr in _computed_for(access.buffer, access.indices or ()):
                        self._follow(expr, stmt.loc, is_index=True)
        for expr, loc in _nodes(body):
            if isinstance(expr, Op) and expr.name in COMPARISONS:
                self._follow(expr, loc, is_index=False)
        return self._found

    def _follow(self, expr: Expr, loc: Loc, is_index: bool, is_part: bool = False) -> None:
        """A part of a sum may wrap if the whole does not. So may a hash, whose remainder is compared or masked."""
        if (expr, is_index, is_part) in self._seen or expr.dtype.is_float:
            return
        self._seen.add((expr, is_index, is_part))
        if _may_overflow(expr) and not is_part:
            self._found.setdefault(expr, loc)
        if isinstance(expr, Var) and expr in self._names:
            self._follow(self._names[expr], loc, is_index)
        elif isinstance(expr, Sum) or (isinstance(expr, Op) and _passes_overflow_on(expr, is_index)):
            for arg in expr.args:
                self._follow(arg, loc, is_index, _may_overflow(expr))


def _passes_overflow_on(expr: Op, is_index: bool) -> bool:
    if expr.name.endswith("mod"):
        divisor = expr.args[1]
        return is_index and not (divisor.lo == divisor.hi and int(divisor.lo).bit_count() == 1)
    if expr.name == "cast":
        return expr.dtype is int64
    return expr.name in (*ARITHMETIC, *COMPARISONS, "select")


def _computed_for(tensor: Buffer, indices: tuple[Expr, ...]) -> Iterator[Expr]:
    """An address has 64 bits. The tests of its bounds have as many as their operands."""
    if tensor.address is not None:
        yield tensor.address
    for index, extent in zip(indices, tensor.shape, strict=False):
        yield from (cast(index, int64), le(0, index), lt(index, extent))


def _pointers_in_use(kernel: Kernel, pointers: Set[Var], extremes: Extremes) -> Iterator[Requirement]:
    """A pointer may be null if the program can keep away from it, by a test of anything but its own indices."""
    if not pointers:
        return
    for stmt, parents in walk_paths(kernel.body):
        if isinstance(stmt, Jump):
            tests = (parent.condition for parent in parents if isinstance(parent, If))
            if not all(_is_about_indices(test, extremes) for test in tests):
                return
        for tensor in _always_accessed(stmt):
            start = tensor.root.address if tensor.address is None else tensor.address
            address = None if start is None else extremes.exact(start)
            if address is None or len(used := address.variables & pointers) != 1:
                continue
            if (runs := _when_it_runs(stmt, parents, tensor, extremes)) is not None:
                (pointer,) = used
                problem = f"`{pointer.name}` is null, and the kernel uses it"
                yield op("or", op("ne", pointer, 0), negate(runs)), problem, stmt.loc


def _always_accessed(stmt: Stmt) -> list[Buffer]:
    nodes = (node for node, _ in _nodes((stmt.map_blocks(lambda _: ()),)))
    lazy = (node for node in nodes if isinstance(node, Op) and node.name in ("select", "and", "or"))
    guarded = {access.buffer for node in lazy for arg in node.args[1:] for access in reads_of(arg)}
    return [access.buffer for access in stmt.accesses() if access.buffer not in guarded]


def _is_about_indices(test: Expr, extremes: Extremes) -> bool:
    exact = extremes.exact(test)
    is_comparison = isinstance(exact, Op) and exact.name in COMPARISONS
    return exact is not None and is_comparison and not exact.variables <= extremes.known


def _when_it_runs(stmt: Stmt, parents: tuple[Stmt, ...], tensor: Buffer, extremes: Extremes) -> Expr | None:
    tests = [lt(0, extent) for extent in (*tensor.shape, *(x for parent in parents for x in _extents(parent)))]
    for parent, child in zip(parents, (*parents[1:], stmt), strict=False):
        if isinstance(parent, If):
            tests += conjuncts(parent.condition if child in parent.then else negate(parent.condition))
    exact = [extremes.exact(test) for test in tests if not _is_about_indices(test, extremes)]
    known = [test for test in exact if test is not None and test.variables <= extremes.known]
    return all_of(known) if len(known) == len(exact) else None
