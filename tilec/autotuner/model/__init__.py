"""Estimates a kernel's time from its schedule, without nvcc or a GPU."""

from tilec.autotuner.model.estimates import CostModel, Estimate

__all__ = ["CostModel", "Estimate"]
