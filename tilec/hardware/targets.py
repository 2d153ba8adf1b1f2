"""The GPUs that tilec compiles for."""

from __future__ import annotations

import enum
from dataclasses import dataclass

WARP = 32
WARPGROUP = 128
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_SM = 65536
MAX_REGISTERS = 255
RESERVED_SHARED = 1024  # bytes of an SM's shared memory that each resident block loses
NAMED_BARRIERS = 16
L2_SHARE = 16 << 20  # bytes that can be counted on to stay in L2 while all SMs use them
VECTOR_BYTES = 16  # the widest load or store of one thread


class Feature(enum.Flag):
    NONE = 0
    MMA_FP8 = enum.auto()
    TMA = enum.auto()  # with mbarrier transactions, elect.sync, setmaxnreg and dependent launch
    STMATRIX = enum.auto()
    WIDE_ATOMICS = enum.auto()  # on bfloat16, and on vectors of float32
    WGMMA = enum.auto()
    FAST_MULTICAST = enum.auto()
    TCGEN05 = enum.auto()  # with tensor memory
    TCGEN05_INT8 = enum.auto()
    PACKED_FLOAT32 = enum.auto()
    LAUNCH_CONTROL = enum.auto()  # a cluster can cancel another's launch
    GATHER4 = enum.auto()  # TMA loads any four rows
    MMA_SCALED = enum.auto()  # mma.sync with block scales


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # for one block
    features: Feature
    sms: int  # of the usual card, for judging what pays; a launch asks the card itself

    def __str__(self) -> str:
        return self.name

    def has(self, feature: Feature) -> bool:
        return feature in self.features


_SINCE_HOPPER = Feature.MMA_FP8 | Feature.TMA | Feature.STMATRIX | Feature.WIDE_ATOMICS
_WITH_TCGEN05 = _SINCE_HOPPER | Feature.FAST_MULTICAST | Feature.TCGEN05 | Feature.LAUNCH_CONTROL
_WITH_TCGEN05 |= Feature.PACKED_FLOAT32 | Feature.GATHER4

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 163 << 10, Feature.NONE, 108),
        Target("sm_86", (8, 6), 99 << 10, Feature.NONE, 84),
        Target("sm_89", (8, 9), 99 << 10, Feature.MMA_FP8, 128),
        Target("sm_90a", (9, 0), 227 << 10, _SINCE_HOPPER | Feature.WGMMA | Feature.FAST_MULTICAST, 132),
        Target("sm_100a", (10, 0), 227 << 10, _WITH_TCGEN05 | Feature.TCGEN05_INT8, 148),
        Target("sm_103a", (10, 3), 227 << 10, _WITH_TCGEN05, 160),
        Target("sm_120a", (12, 0), 99 << 10, _SINCE_HOPPER | Feature.MMA_SCALED, 170),
    )
}
DEFAULT_TARGET = TARGETS["sm_90a"]
