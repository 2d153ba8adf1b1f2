"""Random tile programs must give the same bits in the interpreter and as built code."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check
from tilec.compiler import TILE_PASSES, context_for
from tilec.interpreter import interpret
from tilec.ir.verify import verify
from tilec.options import Options
from tilec.runtime.targets import parse_target

SLOTS = 6
SOURCES = [
    lambda i, j, n: (i, j),
    lambda i, j, n: (i, j),
    lambda i, j, n: (j, i),
    lambda i, j, n: (n - 1 - i, j),
    lambda i, j, n: (i, j ^ 1),
    lambda i, j, n: (i // 2, (j + 8) % n),
]


@T.macro
def mix(result, tile, vector, source, axis, extents):
    for i, j in T.Parallel(*extents):
        total = result[i, j] + tile[source(i, j, tile.shape[0])] + vector[(i, j)[axis]]
        result[i, j] = T.int32(total) % 7 - 3


@T.macro
def loop(trips, stages, body):
    for k in T.Pipelined(trips, num_stages=stages):
        body(k)


@T.macro
def branch(condition, then, otherwise):
    if condition:
        then()
    else:
        otherwise()


class Writer:
    """Adds random statements to the kernel being traced. All values stay small integers, so every sum is exact."""

    def __init__(self, rng, n, A, Choices, B):
        self.rng, self.n, self.A, self.Choices, self.B = rng, n, A, Choices, B
        self.shared = [T.alloc_shared((n, n), T.float16) for _ in range(3)]
        self.halves = [*self.shared, T.alloc_fragment((n, n), T.float16)]
        self.acc = T.alloc_fragment((n, n), T.float32)
        self.tiles = [*self.halves, self.acc]
        self.vectors = [allocate((n,), T.float32) for allocate in (T.alloc_fragment, T.alloc_shared)]

    def kernel(self):
        for value, tile in enumerate([*self.tiles, *self.vectors]):
            T.fill(tile, value - 3)
        for tile in self.rng.sample(self.tiles, 3):
            self.load(0, tile)
        self.block(0, depth=0)
        for slot, tile in enumerate(self.tiles):
            T.atomic_add(self.B[slot, :, :], tile)
        for row, vector in enumerate(self.vectors):
            T.atomic_add(self.B[SLOTS - 1, row, :], vector)

    def block(self, k, depth):
        kinds = [self.load, self.load, self.store, self.copy, self.mix, self.reduce, self.gemm, self.gemm]
        for _ in range(self.rng.randint(2, 5 - depth)):
            if depth < 2 and self.rng.random() < 0.35 - 0.15 * depth:
                self.rng.choice([self.loop, self.loop, self.branch])(k, depth + 1)
            else:
                self.rng.choice(kinds)(k)

    def loop(self, k, depth):
        trips = self.rng.choice([1, 2, 4, self.Choices[k + self.rng.randrange(4)]])
        loop(trips, self.rng.randint(0, 3), lambda inner: self.block(k + inner, depth))

    def branch(self, k, depth):
        branch(self.Choices[k + 1] > 1, lambda: self.block(k, depth), lambda: self.rng.random() < 0.5 or self.load(k))

    def load(self, k, tile=None):
        top, left = self.rng.choice([0, 0, 3, 8 * k]), self.rng.choice([0, 0, 8, 5])
        T.copy(self.A[k + self.rng.randrange(3), top, left], self.rng.choice(self.halves) if tile is None else tile)

    def store(self, k):
        T.copy(self.rng.choice(self.tiles), self.B[(k + self.rng.randrange(SLOTS)) % SLOTS, :, :])

    def copy(self, k):
        source = self.rng.choice(self.halves)
        result = self.rng.choice([tile for tile in self.tiles if tile is not source])
        rows = self.rng.choice([self.n, self.n, 8])
        T.copy(source[self.n - rows :, :], result[:rows, :])

    def mix(self, k):
        extents = self.rng.choice([self.n, self.n, 5]), self.n
        choices = map(self.rng.choice, (self.vectors, SOURCES, (0, 1)))
        mix(*self.rng.sample(self.tiles, 2), *choices, extents)

    def reduce(self, k):
        reduce = self.rng.choice([T.reduce_sum, T.reduce_max, T.reduce_min])
        reduce(*map(self.rng.choice, (self.tiles, self.vectors, (0, 1), (False, True))))

    def gemm(self, k):
        a, b = self.rng.choice(self.halves), self.rng.choice([*self.shared, *self.halves])
        flags = [False, False, True], [False, True], list(T.GemmWarpPolicy), [False, True, k == 0]
        T.gemm(a, b, self.acc, *map(self.rng.choice, flags))


def random_case(seed):
    """A program, its inputs, and what the interpreter makes of them."""
    rng, draw = random.Random(seed), Draw(seed)
    n, threads = rng.choice([(16, 32), (24, 96), (32, 64), (32, 128), (64, 128), (64, 128), (64, 256)])

    @T.prim_func
    def main(A: T.Tensor((8, n + 8, n + 8), T.float16), Choices: T.Tensor((8,), T.int32), B: T.Tensor((SLOTS, n, n))):
        with T.Kernel(1, threads=threads):
            Writer(rng, n, A, Choices, B).kernel()

    args = draw.integers(8, n + 8, n + 8), draw.integers(8, dtype="int32", low=0)
    expected = np.zeros((SLOTS, n, n), "float32")
    interpret(main.program, [*args, expected])
    assert np.isfinite(expected).all() and expected.any()
    return main, args, expected


USUAL = (*range(6), 43, 57, 68)  # the last three convert layouts by shuffles
SEEDS = pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in USUAL else pytest.mark.sweep) for n in range(300)]
)


@SEEDS
def test_each_tile_pass_keeps_the_meaning(target, seed):
    main, args, expected = random_case(seed)
    context = context_for(main.program, 0, parse_target(target), Options())
    body = context.kernel.body
    for step in TILE_PASSES:
        body = step(body, context)
        changed = replace(main.program, kernels=(replace(context.kernel, body=body),))
        verify(changed)
        interpret(changed, [*args, result := np.zeros_like(expected)])
        np.testing.assert_array_equal(result, expected, err_msg=step.__name__)


@pytest.mark.filterwarnings("ignore::tilec.TilecWarning")
@SEEDS
def test_built_code_keeps_the_meaning(run, target, seed):
    main, args, expected = random_case(seed)
    check(run, target, main, *args, Out(expected, initial=0))
