"""Compares two kernels, or a kernel with a saved file. `tilec.diff` returns a `Difference`."""

from tilec.comparing.difference import Difference, diff

__all__ = ["Difference", "diff"]
