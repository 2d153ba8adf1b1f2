"""`attn_implementation="tilec"` means what a model's eager attention means, or says what it cannot do."""

import copy
import io
from unittest import mock

import pytest

import tilec
from tests.ops.support import DEVICE, error, normal, torch
from tilec import ops
from tilec.ops import hugging_face, model_masks

transformers = pytest.importorskip("transformers")
from transformers import masking_utils  # noqa: E402

from tests.ops import families  # noqa: E402

pytestmark = pytest.mark.slow

# Encoders whose layers do not say so, decoders whose layers deny it, windows with soft caps, sinks, position biases,
# selected keys, and models that use the mask in their own code.
QUICK = ["Splinter", "PegasusX", "Gemma2", "GptOss", "T5", "DeepseekV32", "Doge", "Bloom", "GPT2", "CLIP", "Inkling2"]
TOKENS = torch.randint(20, 100, (2, 12), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(12) < torch.tensor([[8], [12]])).long()


@pytest.mark.slow
@pytest.mark.parametrize("family", QUICK)
def test_a_family_agrees_with_eager(family):
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this transformers has no {family}")
    outcome = families.outcome_of(families.class_names()[getattr(transformers, f"{family}Config").model_type][-1])
    assert outcome.verdict == ("own attention" if family == "Bloom" else "agrees"), outcome.details
    assert {"unpadded", "padded", "padded left"} <= outcome.details.keys()


@pytest.mark.sweep
@pytest.mark.parametrize("shard", range(24))
def test_no_family_differs_from_eager(shard):
    outcomes = {name: families.outcome_of(name) for name in families.all_names()[shard::24]}
    assert {name: each.details for name, each in outcomes.items() if each.verdict == "WRONG"} == {}
    assert any(each.verdict == "agrees" for each in outcomes.values())


@pytest.fixture
def plain(monkeypatch):
    """Puts the plain statement in the kernel's place, and records the calls."""
    monkeypatch.setattr(hugging_face, "attention", spy := mock.Mock(side_effect=families.plain_attention))
    return spy


def pair(name="LlamaForCausalLM"):
    """With tilec's attention, and with eager."""
    config, theirs, _ = families.tiny(kind := getattr(transformers, name))
    return families.build(kind, config, ops.register_with_transformers()), theirs


@pytest.mark.parametrize(
    "mask", [None, torch.ones_like(RIGHT), RIGHT, RIGHT.flip(1)], ids=["none", "ones", "right", "left"]
)
@pytest.mark.parametrize(("name", "window"), [("LlamaForCausalLM", None), ("MistralForCausalLM", 6)])
def test_a_causal_model_reaches_the_causal_kernel_and_makes_no_dense_mask(plain, monkeypatch, mask, name, window):
    ours, _ = pair(name)
    monkeypatch.setattr(model_masks.LazyMask, "dense", None)
    monkeypatch.setattr(masking_utils, "sdpa_mask", None)
    ours(TOKENS, attention_mask=mask)
    *_, given, _, is_causal = plain.call_args.args
    assert plain.call_args.kwargs["window"] == window
    assert is_causal and (given is None if mask is None or mask.all() else given.shape == (2, 1, 1, 12))


def test_an_encoders_padding_is_a_bool_for_each_key(plain):
    pair("BertModel")[0](TOKENS, attention_mask=RIGHT)
    assert plain.call_args.args[3].equal(RIGHT[:, None, None] > 0)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM"])
