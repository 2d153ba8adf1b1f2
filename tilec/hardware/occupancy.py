"""How many blocks an SM holds at once."""

from __future__ import annotations

from tilec.hardware.targets import REGISTERS_PER_SM, RESERVED_SHARED, WARP, Target
from tilec.hardware.tmem import COLUMNS
from tilec.math import cdiv, round_up

# The most warps and the most blocks on one SM, by compute capability.
_RESIDENT = {
    (8, 0): (64, 32), (8, 6): (48, 16), (8, 9): (48, 24), (9, 0): (64, 32),
    (10, 0): (64, 32), (10, 3): (64, 32), (12, 0): (48, 24),
}  # fmt: skip
_PARTITIONS = 4  # each has a quarter of the registers, and holds whole warps
_REGISTER_UNIT, _SHARED_UNIT = 8, 128


def warps_per_sm(target: Target) -> int:
    return _RESIDENT[target.capability][0]


def block_limits(target: Target, threads: int, registers: int, shared_bytes: int, columns: int = 0) -> dict[str, int]:
    """The blocks that each resource has room for; the least of them holds. `columns` are those of tensor memory.

    >>> from tilec.hardware.targets import TARGETS
    >>> block_limits(TARGETS["sm_90a"], threads=384, registers=168, shared_bytes=100_000)
    {'registers': 1, 'shared memory': 2, 'threads': 5, 'block slots': 32}
    """
    (most_warps, most_blocks), warps = _RESIDENT[target.capability], cdiv(threads, WARP)
    per_warp = max(1, cdiv(registers, _REGISTER_UNIT)) * _REGISTER_UNIT * WARP
    per_block = round_up(shared_bytes, _SHARED_UNIT) + RESERVED_SHARED
    return {
        "registers": REGISTERS_PER_SM // _PARTITIONS // per_warp * _PARTITIONS // warps,
        "shared memory": (target.shared_bytes + RESERVED_SHARED) // per_block,
        "threads": most_warps // warps,
        "block slots": most_blocks,
        **({"tensor memory": COLUMNS // columns} if columns else {}),
    }


def least_shared_bytes(target: Target, threads: int, registers: int, columns: int) -> int:
    """What a block must ask for, so that an SM starts no more of them than its tensor memory has columns for.

    Nothing promises that the GPU counts columns when it places blocks. One too many would wait in tcgen05.alloc.

    >>> from tilec.hardware.targets import TARGETS
    >>> [least_shared_bytes(TARGETS["sm_100a"], 256, 64, columns) for columns in (512, 256, 128)]
    [115840, 76928, 0]
    """
    limits = block_limits(target, threads, registers, 0, columns)
    if (room := limits.pop("tensor memory")) >= min(limits.values()):
        return 0
    return round_up((target.shared_bytes + RESERVED_SHARED) // (room + 1) + 1, _SHARED_UNIT) - RESERVED_SHARED
