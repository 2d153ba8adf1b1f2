"""What libraries ask TileLang about torch. Only they import this module, and with it torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilec.dtypes import BY_NAME, tfloat32
from tilec.frontend.element_types import as_element_type

TORCH_TYPE_NAMES = {dtype.as_torch(): str(dtype) for dtype in BY_NAME.values() if dtype is not tfloat32}


def map_torch_type(dtype: Any) -> Any:
    return as_element_type(dtype).as_torch()


def get_current_device() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_available() else None


class BaseKernelAdapter:
    """tilec's kernels need no adapter. These are the two questions that TileLang's answers for other callers."""

    @staticmethod
    def get_current_stream_functor() -> Callable[[], int]:
        return lambda: torch.cuda.current_stream().cuda_stream if torch.cuda.is_available() else 0

    @staticmethod
    def get_current_device_functor() -> Callable[[], Any]:
        return lambda: torch.device("cpu") if (index := get_current_device()) is None else torch.device("cuda", index)
