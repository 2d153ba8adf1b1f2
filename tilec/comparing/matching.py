"""Lines up two sources. Temporaries may be renamed, but only one to one, so swapped operands still show."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from tilec.comparing.lines import Line

_LEAST_MOVED = 20  # letters and digits. Among real changes, a shorter run is taken for chance, as a lone brace is.

Pairs = list[tuple[int, int]]


@dataclass(frozen=True)
class Row:
    """A line that both sides have, or else a line of one side."""

    left: Line | None
    right: Line | None
    is_moved: bool = False

    @property
    def is_common(self) -> bool:
        return bool(self.left and self.right)

    @property
    def is_change(self) -> bool:
        return not (self.is_common or self.is_moved)


def match(left: Sequence[Line], right: Sequence[Line]) -> list[Row]:
    renamed = _renaming(left, right)
    a = [(line.shape, tuple(renamed.get(each, (each, "left")) for each in line.temporaries)) for line in left]
    b = [(line.shape, line.temporaries) for line in right]
    common = _common(a, b, hurry=False)
    moves = [(i, j) for i, j in _leftover_pairs(a, b, common) if left[i].may_move and right[j].may_move]
    if len(common) + len(moves) < max(len(a), len(b)):
        moves = [pair for run in _runs(moves) if _weight(left[i] for i, _ in run) >= _LEAST_MOVED for pair in run]
    moved_left, moved_right = {i for i, _ in moves}, {j for _, j in moves}
    rows, last_i, last_j = [], -1, -1
    for i, j in [*common, (len(a), len(b))]:
        rows += [Row(left[n], None, n in moved_left) for n in range(last_i + 1, i)]
        rows += [Row(None, right[n], n in moved_right) for n in range(last_j + 1, j)]
        if i < len(a):
            rows.append(Row(left[i], right[j]))
        last_i, last_j = i, j
    return rows


def _renaming(left: Sequence[Line], right: Sequence[Line]) -> dict[object, object]:
    """Lines of one shape vote on which temporary is which. A rare shape has more say."""
    a, b = [line.shape for line in left], [line.shape for line in right]
    frequency, common = Counter(a), _common(a, b, hurry=True)
    votes: defaultdict[tuple[object, object], float] = defaultdict(float)
    for trust, pairs in ((1.0, common), (0.5, _leftover_pairs(a, b, common))):
        for i, j in pairs:
            for pair in zip(left[i].temporaries, right[j].temporaries, strict=True):
                votes[pair] += trust * (1 + 1 / frequency[a[i]])
    renamed: dict[object, object] = {}
    taken = set()
    for old, new in sorted(votes, key=votes.__getitem__, reverse=True):
        if old not in renamed and new not in taken:
            renamed[old] = new
            taken.add(new)
    return renamed


def _common(a: Sequence[Hashable], b: Sequence[Hashable], hurry: bool) -> Pairs:
    """In a hurry, lines that are very frequent anchor no match; the search is quadratic in them."""
    head = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))
    tail = len(
        list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a[head:][::-1], b[head:][::-1], strict=False)))
    )
    numbers: dict[Hashable, int] = {}
    x, y = ([numbers.setdefault(key, len(numbers)) for key in side[head : len(side) - tail]] for side in (a, b))
    blocks = SequenceMatcher(None, x, y, autojunk=hurry and len(x) > 1000).get_matching_blocks()
    middle = [(head + i + n, head + j + n) for i, j, size in blocks for n in range(size)]
    return [*((n, n) for n in range(head)), *middle, *((len(a) - n, len(b) - n) for n in range(tail, 0, -1))]


def _leftover_pairs(a: Sequence[Hashable], b: Sequence[Hashable], common: Pairs) -> Pairs:
    """Equal lines among those that are not in `common`, in order."""
    used_left, used_right = {i for i, _ in common}, {j for _, j in common}
    waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for j in (j for j in range(len(b)) if j not in used_right):
        waiting[b[j]].append(j)
    pairs: Pairs = []
    for i in (i for i in range(len(a)) if i not in used_left and waiting[a[i]]):
        following = pairs[-1][1] + 1 if pairs else None  # a block moves as one
        j = following if following is not None and following in waiting[a[i]] else waiting[a[i]][0]
        waiting[a[i]].remove(j)
        pairs.append((i, j))
    return pairs


def _runs(pairs: Pairs) -> Iterator[Pairs]:
    for _, run in itertools.groupby(enumerate(pairs), lambda each: (each[1][0] - each[0], each[1][1] - each[0])):
        yield [pair for _, pair in run]


def _weight(lines: Iterable[Line]) -> int:
    return sum(char.isalnum() for line in lines for char in line.text)
