"""TileLang's helpers for making up a tensor and for comparing two, over those of `tilec.measuring`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilec.dtypes import lookup
from tilec.measuring.comparison import Tolerance, compare
from tilec.measuring.inputs import TensorSupplyType, make_tensor
from tilec.measuring.tensors import SupplyError


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], Any]:
    """A function that makes a tensor for an entry of `kernel.params`."""

    def supply(param: Any) -> Any:
        dtype = lookup(param.dtype)
        if dtype is None or not all(isinstance(extent, int) for extent in param.shape):
            raise SupplyError(f"a tensor of shape {param.shape} and dtype {param.dtype} cannot be made up")
        return make_tensor(param.shape, dtype, supply_type)

    return supply


def torch_assert_close(
    a: Any,
    b: Any,
    rtol: float = 0.01,
    atol: float = 0.001,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """Raises AssertionError unless the tensors match.

    A fraction `max_mismatched_ratio` of the elements may differ by over `atol + rtol * |b|`. None may be grossly wrong.
    """
    attributes = [
        ("shape", True, tuple(a.shape), tuple(b.shape)),
        ("device", check_device, a.device, b.device),
        ("dtype", check_dtype, a.dtype, b.dtype),
        ("layout", check_layout, a.layout, b.layout),
        ("strides", check_stride, a.stride(), b.stride()),
    ]
    for what, checked, ours, theirs in attributes:
        if checked and ours != theirs:
            raise AssertionError(f"{base_name} has {what} {ours}, and {ref_name} has {theirs}")
    found = compare(a, b, Tolerance(rtol, atol, max_mismatched_ratio, equal_nan))
    summary = f"{found.count:,} of {a.numel():,} elements differ (rtol={rtol}, atol={atol}), and {found.allowed:,} may"
    if verbose:
        print(summary)
    if found.at is not None:
        example = f"at {found.at} {base_name} has {found.ours} and {ref_name} has {found.theirs}"
        raise AssertionError(f"{summary}; {example}" + (", which no rounding explains" if found.is_gross else ""))
    return True
