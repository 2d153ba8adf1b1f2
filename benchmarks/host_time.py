"""What the ready kernels cost the host, beside torch: an eager call, and a first call with an empty and a full cache.

    python -m benchmarks.host_time

The tensors are small, so the GPU keeps up. A figure is the least mean of several batches of calls, taken in turn.
Without a GPU, only the first calls are timed. They then only warm up, for which torch first imports its compiler.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from tilec import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES, CALLS = 15, 40
Call = Callable[[], torch.Tensor]


def calls(name: str, learns: bool) -> tuple[Call, Call, list[torch.Tensor]]:
    """tilec's, torch's, and their tensors."""

    def tensors(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
        return [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=learns) for shape in shapes]

    if name == "matmul":
        a, b = leaves = tensors((256, 256), (256, 256))
        return lambda: ops.matmul(a, b), lambda: torch.matmul(a, b), leaves
    q, k, v = leaves = tensors(*[(1, 4, 128, 64)] * 3)
    return (
        lambda: ops.attention(q, k, v, is_causal=True),
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        leaves,
    )


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def microseconds(*functions: Callable[[], object]) -> list[float]:
    least = [float("inf")] * len(functions)
    for _ in range(BATCHES):
        for number, function in enumerate(functions):
            wait()
            start = time.perf_counter()
            for _ in range(CALLS):
                function()
            least[number] = min(least[number], (time.perf_counter() - start) / CALLS * 1e6)
    return least


def with_backward(call: Call, leaves: list[torch.Tensor]) -> Callable[[], object]:
    gradient = torch.ones_like(call())
    return lambda: torch.autograd.grad(call(), leaves, gradient)


def eager_calls(*cases: str) -> None:
    for name in ("matmul", "attention"):
        for case in cases:
            *both, leaves = calls(name, learns=case != "no gradients")
            ours, theirs = microseconds(*(with_backward(x, leaves) if "backward" in case else x for x in both))
            print(f"{f'{name}, {case}':36}{ours:8.1f}{theirs:8.1f}{ours / theirs:8.2f}", flush=True)


def first_calls(cache: str) -> None:
    for name in ("matmul", "attention"):
        call = calls(name, learns=False)[0]
        wait()
        start = time.perf_counter()
        call() if DEVICE == "cuda" else ops.warm_up(call)
        wait()
        print(f"First {name}, {cache} cache: {time.perf_counter() - start:.2f} s", flush=True)


def main() -> None:
    if sys.argv[1:] == ["--again"]:
        first_calls("full")
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEC_CACHE_DIR"] = folder
        first_calls("empty")
        if DEVICE == "cuda":
            print(f"{'Host time, µs':36}{'tilec':>8}{'torch':>8}{'ratio':>8}")
            eager_calls("no gradients", "with gradients")
        # The second process shares the machine only with the builds below, which are not timed.
        with subprocess.Popen([sys.executable, "-m", "benchmarks.host_time", "--again"]):
            if DEVICE == "cuda":
                ops.warm_up(*(with_backward(*calls(name, learns=True)[::2]) for name in ("attention", "matmul")))
        if DEVICE == "cuda":
            eager_calls("forward and backward")


if __name__ == "__main__":
    main()
