"""The ready attention inside PyTorch's machinery, and inside models of transformers."""

import contextlib
import copy
import runpy

import pytest

from tests.ops.support import DEVICE, assert_near, error, normal, torch
from tests.ops.test_attention import exact, tensors
from tilec import ops

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def models(kind="Llama", layers=1, **settings):
    """One model with tilec's attention, and a copy with torch's."""
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(vocab_size=64, num_hidden_layers=layers, **SIZES, **settings)
    torch.manual_seed(0)
    theirs = getattr(transformers, f"{kind}ForCausalLM")(config).to(DEVICE)
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation(ops.register_with_transformers())
    theirs.set_attn_implementation("sdpa" if kind == "Llama" else "eager")
    return ours, theirs


def logits_and_gradients(model, tokens, mask, is_mixed=True):
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=is_mixed):
        result = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
    result.loss.backward()
    attending = (p.grad.clone() for name, p in model.named_parameters() if "self_attn" in name and p.dim() == 2)
    return [result.logits[mask.bool()].detach(), *attending]


@pytest.mark.parametrize(
    ("kind", "padding", "settings"),
    [
        ("Llama", 0, {}),
        pytest.param("Llama", 5, {}, marks=pytest.mark.sweep),
        pytest.param("Gemma2", 0, {"sliding_window": 9, "attn_logit_softcapping": 0.05}, marks=pytest.mark.sweep),
    ],
)
def test_a_model_has_the_same_logits_and_gradients(kind, padding, settings, monkeypatch):
    ours, theirs = models(kind, **settings)
    tokens = torch.randint(64, (2, 40), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    mask = torch.ones_like(tokens)
    mask[0, 40 - padding :] = 0
    in_float32, with_torchs = (logits_and_gradients(theirs, tokens, mask, is_mixed) for is_mixed in (False, True))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    for result, rival, wanted in zip(logits_and_gradients(ours, tokens, mask), with_torchs, in_float32, strict=True):
        assert error(result, wanted.double()) < 1.5 * error(rival, wanted.double())


@pytest.mark.sweep
@pytest.mark.parametrize(("padding", "cache"), [(0, "dynamic"), (4, "dynamic"), (0, "static")])
def test_generation_from_a_cache_gives_the_same_logits(padding, cache):
    tokens = torch.randint(3, 64, (2, 11), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, theirs = (
        model.half().generate(tokens, attention_mask=mask, cache_implementation=cache, **settings).logits
        for model in models(initializer_range=0.1)
    )
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0)


@pytest.mark.gpu
def test_a_llama_trains_to_the_same_loss():
    """It learns to repeat 16 random tokens, which only attention can do."""
    losses = []
    for model in models(layers=2):
        optimiser, generator = torch.optim.AdamW(model.parameters(), 1e-3), torch.Generator().manual_seed(0)
        history = []
        for _ in range(200):
            tokens = torch.randint(64, (64, 16), generator=generator).repeat(1, 8).cuda()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            history.append(loss.detach())
        losses.append((history[0].item(), torch.stack(history[-20:]).mean().item()))
    (first, ours), (_, theirs) = losses
    print(f"loss from {first:.3f} to {ours:.3f}; with torch's attention to {theirs:.3f}")
    assert ours < first / 4 and abs(ours - theirs) < 0.05 * theirs


def test_it_compiles_into_one_graph_with_its_functions_and_gradients():
    def layer(q, k, v, slopes, attend):
        return attend(q * 2, k, v, is_causal=True, score_mod=lambda s, n, h, i, j: s + slopes[h, 0] * (j - i))

    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    for seed, queries in enumerate((20, 33)):
        inputs = [x.detach().requires_grad_() for x in tensors(heads=1, queries=queries)]
        slopes = normal(1, 2, dtype=torch.float32, seed=seed) / 10
        wide = [x.detach().double().requires_grad_() for x in inputs]
        out, wanted = compiled(*inputs, slopes, ops.attention), layer(*wide, slopes, exact)[0]
        assert_near(out, wanted)
        assert_near(
            torch.autograd.grad(out.square().sum(), inputs[1])[0],
            torch.autograd.grad(wanted.square().sum(), wide[1])[0],
            6,
        )


@pytest.mark.gpu
def test_a_cuda_graph_replays_forward_and_backward_on_new_values():
    def step():
        out = ops.attention(*inputs, is_causal=True, deterministic=True)
        return out, *torch.autograd.grad(out, inputs, out)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs = [x.detach().requires_grad_() for x in tensors(batch=8, heads=8, queries=1000)]
        step()
        with torch.cuda.graph(graph, stream=stream):
            replayed = step()
        inputs[0].detach().mul_(2)
        graph.replay()
        assert all(map(torch.equal, replayed, step()))


@pytest.mark.parametrize(
    ("version", "is_refused"), [("2.7.1+cu126", True), ("2.8.0a0+5228986", False), ("2.10.0", False)]
)
def test_an_old_torch_is_named(version, is_refused, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(ImportError, match=r"2\.8 or later.*2\.7\.1") if is_refused else contextlib.nullcontext():
        runpy.run_path(ops.__file__)
