"""Moves a thread's loads ahead of the iterations that use them, and out of the loops that do not change them.

>>> from tests.passes import show_cuda
>>> show_cuda("hoist_loads", '''
... for k in T.serial(64):
...     C[k, tx] = I[tx]
... ''')
+ alignas(16) int I_loaded[1];
+ I_loaded[0] = I[thread];
  for (int k = 0; k < 64; ++k) {
-   C[k * 256 + thread] = (float)I[thread];
+   C[k * 256 + thread] = (float)I_loaded[0];
  }

nvcc moves no load across a store that it cannot see through, a cp.async or an atomic. So a gather would wait for each
row's number in turn, and fetch it again in every iteration of the loop around it. Here each element that a thread needs
is loaded once, into a small array, and all before the first is used.

A load may move over whatever cannot change its memory. Only a tensor that the kernel never writes is read where the
program might not have read it, which its bounds tests make harmless.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.liveness import REGISTER_BYTES, Liveness
from tilec.backends.addresses import is_inside
from tilec.backends.digits import RegisterDigits
from tilec.backends.divisions import may_divide_by_zero
from tilec.backends.state import Preheader, Site, unrolled
from tilec.backends.vectors import WIDEST, slope_of, vectorise
from tilec.errors import Loc
from tilec.hardware.targets import MAX_REGISTERS, REGISTERS_PER_SM
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, Var, all_of, as_int, cast, conjuncts, is_op, lazy_conditions, negate
from tilec.ir.stmt import (
    Atomic,
    Block,
    For,
    If,
    Jump,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
    guarded,
    reads_of,
    touched,
    walk,
    written,
)
from tilec.plan import Plan

# All in registers of one thread.
MARGIN = 24  # beyond what liveness counts
MOST_HELD = 16  # through a loop
MOST_BATCHED = 32  # through one parallel loop, if fragments leave them free
LEAST_BATCHED = 16
FEW = 8  # that are worth an array just to save bounds tests, or to widen loads


def free_registers(role: Block, registers: int | None, plan: Plan, context: Context) -> Callable[[Stmt], int]:
    """What a role's threads have to spare while one of their statements runs, of their own budget or an even share."""
    share = REGISTERS_PER_SM // (plan.threads * (plan.registers.blocks_per_sm or 1))
    limit = registers or min(share, MAX_REGISTERS)
    liveness = functools.cache(lambda: Liveness(role, context))

    @functools.cache
    def free(stmt: Stmt) -> int:
        arrays = sum(array.size * array.dtype.bytes for array in touched([stmt]) if array.scope == "local")
        return limit - liveness().registers([stmt]) - arrays // REGISTER_BYTES - MARGIN

    return free


def preloaded(stmt: Stmt, site: Site) -> tuple[Block, Stmt]:
    """For a statement outside any parallel loop: the loads to run first, and the statement that uses them."""
    if isinstance(stmt, For):
        return _with_loads_ahead(stmt, site)
    if not site.preheaders or not isinstance(stmt, Let | Store | Atomic | If):
        return (), stmt
    if all(access.buffer.scope == "local" or access.mode != "read" for access in stmt.accesses()):
        return (), stmt
    (head,) = Preloader((stmt.map_blocks(lambda _: ()),), Var.counter("only", 1), site, stmt.loc).body
    return (), replace(head, **{name: getattr(stmt, name) for name in stmt.block_fields})


def _with_loads_ahead(loop: For, site: Site) -> tuple[Block, For]:
    """A vectorised loop's wide loads may leave the loops around it. A short serial loop's loads may become wide."""
    extent = as_int(loop.extent) or 0
    if extent < 2 or not all(isinstance(stmt, Let | Store | Atomic | If | For) for stmt in walk(loop.body)):
        return (), loop
    if loop.kind == "vectorized":
        return (), replace(loop, body=Preloader(loop.body, loop.var, site, loop.loc).body)
    if extent > WIDEST or loop.unroll_factor:
        return (), loop
    preloader = _SerialPreloader(loop, site)
    return tuple(preloader.loads), replace(loop, body=preloader.body)


