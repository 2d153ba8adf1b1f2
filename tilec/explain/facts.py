"""The parts of an explanation. Their fields are the keys of its JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilec.errors import Loc, Remark

NOT_IN_JSON = {"json": False}


@dataclass(frozen=True)
class BufferFacts:
    """A tile or a tensor. It draws its layout in a notebook."""

    name: str
    scope: str
    shape: tuple[int | str, ...]
    dtype: str
    layout: str
    decided_at: Loc
    reason: str
    registers: int | None = None  # of 32 bits, in each thread
    form: Any = field(default=None, compare=False, repr=False, metadata=NOT_IN_JSON)  # the compiler's own layout

    def _repr_svg_(self) -> str | None:
        from tilec.layout.pictures import draw

        picture = draw(self.form)
        return None if picture is None else str(picture)


@dataclass(frozen=True)
class Operation:
    loc: Loc
    role: str
    kind: str  # "gemm", "copy", "fill", "reduce", "scan", "loop" or "atom"
    what: str
    method: str


@dataclass(frozen=True)
class SharedAccess:
    """An instruction by which threads reach shared memory, in the worst warp found. None: data picks the addresses."""

    loc: Loc
    buffer: str
    mode: str  # "read", "write" or "atomic"
    instruction: str
    wavefronts: int | None
    ideal_wavefronts: int | None
    ways: int | None  # 1 is free of conflicts


@dataclass(frozen=True)
class Span:
    """Bytes of shared memory, or columns of tensor memory."""

    name: str
    start: int
    size: int
    loc: Loc
    stages: int = 1
    overlays: tuple[str, ...] = ()


@dataclass(frozen=True)
class Role:
    name: str
    first_thread: int
    threads: int
    registers: int | None  # where they change hands


@dataclass(frozen=True)
class Ring:
    """A tile that has several stages, or that one role hands to another."""

    buffer: str
    stages: int
    stage_bytes: int
    filled_by: tuple[str, ...]
    read_by: tuple[str, ...]
    loc: Loc


@dataclass(frozen=True)
class Resources:
    """What ptxas made of a kernel, and how many such blocks an SM of the target holds."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    blocks_per_sm: int
    limited_by: tuple[str, ...]
    occupancy: float  # of the warps that an SM can hold


@dataclass(frozen=True)
class KernelFacts:
    """One launch. Without nvcc, `resources` is None and `instructions` is empty."""

    entry: str
    loc: Loc
    grid: tuple[int | str, ...]  # the program's; a dynamic extent is its formula
    persistent: bool  # as many blocks are launched as the card holds, and they share the grid's tiles
    cluster: tuple[int, ...]
    threads: int
    shared_bytes: int
    shared_limit: int
    resources: Resources | None
    roles: tuple[Role, ...]
    rings: tuple[Ring, ...]
    buffers: tuple[BufferFacts, ...]
    operations: tuple[Operation, ...]
    accesses: tuple[SharedAccess, ...]
    shared_memory: tuple[Span, ...]
    tensor_memory: tuple[Span, ...]
    instructions: Mapping[str, int]  # in the PTX, however often each runs


@dataclass(frozen=True, repr=False)
class ProgramFacts:
    name: str
    loc: Loc
    target: str
    options: Mapping[str, Any]  # those that are not at their defaults
    kernels: tuple[KernelFacts, ...]
    remarks: tuple[Remark, ...]
    _cuda: str = field(metadata=NOT_IN_JSON)  # with its #line directives
    _ptx: str | None = field(metadata=NOT_IN_JSON)
    _files: frozenset[str] = field(metadata=NOT_IN_JSON)  # that the CUDA cites
