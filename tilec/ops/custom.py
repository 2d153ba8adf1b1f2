"""A user's own kernel as a PyTorch operator."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.autotuner.buckets import BucketedKernel
from tilec.autotuner.decorator import TunedFunction
from tilec.errors import ArgumentError, ProgramError
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var, as_int
from tilec.ops.custom_sources import REQUIRED, FunctionSource, KernelSource, Parameter, Values, source_of
from tilec.ops.transforms import refuse_tangents
from tilec.runtime.arrays import Array
from tilec.runtime.autograd import run_without_derivative
from tilec.runtime.formulas import evaluate
from tilec.runtime.jit import JITFunction
from tilec.runtime.runnable import Runnable
from tilec.runtime.signature import Signature

_CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")


def custom_op(
    name: str,
    kernel: object,
    backward: Callable[..., Any] | None = None,
    *,
    mutates_args: Iterable[str] = (),
    example: Mapping[str, Any] | None = None,
) -> Any:
    """Registers a kernel with `torch.library`, and returns the operator, which is called as the kernel is.

    Compile-time arguments may be numbers, strings, torch dtypes or lists of integers; any other keeps its default, and
    tuned ones are left out. Tensors that the program writes are declared as mutated, and then there can be no backward.
    One that is only read is copied if the kernel would refuse its strides, and cast under autocast.

    `T.dynamic` sizes stay symbolic, and so does a `T.const` unless the body needs its value. An eager function is
    traced once, to learn what it returns and writes; a later call that differs is refused. All configs of a tuned
    function must give outputs of the same shapes.

    Args:
        name: As in "mylib::softmax".
        kernel: A compiled kernel, a loaded export, or an eager function under `tilec.jit` and perhaps `autotune`.
        backward: A function or a kernel. It takes the outputs' gradients, and then whichever arguments and outputs it
            names; it returns a gradient for each floating-point tensor argument, or a dict of them by name.
            `output` names the only output, and only what is named is saved. A function must reach kernels through
            operators; a kernel is registered as `<name>_backward`.
        mutates_args: Tensors that are written besides those that the program shows, as through a table of addresses.
        example: By name, arguments with which an eager function can be traced, if its defaults do not suffice.
    """
    return _Operator(name, source_of(kernel, example), mutates_args).with_backward(backward)


class _Operator:
    def __init__(self, name: str, source: KernelSource | FunctionSource, mutates_args: Iterable[str]) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
            raise ArgumentError(f'an operator is named like "mylib::softmax", not {name!r}')
        self._name, self._source, self._count = name, source, len(source.usual.outputs)
        self.parameters = sorted(source.parameters, key=lambda each: each.default is not REQUIRED)
        self._tensors = [each.name for each in self.parameters if each.kind.startswith("Tensor")]
        self._unspelt = {x.name for x in self.parameters if x.default is not REQUIRED and not _spelt(x.default)}
        if not self._tensors:
            raise ProgramError(f"{name} takes no tensor, so nothing would tell its device", source.usual.program.loc)
        self._mutated = self._written(source.usual) | {
            *([mutates_args] if isinstance(mutates_args, str) else mutates_args)
        }
        if unknown := sorted(self._mutated - {*self._tensors}):
            raise ArgumentError(
                f"mutates_args has `{unknown[0]}`; the tensors of {name} are {', '.join(self._tensors)}"
            )
        returns = "Tensor" if self._count == 1 else f"({', '.join(['Tensor'] * self._count)})"
        schema = f"({', '.join(map(self._declaration, self.parameters))}) -> {returns}"
        self.op = torch.library.custom_op(name, self._run, mutates_args=sorted(self._mutated), schema=schema)
        # A model that holds it may be copied or pickled. The operator belongs to the process, under its name.
        self.op.__reduce_ex__ = lambda protocol: (_registered, (name,))
        self.op.register_fake(self._fake)
        refuse_tangents(self.op, self._recording_writes if self._mutated else None)
        for key in _AUTOCAST_KEYS:
            self.op._lib.impl(name.partition("::")[2], self._autocast, key)

    def _declaration(self, parameter: Parameter) -> str:
        kind, default = parameter.kind, parameter.default
        if parameter.name in self._mutated:
            kind = kind.replace("Tensor", f"Tensor(a{self._tensors.index(parameter.name)}!)")
        if default is REQUIRED:
            return f"{kind} {parameter.name}"
        spelt = _spelt(default)
        return f"{kind} {parameter.name}={spelt}" if spelt else f"{kind}? {parameter.name}=None"

    def _written(self, signature: Signature) -> set[str]:
        return {self._source.name_of(param) for param in signature.inputs if param in signature.changed}

    def _values(self, args: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out the last arguments where they equal their defaults."""
        given = [*args, *(each.default for each in self.parameters[len(args) :])]
        pairs = zip(self.parameters, given, strict=True)
        values = {each.name: each.default if x is None and each.name in self._unspelt else x for each, x in pairs}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    def _inputs(self, signature: Signature, values: Values) -> list[tuple[str, Buffer]]:
        """The tensors that are passed, and only read."""
        named = ((self._source.name_of(param), param) for param in signature.inputs if isinstance(param, Buffer))
        return [(name, param) for name, param in named if name not in self._mutated and values[name] is not None]

    def _prepared(self, args: Sequence[Any]) -> dict[str, Any]:
        values = self._values(args)
        signature = self._source.signature(values)
        if signature is not self._source.usual:
            self._require_declared(signature)
        return values | {name: _laid_out(values[name], param) for name, param in self._inputs(signature, values)}

    def _require_declared(self, signature: Signature) -> None:
        if undeclared := sorted(self._written(signature) - self._mutated):
            advice = f'Pass mutates_args=["{undeclared[0]}"] to custom_op.'
            raise signature.error(f"this call writes `{undeclared[0]}`, which {self._name} does not declare", advice)
        if len(signature.outputs) != self._count:
            advice = "Register another operator for such calls, with example= giving their arguments."
            problem = f"this call returns {len(signature.outputs)} tensors, but {self._name} returns {self._count}"
            raise signature.error(problem, advice)

    def _run(self, *args: Any) -> Any:
        return _as(tuple, self._source.run(self._prepared(args)))

    def _recording_writes(self, call: Callable[[], Any], args: Sequence[Any]) -> Any:
        """torch would pass gradients through a written tensor as if it still held its old values."""
        if not torch.is_grad_enabled() or not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return call()
        values = self._values(args)
        signature = self._source.signature(values)
        inputs = tuple(values[self._source.name_of(param)] for param in signature.inputs)
        written = {name: values[name] for name in sorted(self._mutated) if values[name] is not None}
        result = run_without_derivative(signature, lambda _: _as(list, call()), inputs, written)
        return _as(tuple, result)

    def _fake(self, *args: Any) -> Any:
        values = self._prepared(args)
        signature = self._source.symbolic_signature(values)
        arrays, scalars = {}, {}
        for param in signature.inputs:
            value = values[self._source.name_of(param)]
            if isinstance(param, Var):
                scalars[param] = value
            elif value is not None:
                signature.require_type(param, str(value.dtype).removeprefix("torch."), tuple(value.shape))
                arrays[param] = Array(0, tuple(value.shape), value.stride(), param.dtype, 0, None)
        sizes = signature.sizes(arrays, scalars)
        device = next((values[name].device for name in self._tensors if values[name] is not None), None)
        outputs = tuple(_empty(output, sizes, device) for output in signature.outputs)
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _autocast(self, *args: Any) -> Any:
        """A kernel has one type for each tensor, so that is the type to cast to."""
        values = self._values(args)
        keys = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _AUTOCAST_KEYS]
        with torch._C._ExcludeDispatchKeyGuard(keys[0] | keys[1]):
            for name, param in self._inputs(self._source.signature(values), values):
                if param.dtype.as_torch() in _CAST_TYPES and values[name].dtype in _CAST_TYPES:
                    values[name] = values[name].to(param.dtype.as_torch())
            return self.op(*values.values())

    def with_backward(self, backward: Callable[..., Any] | None) -> Any:
        if backward is None:
            return self.op
        if self._mutated or not self._count:
            what = f"writes `{min(self._mutated)}` in place" if self._mutated else "returns nothing"
            advice = "Make its results outputs, with out_idx or T.empty."
            raise ProgramError(f"{self._name} {what}, and torch differentiates no such operator", None, advice)
        if isinstance(backward, Runnable | BucketedKernel | JITFunction | TunedFunction):
            wrapped = _Operator(f"{self._name}_backward", source_of(backward, None), ())
            backward, wanted = wrapped.op, {each.name: each.default for each in wrapped.parameters}
        else:
            wanted = {name: each.default for name, each in inspect.signature(backward).parameters.items()}
        outputs = [output.name for output in self._source.usual.outputs]
        gradient = _Gradient(self._name, [each.name for each in self.parameters], outputs, backward, wanted)
        self.op.register_autograd(gradient.differentiate, setup_context=gradient.remember)
        return self.op


