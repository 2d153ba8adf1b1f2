"""Where Python objects keep their attributes, and whose code they run."""

from __future__ import annotations

import dataclasses
import functools
import sys
import sysconfig
from collections.abc import Mapping
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

_LIBRARIES = (
    "tilec", "numpy", "ml_dtypes", "scipy", "pandas", "sympy", "torch", "jax", "jaxlib", "cupy", "triton", "_pytest",
)  # fmt: skip
_HEAP_TYPE = 1 << 9  # among a class's flags
CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_UPKEEP = (
    "__setattr__", "__delattr__", "__setitem__", "__delitem__", "__del__", "__init_subclass__", "__dir__",
    "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__", "__replace__",
)  # fmt: skip
DESCRIBERS = ("__repr__", "__str__", "__format__", "__eq__", "__ne__", "__hash__")
"""Nearly every class has these, and they may lead through a whole package. Only the fields that they name count."""


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module whose functions keep their caches and counters to themselves."""
    return _is_library(str(namespace.get("__name__")), namespace.get("__file__"))


@functools.cache
def _is_library(name: str, file: str | None) -> bool:
    package = name.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib")))
    return is_standard or package in _LIBRARIES


def is_in_site(namespace: Mapping[str, Any]) -> bool:
    return "-packages" in str(namespace.get("__file__"))


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_library_class(kind: type) -> bool:
    """A class that `make_dataclass` or `exec` made may name a module that does not have it."""
    if not kind.__flags__ & _HEAP_TYPE:
        return True
    module = sys.modules.get(kind.__module__)
    if module is None or not is_library(vars(module)):
        return False
    return kind.__module__ not in ("builtins", "types", "abc") or vars(module).get(kind.__name__) is kind


def is_class(value: object) -> bool:
    """`isinstance` would ask the value for its `__class__`, which may run anything."""
    return issubclass(type(value), type)


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def is_of_tilec(value: Any) -> bool:
    home = vars(value).get("__name__") if is_module(value) else type(value).__module__
    return str(home).partition(".")[0] == "tilec"


def user_classes(owner: Any) -> list[type]:
    """The classes in which its attributes are looked up, in order, without those of libraries."""
    classes = (*owner.__mro__, *type(owner).__mro__) if is_class(owner) else type(owner).__mro__
    return [kind for kind in classes if not is_library_class(kind)]


def fields_of(owner: Any) -> Mapping[str, Any]:
    """An instance's `__dict__`, if it has one."""
    return {} if is_class(owner) else getattr(owner, "__dict__", {})


def class_member(owner: object, name: str, default: object) -> Any:
    return next((vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)), default)


def function_in(member: Any) -> FunctionType | None:
    """The user's function that a class's member runs."""
    if issubclass(type(member), property):
        member = member.fget
    elif issubclass(type(member), functools.cached_property):
        member = member.func
    elif type(member) in (staticmethod, classmethod):
        member = member.__func__
    return member if type(member) is FunctionType and not is_library(member.__globals__) else None


def is_wrapped(value: Any) -> bool:
    """Whether a library's object that holds this value may be a wrapper around a function of the user's."""
    if type(value) in (MethodType, functools.partial, MappingProxyType):  # the last is singledispatch's table
        return True
    if type(value) is FunctionType:
        return not is_library(value.__globals__) or hasattr(value, "__wrapped__")
    return callable(value) and not is_class(value) and (bool(user_classes(value)) or "__wrapped__" in fields_of(value))


def is_data(member: Any) -> bool:
    """Of a class's or a module's member. A slot is data."""
    is_code = callable(member) or is_module(member) or hasattr(type(member), "__get__")
    return not is_code or type(member) is MemberDescriptorType


def implicit_names(owner: Any) -> set[str]:
    """The attributes that are read though no code names them: by operators, by a call, and by libraries."""
    kind, classes = type(owner), user_classes(owner)
    members = (pair for base in classes for pair in vars(base).items())
    names = {name for name, member in members if name.endswith("__") and function_in(member)}
    names.difference_update(_UPKEEP, DESCRIBERS, () if is_class(owner) else CONSTRUCTORS)
    if dataclasses.is_dataclass(kind):
        names.update(part.name for part in dataclasses.fields(kind))
    for base in kind.__mro__[:-1] if classes else ():  # a library's class calls the methods that override its own
        if base not in classes and not base.__module__.startswith("torch"):
            members = (pair for own in classes for pair in vars(own).items() if pair[0] in vars(base))
            names.update(name for name, member in members if function_in(member) and not name.endswith("__"))
    if kind.__module__.startswith("tilec.intrinsics"):  # an emitter's methods read all its settings
        names.update(fields_of(owner))
    if is_module(owner):
        names.add("__getattr__")
    if "_modules" in fields_of(owner) and hasattr(kind, "__len__"):  # one of torch's lists of layers
        names.update(("_modules", "_parameters"))
    return names
