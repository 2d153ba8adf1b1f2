"""What a rewritten function calls in place of Python's own statements and operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilec.dtypes import DType
from tilec.frontend import control, functions, loops
from tilec.frontend.buffers import Element, Slice, Tile, Variable, write
from tilec.frontend.builder import Builder, Scope
from tilec.frontend.coded import as_held
from tilec.frontend.control import DeviceBranch, Formula, StaticBranch
from tilec.frontend.diagnostics import error
from tilec.frontend.kernel import ThreadIndex
from tilec.frontend.names import Names
from tilec.frontend.scalar import Scalar, is_scalar, is_static, to_expr
from tilec.ir.expr import Const, Var

_LARGEST_SUBSTITUTED = 64  # nodes

_UPDATES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.iadd, "Sub": operator.isub, "Mult": operator.imul, "Div": operator.itruediv,
    "FloorDiv": operator.ifloordiv, "Mod": operator.imod, "Pow": operator.ipow, "MatMult": operator.imatmul,
    "LShift": operator.ilshift, "RShift": operator.irshift,
    "BitAnd": operator.iand, "BitOr": operator.ior, "BitXor": operator.ixor,
}  # fmt: skip


def _is_in(item: Any, container: Any) -> Any:
    is_listed = isinstance(container, tuple | list | set | frozenset)
    if is_static(item) and (not is_listed or all(map(is_static, container))):
        return item in container
    return functools.reduce(operator.or_, (item == option for option in container), False)


def _equal(a: Any, b: Any) -> Any:
    """Shapes compare as Python's sequences do, though some of their sizes are dynamic."""
    if (
        isinstance(a, tuple | list)
        and isinstance(b, type(a))
        and len(a) == len(b)
        and not all(map(is_static, (*a, *b)))
    ):
        return functools.reduce(operator.and_, map(_equal, a, b))
    return a == b


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge, "Is": operator.is_,
    "IsNot": operator.is_not, "Eq": _equal, "In": _is_in, "NotIn": lambda a, b: control.Not(_is_in(a, b)),
    "NotEq": lambda a, b: control.Not(_equal(a, b)) if isinstance(a, tuple | list) else a != b,
}  # fmt: skip


class _Key:
    def __getitem__(self, key: Any) -> Any:
        return key


@dataclass(frozen=True)
class _OpenLoop:
    body: Scope  # for a loop that Python runs, the scope around it
    on_device: bool
    close: Callable[[], object]


