"""Finds the user's line, and turns what goes wrong while tracing into errors that show it."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from tilec.errors import NOWHERE, Loc, ProgramError, TilecWarning
from tilec.frontend.texts import frame_loc

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Not the whole package: a room that is built on the public API writes kernels as any user does.
_MACHINERY = (
    *(
        os.path.join(_PACKAGE, part)
        for part in ("frontend", "intrinsics", "ir", "layout", "runtime", "autotuner", "compat")
    ),
    *(os.path.join(_PACKAGE, part) for part in ("language.py", "dtypes.py")),
    inspect.getfile(functools),
    os.path.join(os.path.dirname(inspect.getfile(functools)), "contextlib.py"),
)
_LONGEST_CHAIN = 8  # calls shown for an exception, which may come from runaway recursion


class FailedAssertion(ProgramError, AssertionError):
    """An `assert` on compile-time values does not hold."""


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_MACHINERY)


def _chain(lines: Iterable[tuple[FrameType, int]]) -> Loc:
    """The location of the last of these frames, called from the earlier ones."""
    loc = None
    for frame, line in lines:
        if _is_users(frame):
            if loc is not None and frame.f_code.co_name.startswith("<") and frame.f_code.co_filename == loc.file:
                loc = loc.caller  # a lambda or a comprehension is part of its statement
            loc = frame_loc(frame, line, loc)
    return loc or NOWHERE


def here() -> Loc:
    """The user's line that is running, with its callers up to the function being traced."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run_program.__code__:
        lines.append((frame, frame.f_lineno))
        frame = frame.f_back
    if frame is None:
        lines = [line for line in lines if _is_users(line[0])][:1]
    return _chain(reversed(lines))


def error(message: str, *notes: str) -> ProgramError:
    return ProgramError(message, here(), *notes)


def warn(message: str, *notes: str) -> None:
    loc = here()
    warnings.warn_explicit("\n  ".join((message, *notes)), TilecWarning, loc.file, loc.line)


def run_program(body: Callable[[], _R]) -> _R:
    """Runs the user's code. An exception that it raises itself passes; any other slip becomes a ProgramError."""
    try:
        return body()
    except ProgramError as refusal:
        refusal.loc = refusal.loc or _origin(refusal)  # layouts do not know the user's line
        raise
    except (TypeError, ValueError, AttributeError, NameError, LookupError, ArithmeticError, RecursionError) as slip:
        last = slip.__traceback__
        while last is not None and last.tb_next is not None:
            last = last.tb_next
        assert last is not None
        if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS" and _is_users(last.tb_frame):
            raise
        raise ProgramError(f"{type(slip).__name__}: {slip}", _origin(slip)) from None


def _origin(failure: Exception) -> Loc:
    lines = [line for line in traceback.walk_tb(failure.__traceback__) if _is_users(line[0])]
    return _chain(lines[-_LONGEST_CHAIN:])


def operation(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function of the language: a call that does not fit its signature is answered with the signature."""
    return _operation(function.__name__, function)


def _operation(name: str, function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for arg in args:
            if hasattr(arg, "_record_call"):  # a value in a function that a ready kernel is given
                return arg._record_call(name, args, kwargs)  # type: ignore[no-any-return]
        try:
            return function(*args, **kwargs)
        except TypeError as slip:
            if slip.__traceback__ is not None and slip.__traceback__.tb_next is not None:
                raise
            signature = inspect.signature(function)
            plain = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
            spelling = f"T.{name}{inspect.Signature(plain)}"
            raise error(f"T.{name}(){str(slip).partition('()')[2]}", f"It is called as {spelling}.") from None

    return call


def named(name: str, function: Callable[_P, _R], doc: str | None = None) -> Callable[_P, _R]:
    """An operation that the language knows by `name`. `doc` is its entry in the API reference."""
    call = _operation(name, function)
    call.__doc__ = doc or call.__doc__
    call.__name__ = call.__qualname__ = name
    return call


def choice(what: str, value: Any, allowed: Collection[Any]) -> Any:
    if not any(value is option or (isinstance(value, str) and value == option) for option in allowed):
        options = ", ".join(repr(option) for option in allowed if option is not None)
        raise error(f"{what} cannot be {value!r}", f"Use one of {options}.")
    return value


def hints(owner: str, annotations: Mapping[str, Any] | None, *known: str) -> Mapping[str, Any]:
    """The `annotations` argument of an operation, once it is seen to hold only known keys."""
    for key in annotations or {}:
        if key not in known:
            way_out = f"It knows {', '.join(map(repr, known))}." if known else "It takes none."
            raise error(f"T.{owner} does not know the annotation {key!r}", way_out)
    return annotations or {}
