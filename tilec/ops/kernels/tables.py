"""Checks tables of indices on the device, so that the host need not wait for them."""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.scores import LONGEST, Sequences, Variant, column, table_types

_THREADS = 128
BAD_ORDER = "query_starts and key_starts must not decrease, and must lie between 0 and the number of tokens"
BAD_BOUND = "a packed sequence is longer than max_query_len or max_key_len"
BAD_LENGTH = "a length is negative, or more than a row of page_table has room for"
BAD_PAGE = "page_table names a page that the caches do not have"
PROBLEMS = BAD_ORDER, BAD_BOUND, BAD_LENGTH, BAD_PAGE


def check_starts(dtype: str) -> Any:
    count = T.dynamic("count")

    @T.prim_func
    def check_starts_kernel(Starts: column((count,), dtype), tokens: T.int32, longest: T.int32) -> None:
        with T.Kernel(T.ceildiv(count, _THREADS), threads=_THREADS) as block:
            n = block * _THREADS + T.get_thread_binding()
            if n < count:
                start = Starts[T.max(n - 1, 0), 0]
                end = Starts[n, 0]
                T.device_assert(0 <= start <= end <= tokens, BAD_ORDER)
                T.device_assert(end - start <= longest, BAD_BOUND)

    return check_starts_kernel


@T.macro
def check_pages(
    page_of: Any, length_of: Any, seen: tuple[Any, Any], pages: Any, page_size: int, thread: Any, threads: int
) -> None:
    """Only the pages that hold a sequence's `seen` range of keys must exist."""
    start, stop = seen
    T.device_assert(length_of() == stop, BAD_LENGTH)
    for slot in T.serial(start // page_size + thread, T.ceildiv(stop, page_size), threads):
        T.device_assert(0 <= page_of(slot) < pages, BAD_PAGE)


def check_page_table(variant: Variant) -> Any:
    assert variant.paging is not None
    page_size, (table_type, lengths_type, _) = variant.paging.page_size, table_types(variant)
    starts = T.dynamic("starts") if variant.packed else 0

    @T.prim_func
    def check_page_table_kernel(
        Table: table_type,
        Lengths: lengths_type,
        QueryStarts: column((starts,), "int32"),
        sequences: T.int32,
        queries: T.int32,
        window: T.int32,
        pages: T.int32,
    ) -> None:
        with T.Kernel(sequences, threads=_THREADS) as n:
            at = Sequences(variant, n, (QueryStarts,), (queries, None), window, (Table, Lengths))
            seen = T.Select(at.queries > 0, at.keys_of(0, 1)[0], LONGEST), at.keys
            readers = lambda slot: Table[n, slot, 0], lambda: Lengths[n, 0]
            check_pages(*readers, seen, pages, page_size, T.get_thread_binding(), _THREADS)

    return check_page_table_kernel
