"""What must hold under JAX wherever it runs: in the simulator, through a handler on a fake GPU, and on a real one."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.export.programs import gemm_inputs, gemm_kernel, mixed_kernel, mixed_result, product, scale_rows
from tests.runtime.programs import integers

jax = pytest.importorskip("jax")
X, TOTAL = integers(150), integers(150, seed=1)
assert_equal = np.testing.assert_array_equal


def check_a_gemm_between_other_operations(target, _):
    for rows in (72, 300):
        a, b = gemm_inputs(rows)
        assert_equal(jax.jit(lambda a, b: gemm_kernel(target)(a + 1, b) - 2)(a, b), product(a + 1, b) - 2, strict=True)


def check_scalars_scratch_and_updates_of_a_loaded_kernel(target, folder):
    mixed_kernel(target).export(folder / "mixed")
    kernel, total = tilec.load(folder / "mixed"), jax.numpy.asarray(TOTAL)
    fixed = jax.jit(lambda x, total: kernel(x, None, 0.1, -7, total))
    traced = jax.jit(kernel)
    for out, updated in (fixed(X, total), traced(X, None, 0.1, -7, total), kernel(total * 0 + X, None, 0.1, -7, total)):
        assert_equal(out, mixed_result(X, 0.1, -7))
        assert_equal(updated, TOTAL + X)
    assert_equal(total, TOTAL)
    for shift, complaint in ((13, "shift is unlucky"), (1 << 20, "`shift` is 1048576, outside -32768 to 32767")):
        with pytest.raises(Exception, match=complaint):
            jax.block_until_ready(traced(X, None, 0.1, shift, total))


def check_vmap_of_an_eager_function(*_):
    x, w = integers(3, 6, 32), integers(32)
    assert_equal(jax.jit(jax.vmap(lambda x: scale_rows(x, w, 2.0)))(x), 2 * x * w)


def check_declared_strides_and_pointers(target, _):
    @T.prim_func
    def transposed(
        A: T.StridedTensor((4, 8), (1, 5), "int32"), sums: T.ptr, B: T.StridedTensor((4, 8), (16, 2), "int32")
    ):
        with T.Kernel(1, threads=32):
            Sums = T.make_tensor(sums, (4, 8), "int32")
            for i, j in T.Parallel(4, 8):
                B[i, j] = A[i, j] + 10 * i
                Sums[i, j] += j

    a = integers(4, 8, dtype="int32")
    b, sums = jax.jit(tilec.compile(transposed, out_idx=-1, target=target))(a, 2 * a)
    assert_equal(b, a + 10 * np.arange(4)[:, None])
    assert_equal(sums, 2 * a + np.arange(8))


@tilec.jit
def bump(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            A[i] += 1
            B[i] += 10


@tilec.jit
def add_reversed(A: T.Tensor((64,), "float32"), Total: T.Tensor((64,), "float32")):
    with T.Kernel(2, threads=32) as block:
        for i in T.Parallel(32):
            Total[block * 32 + i] += A[63 - block * 32 - i]


def check_updates_inside_vmap_and_scan(*_):
    x, y = integers(3, 64), integers(3, 64, seed=1)

    def thrice(x, y):
        return jax.lax.scan(lambda pair, _: (tuple(bump(*pair)), None), (x, y), length=3)[0]

    assert_equal(jax.jit(jax.vmap(bump))(x, y), (x + 1, y + 10))
    assert_equal(jax.jit(jax.vmap(lambda x: thrice(x, x)))(x), (x + 3, x + 30))
    assert_equal(jax.jit(jax.vmap(add_reversed))(x, y), y + x[:, ::-1])


def check_one_array_for_two_parameters_is_two_values(*_):
    x = integers(64)
    assert_equal(jax.jit(lambda x: bump(x * 2, x * 2))(x), (2 * x + 1, 2 * x + 10))
    assert_equal(jax.jit(lambda x: add_reversed(x * 2, x * 2))(x), 2 * (x + x[::-1]))
    assert_equal(jax.jit(lambda x: add_reversed(x, x), donate_argnums=0)(jax.numpy.array(x)), x + x[::-1])


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]
