"""Branches, lazy choices, jumps and assertions."""

from __future__ import annotations

import abc
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal

from tilec.dtypes import bool_
from tilec.frontend.assumptions import note_assumption
from tilec.frontend.builder import Builder, Scope, active, current
from tilec.frontend.diagnostics import FailedAssertion, error, here, operation
from tilec.frontend.scalar import Scalar, condition, is_scalar, is_static, operand, to_expr, unify
from tilec.ir import stmt
from tilec.ir.expr import FALSE, TRUE, Expr, negate, op, select
from tilec.ir.stmt import Assert, Block, Jump, Store

__all__ = [
    "And", "Else", "If", "Not", "Or", "Select", "Then", "assume", "device_assert", "evaluate", "if_then_else",
    "loop_break", "meta_var", "thread_return",
]  # fmt: skip


class StaticBranch:
    def __init__(self, taken: bool) -> None:
        self._taken = taken

    def enter_then(self) -> bool:
        return self._taken

    def enter_else(self) -> bool:
        return not self._taken

    def close(self) -> None:
        pass


class DeviceBranch:
    """An `if` whose arms are both traced."""

    def __init__(self, test: Any) -> None:
        self._builder = current()
        self._test, self._loc = condition(test), here()
        self._builder.kernel(f"a branch on the run-time value `{test!r}`")
        self._builder.verify(stmt.If(self._test, (), loc=self._loc))
        self._then: Block = ()

    def enter_then(self) -> bool:
        self._builder.open("branch").condition = self._test
        return True

    def enter_else(self) -> bool:
        first = self._builder.scope
        self._then = self._builder.close()
        first.other_arm = self._builder.open("branch")
        first.other_arm.condition = negate(self._test)
        return True

    def close(self) -> None:
        otherwise = self._builder.close()
        if self._then or otherwise:
            self._builder.append(*stmt.guarded(self._test, self._then, self._loc, otherwise))


class Context(abc.ABC):
    """A `with` block of the language. An error leaves it unfinished, since the trace is then abandoned."""

    def __exit__(self, kind: object, failure: BaseException | None, trace: TracebackType | None) -> None:
        if failure is None:
            self.finish()

    @abc.abstractmethod
    def finish(self) -> None: ...


class Guard(Context):
    """Runs its block where a condition holds."""

    def __init__(self, test: Any) -> None:
        self._test = test

    def __enter__(self) -> None:
        self._branch = DeviceBranch(self._test)
        self._branch.enter_then()

    def finish(self) -> None:
        self._branch.enter_else()
        self._branch.close()


class _If(Context):
    """Holds `with T.Then():` and `with T.Else():`."""

    def __init__(self, test: Any) -> None:
        self.test, self.loc = condition(test), here()
        self.arms: dict[str, tuple[Scope, Block]] = {}

    def __enter__(self) -> None:
        self.scope = current().open("branch")
        self.scope.owner = self

    def finish(self) -> None:
        builder = current()
        if builder.close():
            raise error("every statement in `with T.If(...)` must stand in `with T.Then()` or `with T.Else()`")
        then, otherwise = (self.arms[name][1] if name in self.arms else () for name in ("Then", "Else"))
        builder.emit(*stmt.guarded(self.test, then, self.loc, otherwise))


class _Arm(Context):
    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        builder = current()
        owner = builder.scope.owner
        if not isinstance(owner, _If) or self._name in owner.arms:
            raise error(f"`with T.{self._name}()` must stand directly in `with T.If(...)`, and only once")
        self._owner, self._scope = owner, builder.open("branch")
        for earlier, _ in owner.arms.values():
            earlier.other_arm = self._scope

    def finish(self) -> None:
        self._owner.arms[self._name] = self._scope, current().close()


@operation
def If(condition: Any) -> _If:
    """`with T.If(c):`, around `with T.Then():` and `with T.Else():`, is a device branch for use in a plain helper."""
    return _If(condition)


@operation
def Then() -> _Arm:
    """The side of a `T.If` that runs if its condition holds."""
    return _Arm("Then")


@operation
def Else() -> _Arm:
    """The side of a `T.If` that runs otherwise."""
    return _Arm("Else")


def _trace_arm(builder: Builder, arm: Callable[[], Any]) -> tuple[Block, Any]:
    builder.open("branch")
    value = arm()
    if not is_scalar(value):
        raise error(f"a run-time condition can choose between scalars only, not `{value!r}`", "Use an `if` statement.")
    value = operand(value)
    return builder.close(), value


