"""Kernels with a chosen speed and a chosen flaw, and a card that times them by their simulated instructions."""

import dataclasses
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import tilec
import tilec.language as T
from tilec.autotuner import machine
from tilec.measuring.timers import SimulatorTimer

real_machine = machine.this_machine


class ClockedTimer(SimulatorTimer):
    def run(self, kernel, args):
        if "crash" in kernel.prim_func.script():
            os.kill(os.getpid(), signal.SIGKILL)
        super().run(kernel, args)

    def race(self, kernels, arguments, budget):
        for kernel in kernels:
            self.run(kernel, arguments.sets(1)[0])
        return [kernel.last_report.instructions / 1000 for kernel in kernels]


def a_card(_=None):
    """The GPU, if there is one."""
    real = real_machine()
    return real if real.card else dataclasses.replace(real, card="Clocked", timer=ClockedTimer)


def no_card(_=None):
    return dataclasses.replace(real_machine(), card=None, timer=SimulatorTimer)


@T.macro
def dawdle(iterations, spare=1):
    counter = T.alloc_shared((spare,), "int32")
    if T.get_thread_binding() == 0:
        counter[0] = 0
    for _ in T.serial(iterations):
        T.atomic_add(counter[0], 1)


def double(n, delay=1, flaw=None, threads=32, spare=1):
    """Out = 2 A, and A gains 1 in place."""

    @T.prim_func
    def double_kernel(A: T.Tensor((n,), "float32"), Out: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 32), threads=threads) as block:
            dawdle(2_000_000_000 if flaw == "hang" else 20 * delay, spare)
            if flaw in ("fault", "crash"):
                T.device_assert(A[0] > 1e30, flaw)
            for i in T.Parallel(16 if flaw == "lazy" else 32):
                x = A[block * 32 + i]
                Out[block * 32 + i] = T.sqrt(-1 - x * x) if flaw == "nan" else x * (3 if flaw == "wrong" else 2)
                A[block * 32 + i] = x + 1

    if flaw == "raise":
        raise ValueError("no such kernel")
    return double_kernel


DELAYS = [{"delay": 9}, {"delay": 1}, {"delay": 5}]


def tuned(configs=DELAYS, **options):
    options = {"warmup": 0, "rep": 10, **options}
    return tilec.autotune(configs=configs, **options)(tilec.jit(double, out_idx=-1))


class Watcher(ThreadPoolExecutor):
    """Counts the jobs that pass through it."""

    def __init__(self):
        super().__init__(2)
        self.builds = self.timings = 0

    def submit(self, function, task):
        job = getattr(task, "job", b"")
        self.builds += b"build" in job[:80]
        self.timings += b"Bench.trial" in job[:80] and b"Budget" in job
        return super().submit(function, task)
