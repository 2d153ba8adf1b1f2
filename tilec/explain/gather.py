"""Collects the facts of one kernel from its journal, its schedule and its build."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilec.errors import NOWHERE, Loc
from tilec.explain.conflicts import shared_accesses
from tilec.explain.facts import BufferFacts, KernelFacts, Resources, Ring, Span
from tilec.explain.opcodes import count_ptx
from tilec.explain.operations import operation_of
from tilec.explain.replay import Watched
from tilec.explain.roles import Roles
from tilec.hardware.occupancy import block_limits, warps_per_sm
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, as_int
from tilec.ir.launch import Launch
from tilec.ir.printer import format_expr
from tilec.ir.scheduled import channels_of
from tilec.ir.stmt import touched
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import SharedLayout
from tilec.math import cdiv
from tilec.toolchain.nvcc import Binary
from tilec.toolchain.report import Usage


def gather(watched: Watched, launch: Launch, binary: Binary | None) -> KernelFacts:
    plan, context, journal = watched.plan, watched.context, watched.journal
    roles = Roles(plan, context)
    statements = list(roles.statements())
    used = dict.fromkeys(access.buffer.root for stmt, _ in statements for access in stmt.accesses())
    names = _unique_names({**used, **dict.fromkeys(plan.storage.spans)})
    operations = (operation_of(s, journal.lowered[s], role, names) for s, role in statements if journal.lowered.get(s))
    by_line = sorted(dict.fromkeys(filter(None, operations)), key=lambda op: _reading_order(op.loc))
    return KernelFacts(
        entry=launch.entry,
        loc=launch.loc,
        grid=tuple(map(_number, context.kernel.grid)),
        persistent=watched.plan.work.is_persistent,
        cluster=launch.cluster,
        threads=launch.threads,
        shared_bytes=launch.shared_bytes,
        shared_limit=context.target.shared_bytes,
        resources=_resources(watched, launch, binary.usage[launch.entry]) if binary else None,
        roles=tuple(roles.all),
        rings=tuple(_rings(watched, roles, names)),
        buffers=tuple(_buffers(watched, used, names)),
        operations=tuple(by_line),
        accesses=tuple(
            shared_accesses(watched.lowered.body, plan, context, names, binary.ptx_with_paths if binary else "")
        ),
        shared_memory=_spans(plan.storage.spans, watched, names),
        tensor_memory=_spans(plan.storage.columns, watched, names),
        instructions=dict(count_ptx(binary.ptx)[launch.entry].most_common()) if binary else {},
    )


def _reading_order(loc: Loc) -> tuple[int, ...]:
    return (*(_reading_order(loc.caller) if loc.caller else ()), loc.line)


def _number(expr: Expr) -> int | str:
    return format_expr(expr) if (number := as_int(expr)) is None else number


def _unique_names(buffers: Mapping[Buffer, None]) -> dict[Buffer, str]:
    names: dict[Buffer, str] = {}
    for buffer in (buffer for buffer in buffers if buffer.scope != "local" or buffer.shape):
        name = buffer.name
        while name in names.values():
            name += "'"
        names[buffer] = name
    return names


def _resources(watched: Watched, launch: Launch, usage: Usage) -> Resources:
    target, columns = watched.context.target, watched.plan.storage.tmem_allocation
    limits = block_limits(target, launch.threads, usage.registers, launch.shared_bytes, columns)
    blocks = min(limits.values())
    tightest = tuple(resource for resource, limit in limits.items() if limit == blocks)
    occupancy = blocks * cdiv(launch.threads, WARP) / warps_per_sm(target)
    return Resources(usage.registers, usage.spill_bytes, usage.stack_bytes, blocks, tightest, occupancy)


def _line_of(buffer: Buffer, watched: Watched) -> Loc:
    return watched.context.kernel.loc if buffer.loc == NOWHERE else buffer.loc


def _buffers(watched: Watched, used: Mapping[Buffer, None], names: Mapping[Buffer, str]) -> Iterator[BufferFacts]:
    """The program's own first, then those that the compiler added."""
    layouts = {**watched.journal.snapshots[-1].layouts, **watched.context.tiles, **watched.context.fragments}
    declared = {(buffer.name, buffer.loc): buffer for buffer in touched(watched.context.kernel.body)}
    kept = {(buffer.name, buffer.loc) for buffer in used}
    unused = [buffer for key, buffer in declared.items() if key not in kept and buffer.scope != "local"]

    def order(buffer: Buffer) -> tuple[object, ...]:
        return (buffer.name, buffer.loc) not in declared, buffer.scope != "global", _reading_order(buffer.loc)

    for buffer in sorted((*(b for b in used if b in names), *unused), key=order):
        layout, loc, shape = layouts.get(buffer), _line_of(buffer, watched), tuple(map(_number, buffer.shape))
        facts = BufferFacts(
            names.get(buffer, buffer.name), buffer.scope, shape, str(buffer.dtype), "row-major", loc, ""
        )
        if buffer in unused:
            last = [s.name for s in watched.journal.snapshots if any(buffer in touched(b) for b in s.roles.values())]
            after = watched.journal.snapshots[len(last)].name if len(last) < len(watched.journal.snapshots) else ""
            yield replace(facts, layout="none", reason=f"nothing uses it after the pass {after}")
        elif layout is None:
            strides = buffer.strides and f"strides {', '.join(str(_number(stride)) for stride in buffer.strides)}"
            reason = "each thread has its own" if buffer.scope == "local" else "as declared"
            yield replace(facts, layout=strides or facts.layout, reason=reason)
        else:
            loc, reason = _origin(buffer, watched)
            words = cdiv(layout.registers * buffer.dtype.bytes, 4) if isinstance(layout, FragmentLayout) else None
            yield replace(facts, layout=str(layout), decided_at=loc, reason=reason, registers=words, form=layout)


