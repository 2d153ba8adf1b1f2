import itertools

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, error, normal, torch
from tilec import ops
from tilec.ops import matmul_blocks, matmul_op
from tilec.ops.blocks import Family, dry_run, target_for
from tilec.ops.kernels.gated_matmul import gated_matmul
from tilec.ops.kernels.keeping import keeps_float32
from tilec.ops.kernels.matmul import matmul
from tilec.ops.kernels.product import Product
from tilec.ops.recording import record
from tilec.runtime.targets import parse_target

F = torch.nn.functional
Block = matmul_blocks.Block


@pytest.fixture
def one_block(monkeypatch):
    """Holds the operators to a block shape, which also spares the test the cost model's time."""

    def hold(block=Block(64, 64)):  # noqa: B008
        plain = Family(matmul, lambda target, _: [matmul_blocks.matmul_config(block, target)])
        half = {"block_N": block.columns // 2}
        gated = Family(gated_matmul, lambda target, _: [matmul_blocks.config_of(block, target) | half])
        monkeypatch.setattr(matmul_op, "MATMUL", lambda rows: plain)
        monkeypatch.setattr(matmul_op, "GATED", lambda rows: gated)

    hold()
    return hold


def laid_out(tensor, is_transposed):
    return tensor.mT.contiguous().mT if is_transposed else tensor


def compare(ours, theirs, *tensors):
    """The result and every gradient are within twice the error of torch's own, in the same types."""

    def outcome(function, inputs):
        out = function(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        gradient = normal(*out.shape, dtype=tensors[0].dtype, seed=9).to(out.dtype)
        return out, *(torch.autograd.grad(out, wanted, gradient) if wanted else ())

    exact = outcome(theirs, [x.detach().double().requires_grad_(x.requires_grad) for x in tensors])
    for got, peer, wanted in zip(outcome(ours, tensors), outcome(theirs, tensors), exact, strict=True):
        assert got.dtype == peer.dtype
        assert error(got, wanted) <= 2 * max(error(peer, wanted), torch.finfo(tensors[0].dtype).eps / 8)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_every_target_multiplies_with_the_models_choice(on_target):
    compare(ops.matmul, torch.matmul, normal(5, 264), normal(72, 264).T)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("layouts", [*itertools.product((False, True), repeat=2)], ids=str)
def test_every_block_shape_in_every_layout(on_target, one_block, target, layouts):
    product = Product(a_is_km=layouts[0], b_is_nk=layouts[1])
    tables = (matmul_blocks.blocks_for(most, parse_target(target), product) for most in matmul_blocks.MATMUL_ROWS)
    for block in dict.fromkeys(itertools.chain(*tables, matmul_blocks._DEEP)):
        one_block(block)
        a, b = normal(block.rows + 8, 328), normal(328, block.columns + 24)
        compare(ops.matmul, torch.matmul, *map(laid_out, (a, b), layouts))


def test_a_linear_layer_and_its_gradients_for_any_number_of_tokens(one_block, monkeypatch):
    weight, bias = normal(72, 136, dtype=torch.float16, grad=True), normal(72, dtype=torch.float16, grad=True)
    for tokens in ((2, 35), (1,), (131,)):
        x = normal(*tokens, 136, dtype=torch.float16, grad=True)
        compare(lambda x, w, bias: ops.matmul(x, w.T, bias), F.linear, x, weight, bias)
        monkeypatch.setattr("tilec.runtime.variants.build", None)
    assert torch.autograd.grad(out := ops.matmul(x, weight.T, bias), weight, out.detach())[0].is_contiguous()


def test_shapes_broadcast_as_in_torch(one_block):
    pairs = [
        ((3, 8, 40), (3, 40, 16)), ((2, 1, 8, 40), (3, 40, 16)), ((24, 40), (2, 40, 16)), ((2, 24, 40), (1, 1, 40, 16)),
        ((40,), (2, 40, 16)), ((40,), (40, 16)), ((2, 24, 40), (40,)), ((40,), (40,)), ((0, 40), (40, 16)),
        ((0, 24, 40), (0, 40, 16)), ((24, 0), (0, 16)),
    ]  # fmt: skip
    for left, right in pairs:
        a, b = normal(*left), normal(*right, seed=1)
        assert_near(ops.matmul(a, b), a.double() @ b.double())


def test_odd_sizes_and_strides(one_block):
    wide = normal(70, 150)
    for a, b in ((wide[:, 1:38], wide[:37, 3:22]), (wide[:, :74:2], wide[:1, :19].expand(37, 19))):
        compare(ops.matmul, torch.matmul, a, b)


def test_a_bias_broadcasts_and_has_its_gradient(one_block):
    a, b = normal(2, 24, 40), normal(2, 40, 16)
    for shape in ((2, 24, 16), (24, 1), (2, 1, 16)):
        compare(ops.matmul, lambda a, b, bias: a @ b + bias, a, b, normal(*shape, grad=True))


@pytest.mark.parametrize("block", [Block(64, 64), Block(16, 64, parts=4)], ids=["whole", "split"])
def test_an_epilogue_reads_and_teaches_captured_tensors(one_block, block):
    one_block(block)

    def epilogue(gains, table):
        return lambda x, i, j: torch.where(j <= i + 20, F.gelu(x * 0.1) * gains[j], table[i % 3])

    def theirs(a, b, bias, *captured):
        i, j = torch.arange(37, device=DEVICE)[:, None], torch.arange(72, device=DEVICE)
        return epilogue(*captured)(a @ b + bias, i, j)

    learns = block.parts == 1
    vectors = (normal(length, seed=seed, grad=learns) for seed, length in enumerate((72, 72, 3)))
    tensors = normal(2, 37, 200, grad=learns), normal(72, 200).T, *vectors
    compare(lambda a, b, bias, *captured: ops.matmul(a, b, bias, epilogue(*captured)), theirs, *tensors)


@pytest.mark.sweep
@pytest.mark.parametrize("epilogue", [F.gelu, lambda x: x.clamp(max=1000) + x.sin()], ids=["gelu", "other"])
def test_the_gradient_does_not_feel_the_rounding_of_what_is_kept(one_block, epilogue):
    a, b = torch.ones(2, 8, 8, dtype=torch.float16, device=DEVICE)
    bias = torch.tensor([-1e5, 992.1, 991.9, 3000.7, 0, -9, -8, 5], device=DEVICE, requires_grad=True)
    ours, theirs = ops.matmul(a, b, bias, lambda x, i, j: epilogue(x)), epilogue(a.float() @ b.float() + bias)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), bias) for out in (ours, theirs)), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("epilogue", "needs_float32"),
    [
        (lambda x, j: x * x.sigmoid() + j, ()),
        (lambda x, j: F.gelu(x) * j, ()),
        (lambda x, j: 0.5 * x * (1 + torch.erf(x / 2**0.5)), ("float16",)),
        (lambda x, j: F.leaky_relu(x), ("float16",)),
        *[
            (function, ("float16", "bfloat16"))
            for function in (
                lambda x, j: F.relu(x - j),
                lambda x, j: torch.where(x > 3, x, 0),
                lambda x, j: (x - 1000) * j,
                lambda x, j: torch.tanh(j / x),
                lambda x, j: x.abs(),
            )
        ],
    ],
)
def test_sixteen_bits_are_kept_only_where_they_do(epilogue, needs_float32):
    text = record(epilogue, 1, 1, [])
    assert tuple(dtype for dtype in ("float16", "bfloat16") if keeps_float32(text, dtype)) == needs_float32


