"""Finds `FILE.py:NAME`, and turns what goes wrong in the user's Python into a message."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import linecache
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import tilec
from tilec.errors import ArgumentError, Loc, ProgramError, TilecError, did_you_mean, held_lines
from tilec.frontend import PrimFunc
from tilec.runtime.api import JITKernel

_NOT_THE_USERS = (str(Path(tilec.__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


def load(spec: str) -> Any:
    """The object that `FILE.py:NAME` names. The file runs once, as an import would run it."""
    file, colon, name = spec.rpartition(":")
    if not colon:
        file, name = spec, ""
    found: Any = load_module(existing(file))
    for part in name.split("."):
        if not hasattr(found, part):
            names = _offered(found)
            problem = f"{file} has nothing named `{name}`" if name else f"say which of {file} is meant, as {file}:NAME"
            advice = did_you_mean(part, names) or f"It defines {', '.join(names) or 'nothing'}."
            raise ArgumentError(problem, None, advice)
        found = getattr(found, part)
    return found


def existing(file: str) -> Path:
    path = Path(file).expanduser()
    if path.is_dir():
        raise ArgumentError(f"{file!r} is a folder, where a file is needed")
    if not path.exists():
        beside = [other.name for other in path.parent.glob("*")]
        guess = did_you_mean(path.name, beside, lambda name: str(path.with_name(name)))
        raise ArgumentError(f"there is no file {file}", None, guess)
    return path.absolute()


def load_module(path: Path) -> types.ModuleType:
    return _run(path, path.read_bytes())


@functools.cache
def _run(path: Path, source: bytes) -> types.ModuleType:
    try:
        is_text = "\0" not in importlib.util.decode_source(source)
    except (SyntaxError, UnicodeDecodeError):
        is_text = False
    if not is_text:
        raise ProgramError(f"{path} is not UTF-8 text, or holds zero bytes", None, "Save it as UTF-8.")
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else f"_tilec_file_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    linecache.checkcache(str(path))
    held_lines.pop(str(path), None)
    # Its neighbours import as they do under `python FILE.py`, and its package as under `python -m`.
    sys.path[:0] = [folder for folder in map(str, (path.parent, Path.cwd())) if folder not in sys.path]
    argv, sys.argv = sys.argv, [str(path)]
    try:
        with user_errors(f"loading {path.name}"):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.argv = argv
    return module


def _offered(holder: object) -> list[str]:
    def is_own(value: Any) -> bool:
        made_here = callable(value) and getattr(value, "__module__", None) == getattr(holder, "__name__", None)
        return made_here or isinstance(value, PrimFunc | JITKernel)

    return [name for name, value in getattr(holder, "__dict__", {}).items() if is_own(value)]


@contextlib.contextmanager
def user_errors(doing: str) -> Iterator[None]:
    """Around the user's Python. What it prints goes to stderr, so that a command's own output can be piped."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except TilecError:
        raise
    except SyntaxError as error:
        where = Loc(error.filename, error.lineno) if error.filename and error.lineno else None
        raise ProgramError(f"{doing} failed: {type(error).__name__}: {error.msg}", where) from error
    except (Exception, SystemExit) as error:
        loc = None
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.lineno and not frame.filename.startswith(_NOT_THE_USERS):
                loc = Loc(frame.filename, frame.lineno, loc)
        advice = ['Put what the file does as a script under `if __name__ == "__main__":`.']
        problem = f"{doing} failed: {type(error).__name__}: {error}"
        raise ProgramError(problem, loc, *advice * isinstance(error, SystemExit)) from error
