"""What a compilation depends on, besides the program and the target."""

from __future__ import annotations

from dataclasses import dataclass, fields


@dataclass(frozen=True, slots=True)
class Options:
    fast_math: bool = False
    insert_barriers: bool = True
    insert_fences: bool = True
    compile_flags: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # pass_configs that were accepted and have no effect

    # The rest change speed only. These are used wherever they are legal, unless switched off.
    wgmma: bool = True
    tcgen05: bool = True
    block_scales: bool = True  # instructions that apply a GEMM's scales
    unit_scales: bool = True  # those for plain fp8 too, on sm_120a
    tma: bool = True
    warp_specialize: bool = True
    hoist_loads: bool = True  # out of the loops that do not change them, as far as registers allow
    packed_floats: bool = True  # two float32 products in one instruction, where the target has that
    share_sm: bool = True  # limit registers so that two blocks fit an SM
    lean_producer: bool = False  # off unless the other threads would spill: it gives them all that it can
    reread_lane: bool = False  # off unless a persistent block would spill: it keeps no address from tile to tile
    anchor_operands: bool = False  # off unless ptxas would serialise wgmmas for a move of their register operand

    # Each of these is taken where it is legal and a rule says that it pays. True skips the rule, and False forbids it.
    split_k: bool | None = None  # unlike the others, it changes how sums are rounded
    split_last_wave: bool | None = None  # likewise, and split_k=False forbids it too
    more_threads: bool | None = None
    hand_off: bool | None = None
    split_recurrence: bool | None = None
    swap_operands: bool | None = None
    register_operands: bool | None = None
    transpose_tiles: bool | None = None
    permute_k: bool | None = None
    stage_scales: bool | None = None
    stage_inputs: bool | None = None
    decode_tables: bool | None = None
    fold_clears: bool | None = None
    guard_masks: bool | None = None
    compact_loops: bool | None = None
    hold_operands: bool | None = None
    producer_gathers: bool | None = None
    producer_converts: bool | None = None
    relay_semaphores: bool | None = None
    im2col: bool | None = None
    gather4: bool | None = None
    own_rings: bool | None = None
    role_registers: bool | None = None
    more_stages: bool | None = None
    double_buffer: bool | None = None
    defer_release: bool | None = None
    early_loads: bool | None = None
    unroll_loads: bool | None = None
    rotate: bool | None = None
    warp_stores: bool | None = None
    tile_sums: bool | None = None
    multicast: bool | None = None
    trim_boxes: bool | None = None
    persistent: bool | None = None
    alternate_tiles: bool | None = None
    defer_stores: bool | None = None
    tile_counter: bool | None = None
    launch_control: bool | None = None
    tile_order: bool | None = None
    cache_hints: bool | None = None
    late_sums: bool | None = None
    skip_ones: bool | None = None
    skip_joins: bool | None = None
    take_turns: bool | None = None
    hold_waits: bool | None = None
    dependent_launch: bool | None = None
    weights_first: bool | None = None
    issuer_warp: bool | None = None
    split_rows: bool | None = None
    double_sums: bool | None = None
    block_pairs: bool | None = None
    sliced_sums: bool | None = None
    share_columns: bool | None = None
    stack_halves: bool | None = None
    wide_chunks: bool | None = None

    cluster_size: int | None = None  # the blocks that share tiles by multicast, which this forces; mostly two
    max_sms: int | None = None  # the most blocks that a launch may have


CLUSTER_SIZES = (2, 4, 8)
DECISIONS = tuple(field.name for field in fields(Options) if field.type == "bool | None")


@dataclass(frozen=True, slots=True)
class Facts:
    """Where a call falls short of what the compiler hopes for. Empty in the usual case."""

    # An empty tensor counts as misaligned, so the sizes of an aligned one are positive.
    alignments: tuple[tuple[int, int], ...] = ()  # (position in Program.params, bytes), if less than 16
    divisors: tuple[tuple[int, int], ...] = ()  # (position in Compiled.hoped_divisors, greatest common divisor)
    overlaps: tuple[tuple[int, int], ...] = ()  # pairs of positions in Program.params, whose memory may be shared
    tile_room: tuple[int, ...] = ()  # for each run-time extent of a shared tile, if the usual room is too small
