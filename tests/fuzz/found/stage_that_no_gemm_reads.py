"""With no wgmma between a wait and its release, lane 0 could free the stage while the other lanes still waited."""

import tilec.language as T

OPTIONS = {"pass_configs": {"tilec.persistent": True, "tilec.hold_operands": False}, "max_sms": 1}
SIMULATION = {"order": "late"}
SKEW = 0
ARGUMENTS = {
    "Skipped": ((384, 32), "float16", -3, 3),
    "Empty": ((384, 32), "float16", -3, 3),
    "Left": ((384, 32), "float16", -3, 3),
    "B": ((96, 32), "float16", -3, 3),
    "Out": ((384, 32), "float32", 2, 2),
}


@T.prim_func
def main(
    Skipped: T.Tensor((384, 32), "float16"),
    Empty: T.Tensor((384, 32), "float16"),
    Left: T.Tensor((384, 32), "float16"),
    B: T.Tensor((96, 32), "float16"),
    Out: T.Tensor((384, 32), "float32"),
):
    with T.Kernel(6, threads=128) as bx:
        acc = T.alloc_fragment((64, 32), "float32")
        skipped = T.alloc_shared((64, 32), "float16")
        empty = T.alloc_shared((64, 32), "float16")
        left = T.alloc_shared((64, 32), "float16")
        b1 = T.alloc_shared((32, 32), "float16")
        b2 = T.alloc_shared((32, 32), "float16")
        b3 = T.alloc_shared((32, 32), "float16")
        T.clear(acc)
        T.copy(Skipped[bx * 64, 0], skipped)
        for k in T.Pipelined(3, num_stages=2):
            if bx > 3:
                T.copy(B[k * 32, 0], b1)
                T.gemm(skipped, b1, acc)
        T.copy(Empty[bx * 64, 0], empty)
        for k in T.Pipelined(bx - 3, num_stages=2):
            T.copy(B[k * 32, 0], b2)
            T.gemm(empty, b2, acc)
        T.copy(Left[bx * 64, 0], left)
        for k in T.Pipelined(3, num_stages=2):
            if k + 3 >= bx:
                break
            T.copy(B[k * 32, 0], b3)
            T.gemm(left, b3, acc)
        T.copy(acc, Out[bx * 64, 0])
