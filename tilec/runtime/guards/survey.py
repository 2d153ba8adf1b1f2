"""Walks from a function and its arguments to all that tracing it can read, and notes what is there.

A path such as `config.rows` is followed exactly. An object at which a path ends may be passed anywhere, so each of its
attributes counts that any function on the way names. Libraries' functions are not looked into.
"""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import contextvars
import functools
import gc
import importlib.util
import operator
import os
import re
import sys
import weakref
from collections.abc import Hashable, Mapping, Sequence, Set
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from tilec.runtime.arrays import is_cupy, is_jax, is_torch
from tilec.runtime.guards.facts import MISSING, Test, cell_value, version_of
from tilec.runtime.guards.notes import Notes, holders_of
from tilec.runtime.guards.objects import (
    CONSTRUCTORS,
    DESCRIBERS,
    class_member,
    fields_of,
    function_in,
    implicit_names,
    is_class,
    is_data,
    is_in_site,
    is_library,
    is_library_class,
    is_module,
    is_of_tilec,
    is_wrapped,
    package_of,
    user_classes,
)
from tilec.runtime.guards.reads import Opening, Path, Step, attributes_in, reads_of
from tilec.runtime.guards.tensors import TensorUses
from tilec.runtime.guards.values import ATOMS, Identity, contents_of, frozen, outline_of

_NUMBERS = (np.number, np.bool_, np.dtype)
_CONTAINERS = (list, dict, set, collections.deque)
_ADDERS = ("append", "appendleft", "extend", "insert", "add", "update")  # these tell nothing of a container
_OUTLINE = ("shape", "dtype", "ndim", "size", "strides", "itemsize")
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    Identity: ("value",),
    slice: ("start", "stop", "step"),
}
_CACHED_FUNCTION = type(functools.cache(len))
_MOST_CACHED = 8
_MOST_STRANGERS = 48  # the nearest come first; the rest count as a library's
_GET = Step("attribute", "get")
_UNKNOWN = object()  # what user code computes