def test_continuous_batching_attends_as_eager_does(monkeypatch, name):
    """The kernel's result is held to that of transformers' own function, call by call."""
    interface, errors = transformers.AttentionInterface, []
    theirs = interface._global_mapping["paged|eager"]
    monkeypatch.setitem(interface._global_mapping, "paged|eager", theirs)
    ops.register_with_transformers(continuous_batching=True)
    ours = interface._global_mapping["paged|eager"]

    def both(*args, **keywords):
        (out, _), (wanted, _) = ours(*args, **keywords), theirs(*args, **keywords)
        used = slice(keywords.get("cu_seq_lens_q", [None])[-1])
        errors.append(error(out[:, used], wanted[:, used].double()))
        return out, None

    interface.register("paged|eager", both)
    model = pair(name)[1].to(DEVICE, torch.float16)
    model.set_attn_implementation("paged|eager")
    settings = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, use_cuda_graph=False)
    generation = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    prompts = [TOKENS[0].tolist(), TOKENS[1, :7].tolist()]
    results = model.generate_batch(prompts, generation, settings, progress_bar=False)
    assert [len(each.generated_tokens) for each in results.values()] == [3, 3]
    assert errors and max(errors) < 0.01


@pytest.mark.parametrize(
    ("dtype", "is_dense"),
    [(torch.float16, True), pytest.param(torch.bfloat16, True, marks=pytest.mark.sweep),
     pytest.param(torch.float16, False, marks=pytest.mark.sweep)],
)  # fmt: skip
def test_the_kernel_gives_eagers_result_even_in_padding(dtype, is_dense):
    inputs = {"input_ids": TOKENS.to(DEVICE), "attention_mask": RIGHT.flip(1).to(DEVICE)}
    if is_dense:
        transformers.AttentionMaskInterface.register("tilec_dense", masking_utils.eager_mask)
        transformers.AttentionInterface.register("tilec_dense", hugging_face._attend)
    models = pair()
    models[0].set_attn_implementation("tilec_dense" if is_dense else "tilec")
    ours, theirs = (model.to(DEVICE, dtype)(**inputs).logits for model in models)
    torch.testing.assert_close(ours, theirs, atol=8 * torch.finfo(dtype).eps * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GptOssForCausalLM", "Inkling2ForConditionalGeneration"])
@pytest.mark.parametrize("mask", [None, RIGHT, RIGHT.flip(1)], ids=["none", "right", "left"])
@pytest.mark.parametrize("poisoned_outputs", [None])  # no kernel runs, and a checkpoint's leaf cannot be filled
def test_gradients_are_eagers_with_checkpoints_too(plain, name, mask):
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    gradients = []
    for model in pair(name):
        model.train().gradient_checkpointing_enable()
        model(TOKENS, attention_mask=mask, labels=TOKENS).loss.backward()
        gradients.append({name: x.grad for name, x in model.named_parameters() if x.grad is not None})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("is_whole", "padding"), [(True, None), (False, RIGHT)], ids=["whole", "layers"])
def test_a_model_or_its_layers_compile_without_a_break(monkeypatch, is_whole, padding):
    def causal_only(query, key, value, mask, dropout, is_causal, **keywords):
        # In some releases of torch, compiling cannot be told from exporting.
        assert is_causal or padding is not None or torch.compiler.is_exporting()
        return families.plain_attention(query, key, value, mask, dropout, is_causal, **keywords)

    monkeypatch.setattr(hugging_face, "attention", causal_only)
    ours, theirs = pair()
    torch.compiler.reset()
    for module in [ours] if is_whole else ours.model.layers:
        module.compile(fullgraph=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(
            *(x(TOKENS, attention_mask=padding, use_cache=is_whole).logits for x in (ours, theirs))
        )


@pytest.mark.sweep
@pytest.mark.parametrize("mask", [None, RIGHT.flip(1)], ids=["none", "left"])
def test_the_kernel_compiles_into_a_models_graph(mask):
    ours, theirs = (model.to(DEVICE, torch.float16) for model in pair())
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    inputs = {"input_ids": TOKENS.to(DEVICE), "attention_mask": None if mask is None else mask.to(DEVICE)}
    with torch.no_grad():
        torch.testing.assert_close(ours(**inputs).logits, theirs(**inputs).logits, atol=0.03, rtol=0)


def test_a_decoder_may_be_told_to_see_everything(plain):
    torch.testing.assert_close(*(model(TOKENS, is_causal=False).logits for model in pair()))


def test_kept_queries_lie_on_the_last_keys(plain):
    """A model that keeps the last queries alone slices its mask."""
    q, k, v = (normal(2, 2, 12, 16, dtype=torch.float32, seed=seed).cpu() for seed in range(3))
    out, _ = hugging_face._attend(torch.nn.Module(), q[:, :, -4:], k, v, make_masks()[0][:, :, -4:])
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, -4:]
    torch.testing.assert_close(out.transpose(1, 2), wanted)


