"""Calls that go straight to an earlier launch's plan, among calls that only look like that one."""

import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import tilec
import tilec.language as T
from tilec.runtime import driver, entry


def program():
    n, step = T.dynamic("n"), T.dynamic("step")

    @T.prim_func
    def affine(X: T.StridedTensor((n,), (step,)), Unused: T.Tensor((4,)), Y: T.Tensor((n,)), a: T.float32, b: T.int32):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = X[i] * a if b == 0 else X[i] + b

    return affine


def check_calls(place):
    """`place` puts a numpy array on the card."""
    import torch

    kernel, draw, searches = tilec.compile(program(), target="sm_80"), random.Random(0), []
    source, target, unused = (place(np.arange(1, n + 1, dtype="float32")) for n in (64, 32, 4))
    kernel(source[:8], None, target[:8], 1.0, 0)
    launcher = kernel._launcher

    def counting(args):
        searches.append(None)
        return launcher(args)

    counting.layout_of, kernel._launcher = launcher.layout_of, counting
    launches = 0
    for _ in range(300):
        n, step, a, b = draw.choice([8, 12]), draw.choice([1, 2]), draw.choice([0.0, -0.0, 2]), draw.choice([0, 0, 3])
        x, y = source[::step][:n], target.fill_(np.nan).detach()[:n]
        oddity = draw.choice(["negated", "gradient", "no_grad", "dtype", "length", *[None] * 7])
        x = torch._neg_view(x) if oddity == "negated" else x.view(torch.int32) if oddity == "dtype" else x
        x.requires_grad_(oddity in ("gradient", "no_grad"))
        args = x, draw.choice([None, None, unused]), y[1:] if oddity == "length" else y, a, b
        if oddity in ("dtype", "length"):
            with pytest.raises(tilec.ArgumentError):
                kernel(*args)
            continue
        if oddity == "negated":  # a copy of it would lie outside the stand-in's memory
            with pytest.raises(tilec.ArgumentError, match="negates"):
                kernel(source[::step][:n], args[1], torch._neg_view(y), a, b)
            continue
        version = y._version
        with torch.set_grad_enabled(oddity != "no_grad"):
            kernel(*args)
        expected = np.arange(1, 65, dtype="float32")[::step][:n]
        expected = expected + b if b else expected * np.float32(a)
        assert np.array(y.tolist(), "float32").tobytes() == expected.tobytes()
        assert y._version > version and y.requires_grad == (oddity == "gradient")
        launches += 1
    assert launches - len(searches) > 50

    # A transform or a trace has to see even a call that was just made without it.
    x, y, seen = source[:8], target.detach()[:8], []
    kernel = tilec.compile(program(), target="sm_80")
    with mock.patch.object(entry, "run_visibly", lambda _, launch, args: seen.append(args) or launch(args)):
        for _ in range(3):
            kernel(x, None, y, 1.0, 0)
        assert len(seen) == 1
        torch.vmap(lambda row: kernel(x, None, y, 1.0, 0) or row)(torch.zeros(1))
        assert len(seen) == 2


@pytest.mark.gpu
def test_on_the_card():
    torch = pytest.importorskip("torch")
    check_calls(lambda array: torch.from_numpy(array).cuda())


def test_on_the_fake_driver(request):
    """In a process of its own, where all tensors claim to be on a card."""
    pytest.importorskip("torch")
    if driver.is_available():  # no mark, which would ask in that process too, before the stand-in is there
        pytest.skip("a real driver is loaded")
    subprocess.run([sys.executable, "-m", "tests.runtime.test_entry"], cwd=request.config.rootpath, check=True)


if __name__ == "__main__":
    import torch

    from tests.runtime.fake_driver import CONTEXTS, FakeDriver

    def on_fake_card(array):
        host = fake.allocate(array.nbytes).view(array.dtype)
        host[...] = array
        return torch.from_numpy(host)

    fake = FakeDriver()
    fake.install()
    fake.contexts.stack[:] = CONTEXTS[:1]
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.Tensor.is_cuda, torch.Tensor.get_device = True, lambda self: 0
    check_calls(on_fake_card)
