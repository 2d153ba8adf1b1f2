"""The machine on which trials run."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass

from tilec.cost.rates import COPY_SHARE, Rates, rates_of
from tilec.hardware.targets import DEFAULT_TARGET, Feature, Target
from tilec.measuring.timers import GpuTimer, SimulatorTimer, Timer
from tilec.runtime import driver
from tilec.runtime.targets import target_of
from tilec.toolchain import tools

_PORTABLE = (9, 0)  # what earlier targets use, every later card has


@dataclass(frozen=True)
class Machine:
    card: str | None
    target: Target
    nvcc: str | None
    timer: type[Timer]
    has_torch: bool
    sms: int | None = None
    memory: float | None = None  # bytes a second

    def rates(self, target: Target) -> Rates:
        return rates_of(target, self.sms, self.memory) if target == self.target else rates_of(target)

    def why_not_timed(self, target: Target) -> str | None:
        if self.card is None:
            return "there is no GPU"
        is_older = target.capability < _PORTABLE and not target.has(Feature.TMA)
        fits = target.capability <= self.target.capability and target.shared_bytes <= self.target.shared_bytes
        if target != self.target and not (is_older and fits):
            return f"{self.card} cannot run {target}"
        return "nvcc is missing" if self.nvcc is None else None if self.has_torch else "timing needs torch"


def this_machine(_: object = None) -> Machine:
    """The argument keeps an executor from answering with an earlier result."""
    try:
        nvcc = tools.version(tools.find("nvcc"))
    except tools.MissingToolError:
        nvcc = None
    has_torch = importlib.util.find_spec("torch") is not None
    if not driver.is_available():
        return Machine(None, DEFAULT_TARGET, nvcc, SimulatorTimer, has_torch)
    card, keys = driver.current_device(), driver.bindings().CUdevice_attribute
    kilohertz, bits = (
        int(driver.call("cuDeviceGetAttribute", key, card.handle))
        for key in (keys.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, keys.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)
    )
    memory = COPY_SHARE * 2 * kilohertz * 1e3 * bits / 8
    return Machine(card.name, target_of(card), nvcc, GpuTimer, has_torch, card.multiprocessors, memory)


def gpus_named(card: str | None) -> tuple[int, ...]:
    """A rank of a distributed job keeps to its own GPU, since the others are busy."""
    if card is None or not driver.is_available():
        return ()
    is_rank = "LOCAL_RANK" in os.environ
    indices = [driver.current_device().index] if is_rank else range(driver.call("cuDeviceGetCount"))
    return tuple(index for index in indices if driver.device(index).name == card)
