"""A vote of the block counted as a barrier, though it reads its operand before the threads meet."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((128,), "int32", -3, 3), "Out": ((128,), "int32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, a = T.get_thread_binding(), T.alloc_shared((128,), "int32")
        a[tx] = A[tx] + 1
        Out[tx] = T.syncthreads_count(a[127 - tx] > tx % 3)
