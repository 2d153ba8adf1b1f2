"""Tuned functions whose surroundings change, and in a model that is copied, pickled or compiled."""

import copy
import pickle
import types

import pytest

import tilec
import tilec.language as T
from tests.autotuner.support import DELAYS, Watcher, dawdle, tuned

torch = pytest.importorskip("torch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@tilec.autotune(block=[32, 64], where=lambda block: block > 0, buckets={"n": [32, 256]})
@tilec.jit
def halve(X: T.Tensor((T.dynamic("n"),)), block=32):
    Y = T.empty(X.shape)
    with T.Kernel(T.ceildiv(X.shape[0], block), threads=32) as b:
        for i in T.Parallel(block):
            Y[b * block + i] = X[b * block + i] / 2
    return Y


def test_another_program_is_tuned_again(card):
    settings, traces = types.SimpleNamespace(best=1, factor=2), [0]

    @tilec.autotune(configs=DELAYS[1:], warmup=0, rep=10, executor=(watcher := Watcher()))
    @tilec.jit
    def scale(X: T.Tensor((32,)), delay=1):
        traces[0] += 1
        Y = T.empty((32,))
        with T.Kernel(1, threads=32):
            dawdle(20 if delay == settings.best else 400)
            for i in T.Parallel(32):
                Y[i] = X[i] * settings.factor
        return Y

    x = torch.randn(32, device=DEVICE)
    for best, factor in ((1, 2), (5, 3)):
        settings.best, settings.factor = best, factor
        assert torch.equal(scale(x), x * factor) and scale.compile(x).config == {"delay": best}
        before = traces[0], watcher.timings
        assert torch.equal(scale(x), x * factor) and (traces[0], watcher.timings) == before


def test_copies_and_pickles_run(no_card):
    x = torch.randn(40, device=DEVICE)
    for held in (halve, halve.compile(x), halve.compile(x).for_sizes(n=40)):
        held(x)
        for twin in (copy.deepcopy(held), copy.copy(held), pickle.loads(pickle.dumps(held))):
            assert torch.equal(twin(x), x / 2)
        assert torch.equal(torch.compile(lambda x, f=held: f(x + 1) * 3, backend="eager")(x), (x + 1) / 2 * 3)
    factory = tuned(DELAYS[:2])
    assert pickle.loads(pickle.dumps(factory))(32).config == factory(32).config
