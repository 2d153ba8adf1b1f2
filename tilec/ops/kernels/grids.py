"""A grid with any number of blocks along each axis. The hardware has 65,535 along y and z."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import tilec.language as T


@contextlib.contextmanager
def blocks(is_folded: bool, *extents: Any, threads: int = 128) -> Iterator[Any]:
    """`T.Kernel`. If it is folded, all its blocks lie along x."""
    if is_folded:
        with T.Kernel(math.prod(map(T.int64, extents)), threads=threads) as number:
            yield [T.int32(index) for index in reversed(T.index_to_coordinates(T.int32(number), extents[::-1]))]
    else:
        with T.Kernel(*extents, threads=threads) as indices:
            yield indices
