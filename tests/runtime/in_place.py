"""Programs that are called with one allocation for several parameters."""

import tilec.language as T

F32 = "float32"


def shift_add(rows=None, columns=64, block=4):
    """Y = 2 * X + 1, on views with any pitch."""
    rows = rows or T.dynamic("rows")
    x_pitch, y_pitch = T.dynamic("x_pitch"), T.dynamic("y_pitch")

    @T.prim_func
    def affine(
        X: T.StridedTensor((rows, columns), (x_pitch, 1), F32), Y: T.StridedTensor((rows, columns), (y_pitch, 1), F32)
    ):
        with T.Kernel(T.ceildiv(rows, block), threads=32) as b:
            for i, j in T.Parallel(block, columns):
                Y[b * block + i, j] = 2 * X[b * block + i, j] + 1

    return affine


def normalise(columns=48):
    rows = T.dynamic("rows")

    @T.prim_func
    def centre(X: T.Tensor((rows, columns), F32), Y: T.Tensor((rows, columns), F32)):
        with T.Kernel(T.ceildiv(rows, 4), threads=32) as b:
            x, top = T.alloc_fragment((4, columns), F32), T.alloc_fragment((4,), F32)
            T.copy(X[b * 4, 0], x)
            T.reduce_max(x, top, dim=1)
            for i, j in T.Parallel(4, columns):
                Y[b * 4 + i, j] = X[b * 4 + i, j] - top[i]

    return centre


def gemm_plus(m, n, k, walk="grid"):
    """C = A @ B + D, with one tile to a block or with blocks that loop over tiles."""

    @T.macro
    def tile(A, B, D, C, y, x):
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        total = T.alloc_fragment((64, 64), F32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
            T.copy(A[y * 64, step * 64], a)
            T.copy(B[step * 64, x * 64], b)
            T.gemm(a, b, total)
        for i, j in T.Parallel(64, 64):
            C[y * 64 + i, x * 64 + j] = total[i, j] + D[y * 64 + i, x * 64 + j]

    result = T.Tensor((m, n), "float16")

    @T.prim_func
    def plus(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), D: result, C: result):
        down, across = T.ceildiv(m, 64), T.ceildiv(n, 64)
        if walk == "grid":
            with T.Kernel(across, down, threads=128) as (x, y):
                tile(A, B, D, C, y, x)
        elif walk == "flat":
            with T.Kernel(across * down, threads=128) as number:
                tile(A, B, D, C, number // across, number % across)
        elif walk == "persistent":
            with T.Kernel(5, threads=128) as worker:
                for y, x in T.Persistent([down, across], 5, worker, group_size=4):
                    tile(A, B, D, C, y, x)
        else:
            with T.Kernel(5, threads=128) as worker:
                scheduler = T.PersistentTileScheduler(down, across, 5, swizzle_size=4)
                scheduler.init(worker)
                while scheduler.valid():
                    tile(A, B, D, C, scheduler.m_idx, scheduler.n_idx)
                    scheduler.next_tile()

    return plus
