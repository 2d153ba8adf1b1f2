"""What the field calls the techniques behind tilec's options, where an option's name does not say."""

KNOWN_AS = {
    "alternate_tiles": "ping-pong over tiles",
    "cache_hints": "L2 eviction policy",
    "defer_release": "a wgmma group in flight",
    "defer_stores": "overlapped epilogue",
    "dependent_launch": "PDL",
    "double_buffer": "modulo variable expansion",
    "double_sums": "double-buffered accumulator",
    "early_loads": "register prefetch",
    "fold_clears": "no accumulator zeroing",
    "guard_masks": "mask skipping",
    "hand_off": "softmax in one warpgroup",
    "hold_operands": "operand kept in registers",
    "issuer_warp": "MMA warp",
    "late_sums": "deferred reduction",
    "producer_converts": "transform warps",
    "producer_gathers": "cp.async producer",
    "relay_semaphores": "semaphore warp",
    "role_registers": "setmaxnreg",
    "rotate": "software pipelining",
    "skip_joins": "conditional shuffles",
    "skip_ones": "conditional rescaling",
    "split_last_wave": "split-K for the tail wave",
    "split_rows": "two query tiles",
    "stage_inputs": "TMA-load epilogue",
    "step back": "recompilation",
    "take_turns": "ping-pong",
    "tile_counter": "dynamic tile scheduler",
    "tile_order": "rasterisation",
    "tile_sums": "TMA reduction",
    "warp_stores": "TMA-store epilogue",
}


def with_term(topic: str) -> str:
    """
    >>> with_term("take_turns"), with_term("multicast")
    ('take_turns (ping-pong)', 'multicast')
    """
    return topic + (f" ({KNOWN_AS[topic]})" if topic in KNOWN_AS else "")
