"""Keeps a thread's small arrays in registers where an index is known only at run time, by choosing among elements.

>>> from tests.passes import show_cuda
>>> show_cuda("choose_registers", '''
... x = T.alloc_local((4, 2), "int32")
... x[n % 4, 0] = 1
... I[tx] = x[tx % 4, 0]
... ''')
- x[(n & 3) * 2] = 1;
- I[thread] = x[(thread & 3) * 2];
+ store_to_one_of<4, 2>(&x[0], (n & 3) * 2, 1);
+ I[thread] = load_one_of<4, 2>(&x[0], (thread & 3) * 2);

Registers cannot be indexed, so one such access sends the whole array to local memory, with all its other accesses. A
choice costs about two instructions for each element that the index can reach. Always legal.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilec.backends.calls import helper, is_pure, pointer, run
from tilec.dtypes import int32
from tilec.errors import Loc
from tilec.inference.uses import is_unrolled
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import ZERO, Expr, Load, Var, as_expr, as_int, cast, is_op, linear, lt, terms_of
from tilec.ir.stmt import LOOPS, Block, For, Let, Stmt, Store, guarded, transform, walk, walk_paths

MOST_TESTED_STATEMENTS = 128  # that unrolling may make of a loop that ends at run time
MOST_CHOICES = 32
CHOICES_PER_ACCESS = 8  # that take as long as an access to local memory
LOOP_WEIGHT = 8  # iterations assumed of a loop that stays rolled

_LOAD = helper("""
    template <int COUNT, int STEP, class T> DEVICE T load_one_of(const T* first, int offset) {
      T value = first[0];
      #pragma unroll
      for (int i = STEP; i < COUNT * STEP; i += STEP) {
        const T other = first[i];
        if (offset == i) value = other;
      }
      return value;
    }
""")
_STORE = helper("""
    template <int COUNT, int STEP, class T, class Value>
    DEVICE void store_to_one_of(T* first, int offset, Value value) {
      #pragma unroll
      for (int i = 0; i < COUNT * STEP; i += STEP) {
        T kept = first[i];
        if (offset == i) kept = value;
        first[i] = kept;
      }
    }
""")


def unroll_for_registers(loop: For) -> For:
    """Unrolls a loop whose variable indexes a thread's array. One that ends at run time tests each iteration."""
    if as_int(loop.extent) is not None:
        may_unroll = loop.kind != "unrolled" and is_unrolled(loop)
    else:
        may_unroll = not loop.unroll_factor and loop.extent.hi * len(list(walk([loop]))) <= MOST_TESTED_STATEMENTS
    if not may_unroll or loop.extent.hi <= 0:
        return loop
    elements = (element for stmt in walk(loop.body) for element in stmt.elements())
    if not any(element.buffer.scope == "local" and loop.var in element.variables for element in elements):
        return loop
    body = guarded(lt(loop.var, loop.extent), loop.body, loop.loc)
    return replace(loop, extent=as_expr(int(loop.extent.hi)), body=body, kind="unrolled", unroll_factor=None)


@dataclass(frozen=True)
class _Choice:
    """The element that is `offset` past `first`, where the offset is one of `count` multiples of `step`."""

    first: Load
    offset: Expr
    count: int
    step: int


def choose_registers(body: Block, context: Context) -> Block:
    constants = _constants(body)
    arrays = {element.buffer.root: stmt.loc for stmt in walk(body) for element in _indexed(stmt, constants)}
    chosen = {array for array, loc in arrays.items() if _pays(array, loc, body, constants, context)}

    def choice_of(expr: Expr) -> _Choice | None:
        is_chosen = isinstance(expr, Load) and expr.buffer.root in chosen and not _is_constant(expr, constants)
        return _choice(expr, constants) if is_chosen and isinstance(expr, Load) else None

    def load(expr: Expr) -> Expr:
        if (choice := choice_of(expr)) is None:
            return expr
        return _LOAD(pointer(choice.first), choice.offset, dtype=expr.dtype, template=f"{choice.count}, {choice.step}")

    def rule(stmt: Stmt) -> Block:
        if not (isinstance(stmt, Store) and (choice := choice_of(stmt.place))):
            return (stmt.map_operands(lambda expr: expr.rewrite(load)),)
        operands = pointer(choice.first), choice.offset.rewrite(load), stmt.value.rewrite(load)
        return (run(_STORE(*operands, template=f"{choice.count}, {choice.step}"), stmt.loc),)

    return transform(body, rule) if chosen else body


