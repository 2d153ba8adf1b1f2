"""A prefetch and a warp's store read their addresses from shared memory, with no barrier after its writers."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {
    "A": ((256, 32), "float16", -3, 3),
    "B": ((256, 32), "float16", -3, 3),
    "Blocks": ((256,), "int32", 0, 3),
    "Out": ((256, 64), "float32", 2, 2),
}


@T.prim_func
def main(
    A: T.Tensor((256, 32), "float16"),
    B: T.Tensor((256, 32), "float16"),
    Blocks: T.Tensor((256,), "int32"),
    Out: T.Tensor((256, 64), "float32"),
):
    with T.Kernel(1):
        a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
        blocks, place = T.alloc_shared((256,), "int32"), T.alloc_shared((1,), "int32")
        acc = T.alloc_fragment((64, 64), "float32")
        T.copy(Blocks, blocks)
        T.clear(acc)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[k * 64, 0], a)
            T.copy(B[blocks[k * 60] * 64, 0], b)
            T.gemm(a, b, acc, transpose_B=True)
        if T.get_thread_binding() == 70:
            place[0] = Blocks[1]
        for i, j in T.Parallel(64, 64):
            Out[place[0] * 64 + i, j] = acc[i, j]
        if T.get_thread_binding() == 70:
            place[0] = 0