class Survey:
    """While all of `facts` hold, nothing has changed. If one fails, an equal `state` says that nothing matters."""

    def __init__(self, function: object, key: object, uses: TensorUses) -> None:
        self._uses = uses
        self._notes = Notes()
        self._state: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._pending = collections.deque((function, key))
        self._home = package_of(getattr(function, "__globals__", {}))
        self._strangers = 0  # functions of other installed packages
        self._objects: list[tuple[Any, set[str]]] = []  # each with the names that were tried on it
        self._names: set[str] = set()
        self._opened: dict[int, Opening] = {}
        self._opens_any = Opening.NONE
        self._methods: set[int] = set()
        try:
            self._walk()
        except Exception:  # an object that cannot be looked at may be changing all the time
            self._notes.note(Test.NEVER, None)
            self._state.append(object())
        self.facts = list(self._notes.facts.values())
        self.state = tuple(self._state)

    def _walk(self) -> None:
        while True:
            while self._pending:
                self._visit(self._pending.popleft())
            known = dict(self._opened)
            for position, (owner, tried) in enumerate(self._objects):
                for name in sorted(self._names_for(owner) - tried):
                    tried.add(name)
                    if found := self._attribute(owner, name):
                        self._state.append((position, name, len(found)))
                        self._pending += found
            if not self._pending and known == self._opened:
                return

    # Values.

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS or issubclass(kind, _NUMBERS):
            self._state.append(frozen(value))
            return
        if kind is not tuple:
            if id(value) in self._seen:
                self._state.append((Identity, self._seen[id(value)][0]))
                return
            self._seen[id(value)] = len(self._seen), value
        if kind is FunctionType:
            self._function(value)
        elif kind in _WRAPPERS:
            self._state.append((kind, value.__name__ if kind is BuiltinMethodType else None))
            self._pending += (getattr(value, name) for name in _WRAPPERS[kind])
        elif kind is weakref.ref:
            self._state.append(kind)
            self._pending.append(value())
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._state.append(Identity(value))
            self._names.update(re.findall(r"\w+", repr(value)))
        elif kind is _CACHED_FUNCTION:
            self._cached_function(value)
        elif value is os.environ:
            self._visit(vars(value)["_data"])
        elif kind is contextvars.ContextVar:
            self._state.append(Identity(value))
            self._pending.append(self._notes.note(Test.CONTEXT, value, None, value.get(MISSING)))
        else:
            self._object(value)

    def _object(self, value: Any) -> None:
        kind = type(value)
        is_told = self._table(value) or self._container(value)
        self._state.append(Identity(kind) if is_told else Identity(value))
        if kind in (tuple, frozenset, np.ndarray, object, *_CONTAINERS):
            return
        if is_library(vars(value)) if is_module(value) else is_class(value) and not user_classes(value):
            return
        self._objects.append((value, set()))
        if not is_class(value) and not is_module(value):
            if user_classes(value):
                self._notes.note(Test.CLASS, value, None, kind)
                self._state.append(Identity(kind))
            if function := function_in(value):
                self._pending.append(function)
            elif is_library_class(kind):
                self._pending += filter(is_wrapped, fields_of(value).values())

    def _container(self, value: Any) -> bool:
        """Whether it is one, and all of its elements are noted."""
        kind = type(value)
        if not issubclass(kind, Mapping | Sequence | Set) or issubclass(kind, str | bytes):
            return False
        has_own_access = any("__iter__" in vars(base) or "__getitem__" in vars(base) for base in user_classes(value))
        if has_own_access and not issubclass(kind, (tuple, *_CONTAINERS)):
            return False  # those functions say where the elements are
        elements = tuple(value)
        if not issubclass(kind, tuple | frozenset):
            self._notes.note(Test.ELEMENTS, value, None, elements)
        if issubclass(kind, Mapping):
            elements += self._notes.note(Test.VALUES, value, None, tuple(value.values()))
        self._state.append(len(elements))
        self._pending += elements
        return True

    def _table(self, value: Any) -> bool:
        """Likewise, for an array of numbers."""
        kind = type(value)
        is_array = any("__array__" in vars(base) and is_library_class(base) for base in kind.__mro__)
        if not is_array and not issubclass(kind, bytearray | array.array | memoryview) and not is_cupy(value):
            return False
        if is_jax(value) or is_of_tilec(value):  # it never changes
            return False
        self._state.append(self._notes.note(Test.OUTLINE, value, None, outline_of(value)))
        if not is_torch(value):
            self._state.append(self._notes.note(Test.CONTENTS, value, None, contents_of(value)))
            if issubclass(kind, np.ndarray) and value.dtype.hasobject:
                self._pending += value.flat
            return True
        address = contents = None
        if id(value) in self._uses.addressed:
            address = self._notes.note(Test.ADDRESS, value, None, value.data_ptr())
        if id(value) in self._uses.read:
            contents = self._notes.note(Test.TENSOR, value, None, (contents_of(value), version_of(value)))[0]
        self._state.append((address, contents))
        return True

    # Functions.

    def _function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        is_stranger = self._is_stranger(namespace)
        self._strangers += is_stranger
        if is_library(namespace) or (is_stranger and self._strangers > _MOST_STRANGERS):
            self._state.append(Identity(function))
            self._pending += filter(is_wrapped, (*map(cell_value, cells.values()), *vars(function).values()))
            return
        self._state += Identity(self._notes.note(Test.CODE, function, None, code)), Identity(namespace)
        self._objects.append((function, set()))
        if code.co_argcount:
            self._pending.append(self._notes.note(Test.DEFAULTS, function, None, function.__defaults__))
        if code.co_kwonlyargcount:
            self._pending.append(self._notes.note(Test.ATTRIBUTE, function, "__kwdefaults__", function.__kwdefaults__))
        reads = reads_of(function)
        self._names |= reads.attributes
        if not is_stranger:  # a framework is full of reflection, which would open all that a model holds
            self._notes.probed |= reads.probed
            opens_first = Opening.NONE if id(function) in self._methods else reads.opens_first
            self._opens_any = max(self._opens_any, reads.opens_any, opens_first)
        for path in reads.paths:
            if path.scope == "global":
                self._follow(self._notes.item(namespace, path.root), path)
            elif (value := cell_value(cells[path.root])) is MISSING:
                self._follow(self._notes.note(Test.EMPTY_CELL, cells[path.root], None, MISSING), path)
            else:
                self._follow(self._notes.note(Test.CELL, cells[path.root], None, value), path)
        if reads.opens_globals:
            for name in list(namespace):
                if not name.startswith("__"):
                    self._pending += name, self._notes.item(namespace, name)
        for name, dots in reads.imports:
            with contextlib.suppress(ImportError):
                full = importlib.util.resolve_name("." * dots + name, namespace.get("__package__"))
                self._pending += (self._notes.item(sys.modules, each) for each in (full, full.partition(".")[0]))

    def _is_stranger(self, namespace: Mapping[str, Any]) -> bool:
        return is_in_site(namespace) and package_of(namespace) != self._home and not is_library(namespace)

    def _cached_function(self, function: Any) -> None:
        """One with few results may be how a program gets at its settings. Only the collector can see those."""
        self._state.append(Identity(function))
        self._pending.append(function.__wrapped__)
        if function.cache_info().currsize > _MOST_CACHED:
            return
        held = [each for each in gc.get_referents(function) if each is not vars(function) and not callable(each)]
        *results, cache = held[: max(at for at, each in enumerate(held) if type(each) is dict) + 1]
        self._pending += *results, *(self._notes.item(cache, key) for key in list(cache))

    def _follow(self, value: Any, path: Path) -> None:
        steps = list(path.steps)
        while steps and not _is_language(value):
            if value is os.getenv and steps[0].kind == "call":
                value, steps = os.environ, [Step("item", steps[0].key)]
            elif (type(value) is dict or value is os.environ) and steps[0] == _GET and steps[-1].kind == "call":
                steps = [Step("item", steps[-1].key)]
            elif type(value) in _CONTAINERS and steps[0].kind == "attribute" and steps[0].key in _ADDERS:
                value, steps = type(value), []
                break
            if (taken := self._step(value, steps[0])) is _UNKNOWN:
                break
            value, steps = taken, steps[1:]
        if not _is_language(value):
            self._names |= attributes_in(steps)
        if steps:
            self._opens_any = max(self._opens_any, path.opening)
        elif path.opening:
            self._open(value, path.opening)
        self._state.append(len(steps))
        self._pending.append(value)

    def _step(self, owner: Any, step: Step) -> Any:
        kind, key = type(owner), step.key
        if step.kind == "attribute":
            if kind in ATOMS or kind in _WRAPPERS or (kind is np.ndarray and key not in _OUTLINE):
                return _UNKNOWN
            found, is_value = self._notes.attribute(owner, key, is_named=True)
            return found[0] if is_value else _UNKNOWN
        if step.kind == "item" and owner is os.environ and isinstance(key, str):
            return self._notes.item(vars(owner)["_data"], os.fsencode(key))
        if step.kind == "item" and kind is dict and isinstance(key, Hashable):
            return self._notes.item(owner, key)
        if step.kind == "item" and kind in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            return self._notes.note(Test.ITEM, owner, key, owner[key])
        return _UNKNOWN

    # Attributes.

    def _open(self, owner: Any, opening: Opening) -> None:
        self._opened[id(owner)] = max(opening, self._opened.get(id(owner), opening))

    def _names_for(self, owner: Any) -> set[str]:
        """The attributes that may be read of an object that is passed around."""
        classes = user_classes(owner)
        homes = [owner] if is_module(owner) else [sys.modules.get(kind.__module__) for kind in classes]
        strange = [self._is_stranger(fields_of(home)) for home in homes]
        names = self._names | implicit_names(owner)
        if is_class(owner) and all(strange):
            names = names.difference(CONSTRUCTORS)
        opening = self._opened.get(id(owner), Opening.NONE)
        is_record = issubclass(type(owner), SimpleNamespace | argparse.Namespace)  # it compares and prints them all
        if is_record:
            opening = max(opening, Opening.DATA)
        if homes and not (all(strange) and (is_class(owner) or is_module(owner))):
            opening = max(opening, min(self._opens_any, Opening.DATA if any(strange) else Opening.ALL))
        for describer in filter(None, (function_in(class_member(owner, name, None)) for name in DESCRIBERS)):
            reads = reads_of(describer)
            names.update(name for name in reads.attributes if is_data(class_member(owner, name, None)))
            opening = max(opening, min(reads.opens_first, Opening.DATA))
        for holder in holders_of(owner) if opening else ():
            takes_all = opening is Opening.ALL or not (is_class(holder) or is_module(holder))
            for name in self._notes.note(Test.FIELDS, holder, None, tuple(vars(holder))):
                if type(name) is str and not name.startswith("__") and (takes_all or is_data(vars(holder)[name])):
                    names.add(name)
        if "_forward_hooks" in fields_of(owner):  # a torch module has a dozen empty tables of them
            return {name for name in names if "_hook" not in name or name in self._names}
        return names

    def _attribute(self, owner: Any, name: str) -> list[Any]:
        """A method that takes any attribute of its `self` opens just this object."""
        found = self._notes.attribute(owner, name)[0]
        if not is_class(owner) and class_member(owner, name, MISSING) is not MISSING:
            for function in filter(None, map(function_in, found)):
                self._methods.add(id(function))
                if name != "__getattribute__":  # which passes on the name that it is asked for
                    reads = reads_of(function)
                    opening = reads.opens_first
                    if self._is_stranger(function.__globals__):
                        opening = Opening.DATA if opening or reads.probed else Opening.NONE
                    self._open(owner, opening)
        return found


def _is_language(value: Any) -> bool:
    return is_module(value) and is_of_tilec(value)
