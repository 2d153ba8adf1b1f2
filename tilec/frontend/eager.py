"""Functions in the eager style, whose bodies declare their tensors and take their sizes from the call."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilec.dtypes import DType
from tilec.errors import ArgumentError, ProgramError
from tilec.frontend.diagnostics import here
from tilec.frontend.function import PrimFunc, Trace, annotated_in_body, signature_type
from tilec.frontend.rewrite import own_nodes
from tilec.frontend.scalar import Scalar, static_int
from tilec.frontend.source import Definition, last_name, parameters
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var


@dataclass(frozen=True)
class SizeSource:
    """Where a call shows the value of a `T.const`."""

    name: str
    parameter: str
    dim: int
    is_stride: bool
    rank: int
    factor: int  # 2 where the argument counts bytes that hold two elements each


class _Learnt(BaseException):
    """Ends the first run of a body. It is no Exception, so that nothing on the way takes it for a failure."""


def _signature_types(definition: Definition) -> dict[str, Any]:
    types = {}
    for arg in parameters(definition.node):
        try:
            if (found := signature_type(definition, arg.arg)) is not None:
                types[arg.arg] = found
        except ProgramError:
            # A postponed annotation of a compile-time parameter may name what only a type checker imports.
            if arg.annotation is None or any(word in ast.unparse(arg.annotation) for word in ("T.", "Tensor(")):
                raise
    return types


def looks_eager(definition: Definition) -> bool:
    """Whether the body itself is the kernel. One that only calls other functions cannot be told from a factory."""
    nodes = list(own_nodes(definition.node.body))
    decorators = [mark for node in nodes if isinstance(node, ast.FunctionDef) for mark in node.decorator_list]
    if any(last_name(mark) == "prim_func" for mark in decorators):
        return False
    launches = any(isinstance(node, ast.withitem) and last_name(node.context_expr).endswith("Kernel") for node in nodes)
    has_tensors = any(not isinstance(kind, DType) for kind in _signature_types(definition).values())
    return launches or has_tensors or bool(annotated_in_body(definition))


class EagerFunction:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._types = _signature_types(definition)
        self.typed_in_body = annotated_in_body(definition) - self._types.keys()
        self.runtime_parameters = [
            arg.arg for arg in parameters(definition.node) if arg.arg in self._types or arg.arg in self.typed_in_body
        ]

    def size_sources(self, values: Mapping[str, Any], sizes: Mapping[str, Any]) -> list[SizeSource]:
        """Runs the body up to its last annotation, with a symbol for each `T.const` that `sizes` does not give."""
        if not self.typed_in_body:
            return []
        trace = Trace(self._definition, self._types, values)
        builder = trace.builder
        symbols: dict[Expr, str] = {}

        def constant(name: str, dtype: DType) -> Any:
            if name in sizes:
                return static_int(sizes[name], f"the size `{name}`")
            symbols[symbol := Var(name, dtype, lo=0)] = name
            return Scalar(symbol)

        def stop() -> None:
            raise _Learnt

        builder.constant, builder.before_kernel = constant, stop
        trace.after_declaration = lambda: stop() if self.typed_in_body <= builder.params.keys() else None
        with contextlib.suppress(_Learnt):
            trace.run()
        sources: dict[str, SizeSource] = {}
        for parameter, tensor in builder.params.items():
            if isinstance(tensor, Buffer) and parameter not in values:  # or else it was given as None
                for is_stride, exprs in zip((False, True), tensor.declared, strict=True):
                    for dim, expr in enumerate(exprs or ()):
                        if name := symbols.get(expr):
                            rank = len(tensor.shape)
                            factor = tensor.codes_per_byte if (dim == rank - 1) != is_stride else 1
                            sources.setdefault(name, SizeSource(name, parameter, dim, is_stride, rank, factor))
        return list(sources.values())

    def trace(self, values: Mapping[str, Any], sizes: Mapping[str, Any], extra: set[str]) -> tuple[PrimFunc, list[str]]:
        """The program, and the parameters that it takes. The keywords in `extra` must each name a `T.const`."""
        trace, unused = Trace(self._definition, self._types, values), set(extra)

        def constant(name: str, dtype: DType) -> int:
            unused.discard(name)
            if (value := sizes.get(name, values.get(name))) is None:
                raise ArgumentError(
                    f"this call does not give the size `{name}`",
                    here(),
                    f"Pass a tensor that has exactly `{name}` as a dimension or a stride, or the keyword {name}=.",
                )
            return static_int(value, f"the size `{name}`")

        trace.builder.constant = constant
        program = trace.run()
        if unused:
            problem = f"`{program.__name__}` has no parameter or T.const named `{min(unused)}`"
            raise ArgumentError(problem, self._definition.loc)
        return program, [name for name in self.runtime_parameters if name in trace.builder.params]
