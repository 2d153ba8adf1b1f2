"""What the commands that run a kernel share: its inputs."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from typing import Any

from tilec.cli.loading import load, user_errors
from tilec.cli.naming import Named
from tilec.errors import ArgumentError


def add_inputs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", metavar="FILE.py:FN", help="returns, as a dict by name, the tensors that must not be random"
    )


def inputs_of(named: Named, spec: str | None) -> dict[str, Any]:
    if spec is None:
        return named.inputs()
    function = load_function(spec)
    with user_errors(f"calling {spec}"):
        given = function()
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{spec} must return a dict of tensors by name, but returns a {type(given).__name__}")
    return {**given, **named.inputs()}


def load_function(spec: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load(spec)
    if not callable(function):
        raise ArgumentError(f"{spec} is no function, but of type {type(function).__name__}")
    return function
