"""Every family of the installed transformers at a tiny size, with tilec's attention against its eager attention.

The models run in float32 on a plain statement of what `ops.attention` means, so that a difference is never rounding.
With a GPU those calls also run the real kernel, which must match the statement.
`python -m tests.ops.families [SHARD/SHARDS] [FAMILY...]` prints each family's outcome, and the counts.
"""

import collections
import copy
import dataclasses
import importlib
import inspect
import re
import sys
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import tilec
from tests.ops.support import DEVICE
from tilec import ops
from tilec.ops import attention_api, hugging_face

LENGTH, WIDTH, VOCABULARY = 12, 32, 128
MOST_PARAMETERS = 30_000_000
WIDTHS = r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model).*|n_embd|dim|emb_dim"
# The first pattern that matches a setting's whole name gives its greatest value.
SIZES = {
    r"mamba_num_heads": 4,
    r"mamba_head_dim": 16,
    r"mamba_d_ssm": 64,
    r"(mamba_)?n_groups": 1,
    r"upsample_groups": WIDTH,
    r".*vocab_size.*": VOCABULARY,
    r"(.*_)?(n|num)_(.*_)?heads?(_.*)?|.*attention_heads": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|dim_head|attention_head_dim": 16,
    WIDTHS: WIDTH,
    r".*(intermediate|ffn|d_ff|mlp_dim|n_inner|projection_dim|lora_rank|feedforward).*": WIDTH,
    r".*(per_tok|top_k|moe_topk|moe_k).*": 2,
    r"n_group|topk_group|first_k_dense_replace|attn_layer_offset": 1,
    r".*experts": 4,
    r"sliding_window(_size)?|attention_window_size|local_attention": 6,
    r"attention_chunk_size|index_topk": 8,
    r"max_position_embeddings|n_positions": 512,
    r"(mamba_)?chunk_size|(mamba_)?d_state|(ssm_)?state_size": 16,
}
# Settings that have no default, or whose default is that of a deeper model.
FILLED = {
    "head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1,
    "vocab_size": VOCABULARY, "decoder_start_token_id": 0, "vocabulary_map": {},
}  # fmt: skip
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
# By the type of the config: what the rules above get wrong, and what reaches more of a family's attention.
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
    "esm": {"pad_token_id": 1},
    "esmc": {"vocab_size": VOCABULARY},
    "falcon_h1": MAMBA,
    "gemma4_text": {"hidden_size_per_layer_input": 16},
    "glm5_next_text": {"index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "kolibri1_1": {"index_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
        "n_mamba_heads": 4,
        "mamba_headdim": 16,
    },
}
DERIVED = ("out_features", "out_indices", "stage_names")
# A model whose source has none of these cannot tell one implementation from another.
REACH = r"ALL_ATTENTION_FUNCTIONS|masking_utils|_attn_implementation|AutoModel|AutoBackbone|load_backbone"
# These tell neither their layers nor any hook that weights are wanted, and return None for each.
WITHOUT_WEIGHTS = ("BridgeTowerModel", "FalconForCausalLM")
# Its encoder makes a mask of bools, which eager adds to the scores as 0 and 1, and so attends to padding.
EAGER_IS_WRONG = ("SeamlessM4Tv2ForSpeechToText",)
DEPTH = r"(.*_)?(num|n)_(.*_)?layers?|(en|de)coder_layers|depth|layers"


