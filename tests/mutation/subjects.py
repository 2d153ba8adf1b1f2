"""The kernels that are mutated, at the smallest sizes that take every ring of stages round more than once."""

import dataclasses

import numpy as np

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from examples.microscaled_gemm import microscaled_gemm
from examples.plain_decode import plain_decode
from tests.checking import Draw, as_type, product, wide
from tests.sim import support
from tests.test_block_scales import NVFP4, TILED

BF16 = "bfloat16"


@dataclasses.dataclass
class Subject:
    kernel: tilec.JITKernel
    inputs: tuple
    expected: np.ndarray
    tolerance: float = 0

    def run(self, **options):
        """One block or cluster is resident, so if it is persistent it takes every tile."""
        inputs = map(np.copy, self.inputs)  # a semaphore counts in one of them
        return wide(self.kernel.simulate(*inputs, progress=False, resident_blocks=1, **options))

    def is_right(self, result):
        return np.allclose(result, self.expected, rtol=0, atol=self.tolerance)


def _compile(program, target, options):
    configs = {f"tilec.{name}": value for name, value in ({"more_stages": False} | options).items()}
    kernel = tilec.compile(program, out_idx=-1, target=target, pass_configs=configs)
    applied = {remark.topic.replace(" ", "_") for remark in kernel.remarks if remark.verdict == "applied"}
    assert {name for name, value in options.items() if value is True} <= applied, kernel.remarks
    return kernel


def _gemm(target, M, N, K, block_M, threads, stages=3, **options):
    draw = Draw()
    a, b = (draw.integers(rows, K, dtype=BF16, low=-1, high=1) for rows in (M, N))
    program = gemm(M, N, K, block_M, block_N=64, block_K=32, stages=stages, threads=threads)
    return Subject(_compile(program, target, options), (a, b), product(a, b.T))


def _scaled_gemm(target, M, N, K, **options):
    (a, a_values, a_scales), (b, b_values, b_scales) = (TILED[NVFP4].draw(*x, K) for x in enumerate((M, N)))
    kernel = _compile(microscaled_gemm(M, N, K, "nvfp4", block_K=64, threads=128), target, options)
    return Subject(kernel, (a_values, b_values, a_scales, b_scales), wide(as_type(a @ b.T, BF16)))


def _attention(target, heads, seq, causal, block_M=128, threads=256, **options):
    q, k, v = Draw().normal(3, 1, seq, heads, 64, dtype=BF16)
    expected = support.attention(*(x.swapaxes(1, 2) for x in (q, k, v)), causal).swapaxes(1, 2)
    program = attention(1, heads, seq, 64, causal, block_M, block_N=32, threads=threads)
    return Subject(_compile(program, target, options), (q, k, v), expected, tolerance=0.02)


def _decoding(target, keys=1280, **options):
    draw = Draw()
    q, (k, v) = draw.normal(1, 1, 16, 64, dtype=BF16), draw.normal(2, 1, 1, keys, 64, dtype=BF16)
    kernel = _compile(plain_decode(1, 16, 1, keys, 64, block_N=32), target, options)
    return Subject(kernel, (q, k, v, np.array([keys], np.int32)), support.attention(q, k, v, False), tolerance=0.02)


def _latent(target, blocks=11, steps=5, **options):
    """One gathered tile serves both GEMMs."""
    Rows = T.Tensor((blocks * 64, 32), BF16)

    @T.prim_func
    def latent(Q: Rows, KV: Rows, Chosen: T.Tensor((steps, 32), "int32"), Out: T.Tensor((blocks * 64, 32), "float32")):
        with T.Kernel(blocks, threads=128) as bx:
            q, kv = T.alloc_shared((64, 32), BF16), T.alloc_shared((32, 32), BF16)
            score, acc = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            weight = T.alloc_fragment((64, 32), BF16)
            T.copy(Q[bx * 64, 0], q)
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=8):
                for i, j in T.Parallel(32, 32):
                    kv[i, j] = KV[Chosen[k, i], j]
                T.gemm(q, kv, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 32):
                    score[i, j] = T.min(T.max(score[i, j] * score[i, j] - 9, -5), 5) + T.abs(score[i, j])
                T.copy(score, weight)
                for i, j in T.Parallel(64, 32):
                    acc[i, j] *= 2
                T.gemm(weight, kv, acc)
            T.copy(acc, Out[bx * 64, 0])

    draw = Draw()
    q, kv = draw.integers(2, blocks * 64, 32, dtype=BF16, low=-1, high=1)
    chosen = draw.integers(steps, 32, dtype="int32", low=0, high=255)
    expected = 0
    for rows in chosen:
        score = product(q, kv[rows].T)
        expected = 2 * expected + product(np.clip(score * score - 9, -5, 5) + abs(score), kv[rows])
    rounding = abs(expected).max() * 2.0**-22  # many doublings outgrow float32's whole numbers
    return Subject(_compile(latent, target, options), (q, kv, chosen), expected, tolerance=rounding)


