"""What a name holds, and for how long."""

import types

import numpy as np

import tilec.language as T
from tests.frontend.tracing import integers, poisoned, refused, run
from tilec.ir import stmt

Ints = T.Tensor((8,), "int32")


def test_a_value_is_read_where_it_is_written():
    def exchange(A, i, j):
        first = A[i]  # a plain helper: nothing rewrites this assignment
        A[i] = A[j]
        A[j] = first

    @T.prim_func
    def program(A: Ints, B: Ints):
        with T.Kernel(1, threads=1):
            before = A[0]
            listed = [A[k] for k in range(3)]
            A[0], A[1] = A[1], A[0]
            exchange(A, 2, 3)
            B[0] = before
            for k in range(2):
                A[2] = 50 + k
                B[1 + k] = listed[2]
            B[3] = A[7] + T.atomic_add(A[7], 100, return_prev=True)

    a, b = np.arange(10, 18, dtype="int32"), poisoned(8, "int32")
    run(program, a, b)
    assert a.tolist() == [11, 10, 51, 12, 14, 15, 16, 117]
    assert b[:4].tolist() == [10, 12, 12, 34]


def test_variables_store_and_other_names_take_snapshots():
    @T.prim_func
    def program(Out: Ints):
        with T.Kernel(1, threads=1):
            x = T.alloc_var("int32", init=1)
            y = T.alloc_var("int32", init=2)
            old = x
            x, y = y, x
            x += 10.9
            state = types.SimpleNamespace(count=T.alloc_var("int32"))
            several = [T.alloc_var("int32", init=k) for k in (5, 6)]
            kept = several[0]
            for _ in range(3):
                once = T.alloc_var("int32")
                each = T.alloc_var("int32", init=0)
                once += 1
                each += 1
                state.count += once + each
                several[0] += 1
            Out[0], Out[1], Out[2], Out[3], Out[4], Out[5] = old, x, y, state.count, kept, several[0]

    out = poisoned(8, "int32")
    run(program, out)
    assert out[:6].tolist() == [1, 12, 1, 9, 5, 8]


def test_the_second_arm_sees_the_value_from_before_the_branch():
    @T.prim_func
    def program(A: Ints):
        with T.Kernel(8, threads=1) as bx:
            step = 1

            def stepped():
                return step

            if A[bx] > 0:
                step = 100
                A[bx] = step
            else:
                A[bx] = step + stepped()

    a = integers(8, "int32")
    expected = np.where(a > 0, 100, 2)
    run(program, a)
    assert a.tolist() == expected.tolist()


def test_a_name_is_not_carried_around_a_loop():
    with refused("`y`", 'y = T.alloc_var("int32"'):

        @T.prim_func
        def counts(A: Ints):
            with T.Kernel(1):
                y = 0
                for _ in range(4):
                    y = y + 1  # here

    with refused("`last`"):

        @T.prim_func
        def remembers(A: Ints):
            with T.Kernel(1):
                last = 0
                for i in range(4):
                    if A[i]:
                        last = i  # here
                    else:
                        A[i] = last

    with refused("`front`", "one name for each"):

        @T.prim_func
        def swaps_buffers(A: Ints):
            with T.Kernel(1):
                front, back = T.alloc_shared(8, "int32"), T.alloc_shared(8, "int32")
                for _ in range(4):
                    front, back = back, front  # here

    with refused("Python object"):

        @T.prim_func
        def counts_in_a_list(A: Ints):
            with T.Kernel(1):
                count = [0]
                for _ in range(4):
                    count[0] += 1  # here


