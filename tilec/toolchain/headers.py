"""Spares nvcc the headers that generated code has no use for.

nvcc includes cuda_runtime.h unasked, and with it much of the C++ library. Parsing that takes longer than compiling a
small kernel. device_headers.cuh includes only NVIDIA's device intrinsics, and declares the math functions that tilec
calls. A source that needs more does not compile with it, and is then built in the usual way.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

NO_OTHERS = "-D__CUDA_RUNTIME_H__"  # the guard of cuda_runtime.h
_DEFINES_DEVICE = "#define DEVICE static __device__ __forceinline__\n"
# A function that is not declared with that macro, or a directive that tilec does not write.
_HAND_WRITTEN = re.compile(r"__device__[^;]*\(|^[ \t]*#(?!line |pragma |if __CUDA_ARCH__ >= \d+$|else|endif)", re.M)


@functools.cache
def few() -> str:
    """The text that goes before the source."""
    path = Path(__file__).with_name("device_headers.cuh")
    return f'#line 1 "{path.name}"\n{path.read_text(encoding="utf-8")}'


def few_may_do(source: str) -> bool:
    """Whether the source means the same with few headers as with all, if it compiles with both.

    Hand-written code may not: it can test a header's macro, or overload one of its functions.

    >>> few_may_do(_DEFINES_DEVICE), few_may_do(_DEFINES_DEVICE + "#ifdef CUDART_VERSION")
    (True, False)
    """
    before, found, after = source.partition(_DEFINES_DEVICE)
    return bool(found) and not _HAND_WRITTEN.search(before + after)
