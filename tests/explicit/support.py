"""Checks built code alone, since the interpreter refuses what these tests are about."""

import functools

import numpy as np

import tilec
from tests.checking import as_type, wide
from tests.sim.witnessed import WITNESSED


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


def on_blackwell(run, program, inputs, expected, dtype="float32", unwitnessed=(), target="sm_100a", **options):
    """`gives` under every completion order, with no spill, and in no form of tcgen05 that lacks a witness but these."""
    for order in ("late", "early", "random"):
        kernel = gives(functools.partial(run, order=order), program, inputs, expected, dtype, target, **options)
    assert not any(usage.spill_bytes for usage in kernel.usage.values())
    if kernel.last_report:
        found = {form.value for form in kernel.last_report.forms - WITNESSED}
        assert found == set(unwitnessed), found
    return kernel
