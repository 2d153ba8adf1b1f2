"""Small programs whose layouts and conflicts can be worked out by hand."""

import inspect

import tilec.language as T


def line_of(function, text):
    """The number of the one line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    [offset] = [number for number, line in enumerate(lines) if text in line]
    return first + offset


def strided(stride, dtype="float32"):
    @T.prim_func
    def kernel(A: T.Tensor((2048,), dtype), B: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((2048,), dtype)
            T.annotate_layout({tile: T.Layout((2048,), lambda i: i)})
            T.copy(A, tile)
            thread = T.get_thread_binding()
            B[thread] = tile[thread * stride]

    return kernel


def transpose(layout=None):
    @T.prim_func
    def kernel(A: T.Tensor((32, 32), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 32), "float32")
            if layout is not None:
                T.annotate_layout({tile: T.Layout((32, 32), layout)})
            for j in T.serial(32):
                tile[j, T.get_thread_binding()] = A[j, T.get_thread_binding()]
            for j in T.serial(32):
                B[j, T.get_thread_binding()] = tile[T.get_thread_binding(), j]

    return kernel


def gather():
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32"), picks: T.Tensor((64,), "int32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "float32")
            T.copy(A, tile)
            B[T.get_thread_binding()] = tile[picks[T.get_thread_binding()]]

    return kernel


@T.macro
def square(x):
    for i, j in T.Parallel(*x.shape):
        x[i, j] *= x[i, j]


def two_kernels():
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(X: T.Tensor((rows, 64), "float32"), sums: T.Tensor((rows,), "float32")):
        with T.Kernel(T.ceildiv(rows, 8)) as block:
            x, total = T.alloc_fragment((8, 64), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(X[block * 8, 0], x)
            square(x)
            T.reduce_sum(x, total, dim=1)
            T.copy(total, sums[block * 8])
        with T.Kernel(T.ceildiv(rows, 32), threads=32) as block:
            for i in T.Parallel(32):
                sums[block * 32 + i] += 1

    return kernel
