"""A program under construction: its random choices, parameters, tiles and nested blocks of source lines."""

import collections
import dataclasses
import math
from typing import NamedTuple


class Dice:
    """Choices that Hypothesis can shrink: towards the first option, and towards "no"."""

    def __init__(self, below):
        self._below = below
        self.wildness, self.theme = 0, None

    def pick(self, *options):
        return options[self._below(len(options))]

    def chance(self, percent):
        return self._below(128) >= 128 - percent * 1.28

    def wild(self, weight=1, theme=""):
        """Whether to do something that stands in a fast path's way.

        Tame programs are the ones that reach those paths, so a program is often wild in one theme alone.
        """
        return self.chance(40 if theme == self.theme else min(self.wildness * weight, 60))

    def usually(self, usual, *others, theme=""):
        return self.pick(*others) if self.wild(1, theme) else usual


class Index(NamedTuple):
    """An integer that all threads agree on, from 0 to `count` - 1."""

    text: str
    count: int

    def times(self, step, plus=0):
        terms = [f"{self.text} * {step}"] * (self.text != "0") + [str(plus)] * bool(plus)
        return " + ".join(terms) or "0"


ZERO = Index("0", 1)


@dataclasses.dataclass(eq=False)
class Tile:
    name: str
    shape: tuple
    dtype: str
    scope: str
    is_small: bool  # its values fit every type; the others are sums, which only grow by small steps
    is_set: bool = False
    is_seen: bool = True  # something has read its latest value

    def __str__(self):
        return self.name

    def read(self):
        self.is_seen = True
        return self

    def written(self):
        self.is_set, self.is_seen = True, False
        return self


class Block:
    """`tiles` are those that get their first value here. They are defined in this block and in those inside it."""

    def __init__(self, parent=None, counter=None, hides_fragments=False):
        self.parent, self.lines, self.tiles = parent, [], []
        self.counters = [*(parent.counters if parent else ()), *([counter] if counter else ())]
        self.hides_fragments = hides_fragments
        self.is_partial = hides_fragments or bool(parent and parent.is_partial)  # not all threads run it
        self.depth = parent.depth + 1 if parent else 0

    def add(self, *lines):
        self.lines += lines

    def nest(self, head, inner):
        self.add(head, *(f"    {line}" for line in inner.lines or ["pass"]))

    def visible(self):
        outer = self.parent.visible() if self.parent else ()
        own = (tile for tile in reversed(self.tiles) if tile.is_set)
        return [*own, *(tile for tile in outer if tile.scope == "shared" or not self.hides_fragments)]

    @property
    def iterations(self):
        return math.prod(counter.count for counter in self.counters)


class Draft:
    def __init__(self, dice):
        self.dice = dice
        self.sizes, self.parameters, self.arguments, self.declarations = [], [], {}, []
        self._names = collections.Counter()

    def name(self, stem):
        self._names[stem] += 1
        return f"{stem}{self._names[stem]}"

    def tensor(self, stem, shape, dtype, low, high):
        """A parameter that starts with random integers from `low` to `high`."""
        name = self.name(stem)
        extents = [self._size() if self.dice.chance(12) else str(extent) for extent in shape]
        self.parameters.append(f'{name}: T.Tensor(({", ".join(extents)},), "{dtype}")')
        self.arguments[name] = tuple(shape), dtype, low, high
        return name

    def _size(self):
        self.sizes.append(name := self.name("n"))
        return name

    def scalar(self, value):
        name = self.name("count")
        self.parameters.append(f"{name}: T.int32")
        self.arguments[name] = value
        return name

    def tile(self, block, stem, shape, dtype, scope, is_small=True):
        tile = Tile(self.name(stem), tuple(shape), dtype, scope, is_small)
        self.declarations.append(f'{tile} = T.alloc_{scope}({tile.shape}, "{dtype}")')
        block.tiles.append(tile)
        return tile

    def source(self, head, body, settings):
        lines = [
            "import tilec.language as T",
            *["from tilec import layout"] * any("layout.make" in line for line in self.declarations),
            "",
            *(f"{name} = {value!r}" for name, value in settings.items()),
            "ARGUMENTS = {",
            *(f"    {name!r}: {value!r}," for name, value in self.arguments.items()),
            "}",
            *(f'{size} = T.dynamic("{size}")' for size in self.sizes),
            "\n\n@T.prim_func",
            "def main(",
            *(f"    {parameter}," for parameter in self.parameters),
            "):",
            f"    {head}",
            *(f"        {line}" for line in (*self.declarations, *body.lines)),
        ]
        return "\n".join(lines) + "\n"


def module_text(dice, arguments, options, head, lines):
    """A program of one kernel, which `head` opens, whose parameters are all tensors."""
    parameters = ", ".join(f"{name}: T.Tensor({shape}, '{dtype}')" for name, (shape, dtype, *_) in arguments.items())
    simulation = {"order": dice.pick("late", "early", "random"), "resident_blocks": 2}
    body = "".join(f"        {line}\n" for line in "\n".join(lines).splitlines())
    return (
        f"import tilec.language as T\nARGUMENTS = {arguments}\nOPTIONS = {options}\nSIMULATION = {simulation}\n"
        f"SKEW = 0\n@T.prim_func\ndef main({parameters}):\n    {head}\n{body}"
    )
