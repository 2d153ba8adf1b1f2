"""A layout as the user writes it: a Python function from logical indices to physical ones."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec import dtypes
from tilec.errors import ProgramError
from tilec.layout.fragment import FragmentLayout, Table, fit_digits
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import LANES, TmemLayout

if TYPE_CHECKING:
    from tilec.layout.pictures import Picture

IndexFunction = Callable[..., Any]
# Calls a user's function on the compiler's expressions, and returns its results as such expressions.
Symbolic = Callable[[IndexFunction, Sequence[Any]], Sequence[Any]]


class Layout:
    """Maps the indices of `shape` to one or several physical indices, which are stored row-major.

    Each physical extent is the largest value + 1, so a function that skips values pads the tile.

    >>> padded = Layout((4, 6), lambda i, j: i * 8 + j)
    >>> padded.map_forward_index([2, 5]), padded.get_output_shape()
    ([21], [30])
    """

    _itemsize = 2  # what a picture assumes; a layout that was made for a buffer has the buffer's

    def __init__(self, shape: Sequence[int] | int, forward_fn: IndexFunction) -> None:
        self._shape = static_shape(shape, "a layout's shape")
        self._function = taking(len(self._shape), forward_fn, "forward_fn")

    def __repr__(self) -> str:
        return f"Layout({self.get_input_shape()} -> {self.get_output_shape()})"

    def draw(self, dtype: object = None) -> Picture:
        """A picture of a shared tile of `dtype` in this layout, coloured by bank. `str` of it is SVG.

        By default the type is that of the buffer that the layout was made for, or else two bytes wide.
        """
        from tilec.layout.pictures import draw_banks

        offsets = np.broadcast_to(row_major(self._outputs, self.get_output_shape()), self._shape)
        return draw_banks(offsets, self._itemsize if dtype is None else itemsize_of(dtype))

    def _repr_svg_(self) -> str:
        return str(self.draw())

    def get_input_shape(self) -> list[int]:
        """The logical extents."""
        return list(self._shape)

    def get_output_shape(self) -> list[int]:
        """The physical extents."""
        return [int(output.max()) + 1 for output in self._outputs]

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        """The physical indices of an element, whose own indices may be ints, numpy arrays or run-time values."""
        return as_list(self._function(*self._one_for_each_dimension(indices)))

    def is_equal(self, other: Layout) -> bool:
        """Whether both give the same physical indices for every element, however they are spelt."""
        if type(other) is not type(self) or (self._shape, len(self._outputs)) != (other._shape, len(other._outputs)):
            return False
        return all((mine == theirs).all() for mine, theirs in zip(self._outputs, other._outputs, strict=True))

    def inverse(self) -> Layout:
        """Maps the physical indices back. Every physical place must hold exactly one element."""
        shape, places = self.get_output_shape(), self._distinct_offsets().reshape(-1)
        if len(places) != math.prod(shape):
            raise ProgramError(f"{self!r} has no inverse: its {len(places)} elements leave gaps in {shape}")
        elements = np.stack(np.unravel_index(np.argsort(places), self._shape), axis=-1)
        if (digits := fit_digits(elements)) is None:
            return Layout(shape, tabulated(elements.reshape(*shape, -1), "the inverse of a swizzled layout"))
        formula = FragmentLayout(self._shape, digits, (), tuple(elements[0].tolist()))
        return Layout(shape, lambda *physical: formula.element(row_major(physical, shape), 0))

    def reshape(self, shape: Sequence[int]) -> Layout:
        """The same storage, for the same elements in row-major order under another shape."""
        shape = static_shape(shape, "a layout's shape")
        if math.prod(shape) != math.prod(self._shape):
            raise ProgramError(f"a layout of shape {self._shape} cannot be reshaped to {shape}: the sizes differ")
        return Layout(shape, lambda *at: self.map_forward_index(split(row_major(at, shape), self._shape)))

    def repeat(self, dim: int, factor: int) -> Layout:
        """Lays `factor` copies side by side along `dim`. The copy's number is a new first physical index."""
        [factor] = static_shape([factor], "a layout's `factor`")
        if dim not in range(-len(self._shape), len(self._shape)):
            raise ProgramError(f"a layout of shape {self._shape} has no dimension {dim}")
        shape, extent = self.get_input_shape(), self._shape[dim]
        shape[dim] *= factor

        def repeated(*at: Any) -> list[Any]:
            inner = list(at)
            inner[dim] = at[dim] % extent
            return [at[dim] // extent, *self.map_forward_index(inner)]

        return self if factor == 1 else Layout(shape, repeated)

    def expand(self, leading_shape: Sequence[int] | int) -> Layout:
        """Adds leading dimensions, which map to themselves."""
        leading = static_shape(leading_shape, "`leading_shape`")
        rank = len(leading)
        if not rank:
            return self
        return Layout(leading + self._shape, lambda *at: [*at[:rank], *self.map_forward_index(at[rank:])])

    def afresh(self) -> Layout:
        """The same function without its table of results, which is stale if a value that it reads has changed."""
        twin = copy.copy(self)
        vars(twin).pop("_outputs", None)
        return twin

    def as_shared(self, shape: Sequence[int], itemsize: int, symbolic: Symbolic) -> SharedLayout:
        """The compiler's form of this layout, for a shared tile."""
        self._check_shape(shape)
        extents = self.get_output_shape()
        return SharedLayout.recognise(
            self._distinct_offsets(), itemsize, lambda indices: row_major(symbolic(self._function, indices), extents)
        )

    def as_tmem(self, shape: Sequence[int], itemsize: int, symbolic: Symbolic) -> TmemLayout:
        """The compiler's form of this layout, for a tile in tensor memory."""
        self._check_shape(shape)
        if len(extents := self.get_output_shape()) != 2 or extents[0] > LANES:
            raise ProgramError(
                f"a layout in tensor memory gives a lane below {LANES} and a column, but this one spans {extents}",
                None,
                "The column counts elements of the tile's type, as in `lambda i, j: (i, j)`.",
            )
        self._distinct_offsets()

        def formula(indices: Sequence[Any]) -> tuple[Any, Any]:
            lane, slot = symbolic(self._function, indices)
            return lane, slot

        lanes, slots = (np.broadcast_to(output, self._shape) for output in self._outputs)
        return TmemLayout.recognise((lanes, slots), itemsize, formula)

    def _check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self._shape:
            advice = "Give the layout the tile's shape, or use its `expand` or `reshape`."
            raise ProgramError(f"the layout has shape {self._shape}, but the tile has {tuple(shape)}", None, advice)

    def _one_for_each_dimension(self, indices: Sequence[Any]) -> list[Any]:
        if len(indices := as_list(indices)) != len(self._shape):
            raise ProgramError(f"a layout of shape {self._shape} takes {len(self._shape)} indices, not {len(indices)}")
        return indices

    @cached_property
    def _outputs(self) -> list[Table]:
        return enumerated(self._function, self._shape)

    def _distinct_offsets(self) -> Table:
        offsets = np.broadcast_to(row_major(self._outputs, self.get_output_shape()), self._shape)
        if clash := first_clash(offsets):
            place = self.map_forward_index(clash[0])
            raise ProgramError(f"the layout puts elements {clash[0]} and {clash[1]} in one place, {place}")
        return offsets


def itemsize_of(spec: Any) -> int:
    if (dtype := dtypes.lookup(spec)) is None:
        raise ProgramError(f"{spec!r} is not an element type")
    return dtype.bytes


def static_shape(shape: Any, what: str) -> tuple[int, ...]:
    with contextlib.suppress(TypeError, ProgramError):
        extents = tuple(map(operator.index, as_list(shape)))
        if all(extent > 0 for extent in extents):
            return extents
    raise ProgramError(f"{what} must hold positive integers that are known at compile time, not {shape!r}")


def taking(count: int, function: IndexFunction, name: str) -> IndexFunction:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise ProgramError(f"`{name}` must be a function of {count} indices: {error}") from None
    return function


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def row_major(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    offset = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


def split(offset: Any, shape: Sequence[int]) -> list[Any]:
    return [offset // math.prod(shape[dim + 1 :]) % extent for dim, extent in enumerate(shape)]


def first_clash(values: Table) -> list[tuple[int, ...]]:
    """The indices of two equal entries, if there are any."""
    order = np.argsort(values, axis=None, kind="stable")
    repeats = np.flatnonzero(np.diff(values.reshape(-1)[order]) == 0)
    return [tuple(split(int(n), values.shape)) for first in repeats[:1] for n in order[first : first + 2]]


def tabulated(table: Table, what: str) -> IndexFunction:
    """The function whose results lie along the last axis of `table`."""

    def look_up(*indices: Any) -> list[Any]:
        if not all(isinstance(index, int | np.integer | np.ndarray) for index in indices):
            raise ProgramError(f"{what} is a table, and takes no run-time indices", None, "Write it as a function.")
        found = table[indices]
        return found.tolist() if found.ndim == 1 else list(np.moveaxis(found, -1, 0))

    return look_up


def enumerated(function: IndexFunction, shape: tuple[int, ...]) -> list[Table]:
    """Each result of `function` over all indices, as an array that broadcasts to `shape`."""

    def on_ints(index: Sequence[int]) -> list[int]:
        results = as_list(function(*index))
        try:
            return [operator.index(result) for result in results]
        except TypeError:
            raise ProgramError(f"a layout must give integers, but gives {results!r} for {tuple(index)}") from None

    def on_arrays() -> list[Table] | None:
        try:
            arrays = [np.asarray(x) for x in as_list(function(*np.indices(shape, np.int64, sparse=True)))]
            whole = [np.broadcast_to(array.astype(np.int64, casting="same_kind"), shape) for array in arrays]
        except Exception:  # it branches on an index, say; if it is at fault, it will fail on ints too
            return None
        # A few operations mean something else on arrays, such as adding two comparisons.
        samples = [split(int(n), shape) for n in np.random.default_rng(0).integers(math.prod(shape), size=16)]
        agree = all(on_ints(index) == [values[tuple(index)] for values in whole] for index in samples)
        return [array.astype(np.int64) for array in arrays] if agree else None

    outputs = on_arrays()
    if outputs is None:
        rows = [on_ints(index) for index in np.ndindex(shape)]
        if len({len(row) for row in rows}) > 1:
            raise ProgramError("a layout must give the same number of physical indices for every element")
        outputs = [column.reshape(shape) for column in np.array(rows, np.int64).T]
    for output in outputs:
        if output.min() < 0:
            element = tuple(split(int(np.broadcast_to(output, shape).argmin()), shape))
            raise ProgramError(f"the layout gives a negative index, {output.min()}, for element {element}")
    return outputs
