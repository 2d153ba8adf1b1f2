"""A fragment's layout as the user writes it: which thread owns each element, and in which register."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec.errors import ProgramError
from tilec.layout.fragment import Digit, FragmentLayout, Table
from tilec.layout.mapping import (
    IndexFunction,
    Layout,
    Symbolic,
    as_list,
    enumerated,
    first_clash,
    row_major,
    split,
    static_shape,
    tabulated,
    taking,
)
from tilec.layout.shared import SharedLayout

if TYPE_CHECKING:
    from tilec.layout.pictures import Picture


class Fragment(Layout):
    """Maps the indices of `shape` to a thread and, as its physical index, a register.

    `forward_fn` returns both, or `forward_thread_fn` and `forward_index_fn` one each. Without the latter, a thread's
    registers follow the row-major order of its elements. If `replicate` is above 1, the function that gives the thread
    takes the replica's number as its last argument.

    >>> pairs = Fragment((4, 8), forward_thread_fn=lambda i, j: i % 2 * 4 + j // 2)
    >>> pairs.map_forward_thread([3, 5]), pairs.map_forward_index([3, 5]), pairs.get_thread_size()
    ([6], [3], 8)
    """

    def __init__(
        self,
        shape: Sequence[int] | int,
        forward_fn: IndexFunction | None = None,
        forward_thread_fn: IndexFunction | None = None,
        replicate: int = 1,
        forward_index_fn: IndexFunction | None = None,
    ) -> None:
        shape = static_shape(shape, "a fragment's shape")
        [self._replicas] = static_shape([replicate], "`replicate`")
        given = forward_fn or forward_thread_fn
        if given is None or (forward_fn and (forward_thread_fn or forward_index_fn)):
            raise ProgramError("a Fragment takes `forward_fn`, or else `forward_thread_fn` and `forward_index_fn`")
        arity = len(shape) + (replicate > 1)
        taking(arity, given, "forward_fn" if forward_fn else "forward_thread_fn")

        def results(*at: Any) -> list[Any]:
            values = as_list(given(*at[:arity]))
            if len(values) != (2 if forward_fn else 1):
                wanted = "`forward_fn` must return (thread, register)" if forward_fn else "a thread is one number"
                raise ProgramError(f"{wanted}, not {len(values)} values")
            return values

        def register(*at: Any) -> Any:
            return results(*at, 0)[1] if forward_fn else self._registers_in_order(*at)

        self._thread_function: IndexFunction = lambda *at: results(*at)[0]  # the replica comes last
        super().__init__(shape, taking(len(shape), forward_index_fn or register, "forward_index_fn"))

    @staticmethod
    def from_digits(layout: FragmentLayout) -> Fragment:
        """For a layout that covers its shape exactly."""
        rank = len(layout.shape)

        def number(digits: Sequence[Digit], at: Sequence[Any], replica: Any = 0) -> Any:
            total, stride = 0, 1
            for extent, dim, step in digits:
                value, replica = (at[dim] // step, replica) if step else (replica, replica // extent)
                total, stride = total + value % extent * stride, stride * extent
            return total

        def thread(*at: Any) -> Any:
            return number(layout.thread_digits, at[:rank], *at[rank:])

        return Fragment(layout.shape, None, thread, layout.replicas, lambda *at: number(layout.register_digits, at))

    @property
    def replicate_size(self) -> int:
        return self._replicas

    def place_of(self, replica: int) -> IndexFunction:
        """The function that gives (thread, register) for one replica of each element."""
        extents = self.get_output_shape()
        return lambda *at: (self._thread_function(*at, replica), row_major(self.map_forward_index(at), extents))

    def __repr__(self) -> str:
        return f"Fragment({self.get_input_shape()} -> {self.get_thread_size()} threads x {self.get_output_shape()})"

    def draw(self, dtype: object = None) -> Picture:
        """A picture of which warp, thread and register hold each element, whatever `dtype`. `str` of it is SVG."""
        from tilec.layout.pictures import draw_owners

        threads = np.broadcast_to(self._threads, (*self._shape, self._replicas))[..., 0]
        registers = np.broadcast_to(row_major(self._outputs, self.get_output_shape()), self._shape)
        return draw_owners(threads, registers, self._replicas)

    def get_thread_size(self) -> int:
        """The largest thread number + 1."""
        return int(self._threads.max()) + 1

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        """The thread that holds the first replica of an element, as a list of one."""
        return [self._thread_function(*self._one_for_each_dimension(indices), 0)]

    def is_equal(self, other: Layout) -> bool:
        return isinstance(other, Fragment) and super().is_equal(other) and np.array_equal(self._threads, other._threads)

    def inverse(self) -> Layout:
        """Maps (register, thread) to the element's indices, followed by its replica if there are several."""
        rank = len(self._shape)
        shape = (*self._shape, self._replicas) if self._replicas > 1 else self._shape

        def place(*at: Any) -> list[Any]:
            return [*self.map_forward_index(at[:rank]), self._thread_function(*at[:rank], *at[rank:] or [0])]

        return Layout(shape, place).inverse()

    def reshape(self, shape: Sequence[int]) -> Fragment:
        shape = tuple(super().reshape(shape).get_input_shape())
        return self._derived(shape, lambda at: (split(row_major(at, shape), self._shape), 0))

    def expand(self, leading_shape: Sequence[int] | int) -> Fragment:
        """Adds leading dimensions, along which each thread holds everything."""
        leading = static_shape(leading_shape, "`leading_shape`")
        ones = (1,) * len(self._shape)
        return self.reshape((1,) * len(leading) + self._shape).repeat(leading + ones) if leading else self

    def repeat(  # type: ignore[override]  # the language gives it other arguments than a Layout's
        self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True
    ) -> Fragment:
        """Tiles this fragment. Each copy takes further registers, or with `repeat_on_thread` further threads.

        With `lower_dim_first`, copies are numbered with the last dimension fastest.
        """
        counts = static_shape(self._one_for_each_dimension(repeats), "`repeats`")
        order = slice(None, None, 1 if lower_dim_first else -1)

        def source(at: Sequence[Any]) -> tuple[list[Any], Any]:
            copies = [index // extent for index, extent in zip(at, self._shape, strict=True)]
            inner = [index % extent for index, extent in zip(at, self._shape, strict=True)]
            return inner, row_major(copies[order], counts[order])

        shape = [extent * count for extent, count in zip(self._shape, counts, strict=True)]
        return self._derived(shape, source, repeat_on_thread)

    def replicate(self, replicate: int) -> Fragment:
        """Gives `replicate` groups of threads a copy each."""
        [groups] = static_shape([replicate], "`replicate`")
        threads, replicas = self.get_thread_size(), self._replicas

        def thread(*at: Any) -> Any:
            return self._thread_function(*at[:-1], at[-1] % replicas) + at[-1] // replicas * threads

        return self if groups == 1 else Fragment(self._shape, None, thread, replicas * groups, self._function)

    def as_shared(self, shape: Sequence[int], itemsize: int, symbolic: Symbolic) -> SharedLayout:
        raise ProgramError("a Fragment cannot lay out a shared tile", None, "Use a Layout.")

    def as_fragment(self, threads: int) -> FragmentLayout | None:
        """The compiler's form of this layout for a block of `threads`, or None if mixed-radix digits cannot spell it.

        Threads beyond the last one that it names hold replicas.
        """
        used, registers = self.get_thread_size(), math.prod(self.get_output_shape())
        if used > threads:
            raise ProgramError(f"the fragment layout needs {used} threads, but there are only {threads}")
        register = np.broadcast_to(row_major(self._outputs, self.get_output_shape()), self._shape)
        places = np.sort(self._threads * registers + register[..., None], axis=-1)
        repeated = np.diff(places, axis=-1, prepend=-1) == 0  # two replicas in one thread are one
        if clash := first_clash(np.where(repeated, -1 - np.arange(places.size).reshape(places.shape), places)):
            thread, slot = divmod(int(places[clash[0]]), registers)
            first, second = (index[:-1] for index in clash)
            raise ProgramError(f"the layout puts elements {first} and {second} in register {slot} of thread {thread}")
        if threads % used or np.count_nonzero(~repeated) != used * registers:
            return None
        elements = np.empty((used * registers, len(self._shape)), np.int64)
        elements[places] = np.moveaxis(np.indices(self._shape), 0, -1)[..., None, :]
        table = np.tile(elements.reshape(used, registers, len(self._shape)), (threads // used, 1, 1))
        return FragmentLayout.from_elements(self._shape, table)

    def regular(self) -> FragmentLayout | None:
        """The compiler's form for just the threads that it names, which may be those of a later role."""
        first, end = int(self._threads.min()), self.get_thread_size()
        if first == 0 or first % (end - first):
            return self.as_fragment(end)
        thread = self._thread_function
        own = Fragment(self._shape, None, lambda *at: thread(*at, 0) - first, self._replicas, self._function)
        return own.as_fragment(end - first)

    @cached_property
    def _threads(self) -> Table:
        """[indices..., replica]"""
        shape = (*self._shape, self._replicas)
        return np.broadcast_to(enumerated(self._thread_function, shape)[0], shape)

    @cached_property
    def _registers_in_order(self) -> IndexFunction:
        owners = self._threads.min(axis=-1).reshape(-1)
        order = np.argsort(owners, kind="stable")
        registers = np.empty_like(owners)
        registers[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        return tabulated(registers.reshape(*self._shape, 1), "a derived register function")

    def _derived(self, shape: Sequence[int], source: IndexFunction, copies_take_threads: bool = False) -> Fragment:
        """The fragment whose element `at` is `source(at)`: an element of this one, and the number of a copy."""
        threads, extents, rank = self.get_thread_size(), self.get_output_shape(), len(shape)

        def thread(*at: Any) -> Any:
            inner, copy = source(at[:rank])
            replica = at[rank] if len(at) > rank else 0
            return self._thread_function(*inner, replica) + (copy * threads if copies_take_threads else 0)

        def register(*at: Any) -> Any:
            inner, copy = source(at)
            return row_major([0 if copies_take_threads else copy, *self.map_forward_index(inner)], [1, *extents])

        return Fragment(shape, None, thread, self._replicas, register)


def make_gemm_fragment_8x8() -> Fragment:
    """The tensor cores' 8 x 8 matrix: element (i, j) is in register `j % 2` of thread `4 * i + j // 2`."""
    return Fragment((8, 8), lambda i, j: (4 * i + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """As `make_gemm_fragment_8x8`, with the neighbours in a column."""
    return Fragment((8, 8), lambda i, j: (4 * j + i // 2, i % 2))


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    """Every thread holds all of `buffer`."""
    shape = static_shape(buffer.shape, "a fragment's shape")
    return Fragment(shape, lambda *at: (0, row_major(at, shape))).replicate(threads)
