import warnings

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.export.jax_checks import CHECKS, TOTAL, X, assert_equal, jax
from tests.export.programs import gemm_inputs, gemm_kernel, mixed_kernel, scale_rows
from tests.runtime.programs import integers
from tilec.runtime.targets import parse_target


@pytest.mark.parametrize("check", CHECKS)
def test_in_the_simulator(check, tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        check("sm_90a", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_on_the_gpu(check, tmp_path):
    if jax.default_backend() != "gpu" or parse_target(None).capability < (9, 0):
        pytest.skip("needs JAX with CUDA, and a GPU with clusters")
    check(parse_target(None).name, tmp_path)


def test_a_wrong_argument_is_refused_while_tracing():
    a, b = gemm_inputs()
    with pytest.raises(tilec.ArgumentError, match=r"`B` must have shape \(64, 128\), but has \(63, 128\)"):
        jax.eval_shape(gemm_kernel(), a, b[1:])
    with pytest.raises(tilec.ArgumentError, match="`shift` must be a number of type int16, but is"):
        jax.eval_shape(mixed_kernel(), X, None, 1.0, 2.5, TOTAL)


def test_what_jax_cannot_do_is_refused():
    @tilec.jit
    def count(n: T.int32, dtype):
        Out = T.empty((n,), dtype)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                Out[i] = i
        return Out

    with pytest.raises(tilec.ArgumentError, match=r"(?s)`n` sets a tensor's shape.*static_argnums"):
        jax.jit(lambda n: count(n, "int32"))(4)

    @tilec.jit
    def widen(A: T.Tensor((4,), "int32")):
        Out = T.empty((4,), "int64")
        with T.Kernel(1, threads=32):
            T.copy(A, Out)
        return Out

    with pytest.raises(tilec.ArgumentError, match=r"(?s)`Out` has dtype int64.*jax_enable_x64"):
        jax.jit(widen)(np.zeros(4, "int32"))


def test_a_function_is_tuned_from_the_shapes_alone():
    tuned, x, w = tilec.autotune(block=[2, 4], sizes={"a": 1.0})(scale_rows), integers(6, 32), integers(32)
    with warnings.catch_warnings(action="ignore"), jax.checking_leaks():
        assert_equal(jax.jit(tuned)(x, w, 3.0), 3 * x * w)
