"""Two things that TileLang's interface makes a low package ask of a high one. `import tilec` supplies them."""

from collections.abc import Callable
from typing import Any

count_sms: Callable[[], int]
"""Of the GPU at hand: a persistent scheduler's default number of workers."""

make_profiler: Callable[[Any, Any], Any]
"""A `Profiler`, from a kernel and a supply type."""
