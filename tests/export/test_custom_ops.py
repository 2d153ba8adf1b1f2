import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.export.programs import gemm_kernel, mixed_kernel, scale_rows
from tests.runtime.programs import axpy_kernel, integers
from tilec.runtime.targets import parse_target

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from tilec.ops import custom_op  # noqa: E402


def tensor(*shape, seed=0, dtype=torch.float32, device="cpu"):
    return torch.from_numpy(integers(*shape, seed=seed)).to(device, dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def scale_backward(grad, X, W, a):
    return scale(grad, W, a), a * (grad * X).sum(0)


scale = custom_op("tests::scale", scale_rows, scale_backward)


def schema(op):
    return str(op._opoverload._schema)


def test_an_eager_function_with_a_backward_passes_opcheck():
    assert schema(scale) == "tests::scale(Tensor? X, Tensor? W, float a, Scalar block=4) -> Tensor"
    torch.library.opcheck(scale, (tensor(6, 32).requires_grad_(), tensor(32).requires_grad_(), 2.0))


def test_gradients_are_right_and_one_graph_serves_every_number_of_rows():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, w: scale(x.T, w, 2.0).sum(), fullgraph=True, dynamic=True, backend=counter)
    for rows, columns, graphs in ((6, 32, 1), (7, 32, 1), (6, 8, 2)):
        x, w = tensor(columns, rows).requires_grad_(), tensor(columns).requires_grad_()
        expected = (2 * x.T * w).sum()
        assert_equal(loss := compiled(x, w), expected)
        assert_equal(torch.autograd.grad(loss, (x, w)), torch.autograd.grad(expected, (x, w)))
        assert counter.frame_count == graphs


def test_a_loaded_kernel_declares_what_it_writes(tmp_path):
    mixed_kernel().export(tmp_path / "mixed")
    op = custom_op("tests::mixed", tilec.load(tmp_path / "mixed"))
    assert schema(op) == "tests::mixed(Tensor X, Tensor? Unused, float a, SymInt shift, Tensor(a2!) Total) -> Tensor"
    torch.library.opcheck(op, (tensor(10), None, 2.0, 3, tensor(10, seed=1)))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, t: op(x, None, 2.0, 3, t) + t, fullgraph=True, dynamic=True, backend=counter)
    for n in (10, 24):
        x, total = tensor(n), torch.ones(n)
        assert_equal(compiled(x, total), 2 * x.flip(0) + 4 + x)
        assert_equal(total, x + 1)
    assert counter.frame_count == 1
    with pytest.raises(tilec.ProgramError, match="writes `Total` in place"):
        custom_op("tests::mixed", mixed_kernel(), lambda grad: grad)


