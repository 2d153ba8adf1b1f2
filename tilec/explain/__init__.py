"""Tells what the compiler made of a program, and why. `kernel.explain()` returns an `Explanation`."""

from tilec.explain.explanation import Explanation
from tilec.explain.facts import BufferFacts, KernelFacts, Operation, Resources, Ring, Role, SharedAccess, Span
from tilec.explain.speed.facts import Finding, HotLoop, Speed

__all__ = [
    "BufferFacts",
    "Explanation",
    "Finding",
    "HotLoop",
    "KernelFacts",
    "Operation",
    "Resources",
    "Ring",
    "Role",
    "SharedAccess",
    "Span",
    "Speed",
]
