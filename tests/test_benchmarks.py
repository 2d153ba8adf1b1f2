"""The benchmarks' own checks, at small sizes. Those of jobs.py hold its examples to torch in float32."""

import subprocess
import sys

import pytest

from tests.conftest import card_runs
from tilec.runtime import driver
from tilec.runtime.targets import parse_target

pytest.importorskip("torch")


def check(request, script, *flags):
    command = [sys.executable, f"benchmarks/{script}.py", "--check", *flags]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("sm_90a", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("sm_89", "sm_100a", "sm_120a")),
    ],
)
def test_the_examples_of_real_jobs_are_right(request, target):
    if driver.is_available() and not card_runs(parse_target(target)):
        pytest.skip(f"the GPU cannot run {target}")
    check(request, "jobs", "--target", target)


@pytest.mark.sweep
@pytest.mark.parametrize("script", ["fresh_calls", "fresh_shapes", "models", "ops_serving"])
def test_the_other_benchmarks_pass_their_checks(request, script):
    check(request, script)