def _constants(body: Block) -> set[Var]:
    """The variables that nvcc knows once it has unrolled."""
    constants: set[Var] = set()
    for stmt in walk(body):
        if (isinstance(stmt, For) and _leaves_no_loop(stmt, constants)) or (
            isinstance(stmt, Let) and stmt.value.variables <= constants and is_pure(stmt.value)
        ):
            constants.add(stmt.var)
    return constants


def _leaves_no_loop(loop: For, constants: set[Var]) -> bool:
    is_whole = loop.unroll_factor is None or loop.unroll_factor >= loop.extent.hi
    return loop.kind == "unrolled" and is_whole and loop.extent.variables <= constants and is_pure(loop.extent)


def _is_constant(element: Load, constants: set[Var]) -> bool:
    return element.variables <= constants and not any(index.reads_memory for index in element.args)


def _indexed(stmt: Stmt, constants: set[Var]) -> list[Load]:
    return [x for x in stmt.elements() if x.buffer.scope == "local" and not _is_constant(x, constants)]


def _pays(array: Buffer, loc: Loc, body: Block, constants: set[Var], context: Context) -> bool:
    accesses = choices = 0.0
    obstacle = None
    for stmt, parents in walk_paths(body):
        loops = (parent for parent in parents if isinstance(parent, LOOPS))
        weight = math.prod(x.extent.hi if isinstance(x, For) and x.var in constants else LOOP_WEIGHT for x in loops)
        addressed = {node.args[0] for expr in stmt.expressions() for node in expr.walk() if is_op(node, "address")}
        for element in (element for element in stmt.elements() if element.buffer.root is array):
            accesses += weight
            if not _is_constant(element, constants):
                count = _choice(element, constants).count
                choices += weight * count
                if element in addressed:
                    obstacle = "an instruction takes the address of such an element"
                elif count > MOST_CHOICES:
                    obstacle = f"it can reach {count} elements"
    if choices > CHOICES_PER_ACCESS * accesses:
        obstacle = obstacle or "choosing among registers would take longer"
    lead = f"an index of `{array.name}` is known only at run time"
    if obstacle:
        context.remarks.declined("private array", loc, f"{lead}, and {obstacle}, so the array may lie in local memory")
    else:
        context.remarks.applied("private array", loc, f"{lead}, so each such access chooses among registers")
    return not obstacle


def _choice(element: Load, constants: set[Var]) -> _Choice:
    extents = element.buffer.extents
    first: list[Expr] = []
    offset: Expr = ZERO
    reach = step = 0
    for dim, index in enumerate(element.args):
        fixed, moving, values = _split(cast(index, int32), extents[dim], constants)
        stride = math.prod(extents[dim + 1 :])
        first.append(fixed + values[0])
        offset += (moving - values[0]) * stride
        reach += (values[-1] - values[0]) * stride
        step = math.gcd(step, values.step * stride if len(values) > 1 else 0)
    return _Choice(element.buffer[first], offset, reach // (step or 1) + 1, step or 1)


def _split(index: Expr, extent: int, constants: set[Var]) -> tuple[Expr, Expr, range]:
    """The index as a part that nvcc knows plus one that it does not, and the values that the second can have."""
    terms, offset = terms_of(index)
    known = {term: k for term, k in terms.items() if term.variables <= constants and not term.reads_memory}
    fixed = linear(known.items(), offset)
    moving = index - fixed
    if as_int(moving) == 0:
        return fixed, moving, range(1)
    lowest, highest = max(moving.lo, -fixed.hi), min(moving.hi, extent - 1 - fixed.lo)
    if math.isfinite(highest - lowest):
        values = range(-(-int(lowest) // moving.multiple) * moving.multiple, int(highest) + 1, moving.multiple)
        if values and fixed.lo + values[0] >= 0 and fixed.hi + values[-1] < extent:
            return fixed, moving, values
    return ZERO, index, range(extent)
