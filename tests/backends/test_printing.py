"""The CUDA reads as if written by hand, and builds to the same machine code as without that."""

import re

import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from tilec.backends.cuda import printer
from tilec.backends.cuda.rerolling import rerolled
from tilec.compiler import compile_program
from tilec.hardware.targets import TARGETS


def test_masks_are_in_hexadecimal():
    @T.prim_func
    def masked(X: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            X[thread] = T.shfl_xor(X[thread] & 0xFF00, 1) + (X[thread] & 31)

    source = compile_program(masked.program, TARGETS["sm_80"]).source
    assert "& 0xff00" in source and "0xffffffffu" in source and "& 31" in source and "4294967295" not in source


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), pytest.param((3000, 5000, 2504), marks=pytest.mark.sweep)])
def test_deferred_stores_are_one_loop_with_the_machine_code_of_its_copies(shape, monkeypatch):
    def build():
        return tilec.compile(gemm(*shape, block_N=256, stages=4, threads=256), target="sm_90a")

    rolled = build()
    monkeypatch.setattr(printer, "rerolled", lambda *_: None)
    written_out = build()
    assert [len(re.findall(r"if \(next_piece == ", x.kernel_source)) for x in (rolled, written_out)] == [1, 4]
    assert rolled.get_sass() == written_out.get_sass()


@pytest.mark.parametrize(
    "body",
    [
        ["f(x + 1);", "f(x + 2);", "f(x + 4);"],
        ["f(x + 1);", "g(x + 2);", "f(x + 3);"],
        ["f(x + 1 * y);", "f(x + 2 * y);", "f(x + 3 * y);"],
        ['f("x + 1;");', 'f("x + 2;");', 'f("x + 3;");'],
        ["f(i + 1);", "f(i + 2);", "f(i + 3);"],
    ],
)
def test_cases_that_a_loop_cannot_spell_stay_as_they_are(body):
    assert rerolled([f"if (n == {number}) {text}" for number, text in enumerate(body)], "i") is None
