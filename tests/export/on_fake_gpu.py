"""Loaded kernels and XLA's handlers on the fake driver. test_loading.py runs this file in a process of its own."""

import contextlib
import ctypes
import functools
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.export.jax_checks import CHECKS, TOTAL, X, assert_equal, check_updates_inside_vmap_and_scan, jax
from tests.export.programs import gemm_inputs, gemm_kernel, mixed_kernel, mixed_result, product
from tests.runtime.fake_driver import CLUSTER, FakeDriver
from tests.runtime.in_place import shift_add
from tests.runtime.launches import launch_probe
from tests.runtime.programs import axpy_kernel, integers
from tilec.runtime import driver, memory
from tilec.runtime.arrays import Array

fake = FakeDriver()
XLA_STREAM = 0x77
XLA_TYPE_BYTES = {4: 4, 6: 1, 10: 2, 11: 4}


@pytest.fixture(scope="module", autouse=True)
def fake_gpu():
    fake.install()


@pytest.fixture(scope="module")
def shim():
    from tilec.runtime.xla.handler import shared_library

    library = shared_library(Path(__file__).with_name("xla_on_host.cc").read_text())
    library.call_on_host.restype, library.kept = ctypes.c_void_p, []
    return library


@pytest.fixture
def cpu_as_gpu(shim, monkeypatch):
    """XLA's CPU runtime takes the GPU's branch, and calls its handlers."""
    from tilec.runtime.xla import calls, handler

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    def note(address, elements, dtype):
        if not any(block.ctypes.data == address for block in fake.memory):
            fake.memory.append(
                np.ctypeslib.as_array((ctypes.c_uint8 * (elements * XLA_TYPE_BYTES[dtype])).from_address(address))
            )

    def register(name, real):
        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        def on_host(frame):
            fake.memory.clear()
            return shim.call_on_host(ctypes.c_void_p(frame), real, shim.note)

        shim.kept.append(on_host)
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(on_host), platform="cpu")

    choose, shim.note = jax.lax.platform_dependent, note
    monkeypatch.setattr(handler, "_register", register)
    monkeypatch.setattr(calls, "_HOST", "no such platform")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, cuda: choose(*args, cpu=cuda, cuda=cpu))


@pytest.mark.parametrize("check", CHECKS)
def test_xla_launches_on_its_own_stream(check, cpu_as_gpu, shim, tmp_path):
    fake.launches.clear()
    check("sm_90a", tmp_path)
    assert {launch.stream for launch in fake.launches} == {XLA_STREAM}
    assert ctypes.c_int.in_dll(shim, "lent_blocks").value == 0


def test_an_update_is_right_if_xla_gives_its_result_other_memory(cpu_as_gpu, monkeypatch):
    """As it does on a GPU, when it fuses the call with a loop's slices."""
    call = jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *args, **more: call(*args, **more | {"input_output_aliases": {}}))
    jax.clear_caches()
    check_updates_inside_vmap_and_scan()


def test_the_handler_unmarks_the_maps_of_small_tensors(cpu_as_gpu, monkeypatch):
    monkeypatch.setattr(fake, "marks_all_as_large", True)
    a, b = gemm_inputs(8)
    assert_equal(jax.jit(gemm_kernel())(a, b), product(a, b))
    assert {arg[10] >> 5 & 1 for arg in fake.launches[-1].args if len(arg) == 128} == {0}


def exported(program, folder):
    """Its C launch function, and the loaded kernel."""
    tilec.compile(program).export(folder / "out", c="launch")
    subprocess.run(["g++", "-shared", "-fPIC", "-xc++", folder / "out/launch.cu", "-o", folder / "c.so"], check=True)
    return ctypes.CDLL(str(folder / "c.so")).launch, tilec.load(folder / "out")


def test_an_export_knows_how_far_a_pointer_reaches_and_that_it_must_not_be_null(tmp_path, monkeypatch):
    @T.prim_func
    def double(x: T.ptr, Y: T.Tensor((64,), "float32")):
        with T.Kernel(2, threads=32) as block:
            X = T.make_tensor(x, (64,), "float32")
            for i in T.Parallel(32):
                Y[block * 32 + i] = 2 * X[block * 32 + i]

    in_c, loaded = exported(double, tmp_path)
    in_c.argtypes = [ctypes.c_void_p] * 3
    monkeypatch.setattr(fake, "memory", [])
    whole = fake.allocate(4 * 128).view("float32")
    whole[:] = integers(128)
    first, y = whole.ctypes.data, Array(whole[64:].ctypes.data, (64,), (1,), "float32", 0, None)
    for address, complaint in ((first + 4, "`x` and `Y` share memory"), (0, "`x` is null")):
        assert in_c(address, y.address, XLA_STREAM) == 1
        with pytest.raises(tilec.ArgumentError, match=complaint):
            loaded(address, y)
    for address in (first, y.address):
        assert in_c(address, y.address, XLA_STREAM) == 0
    loaded(y.address, y)
    assert_equal(whole[64:], 8 * integers(128)[:64])


