"""The masks that a model of transformers gets when its attention is tilec's.

A model may slice its mask, add to it, or use it in attention code of its own, and its layers' `is_causal` cannot be
trusted. So it always gets the mask of eager attention, and that mask alone says who sees whom. Where the kernel has a
cheaper form of it, the elements are made only if the model touches them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# What a model, or torch.compile, asks of a tensor without reading it.
_PROPERTIES = (
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "_base", "_version",
    "is_cuda", "is_meta", "is_sparse", "is_nested", "is_mkldnn", "is_quantized",
)  # fmt: skip
_METHODS = (
    "size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "is_floating_point", "is_contiguous",
    "is_conj", "is_neg", "is_inference", "_is_view",
)  # fmt: skip
_METADATA = frozenset(
    [*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, name) for name in _METHODS)]
)


class LazyMask(Tensor):
    """Eager's mask of [batch, 1, queries, keys]: 0 where a query sees a key, and the type's least value elsewhere.

    Query i sees key j if `visible` says so, and 0 <= i + `shift` - j < `window`. Each may be None.
    """

    visible: Tensor | None
    shift: int | None
    window: int | None
    blind: Tensor | None  # which queries see no key, as [batch, 1, queries or 1, 1], if there are any
    elements: Tensor | None  # once they are made they are the mask, since the model may have written to them

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is Tensor.contiguous and args[0].elements is None:  # as `generate` does for a static cache
            return args[0]
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def dense(self) -> Tensor:
        if self.elements is None:
            least = torch.finfo(self.dtype).min
            elements = torch.full(self.shape, least, dtype=self.dtype, device=self.device)
            behind = None if self.shift is None or self.window is None else elements.tril(self.shift - self.window)
            elements = elements.zero_() if self.shift is None else elements.triu_(self.shift + 1)
            elements = elements if behind is None else elements.add_(behind)
            self.elements = elements if self.visible is None else elements.masked_fill_(~self.visible, least)
        return self.elements


def make_mask(**request: Any) -> Tensor | None:
    """Takes the keywords of transformers' `eager_mask`."""
    from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask
    from transformers.utils.import_utils import is_tracing

    # An export cannot hold a lazy mask. Early releases of transformers 5 give positions in place of `q_length`.
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or "q_length" not in request:
        return eager_mask(**request)
    padding, keys = request.get("attention_mask"), request["kv_length"]
    first_query, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    can_read = not is_tracing(padding)  # not under torch.compile, or while a CUDA graph is captured

    is_causal = _is_causal(request)
    window = request["local_size"] if not is_causal and can_read and _slides(request) else None
    if (is_causal or window) and (can_read or (padding is None and isinstance(first_query, int))):
        shift = int(first_query) - first_key
        end = shift + request["q_length"]
        if shift >= 0 and end <= keys:
            window = window if window and window < end else None
            if padding is None or (present := _present(request))[..., :end].all():
                return _lazy(request, shift=shift, window=window)
            seen = present.cumsum(-1)
            if window:
                seen = seen - torch.nn.functional.pad(seen, (window, 0))[..., :keys]
            return _lazy(request, present, shift, window, blind=seen[..., shift:end].mT == 0)
    is_bidirectional = request.get("mask_function") is bidirectional_mask_function
    if can_read and is_bidirectional and padding is not None and not (present := _present(request)).all():
        return _lazy(request, present, blind=~present.any(-1, keepdim=True))
    if can_read and not is_causal:
        visible = sdpa_mask(**request | {"allow_is_causal_skip": False})
        return None if visible is None else _lazy(request, visible, blind=~visible.any(-1, keepdim=True))
    return eager_mask(**request)


def _present(request: dict[str, Any]) -> Tensor:
    """Which keys are no padding, as [batch, 1, 1, keys]."""
    from transformers.masking_utils import prepare_padding_mask

    keys, first_key = request["kv_length"], request.get("kv_offset", 0)
    padding = prepare_padding_mask(request["attention_mask"], keys, first_key)
    return padding[:, None, None, first_key : first_key + keys].to(torch.bool, copy=True)


def _slides(request: dict[str, Any]) -> bool:
    """Whether the pattern, apart from padding, is causal within a sliding window. The request is the same for chunks.

    Of two neighbours, only one can be the last of a chunk, and so see as far back as in a window.
    """
    if not request.get("allow_is_causal_skip") or (width := request.get("local_size")) is None:
        return False
    queries = torch.arange(width, width + 2, device=request.get("device"))
    first = torch.zeros_like(queries)
    return bool(request["mask_function"](first, first, queries, queries - width + 1).all())


def _is_causal(request: dict[str, Any]) -> bool:
    """Whether the pattern, apart from padding, is the causal one."""
    from transformers.masking_utils import causal_mask_function

    if not request.get("allow_is_causal_skip"):  # else the pattern is causal within windows or chunks of `local_size`
        return False
    if (local_size := request.get("local_size")) is None:
        return request.get("mask_function", causal_mask_function) is causal_mask_function
    return bool(request.get("kv_offset", 0) + request["kv_length"] <= local_size)


def _lazy(
    request: dict[str, Any], visible: Tensor | None = None, shift: int | None = None, window: int | None = None,
    blind: Tensor | None = None,
) -> LazyMask:  # fmt: skip
    """Its own memory is one NaN, so that code which gets past `__torch_function__` cannot give a plausible result."""
    nan = torch.full((), torch.nan, dtype=request.get("dtype", torch.float32), device=request.get("device"))
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    mask: LazyMask = nan.expand(shape).as_subclass(LazyMask)
    mask.visible = visible
    mask.shift = shift
    mask.window = window
    mask.blind = blind if blind is not None and blind.any() else None
    mask.elements = None
    return mask