def _two_products(target, steps=5, **options):
    """The first result is dead when the second begins."""
    Rows, Square = T.Tensor((steps * 64, 32), BF16), T.Tensor((32, 32), BF16)

    @T.prim_func
    def two_products(X: Rows, W: Square, Out: T.Tensor((2, steps * 64, 32), "float32")):
        with T.Kernel(1, threads=128):
            x, w = T.alloc_shared((64, 32), BF16), T.alloc_shared((32, 32), BF16)
            first, second = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            T.copy(W, w)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(X[k * 64, 0], x)
                T.gemm(x, w, first, clear_accum=True)
                T.copy(first, Out[0, k * 64, 0])
                T.gemm(x, w, second, transpose_B=True, clear_accum=True)
                T.copy(second, Out[1, k * 64, 0])

    x, w = (Draw(rows).integers(rows, 32, dtype=BF16) for rows in (steps * 64, 32))
    return Subject(_compile(two_products, target, options), (x, w), np.stack([product(x, w), product(x, w.T)]))


def _computed_operand(target, steps=16, **options):
    """B is the transpose of a loaded tile, with its signs changed."""
    Rows = T.Tensor((steps * 64, 64), BF16)

    @T.prim_func
    def computed_operand(X: Rows, W: Rows, Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            x, w, turned = (T.alloc_shared((64, 64), BF16) for _ in range(3))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(X[k * 64, 0], x)
                T.copy(W[k * 64, 0], w)
                for i, j in T.Parallel(64, 64):
                    turned[i, j] = -w[j, i]
                T.gemm(x, turned, acc)
            T.copy(acc, Out)

    x, w = Draw().integers(2, steps, 64, 64, dtype=BF16)
    kernel = _compile(computed_operand, target, {"register_operands": False} | options)
    return Subject(kernel, (x.reshape(-1, 64), w.reshape(-1, 64)), -product(x, w.mT).sum(0))


def _in_turn(target, blocks=2, steps=6, **options):
    """Each block doubles what the one before it left."""
    Tiles = T.Tensor((blocks, steps, 64, 32), BF16)

    @T.prim_func
    def in_turn(X: Tiles, Turns: T.Tensor((steps,), "int32"), Out: T.Tensor((steps, 64, 64), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            x, acc = T.alloc_shared((64, 32), BF16), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(X[block, k, 0, 0], x)
                T.gemm(x, x, acc, transpose_B=True, clear_accum=True)
                T.semaphore_wait(Turns[k], Out, block)
                for i, j in T.Parallel(64, 64):
                    Out[k, i, j] = acc[i, j] + T.if_then_else(block > 0, 2 * Out[k, i, j], 0)
                T.semaphore_signal(Turns[k], Out)

    x = Draw().integers(blocks, steps, 64, 32, dtype=BF16)
    expected = np.tensordot(2 ** np.arange(blocks)[::-1], product(x, x.mT), 1)
    return Subject(_compile(in_turn, target, options), (x, np.zeros(steps, np.int32)), expected)


def _reduction(target, rows=3, columns=256):
    @T.prim_func
    def subtract_peak_and_sum(X: T.Tensor((rows, columns)), Y: T.Tensor((rows, columns))):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((1, columns), "float32")
            peak = T.alloc_fragment((1,), "float32")
            total = T.alloc_fragment((1,), "float32")
            for row in T.serial(rows):
                T.copy(X[row, 0], x)
                T.reduce_max(x, peak, dim=1)
                T.reduce_sum(x, total, dim=1)
                for i, j in T.Parallel(1, columns):
                    Y[row + i, j] = x[i, j] - peak[i] - total[i]

    x = Draw().integers(rows, columns, dtype="float32", low=-1000, high=1000)
    expected = x - x.max(1, keepdims=True) - x.sum(1, keepdims=True)
    return Subject(_compile(subtract_peak_and_sum, target, {}), (x,), expected)


# An arrival count that is one too low loses one more warp on each lap, so it can take several laps to show.
USUAL = {
    "GEMM, sm_80": lambda: _gemm("sm_80", 64, 64, 224, 64, 128),
    "GEMM, one tile, staged": lambda: _gemm("sm_90a", 128, 64, 512, 128, 256, warp_stores=False),
    "GEMM, persistent, multicast, deferred stores": lambda: _gemm(
        "sm_90a", 256, 320, 96, 128, 256, stages=2, persistent=True, multicast=True, warp_stores=True, defer_stores=True
    ),
    "GEMM, tile counter": lambda: _gemm("sm_90a", 64, 1088, 32, 64, 128, persistent=True, tile_counter=True),
    "reduction across warps": lambda: _reduction("sm_80"),
    "GEMM, sm_100a, persistent, two accumulators": lambda: _gemm(
        "sm_100a", 128, 576, 64, 128, 128, persistent=True, issuer_warp=True, double_sums=True, launch_control=True
    ),
}
_TWO_ISSUERS = {"persistent": True, "launch_control": False, "split_rows": True, "share_columns": True, "rotate": False}
SWEEP = {
    "GEMM, the producer gathers": lambda: _gemm("sm_90a", 128, 64, 416, 128, 256, tma=False, producer_gathers=True),
    "one gathered tile for two GEMMs, persistent": lambda: _latent(
        "sm_90a", rotate=True, producer_gathers=True, persistent=True
    ),
    "GEMM, sm_100a, the producer gathers": lambda: _gemm("sm_100a", 128, 64, 416, 128, 128, tma=False),
    "attention, persistent, turns": lambda: _attention("sm_90a", 9, 96, False, persistent=True, take_turns=True),
    "attention, one tile": lambda: _attention("sm_90a", 1, 352, False),
    "attention, causal, tile counter": lambda: _attention("sm_90a", 17, 128, True, persistent=True, tile_counter=True),
    "GEMM, persistent, staged": lambda: _gemm("sm_90a", 128, 320, 128, 128, 256, persistent=True, warp_stores=False),
    "GEMM, wgmma after cp.async": lambda: _gemm("sm_90a", 128, 64, 224, 128, 256, tma=False, warp_specialize=False),
    "GEMM, mma.sync after TMA": lambda: _gemm("sm_90a", 64, 64, 224, 64, 128, wgmma=False),
    "attention, sm_80": lambda: _attention("sm_80", 1, 128, False),
    "GEMM, sm_100a, one tile, staged": lambda: _gemm("sm_100a", 128, 64, 512, 128, 128, warp_stores=False),
    "GEMM, sm_100a, first warp issues after TMA": lambda: _gemm(
        "sm_100a", 128, 576, 64, 128, 128, persistent=True, issuer_warp=False
    ),
    "GEMM, sm_100a, first warp issues after cp.async": lambda: _gemm(
        "sm_100a", 128, 64, 224, 128, 128, tma=False, warp_specialize=False, fold_clears=False
    ),
    "GEMM, sm_100a, pairs": lambda: _gemm("sm_100a", 256, 576, 64, 128, 128, persistent=True, block_pairs=True),
    "attention, sm_100a, pairs": lambda: _attention(
        "sm_100a", 3, 256, False, threads=128, persistent=True, block_pairs=True, launch_control=False
    ),
    "attention, sm_100a, two issuers": lambda: _attention("sm_100a", 3, 160, False, block_M=256, **_TWO_ISSUERS),
    "one tile by gather4 for two GEMMs, sm_100a": lambda: _latent("sm_100a", blocks=4, steps=18, gather4=True),
    "GEMM, alternate tiles": lambda: _gemm("sm_90a", 64, 704, 160, 64, 128, stages=2, alternate_tiles=True),
    "GEMM, alternate tiles, staged": lambda: _gemm(
        "sm_90a", 64, 704, 96, 64, 128, stages=2, alternate_tiles=True, warp_stores=False
    ),
    "GEMM, clusters of 2 x 2": lambda: _gemm(
        "sm_90a", 128, 512, 96, 64, 128, stages=2, persistent=True, multicast=True, cluster_size=4
    ),
    "GEMM, split along K": lambda: _gemm("sm_90a", 64, 64, 896, 64, 128, stages=2, split_k=True),
    "GEMM, split along K, in bands": lambda: _gemm("sm_90a", 128, 64, 448, 128, 128, stages=2, split_k=True),
    "attention, split keys": lambda: _decoding("sm_90a", split_k=True),
    "attention, softmax handed off": lambda: _attention("sm_90a", 1, 160, False, block_M=64, hand_off=True),
    "a computed operand, double-buffered": lambda: _computed_operand("sm_90a", double_buffer=True),
    "a computed operand, from the producer": lambda: _computed_operand("sm_90a", producer_converts=True),
    "a semaphore, relayed": lambda: _in_turn("sm_90a", relay_semaphores=True),
    "two GEMMs, sm_100a, shared columns": lambda: _two_products("sm_100a", share_columns=True),
    "GEMM, sm_100a, multicast": lambda: _gemm("sm_100a", 256, 576, 64, 128, 128, persistent=True, multicast=True),
    "attention, sm_100a, causal, tile counter": lambda: _attention(
        "sm_100a", 13, 96, True, threads=128, persistent=True, tile_counter=True
    ),
    "attention, sm_100a, no added warps": lambda: _attention(
        "sm_100a", 1, 160, False, threads=128, warp_specialize=False
    ),
    "NVFP4, sm_100a, persistent": lambda: _scaled_gemm("sm_100a", 128, 1152, 128, persistent=True, block_scales=True),
    "GEMM, sm_120a, persistent": lambda: _gemm("sm_120a", 64, 320, 128, 64, 128, persistent=True),
}
SUBJECTS = USUAL | SWEEP
