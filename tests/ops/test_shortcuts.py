"""A shortcut must give what the whole way gives, and step aside wherever torch wants to see the operator."""

import contextlib
import gc
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_attention import exact, tensors
from tilec import compiler, ops
from tilec.errors import ArgumentError
from tilec.ops import blocks, matmul_op
from tilec.ops.kernels.matmul import matmul
from tilec.runtime import driver


@contextlib.contextmanager
def no_whole_way():
    with mock.patch.object(blocks.Family, "__call__", side_effect=AssertionError("the call went the whole way")):
        yield


def check_products():
    for seed in range(3):
        both = normal(2, 2, 12, 64, seed=seed)  # the first call's operands share a storage
        a, b = both[0], normal(24, 64, seed=seed) if seed else both[1].flatten(0, 1)
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        wide, d_out = [x.detach().double().requires_grad_() for x in (a, b)], normal(2, 12, 24, seed=seed)
        with no_whole_way() if seed else contextlib.nullcontext():
            ops.matmul(a, b.T).mul_(2).backward(d_out)
            with torch.no_grad():
                assert_near(ops.matmul(a, b.T), wide[0] @ wide[1].T)
        (2 * wide[0] @ wide[1].T).backward(d_out.double())
        assert_near(a.grad, wide[0].grad)
        assert_near(b.grad, wide[1].grad)
    dead = weakref.ref(a.untyped_storage())
    ops.matmul(a[:, :5], b.T)
    del a, b, both
    gc.collect()
    assert dead() is None  # no plan has kept the tensors that it was made for


def check_attention(**keywords):
    for seed in range(2):
        q, k, v = (x.detach().roll(seed, 2).requires_grad_() for x in tensors(heads=4, kv_heads=2, queries=40))
        wanted, d_out = exact(q, k, v, **keywords)[0], normal(*q.shape, seed=seed)
        with no_whole_way() if seed else contextlib.nullcontext():
            out = ops.attention(q, k, v, enable_gqa=True, **keywords)
            gradients = torch.autograd.grad(out, (q, k, v), d_out)
        assert_near(out, wanted)
        for ours, theirs in zip(gradients, torch.autograd.grad(wanted, (q, k, v), d_out.double()), strict=True):
            assert_near(ours, theirs.double(), roundings=4)


@pytest.mark.slow
def test_later_calls_skip_the_whole_way_and_see_their_own_tensors():
    check_products()
    check_attention(is_causal=True)


def test_what_layouts_do_not_tell_is_still_seen():
    memory, b = normal(3 * 8 * 64), normal(64, 64).T

    def rows(start):
        return memory[start : start + 8 * 64].view(8, 64)

    for a, out in ((rows(0), rows(1024)), (rows(1), rows(1024)), (rows(0), rows(64))):  # skewed, then overlapping
        wanted, version = a.double() @ b.double(), out._version
        assert ops.matmul(a, b, out=out) is out and out._version > version
        assert_near(out, wanted)
    assert_near(ops.matmul(rows(0)._neg_view(), b), -rows(0).double() @ b.double())
    ops.matmul(rows(0), b)
    a = rows(0).clone()
    a.untyped_storage().resize_(64)
    with pytest.raises(ArgumentError, match="needs 1,024 bytes of its storage"):
        ops.matmul(a, b)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_casts_and_copies_are_made_again_at_each_call(mode):
    for seed in range(2):
        a, b = normal(8, 128, dtype=torch.float32, seed=seed)[:, ::2], normal(64, 64, seed=seed).T
        with mode(), torch.autocast(DEVICE, torch.bfloat16), no_whole_way() if seed else contextlib.nullcontext():
            out = ops.matmul(a, b)
        assert_near(out, a.bfloat16().double() @ b.double())


def test_modes_and_the_profiler_see_the_operator_after_a_shortcut_was_made():
    from torch.utils.flop_counter import FlopCounterMode

    a, b = normal(8, 64), normal(64, 64).T
    ops.matmul(a, b)
    with FlopCounterMode(display=False) as counter:
        ops.matmul(a, b)
    with torch.autograd.profiler.profile() as profile:
        ops.matmul(a, b)
    assert counter.get_total_flops() == 2 * 8 * 64 * 64
    assert "tilec::matmul" in [event.name for event in profile.function_events]


def test_a_checkpoint_may_take_a_shortcut_in_only_one_of_its_runs():
    a, b = normal(2, 12, 64, grad=True), normal(24, 64)
    with torch.overrides.BaseTorchFunctionMode():
        out = torch.utils.checkpoint.checkpoint(ops.matmul, a, b.T, use_reentrant=False)
    out.backward(d_out := normal(2, 12, 24))
    assert_near(a.grad, d_out.double() @ b.double())


def test_a_warm_up_runs_nothing_and_leaves_the_compiler_nothing_to_do(monkeypatch):
    def new_process():
        configs = [{"block_M": 16, "block_N": width, "threads": 128} for width in (32, 64)]
        family = blocks.Family(matmul, lambda *_: configs)
        monkeypatch.setattr(matmul_op, "MATMUL", lambda rows: family)

    a, b = normal(8, 64), normal(64, 64).T
    new_process()
    out = torch.zeros(8, 64, dtype=a.dtype, device=DEVICE)
    assert ops.warm_up(lambda: ops.matmul(a, b, out=out), lambda: ops.matmul(a[:7], b)) == 1
    assert not out.any()
    new_process()
    for name in ("schedule_that_fits", "hoped_divisors"):
        monkeypatch.setattr(compiler, name, None)
    monkeypatch.setattr(blocks, "was_ever_tuned", lambda name: False)
    assert_near(ops.matmul(a, b), a.double() @ b.double())


@pytest.mark.slow
@pytest.mark.parametrize("check", ["products", pytest.param("attention", marks=pytest.mark.sweep)])
def test_on_the_fake_driver(request, check):
    """In a process of its own, where all tensors claim to be on a card."""
    if driver.is_available():
        pytest.skip("a real driver is loaded")
    subprocess.run([sys.executable, "-m", "tests.ops.test_shortcuts", check], cwd=request.config.rootpath, check=True)


if __name__ == "__main__":
    import ctypes

    from tests.runtime.fake_driver import CONTEXTS, FakeDriver

    def data_ptr(tensor, plain=torch.Tensor.data_ptr):
        """Tells the simulator of the storage, and forgets those whose place it has taken."""
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if size:
            fake.memory[:] = [x for x in fake.memory if not -x.size < x.ctypes.data - start < size]
            fake.memory.append(np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start)))
        return plain(tensor)

    fake, empty_strided = FakeDriver(), torch.empty_strided
    fake.install()
    fake.contexts.stack[:] = CONTEXTS[:1]
    blocks.was_ever_tuned = lambda name: False
    torch._C._cuda_getCurrentRawStream = lambda device: 7
    torch.Tensor.is_cuda, torch.Tensor.get_device, torch.Tensor.data_ptr = True, lambda self: 0, data_ptr
    torch.empty_strided = lambda *layout, dtype, device: empty_strided(*layout, dtype=dtype)
    if sys.argv[1] == "products":
        check_products()
    else:
        fake.contexts.stack.clear()  # as in autograd's threads
        check_attention(is_causal=True)
    assert len(fake.launches) >= 12 and {launch.stream for launch in fake.launches} == {7}
