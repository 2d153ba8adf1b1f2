"""The scope rules: which value a local name has, and when that question has no answer at compile time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from tilec.errors import Loc, ProgramError
from tilec.frontend.buffers import Slice, Tile, Variable
from tilec.frontend.builder import Builder, Scope, active
from tilec.frontend.diagnostics import error, here
from tilec.frontend.scalar import Scalar, is_scalar

_KINDS = {"loop": "loop", "parallel": "parallel loop", "branch": "run-time branch", "kernel": "kernel"}


@dataclass(eq=False)
class _Binding:
    value: Any
    scope: Scope
    loc: Loc
    previous: _Binding | None
    is_counter: bool = False  # the variable of a `for`
    read_in: set[Scope] = field(default_factory=set)  # the loops, entered since, that have read it

    def hidden_by_else(self) -> bool:
        """Whether it was made in the first arm of a branch whose second arm is being traced."""
        return any(scope.other_arm is not None and scope.other_arm.is_open for scope in self.scope.lineage())

    def reaches_next_trip(self, earlier: _Binding, loop: Scope) -> bool:
        """Whether the program may mean this value, where the next trip of `loop` reads `earlier`.

        It cannot if one is a buffer and the other a number, or if the value belongs to one iteration of an inner loop.
        """
        values = self.value, earlier.value
        if any(isinstance(value, Tile | Slice) for value in values) and any(map(is_scalar, values)):
            return False
        inner = list(itertools.takewhile(lambda scope: scope is not loop, self.scope.lineage()))
        return not (inner and (self.is_counter or any(scope.kind == "parallel" for scope in inner)))

    def ended_with(self) -> Scope | None:
        """The block whose end made the name unusable. A buffer, say, that is the name's only value outlives it."""
        closed = [scope for scope in self.scope.lineage() if not scope.is_open]
        if isinstance(self.value, Variable):
            return closed[0] if closed else None
        if self.previous is None and not is_scalar(self.value):
            return None
        return next((scope for scope in closed if scope.kind != "kernel"), None)


class Names:
    """The local names of one call of a rewritten function."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._latest: dict[str, _Binding] = {}

    def _visible(self, name: str) -> _Binding | None:
        binding = self._latest.get(name)
        while binding is not None and binding.hidden_by_else():
            binding = binding.previous
        return binding

    def peek(self, name: str) -> Any:
        """The value, or None if there is none."""
        binding = self._visible(name)
        return None if binding is None or binding.ended_with() else binding.value

    def read(self, name: str) -> Any:
        binding = self._visible(name)
        if binding is None:
            raise error(f"`{name}` is read before it is given a value")
        if active() is not self._builder:  # a layout's lambda, which the compiler calls after the trace
            return binding.value
        if ended := binding.ended_with():
            raise error(
                f"`{name}` is read after the {_KINDS[ended.kind]} in which it was assigned (line {binding.loc.line})",
                *_way_out(name, binding.value),
            )
        if binding.scope is not self._builder.scope:
            outside = set(binding.scope.lineage())
            loops = {s for s in self._builder.scope.lineage() if s.kind in ("loop", "parallel") and s not in outside}
            binding.read_in |= loops
            latest = self._latest[name]
            around_latest = loops.intersection(latest.scope.lineage()) if latest is not binding else ()
            if any(latest.reaches_next_trip(binding, loop) for loop in around_latest):
                raise _carried(name, latest.value, latest.loc)
        return binding.value

    def bind(self, name: str, value: Any, is_counter: bool = False) -> None:
        old = self._visible(name)
        if old is not None and not old.ended_with() and _same(old.value, value):
            return
        new = _Binding(value, self._builder.scope, here(), self._latest.get(name), is_counter)
        if old is not None and any(loop.is_open and new.reaches_next_trip(old, loop) for loop in old.read_in):
            raise _carried(name, value, new.loc)
        self._latest[name] = new

    def forget(self, name: str) -> None:
        self._latest.pop(name, None)

    def is_from_this_block(self, value: Any) -> bool:
        return any(b.value is value and b.scope is self._builder.scope for b in self._latest.values())


def _same(old: Any, new: Any) -> bool:
    if type(old) is Scalar and type(new) is Scalar:
        return old.expr == new.expr
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and repr(old) == repr(new))


def _carried(name: str, value: Any, loc: Loc) -> ProgramError:
    message = (
        f"`{name}` is assigned in a loop that also reads its earlier value, but a name is not carried around a loop"
    )
    return ProgramError(message, loc, *_way_out(name, value))


def _way_out(name: str, value: Any) -> list[str]:
    if not is_scalar(value):
        return ["Which buffer or Python object a name means is decided while tracing; use one name for each."]
    dtype = value.dtype if isinstance(value, Scalar) else "float32" if isinstance(value, float) else "int32"
    return [f'Declare it before that block: `{name} = T.alloc_var("{dtype}", init=...)`; or use a new name inside.']
