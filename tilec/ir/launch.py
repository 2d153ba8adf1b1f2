"""What the compiler hands to the runtime. Expressions here use only the program's scalars and sizes."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.errors import Loc, Remark
from tilec.hardware.tma import Im2col
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var

# The runtime supplies these two, in a launch's grid or arguments.
# How many of the launch's blocks the card holds at once: whole clusters, and at least one.
RESIDENT_BLOCKS = Var("resident_blocks", lo=1, hi=1 << 16)
# A tile counter that no launch which may run at the same time uses, or -1 if none is left.
TILE_COUNTERS = 4096
COUNTER_SLOT = Var("counter_slot", lo=-1, hi=TILE_COUNTERS - 1)
Requirement = tuple[Expr, str, Loc]  # a condition, and the words and the line for a call that breaks it


@dataclass(frozen=True, slots=True)
class TensorMapSpec:
    """The arguments of cuTensorMapEncodeTiled, innermost first, for the memory of a parameter or scratch buffer."""

    tensor: Buffer
    dtype_code: int
    dims: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in bytes, for dimensions 1 and up
    box: tuple[int, ...]
    swizzle_code: int
    l2_code: int
    im2col: Im2col | None = None


@dataclass(frozen=True, slots=True)
class SharedSpan:
    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Launch:
    entry: str
    loc: Loc
    grid: tuple[Expr, Expr, Expr]
    threads: int
    shared_bytes: int
    # A buffer is passed as its address, and a scalar by value, in its own type.
    args: tuple[Buffer | Var | TensorMapSpec, ...]
    written: frozenset[Buffer]
    shared_spans: tuple[SharedSpan, ...]
    # Registers that ptxas must give each thread at launch, or the kernel would wait forever for its share.
    registers: int | None = None
    # The kernel may start while its predecessor ends (programmatic dependent launch).
    dependent_launch: bool = False
    cluster: tuple[int, int, int] = (1, 1, 1)
    cooperative: bool = False  # all blocks must be resident together
    scratch: tuple[Buffer, ...] = ()  # global buffers of the compiler's own, which each call allocates
    requirements: tuple[Requirement, ...] = ()  # checked unless the grid is empty


@dataclass(frozen=True, slots=True)
class Compiled:
    source: str
    flags: tuple[str, ...]  # for nvcc, besides the architecture
    launches: tuple[Launch, ...]
    remarks: tuple[Remark, ...]
    layouts: tuple[tuple[str, str], ...]  # each tile's name, and its layout in words
    # The hopeful variant takes each of these scalars and sizes to be a multiple of its number.
    hoped_divisors: tuple[tuple[Var, int], ...]
