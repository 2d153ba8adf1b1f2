"""Lowers tensor copies to TMA instructions, with tensor maps derived from the tile's layout."""

from __future__ import annotations

import functools

from tilec.backends import library
from tilec.backends.calls import Helper, engine_pointer, helper, pointer, run
from tilec.backends.state import Site, unrolled
from tilec.dtypes import int32, uint64
from tilec.hardware import tma
from tilec.ir.expr import Expr, Var, cast, eq, op
from tilec.ir.launch import TensorMapSpec
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import Block, guarded


def lower_tensor_copy(copy: TensorCopy, site: Site) -> Block:
    """A load already runs in one thread. A store is issued by the first of its threads, which later waits for it."""
    tensor, loc = copy.tensor.buffer, copy.loc
    sizes = {dim: size for (dim, _), size in zip(copy.pairs, copy.box, strict=True)}
    spec = TensorMapSpec(
        tensor.root,
        tma.DTYPE_CODES[tensor.dtype.bytes],
        tensor.shape[::-1],
        tuple(step * tensor.dtype.bytes for step in tensor.steps[-2::-1]),
        tuple(sizes.get(dim, 1) for dim in reversed(range(len(tensor.shape)))),
        tma.SWIZZLE_CODES[site.context.tiles[copy.tile.buffer].panel],
        tma.L2_PROMOTION_128_BYTES,
    )
    tensor_map = site.tensor_maps.setdefault(spec, Var(f"{tensor.name}_map", uint64))
    instruction = _instruction(copy.channel is not None, len(tensor.shape), copy.eviction)
    barrier = [pointer(copy.channel.full[copy.channel.stage[()],])] if copy.channel else []
    # A staged tile has one more leading dimension than the tile that the pairs were made for.
    shift = len(copy.tile.extents) - 1 - copy.pairs[-1][1]

    def boxes(depth: int, in_tensor: list[Expr], in_tile: list[Expr]) -> Block:
        if depth == len(copy.pairs):
            corner = engine_pointer(copy.tile.buffer[in_tile])
            return (run(instruction(corner, tensor_map, *barrier, *map(_coordinate, in_tensor[::-1])), loc),)
        (outer, inner), size = copy.pairs[depth], copy.box[depth]

        def one(number: Expr) -> Block:
            return boxes(
                depth + 1, _moved(in_tensor, outer, number * size), _moved(in_tile, inner + shift, number * size)
            )

        return unrolled("box", copy.tensor.extents[outer] // size, one, loc)

    issue = boxes(0, list(copy.tensor.start), list(copy.tile.start))
    return issue if copy.channel else guarded(eq(site.thread, 0), [*issue, run(library.TMA_COMMIT(), loc)], loc)


def _moved(indices: list[Expr], dim: int, distance: Expr) -> list[Expr]:
    return [index + distance if d == dim else index for d, index in enumerate(indices)]


def _coordinate(index: Expr) -> Expr:
    if index.dtype is not int32:  # far outside the tensor must not wrap around to inside
        index = op("max", op("min", index, tma.MAX_EXTENT), -tma.MAX_EXTENT)
    return cast(index, int32)


@functools.cache
def _instruction(is_load: bool, rank: int, eviction: str) -> Helper:
    policy = tma.EVICTION_POLICIES.get(eviction)
    hint, hint_operand = (".L2::cache_hint", f", {policy:#x}") if policy else ("", "")
    names = "xyzwv"[:rank]
    box = f"[%1, {library.operand_list(2 + is_load, rank)}]"
    if is_load:
        instruction = f"shared::cluster.global.mbarrier::complete_tx::bytes{hint} [%0], {box}, [%2]{hint_operand};"
    else:
        instruction = f"global.shared::cta.bulk_group{hint} {box}, [%0]{hint_operand};"
    name = f"tma_{'load' if is_load else 'store'}_{rank}d" + f"_{eviction}" * bool(policy)
    parameters = ["void* tile", "const TensorMap& map", *["void* barrier"] * is_load, *(f"int {n}" for n in names)]
    inputs = [
        '"r"(shared_address(tile))',
        '"l"(&map)',
        *['"r"(shared_address(barrier))'] * is_load,
        *(f'"r"({n})' for n in names),
    ]
    return helper(
        f"""
        DEVICE void {name}({", ".join(parameters)}) {{
          asm volatile("cp.async.bulk.tensor.{rank}d.{instruction}"
                       :: {", ".join(inputs)} : "memory");
        }}""",
        library.SHARED_ADDRESS,
        library.TENSOR_MAP,
    )
