"""Plain kernels under autograd, torch's tracers and transforms, and in copied modules."""

import copy
import io
import pickle
import subprocess
import sys

import pytest

import tilec
import tilec.language as T

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
N = 32


@tilec.jit
def triple(X):
    X: T.Tensor((N,))
    Y = T.empty((N,))
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            Y[i] = 3 * X[i]
    return Y


@tilec.jit
def scale_into(X, Y, Z, a: T.float32):
    X: T.Tensor((N,))
    Y: T.Tensor((N,))
    Z: T.Tensor((N,))
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            Y[i] = a * X[i]
            Z[i] = a


@tilec.jit
def signs(X):
    X: T.Tensor((N,))
    S = T.empty((N,), "int32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            S[i] = T.if_then_else(X[i] > 0, 1, -1)
    return S


def normal(size=N):
    return torch.randn(size, device=DEVICE)


def blank(size=N):
    return torch.full((size,), torch.nan, device=DEVICE)


def no_derivative():
    return pytest.raises(tilec.TilecError, match=r"(?s)has no derivative.*custom_op")


@pytest.fixture(autouse=True)
def _warm():
    """Every test then meets the generated entry and the launcher, which a first call passes by."""
    torch.manual_seed(0)
    for _ in range(2):
        triple(normal())
        scale_into(normal(), blank(), blank(), 2.0)


def test_the_forward_pass_works_and_the_backward_pass_raises():
    x = normal().requires_grad_()
    y = triple(x)
    assert torch.equal(y, 3 * x)
    with no_derivative():
        (y + x).sum().backward()
    with no_derivative():
        torch.autograd.grad((triple(x * 2)[3:] + x[3:]).sum(), x)


@pytest.mark.parametrize("method", ["simulate", "interpret"])
def test_the_simulator_and_the_interpreter_are_seen_too(method):
    x = torch.randn(N, requires_grad=True)
    y = getattr(triple.compile(), method)(x)
    assert torch.equal(y, 3 * x)
    with no_derivative():
        (y + x).sum().backward()


@pytest.mark.parametrize("through", ["the view", "its base", "another view"])
def test_tensors_written_in_place_have_no_derivative(through):
    x, whole = normal().requires_grad_(), blank(2 * N)
    y, z, earlier = whole[:N], whole[N:], whole[:4]
    scale_into(x, y, z, 2.0)
    assert torch.equal(y, 2 * x) and (z == 2).all()
    with no_derivative():
        ({"the view": y, "its base": whole, "another view": earlier}[through].sum() + x.sum()).backward()


def test_views_from_chunk_are_written_one_after_the_other():
    x, (y, z) = normal().requires_grad_(), blank(2 * N).chunk(2)
    scale_into(x, y, blank(), 2.0)
    scale_into(x, z, blank(), 3.0)
    assert torch.equal(y + z, 2 * x + 3 * x)
    with no_derivative():
        (y + x).sum().backward()


def test_a_transform_cannot_follow_a_write_to_a_tensor_from_outside():
    outside = blank()
    with pytest.raises(tilec.ArgumentError, match="from outside"):
        torch.func.grad(lambda x: scale_into(x, outside, blank(), 2.0) or (outside + x).sum())(normal())


def test_overwriting_ends_the_history_of_a_tensor():
    w = normal().requires_grad_()
    y = 5 * w
    scale_into(normal(), y, blank(), 2.0)
    with no_derivative():
        y.sum().backward()


def test_a_scalar_that_is_a_tensor_has_no_derivative():
    a, x, y = torch.tensor(2.0, requires_grad=True), normal(), blank()
    scale_into(x, y, blank(), a)
    assert torch.equal(y, 2 * x)
    with no_derivative():
        (y.sum() + a).backward()


def test_gradients_that_do_not_pass_through_the_kernel_are_right():
    x = normal().requires_grad_()
    triple(x)
    (x * signs(x) + triple(x.detach()) + triple(x).detach()).sum().backward()
    assert torch.equal(x.grad, x.detach().sign())


def test_a_leaf_is_written_only_under_no_grad():
    w, x = torch.nn.Parameter(normal()), normal()
    before = w.detach().clone()
    with pytest.raises(tilec.ArgumentError, match=r"(?s)`Y`, a leaf.*no_grad"):
        scale_into(x, w, blank(), 2.0)
    assert torch.equal(w, before)
    with torch.no_grad():
        scale_into(x, w, blank(), 2.0)
        assert not triple(w).requires_grad
    assert torch.equal(w, 2 * x) and w.is_leaf


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autograd_sees_writes_and_not_reads(mode):
    w, read, whole = normal().requires_grad_(), normal(), normal(2 * N)
    kept, spoilt = (w * read).sum(), (w * whole[:N]).sum()
    with mode():
        scale_into(read, whole[:N], blank(), 2.0)
    kept.backward()
    assert torch.equal(w.grad, read)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward()


def test_inference_tensors_are_read_and_written():
    with torch.inference_mode():
        x, y = normal(), blank()
    scale_into(x, y, blank(), 2.0)
    assert torch.equal(y, 2 * x)
    with pytest.raises(tilec.ArgumentError, match="`Y`, an inference tensor"):
        scale_into(normal().requires_grad_(), y, blank(), 2.0)


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        scale_into(x, y := blank(), blank(), 3.0)
        return y

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return triple(grad.contiguous())

    @staticmethod
    def jvp(ctx, tangent):
        return triple(tangent)


def test_a_users_function_gives_the_derivative():
    x, g = normal().requires_grad_(), normal()
    assert torch.equal(torch.autograd.grad(Tripled.apply(x), x, g)[0], 3 * g)
    assert torch.equal(torch.func.jvp(Tripled.apply, (x,), (g,))[1], 3 * g)
    assert torch.equal(torch.func.grad(lambda x: (Tripled.apply(x) * g).sum())(x), 3 * g)


def written(x):
    scale_into(x, y := torch.zeros_like(x), blank(), 3.0)
    return y


@pytest.mark.parametrize("function", [triple, written])
def test_forward_mode_and_transforms_raise(function):
    x, tangent = normal(), normal()
    with forward_ad.dual_level():
        assert torch.equal(function(x), 3 * x)
        with no_derivative(), torch.no_grad():
            function(forward_ad.make_dual(x, tangent))
    with no_derivative():
        torch.func.jvp(function, (x,), (tangent,))
    with no_derivative():
        torch.func.grad(lambda x: (function(x) + x).sum())(x)
    with pytest.raises(tilec.ArgumentError, match="vmap"):
        torch.vmap(function)(torch.stack([x, x]))
    with pytest.raises(tilec.ArgumentError, match="functionalize"):
        torch.func.functionalize(function)(x)


@pytest.mark.parametrize("function", [triple, written])
def test_transforms_take_a_kernel_of_constants(function):
    x, c = normal(), normal()
    assert torch.equal(torch.func.grad(lambda x: (function(c) * x).sum())(x), 3 * c)
    assert torch.equal(torch.func.jvp(lambda x: function(c) * x, (x,), (x,))[1], 3 * c * x)
    assert torch.equal(torch.vmap(lambda x: function(c) * x)(x[None]), 3 * c * x[None])


class Holder(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x):
        return self.kernel(x) + 1


@pytest.mark.filterwarnings("ignore")
def test_recorders_refuse_a_plain_kernel_and_take_its_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    recorders = [
        *([torch.jit.trace] if hasattr(torch.jit, "trace") else []),  # gone in torch 2.16
        lambda module, x: make_fx(module)(x),
        lambda module, x: make_fx(module, pre_dispatch=True)(x),
        lambda module, x: make_fx(module, tracing_mode="fake")(x),
        lambda module, x: torch.export.export(module, (x,), strict=False).module(),
    ]
    operator, x = tilec.ops.custom_op("test_torch_calls::triple", triple), normal()
    for record in recorders:
        with pytest.raises(tilec.ArgumentError, match="custom_op"):
            record(Holder(triple), normal())
        assert torch.equal(record(Holder(operator), normal())(x), 3 * x + 1)


def test_modes_that_only_look_on_let_it_run():
    from torch.utils.checkpoint import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    x, w = normal(), normal().requires_grad_()
    with FlopCounterMode(display=False):
        assert torch.equal(triple(x), 3 * x)
    checkpoint(lambda w: (written(x) * w).sum(), w, use_reentrant=False).backward()
    assert torch.equal(w.grad, 3 * x)


def test_tensors_whose_memory_is_not_their_values():
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    x = normal()
    assert torch.equal(triple(torch._neg_view(x)), -3 * x)
    with pytest.raises(tilec.ArgumentError, match="negates"):
        scale_into(x, torch._neg_view(blank()), blank(), 2.0)
    others = {"TwoTensor": TwoTensor(x, x + 1), "FakeTensor": FakeTensorMode().from_tensor(x), "meta": x.to("meta")}
    for word, tensor in (others | {"sparse": x.to_sparse()}).items():
        with pytest.raises(tilec.ArgumentError, match=word):
            triple(tensor)


def test_a_subclass_with_plain_memory_runs():
    class Tagged(torch.Tensor):
        pass

    x = normal()
    assert torch.equal(triple(x.as_subclass(Tagged)), 3 * x)


@tilec.jit(out_idx=-1)
def make_adder(step):
    @T.prim_func
    def add(X: T.Tensor((N,)), Y: T.Tensor((N,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(N):
                Y[i] = X[i] + step

    return add


def test_torch_compile_breaks_its_graph_at_each_kernel():
    graphs, kernel = [], triple.compile()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def step(x):
        y = kernel(triple(x * 2) + 1)
        before = y * 1
        scale_into(make_adder(4)(x), y, blank(), 2.0)
        return before + y

    compiled = torch.compile(step, backend=backend)
    counts = []
    for x in (normal(), normal()):
        assert torch.equal(compiled(x), 3 * (3 * (x * 2) + 1) + 2 * (x + 4))
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 1
    assert torch.equal(torch.compile(triple, backend="eager")(x), 3 * x)
    with no_derivative():
        torch.compile(Holder(triple), backend="aot_eager")(x.requires_grad_()).sum().backward()


LATE_TORCH = """
import tilec, tilec.language as T

@tilec.jit
def plain(X):
    X: T.Tensor((32,))
    with T.Kernel(1, threads=32):
        T.fill(X, 3)

def program(n):
    @T.prim_func
    def fill(X: T.Tensor((n,))):
        with T.Kernel(1, threads=32):
            T.fill(X, 3)
    return fill

import torch

def step(x, y):
    plain(x)
    tilec.compile(program(32))(y)
    return x + y

x, y = torch.zeros(2, 32, device="cuda" if torch.cuda.is_available() else "cpu")
for _ in range(2):
    assert (torch.compile(step, backend="eager")(x.clone(), y.clone()) == 6).all()
    torch.compiler.reset()
"""


@pytest.mark.sweep
def test_torch_compile_when_torch_is_imported_last(tmp_path):
    (tmp_path / "late.py").write_text(LATE_TORCH)
    subprocess.run([sys.executable, tmp_path / "late.py"], check=True)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["function", "options", "kernel", "export"])
def test_modules_that_hold_a_kernel_are_copied_and_pickled(kind, tmp_path):
    held = triple.with_options(strict=True) if kind == "options" else triple if kind == "function" else triple.compile()
    if kind == "export":
        held.export(tmp_path / "triple")
        held = tilec.load(tmp_path / "triple")
    module, x = Holder(held), normal()
    module(x)
    for twin in (copy.deepcopy(module), Holder(copy.copy(held)), saved_and_loaded(module)):
        assert torch.equal(twin(x), 3 * x + 1)
        assert type(twin.kernel) is type(held)


def test_a_pickle_of_another_release_is_refused(monkeypatch):
    function, x = tilec.jit(triple.get_tir()), normal()
    data = pickle.dumps(function)
    assert torch.equal(pickle.loads(data)()(x), 3 * x)
    monkeypatch.setattr(tilec, "__version__", "99.0")
    with pytest.raises(tilec.TilecError, match="export"):
        pickle.loads(data)


def test_a_module_that_holds_an_operator_is_copied_and_pickled():
    module, x = Holder(tilec.ops.custom_op("test_torch_calls::held", triple)), normal()
    for twin in (copy.deepcopy(module), saved_and_loaded(module)):
        assert twin.kernel is module.kernel and torch.equal(twin(x), 3 * x + 1)
