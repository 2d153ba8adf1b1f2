"""One kernel for each range of a dynamic size."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.autotuner.cases import bind
from tilec.errors import ArgumentError
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.runtime.copying import Shared
from tilec.runtime.dynamo import untraced_call
from tilec.runtime.formulas import bare_variable
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature

Bucket = tuple[int, ...]


class Buckets:
    """A size belongs to the least bound that it does not exceed, or else to the greatest."""

    def __init__(self, bounds: Mapping[str, Sequence[int]]) -> None:
        self.names = list(bounds)
        self._bounds = [sorted({int(n) for n in each}) for each in bounds.values()]

    def all(self) -> list[Bucket]:
        """With no bounds there is one bucket."""
        return list(itertools.product(*self._bounds))

    def sizes(self, bucket: Bucket) -> dict[str, int]:
        return dict(zip(self.names, bucket, strict=True))

    def of(self, sizes: Sequence[int]) -> Bucket:
        """
        >>> [Buckets({"m": [16, 256]}).of([m]) for m in (1, 16, 17, 999)]
        [(16,), (16,), (256,), (256,)]
        """
        pairs = zip(self._bounds, sizes, strict=True)
        return tuple(bounds[bisect.bisect_left(bounds, size, hi=len(bounds) - 1)] for bounds, size in pairs)


class BucketedKernel(Shared):
    """Called like a kernel. It passes the call on to the kernel that won its bucket."""

    def __init__(self, buckets: Buckets, kernels: Mapping[Bucket, JITKernel]) -> None:
        self._buckets = buckets
        self.kernels = dict(kernels)
        """By their buckets' bounds, in the order in which `buckets` names the sizes."""
        self._signature = next(iter(kernels.values()))._signature
        self._readers = [_reader(self._signature, name) for name in buckets.names]

    def __repr__(self) -> str:
        return f"<tilec kernel {self._signature.program.name} in buckets of {', '.join(self._buckets.names)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._buckets, self.kernels)

    @untraced_call
    def __call__(self, *args: Any) -> Any:
        return self.select(*args)(*args)

    def select(self, *args: Any) -> JITKernel:
        """The kernel that a call with these arguments runs."""
        try:
            return self.kernels[self._buckets.of([read(args) for read in self._readers])]
        except (AttributeError, IndexError, TypeError):
            bind(self._signature, args)  # says what is wrong with them
            raise

    def for_sizes(self, **sizes: int) -> JITKernel:
        """The kernel for these values of the dynamic sizes."""
        if sorted(sizes) != sorted(self._buckets.names):
            raise ArgumentError(
                f"for_sizes takes {', '.join(self._buckets.names)}, not {', '.join(sizes) or 'nothing'}"
            )
        return self.kernels[self._buckets.of([sizes[name] for name in self._buckets.names])]


def _reader(signature: Signature, name: str) -> Callable[[Sequence[Any]], int]:
    for position, param in enumerate(signature.inputs):
        if isinstance(param, Var) and param.name == name:
            return lambda args: int(args[position])
        for dim, extent in enumerate(param.shape if isinstance(param, Buffer) and param in signature.touched else ()):
            if (size := bare_variable(extent)) and size.name == name:
                return lambda args: args[position].shape[dim]
    return lambda args: next(int(n) for var, n in bind(signature, args).values.items() if var.name == name)