class Frame:
    """One call of a rewritten function."""

    key = _Key()
    both = staticmethod(control.both)
    either = staticmethod(control.either)
    choose = staticmethod(control.choose)
    negate = staticmethod(control.Not)
    check = staticmethod(control.check)

    def __init__(self, builder: Builder, declare: Callable[[str, Any], Any] | None = None) -> None:
        """`declare` gives a parameter the type that the body annotates it with, and returns its value or None."""
        self._builder, self._declare = builder, declare
        self._entry = builder.scope
        self._names = Names(builder)
        self._loops: list[_OpenLoop] = []
        self.peek, self.forget, self.adopt = self._names.peek, self._names.forget, self._names.bind

    # Names and assignment.

    def read(self, name: str) -> Any:
        return self.loaded(self._names.read(name))

    def loaded(self, value: Any) -> Any:
        """A variable is read where a name, an attribute or an item mentions it."""
        return Element(value.place) if isinstance(value, Variable) else value

    def bind(self, name: str, value: Any) -> Any:
        """Gives the name a new meaning, whatever it held."""
        if isinstance(value, Scalar) and len(fresh := value.expr.variables & self._builder.unnamed) == 1:
            self._builder.christen(next(iter(fresh)), name)
        value = self._named(name, value)
        self._names.bind(name, value, is_counter=self._builder.scope.kind == "loop" and isinstance(value, Scalar))
        return value

    def assign(self, name: str, value: Any) -> Any:
        held = self._names.peek(name)
        if isinstance(held, Variable) and not self._is_new_variable(value) and not isinstance(value, Tile):
            write(held.place, value)
            return held
        value = self._named(name, value)
        self._names.bind(name, value)
        return value

    def _is_new_variable(self, value: Any) -> bool:
        return isinstance(value, Variable) and value.place.buffer in self._builder.unnamed

    def _named(self, name: str, value: Any) -> Any:
        """What a name holds once it is given `value`."""
        builder = self._builder
        if isinstance(value, Tile):
            builder.christen(held := as_held(value.source), name)
            object.__setattr__(value.source, "name", held.name)
        if not isinstance(value, Scalar) or isinstance(value, Formula):
            return value
        if isinstance(value, Variable) and self._is_new_variable(value):
            builder.christen(value.place.buffer, name)
            return value
        expr = value.expr
        if isinstance(expr, Var):
            builder.christen(expr, name)
        # Index arithmetic stays a formula, so that differences cancel and ranges stay known.
        is_cheap = isinstance(expr, Var | Const) or (not expr.dtype.is_float and expr.size <= _LARGEST_SUBSTITUTED)
        if expr.reads_memory or not (is_cheap or builder.draft is None):
            expr = builder.let(expr, name)
        return Scalar(expr)

    def declare(self, name: str, annotation: Any) -> Any:
        """`name: annotation`, with no value."""
        value = self._declare(name, annotation) if self._declare else None
        if value is not None:
            self._names.forget(name)
            self._names.bind(name, value)
        return self._names.peek(name)

    def annotated(self, value: Any, annotation: Any) -> Any:
        """The value of `name: annotation = value`."""
        converts = isinstance(annotation, DType) and is_scalar(value) and not isinstance(value, Variable)
        return annotation(value) if converts else value

    def unpack(self, value: Any) -> Any:
        return (value,) if isinstance(value, Scalar) else value  # `as (bx,)` and `for (i,) in ...`

    def update(self, name: str, old: Any, value: Any) -> Any:
        return _UPDATES[name](old, value)

    def set_item(self, value: Any, owner: Any, key: Any) -> None:
        if isinstance(owner, Tile | Slice | Element):
            owner[key] = value
        elif isinstance(owner, list | dict) and not isinstance(key, slice):
            held = owner.get(key) if isinstance(owner, dict) else owner[key]
            owner[key] = self._replace(owner, held, value, "value")
        else:
            owner[key] = value

    def set_attribute(self, value: Any, owner: Any, name: str) -> None:
        setattr(owner, name, self._replace(owner, getattr(owner, name, None), value, name))

    def _replace(self, owner: Any, held: Any, value: Any, name: str) -> Any:
        """What a slot of a Python object holds after an assignment to it."""
        if isinstance(held, Variable) and not self._is_new_variable(value):
            write(held.place, value)
            return held
        if held is not None and self._builder.in_control_flow and not self._names.is_from_this_block(owner):
            raise error(
                "a Python object is changed inside run-time control flow, which is traced only once",
                "Keep what changes in a T.alloc_var or a T.alloc_local.",
            )
        return self._named(name, value)

    # Control flow.

    def branch(self, test: Any) -> StaticBranch | DeviceBranch:
        return StaticBranch(bool(test)) if is_static(test) else DeviceBranch(test)

    def device_range(self, function: Any) -> Any:
        return loops.serial if function is range else function

    def loop(self, source: Any) -> Iterator[Any]:
        builder = self._builder
        if isinstance(source, ThreadIndex):
            source = [source]
        elif isinstance(source, Scalar):
            raise error(
                f"`{source!r}` is one value, not something to loop over", "Loop over range(n) or T.Parallel(n)."
            )
        if not isinstance(source, loops.Loop) or builder.draft is None:
            self._loops.append(_OpenLoop(builder.scope, False, lambda: None))
            return source.trace(builder) if isinstance(source, loops.Loop) else iter(source)
        iterations = source.trace(builder)
        first = [iteration for _, iteration in zip(range(1), iterations, strict=False)]
        self._loops.append(_OpenLoop(builder.scope, True, lambda: next(iterations, None)))
        return iter(first)

    def while_loop(self) -> loops.While:
        loop = loops.While(self._builder)
        self._loops.append(_OpenLoop(self._builder.scope, loop.scope is not None, loop.close))
        return loop

    def end_loop(self) -> None:
        self._loops.pop().close()

    def jump(self, kind: Literal["break", "continue"]) -> bool:
        """Whether Python should jump too. Under a run-time condition, tracing goes on."""
        loop = self._loops[-1]
        is_certain = self._builder.scope is loop.body
        if loop.on_device:
            control.jump(kind)
        elif not is_certain:
            raise error(
                f"`{kind}` depends on a run-time condition, but its loop is unrolled while tracing",
                "Loop over range(n), or put the rest of the body under `if`.",
            )
        return is_certain

    def _control_flow(self) -> Scope | None:
        """The innermost run-time loop or branch that this call has opened."""
        scope = self._builder.scope
        return None if scope is self._entry or scope.kind == "kernel" else scope

    def leave(self, value: Any) -> Any:
        if self._control_flow():
            raise error(
                "`return` cannot stand inside a device loop or a run-time branch",
                "Put the result in a T.alloc_var and return that afterwards. T.thread_return() ends a thread.",
            )
        return value

    def before_raise(self) -> None:
        if (scope := self._control_flow()) and scope.kind == "branch":
            raise error("`raise` stands in a run-time branch, and both arms of that are traced", "Use T.device_assert.")

    # Expressions.

    def compare(self, left: Any, *links: tuple[str, Callable[[], Any]]) -> Any:
        (name, evaluate), rest = links[0], links[1:]
        right = evaluate()
        result = _COMPARISONS[name](left, right)
        return control.both(result, lambda: self.compare(right, *rest)) if rest else result

    def call_extreme(self, function: Any, *values: Any) -> Any:
        """Python's own `min` or `max`, which would branch on a comparison."""
        if function not in (min, max) or len(values) < 2 or all(map(is_static, values)):
            return function(*values)

        def pick(a: Any, b: Any) -> Any:
            if any(to_expr(value).dtype.is_float for value in (a, b)):  # T.min and T.max treat NaN otherwise
                return control.Select(b < a if function is min else b > a, b, a)
            return (functions.min if function is min else functions.max)(a, b)

        return functools.reduce(pick, values)

    def call_lazily(self, function: Any, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        if function is control.if_then_else:
            return control.choose(test, if_true, if_false)
        return function(test, if_true(), if_false())
