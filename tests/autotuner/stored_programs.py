"""The calls for which tilec 0.1.0 stored data/programs_v1.json. Neither they nor that file may change."""

import tilec
import tilec.language as T
from examples.gemm import gemm


def product(M, stages):
    return gemm(M, 64, 64, 64, 64, 32, stages)


def ragged(threads):
    @T.prim_func
    def ragged_kernel(Starts: T.Tensor((3,), "int32"), Out: T.Tensor((2, 32), "float32")):
        with T.Kernel(2, threads=threads) as row:
            total = T.alloc_fragment((32,), "float32")
            T.annotate_safe_value({Starts: 1})
            T.clear(total)
            for k in T.serial(T.min(T.ceildiv(Starts[row + 1] - Starts[row], 2), 4)):
                for i in T.Parallel(32):
                    total[i] = total[i] * 0.5 + k
            T.copy(total, Out[row, :])

    return ragged_kernel


def persistent(threads):
    n = T.dynamic("n")

    @T.prim_func
    def persistent_kernel(A: T.Tensor((n, 4), "float32"), Out: T.Tensor((n, 4), "float32")):
        with T.Kernel(2, threads=threads) as block:
            for i, j in T.Persistent([n, 4], 2, block):
                Out[i, j] = T.exp(A[i, j])

    return persistent_kernel


FAST = {"pass_configs": {"tl.enable_fast_math": True}, "compile_flags": "-O3"}
# The factory, its arguments, the keywords of `autotune`, and those of `jit`.
CALLS = {
    "product": (product, [64], {"stages": [1, 2], "multicast": [False]}, {}),
    "any size": (product, [128], {"stages": [1, 2], "do_not_specialize": ["M"]}, {}),
    "ragged": (ragged, [], {"threads": [32, 64], "supply_type": tilec.TensorSupplyType.Integer}, {}),
    "persistent": (persistent, [], {"threads": [32, 64], "sizes": {"n": 8}}, FAST),
}


def tuned(name, results):
    """The tuned function, and its arguments."""
    factory, args, tuning, options = CALLS[name]
    return tilec.autotune(results=results, rep=1, **tuning)(tilec.jit(factory, out_idx=-1, **options)), args
