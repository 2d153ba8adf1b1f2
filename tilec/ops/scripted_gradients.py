"""A script as one node of autograd's graph.

That takes a call of one registered operator, between reshapes of what needs a gradient. The node saves what the
operator would, and its backward pass is the operator's own formula, between the opposite reshapes.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilec.ops.scripts import DryRun, Place, UnscriptableError, has_saving_hooks
from tilec.runtime.aliasing.footprints import Footprint, overlaps_itself


class _Context(types.SimpleNamespace):
    """Takes the place of autograd's. Whatever else the operator sets on it holds for every call of the script."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.to_save = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.constants = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes = value


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: DifferentiableCall, *given: Tensor) -> tuple[Tensor, ...]:
        tensors = call.script.run([*given])
        ctx.call = call
        ctx.save_for_backward(*[tensors[x] if type(x) is int else x and x.view(tensors) for x in call.saved])
        if not call.materializes:
            ctx.set_materialize_grads(False)
        return tuple([tensors[number] for number in call.outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        differentiate = call.differentiate if torch.is_grad_enabled() else call.differentiate_quickly
        return None, *differentiate(ctx.saved_tensors, gradients)


_apply = super(torch.autograd.Function, _Node).apply  # `Function.apply` only adds what torch.func's transforms need


class DifferentiableCall:
    """The shortcut of a call that needs gradients, made from its dry run."""

    def __init__(self, run: DryRun, result: Any, with_shortcuts: Callable[[Any], Any]) -> None:
        results = result if isinstance(result, tuple) else (result,)
        if len(run.operator_calls) != 1 or not all(map(_comes_from_operator, results)):
            raise UnscriptableError
        operator, args, output = run.operator_calls[0]
        if operator._backward_fn is None:
            raise UnscriptableError
        needs = tuple(list(map(_learns, arg)) if isinstance(arg, list) else _learns(arg) for arg in args)
        context = _Context(needs_input_grad=needs, to_save=(), constants=(), materializes=True)
        operator._setup_context_fn(ctx=context, inputs=args, output=output)
        self._formula, self._context, outputs = operator._backward_fn, vars(context), tree_leaves(output)
        to_save, constants = self._context.pop("to_save"), self._context.pop("constants")
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(self._context)):
            raise UnscriptableError
        live = [x for x in outputs if not any(x is constant for constant in constants)]
        learning = list(filter(_learns, tree_leaves(args)))
        if not all(any(run.root_of(x) is given for given in run.stand_ins) for x in learning):
            raise UnscriptableError
        if not all(_is_reshape(x, run.root_of(x)) for x in (*learning, *live, *results)):
            raise UnscriptableError
        saved = [x for x in to_save if x is not None]
        self.script = run.script([*results, *live, *saved])

        self.outputs = [run.place_of(x).number for x in live]
        returned = [run.place_of(x).number for x in results]
        is_allocated = all(0 <= number - len(run.stand_ins) < len(self.script.allocators) for number in self.outputs)
        if not is_allocated or len({*returned} & {*self.outputs}) < len(returned) or self.script.written:
            raise UnscriptableError
        self._returned = [self.outputs.index(number) for number in returned]
        self._is_tuple, self.materializes = isinstance(result, tuple), context.materializes

        # What autograd tracks is saved whole, so that a second derivative finds its history.
        tracked = {run.place_of(x).number: x for x in (*learning, *live, *results)}
        self.saved: list[Any] = [None if x is None else run.place_of(x) for x in to_save]
        self._saved_shapes = [place and place.shape for place in self.saved]
        self._saves_other_shapes = False
        for at, (place, tensor) in enumerate(zip(self.saved, to_save, strict=True)):
            if tensor is not None and place.number in tracked and _is_reshape(tensor, run.root_of(tensor)):
                whole = run.root_of(tensor) if place.number < len(run.stand_ins) else tracked[place.number]
                self.saved[at] = place.number
                self._saves_other_shapes |= whole.shape != tensor.shape

        self._output_shapes = [x.shape if any(x is each for each in live) else None for x in outputs]
        self._input_shapes = [tensor.shape for tensor in run.stand_ins]
        self._sources: list[list[Place | None]] = [
            [run.place_of(x) if _learns(x) else None for x in _listed(arg)] for arg in args
        ]
        self.differentiate_quickly = with_shortcuts(self.differentiate)

    def __call__(self, tensors: list[Tensor]) -> Any:
        # A checkpoint wants the same shapes from its two runs, of which one may go through the operator.
        if self._saves_other_shapes and has_saving_hooks():
            return NotImplemented
        outputs = _apply(self, *tensors)
        return tuple([outputs[at] for at in self._returned]) if self._is_tuple else outputs[self._returned[0]]

    def differentiate(self, saved: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each of the call's tensors."""
        context = types.SimpleNamespace(**self._context, saved_tensors=tuple(map(_reshaped, saved, self._saved_shapes)))
        given = iter(gradients)
        of_outputs = [None if shape is None else _reshaped(next(given), shape) for shape in self._output_shapes]
        sums: list[Tensor | None] = [None] * len(self._input_shapes)
        for places, of_argument in zip(self._sources, self._formula(context, *of_outputs), strict=True):
            for place, gradient in zip(places, _listed(of_argument), strict=False):
                if place and gradient is not None:
                    gradient, earlier = gradient.reshape(self._input_shapes[place.number]), sums[place.number]
                    sums[place.number] = gradient if earlier is None else earlier + gradient
        return sums


def _comes_from_operator(result: object) -> bool:
    """And not from a `torch.autograd.Function` around it, which has a formula of its own."""
    node = getattr(result, "grad_fn", None)
    while node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
        node = node.next_functions[0][0] if node.next_functions else None
    return type(node).__name__.startswith("GeneratedBackwardFor")


def _is_reshape(view: Tensor, whole: Tensor) -> bool:
    """Whether it has the same elements in the same order."""
    if (view.numel(), view.dtype, view.storage_offset()) != (whole.numel(), whole.dtype, whole.storage_offset()):
        return False
    runs = _runs(view)
    return runs == _runs(whole) and not overlaps_itself(Footprint(1, tuple(view.shape), view.stride()))


def _runs(tensor: Tensor) -> list[tuple[int, int]]:
    """Extents and strides, with dimensions merged wherever one continues the next.

    >>> _runs(torch.empty(2, 1, 3, 8)[..., :4])
    [(6, 8), (4, 1)]
    """
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if extent != 1:
            continues = runs and runs[-1][1] == extent * stride
            runs.append((runs.pop()[0] * extent if continues else extent, stride))
    return runs


def _reshaped(tensor: Tensor | None, shape: Any) -> Tensor | None:
    return tensor if tensor is None or tensor.shape == shape else tensor.reshape(shape)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _learns(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
