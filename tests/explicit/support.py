"""Checks built code alone, since the interpreter refuses what these tests are about."""

import numpy as np

import tilec
from tests.checking import as_type, wide


def poisoned(shape, dtype="float32"):
    array = as_type(np.zeros(shape), dtype)
    array.view(np.uint8)[...] = 0xFF
    return array


def gives(run, program, inputs, expected, dtype="float32", target="sm_90a", **options):
    """The last parameter is the output, and must be exact. Returns the kernel."""
    kernel = tilec.compile(program, target=target, **options)
    out = poisoned(np.shape(expected), dtype)
    run(kernel, *inputs, out, exact=True)
    np.testing.assert_array_equal(wide(out), wide(as_type(expected, dtype)))
    return kernel
