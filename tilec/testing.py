"""Marks and helpers for tests of kernels, under TileLang's names. The marks need pytest."""

from __future__ import annotations

import functools
import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from tilec.compat.refusals import Refused
from tilec.compat.tensors import torch_assert_close
from tilec.errors import ArgumentError
from tilec.runtime import driver

__all__ = [
    "main",
    "requires_cdna",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_cuda_or_cdna",
    "requires_metal",
    "requires_package",
    "requires_rocm",
    "set_random_seed",
    "torch_assert_close",
]

Test = TypeVar("Test")
Mark = Callable[[Test], Test]
_MODES = ("ge", "gt", "le", "lt", "eq")


def main() -> NoReturn:
    """Runs pytest on the calling file, with the command line's arguments."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    """Seeds Python, numpy and, if it is installed, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(seed)


def _skip_unless(condition: bool, reason: str) -> Any:
    import pytest

    return pytest.mark.skipif(not condition, reason=reason)


def requires_cuda(test: Test) -> Test:
    """Skips the test without a GPU."""
    marked: Test = _skip_unless(driver.is_available(), "needs a CUDA device")(test)
    return marked


def requires_rocm(test: Test) -> Test:
    """Always skips the test, since tilec compiles for NVIDIA GPUs only."""
    marked: Test = _skip_unless(False, "tilec compiles for NVIDIA GPUs only")(test)
    return marked


def requires_package(*names: str) -> Mark[Any]:
    """Skips the test unless these packages are installed."""
    missing = [name for name in names if importlib.util.find_spec(name.partition(".")[0]) is None]
    mark: Mark[Any] = _skip_unless(not missing, f"needs {', '.join(missing)}")
    return mark


def requires_cuda_compute_version(major: int, minor: int = 0, mode: str = "ge") -> Mark[Any]:
    """Skips the test unless the GPU's compute capability compares with `major`.`minor` as `mode` says."""
    if mode not in _MODES:
        raise ArgumentError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    holds = driver.is_available() and getattr(operator, mode)(driver.current_device().capability, (major, minor))
    mark: Mark[Any] = _skip_unless(holds, f"needs a CUDA device whose compute capability is {mode} {major}.{minor}")
    return mark


requires_cuda_or_cdna = requires_cuda
requires_metal = requires_cdna = requires_rocm
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")

process_func = Refused("tilec.testing.process_func", "Time kernels with tilec.profiler.do_bench.")
regression = Refused("tilec.testing.regression", "Time kernels with tilec.profiler.do_bench.")
