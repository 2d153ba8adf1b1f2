import copy

import pytest
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilec
from tests.ops.support import DEVICE, error, normal, torch
from tests.ops.test_matmul import compare
from tests.ops.test_quantized_matmul import TARGETS, drawn
from tests.ops.test_random_products import FIRST_SEED, Draw
from tests.ops.test_transforms import TRANSFORMS
from tilec import ops
from tilec.ops import grouped_matmul_api, operands, shortcuts
from tilec.ops.kernels.experts import gated_rows
from tilec.ops.kernels.product import Product
from tilec.ops.recording import record
from tilec.ops.scripted_gradients import DifferentiableCall

F = torch.nn.functional
sweep = pytest.mark.sweep


def plain_experts(x, chosen, weights, gate_up, down, activation=F.silu):
    """One expert after another."""
    out = x.new_zeros((*x.shape[:-1], down.shape[1]))
    for expert in range(down.shape[0]):
        *token, choice = torch.where(chosen == expert)
        gate, up = F.linear(x[*token], gate_up[expert]).chunk(2, -1)
        term = F.linear(activation(gate) * up, down[expert]) * weights[*token, choice, None]
        out = out.index_put(token, term.to(x.dtype), accumulate=True)
    return out


def layer(tokens=(2, 11), count=5, width=64, inner=32, dtype=torch.bfloat16, grad=True):
    """The choices, some of which repeat or name no expert, and the four tensors that learn. Expert 1 has no token."""
    chosen = torch.randint(-1, count + 1, (*tokens, 2), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    shapes = (*tokens, width), (*tokens, 2), (count, 2 * inner, width), (count, width, inner)
    tensors = (normal(*shape, dtype=dtype) / (1 + 7 * (n > 1)) for n, shape in enumerate(shapes))
    return torch.where(chosen == 1, 0, chosen), [tensor.requires_grad_(grad) for tensor in tensors]


def both(chosen, *rest):
    return [lambda x, w, a, b, f=f: f(x, chosen, w, a, b, *rest) for f in (ops.experts, plain_experts)]


@pytest.mark.parametrize("is_scripted", [False, True])
def test_the_layer_and_its_gradients(is_scripted, monkeypatch):
    if is_scripted:  # as on a GPU, where the host does not read the offsets
        monkeypatch.setattr(grouped_matmul_api, "require_ends", lambda *_: None)
    chosen, tensors = layer()
    ops.warm_up(lambda: torch.autograd.grad(both(chosen)[0](*tensors).sum(), tensors))
    monkeypatch.setattr("tilec.runtime.variants.build", None)
    compare(*both(chosen), *tensors)
    assert any(isinstance(each, DifferentiableCall) for each in shortcuts._known.values()) or not is_scripted


@sweep
@pytest.mark.parametrize("target", TARGETS)
def test_long_groups_on_every_target(on_target):
    chosen, tensors = layer((330,), 3, 136, 264)
    compare(*both(chosen), *tensors)


@sweep
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 8))
def test_random_layers(seed, monkeypatch):
    """Odd sizes and strides, in poisoned memory. Some seeds take the kernels for huge tensors."""
    if seed % 4 == 3:
        monkeypatch.setattr(operands, "MAX_GRID", (0, 0, 0))
    for call in range(2):
        draw = Draw(seed, call, 90)
        (tokens, width, inner), count, choices = draw.sizes(3), draw.call.randint(1, 6), draw.kind.randint(1, 3)
        activation = draw.kind.choice([F.silu, torch.relu, lambda x: x.clamp(-1, 3)])
        chosen = torch.randint(-1, count + 1, (choices, tokens), generator=draw.generator).to(DEVICE).T
        chosen[0, 0] = 0
        shapes = (tokens, width), (tokens, choices), (count, 2 * inner, width), (count, width, inner)
        dtypes = draw.dtype, draw.kind.choice([draw.dtype, torch.float32]), draw.dtype, draw.dtype
        tensors = [
            draw.tensor(*x, exponent=-1, dtype=t, is_spoilable=False) for x, t in zip(shapes, dtypes, strict=True)
        ]
        compare(*both(chosen.int() if seed % 2 else chosen, activation), *(x.requires_grad_() for x in tensors))


def test_nan_reaches_only_what_depends_on_it():
    """It is in a token that chooses no expert, in that token's weights, and in an expert without tokens."""
    chosen, tensors = layer()
    chosen[0, 0] = torch.tensor([-(2**40), 2**32])
    with torch.no_grad():
        tensors[0][0, 0] = tensors[1][0, 0] = tensors[2][1] = tensors[3][1] = torch.nan
    compare(*both(chosen), *tensors)