class Preloader:
    """For a `body` that a thread runs once for each value of `register`, in any order.

    `spare` registers may hold what cannot leave a loop. A copy by cp.async keeps the load of its data.
    """

    def __init__(self, body: Block, register: Var, site: Site, loc: Loc, spare: int = 0, is_copy: bool = False) -> None:
        self.loads: list[Stmt] = []  # to run first
        self.arrays: dict[Load, Buffer] = {}  # by their element, as a formula of the position in the array
        self._register, self._site, self._loc, self._spare, self._is_copy = register, site, loc, spare, is_copy
        self._context, self._digits = site.context, RegisterDigits(register)
        self._levels: dict[Buffer, int] = {}  # of each array, how many of the loops around stay around its loads
        self._bound = {var for stmt in walk(body) for var in stmt.binds}
        self._formulas: dict[Var, Expr] = {}  # for those bound variables that could be computed ahead
        self._effects = Effects(body, site.context)
        self._stored = {buffer.scope for buffer in written(body)}
        self._steering = _steering_variables(body)
        self._unwritten = True  # whether no statement so far has written to shared or global memory
        self.body = self._block(body, not any(isinstance(stmt, Jump) for stmt in walk(body)))

    def _block(self, block: Block, is_certain: bool) -> Block:
        return tuple(self._statement(stmt, is_certain) for stmt in block)

    def _statement(self, stmt: Stmt, is_certain: bool) -> Stmt:
        if isinstance(stmt, Let):
            value = self._visit(stmt.value, is_certain, stmt.var in self._steering)
            if self._is_ready(formula := value.substitute(self._formulas)) and formula.size < 100:
                self._formulas[stmt.var] = formula
            return replace(stmt, value=value)
        if isinstance(stmt, If):
            stmt = replace(stmt, condition=self._visit(stmt.condition, is_certain, True))
        elif isinstance(stmt, Store | Atomic):
            place = Load(stmt.place.buffer, [self._visit(index, is_certain, True) for index in stmt.place.args])
            stmt = replace(stmt, place=place, value=self._visit(stmt.value, is_certain, False))
        if any(buffer.scope in ("global", "shared") for buffer in written([stmt])):
            self._unwritten = False
        if isinstance(stmt, If):
            then, otherwise = self._arm(stmt.then, stmt.condition), self._arm(stmt.otherwise, negate(stmt.condition))
            return replace(stmt, then=then, otherwise=otherwise)
        runs = isinstance(stmt, For) and stmt.extent.lo > 0
        return stmt.map_blocks(lambda inner: self._block(inner, is_certain and runs))

    def _arm(self, block: Block, condition: Expr) -> Block:
        return self._block(block, is_certain=False)

    def _visit(self, expr: Expr, is_certain: bool, steers: bool) -> Expr:
        """`steers` says that an address or a branch waits for the value."""
        if not expr.reads_memory or is_op(expr, "address") or is_op(expr, "warp_uniform"):
            return expr
        args = []
        for position, arg in enumerate(expr.args):
            is_eager = lazy_conditions(expr, expr.args[0])[position] == TRUE
            guards_a_load = position == 0 and is_op(expr, "select") and any(map(_reads_tensor, expr.args[1:]))
            args.append(self._visit(arg, is_certain and is_eager, steers or guards_a_load or isinstance(expr, Load)))
        expr = expr if args == list(expr.args) else expr.with_args(args)
        if isinstance(expr, Load) and expr.buffer.scope in ("global", "shared") and (steers or not self._is_copy):
            return self._from_array(expr, is_certain, steers) or expr
        return expr

    def _is_ready(self, expr: Expr) -> bool:
        buffers = [access.buffer for access in reads_of(expr)]
        is_known = all(buffer.scope == "local" and not self._effects.may_change(buffer) for buffer in buffers)
        return is_known and self._bound.isdisjoint(expr.variables)

    def _from_array(self, load: Load, is_certain: bool, steers: bool) -> Load | None:
        tensor = load.buffer
        element = Load(tensor, [index.substitute(self._formulas) for index in load.args])
        if not all(map(self._is_ready, (*element.args, *tensor.geometry))):
            return None
        if not is_certain and not _may_speculate(element, self._site):
            return None
        used = self._digits.used_by(element)
        count = self._digits.count(used)
        is_repeated = count <= self._register.hi
        # An iteration may read what it then writes. No other iteration may.
        if self._effects.may_change(tensor) and (is_repeated or not self._unwritten or self._effects.acquire):
            return None
        values = {self._register: self._digits.register_at(used, _position(count))}
        element = Load(tensor, [index.substitute(values) for index in element.args])
        if element not in self.arrays:
            words = math.ceil(count * max(tensor.dtype.bytes, 2) / REGISTER_BYTES)
            if (level := self._outermost(element, words, is_certain)) is not None:
                self._hoist(element, count, words, level)
            elif words <= self._spare and self._pays(element, count, is_certain, steers):
                self._spare -= words
                self.arrays[element] = self._loaded(element, count, self._earliest(element))
                self._levels[self.arrays[element]] = len(self._site.preheaders)
            else:
                return None
        return self.arrays[element][self._digits.position(used),]

    def _earliest(self, element: Load) -> list[Stmt]:
        """No wait changes a tensor that the kernel never writes, so its latency can pass during one."""
        is_free = self._context.is_constant(element.buffer) and not any(index.reads_memory for index in element.args)
        return self._site.before_waits if is_free and self._site.before_waits is not None else self.loads

    def _pays(self, element: Load, count: int, is_certain: bool, steers: bool) -> bool:
        iterations, tensor = int(self._register.hi) + 1, element.buffer
        if self._stored.isdisjoint(("global", "shared")):
            return count <= min(FEW, iterations // 4) and is_inside(element) != TRUE
        if steers or count < iterations:
            return True
        # Without __restrict__, each load would wait for the store before it.
        is_restricted = self._context.is_constant(tensor) and "dependent_launch" not in self._context.decisions
        is_several = count > self._context.row_run(tensor) if tensor.shape else False
        return is_certain and is_several and tensor.scope == "global" and "global" in self._stored and not is_restricted

    def _outermost(self, element: Load, words: int, is_certain: bool) -> int | None:
        """The outermost loop that the load can leave, if the registers suffice."""
        parts = (*element.args, *element.buffer.geometry)
        buffers = [access.buffer for part in parts for access in reads_of(part)]
        first = max((self._levels.get(buffer, 0) for buffer in buffers), default=0)
        for level, preheader in list(enumerate(self._site.preheaders))[first:]:
            if not self._may_leave(element, preheader, is_certain):
                continue
            if element in preheader.arrays:
                return level
            held = max(inner.held for inner in self._site.preheaders[level:])
            if held + words <= min(self._site.free_registers(preheader.loop), MOST_HELD):
                benefit = f"`{element.buffer.name}` is loaded once, before the loop of line {preheader.loop.loc.line}"
                return level if self._context.decide("hoist_loads", self._loc, benefit) else None
        return None

    def _may_leave(self, element: Load, preheader: Preheader, is_certain: bool) -> bool:
        loop, parents = preheader.loop, self._site.parents
        if not all(preheader.bound.isdisjoint(part.variables) for part in (element, *element.buffer.geometry)):
            return False
        effects = preheader.effects
        if any(effects.may_change(access.buffer) for access in reads_of(element)):
            return False
        if _may_speculate(element, self._site):
            return True
        # What others have written may arrive only at a barrier or a wait in the loop.
        always_runs = all(isinstance(x, For) and x.extent.lo > 0 for x in parents[parents.index(loop) :])
        blocks_nvcc = any(buffer is None or buffer.scope in ("global", "shared") for buffer in effects.writes)
        return is_certain and always_runs and blocks_nvcc and all(map(_is_plain, walk([loop])))

    def _hoist(self, element: Load, count: int, words: int, level: int) -> None:
        preheader = self._site.preheaders[level]
        if element not in preheader.arrays:
            preheader.arrays[element] = self._loaded(element, count, preheader.statements)
            for inner in self._site.preheaders:
                inner.held += words
        self.arrays[element] = preheader.arrays[element]
        self._levels[self.arrays[element]] = level

    def _loaded(self, element: Load, count: int, statements: list[Stmt]) -> Buffer:
        array = Buffer.new(f"{element.buffer.name}_loaded", (count,), element.dtype, "local")
        width = math.gcd(count, WIDEST)

        def vector(number: Expr) -> Block:
            lane = Var.counter("v", width)
            position = number * width + lane
            fill = Store(array[position,], element.substitute({_position(count): position}), loc=self._loc)
            return vectorise((fill,), lane, width, self._site, self._loc)

        statements += unrolled("r", count // width, vector, self._loc)
        return array


class _SerialPreloader(Preloader):
    """For iterations that keep their order. nvcc does not know how a tensor is aligned, and so cannot join loads.

    A vector that no iteration would read is not loaded, as far as the conditions around the load tell.
    """

    def __init__(self, loop: For, site: Site) -> None:
        self._tests: list[Expr] = []  # each holds if any iteration reaches the present statement
        self._loaded_under: dict[Buffer, set[Expr]] = {}
        super().__init__(loop.body, loop.var, site, loop.loc, min(site.free_registers(loop), FEW))

    def _arm(self, block: Block, condition: Expr) -> Block:
        outer = self._tests
        tests = (test.substitute(self._formulas) for test in conjuncts(condition))
        self._tests = [*outer, *(self._in_any_iteration(test) for test in tests)]
        block = super()._arm(block, condition)
        self._tests = outer
        return block

    def _in_any_iteration(self, test: Expr) -> Expr:
        counter = self._register
        is_own = any(access.buffer in self._levels for access in reads_of(test))
        if is_own or not self._is_ready(test) or may_divide_by_zero(test, self._context):
            return TRUE
        if (slope := slope_of(test, counter)) is not None:
            return test.substitute({counter: cast(0 if slope > 0 else int(counter.hi), counter.dtype)})
        return TRUE if counter in test.variables else test

    def _from_array(self, load: Load, is_certain: bool, steers: bool) -> Load | None:
        if not self._context.is_constant(load.buffer):
            return None
        start = len(self.loads)
        element = super()._from_array(load, is_certain, steers)
        if element is None:
            return None
        if new := self.loads[start:]:
            self.loads[start:] = guarded(all_of(self._tests), new, self._loc)
            self._loaded_under[element.buffer] = set(self._tests)
        return element if self._loaded_under.get(element.buffer, set()) <= {TRUE, *self._tests} else None

    def _pays(self, element: Load, count: int, is_certain: bool, steers: bool) -> bool:
        return self._context.run_length(element, _position(count), count) > 1


def spare_registers(loop: Parallel, site: Site) -> int:
    held = site.preheaders[-1].held if site.preheaders else 0
    return min(max(site.free_registers(loop) - held, LEAST_BATCHED), MOST_BATCHED)


def _may_speculate(element: Load, site: Site) -> bool:
    is_tensor = site.context.is_constant(element.buffer) and element.buffer.root.address is None
    return is_tensor and not may_divide_by_zero(element, site.context)


def _is_plain(stmt: Stmt) -> bool:
    return isinstance(stmt, Let | Store | Atomic | If | For | Parallel | Reduce) and stmt.queue is None


def _reads_tensor(expr: Expr) -> bool:
    return any(access.buffer.scope == "global" for access in reads_of(expr))


def _steering_variables(body: Block) -> set[Var]:
    """Those that an index or a branch depends on."""
    found: set[Var] = set()
    for stmt in reversed(list(walk(body))):
        found.update(*(element.variables for element in stmt.elements()))
        if isinstance(stmt, If):
            found |= stmt.condition.variables
        elif isinstance(stmt, Let) and stmt.var in found:
            found |= stmt.value.variables
    return found


@functools.cache
def _position(count: int) -> Var:
    return Var.counter("position", count)
