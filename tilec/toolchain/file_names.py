"""Keeps paths out of builds, so that a build can be shared and shipped, and puts them back for the process at hand.

A build knows each file by a short name. Its PTX gets the paths for the simulator and `explain`, and its machine code
gets them for profilers and debuggers.
"""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Mapping

OWN_NAME = "kernel.cu"
Paths = Mapping[str, str]  # by short name; each as a C string spells it

_LINE = re.compile(r'^(#line \d+ )"([^"\n]*)"', re.MULTILINE)
_FILE = re.compile(r'^(\s*\.file\s+(\d+)\s+)"([^"\n]*)"', re.MULTILINE)
_NOT_IN_PTX = str.maketrans({'"': "'", "\\": "\\134", "\n": "\\012"})
# The last file of a cubin's line table. It shrinks as the others grow, so that nothing else in the cubin moves.
_PADDING = "padding" + "_" * 2041
_NO_FOLDER_TIME_OR_SIZE = b"\0\0\0\0"


def without_paths(source: str) -> tuple[str, dict[str, str]]:
    """The source with short names in its #line directives, and the path that each stands for."""
    names: dict[str, str] = {}
    for path in dict.fromkeys(path for _, path in _LINE.findall(source)):
        base = re.sub(r"\\\d{3}|[^\w.<> +-]", "_", path.rpartition("/")[2]) or "_"
        candidates = itertools.chain([base], (f"{number}~{base}" for number in itertools.count(2)))
        names[path] = next(name for name in candidates if name != OWN_NAME and name not in names.values())
    short = _LINE.sub(lambda line: f'{line[1]}"{names[line[2]]}"', source)
    return short, {name: path for path, name in names.items()}


def ptx_without_folders(ptx: str) -> str:
    """nvcc makes every name absolute, and adds those of its own headers."""
    return _FILE.sub(lambda file: f'{file[1]}"{file[3].rpartition("/")[2]}"', ptx)


def padded(ptx: str) -> str:
    """PTX whose cubin has room for paths."""
    last = max((int(number) for _, number, _ in _FILE.findall(ptx)), default=0)
    return f'{ptx}\n.file {last + 1} "{_PADDING}"\n'


def ptx_with_paths(ptx: str, paths: Paths) -> str:
    """For reading, and not for ptxas, which takes only ASCII."""

    def located(file: re.Match[str]) -> str:
        return f'{file[1]}"{path_of(file[3], paths).translate(_NOT_IN_PTX)}"'

    return _FILE.sub(located, ptx)


def path_of(name: str, paths: Paths) -> str:
    return _unescaped(paths.get(name, name)).decode(errors="replace")


def _unescaped(path: str) -> bytes:
    return codecs.decode(path, "unicode_escape").encode("latin-1", "replace")


def cubin_with_paths(cubin: bytes, paths: Paths) -> bytes:
    """Rewrites the list of files in each DWARF line table. A path for which no room is left stays a short name."""
    padding = _PADDING.encode()
    *pieces, rest = cubin.split(padding)
    for number, piece in enumerate(pieces):
        room = len(padding)
        for name, path in paths.items():
            old, new = name.encode(), _unescaped(path)
            before, found, after = piece.rpartition(b"\0" + old + _NO_FOLDER_TIME_OR_SIZE)
            if found and len(new) - len(old) < room:
                piece = before + b"\0" + new + _NO_FOLDER_TIME_OR_SIZE + after
                room -= len(new) - len(old)
        pieces[number] = piece + padding[:room].ljust(room, b"_")
    return b"".join([*pieces, rest])