def _as(kind: type, result: Any) -> Any:
    """Several results are a list from a kernel, and a tuple from an operator."""
    return kind(result) if isinstance(result, list | tuple) else result


def _registered(name: str) -> Any:
    if (op := torch._library.custom_ops.OPDEFS.get(name)) is None:
        raise ProgramError(
            f"the operator {name} is not registered", None, "Import the module that calls custom_op first."
        )
    return op


def _spelt(default: Any) -> str | None:
    """A default as a schema writes it. Where it cannot, as for an infinity, None stands for the default."""
    if isinstance(default, str):
        return f'"{default}"' if re.fullmatch(r"[\w .-]*", default, re.ASCII) else None
    if isinstance(default, tuple | list):
        return str(list(default))
    return str(default) if default is None or (isinstance(default, int | float) and math.isfinite(default)) else None


def _laid_out(tensor: Tensor, param: Buffer) -> Tensor:
    """Autograd and compilers choose strides freely, so a tensor whose strides the kernel would refuse is copied."""
    if param.strides is None:
        return tensor.contiguous()
    fixed = [as_int(stride) for stride in param.strides]
    if len(fixed) != tensor.dim() or all(n is None or n == m for n, m in zip(fixed, tensor.stride(), strict=True)):
        return tensor
    return tensor.contiguous() if None in fixed else tensor.new_empty_strided(tensor.shape, fixed).copy_(tensor)


