"""Building and running the tests' CUDA."""

import functools
import json
from pathlib import Path

import numpy as np

from tilec import sim
from tilec.toolchain.nvcc import build

DATA = Path(__file__).parent / "data"
ORDERS = ["late", "early", "random"]
# nvcc compiles for these two through different versions of NVVM, which spell much of the PTX differently.
BACK_ENDS = ["sm_90a", "sm_100a"]
PRELUDE = (DATA / "prelude.cuh").read_text()


@functools.cache
def module(source, arch="sm_90a", flags=()):
    return sim.parse(build(source, arch, flags).ptx)


def run(source, entry, *args, arch="sm_90a", grid=1, block=32, **options):
    """Runs a kernel of `source`, which may use the prelude's helpers."""
    return sim.run_ptx(module(PRELUDE + source, arch), args, entry=entry, grid=grid, block=block, **options)


def vectors(name):
    return json.loads((Path(__file__).parents[1] / "vectors" / f"{name}.json").read_text())["cases"]


def small_integers(seed, shape, dtype):
    """Values whose products and sums are exact in every type."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32).astype(dtype)


def aligned(nbytes, fill=0):
    spare = np.full(nbytes + 128, fill, np.uint8)
    return spare[-spare.ctypes.data % 128 :][:nbytes]


def tiled(array, box):
    """A map of a bfloat16 array with the 128-byte swizzle. `box` is in numpy's order."""
    return sim.TensorMap(array, 9, array.shape[::-1], array.strides[-2::-1], box[::-1], swizzle=3)


def attention(q, k, v, causal=False):
    """Softmax attention over the last two axes, in float64."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v
