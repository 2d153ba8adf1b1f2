"""The types of a program's parameters, and the sizes and outputs that it declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilec.dtypes import DType, int32, int64
from tilec.errors import Loc
from tilec.frontend.buffers import Tile
from tilec.frontend.builder import current
from tilec.frontend.coded import as_declared, as_held
from tilec.frontend.diagnostics import choice, error, here, named, operation
from tilec.frontend.element_types import PointerType, as_dtype, as_element_type
from tilec.frontend.memory import as_shape, as_strides, make_tensor
from tilec.frontend.scalar import Scalar, is_scalar, wrap
from tilec.ir.buffer import Buffer as IrBuffer
from tilec.ir.expr import Expr, Var

__all__ = [
    "Buffer", "FragmentBuffer", "LocalBuffer", "Ref", "SharedBuffer", "StridedTensor", "Tensor", "const", "dynamic",
    "empty", "handle", "ptr", "symbolic",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class TensorType:
    """What `T.Tensor(shape, dtype)` makes. Each parameter that it annotates is a tensor of its own."""

    extents: tuple[Expr, ...]
    dtype: DType
    steps: tuple[Expr, ...] | None

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.extents))

    def stride(self) -> tuple[Any, ...]:
        return Tile(as_declared(self.new("tensor", here()))).strides

    def new(self, name: str, loc: Loc) -> IrBuffer:
        return as_held(IrBuffer(name, self.extents, self.dtype, "global", loc, self.steps))


class _Annotation(type):
    """Called or subscripted, such a class gives a type. Bare, it annotates a macro's parameter, unchecked."""

    of: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.of(*args, **kwargs)

    def __getitem__(cls, key: Any) -> Any:
        if isinstance(key, tuple) and all(map(is_scalar, key)):
            key = (key,)  # T.Tensor[M, N]
        return cls(*key) if isinstance(key, tuple) else cls(key)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tile | TensorType)


def _tensor(shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, scope: Any = None) -> Any:
    if data is not None:
        return make_tensor(data, shape, dtype, strides)
    choice("the scope of a parameter", scope, (None, "global"))
    extents = as_shape(shape)
    return TensorType(extents, as_element_type(dtype), as_strides(strides, extents))


def _strided_tensor(shape: Any, strides: Any, dtype: Any = "float32", data: Any = None) -> Any:
    return _tensor(shape, dtype, data, strides)


class Tensor(metaclass=_Annotation):
    """`T.Tensor(shape, dtype)`: a contiguous, row-major tensor in global memory."""

    of = staticmethod(named("Tensor", _tensor))


class StridedTensor(metaclass=_Annotation):
    """`T.StridedTensor(shape, strides, dtype)`, with the strides in elements."""

    of = staticmethod(named("StridedTensor", _strided_tensor))


class SharedBuffer(metaclass=_Annotation):
    """Annotates a macro's parameter. It is documentation only."""

    @classmethod
    def of(cls, *args: Any, **kwargs: Any) -> Any:
        return cls


class Ref:
    """Annotates a macro's parameter that takes a variable or an element by reference."""


Buffer = Tensor
FragmentBuffer = LocalBuffer = SharedBuffer
ptr = handle = PointerType()


def is_runtime_type(annotation: Any) -> bool:
    return isinstance(annotation, TensorType | PointerType | DType)


def _split(names: str) -> list[str]:
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts:
        raise error(f"sizes are named by a string such as 'M, N', not by {names!r}")
    return parts


def _size_type(dtype: Any) -> DType:
    if (found := as_dtype(dtype)) not in (int32, int64):
        raise error(f"a size is int32 or int64, not {found}")
    return found


@operation
def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each call reads from its tensors' shapes or strides. Several names give a tuple."""
    sizes = tuple(Scalar(Var(part, _size_type(dtype), lo=0)) for part in _split(name))
    return sizes if len(sizes) > 1 else sizes[0]


symbolic = dynamic


@operation
def const(name: str, dtype: Any = "int32") -> Any:
    """In an eager function, a size that is read from the arguments and compiled in. Several names give a tuple."""
    lookup = current().constant
    if lookup is None:
        raise error("T.const needs a call to take its values from", "Use it under jit, or use T.dynamic.")
    sizes = tuple(lookup(part, _size_type(dtype)) for part in _split(name))
    return sizes if len(sizes) > 1 else sizes[0]


@operation
def empty(*shape: Any, dtype: Any = None) -> Tile:
    """An output: each call allocates it, uninitialised, and returns it."""
    builder = current()
    if builder.draft is not None:
        raise error("T.empty declares an output, and so must stand before `with T.Kernel(...)`")
    if dtype is None and len(shape) > 1 and not is_scalar(shape[-1]):
        shape, dtype = shape[:-1], shape[-1]
    extents = as_shape(shape[0] if len(shape) == 1 else shape)
    output = as_held(
        IrBuffer("output", extents, as_element_type("float32" if dtype is None else dtype), "global", here())
    )
    builder.outputs.append(output)
    builder.tensors.add(output)
    builder.unnamed.add(output)
    return Tile(as_declared(output))
