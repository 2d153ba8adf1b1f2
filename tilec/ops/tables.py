"""Tables of indices that a call brings: the starts of packed sequences, page tables and lengths.

A kernel checks their values. On a GPU a bad one trips a device assertion, and the host never waits.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from tilec.errors import ArgumentError, SimulationError
from tilec.ops.blocks import Family
from tilec.ops.kernels.tables import PROBLEMS, check_starts
from tilec.ops.tensors import dtype_name, require

CHECK_STARTS = Family(check_starts, lambda target, dtype: [{}])


def as_table(name: str, table: Tensor) -> Tensor:
    """In a type that the kernels read, and that wraps no value into range."""
    is_integer = not (table.is_floating_point() or table.is_complex() or table.dtype == torch.bool)
    require(is_integer, f"{name} must hold integers")
    return table if table.dtype == torch.int32 else table.long()


@contextlib.contextmanager
def refusing_bad_tables() -> Iterator[None]:
    """In the simulator, a failed check is the caller's error, and no fault of the kernel's."""
    try:
        yield
    except SimulationError as error:
        for problem in PROBLEMS:
            if problem in error.message:
                raise ArgumentError(problem) from None
        raise


def require_starts(starts: Tensor, tokens: int, longest: int) -> None:
    with refusing_bad_tables():
        CHECK_STARTS((dtype_name(starts),), {}, starts.contiguous().unsqueeze(1), tokens, longest)


def known_values(table: Tensor, stand_in: int) -> list[int]:
    """This waits for the device. Under tracing a table has no values, and each counts as `stand_in`."""
    has_values = type(table) is Tensor and not table.is_meta
    return table.tolist() if has_values else [stand_in] * table.shape[0]