def test_a_thin_product_is_split_and_gives_the_same_bits_in_any_order():
    a, b = normal(8, 32768), normal(64, 32768).T
    work, target = {"M": 8, "N": 64, "K": 32768}, target_for(a.device)
    sizes = work | {"a_pitch": 32768, "b_pitch": 32768, "a_stride": 0, "b_stride": 0}
    candidates = matmul_op.MATMUL(8).candidates((Product(),), target)
    best = min(candidates, key=lambda each: each.model.estimate(**sizes).ms)
    assert best.config["parts"] > 1
    kernel = tilec.compile(best.program, target=target, pass_configs=best.config["pass_configs"])
    operands, outs = (a[None, :, :2048].cpu(), b.T[None, :, :2048].cpu(), None), []
    for seed in range(2):
        outs.append(torch.full((1, 8, 64), torch.nan, dtype=a.dtype))
        kernel.simulate(*operands, outs[-1], None, 8, order="random", seed=seed)
    assert torch.equal(*outs)
    assert_near(outs[0], operands[0].double() @ operands[1].double().mT)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_few_tiles_with_a_long_k_are_split_more_finely(on_target):
    a, b, bias, calls = normal(4104, 20).T, normal(4104, 40), normal(40), []
    with dry_run(calls.append):
        ops.matmul(a, b, bias)
    assert calls[0].family._choose(*calls[0][1:]).config["parts"] > 4
    compare(ops.matmul, lambda a, b, bias: a @ b + bias, a, b, bias)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("layouts", [(False, True), (True, False)], ids=str)
def test_every_gated_block_shape(on_target, target, layouts, monkeypatch):
    settings = parse_target(target), Product()
    configs = [config for rows in matmul_blocks.GATED_ROWS for config in matmul_blocks.gated_configs(rows, *settings)]
    for config in {str(config): config for config in configs}.values():
        monkeypatch.setattr(matmul_op, "GATED", lambda rows, only=config: Family(gated_matmul, lambda *_: [only]))
        a, gate, up = normal(config["block_M"] + 8, 328) / 16, *normal(2, 328, config["block_N"] + 24)
        operands = laid_out(a, layouts[0]), laid_out(gate, layouts[1]), laid_out(up, layouts[1])
        compare(ops.gated_matmul, lambda a, gate, up: F.silu(a @ gate) * (a @ up), *operands)


