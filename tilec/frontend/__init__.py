"""Turns a Python function into IR by running it. Its public face is `tilec.language`."""

from tilec.frontend.function import PrimFunc

__all__ = ["PrimFunc"]
