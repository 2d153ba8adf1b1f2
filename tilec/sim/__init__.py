"""Runs PTX on the CPU, and reports races, deadlocks and bad accesses with their source lines.

It is written from the hardware's description and uses none of the compiler's tables, so that a wrong one shows here.

These simplifications can hide a fault:

- Clusters run one at a time, unless they signal each other or the launch is cooperative. Only a tensor map that the
  cluster itself changed needs fences.
- Until an array is written, only eight clusters' reads of each element are remembered. In an array above 256 MiB, races
  within one warp and its copies are missed.
- One lane's acquire counts for its whole warp after any warp-wide instruction, and only a warp's latest read of an
  address is remembered.
- A relaxed cluster barrier orders memory like a plain one, except that mbarriers need `fence.mbarrier_init` first.
  Within a cluster every atomic read acquires, and any fence makes its warp's later atomics release. Fences' state
  spaces are ignored.
- An `and`, `or` or `cas` that can change only one byte of a word counts as an access to that byte. Where nvcc widens a
  load and marks the bytes that it uses, only those are checked.
- A strided array is checked against its first and last byte, not its gaps.
- Each block has all of tensor memory. tcgen05 races are tracked in groups of 16 lanes, disabled or not, and a thread's
  commits arrive in order.
"""

from tilec.sim.faults import (
    AccessError,
    DeadlockError,
    ExitError,
    ProtocolError,
    RaceError,
    TrapError,
    UnsupportedError,
)
from tilec.sim.launch import Argument, run_ptx
from tilec.sim.machine import Order
from tilec.sim.memory import SharedBuffer
from tilec.sim.program import Module, parse
from tilec.sim.report import Form, Report, Traffic
from tilec.sim.tensormap import TensorMap

__all__ = [
    "AccessError",
    "Argument",
    "DeadlockError",
    "ExitError",
    "Form",
    "Module",
    "Order",
    "ProtocolError",
    "RaceError",
    "Report",
    "SharedBuffer",
    "TensorMap",
    "Traffic",
    "TrapError",
    "UnsupportedError",
    "parse",
    "run_ptx",
]