@pytest.mark.parametrize("target", ["sm_80", "sm_100a", "sm_120a"])
def test_gated_matmul_on_other_targets(on_target, one_block):
    tensors = normal(70, 136) / 8, normal(136, 40), normal(136, 40, seed=1)
    compare(ops.gated_matmul, lambda a, gate, up: F.silu(a @ gate) * (a @ up), *tensors)


def test_gated_matmul_and_its_gradients(one_block):
    a, weights = (normal(2, 35, 136) / 8).requires_grad_(), normal(2, 40, 136, grad=True)
    compare(lambda a, w: ops.gated_matmul(a, *w.mT), lambda a, w: F.silu(a @ w[0].T) * (a @ w[1].T), a, weights)
    with torch.no_grad():  # another activation, and weights in two layouts
        gate, up = weights[0].T.detach(), weights[1].T.contiguous()
        compare(lambda *x: ops.gated_matmul(*x, F.relu), lambda a, g, u: F.relu(a @ g) * (a @ u), a.detach(), gate, up)


def test_compiled_under_autocast_with_a_symbolic_number_of_tokens(one_block):
    weight, bias, gains = (normal(*shape, dtype=torch.float32, grad=True) for shape in ((2, 40, 40), (40,), (40, 1)))

    def layer(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = ops.gated_matmul(x, weight[0].T, weight[1].T)
            return ops.matmul(hidden, weight[0].T, bias, lambda value, i, j: value * gains[j, 0])

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (24, 9):
        x = normal(tokens, 40, dtype=torch.float32, grad=True)
        with torch.compiler.set_stance("default" if tokens == 24 else "fail_on_recompile"):
            outs = compiled(x), layer(x)
        assert outs[0].dtype == torch.bfloat16 and torch.equal(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (x, weight, bias, gains)) for out in outs))


@pytest.mark.slow
def test_the_custom_ops_pass_opcheck(one_block):
    a, b, bias = normal(1, 24, 40, grad=True), normal(1, 40, 16, grad=True), normal(16, grad=True)
    square = record(lambda x: x * x, 1, 0, [])
    torch.library.opcheck(matmul_op.forward, (a, b, bias, [], square, 24, True, False))
    torch.library.opcheck(matmul_op.gated, (a, b, normal(1, 40, 16, seed=1, grad=True), [], square, True, False))


def test_a_sum_in_no_fixed_order_is_refused_when_that_is_asked(one_block):
    gains = normal(16, grad=True)
    out = ops.matmul(normal(8, 16), normal(16, 16), None, lambda x, i, j: x * gains[j], deterministic=True)
    with pytest.raises(tilec.ArgumentError, match="no fixed order"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a, b: ops.matmul(a.float(), b), "`a` is torch.float32"),
        (lambda a, b: ops.matmul(a, b.T), "rows of 16 elements cannot be multiplied by columns of 24"),
        (lambda a, b: ops.matmul(a.expand(2, 8, 16), b.expand(3, 16, 24)), "do not broadcast"),
        (lambda a, b: ops.matmul(a, b, a[0]), "broadcasts to the result"),
        (lambda a, b: ops.matmul(a, b, a[0, :1].to("meta")), "one device"),
        (lambda a, b: ops.gated_matmul(a, b, b[:, :8]), "one shape"),
    ],
)
def test_a_wrong_call_is_told_why(call, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        call(normal(8, 16), normal(16, 24))


@pytest.mark.parametrize("by_columns", [False, True])
def test_the_gradient_of_a_matrix_that_serves_a_batch_is_rounded_once(by_columns, one_block):
    """Each matrix of the batch adds a term that overflows float16, and the terms cancel."""
    a, b = (torch.randint(-2, 3, shape, device=DEVICE).half() for shape in ((8, 16), (3, 16, 24)))
    b[1], b[2] = 6e4, -6e4
    a, b = ((x.mT.contiguous().mT if by_columns else x).requires_grad_() for x in (a, b))

    def derivatives(product, a, b):
        out = product(a, b)
        d_a, d_b = torch.autograd.grad(out, (a, b), torch.ones_like(out), create_graph=True)
        return out[0], d_a, d_b, *torch.autograd.grad(d_a.sum() + d_b.sum(), (a, b))

    for got, wanted in zip(
        derivatives(ops.matmul, a, b), derivatives(torch.matmul, a.double(), b.double()), strict=True
    ):
        assert torch.equal(got.double(), wanted)