def test_c_and_python_agree_on_which_views_of_one_allocation_may_be_passed(tmp_path, monkeypatch):
    in_c, loaded = exported(shift_add(columns=8), tmp_path)
    in_c.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 3 + [ctypes.c_void_p]
    monkeypatch.setattr(fake, "memory", [])
    whole, draw, verdicts = fake.allocate(4 * 256).view("float32"), random.Random(0).choice, set()
    for _ in range(120):
        rows, starts, pitches = (
            draw((1, 2, 5)),
            *([draw(x), draw(x)] for x in ((0, 0, 1, 8, 24), (0, 4, 8, 16, 17, 32))),
        )
        cells = [
            start + pitch * np.arange(rows)[:, None] + np.arange(8)
            for start, pitch in zip(starts, pitches, strict=True)
        ]
        is_one, are_apart = np.array_equal(*cells), not np.intersect1d(*cells).size
        is_legal = np.unique(cells[1]).size == cells[1].size and (is_one or are_apart)
        verdicts.add((is_legal, is_one))
        x, y = (
            Array(whole[at:].ctypes.data, (rows, 8), (n, 1), "float32", 0, None)
            for at, n in zip(starts, pitches, strict=True)
        )
        expected = integers(256)
        if is_legal:
            expected[cells[1]] = 2 * expected[cells[0]] + 1
        whole[:] = integers(256)
        assert in_c(x.address, y.address, rows, *pitches, XLA_STREAM) == (0 if is_legal else 1)
        assert_equal(whole, expected)
        whole[:] = integers(256)
        with contextlib.nullcontext() if is_legal else pytest.raises(tilec.ArgumentError, match="share memory"):
            loaded(x, y)
        assert_equal(whole, expected)
    assert len(verdicts) == 4


def test_only_a_traced_scalar_makes_the_handler_wait(cpu_as_gpu):
    kernel = mixed_kernel("sm_90a")
    for function, waits in ((lambda x, a: kernel(x, None, 2.0, 1, x), 0), (lambda x, a: kernel(x, None, a, 1, x), 1)):
        fake.queries.clear()
        assert_equal(jax.jit(function)(X, 2.0)[0], mixed_result(X, 2, 1))
        assert fake.queries.count(f"wait for {XLA_STREAM}") == waits


def test_c_gives_a_captured_launch_a_counter_of_its_own(cpu_as_gpu, monkeypatch):
    kernel = launch_probe(cluster=2, cooperative=True)
    probe = jax.jit(kernel)

    def slot():
        rows = np.asarray(probe(np.full((8, 4), -9, "int32")))
        assert_equal(rows[:, 0], [6] * 6 + [-9] * 2)
        assert_equal(rows[:6, 2], range(6))
        return rows[0, 1]

    assert [slot(), slot()] == [0, 0]
    monkeypatch.setattr(fake, "capturing", {XLA_STREAM})
    assert [slot(), slot()] == [1, 2]


def test_a_loaded_kernel_launches_what_the_compiled_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(fake, "memory", [])
    mixed_kernel().export(tmp_path / "mixed")
    gemm_kernel().export(tmp_path / "gemm")
    x, total = map(memory.upload, (X, TOTAL))
    assert_equal(memory.download(tilec.load(tmp_path / "mixed")(x, None, 0.5, 3, total)), mixed_result(X, 0.5, 3))
    assert_equal(memory.download(total), TOTAL + X)
    assert fake.launches[-1].attributes[CLUSTER] == 2
    a, b = gemm_inputs(500)
    for kernel in (gemm_kernel(), tilec.load(tmp_path / "gemm")):
        assert_equal(memory.download(kernel(memory.upload(a), memory.upload(b))), product(a, b))
    compiled, loaded = fake.launches[-2:]
    assert (compiled.grid, compiled.attributes, compiled.ptx) == (loaded.grid, loaded.attributes, loaded.ptx)


@pytest.mark.parametrize(
    ("target", "card", "runs"),
    [("sm_80", (8, 9), True), ("sm_80", (9, 0), False), ("sm_89", (8, 6), False), ("sm_90a", (10, 0), False)],
)
def test_an_export_for_another_gpu_is_refused(target, card, runs, tmp_path, monkeypatch):
    axpy_kernel(target=target).export(tmp_path / "axpy")
    monkeypatch.setattr(fake, "capability", card)
    monkeypatch.setattr(driver, "device", functools.cache(driver.device.__wrapped__))
    kernel, x = tilec.load(tmp_path / "axpy"), integers(4, 64)
    if runs:
        assert_equal(memory.download(kernel(memory.upload(x), memory.upload(x), 2.0)), 3 * x)
    else:
        with pytest.raises(tilec.DeviceError, match=f"exported for {target}; Fake GPU is sm_{card[0]}{card[1]}"):
            kernel(memory.upload(x), memory.upload(x), 2.0)
