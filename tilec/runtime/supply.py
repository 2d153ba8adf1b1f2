"""Made-up inputs for timing and checking a kernel."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.dtypes import DType, lookup
from tilec.errors import ArgumentError
from tilec.ir.expr import Var
from tilec.runtime.arrays import reach
from tilec.runtime.signature import Signature


class TensorSupplyType(enum.Enum):
    Integer = 1
    """-2 to 2, or 0 to 2 if unsigned."""
    Uniform = 2
    """-1 to 1."""
    Normal = 3
    """Mean -1 and deviation 1, as in TileLang."""
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7
    """`Uniform` for floats, and `Integer` for the rest."""


class SupplyError(ArgumentError, ValueError):
    """An input cannot be made up. It is a ValueError too, which is what TileLang programs catch."""


def require_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise SupplyError("profiling needs torch", None, "Install it with: pip install 'tilec[torch]'") from None
    return torch


def make_tensor(shape: Sequence[int], dtype: DType, supply: TensorSupplyType) -> Any:
    """On the current GPU, or without one on the CPU."""
    torch = require_torch()
    values = torch.empty(tuple(shape), dtype=torch.float32, device="cuda" if torch.cuda.is_available() else "cpu")
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        values.fill_(supply is TensorSupplyType.One)
    elif supply is TensorSupplyType.Integer or not dtype.is_float:
        values.random_(max(dtype.lowest, -2), min(dtype.highest, 2) + 1)
    elif supply in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        values.normal_(-1.0 if supply is TensorSupplyType.Normal else 0.0)
    else:
        values.uniform_(-1, 1)
    return values.to(dtype.as_torch())


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], Any]:
    """A function that makes a tensor for an entry of `kernel.params`."""

    def supply(param: Any) -> Any:
        dtype = lookup(param.dtype)
        if dtype is None or not all(isinstance(extent, int) for extent in param.shape):
            raise SupplyError(f"a tensor of shape {param.shape} and dtype {param.dtype} cannot be made up")
        return make_tensor(param.shape, dtype, supply_type)

    return supply


def make_inputs(signature: Signature, supply: TensorSupplyType, sizes: Mapping[str, Any], advice: str) -> list[Any]:
    """`sizes` gives the dynamic sizes and the scalars by name."""
    program = signature.program
    needed = [*program.sizes, *(param for param in signature.inputs if isinstance(param, Var))]
    if missing := [f"`{variable.name}`" for variable in needed if variable.name not in sizes]:
        raise SupplyError(f"{program.name}: no value is known for {', '.join(missing)}", program.loc, advice)
    values = {variable: sizes[variable.name] for variable in needed}
    inputs = []
    for param in signature.inputs:
        if isinstance(param, Var):
            inputs.append(values[param])
            continue
        shape, strides = signature.geometry(param, values)
        inputs.append(make_tensor([reach(shape, strides)], param.dtype, supply).as_strided(shape, strides))
    return inputs
