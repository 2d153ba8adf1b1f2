"""Whole models of transformers in eager mode, with tilec against without: wall-clock time, host included.

The weights are random, and the models have few layers of the real widths. Each step is first compared with the same
step under eager attention. The two sides then take turns, and a figure is the median of 9 rounds.
"""

import argparse
import statistics
import sys
import time

import torch
from calls import DEVICE
from method import ROUNDS
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

from tilec import ops

TOLERANCE = 1.5  # times torch's own distance from eager attention, which grows with a model's depth
SMALL = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def llama(is_small):
    """Llama-3.2-1B."""
    widths = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaConfig(**(SMALL | SMALL_HEADS if is_small else widths | heads), tie_word_embeddings=True)


def qwen(is_small):
    """Four layers of Qwen3-30B-A3B."""
    if is_small:
        return Qwen3MoeConfig(**SMALL, **SMALL_HEADS, moe_intermediate_size=32, num_experts=4, num_experts_per_tok=2)
    return Qwen3MoeConfig(num_hidden_layers=4, head_dim=128)


def train(model, tokens, mask):
    """The logits of the real tokens, and the first layer's gradients."""
    model.zero_grad()
    labels = tokens if mask is None else tokens.masked_fill(mask == 0, -100)
    result = model(tokens, attention_mask=mask, labels=labels, use_cache=False)
    result.loss.backward()
    logits = result.logits[:, :8].detach()  # which no sequence pads
    return [logits, model.model.layers[0].self_attn.v_proj.weight.grad]


def generate(model, tokens, mask):
    """The logits of the first new token. Later ones may part ways at a near tie."""
    new = 2 if DEVICE == "cpu" else 64
    lengths = {"min_new_tokens": new, "max_new_tokens": new}
    result = model.generate(
        tokens, pad_token_id=0, do_sample=False, output_logits=True, return_dict_in_generate=True, **lengths
    )
    return result.logits[:1]


# The model, the step, the batch's shape, and its share of padding.
CASES = {
    "Llama, training": (llama, train, (4, 4096), 0),
    "Llama, training on 40% padding": (llama, train, (4, 4096), 0.4),
    "Llama, generating": (llama, generate, (8, 1024), 0),
    "Qwen experts, training": (qwen, train, (2, 4096), 0),
}


def worst_error(results, expected):
    pairs = zip(results, expected, strict=True)
    return torch.stack([(ours.float() - eager).norm() / eager.float().norm() for ours, eager in pairs]).max().item()


def race(config, step, shape, padding, rounds):
    """The seconds and the worst errors, each for torch and then tilec."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens, lengths = torch.randint(1, config.vocab_size, shape), torch.linspace(1 - 2 * padding, 1, shape[0])
        mask = (torch.arange(shape[1]) < lengths[:, None] * shape[1]).long() if padding else None
    name = ops.register_with_transformers()

    def run(attention, experts, batch=None):
        model.set_attn_implementation(attention)
        if hasattr(config, "num_experts"):
            model.set_experts_implementation(experts)
        torch.get_device_module(DEVICE).synchronize()
        started = time.perf_counter()
        results = step(model, tokens[:batch], mask if mask is None else mask[:batch])
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - started, results

    # One sequence, since eager attention keeps all the scores.
    expected, sides = run("eager", "eager", 1)[1], [("sdpa", "grouped_mm"), (name, name)]
    errors = [worst_error(run(*side, 1)[1], expected) for side in sides]
    times = [[run(*side)[0] for side in sides] for _ in range(1 + rounds)]
    return [statistics.median(side) for side in zip(*times[1:], strict=True)], errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="only compare results, at small sizes; needs no GPU")
    is_small, failures = parser.parse_args().check, []
    if DEVICE != "cuda" and not is_small:
        sys.exit("This benchmark needs a GPU; --check works without one.")
    heading = f"{'step':<34}{'torch error':>12}{'tilec error':>12}"
    print(heading + ("" if is_small else f"{'torch ms':>10}{'tilec ms':>10}{'ratio':>7}"))
    for name, (config, step, shape, padding) in CASES.items():
        (theirs, ours), (their_error, error) = race(
            config(is_small), step, (2, 48) if is_small else shape, padding, 1 if is_small else ROUNDS
        )
        figures = "" if is_small else f"{theirs * 1e3:>10.1f}{ours * 1e3:>10.1f}{theirs / ours:>7.3f}"
        print(f"{name:<34}{their_error:>12.4f}{error:>12.4f}{figures}", flush=True)
        failures += [] if error < TOLERANCE * their_error else [f"{name} is WRONG"]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
