"""A deferred sum ended after a short loop, and was added again when that loop's own tile had none to add."""

import tilec.language as T

TARGET = "sm_90a"
OPTIONS = {"pass_configs": {"tilec.persistent": True, "tilec.defer_stores": True}, "max_sms": 1}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((64, 64), "float16", -3, 3), "Out": ((384, 64), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((64, 64), "float16"), Out: T.Tensor((384, 64), "float32")):
    with T.Kernel(6) as bx:
        a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.clear(acc)
        for _ in T.Pipelined(bx % 2, num_stages=2):
            T.copy(A, a)
            T.gemm(a, a, acc)
        if bx % 3 == 1:
            T.atomic_add(Out[bx * 64, 0], acc)
