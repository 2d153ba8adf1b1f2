"""Drops the comparisons that cannot fail, such as the bounds tests of a tile that the grid keeps inside its tensor.

>>> from tests.passes import show_cuda
>>> show_cuda("drop_known_tests", '''
... if n <= 4096:
...     for k in T.serial(n // 2):
...         C[k * 2 + 1, tx] = 0
... ''')
-     if (k * 2 + 1 < 4096) {
      C[k * 512 + thread + 256] = 0.0f;
    }
  }
- }

It learns from the grid, the loops, the bindings, the enclosing conditions, the jumps that were not taken, and the
program's assumptions. A condition that reads memory counts only where that memory cannot change.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends import library
from tilec.backends.calls import Call
from tilec.dtypes import bool_, int32, int64
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Op, Var, conjuncts, disjuncts, is_op, lazy_conditions, lt, negate
from tilec.ir.inequalities import Inequalities
from tilec.ir.stmt import Block, For, If, Jump, Let, Stmt, guarded, reads_of, walk, written


def drop_known_tests(role: Block, context: Context) -> Block:
    kernel = context.kernel
    known = Inequalities(context.refined)
    for extent in kernel.grid:
        known.learn(lt(0, extent))
    inner = {var for stmt in walk(kernel.body) for var in stmt.binds}.union(kernel.block)
    promises = [fact for fact in kernel.assumptions if inner.isdisjoint(fact.variables)]
    walker = _Walker(context)
    return walker.block(role, known, walker.learn_promises(known, promises))


class _Walker:
    """`promises` are the assumptions with several alternatives, of which a later condition may leave only one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._grid = dict(zip(context.kernel.block, context.kernel.grid, strict=True))

    def block(self, block: Block, known: Inequalities, promises: list[Expr]) -> Block:
        known = known.inner()
        result: list[Stmt] = []
        for position, stmt in enumerate(block):
            stmt = stmt.map_operands(lambda expr: self.simplified(expr, known))
            if isinstance(stmt, If):
                then = self.branch(stmt.then, stmt.condition, known, promises)
                otherwise = self.branch(stmt.otherwise, negate(stmt.condition), known, promises)
                if stmt.condition == TRUE and any(isinstance(inner, Jump) for inner in then):
                    return (*result, *then)
                result += guarded(stmt.condition, then, stmt.loc, otherwise)
                if then and isinstance(then[-1], Jump):
                    self.learn(known, negate(stmt.condition), (*otherwise, *block[position + 1 :]))
                    promises = self.learn_promises(known, promises)
            elif isinstance(stmt, For):
                known.bind(stmt.var)
                result.append(replace(stmt, body=self.branch(stmt.body, lt(stmt.var, stmt.extent), known, promises)))
            elif stmt.blocks:
                result.append(stmt.map_blocks(lambda inner: self.block(inner, known, promises)))  # noqa: B023
            else:
                result.append(stmt)
                if isinstance(stmt, Let):
                    promises = self.learn_promises(known, [*promises, *self.bind(stmt, known)])
        return tuple(result)

    def branch(self, block: Block, condition: Expr, known: Inequalities, promises: list[Expr]) -> Block:
        if not block:
            return block
        known = known.inner()
        self.learn(known, condition, block)
        return self.block(block, known, self.learn_promises(known, promises))

    def bind(self, binding: Let, known: Inequalities) -> list[Expr]:
        """Learns what the variable is, and returns what the program has promised of it."""
        var: Var = binding.var
        known.bind(var)
        if var.dtype in (int32, int64) and all(self._context.is_constant(x.buffer) for x in reads_of(binding.value)):
            known.learn(Op("eq", (var, binding.value), bool_))
        if var in self._grid:
            known.learn(lt(var, self._grid[var]))
        return [fact for fact in self._context.kernel.assumptions if var in fact.variables]

    def learn(self, known: Inequalities, condition: Expr, block: Block) -> None:
        """Learns the parts of a condition that hold throughout `block`."""
        changed = written(block) if condition.reads_memory else set()
        for part in conjuncts(condition):
            buffers = [access.buffer for access in reads_of(part)]
            if all(x.root not in changed if x.scope == "local" else self._context.is_constant(x) for x in buffers):
                known.learn(part)

    def learn_promises(self, known: Inequalities, promises: list[Expr]) -> list[Expr]:
        """Returns those that are still open."""
        still_open = []
        for promise in promises:
            choices = disjuncts(promise)
            if len(choices) > 1:
                choices = [choice for choice in choices if not known.proves(negate(choice))]
            if len(choices) == 1:
                known.learn(choices[0])
            else:
                still_open.append(promise)
        return still_open

    def simplified(self, expr: Expr, known: Inequalities) -> Expr:
        if not expr.args:
            return expr
        args = [self.simplified(expr.args[0], known)]
        for arg, condition in zip(expr.args[1:], lazy_conditions(expr, args[0])[1:], strict=True):
            inner = known
            if condition != TRUE and arg.reads_memory:  # the tests of a load repeat those of the program
                inner = known.inner()
                self.learn(inner, condition, ())
            args.append(self.simplified(arg, inner))
        if any(new is not old for new, old in zip(args, expr.args, strict=True)):
            expr = expr.with_args(args)
        if isinstance(expr, Call) and expr.helper is library.LOAD_VECTOR and expr.args[-1] == TRUE:
            return Call(library.COPY_VECTOR, expr.template, expr.args[:-1], expr.dtype)
        return TRUE if (is_op(expr, "lt") or is_op(expr, "le")) and known.proves(expr) else expr