def test_selected_keys_count_where_the_mask_does_not_hold_them(plain):
    q, k, v = (normal(2, 2, 12, 16, dtype=torch.float32, seed=seed).cpu() for seed in range(3))
    indices = torch.stack([torch.arange(12), torch.arange(12) + 1, torch.full((12,), -1)], -1).expand(2, -1, -1)
    out, _ = hugging_face._attend(torch.nn.Module(), q, k, v, make_masks()[0], indices=indices)
    torch.testing.assert_close(out.transpose(1, 2), v)  # the next key is in the future


def make_masks(**changes):
    request = {"batch_size": 2, "q_length": 12, "kv_length": 12, "allow_is_causal_skip": True} | changes
    return model_masks.make_mask(**request), masking_utils.eager_mask(**request)


def saved(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attention_mask": RIGHT.bool()},
        {"attention_mask": RIGHT.flip(1).bool()},
        {"q_length": 3, "q_offset": torch.tensor(4), "attention_mask": RIGHT[:, :7].bool()},
        {"q_length": 3, "q_offset": 14, "kv_offset": 5, "dtype": torch.float16},
        {"mask_function": masking_utils.sliding_window_causal_mask_function(5), "local_size": 5},
        {"mask_function": masking_utils.sliding_window_causal_mask_function(12), "local_size": 12},
        {
            "mask_function": masking_utils.sliding_window_causal_mask_function(3),
            "local_size": 3,
            "q_length": 5,
            "q_offset": 7,
            "attention_mask": RIGHT.bool(),
        },
        {"mask_function": masking_utils.chunked_causal_mask_function(5, torch.zeros(2).long()), "local_size": 5},
        {"mask_function": masking_utils.bidirectional_mask_function, "attention_mask": RIGHT.bool()},
    ],
)
def test_a_lazy_mask_is_eagers_to_all_who_look(changes):
    uses = [
        lambda x: 1 + x, lambda x: torch.cat([x, x], -1), lambda x: torch.add(input=x, other=x), copy.deepcopy, saved,
        lambda x: x.contiguous(), lambda x: x.data, lambda x: torch.tensor(x.numpy()), lambda x: x.mT,
    ]  # fmt: skip
    for use in uses:
        ours, theirs = make_masks(**changes)
        assert isinstance(ours, model_masks.LazyMask) and use(ours).equal(use(theirs))


def test_what_a_model_writes_to_its_mask_counts(plain):
    q = normal(2, 2, 12, 16, dtype=torch.float32).cpu()
    ours, theirs = make_masks()
    for mask in (ours, theirs):
        mask[..., :6] = 0
    out, _ = hugging_face._attend(torch.nn.Module(), q, q, q, ours)
    torch.testing.assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, q, q, theirs))


@pytest.mark.parametrize(
    ("name", "keyword", "value"),
    [
        ("LlamaForCausalLM", "output_attentions", True),
        ("GPT2LMHeadModel", "output_attentions", True),
        ("LlamaForCausalLM", "head_mask", torch.ones(2)),
        ("LlamaForCausalLM", "block_indices", torch.zeros(2, 12, 1)),
        ("LlamaForCausalLM", "alibi_slopes", torch.ones(2)),
        ("LlamaForCausalLM", "cu_seq_lens_q", torch.tensor([0, 5, 12, 24])),
        ("BertModel", "is_causal", True),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(plain, name, keyword, value):
    with pytest.raises(tilec.ArgumentError, match=f"`{keyword}`"):
        pair(name)[0](TOKENS, **{keyword: value})


def test_a_name_that_transformers_would_misread_is_refused():
    with pytest.raises(tilec.ArgumentError, match="one of its own"):
        ops.register_with_transformers("tilec_flash")