def choose(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`a if test else b`. Only the chosen side has its effects."""
    if is_static(test):
        return if_true() if test else if_false()
    builder = active()
    if builder is None:
        return Select(test, if_true(), if_false())
    chosen = condition(test)
    (then, a), (otherwise, b) = _trace_arm(builder, if_true), _trace_arm(builder, if_false)
    a, b = unify(a, b)
    if not then and not otherwise:
        return Scalar(_select(chosen, a, b))
    loc, result = here(), builder.allocate("chosen", (), a.dtype, "local")[()]
    builder.emit(stmt.If(chosen, (*then, Store(result, a, loc=loc)), (*otherwise, Store(result, b, loc=loc)), loc=loc))
    return Scalar(builder.let(result, "chosen"))


def _select(test: Expr, a: Expr, b: Expr) -> Expr:
    if b == FALSE:
        return op("and", test, a)
    return op("or", test, b) if a == TRUE else select(test, a, b)


def _truth_or_scalar(value: Any) -> Any:
    return value if is_scalar(value) else bool(value)


def both(first: Any, rest: Callable[[], Any]) -> Any:
    """`first and rest`."""
    if is_static(first):
        return first and rest()
    return choose(first, lambda: _truth_or_scalar(rest()), lambda: first.dtype(0))


def either(first: Any, rest: Callable[[], Any]) -> Any:
    """`first or rest`."""
    if is_static(first):
        return first or rest()
    return choose(first, lambda: first.dtype is bool_ or first, lambda: _truth_or_scalar(rest()))


@operation
def Select(condition: Any, true_value: Any, false_value: Any) -> Any:
    """Chooses between two values. Unlike `if_then_else`, it evaluates both."""
    if is_static(condition) and not any(isinstance(value, Scalar) for value in (true_value, false_value)):
        return true_value if condition else false_value
    return Scalar(_select(to_expr(bool_(condition)), *unify(true_value, false_value)))


@operation
def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """`t if cond else f`: only the chosen side is evaluated."""
    return Select(cond, t, f)


@operation
def And(a: Any, b: Any) -> Scalar:
    """Logical and. Both sides are evaluated."""
    return Scalar(op("and", condition(a), condition(b)))


@operation
def Or(a: Any, b: Any) -> Scalar:
    """Logical or. Both sides are evaluated."""
    return Scalar(op("or", condition(a), condition(b)))


@operation
def Not(a: Any) -> Any:
    """Logical not."""
    return not a if is_static(a) else Scalar(negate(condition(a)))


def jump(kind: Literal["break", "continue"]) -> None:
    builder = current()
    loop = next((scope for scope in builder.scope.lineage() if scope.kind in ("loop", "parallel")), None)
    if loop is None:
        raise error(f"there is no device loop to {kind}")
    if loop.kind == "parallel" and kind == "break":
        raise error("the iterations of T.Parallel have no order, so `break` has no meaning", "Use `if` or `continue`.")
    loop.is_continued |= kind == "continue"
    builder.emit(Jump(kind, loc=here()))


@operation
def loop_break() -> None:
    """The same as `break`."""
    jump("break")


@operation
def thread_return() -> None:
    """Ends the thread that runs it."""
    if current().in_parallel:
        raise error("T.thread_return cannot stand in T.Parallel, where a thread runs several iterations", "Use `if`.")
    current().emit(Jump("return", loc=here()))


def check(test: Any, message: Callable[[], Any]) -> None:
    """`assert`: now if possible, at each launch in host code, and otherwise on the device."""
    builder = current()
    if is_static(test) and not isinstance(test, Scalar):
        if not test:
            raise FailedAssertion(f"assertion failed: {message()}", here())
    elif builder.draft is not None:
        device_assert(test, message())
    elif (required := condition(test)).reads_memory:
        builder.kernel("reading a tensor")
    elif required == FALSE:
        raise FailedAssertion(f"assertion failed: {message()}", here())
    elif required != TRUE:
        builder.requirements.append((required, str(message()), here()))


@operation
def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel, with the message, in any thread where the condition is false."""
    if (test := to_expr(bool_(condition))) != TRUE:
        current().emit(Assert(test, str(msg), loc=here()))


@operation
def assume(condition: Any) -> None:
    """Promises a condition, to remove bounds checks. One on sizes and scalar parameters alone is checked at launch."""
    builder, promised = current(), to_expr(bool_(condition))
    if promised == FALSE and not builder.in_control_flow:
        raise error("this assumption never holds")
    if promised in (TRUE, FALSE):
        return
    if builder.in_control_flow or not builder.is_known_at_launch(promised):
        note_assumption(promised, builder)
    else:
        for extent in builder.draft.grid if builder.draft else ():
            promised = op("or", promised, op("le", extent, 0))  # a kernel that does not run promises nothing
        builder.requirements.append((promised, here().text or repr(promised), here()))


@operation
def evaluate(value: Any) -> None:
    """Does nothing. TVM needs it to keep a call whose result is unused."""


@operation
def meta_var(value: Any) -> Any:
    """`x = T.meta_var(e)` names the formula `e`, which is then evaluated at each use."""
    return Formula(value.expr) if isinstance(value, Scalar) else value


class Formula(Scalar):
    """A scalar that takes no snapshot."""

    __slots__ = ()

    def __init__(self, expr: Expr) -> None:
        super().__init__(expr)
        self._moment = None
