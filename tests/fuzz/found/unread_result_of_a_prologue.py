"""A prologue left a wgmma running whose result the loop then cleared, and ptxas reused its registers."""

import tilec.language as T

ARGUMENTS = {
    "In": ((1024, 32), "float16", -1, 1),
    "Table": ((128,), "int32", 0, 3),
    "Out0": ((3, 7, 64, 32), "float32", 0, 3),
    "Out1": ((3, 7, 64, 32), "float32", 0, 3),
    "Out2": ((3, 7, 64, 32), "float32", 0, 3),
    "Out3": ((3, 7, 64, 32), "float32", 0, 3),
    "Out4": ((3, 7, 64, 32), "float32", 0, 3),
    "Out5": ((3, 7, 64, 32), "float32", 0, 3),
}
OPTIONS = {"pass_configs": {"tilec.rotate": True, "tilec.multicast": True, "tilec.take_turns": True}, "max_sms": 2}
SIMULATION = {"order": "late", "resident_blocks": 2}
SKEW = 0
TARGET = "sm_90a"


@T.prim_func
def main(
    In: T.Tensor((1024, 32), "float16"),
    Table: T.Tensor((128,), "int32"),
    Out0: T.Tensor((3, 7, 64, 32), "float32"),
    Out1: T.Tensor((3, 7, 64, 32), "float32"),
    Out2: T.Tensor((3, 7, 64, 32), "float32"),
    Out3: T.Tensor((3, 7, 64, 32), "float32"),
    Out4: T.Tensor((3, 7, 64, 32), "float32"),
    Out5: T.Tensor((3, 7, 64, 32), "float32"),
):
    with T.Kernel(3, threads=128) as bx:
        a1 = T.alloc_shared((64, 32), "float16")
        b2 = T.alloc_shared((32, 32), "float16")
        acc3 = T.alloc_fragment((64, 32), "float32")
        T.fill(acc3, 0)
        a4 = T.alloc_shared((64, 32), "float16")
        b5 = T.alloc_shared((32, 32), "float16")
        acc6 = T.alloc_fragment((64, 32), "float32")
        T.fill(acc6, 0)
        p7 = T.alloc_fragment((64, 32), "float16")
        b8 = T.alloc_shared((32, 32), "float16")
        acc9 = T.alloc_fragment((64, 32), "float32")
        T.fill(acc9, 0)
        n10 = T.alloc_var("int32", init=1)
        p11 = T.alloc_fragment((64, 32), "float16")
        acc12 = T.alloc_fragment((64, 32), "float32")
        T.fill(acc12, 0)
        a14 = T.alloc_shared((64, 32), "float16")
        p15 = T.alloc_fragment((64, 32), "float16")
        acc16 = T.alloc_fragment((64, 32), "float32")
        T.fill(acc16, 0)
        for k in T.Pipelined(T.min(Table[bx] * 2, 7), num_stages=3):
            for i, j in T.Parallel(64, 32):
                a1[i, j] = In[Table[i] * 9 + bx * 8 + k * 32, j]
            T.copy(In[bx * 8 + k * 32, 0], b2)
            T.gemm(a1, b2, acc3, transpose_B=True, clear_accum=True)
            T.copy(acc3, Out0[bx, k, :, :])
            T.copy(In[k * 8 + k * 32, 0], a4)
            T.copy(In[bx * 8 + k * 32, 0], b5)
            T.gemm(a4, b5, acc6, transpose_B=False, clear_accum=True)
            for i, j in T.Parallel(64, 32):
                p7[i, j] = (
                    T.int32(
                        (
                            T.int32(
                                (T.int32((T.int32(acc3[i, j] + k) % 3 - 1) * 2 + T.int32(acc3[i, j])) % 3 - 1) * 2
                                + T.int32(acc3[i, j])
                            )
                            % 3
                            - 1
                        )
                        * 2
                        + T.int32(acc3[i, j])
                    )
                    % 3
                    - 1
                )
            T.copy(In[k * 8 + k * 32, 0], b8)
            T.gemm(p7, b8, acc9, transpose_B=True, clear_accum=True)
            n10 = (n10 + bx) % 7
            for i, j in T.Parallel(64, 32):
                p11[i, j] = T.int32((T.int32(acc6[i, j] + n10) % 3 - 1) * 2 + T.int32(acc6[i, j])) % 3 - 1
            T.gemm(p11, b8, acc12, transpose_B=False, clear_accum=False)
            for page in T.serial(2):
                T.copy(In[Table[page + k] + k * 8 + k * 32, 0], a14[page * 32 : (page + 1) * 32, :])
            for i, j in T.Parallel(64, 32):
                p15[i, j] = (
                    T.int32(
                        (
                            T.int32(
                                (T.int32((T.int32(a14[i, j] + bx) % 3 - 1) * 2 + T.int32(a14[i, j])) % 3 - 1) * 2
                                + T.int32(a14[i, j])
                            )
                            % 3
                            - 1
                        )
                        * 2
                        + T.int32(a14[i, j])
                    )
                    % 3
                    - 1
                )
            T.gemm(p15, b8, acc16, transpose_B=True, clear_accum=False)
        T.copy(acc3, Out1[bx, 0, :, :])
        T.copy(acc6, Out2[bx, 0, :, :])
        T.copy(acc9, Out3[bx, 0, :, :])
        T.copy(acc12, Out4[bx, 0, :, :])
        T.copy(acc16, Out5[bx, 0, :, :])
