"""Where a command's results go."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from tilec.errors import ArgumentError


def write(destination: str, text: str) -> None:
    """To a file, or for "-" to standard output."""
    text = text.rstrip("\n") + "\n"
    if destination == "-":
        sys.stdout.write(text)
        return
    path = Path(destination).expanduser()
    if path.suffix.lower() == ".py" or ".py:" in path.name or "=" in path.name:  # the option took the next argument
        raise ArgumentError(f"{destination!r} looks like an argument, and not like a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"wrote {path}", file=sys.stderr)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
