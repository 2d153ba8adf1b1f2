"""What a custom op must know of a user's kernel without running it: its arguments, its outputs and what it writes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilec.autotuner.buckets import BucketedKernel
from tilec.autotuner.decorator import TunedFunction
from tilec.autotuner.space import Space, parameters_of, space_of
from tilec.backends.cuda.names import identifier
from tilec.dtypes import DType, lookup
from tilec.errors import ArgumentError, ProgramError, TilecError
from tilec.frontend.function import Trace
from tilec.frontend.scalar import Scalar
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.runtime.guards.memo import Memo
from tilec.runtime.jit import JITFunction
from tilec.runtime.runnable import Runnable
from tilec.runtime.signature import Signature

Values = Mapping[str, Any]
REQUIRED: Any = inspect.Parameter.empty
_TYPES = {bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}
# Stand-ins with which a function is traced once, to learn its outputs and what it writes. Calls are held to that.
_SIZE, _GUESSES = 256, {"Scalar": 64, "int": 64, "float": 1.0, "bool": False}
_MOST_SIGNATURES = 1024


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # its type in torch's schemas
    default: Any = REQUIRED


def _run_time_kind(signature: Signature, param: Buffer | Var) -> str:
    if isinstance(param, Buffer) or param in signature.program.pointers:
        return "Tensor" if param in signature.touched or isinstance(param, Var) else "Tensor?"
    return "float" if param.dtype.is_float else "SymInt" if param.dtype.is_integer else "bool"


class KernelSource:
    """A compiled or a loaded kernel."""

    def __init__(self, kernel: Runnable | BucketedKernel) -> None:
        self._kernel, self.usual = kernel, kernel._signature
        self._names: dict[Buffer | Var, str] = {}
        for at, param in enumerate(self.usual.inputs):
            name = param.name if param.name.isascii() and param.name.isidentifier() else identifier(param.name)
            self._names[param] = f"{name}_{at}" if name in self._names.values() else name
        self.parameters = [Parameter(name, _run_time_kind(self.usual, x)) for x, name in self._names.items()]

    def name_of(self, param: Buffer | Var) -> str:
        return self._names[param]

    def signature(self, values: Values) -> Signature:
        return self.usual

    symbolic_signature = signature

    def run(self, values: Values) -> Any:
        return self._kernel(*values.values())


class FunctionSource:
    """An eager function. If it is tuned, the first config that traces stands for all."""

    def __init__(self, function: JITFunction | TunedFunction, example: Values) -> None:
        self._function = function
        self._jit = jit = function.jit_function if isinstance(function, TunedFunction) else function
        if jit._eager is None:
            advice = "Call it with its sizes, and pass the kernel that it returns."
            raise ProgramError(f"`{jit._name}` is a factory, which takes no tensors", jit._loc, advice)
        self._eager, self._declared = jit._eager, jit.signature.parameters
        self._signatures: Memo[dict[Hashable, Signature]] = Memo(jit.func)
        self._keyword_sizes: dict[str, None] = {}
        fixed = {name: _compile_time(each, example) for name, each in self._declared.items()}
        fixed = {name: x for name, x in fixed.items() if name not in self._eager.runtime_parameters}
        guesses = {name: _GUESSES.get(x.kind) for name, x in fixed.items() if x and x.default is REQUIRED}
        try:
            tuned = self._space({**guesses, **example}).tuned
            self.usual = self._first_that_traces({**guesses, **example})[1]
        except Exception as error:  # the user's function may refuse the stand-ins in any way
            problem = f"`{jit._name}` could not be traced to learn its outputs: {error}"
            advice = 'Give arguments with which it works, as in example={"block": 64, "X": a_tensor}.'
            raise ProgramError(problem, None, advice) from error
        kinds = {param.name: _run_time_kind(self.usual, param) for param in self.usual.inputs}
        self.parameters = [Parameter(name, "int") for name in self._keyword_sizes]
        self.parameters[:0] = filter(None, (self._parameter(x, kinds, fixed) for x in self._declared if x not in tuned))

    def _parameter(
        self, name: str, kinds: Mapping[str, str], fixed: Mapping[str, Parameter | None]
    ) -> Parameter | None:
        declared = self._declared[name]
        if declared.kind is declared.VAR_KEYWORD:
            return None
        if declared.kind is declared.VAR_POSITIONAL or (fixed.get(name, 0) is None and declared.default is REQUIRED):
            advice = "Give it a default, which the op then keeps; or compile the function, and pass that kernel."
            raise ProgramError(f"a torch operator cannot take the parameter `{declared}`", self._jit._loc, advice)
        if name in fixed:
            return fixed[name]
        kind = kinds.get(name, "Tensor?")
        is_optional = kind == "Tensor" and name in self._eager.typed_in_body
        return Parameter(name, kind + ("?" if is_optional else ""), declared.default)

    def name_of(self, param: Buffer | Var) -> str:
        return param.name

    def _call(self, function: Callable[..., Any], values: Values) -> Any:
        keywords = dict(values)
        for name, value in values.items():
            if isinstance(value, str) and isinstance(getattr(self._declared.get(name), "default", None), DType):
                keywords[name] = lookup(value) or value
        positional = (name for name, each in self._declared.items() if each.kind is each.POSITIONAL_ONLY)
        return function(*[keywords.pop(name) for name in positional if name in keywords], **keywords)

    def run(self, values: Values) -> Any:
        return self._call(self._function, values)

    def signature(self, values: Values) -> Signature:
        """With today's values of any symbolic sizes, which stay symbolic."""
        key = tuple(self._key(name, value) for name, value in values.items())
        entry = self._signatures.find(())
        if entry.value is None or len(entry.value) >= _MOST_SIGNATURES:
            entry.value = {}
        if key not in (signatures := entry.value):
            with self._signatures.tracing(entry):
                signatures[key] = self._first_that_traces(values)[1]
        return signatures[key]

    def _key(self, name: str, value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            return tuple(map(_current, (*value.shape, *value.stride())))
        return None if name in self._eager.runtime_parameters else repr(value)

    def symbolic_signature(self, values: Values) -> Signature:
        """Each `T.const` stays symbolic if the body lets it. One that sets a tile's size is pinned to its value."""
        config, signature = self._first_that_traces(values)
        given = self._sizes(values, self._configured(values, config))
        symbolic = [name for name, size in given.items() if isinstance(size, torch.SymInt)]
        free: dict[str, Any] = {}
        for name in symbolic:
            with contextlib.suppress(Exception):
                trial = free | {name: Scalar(Var(name, lo=0))}
                signature, free = self._trace(values, config, trial), trial
        for name in set(symbolic) - set(free):
            int(given[name])  # torch records this as a guard
        return signature

    def _space(self, values: Values) -> Space:
        if not isinstance(self._function, TunedFunction):
            return Space([{}], is_list=True)
        configs = self._function._configs
        if isinstance(configs, Space):
            return configs
        absent = dict.fromkeys(self._eager.runtime_parameters)
        return space_of(self._call(configs, {**absent, **values}), self._jit._name, self._jit.signature)

    def _configured(self, values: Values, config: Values) -> dict[str, Any]:
        """The compile-time arguments, and the tensors that are None."""
        known = {**values, **parameters_of(dict(config))}
        pinned = {name: x if name in self._eager.runtime_parameters else _pinned(x) for name, x in known.items()}
        present = dict.fromkeys(self._eager.runtime_parameters, 0)
        bound, sizes = self._call(lambda *args, **kwargs: self._jit._values(args, kwargs), present | pinned)
        return {**bound, **sizes}

    def _sizes(self, values: Values, compile_time: Values) -> dict[str, Any]:
        """The `T.const` sizes that tensors tell."""
        sizes: dict[str, Any] = {}
        keywords = {name: value for name, value in compile_time.items() if name not in self._declared}
        for source in self._eager.size_sources(compile_time, keywords):
            if (tensor := values.get(source.parameter)) is None:
                sizes[source.name] = _SIZE
            elif tensor.dim() != source.rank:
                problem = f"`{source.parameter}` must have rank {source.rank}, but is {tuple(tensor.shape)}"
                raise ArgumentError(f"{self._jit._name}: {problem}", self._jit._loc)
            else:
                sizes[source.name] = (tensor.stride() if source.is_stride else tensor.shape)[source.dim] * source.factor
        return sizes

    def _first_that_traces(self, values: Values) -> tuple[Values, Signature]:
        *others, last = self._space(values).configs
        for config in others:
            with contextlib.suppress(TilecError, AssertionError, ValueError):
                return config, self._trace(values, config, {})
        return last, self._trace(values, last, {})

    def _trace(self, values: Values, config: Values, free: Values) -> Signature:
        compile_time = self._configured(values, config)
        sizes = {name: _current(size) for name, size in self._sizes(values, compile_time).items()}
        known = {**compile_time, **sizes, **free}

        def constant(name: str, dtype: DType) -> Any:
            if name not in sizes and name not in self._declared:
                self._keyword_sizes[name] = None
            return known.get(name, _SIZE)

        trace = Trace(self._eager._definition, self._eager._types, compile_time)
        trace.builder.constant = constant
        return Signature(trace.run().program, self._jit._options["out_idx"])


def _current(size: Any) -> int:
    """Without tying the graph to it. A size that depends on data has none."""
    return int(size if isinstance(size, int) else _SIZE if size.node.hint is None else size.node.hint)


def _pinned(value: Any) -> Any:
    return (
        int(value) if isinstance(value, torch.SymInt) else float(value) if isinstance(value, torch.SymFloat) else value
    )


def _compile_time(declared: inspect.Parameter, example: Values) -> Parameter | None:
    """None for a value that no schema holds, such as a function."""
    name, default = declared.name, declared.default
    sample = example.get(name, default)
    annotated = {kind.__name__: word for kind, word in _TYPES.items() if kind is not torch.dtype}
    kind = annotated.get(getattr(declared.annotation, "__name__", str(declared.annotation)))
    if kind is None and (sample is REQUIRED or sample is None or type(sample) in (int, float)):
        kind = "Scalar"  # which keeps an int an int, and a float a float
    kind = kind or next((word for each, word in _TYPES.items() if isinstance(sample, each)), None)
    if isinstance(sample, tuple | list) and all(type(item) is int for item in sample):
        kind = "int[]"
    return Parameter(name, kind + ("?" if default is None else ""), default) if kind else None


def source_of(kernel: object, example: Values | None) -> KernelSource | FunctionSource:
    if isinstance(kernel, JITFunction | TunedFunction):
        return FunctionSource(kernel, example or {})
    if isinstance(kernel, Runnable | BucketedKernel):
        return KernelSource(kernel)
    advice = "Pass what tilec.compile or tilec.load returns, or a function under @tilec.jit."
    raise ArgumentError(f"custom_op takes a kernel, not {kernel!r}", None, advice)
