"""Estimates a kernel's time from its plan, without nvcc or a GPU."""
