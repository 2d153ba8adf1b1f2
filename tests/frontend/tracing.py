"""Runs traced programs in the interpreter, and checks what a refusal says."""

import contextlib

import numpy as np
import pytest

import tilec
from tilec.interpreter import interpret
from tilec.ir.verify import verify


def run(func, *args, **options):
    verify(func.program)
    interpret(func.program, args, **options)


def poisoned(shape, dtype="float32"):
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -77).astype(dtype)


def integers(shape, dtype="float32", seed=0, low=-9, high=10):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


@contextlib.contextmanager
def refused(*phrases, kind=tilec.ProgramError):
    """Expects an error that has these phrases, and that points to a line whose comment is `# here`."""
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.loc.text.endswith("# here"), str(caught.value)
    for phrase in phrases:
        assert phrase in str(caught.value)
