"""`tilec tune`."""

import json

import pytest

from tests.autotuner import support
from tilec.cli import main

DOUBLE = f"{support.__file__}:double"
KERNELS = """
import tilec, tilec.language as T
from tests.autotuner.support import dawdle

@tilec.autotune(delay=[9, 1], rep=5)
@tilec.jit
def twice(A, delay):
    n, m = T.const("n"), T.dynamic("rows")
    A: T.Tensor((m, n), "float32")
    B = T.empty((m, n), "float32")
    with T.Kernel(m, threads=32) as row:
        dawdle(20 * delay)
        for i in T.Parallel(n):
            B[row, i] = 2 * A[row, i]
    return B

def reference(a):
    return 2 * a
"""


def test_what_the_command_stores_serves_the_program(card, tmp_path, capsys):
    import numpy as np

    from tilec.cli.loading import load

    (file := tmp_path / "kernels.py").write_text(KERNELS)
    assert main(["tune", f"{file}:twice", "n=32", "rows=2", "--ref", f"{file}:reference"]) == 0
    assert "twice rows=2: timed on" in capsys.readouterr().out
    kernel = load(f"{file}:twice").compile(np.ones((2, 32), "float32"))
    assert (kernel.config, kernel.tuning.origin) == ({"delay": 1}, "stored")

    assert main(["tune", f"{file}:twice", "n=32", "rows=[1,4]", "--estimate", "--json"]) == 0
    assert [each["sizes"] for each in json.loads(capsys.readouterr().out)] == [{"rows": 1}, {"rows": 4}]


def test_lists_make_the_space(no_card, capsys):
    assert main(["tune", DOUBLE, "n=32", "delay=[9,1]", "fast_math=[false]", "--target", "sm_80", "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert (found["origin"], found["target"]) == ("estimate", "sm_80")
    assert found["candidates"][0]["config"] == {"delay": 1, "pass_configs": {"tl.enable_fast_math": False}}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("n=32 delai=[1,2]", "Did you mean delay?"),
        ("n=32 delay=[1,2] thread=64", "Did you mean threads or more_threads?"),
        ("delay=[1,2]", "needs a value for n"),
        ("n=32", "the space is empty"),
        ("n=32 delay=[]", "delay has no values"),
        ("n=32 spare=[1000000,2000000]", "none of the 2 configs of double works\n  spare=1000000: ResourceError"),
        ("n=32 flaw=['raise']", "ValueError: no such kernel"),
        ("n=32 rotate=[3]", "takes True or False"),
        ("n=32 delay=[1] --max-trials 0", "above 0"),
    ],
)
def test_a_slip_gets_its_reason(no_card, capsys, words, complaint):
    assert main(["tune", DOUBLE, *words.split()]) == 2
    assert complaint in capsys.readouterr().err