def plain_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False,
    window=None, align_ends=False, sinks=None, softcap=None, score_mod=None, return_lse=False, deterministic=False,
):  # fmt: skip
    """What docs/ops.md says, in float32."""
    assert not dropout_p and query.dim() == 4
    attention_api.check_heads(query.shape[1], key.shape[1:], value.shape[1:], query.shape[3])
    key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    n, h, i, j = torch.meshgrid(*(torch.arange(size, device=query.device) for size in scores.shape), indexing="ij")
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod:
        scores = score_mod(scores, n, h, i, j)
    if attn_mask is not None:
        assert attn_mask.dtype == torch.bool or attn_mask.is_floating_point()
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    behind = i + (key.shape[2] - query.shape[2] if align_ends else 0) - j
    if is_causal:
        scores = scores.masked_fill(behind < 0, -torch.inf)
    if window:
        scores = scores.masked_fill(behind.abs() >= window, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)
    out = (scores.softmax(-1).masked_fill(is_blind, 0)[..., : key.shape[2]] @ value).to(query.dtype)
    return (out, scores.logsumexp(-1)) if return_lse else out


def checked_attention(query, key, value, attn_mask=None, *args, **keywords):
    """The plain statement, after the kernel has matched it on the same operands in float16.

    Heads are compiled in. So that few kernels serve all families, only calls with two heads are run, padded to 64.
    """
    result = plain_attention(query, key, value, attn_mask, *args, **keywords)
    if query.shape[1] != 2 or max(query.shape[3], value.shape[3]) > 64:
        return result
    keywords["scale"] = query.shape[3] ** -0.5 if keywords["scale"] is None else keywords["scale"]
    halves = [
        torch.nn.functional.pad(x.expand(-1, 2, -1, -1), (0, 64 - x.shape[3])).half() for x in (query, key, value)
    ]
    wanted = plain_attention(*halves, attn_mask, *args, **keywords | {"return_lse": False}).float()
    if wanted.isfinite().all():
        *operands, sinks = (None if x is None else x.to(DEVICE) for x in (*halves, attn_mask, keywords["sinks"]))
        got = ops.attention(*operands, *args, **keywords | {"sinks": sinks, "return_lse": False}).float().cpu()
        torch.testing.assert_close(got, wanted, atol=0.01 * halves[2].abs().max().item(), rtol=0)
    return result


def greatest_size(name, settings, keeps):
    """`keeps` is "nothing", "sections" (of a rotary embedding), "heads" (their width) or "widths"."""
    most = next((most for pattern, most in SIZES.items() if re.fullmatch(pattern, name)), settings[name])
    is_width = re.fullmatch(WIDTHS, name)
    if keeps in ("nothing", "sections") or not (is_width or "head" in name or "rotary" in name):
        return most
    heads = settings.get("num_attention_heads") or settings.get("num_heads")
    if keeps == "widths" or type(heads) is not int or not (is_width or most == 2):
        return settings[name]
    return 2 * settings[name] // heads if is_width else most


def shrunk(settings, keeps):
    """A config's settings with few and small layers."""
    small = dict(settings)
    depth = settings.get("num_hidden_layers")
    lists = [name for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth]
    kinds = [tuple(str(settings[name][layer]) for name in lists) for layer in range(depth if lists else 0)]
    kept = sorted({kinds.index(kind) for kind in kinds} | {0, 1})[:4]  # a layer of each kind
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            by_layer = {int(layer): each for layer, each in value.items()}
            small[name] = {new: shrunk(by_layer[old], keeps) for new, old in enumerate(kept) if old in by_layer}
        elif isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            small[name] = shrunk(value, keeps)
        elif name in lists and depth > 2:
            small[name] = [value[layer] for layer in kept]
        elif name == "rope_parameters" and keeps == "sections" and value:
            small[name] = value | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
        elif name in DERIVED:
            del small[name]
        elif value is None and name in FILLED:
            small[name] = FILLED[name]
        elif type(value) is not int:
            continue
        elif re.fullmatch(DEPTH, name) and not re.search("shared|feat_extract|conv", name):
            small[name] = min(value, len(kept) if name == "num_hidden_layers" else 2)
        elif re.fullmatch(r".*(token_id|token_index|_idx)", name):
            small[name] = value if value < 20 else 100 + value % 28
        elif name == "num_key_value_heads" and keeps != "widths":
            small[name] = 1 if value < (settings.get("num_attention_heads") or 0) else min(value, 2)
        elif name == "num_kv_shared_layers":
            small[name] = 0
        elif name == "image_size" and type(settings.get("patch_size")) is int and "window_size" not in settings:
            small[name] = min(value, 4 * settings["patch_size"])
        else:
            small[name] = min(value, greatest_size(name, settings, keeps))
    if settings.get("is_encoder_decoder"):
        small.setdefault("decoder_start_token_id", 0)
    return small | SPECIAL.get(settings.get("model_type"), {})


