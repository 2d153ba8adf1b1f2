"""Leaves out the tests and doctests of the extras that are not installed."""

from importlib.util import find_spec

_NEEDING = {
    "torch": ["tilec/ops", "tests/ops"],
    "jax": [
        "tilec/runtime/xla",
        "tests/export/test_jax.py",
        "tests/export/jax_checks.py",
        "tests/export/on_fake_gpu.py",
    ],
}
collect_ignore = [path for extra, paths in _NEEDING.items() if find_spec(extra) is None for path in paths]
