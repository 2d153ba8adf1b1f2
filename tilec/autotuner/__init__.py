"""Times a list of configurations of a kernel, and keeps the fastest."""

from tilec.autotuner.decorator import autotune
from tilec.autotuner.inputs import set_autotune_inputs
from tilec.autotuner.tuner import AutoTuner, AutotuneResult

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "set_autotune_inputs"]
