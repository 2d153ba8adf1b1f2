"""Tells what the compiler made of a program, and why. `kernel.explain()` returns an `Explanation`."""

from tilec.explain.explanation import Explanation
from tilec.explain.facts import BufferFacts, KernelFacts, Operation, Resources, Ring, Role, SharedAccess, Span

__all__ = [
    "BufferFacts",
    "Explanation",
    "KernelFacts",
    "Operation",
    "Resources",
    "Ring",
    "Role",
    "SharedAccess",
    "Span",
]
