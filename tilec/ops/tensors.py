"""What the ready kernels ask of their tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from tilec.errors import ArgumentError
from tilec.hardware.targets import MAX_GRID, VECTOR_BYTES

HALVES = (torch.float16, torch.bfloat16)
EIGHTS = (torch.float8_e4m3fn, torch.float8_e5m2)


def require(condition: bool, problem: str, *advice: str) -> None:
    if not condition:
        raise ArgumentError(problem, None, *advice)


def require_order(deterministic: bool, learned: Sequence[int], what: str = "a captured tensor") -> bool:
    """Whether gradients must be deterministic. Then no captured tensor may learn, since atomics sum its gradient."""
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    problem = f"the gradient of {what} is summed in no fixed order"
    require(not (deterministic and learned), problem, "Detach that tensor, or leave out `deterministic`.")
    return deterministic


def require_tensors(**given: object) -> None:
    """None passes, since the optional ones default to it."""
    for name, value in given.items():
        if value is not None and not isinstance(value, torch.Tensor):
            raise ArgumentError(f"`{name}` must be a torch tensor, not a {type(value).__name__}")


def aligned_sizes(shape: Sequence[int], other: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs that meet in a broadcast. Before 2.10, torch.compile cannot trace a `zip` of unequal lengths."""
    return [(shape[-back], other[-back]) for back in range(1, min(len(shape), len(other)) + 1)]


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    """As `torch.broadcast_shapes`, whose first call imports sympy, for half a second."""
    given = [shape for shape in shapes if len(shape) > 0]
    if not torch.compiler.is_compiling() and all(shape == given[0] for shape in given[1:]):
        return torch.Size(given[0] if given else ())
    return torch.broadcast_shapes(*shapes)


def broadcasts_to(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    pairs = aligned_sizes(tensor.shape, shape)
    return tensor.dim() <= len(shape) and all(own == 1 or own == full for own, full in pairs)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def described(tensors: Iterable[torch.Tensor]) -> tuple[tuple[str, int], ...]:
    return tuple((dtype_name(tensor), tensor.dim()) for tensor in tensors)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """As torch's own matrix products treat their operands."""
    device = tensor.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    is_cast = is_on and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor


def require_halves(operation: str, tensors: Mapping[str, torch.Tensor]) -> None:
    dtypes = [tensor.dtype for tensor in tensors.values()]
    if dtypes[0] not in HALVES or any(dtype != dtypes[0] for dtype in dtypes):
        told = ", ".join([f"`{name}` is {tensor.dtype}" for name, tensor in tensors.items()])
        raise ArgumentError(
            f"{operation} takes all float16 or all bfloat16, but {told}", None, "Or use torch.autocast."
        )


def with_whole_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if its last dimension is not contiguous, or if a copy would be aligned and it is not."""
    unit, strides = VECTOR_BYTES // tensor.element_size(), tensor.stride()
    is_skewed = tensor.data_ptr() % VECTOR_BYTES or any(stride % unit for stride in strides[:-1])
    if strides[-1] == 1 and not (is_skewed and tensor.shape[-1] % unit == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def is_vast(tensors: Iterable[torch.Tensor], *counts: int) -> bool:
    """Whether a stride needs 64 bits, or one of the counts is too large for a grid's y or z."""
    return max(counts) > MAX_GRID[1] or max([stride for tensor in tensors for stride in tensor.stride()]) >= 2**31


def empty_alike(tensor: torch.Tensor, width: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """With rows of this width, and the outer dimensions in the order in which `tensor` stores them."""
    order: list[int] = []
    for dim in range(tensor.dim() - 1):  # an insertion sort, since strides may be symbolic
        order.insert(sum(1 for other in order if tensor.stride(other) >= tensor.stride(dim)), dim)
    shape, layout = (*tensor.shape[:-1], width), (*order, tensor.dim() - 1)
    return torch.empty_permuted(shape, layout, dtype=dtype or tensor.dtype, device=tensor.device)
