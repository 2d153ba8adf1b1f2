"""Reads items and attributes as Python would, and notes the facts that decide each."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from tilec.runtime.arrays import is_torch
from tilec.runtime.guards.facts import MISSING, Fact, Test
from tilec.runtime.guards.objects import (
    class_member,
    fields_of,
    function_in,
    is_class,
    is_data,
    is_module,
    is_of_tilec,
    user_classes,
)
from tilec.runtime.guards.values import ATOMS, frozen


class Notes:
    def __init__(self) -> None:
        self.facts: dict[Hashable, Fact] = {}  # by subject
        self.probed: set[str] = set()  # attributes whose absence is a fact too

    def note(self, test: Test, owner: Any, key: Any = None, expected: Any = None) -> Any:
        fact = Fact(test, owner, key, expected)
        self.facts[fact.subject] = fact
        return expected

    def item(self, table: Mapping[Any, Any], key: Any) -> Any:
        if key in table:
            return self.note(Test.ITEM, table, key, table[key])
        self.note(Test.NO_ITEM, table, key)
        return MISSING

    def attribute(self, owner: Any, name: str, is_named: bool = False) -> tuple[list[Any], bool]:
        """All that decides an attribute, and whether the first of those is its value. No code of the user's runs.

        `is_named` says that a path takes this attribute of this very object.
        """
        holders = holders_of(owner)
        having = [at for at, holder in enumerate(holders) if name in vars(holder)]
        member = class_member(owner, name, MISSING)
        is_computed = hasattr(type(member), "__get__") and not callable(member) and type(member) is not classmethod
        if is_computed and not function_in(member) and not user_classes(member):  # a slot, or a library's property
            return self._computed(owner, name)
        if not having:
            for table in _torch_tables(owner):
                if name in table:
                    return [self.item(table, name)], True
            if member is MISSING and _may_be_made_up(owner, is_named) and (made := self._computed(owner, name))[0]:
                return made
        if having:  # a method may call those that it overrides
            is_plain = is_data(vars(holders[having[0]])[name]) and not is_computed
            holders = holders[: having[0 if is_plain else -1] + 1]
        elif not is_named and name not in self.probed:
            holders = []
        found = [value for holder in holders if (value := self._field(holder, name)) is not MISSING]
        is_own = bool(having) and holders[having[0]] is owner and not is_class(owner) and not is_computed
        is_value = is_own or (bool(found) and not is_computed and not hasattr(type(found[0]), "__get__"))
        return found, is_value and function_in(class_member(owner, "__getattribute__", None)) is None

    def _field(self, holder: Any, name: str) -> Any:
        fields = vars(holder)
        if is_module(holder):
            return self.item(fields, name)
        if not is_class(holder) and function_in(class_member(holder, "__getattribute__", None)):  # ask that only once
            return self.item(self.note(Test.ATTRIBUTE, holder, "__dict__", fields), name)
        if name in fields:
            return self.note(Test.FIELD, holder, name, fields[name])
        self.note(Test.NO_FIELD, holder, name)
        return MISSING

    def _computed(self, owner: Any, name: str) -> tuple[list[Any], bool]:
        """The same, for one that a library computes."""
        if is_torch(owner) or is_of_tilec(owner):
            return [], False
        try:
            value, again = getattr(owner, name, MISSING), getattr(owner, name, MISSING)
        except Exception:  # then tracing did not read it either
            return [], False
        if value is again:
            if value is MISSING and name not in self.probed:
                return [], False
            return [self.note(Test.ATTRIBUTE, owner, name, value)], True
        parts: Any = value if issubclass(type(value), tuple) else (value,)
        if all(type(part) in ATOMS for part in parts):
            self.note(Test.COMPUTED, owner, name, frozen(value))
            return [value], True
        return [], False


def _may_be_made_up(owner: Any, is_named: bool) -> bool:
    """Whether to ask a library for an attribute that the object does not hold. A mock would have them without end."""
    hook = class_member(owner, "__getattr__", None)
    if function_in(vars(owner).get("__getattr__") if is_module(owner) else hook) or _torch_tables(owner):
        return False
    return is_named or (hook is not None and not hasattr(type(owner), "_mock_name"))


def holders_of(owner: Any) -> list[Any]:
    """The object if it has attributes of its own, then its classes."""
    has_fields = not is_class(owner) and hasattr(owner, "__dict__")
    return [owner, *user_classes(owner)] if has_fields else user_classes(owner)


def _torch_tables(owner: Any) -> list[Mapping[str, Any]]:
    """Where a torch module keeps what is assigned to it."""
    fields = fields_of(owner)
    tables = map(fields.get, ("_parameters", "_buffers", "_modules"))
    return [table for table in tables if type(table) is dict]