def _empty(output: Buffer, sizes: Mapping[Var, Any], device: Any) -> Tensor:
    shape, keywords = (
        [evaluate(x, sizes) for x in output.shape],
        {"dtype": output.passed_as.as_torch(), "device": device},
    )
    if output.strides is None:
        return torch.empty(shape, **keywords)
    return torch.empty_strided(shape, [evaluate(x, sizes) for x in output.strides], **keywords)


class _Gradient:
    """Saves just what the user's backward names."""

    def __init__(
        self, name: str, arguments: list[str], outputs: list[str], backward: Callable[..., Any], wanted: Values
    ) -> None:
        self._name, self._arguments, self._outputs, self._backward = name, arguments, outputs, backward
        known = dict.fromkeys([*arguments, *outputs, *(["output"] if len(outputs) == 1 else [])])
        advice = f"After one gradient for each output, it may take any of {', '.join(known)}."
        if len(wanted) < len(outputs):
            raise ProgramError(f"the backward of {name} must take {len(outputs)} gradients first", None, advice)
        rest = list(wanted)[len(outputs) :]
        if unknown := [each for each in rest if each not in known and wanted[each] is REQUIRED]:
            raise ProgramError(f"the backward of {name} takes `{unknown[0]}`, which the forward lacks", None, advice)
        self._saved = [each for each in rest if each in known]

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments = dict(zip(self._arguments, inputs, strict=True))
        outputs = zip(self._outputs, output if isinstance(output, tuple) else [output], strict=True)
        known = {"output": output, **dict(outputs), **arguments}
        ctx.saved_names = [name for name in self._saved if isinstance(known[name], Tensor)]
        ctx.save_for_backward(*(known[name] for name in ctx.saved_names))
        ctx.others = {name: known[name] for name in self._saved if name not in ctx.saved_names}
        ctx.floats = [name for name, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()]

    def differentiate(self, ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        result = self._backward(*gradients, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)), **ctx.others)
        advice = f"It returns a gradient or None for each of {', '.join(ctx.floats)}; or a dict by those names."
        if not isinstance(result, Mapping):
            listed = result if isinstance(result, tuple | list) else [result]
            if len(listed) != len(ctx.floats):
                raise ArgumentError(f"the backward of {self._name} returned {len(listed)} values", None, advice)
            result = dict(zip(ctx.floats, listed, strict=True))
        if unknown := [name for name in result if name not in self._arguments]:
            raise ArgumentError(f"the backward of {self._name} returned a gradient for `{unknown[0]}`", None, advice)
        return tuple(result.get(name) for name in self._arguments[: len(ctx.needs_input_grad)])