def class_names():
    """Each family's model: the one that generates if there is one, or else the bare one."""
    heads = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"
    tables = [*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in heads), "MODEL_MAPPING_NAMES"]
    tables += sorted(name for name in vars(modeling_auto) if re.fullmatch("MODEL_.*_MAPPING_NAMES", name))
    names = {}
    for table in tables:
        for family, name in getattr(modeling_auto, table).items():
            names.setdefault(family, [])
            name = name if isinstance(name, str) else name[0]
            # As a decoder, an encoder or half of a pair is another model, so those families give both.
            is_dual = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or "Seq" in table.title()
            if not names[family] or (is_dual and len(names[family]) == 1 and table in tables[1:5]):
                names[family].append(name)
    return dict(sorted(names.items()))


def all_names(families=()):
    names = class_names()
    return list(dict.fromkeys(name for family in families or names for name in names[family]))


def build(kind, config, implementation):
    """With weights large enough that attention matters, and no gate left at zero."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
        elif weight.is_floating_point() and "var" not in name:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


def inputs_of(model):
    """The sets of inputs that may suit it, likeliest first."""
    parameters, config = inspect.signature(model.forward).parameters, model.config
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(2, *shape, generator=generator)

    def setting(part, default, *names):
        owners = getattr(config, part, None), getattr(config, "encoder", None), config
        values = (getattr(owner, name, None) for owner in owners for name in names)
        return next((value for value in values if value), default)

    tokens = torch.randint(20, 100, (2, LENGTH), generator=generator)
    text = {"input_ids": tokens} if "input_ids" in parameters else {}
    rest = {"decoder_input_ids": tokens[:, :9]} if "decoder_input_ids" in parameters else {}
    side = setting("vision_config", 64, "image_size")
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    channels = setting("vision_config", 3, "num_channels")
    bins = setting("audio_config", 80, "num_mel_bins", "feature_size", "input_feat_per_channel")
    frames = 2 * setting("audio_config", 32, "max_source_positions")
    others = []
    if "pixel_values" in parameters and max(sides) <= 512:
        others += [{"pixel_values": normal(channels, *sides)}]
        others += [{"pixel_values": normal(setting("vision_config", 2, "num_frames"), channels, *sides)}]
    for name in {"grid_thw", "image_grid_thw"} & parameters.keys():  # two images of 4 x 4 patches
        patch = channels * setting("vision_config", 1, "temporal_patch_size") * setting("", 14, "patch_size") ** 2
        grid = {name: torch.tensor([[1, 4, 4]] * 2)}
        patches = normal(16, patch).flatten(0, 1)
        for each in (patches, patches.view(-1, channels, *[setting("", 14, "patch_size")] * 2)):
            others += [] if text else [{next(iter(parameters)): each} | grid]
    if "input_features" in parameters:
        others += [{"input_features": normal(64, bins)}, {"input_features": normal(bins, min(frames, 3000))}]
        others += [{"input_features": normal(64, width)} for width in (128, 160, 320)]
    if "pixel_values_videos" in parameters and not text and max(sides) <= 512:
        others += [{"pixel_values_videos": normal(setting("vision_config", 2, "num_frames"), channels, *sides)}]
    if "bbox" in parameters:
        others += [{"bbox": torch.rand(2, LENGTH, 4, generator=generator).sort().values}]
    if "image_encoder_embeddings" in parameters:
        seen = (torch.arange(LENGTH) > 3).long().expand(2, -1)[..., None]
        image = normal(1, 5, setting("vision_config", WIDTH, "embed_dim"))
        others += [{"image_encoder_embeddings": image, "image_attention_mask": seen}]
    if "past_values" in parameters:
        others += [{"past_values": normal(setting("", 32, "context_length"), 1)}, {"past_values": normal(64)}]
    if "flattened_patches" in parameters:
        others += [{"flattened_patches": normal(LENGTH, WIDTH + 2).abs()}]
    if "input_values" in parameters:
        others += [{"input_values": normal(4000)}, {"input_values": normal(1, 4000)}]
        others += [{"input_values": normal(setting("", 64, "max_length"), bins)}]
    if "inputs_embeds" in parameters and not text:
        others += [{"inputs_embeds": normal(LENGTH, setting("text_config", WIDTH, "hidden_size"))}]
    candidates = [text] if text else []
    return [each | rest for each in candidates + [text | other for other in others] + (others if text else [])]


def trials(model, inputs):
    """Ways to run it, by name."""
    found = {"unpadded": lambda model: model(**inputs)}
    found["weights"] = lambda model: model(**inputs, output_attentions=True)
    if "input_ids" not in inputs:
        main = next(iter(inputs.values()))
        mask = torch.ones(main.shape[:2], dtype=torch.long)
        mask[0, mask.shape[1] // 2 :] = 0
        if "attention_mask" in inspect.signature(model.forward).parameters:
            found["padded"] = lambda model: model(**inputs, attention_mask=mask)
        return found
    right = (torch.arange(LENGTH) < torch.tensor([[8], [LENGTH]])).long()
    left, restarting = right.flip(1), (torch.arange(LENGTH) % 7).expand(2, -1)
    found["padded"] = lambda model: model(**inputs, attention_mask=right)
    found["padded left"] = lambda model: model(**inputs, attention_mask=left)
    found["packed"] = lambda model: model(**inputs, position_ids=restarting, use_cache=False)
    if model.can_generate():
        prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
        steps = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "disable_compile": True}
        steps |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

        def continued(model):
            first = model(inputs["input_ids"][:, :5], use_cache=True)
            return model(inputs["input_ids"][:, 5:], past_key_values=first.past_key_values).logits

        found["continued"] = continued
        found["generate"] = lambda model: model.generate(**prompt, attention_mask=left, **steps).logits
        found["static cache"] = lambda model: (
            model.generate(
                **prompt, attention_mask=torch.ones_like(left), cache_implementation="static", **steps
            ).logits
        )
    return found


def towers(model):
    """Trials of the models within it, such as an encoder of images, which text alone does not reach."""
    found = {}
    for path, part in model.named_modules():
        if isinstance(part, transformers.PreTrainedModel) and type(part.config) is not type(model.config):
            for number, inputs in enumerate(inputs_of(part)):
                found[f"{path} {number}"] = lambda model, path=path, inputs=inputs: model.get_submodule(path)(**inputs)
    return found


def tensors_in(result, with_weights):
    """A few models return their attention weights unasked, and only eager has any."""
    if isinstance(result, dict) and not with_weights:
        result = [part for name, part in result.items() if not name.endswith("attentions")]
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() else []
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part, with_weights)]


def run(trial, model, with_weights=False):
    torch.manual_seed(0)
    with torch.no_grad():
        return tensors_in(trial(model), with_weights)


def tiny(kind):
    """A config, the eager model, and inputs on which it runs or None if only its parts may; or why there are none."""
    reason, in_parts = "no inputs are known for it", None
    for keeps in ("nothing", "sections", "heads", "widths"):
        try:
            config = kind.config_class.from_dict(shrunk(kind.config_class().to_dict(), keeps))
            with torch.device("meta"):
                count = kind._from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
            if count > MOST_PARAMETERS:
                return in_parts or (f"it has {count:,} parameters" if keeps == "nothing" else reason)
            model = build(kind, config, "eager")
        except Exception as error:
            reason = brief(error)
            continue
        errors = []
        for inputs in inputs_of(model):
            try:
                if any(x.isfinite().all() for x in run(trials(model, inputs)["unpadded"], model)):
                    return config, model, inputs
            except Exception as error:
                errors.append(brief(error))
        reason = errors[0] if errors else reason
        in_parts = in_parts or (towers(model) and (config, model, None))
    return in_parts or reason


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


@dataclasses.dataclass
class Outcome:
    verdict: str  # "agrees", "parts agree", "own attention", "unaffected", "refused", "not built" or "WRONG"
    details: dict


def compare(name, attend):
    """`own attention` is a model that agrees and never calls tilec."""
    try:
        kind = getattr(transformers, name)
        if not re.search(REACH, inspect.getsource(importlib.import_module(kind.__module__))):
            return Outcome("unaffected", {})
        made = tiny(kind)
    except (ImportError, AttributeError) as error:  # it needs another package
        made = brief(error)
    if isinstance(made, str):
        return Outcome("not built", {"": made})
    config, theirs, inputs = made
    if name in EAGER_IS_WRONG:
        theirs = build(kind, config, "sdpa")
    try:
        ours = build(kind, config, ops.register_with_transformers())
    except (KeyError, ValueError) as error:  # transformers itself turns the name down
        return Outcome("refused", {"": brief(error)})
    details = {}
    with mock.patch.object(hugging_face, "attention", side_effect=attend) as spy:
        for trial_name, trial in ((trials(theirs, inputs) if inputs else {}) | towers(theirs)).items():
            try:
                wanted = run(trial, theirs, trial_name == "weights")
            except Exception:  # the model does not run this way
                continue
            try:
                got = run(trial, ours, trial_name == "weights")
                if trial_name == "weights" and len(got) < len(wanted) and name in WITHOUT_WEIGHTS:
                    continue
                assert len(got) == len(wanted), f"{len(got)} tensors for {len(wanted)}"
                for a, b in zip(got, wanted, strict=True):
                    size = b.nan_to_num(0, 0, 0).abs().clamp_max(1e4).max().item() if b.numel() else 0
                    assert a.shape == b.shape
                    torch.testing.assert_close(a[b == b], b[b == b], atol=3e-4 * size, rtol=1e-4)
                details[trial_name] = "agrees"
            except tilec.ArgumentError as error:
                details[trial_name] = f"refused: {error.message}"
            except Exception as error:
                details[trial_name] = f"WRONG: {brief(error)}"
    if any(each.startswith("WRONG") for each in details.values()):
        return Outcome("WRONG", details)
    if any(each.startswith("refused") for trial_name, each in details.items() if trial_name != "weights"):
        return Outcome("refused", details)
    if inputs is None:
        return Outcome("parts agree", details) if details else Outcome("not built", {"": "no inputs suit it"})
    return Outcome("agrees" if spy.called else "own attention", details)


def outcome_of(name):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # The default config of a few families names a backbone on the Hub.
    with warnings.catch_warnings(action="ignore"), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return compare(name, checked_attention if DEVICE == "cuda" else plain_attention)


def main(arguments):
    shard, shards = map(int, arguments.pop(0).split("/")) if arguments and "/" in arguments[0] else (0, 1)
    counts, agreements = collections.Counter(), collections.Counter()
    for name in all_names(arguments)[shard::shards]:
        outcome = outcome_of(name)
        counts[outcome.verdict] += 1
        agreed = (trial for trial, each in outcome.details.items() if each == "agrees")
        agreements.update("tower" if trial[-1].isdigit() else trial for trial in agreed)
        notes = {trial: each for trial, each in outcome.details.items() if "its weights" not in each}
        print(
            name, outcome.verdict, *(f"[{k}]" if v == "agrees" else f"[{k}: {v}]" for k, v in notes.items()), flush=True
        )
    print(dict(counts), dict(agreements))


if __name__ == "__main__":
    main(sys.argv[1:])
