"""Statements about Python objects that are quick to test again, and the function that tests many of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from types import CodeType
from typing import Any, NamedTuple

from tilec.frontend.source import are_same
from tilec.runtime.guards.values import contents_of, frozen, outline_of

MISSING = object()
_MOST_INLINE = 256  # facts in one generated function; more would take long to compile


class Test(Enum):
    """Each is an expression in an owner, a key and what is expected. One that raises does not hold."""

    ITEM = "{o}[{k}] is {e}"
    NO_ITEM = "{k} not in {o}"
    FIELD = "{o}.__dict__[{k}] is {e}"
    NO_FIELD = "{k} not in {o}.__dict__"
    FIELDS = "are_same({o}.__dict__, {e})"
    ATTRIBUTE = "getattr({o}, {k}, MISSING) is {e}"
    COMPUTED = "frozen(getattr({o}, {k})) == {e}"
    CELL = "{o}.cell_contents is {e}"
    EMPTY_CELL = "cell_value({o}) is MISSING"
    CODE = "{o}.__code__ is {e}"
    DEFAULTS = "{o}.__defaults__ is {e}"
    CLASS = "type({o}) is {e}"
    CONTEXT = "{o}.get(MISSING) is {e}"
    ELEMENTS = "are_same({o}, {e})"
    VALUES = "are_same([*{o}.values()], {e})"
    OUTLINE = "outline_of({o}) == {e}"
    CONTENTS = "contents_of({o}) == {e}"
    TENSOR = "tensor_holds({o}, *{e})"
    ADDRESS = "{o}.data_ptr() == {e}"
    SHARED = "{o}.fact.holds()"
    NEVER = "False"


class Fact(NamedTuple):
    test: Test
    owner: Any
    key: Any = None
    expected: Any = None

    @property
    def subject(self) -> Hashable:
        """The same for all that may be said of one variable, whether it is there or not."""
        return id(self.owner), self.key, self.test.name.removeprefix("NO_").removeprefix("EMPTY_")

    def holds(self) -> bool:
        try:
            return bool(_function(self.test)(self.owner, self.key, self.expected))
        except Exception:
            return False


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _tensor_holds(tensor: Any, contents: Hashable, version: int | None) -> bool:
    """A graph capture allows no copy to the host, which leaves torch's own count of the writes."""
    if tensor.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
        return version_of(tensor) == version
    return contents_of(tensor) == contents


def version_of(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


_NAMES: dict[str, Any] = {
    "MISSING": MISSING, "frozen": frozen, "cell_value": cell_value, "are_same": are_same, "outline_of": outline_of,
    "contents_of": contents_of, "tensor_holds": _tensor_holds,
}  # fmt: skip


@functools.cache
def _function(test: Test) -> Callable[[Any, Any, Any], object]:
    return eval(f"lambda o, k, e: {test.value.format(o='o', k='k', e='e')}", _NAMES)  # type: ignore[no-any-return]


def conjunction(facts: Sequence[Fact]) -> Callable[[], bool]:
    """A function that says whether all hold. It runs before each launch, so it is one expression."""
    if len(facts) > _MOST_INLINE:
        parts = [conjunction(facts[start : start + _MOST_INLINE]) for start in range(0, len(facts), _MOST_INLINE)]
        return lambda: all(part() for part in parts)
    namespace: dict[str, Any] = dict(_NAMES)
    for n, fact in enumerate(facts):
        namespace |= {f"o{n}": fact.owner, f"k{n}": fact.key, f"e{n}": fact.expected}
    exec(_compiled(tuple(fact.test for fact in facts)), namespace)
    check: Callable[[], bool] = namespace.pop("check")
    # Python specialises code for one set of globals.
    check.__code__ = check.__code__.replace()
    return check


@functools.lru_cache(maxsize=256)
def _compiled(tests: tuple[Test, ...]) -> CodeType:
    parts = [test.value.format(o=f"o{n}", k=f"k{n}", e=f"e{n}") for n, test in enumerate(tests)]
    source = f"def check():\n try: return {' and '.join(parts) or True}\n except Exception: return False"
    return compile(source, "<tilec guard>", "exec")
