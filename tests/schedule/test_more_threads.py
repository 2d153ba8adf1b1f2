"""A small block whose fragments cannot fit in registers gets twice the threads, if the program cannot tell."""

import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, product
from tests.passes import program_of
from tilec.passes.thread_counts import may_have_more_threads


def test_an_accumulator_of_256_registers_is_shared_among_more_threads(run):
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), B: T.Tensor((32, 256), "float16"), C: T.Tensor((128, 256), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((16, 256), "float16")
            acc = T.alloc_fragment((128, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 16], a)
                T.copy(B[k * 16, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    a, b = Draw().integers(128, 32), Draw(1).integers(32, 256)
    kernel = check(run, "sm_90a", main, a, b, Out(product(a, b)), strict=True)
    assert any("more_threads=True" in remark.message for remark in kernel.remarks)


@pytest.mark.parametrize(
    "body",
    [
        "if tx < 64:\n    T.clear(a)",
        "T.atomic_add(I[0], 1)",
        "I[0] += 1",
        "T.sync_threads(1, 128)",
        "I[0] = T.shfl_xor(n, 1)",
        "own = T.alloc_var('float32')\nfor i in T.Parallel(256):\n    own = C[0, i]\n    D[0, i] = own",
    ],
)
def test_a_program_that_could_tell_keeps_its_threads(body):
    (kernel,) = program_of(body).program.kernels
    assert not may_have_more_threads(kernel)