def test_autocast_gives_each_tensor_its_declared_type():
    op = custom_op("tests::gemm", gemm_kernel(), lambda grad, B: {"A": (grad @ B.float()).half()})
    a, b = tensor(8, 128).requires_grad_(), tensor(64, 128, dtype=torch.bfloat16)
    with pytest.raises(tilec.ArgumentError, match="`A` must have dtype float16"):
        op(a, b)
    for function in (op, torch.compile(lambda a, b: op(a, b), fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu"):
            c = function(a, b)
        assert_equal(c, a @ b.float().T)
        assert_equal(torch.autograd.grad(c.sum(), a)[0], b.float().sum(0).expand(8, -1))
    with torch.autocast("cpu"):
        assert_equal(scale(tensor(6, 32).bfloat16(), tensor(32), 1.0), tensor(6, 32) * tensor(32))


@tilec.jit
def square_and_count(X, counts=None, *, threads, twice: bool = False, dtype=T.float32):
    N = T.const("N")
    X: T.Tensor((N,), dtype)
    if counts is not None:
        counts: T.Tensor((1,), "int32")
    Y, Longer = T.empty((N,), dtype), T.empty((N + 1,), dtype)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(N + 1):
            Y[i] = X[i] * X[i] * dtype(2 if twice else 1)
            Longer[i] = i
        if twice:
            X[0] = 0
    return Y, Longer


def test_a_tuned_function_leaves_its_tuned_parameters_out():
    op = custom_op("tests::tuned", tilec.autotune(block=[2, 4])(scale_rows))
    assert "block" not in schema(op)
    x, w = tensor(6, 32), tensor(32)
    assert_equal(torch.compile(lambda: op(x, w, 3.0), fullgraph=True, backend="aot_eager")(), 3 * x * w)


def test_a_kernel_may_be_the_backward_and_a_call_is_held_to_the_schema():
    @tilec.jit
    def backward(d_y, d_longer, X):
        N = T.const("N")
        d_y: T.Tensor((N,), "float32")
        d_longer: T.Tensor((N + 1,), "float32")
        X: T.Tensor((N,), "float32")
        d_x = T.empty((N,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(N):
                d_x[i] = 2 * X[i] * d_y[i]
        return d_x

    op, x = custom_op("tests::square", square_and_count, backward), tensor(9).requires_grad_()
    y, longer = torch.compile(lambda x: op(x, threads=32), fullgraph=True, backend="aot_eager", dynamic=True)(x)
    assert_equal((y, longer), (x * x, torch.arange(10.0)))
    assert_equal(torch.autograd.grad(y.sum(), x)[0], 2 * x)
    assert_equal(op(x.half(), threads=32, dtype="float16")[0], (x * x).half())
    with pytest.raises(tilec.ArgumentError, match=r'(?s)writes `X`.*mutates_args=\["X"\]'):
        op(x, threads=32, twice=True)


def test_every_kind_of_default_reaches_the_function():
    seen = []

    @tilec.jit
    def repeat(X, eps=1e-5, low=-np.inf, tile=(2, -4), mode='"é"', hook=abs, kind=torch.int8, *, a: T.float32 = 2.0):
        N, TIMES = T.const("N, TIMES")
        X: T.Tensor((N,), "float32")
        seen.append((eps, low, tile, mode, hook, kind))
        Y = T.empty((N * TIMES,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(N * TIMES):
                Y[i] = a * X[i % N]
        return Y

    op, x = custom_op("tests::repeat", repeat), tensor(5)
    assert_equal(op(x, TIMES=3), 2 * x.repeat(3))
    assert set(seen) == {(1e-5, -np.inf, (2, -4), '"é"', abs, torch.int8)}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (lambda: ("scale", scale_rows), "named like"),
        (lambda: ("tests::bad", np.add), "takes a kernel"),
        (lambda: ("tests::bad", tilec.jit(lambda n: None)), "is a factory"),
        (lambda: ("tests::bad", axpy_kernel(), lambda grad, Z: grad), r"(?s)takes `Z`.*X, Y, a, Out, output"),
    ],
)
def test_a_bad_registration_says_why(arguments, complaint):
    with pytest.raises(tilec.TilecError, match=complaint):
        custom_op(*arguments())


@pytest.mark.gpu
def test_on_the_gpu_under_autocast_compilation_and_a_graph(tmp_path):
    gemm_kernel(parse_target(None).name).export(tmp_path / "gemm")
    op = custom_op("tests::loaded_gemm", tilec.load(tmp_path / "gemm"))
    a, b, w = (tensor(*shape, device="cuda") for shape in ((3000, 128), (64, 128), (64,)))
    torch.library.opcheck(scale, (b[:, :64].clone().requires_grad_(), w, 2.0))

    def layer(a, b):
        with torch.autocast("cuda"):
            return scale(op(a, b), w, 2.0)

    compiled, graph = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.cuda.CUDAGraph()
    compiled(a, b)
    with torch.cuda.graph(graph):
        out = compiled(a, b)
    for seed in (1, 2):
        a.copy_(tensor(3000, 128, seed=seed))
        graph.replay()
        assert_equal(out.cpu(), 2 * (a.cpu() @ b.cpu().T) * w.cpu())
