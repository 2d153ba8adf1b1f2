"""How fast each kind of GPU works. Everything that the cost model assumes stands here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilec.hardware.targets import Target

SHARED_BYTES_A_CYCLE = 128
LANES = 128  # float32 operations that an SM starts in a cycle
SECTOR = 32  # bytes that memory moves at least
COPY_SHARE = 0.89  # of a memory's nominal bandwidth, which a plain copy reaches
CROWDED_SHARE = 0.9  # of the SMs, as read from thin products of 69 to 112 blocks on an H200
OTHER_TEAM_HIDES = 0.8  # of an epilogue, with warpgroups on alternate tiles, as read from timings on an H200
# These two are judged, not fitted.
SPILL_COST = 0.005  # of the time, for each register too many
SECOND_ACCUMULATOR_HIDES = 0.8  # of an epilogue, with tcgen05


@dataclass(frozen=True)
class Rates:
    sms: int
    hertz: float  # under load
    memory: float  # bytes a second
    l2_bytes: int
    tensor: Mapping[str, int]  # by emitter: an SM's operations a cycle on 16-bit operands
    float64: int  # the same for float64
    special: int = 16  # exponentials, roots and the like that an SM starts in a cycle


# By target, for its usual card. Only the H200's row is measured; the others follow NVIDIA's data sheets.
# Blackwell's rates for each cycle are published figures too, as the FlashAttention-4 authors give them.
_RATES = {
    "sm_80": Rates(108, 1.41e9, 1.8e12, 40 << 20, {"mma": 2048}, 128),  # A100
    "sm_86": Rates(84, 1.74e9, 0.62e12, 6 << 20, {"mma": 1024}, 4),  # A40
    "sm_89": Rates(128, 2.52e9, 0.9e12, 72 << 20, {"mma": 512}, 4),  # RTX 4090
    "sm_90a": Rates(132, 1.755e9, 4.3e12, 60 << 20, {"mma": 2560, "wgmma": 4096}, 256),  # H200
    "sm_100a": Rates(148, 1.6e9, 7e12, 126 << 20, {"mma": 2048, "tcgen05": 8192}, 128),  # B200
    "sm_103a": Rates(160, 1.6e9, 7e12, 126 << 20, {"mma": 2048, "tcgen05": 8192}, 4, special=32),  # B300
    "sm_120a": Rates(170, 2.4e9, 1.6e12, 96 << 20, {"mma": 512}, 4),  # RTX 5090
}


def rates_of(target: Target, sms: int | None = None, memory: float | None = None) -> Rates:
    """`sms` and `memory` are those of a card at hand."""
    usual = _RATES[target.name]
    return replace(usual, sms=sms or usual.sms, memory=memory or usual.memory)


@dataclass(frozen=True)
class Fit:
    """What `benchmarks/fit_model.py` found on an H200. Times are in cycles."""

    shared: float = 0.531  # these three scale the cycles for which a unit is busy; this one only with wgmma
    issue: float = 2.09
    special: float = 0.349
    shared_drag: float = 0.00937  # these three are the share of its cycles that a unit costs the busiest
    l2_drag: float = 0.00899
    issue_drag: float = 0.12
    port: float = 77.5  # bytes a cycle between L2 and one SM
    l2: float = 69.0  # bytes a cycle for each SM, when all of them fetch
    straddle: float = 1.19  # the extra fetched for rows that start anywhere in a cache line
    sharpness: float = 4.39  # of the norm that joins the units of an SM; infinity would be the busiest alone
    sharing: float = 2.77  # the same, for blocks that share an SM, and for the two kinds of arithmetic
    latency: float = 1000.0  # of a load
    hold: float = 0.713  # scales the time for which a stage is read
    fill: float = 0.505  # and that in which it arrives
    stagger: float = 1.57  # how much each further warpgroup fills of the others' gaps
    sync: float = 11.7  # a wait or a barrier
    drain: float = 46.3  # waiting until the tensor cores are idle
    overlap: float = 0.153  # the share of the arithmetic that a pipelined loop hides under its own GEMMs
    epilogue: float = 0.679  # scales the work outside the loops
    store: float = 0.283  # the share of a store's transfer for which its block waits
    deferred_store: float = 0.222
    block: float = 1890.0  # starting a block
    tile: float = 395.0  # a persistent block's move to its next tile
    launch: float = 3410.0
    early_launch: float = 1940.0  # with dependent launch
    cluster: float = 387.0
    lockstep: float = 7.74  # for each stage that two blocks free together
    tail: float = 0.8  # of a tile, which unequal tiles add at the end


FITTED = Fit()
