"""Lowers the update of a tensor map: copy a template that the launch passes, replace its geometry, then fence."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from tilec.backends import library
from tilec.backends.calls import Comment, Helper, helper, pointer, run
from tilec.backends.state import Site, lower_instruction
from tilec.backends.tma import tensor_map_of
from tilec.dtypes import int32, int64
from tilec.hardware import tma
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, eq, lt, negate, op
from tilec.ir.map_updates import LAUNCHED_BLOCK, MapSlot, MapUpdate
from tilec.ir.stmt import Barrier, Block, Let, Stmt, guarded, store, walk

_BLOCK_NUMBER = helper("""
    DEVICE long long block_number() {
      return ((long long)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }
""")
_COPY = helper(
    """
    DEVICE void copy_tensor_map(void* to, const TensorMap& from) {
      #pragma unroll 1  // a producer has few registers
      for (int i = 0; i < 8; ++i) ((uint4*)to)[i] = ((const uint4*)&from)[i];
    }
    """,
    library.TENSOR_MAP,
)
_RELEASE = helper("""
    DEVICE void release_tensor_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }
""")
_PUBLISH = helper(
    """
    DEVICE void publish_tensor_map(void* map, const void* copy) {
      asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                   " [%0], [%1], 128;" :: "l"(map), "r"(shared_address(copy)) : "memory");
    }
    """,
    library.SHARED_ADDRESS,
)
_ACQUIRE = helper("""
    DEVICE void acquire_tensor_map(const void* map) {
      asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
    }
""")
_AWAIT_SCRATCH = helper("""
    // A kernel that starts early must not write memory that its predecessor may still be using.
    DEVICE void await_scratch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
""")
_TRAP = Helper("__trap")


def prologue(body: Block, site: Site) -> Block:
    """What all the launch's threads run first."""
    updates = [stmt for stmt in walk(body) if isinstance(stmt, MapUpdate) and stmt.maps]
    slots = [store(each.slot, 0, each.loc) for each in updates if each.by_producer and isinstance(each.slot, Load)]
    return (Let(LAUNCHED_BLOCK, _BLOCK_NUMBER(dtype=int64), loc=updates[0].loc), *slots) if updates else ()


@lower_instruction.register
def _lower(update: MapUpdate, site: Site, lower_block: Callable[[Block, Site], Block]) -> Block:
    loc, staging = update.loc, update.staging
    check = guarded(negate(update.is_valid), [run(_TRAP(), loc)], loc)
    if not update.maps:
        return check
    places = {home: pointer(home.at(update.slot)) for home in update.maps}
    acquires = [run(_ACQUIRE(place), loc) for place in places.values()]
    edits: list[Stmt] = []
    if staging is None:
        edits += [stmt for home, place in places.items() for stmt in _edit(update, home, place, "global", site)]
        edits.append(run(_RELEASE(), loc))
    else:
        copy, meet = pointer(staging[0,]), run(library.SYNC_WARP(), loc)
        for home, place in places.items():
            edits += guarded(eq(site.thread, 0), _edit(update, home, copy, "shared::cta", site), loc)
            edits += [meet, run(_PUBLISH(place, copy), loc), replace(meet)]
    if update.by_producer:
        return *edits, *acquires

    def barrier() -> Block:
        return lower_block((Barrier(loc=loc),), site) if site.threads.size > 1 else ()

    return (
        Comment(loc=loc),
        run(library.TMA_WAIT_READ(template=0), loc),  # stores through the old map
        *barrier(),
        *guarded(lt(site.thread, WARP if staging else 1), [run(_AWAIT_SCRATCH(), loc), *edits], loc),
        *barrier(),
        *check,
        *acquires,
    )


def _edit(update: MapUpdate, home: MapSlot, place: Expr, space: str, site: Site) -> Block:
    tensor = update.tensor
    assert tensor.address is not None
    calls = [_COPY(place, _template(home, site)), _replacer("global_address", space)(place, tensor.address)]
    for dim, extent in enumerate(reversed(tensor.shape)):
        calls.append(_replacer("global_dim", space)(place, op("max", cast(extent, int32), 1), template=dim))
    for dim, step in enumerate(tensor.steps[-2::-1]):
        calls.append(_replacer("global_stride", space)(place, step * tensor.dtype.bytes, template=dim))
    return tuple(run(call, update.loc) for call in calls)


def _template(home: MapSlot, site: Site) -> Var:
    """A map with the copy's type, box and swizzle. The driver wants memory and sizes for it, and any will do."""
    tensor = home.copy.tensor.buffer
    shape = (*[as_expr(1)] * (len(tensor.shape) - 1), as_expr(tma.GLOBAL_ALIGNMENT))
    stand_in = Buffer(f"{tensor.name}_template", shape, tensor.dtype, "global", base=home.ring)
    return tensor_map_of(replace(home.copy, tensor=replace(home.copy.tensor, buffer=stand_in)), site)


@functools.cache
def _replacer(field: str, space: str) -> Helper:
    in_shared, has_dim = space != "global", field != "global_address"
    c_type, bits, constraint = ("int", 32, "r") if field == "global_dim" else ("long long", 64, "l")
    name = f"set_{field.removeprefix('global_')}_in_{'copy' if in_shared else 'map'}"
    operands = ['"r"(shared_address(map))' if in_shared else '"l"(map)', f'"{constraint}"(value)']
    return helper(
        f"""
        {"template <int DIM> " if has_dim else ""}DEVICE void {name}(void* map, {c_type} value) {{
          asm volatile("tensormap.replace.tile.{field}.{space}.b1024.b{bits} [%0], {"%2, " if has_dim else ""}%1;"
                       :: {", ".join(operands + (['"n"(DIM)'] if has_dim else []))} : "memory");
        }}""",
        *([library.SHARED_ADDRESS] if in_shared else []),
    )