def test_a_name_that_cannot_be_carried_starts_afresh():
    @T.prim_func
    def program(scale: Ints, bias: T.int32, Out: T.Tensor((3, 8), "int32")):
        with T.Kernel(3, threads=1) as i:
            for k in range(2):
                first = scale[k] + bias + i
                scale = first * 2  # a number, where the next trip reads a tensor
                for j in T.Parallel(4):
                    bias = scale + j  # private to the iteration
                    Out[i, k * 4 + j] = bias
                for i in range(2):  # an inner loop's counter
                    first = i

    scale, out = integers(8, "int32"), poisoned((3, 8), "int32")
    run(program, scale, 5, out)
    expected = (scale[:2, None] + 5 + np.arange(3)[:, None, None]) * 2 + np.arange(4)
    assert out.tolist() == expected.reshape(3, 8).tolist()

    with refused("`total`", "not carried"):

        @T.prim_func
        def sums_in_parallel(A: Ints):
            with T.Kernel(1):
                total = 0
                for j in T.Parallel(8):
                    total = total + A[j]  # here


def test_a_name_does_not_leave_its_block():
    with refused("`sign` is read after the run-time branch", "T.alloc_var"):

        @T.prim_func
        def literal(A: Ints):
            with T.Kernel(1):
                sign = 1
                if A[0] < 0:
                    sign = -1
                A[1] = sign  # here

    with refused("`i` has no value here"):

        @T.prim_func
        def smuggled(A: Ints):
            with T.Kernel(1):
                seen = []
                for i in range(4):
                    seen.append(i)
                A[0] = seen[0]  # here

    with refused("`tile` belongs to another kernel"):

        @T.prim_func
        def shares_a_tile(A: Ints):
            with T.Kernel(1):
                tile = T.alloc_shared(8, "int32")
            with T.Kernel(1):
                T.copy(tile, A)  # here


def test_macros_take_values_buffers_and_references():
    @T.macro
    def bump(place: T.Ref, by=1):
        place += by

    @T.macro
    def power(x, n):
        if n == 0:
            return 1
        return x * power(x, n - 1)

    @T.macro
    def clobber(A: T.Tensor, value):
        A[0] = 0
        value = value + 1
        return value, A.shape[0]

    @T.prim_func
    def program(A: Ints):
        with T.Kernel(1, threads=1):
            x = T.alloc_var("int32", init=2)
            bump(x)
            bump(A[x], by=power(x, 3))
            A[1], A[2] = clobber(A, A[0])
            clobber(A, x)
            A[4] = x

    a = np.full(8, 5, "int32")
    run(program, a)
    assert a[:5].tolist() == [0, 6, 8, 32, 3]

    with refused("T.Ref"):

        @T.prim_func
        def passes_a_value():
            with T.Kernel(1):
                bump(3)  # here


def test_the_ir_has_the_users_names_and_lines():
    @T.macro
    def put(tile, value):
        for row in T.Parallel(8):
            tile[row] = value

    @T.prim_func
    def program(A: Ints):
        with T.Kernel(4) as chunk:
            staged = T.alloc_shared(8, "int32")
            for step in range(2, 8, 2):
                first = A[step + chunk]
                put(staged, first)

    kernel = program.program.kernels[0]
    outer, let, inner, store = stmt.walk(kernel.body)
    names = [kernel.block[0].name, outer.var.name, let.var.name, inner.vars[0].name, store.place.buffer.name]
    assert names == ["chunk", "step", "first", "row", "staged"]
    assert (store.loc.text, store.loc.caller.text) == ("tile[row] = value", "put(staged, first)")
    assert store.loc.caller.caller is None


def test_slips_point_to_the_line():
    with refused("NameError", "blokc"):

        @T.prim_func
        def misspelt(A: Ints):
            with T.Kernel(blokc):  # noqa: F821  # here
                pass

    with refused("'transpose_b'", "transpose_B=False"):

        @T.prim_func
        def keyword(A: Ints):
            with T.Kernel(1):
                T.gemm(A, A, A, transpose_b=True)  # here

    with refused("Did you mean T.alloc_shared?"):
        T.aloc_shared(8, "int32")  # here
    with refused("`A` has no run-time type"):

        @T.prim_func
        def untyped(A):  # here
            pass
