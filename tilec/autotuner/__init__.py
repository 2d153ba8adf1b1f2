"""Finds a kernel's fastest configuration. docs/autotuner.md is the manual."""

from tilec.autotuner.buckets import BucketedKernel
from tilec.autotuner.cases import set_autotune_inputs
from tilec.autotuner.decorator import autotune
from tilec.autotuner.estimates import CostModel, Estimate
from tilec.autotuner.report import Candidate, Tuning
from tilec.autotuner.results import ResultsError
from tilec.autotuner.tuner import AutoTuner, AutotuneResult

__all__ = [
    "AutoTuner",
    "AutotuneResult",
    "BucketedKernel",
    "Candidate",
    "CostModel",
    "Estimate",
    "ResultsError",
    "Tuning",
    "autotune",
    "set_autotune_inputs",
]
