"""Runs PTX on the CPU, and reports races, deadlocks and bad accesses with their source lines.

It is written from the hardware's description and uses none of the compiler's tables, so that a wrong one shows here.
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
