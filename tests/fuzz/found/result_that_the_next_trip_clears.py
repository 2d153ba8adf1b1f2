"""ptxas took a running wgmma's unread result for dead, and kept a wait's phase in its registers. A card hung."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {
    "In1": ((255, 228), "float32", -3, 3),
    "In2": ((64, 2, 29), "float32", -3, 3),
    "In3": ((3, 95, 240), "float16", -3, 3),
    "Out1": ((61, 240), "float16", 2, 2),
}


@T.prim_func
def main(
    In1: T.Tensor((255, 228), "float32"),
    In2: T.Tensor((64, 2, 29), "float32"),
    In3: T.Tensor((3, 95, 240), "float16"),
    Out1: T.Tensor((61, 240), "float16"),
):
    with T.Kernel(5, 1, threads=128) as (bx, by):
        cursor1 = T.alloc_var("int32", init=1)
        acc1 = T.alloc_fragment((64, 48), "float32")
        acc2 = T.alloc_fragment((64, 48), "float32")
        cursor2 = T.alloc_var("int32", init=1)
        a1 = T.alloc_shared((64, 32), "float16")
        b1 = T.alloc_shared((32, 48), "float16")
        b2 = T.alloc_shared((48, 32), "float16")
        cursor1 = (cursor1 + 1) % 4
        if cursor1 != 1:
            T.copy(In1[cursor2 * 64, bx * 48 + 4], acc2)
            for k1 in T.Pipelined(3, num_stages=2):
                T.copy(In2[by * 64 + 8 : by * 64 + 72, bx % 2, by * 32 : by * 32 + 32], a1)
                for k2 in T.Pipelined(3, num_stages=3):
                    T.copy(In3[(k2 // 2), k2 * 32, bx * 48], b1)
                    T.gemm(a1, b1, acc1, clear_accum=True)
                for i, j in T.Parallel(48, 32):
                    b2[i, j] = T.int32(acc2[i, j]) % 7 - 3
            T.copy(acc1, Out1[by * 64, bx * 48])
