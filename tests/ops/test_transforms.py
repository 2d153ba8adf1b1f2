"""Every derivative of an operator is torch's, or is refused."""

import pytest
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import tilec
import tilec.language as T
from tests.ops.support import DEVICE, error, normal, torch
from tests.ops.test_grouped_matmul import offsets, one_by_one
from tests.ops.test_matmul import one_block  # noqa: F401
from tilec import ops

F = torch.nn.functional
ENDS = [3, 7]
ROWS, COLUMNS = torch.arange(8, device=DEVICE)[:, None], torch.arange(8, device=DEVICE)
pytestmark = pytest.mark.usefixtures("one_block")


def curved(gains):
    return lambda x, i, j: torch.tanh(x * gains[j]) * gains[i % 3 - 2]


# Ours and torch's, of two matrices of 8 by 8 and a vector.
OPERATORS = {
    "plain": (ops.matmul, lambda a, b, v: a @ b + v),
    "epilogue": (
        lambda a, b, v: ops.matmul(a, b, v, curved(v)),
        lambda a, b, v: curved(v)(a @ b + v, ROWS, COLUMNS),
    ),
    "gated": (
        lambda a, b, v: ops.gated_matmul(a, b, b * v),
        lambda a, b, v: (a @ b) * torch.sigmoid(a @ b) * (a @ (b * v)),
    ),
    "grouped": (
        lambda a, b, v: ops.grouped_matmul(a, torch.stack([b, b * v]), offsets(ENDS)),
        lambda a, b, v: one_by_one(a, torch.stack([b, b * v]), ENDS),
    ),
}


def loss_of(function):
    return lambda *args: function(*args).square().sum()


def forward_mode(function, args):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(function(*(forward_ad.make_dual(x, x.flip(0)) for x in args))).tangent]


def forward_over_reverse(function, args):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x.requires_grad_(), x.detach().flip(0)) for x in args]
        return [forward_ad.unpack_dual(x).tangent for x in torch.autograd.grad(loss_of(function)(*duals), duals)]


def reverse_twice(function, args):
    slopes = torch.autograd.grad(loss_of(function)(*(x.requires_grad_() for x in args)), args, create_graph=True)
    return torch.autograd.grad(sum((slope * x.flip(0)).sum() for slope, x in zip(slopes, args, strict=True)), args)


def tangent_of(function):
    return lambda *args: jvp(function, args, tuple(x.flip(0) for x in args))[1]


def along_a_line(function, args):
    return lambda t: function(*(x * t[0] + x.flip(0) * t[1] for x in args))[0, :2]


TRANSFORMS = {
    "dual": forward_mode,
    "dual of grad": forward_over_reverse,
    "grad of grad": reverse_twice,
    "jvp": lambda f, args: [tangent_of(f)(*args)],
    "jvp of jvp": lambda f, args: [tangent_of(tangent_of(f))(*args)],
    "grad": lambda f, args: grad(loss_of(f), (0, 1, 2))(*args),
    "vmap of grad": lambda f, args: [vmap(grad(loss_of(f), 1), (1, None, None))(torch.stack(args[:2], 1), *args[1:])],
    "jacrev": lambda f, args: [jacrev(along_a_line(f, args))(args[2][:2])],
    "jacfwd": lambda f, args: [jacfwd(along_a_line(f, args))(args[2][:2])],
    "hessian": lambda f, args: [hessian(loss_of(along_a_line(f, args)))(args[2][:2])],
}
QUICK = {("epilogue", "jvp of jvp"), ("epilogue", "grad of grad"), ("epilogue", "vmap of grad"), ("gated", "dual")}


@pytest.mark.parametrize(
    ("operator", "transform"),
    [pytest.param(o, t, marks=() if (o, t) in QUICK else pytest.mark.sweep) for o in OPERATORS for t in TRANSFORMS],
)
def test_a_products_derivatives_are_torchs(operator, transform):
    args = [normal(*shape, dtype=torch.float16, seed=seed) / 2 for seed, shape in enumerate(((8, 8), (8, 8), (8,)))]
    ours, theirs = OPERATORS[operator]
    exact = TRANSFORMS[transform](theirs, [x.double() for x in args])
    for got, wanted in zip(TRANSFORMS[transform](ours, args), exact, strict=True):
        assert error(got, wanted) < 0.01


@tilec.jit
def double(X):
    X: T.Tensor((8, 32), "float16")
    Y = T.empty((8, 32), "float16")
    with T.Kernel(1):
        for i, j in T.Parallel(8, 32):
            Y[i, j] = 2 * X[i, j]
    return Y


DOUBLE = ops.custom_op("transforms_test::double", double, lambda d_out: 2 * d_out)
ONE = torch.ones(1, 1, device=DEVICE)
REVERSE_ONLY = {
    "custom": DOUBLE,
    "custom by name": torch.ops.transforms_test.double,
    "attention": lambda x: ops.attention(x, x, x),
    "attention's bias": lambda x: ops.attention(*[x.detach()] * 3, score_mod=lambda s, n, h, i, j: s + x[i, j]),
    "decode": lambda x: ops.decode_attention(x[None], *[x.detach()[None, :, None]] * 2, 0 * ONE.int(), ONE[0].int()),
    "scaled": lambda x: ops.scaled_matmul(*[x.detach()[:, :8].to(torch.float8_e5m2)] * 2, ONE, ONE, x[0, :8]),
}


@pytest.mark.parametrize("name", REVERSE_ONLY)
def test_forward_mode_is_refused_where_there_is_none(name):
    x = normal(8, 32, dtype=torch.float16)
    for transform in (forward_mode, TRANSFORMS["jvp"]):
        with pytest.raises(tilec.TilecError, match="no forward-mode derivative"):
            transform(REVERSE_ONLY[name], [x])


def test_a_custom_op_runs_beside_tangents_and_under_vmap():
    x = normal(2, 8, 32, dtype=torch.float16)
    assert torch.equal(jvp(lambda y: y * DOUBLE(x[0]), (x[0],), (x[1],))[1], x[1] * (2 * x[0]))
    assert torch.equal(vmap(DOUBLE)(x), 2 * x)
    with pytest.raises(RuntimeError, match="setup_context"):
        grad(loss_of(DOUBLE))(x[0])


@tilec.jit
def accumulate(X, Total):
    X: T.Tensor((8,), "float32")
    Total: T.Tensor((8,), "float32")
    with T.Kernel(1):
        for i in T.Parallel(8):
            Total[i] = 2 * X[i] + 3 * Total[i]


ACCUMULATE = ops.custom_op("transforms_test::accumulate", accumulate)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("learner", ["read", "written"])
def test_no_gradient_passes_a_custom_ops_write_unnoticed(learner, is_compiled):
    def step(x):
        total = x * 1 if learner == "written" else torch.ones_like(x)
        ACCUMULATE(x if learner == "read" else x.detach(), total)
        return (total + x).sum()

    x = torch.ones(8, device=DEVICE, requires_grad=True)
    step = torch.compile(step, backend="aot_eager", fullgraph=True) if is_compiled else step
    with torch.no_grad():
        assert step(x).item() == 48
    with pytest.raises(RuntimeError, match="no derivative"):
        step(x).backward()
