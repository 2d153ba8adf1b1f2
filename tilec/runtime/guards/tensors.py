"""Learns which torch tensors a trace reads. Comparing one's values waits for its GPU, so no other is compared."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

# These tell nothing but a tensor's outline.
_OUTLINE = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "itemsize", "nbytes", "is_cuda", "is_cpu", "is_meta",
    "size", "stride", "dim", "numel", "nelement", "element_size", "get_device", "is_contiguous", "is_floating_point",
    "__len__", "__hash__",
})  # fmt: skip


class TensorUses:
    """Tensors by their ids."""

    def __init__(self) -> None:
        self.read: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.addressed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _recorder()(self) if sys.modules.get("torch") else contextlib.nullcontext():
            yield


@functools.cache
def _recorder() -> Any:
    torch = sys.modules["torch"]

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __init__(self, uses: TensorUses) -> None:
            super().__init__()
            self._uses = uses

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(func, "__name__", "")
            if name == "__get__":  # a property
                name = getattr(func.__self__, "__name__", "")
            if name not in _OUTLINE:
                table = self._uses.addressed if name == "data_ptr" else self._uses.read
                leaves = torch.utils._pytree.tree_leaves((args, kwargs))
                table.update({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)})
            return func(*args, **(kwargs or {}))

    return Recorder
