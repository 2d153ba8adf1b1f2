"""The runtime under many processes, threads, launches and compiles."""

import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilec
import tilec.language as T
from tilec.ir import expr
from tilec.toolchain import nvcc

pytestmark = pytest.mark.slow


def adding(amount, dtype="int32"):
    n = T.dynamic("n", "int64")

    @T.prim_func
    def add(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 4096)) as block:
            for i in T.Parallel(4096):
                Y[block * 4096 + i] = X[block * 4096 + i] + amount

    return add


def build_and_check(*amounts):
    x = np.arange(100, dtype="int32")
    for amount in map(int, amounts):
        assert (tilec.compile(adding(amount), out_idx=-1, target="sm_80").simulate(x) == x + amount).all()


def python(code, *args, **options):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, args)], **options)


@pytest.mark.parametrize("processes", [4, pytest.param(16, marks=pytest.mark.sweep)])
def test_processes_share_a_cache_while_some_are_killed_and_entries_are_damaged(tmp_path, processes):
    folder, rng = tmp_path / "mémoire cachée", random.Random(0)
    environment = {**os.environ, "TILEC_CACHE_DIR": str(folder), "TILEC_CACHE_MB": "0.1", "TMPDIR": str(tmp_path)}
    code = "import sys; from tests.runtime.test_stress import build_and_check; build_and_check(*sys.argv[1:])"
    workers = [python(code, 0, n + 1, 0, env=environment, start_new_session=True) for n in range(processes)]
    victims, damaged = workers[::4], 0
    while any(worker.poll() is None for worker in workers):
        time.sleep(0.1)
        if not (entries := list(folder.glob("*/*"))):
            continue
        if victims and (victim := victims.pop()).poll() is None:
            os.killpg(victim.pid, signal.SIGKILL)
        try:
            with rng.choice(entries).open("r+b") as entry:
                entry.seek(rng.randrange(2000))
                entry.truncate() if damaged % 2 else entry.write(b"altered")
            damaged += 1
        except FileNotFoundError:
            pass
    assert damaged and [worker.returncode for n, worker in enumerate(workers) if n % 4] == [0] * (processes * 3 // 4)


def test_the_same_program_gives_the_same_bytes_in_any_process():
    code = """if True:
        import hashlib
        from examples.attention import attention
        from examples.attention_backward import attention_backward
        from tilec.compiler import compile_program
        from tilec.hardware.targets import TARGETS
        for func in (attention(1, 2, 500, 64, True), attention_backward(1, 2, 500, 64, True)):
            for name in ("sm_80", "sm_90a", "sm_100a"):
                print(hashlib.sha256(compile_program(func.program, TARGETS[name]).source.encode()).hexdigest())
    """
    runs = [python(code, env={**os.environ, "PYTHONHASHSEED": seed}, stdout=subprocess.PIPE) for seed in "123"]
    outputs = {each.communicate()[0] for each in runs}
    assert len(outputs) == 1 and len(outputs.pop().split()) == 6


def test_threads_compile_and_simulate_at_once():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build_and_check, [1, 2] * 4))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_compiles_and_simulates():
    build_and_check(1)
    child = multiprocessing.get_context("fork").Process(target=build_and_check, args=(1, 2))
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.sweep)])
def test_compiles_leave_nothing_behind(monkeypatch, count):
    def compile_many(amounts):
        for amount in amounts:
            tilec.compile(adding(amount), target="sm_80")
        for cache in vars(expr).values():
            if hasattr(cache, "cache_info") and cache.cache_info().maxsize:  # bounded, but slow to fill
                cache.cache_clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    binary = nvcc.build(tilec.compile(adding(0), target="sm_80").get_kernel_source(), "sm_80")
    monkeypatch.setattr("tilec.runtime.variants.build", lambda *_: binary)
    tracemalloc.start()
    try:
        before, after = compile_many(range(20)), compile_many(range(20, 20 + count))
    finally:
        tracemalloc.stop()
    assert after - before < 1000 * count  # less than one kernel's source each


@pytest.mark.gpu
def test_a_tensor_may_have_more_than_two_billion_elements():
    torch = pytest.importorskip("torch")
    x = torch.randint(100, (2**31 + 4101,), dtype=torch.int8, device="cuda")
    y = torch.full_like(x, -1)
    tilec.compile(adding(3, "int8"))(x, y)
    assert torch.equal(y, x + 3)


@pytest.mark.gpu
@pytest.mark.sweep
def test_a_million_launches_with_changing_pointers_take_no_more_memory():
    torch = pytest.importorskip("torch")
    kernel, rows = tilec.compile(adding(1)), torch.zeros(1009 + 1013, 64, dtype=torch.int32, device="cuda").unbind()

    def launch(count):
        for n in range(count):
            kernel(rows[n % 1009], rows[1009 + n % 1013])
        torch.cuda.synchronize()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, torch.cuda.memory_allocated()

    (host, device), (later_host, later_device) = launch(20_000), launch(1_000_000)
    assert later_host - host < 20_000 and later_device == device and all(row.eq(1).all() for row in rows[1009:])
