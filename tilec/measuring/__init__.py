"""Runs a kernel on made-up inputs: `tilec.check` for its results, `tilec.bench` and `tilec.profile` for its time.

The timers, the maker of inputs and the comparison are here too. The tuner and TileLang's profiler use them.
"""

from tilec.measuring.checking import Check, Mismatch, check
from tilec.measuring.racing import Timing, bench
from tilec.measuring.waits import Profile, RoleWaits, Wait, profile

__all__ = ["Check", "Mismatch", "Profile", "RoleWaits", "Timing", "Wait", "bench", "check", "profile"]
