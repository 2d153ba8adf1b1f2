"""Timing and checking kernels. It needs torch."""

from tilec.runtime.profiler import Profiler
from tilec.runtime.supply import TensorSupplyType
from tilec.runtime.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
