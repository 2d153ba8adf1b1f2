"""TileLang's lenient comparison of tensors."""

from __future__ import annotations

from typing import Any

from tilec.runtime.supply import require_torch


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
    """Raises AssertionError if more than `max_mismatched_ratio` of the elements differ by over atol + rtol * |b|."""
    torch = require_torch()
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
    wide = torch.float32 if all(x.is_floating_point() and x.element_size() <= 4 for x in (a, b)) else torch.float64
    a, b = a.detach().to(wide), b.detach().to(a.device, wide)
    wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(wrong.sum()), int(max_mismatched_ratio * a.numel())
    summary = f"{count:,} of {a.numel():,} elements differ (rtol={rtol}, atol={atol}), and {allowed:,} may"
    if verbose:
        print(summary)
    if count > allowed:
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{summary}; at {at} {base_name} has {a[at].item()} and {ref_name} has {b[at].item()}")
    return True