def test_no_tokens():
    chosen, tensors = layer((0,))
    out = ops.experts(tensors[0], chosen, *tensors[1:])
    assert out.shape == (0, 64) and not torch.autograd.grad(out.sum(), tensors[2])[0].any()


@pytest.mark.slow
def test_compiled_checkpointed_and_counted():
    chosen, tensors = layer()
    ours, _ = both(chosen)
    with FlopCounterMode(display=False) as counter:
        gradients = torch.autograd.grad(ours(*tensors).sum(), tensors)
    assert counter.get_total_flops() == 3 * chosen.numel() * 2 * 3 * 64 * 32
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for out in (compiled(*tensors), checkpoint(ours, *tensors, use_reentrant=False)):
        assert all(map(torch.equal, torch.autograd.grad(out.sum(), tensors), gradients))


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["grad of grad", *(pytest.param(x, marks=sweep) for x in ("jvp", "grad"))])
def test_other_derivatives(transform):
    chosen, (x, weights, gate_up, down) = layer(grad=False)
    ours, theirs = (lambda x, w, a, f=f: f(x, w, a, down.to(x.dtype)) for f in both(chosen, torch.tanh))
    exact = TRANSFORMS[transform](theirs, [x.double(), weights.double(), gate_up.double()])
    for got, wanted in zip(TRANSFORMS[transform](ours, [x, weights, gate_up]), exact, strict=True):
        assert error(got, wanted) < 0.02


@sweep
def test_packed_experts_and_an_activation_that_learns():
    (chosen, (x, weights, *_)), slope = layer(), normal(1, grad=True)
    (gate_up, first), (down, second) = drawn("int4", 5, 64, 64, group=32), drawn("mxfp4", 5, 64, 32, group=32)
    compare(
        lambda x, w, s: ops.experts(x, chosen, w, gate_up, down, lambda v: F.silu(v * s[0])),
        lambda x, w, s: plain_experts(x, chosen, w, first.to(x.dtype), second.to(x.dtype), lambda v: F.silu(v * s[0])),
        x, weights, slope,
    )  # fmt: skip


def test_three_ragged_results_share_the_warps_buffers():
    program = gated_rows(Product(epilogue=record(F.silu, 1, 0, []), keeps=True))
    remarks = tilec.compile(program, target="sm_90a").remarks
    assert {remark.verdict for remark in remarks if remark.topic in ("warp_stores", "producer_gathers")} == {"applied"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({0: normal(2, 11, 32)}, "gate_up must be"),
        ({0: normal(22, 64)}, "for tokens of"),
        ({0: normal(2, 11, 64).float()}, "`x` is torch.float32"),
        ({1: normal(2, 11, 2)}, "int32 or int64"),
        ({2: normal(2, 11, 2).double()}, "weights must be"),
        ({4: normal(64, 32)}, "down must be"),
    ],
)
def test_a_wrong_call_is_told_why(change, words):
    chosen, (x, *others) = layer()
    with pytest.raises(tilec.ArgumentError, match=words):
        ops.experts(*(change.get(n, usual) for n, usual in enumerate((x, chosen, *others))))


def tiny_model(family, **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, head_dim=32, num_experts_per_tok=2, initializer_range=0.1, **settings,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=ops.register_with_transformers()
    )
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3Moe", {"num_experts": 4, "moe_intermediate_size": 32}),
        pytest.param("GptOss", {"num_local_experts": 4}, marks=sweep),  # biases, and interleaved weights
    ],
)
def test_a_model_of_transformers_agrees_with_eager(family, settings):
    """With one layer, both choose the same experts."""
    tokens = torch.randint(64, (2, 11), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ours = tiny_model(family, **settings)
    assert ours.config._experts_implementation == "tilec"
    eager = copy.deepcopy(ours)
    eager.set_experts_implementation("eager")

    def outcome(model):
        out = model(tokens, labels=tokens)
        return out.logits, *torch.autograd.grad(out.loss, [*model.parameters()])

    for got, wanted in zip(outcome(ours), outcome(eager), strict=True):
        assert error(got, wanted.double()) < 0.03


def test_transformers_is_refused_what_it_cannot_have():
    module, (chosen, (x, weights, *_)) = tiny_model("Qwen3Moe", num_experts=5, moe_intermediate_size=32), layer()
    with pytest.raises(tilec.ArgumentError, match="got more"):
        module.model.layers[0].mlp.experts(x, chosen, weights, scale=2.0)
    with pytest.raises(tilec.ArgumentError, match="has an experts implementation"):
        ops.register_with_transformers("grouped_mm")
