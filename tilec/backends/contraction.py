"""Fuses products into the sums that use them. nvcc is forbidden to, so the PTX says all that the GPU computes.

A fused product is not rounded. That is more accurate, unless the product should cancel a rounded copy of itself: where
s == m, `s * c - m * c` is 0 unfused, and the rounding error of the product fused, which exp2 turns into infinity for a
large s. So differences, and sums of two products, are fused only under fast math.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilec import dtypes as t
from tilec.backends.calls import Helper
from tilec.backends.cuda.narrow import HALVES
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Const, Expr, Load, Op, Var, is_op, op
from tilec.ir.stmt import Block, For, Forever, Let, Stmt, Store, transform, walk

FMA = {t.float32: Helper("fmaf"), t.float64: Helper("fma")}
_PASS_ON = ("neg", "cast", "select", "min", "max", "add", "sub")  # a large operand survives these, up to its sign

_Holder = Expr | Buffer  # a named scalar, or an array


def contract(body: Block, fast_math: bool) -> Block:
    contraction = _Contraction(body, fast_math)
    return transform(transform(body, contraction.fuse), contraction.keep_factors)


def _is_plain(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Op) and expr.name in names and not expr.mode and expr.dtype.storage in FMA


def _accumulated_halves(stmt: Store) -> Expr | None:
    """The product in `x += a * b` on a 16-bit scalar. Such a chain cannot be packed, as other 16-bit sums are."""
    total, is_scalar = stmt.value, stmt.place.buffer.scope == "local" and stmt.place.buffer.root.size == 1
    if total.dtype not in HALVES or not is_scalar or not isinstance(total, Op) or total.name != "add" or total.mode:
        return None
    product = next((term for term, other in (total.args, total.args[::-1]) if other == stmt.place), None)
    return product if isinstance(product, Op) and product.name == "mul" and not product.mode else None


def _nodes(stmt: Stmt) -> Iterator[Expr]:
    return (node for expr in stmt.expressions() for node in expr.walk())


def _holder(expr: Expr) -> _Holder:
    return expr.buffer.root if isinstance(expr, Load) else expr


def _target(stmt: Let | Store) -> Expr:
    return stmt.var if isinstance(stmt, Let) else stmt.place


def _sources(expr: Expr) -> list[Expr]:
    """The expressions whose value `expr` may hand on."""
    if isinstance(expr, Op) and expr.name in _PASS_ON:
        return [source for arg in expr.args if arg.dtype.is_float for source in _sources(arg)]
    return [expr]


def _stretches(block: Block) -> Iterator[list[Stmt]]:
    """Runs of statements with no rolled loop among them, across which two factors would take twice the registers."""
    stretch: list[Stmt] = []
    for stmt in block:
        inside = list(walk([stmt]))
        if not any(isinstance(s, Forever) or (isinstance(s, For) and s.kind != "unrolled") for s in inside):
            stretch += inside
        else:
            yield stretch
            stretch = []
            for inner in stmt.blocks:
                yield from _stretches(inner)
    yield stretch


class _Contraction:
    def __init__(self, body: Block, fast_math: bool) -> None:
        self._fast_math = fast_math
        self._values: defaultdict[_Holder, list[Expr]] = defaultdict(list)  # all that each is given
        self._varieties: dict[Expr, int] = {}  # of named scalars
        mentions: Counter[_Holder] = Counter()
        for stmt in walk(body):
            mentions.update(_holder(node) for node in _nodes(stmt) if isinstance(node, Var | Load))
            if isinstance(stmt, Let | Store):
                mentions[_holder(_target(stmt))] += 1
                if stmt.value.dtype.is_float:
                    self._values[_holder(_target(stmt))] += _sources(stmt.value)
            if isinstance(stmt, Let) and stmt.value.dtype.is_float:
                self._varieties[stmt.var] = self._variety(stmt.value)
        self._held: dict[_Holder, Expr] = {}  # the products that are set aside for one sum, and for nothing else
        for stretch in _stretches(body):
            self._held.update((holder, product) for holder, product in _handed_on(stretch) if mentions[holder] == 2)
        self._factor_holders: dict[_Holder, list[_Holder]] = {}  # for those of them that are fused

    def fuse(self, stmt: Stmt) -> Block:
        if isinstance(stmt, Store) and (product := _accumulated_halves(stmt)) is not None:
            return (replace(stmt, value=op("ieee_fma", *product.args, stmt.place, mode="rn")),)
        if not any(_is_plain(node, "add", "sub") for node in _nodes(stmt)):
            return (stmt,)
        accumulator = stmt.place if isinstance(stmt, Store) else None
        return (stmt.map_operands(lambda expr: expr.rewrite(lambda node: self._fused(node, accumulator))),)

    def keep_factors(self, stmt: Stmt) -> Iterable[Stmt]:
        """Sets aside the factors in place of a fused product. What they are read from may change before the sum."""
        if not isinstance(stmt, Let | Store) or _holder(_target(stmt)) not in self._factor_holders:
            return (stmt,)
        pairs = zip(self._held_factors(_target(stmt)), stmt.value.args, strict=True)
        return (
            Store(factor, value, loc=stmt.loc) if isinstance(factor, Load) else Let(factor, value, loc=stmt.loc)
            for factor, value in pairs
            if isinstance(factor, Load | Var)
        )

    def _fused(self, node: Expr, accumulator: Load | None) -> Expr:
        if not _is_plain(node, "add", "sub"):
            return node
        (left, right), is_difference = node.args, is_op(node, "sub")
        terms = (left, -right if is_difference else right)
        choices = [(term, other) for term, other in (terms, terms[::-1]) if self._product(term) is not None]
        if not self._fast_math:
            choices = [
                (term, other)
                for term, other in choices
                if isinstance(other, Const)
                or other == accumulator
                or not (is_difference or self._may_be_product(other))
            ]
        if not choices:
            return node
        # Of two products, the one with fewer values is left to be rounded, once for all the sums that share it.
        term, other = max(choices, key=lambda choice: self._variety(choice[0]))
        return FMA[node.dtype.storage](*self._factors(term), other, dtype=node.dtype)

    def _product(self, term: Expr) -> Expr | None:
        if _is_plain(term, "neg"):
            return self._product(term.args[0])
        return term if _is_plain(term, "mul") else self._held.get(_holder(term))

    def _factors(self, term: Expr) -> list[Expr]:
        if _is_plain(term, "neg"):
            first, second = self._factors(term.args[0])
            return [first, -second]
        return list(term.args) if _is_plain(term, "mul") else self._held_factors(term)

    def _held_factors(self, place: Expr) -> list[Expr]:
        holder = _holder(place)
        if holder not in self._factor_holders:
            self._factor_holders[holder] = [_holder_like(place, factor) for factor in self._held[holder].args]
        return [Load(x, place.args) if isinstance(x, Buffer) else x for x in self._factor_holders[holder]]

    def _may_be_product(self, term: Expr) -> bool:
        origins = _sources(term)
        seen: set[_Holder] = set()
        while origins:
            origin = origins.pop()
            if is_op(origin, "mul") or is_op(origin, "div"):
                return True
            if _holder(origin) not in seen:
                seen.add(_holder(origin))
                origins += self._values.get(_holder(origin), ())
        return False

    def _variety(self, expr: Expr) -> int:
        """About how many values it has in a thread: the size of the largest array that it is read from."""
        if isinstance(expr, Load):
            return expr.buffer.size if expr.buffer.scope == "local" else 1 << len(expr.variables)
        return max(map(self._variety, expr.args), default=self._varieties.get(expr, 0))


def _handed_on(stretch: list[Stmt]) -> Iterator[tuple[_Holder, Expr]]:
    """The products that one statement leaves in registers, and a later one adds."""
    products: dict[_Holder, Expr] = {}
    for stmt in stretch:
        for node in _nodes(stmt) if products else ():
            for term in node.args if _is_plain(node, "add", "sub") else ():
                if (product := products.get(term.buffer if isinstance(term, Load) else term)) is not None:
                    yield _holder(term), product
        if isinstance(stmt, Let) and _is_plain(stmt.value, "mul"):
            products[stmt.var] = stmt.value
        elif isinstance(stmt, Store) and _is_plain(stmt.value, "mul") and stmt.place.buffer.scope == "local":
            products[stmt.place.buffer] = stmt.value


def _holder_like(place: Expr, factor: Expr) -> _Holder:
    """Where to keep a factor of the product that `place` would hold. A constant needs no keeping."""
    if isinstance(factor, Const):
        return factor
    if isinstance(place, Load):
        return replace(place.buffer, name=f"{place.buffer.name}_factor", base=None, loc=place.buffer.root.loc)
    return Var("factor", factor.dtype)