def _origin(buffer: Buffer, watched: Watched) -> tuple[Loc, str]:
    """A ring has the name, the line and the layout of the tile that it was made from."""
    annotated = watched.context.kernel.layouts
    given = {
        tile: (loc, "the program gives this layout") for tile, (_, loc) in annotated.items() if tile.scope != "fragment"
    }
    origins = {**given, **watched.journal.origins}
    twins = (tile for tile in origins if (tile.name, tile.loc, tile.scope) == (buffer.name, buffer.loc, buffer.scope))
    if (origin := buffer if buffer in origins else next(twins, None)) is not None:
        return origins[origin]
    maker = next((snapshot.name for snapshot in watched.journal.snapshots if buffer in snapshot.layouts), None)
    return _line_of(buffer, watched), f"set by the pass {maker}" if maker else "set while lowering"


def _stages(tile: Buffer, watched: Watched) -> int | None:
    """The channel that hands over sums has the name of their tile."""
    if isinstance(layout := watched.context.tiles.get(tile), SharedLayout):
        return layout.stages
    channels = channels_of(watched.plan.consumer + watched.plan.issuer)
    return next((channel.stages for channel in channels if channel.is_accumulator and channel.name == tile.name), None)


def _rings(watched: Watched, roles: Roles, names: Mapping[Buffer, str]) -> Iterator[Ring]:
    accesses = [(access, role) for stmt, role in roles.statements() for access in stmt.accesses()]
    for tile in (*watched.plan.storage.spans, *watched.plan.storage.columns):
        if stages := _stages(tile, watched):
            own = [(access.mode == "read", role) for access, role in accesses if access.buffer.root is tile]
            fillers, readers = (tuple(dict.fromkeys(r for reads, r in own if reads == side)) for side in (False, True))
            nbytes = tile.size * tile.dtype.bytes // stages
            yield Ring(names[tile], stages, nbytes, fillers, readers, _line_of(tile, watched))


def _spans(spans: Mapping[Buffer, range], watched: Watched, names: Mapping[Buffer, str]) -> tuple[Span, ...]:
    def span_of(tile: Buffer, own: range) -> Span:
        others = (t for t, span in spans.items() if t is not tile and span.start < own.stop and own.start < span.stop)
        stages = _stages(tile, watched) or 1
        overlays = tuple(names.get(other, other.name) for other in others)
        return Span(names.get(tile, tile.name), own.start, len(own), _line_of(tile, watched), stages, overlays)

    return tuple(sorted((span_of(*entry) for entry in spans.items()), key=lambda span: span.start))
