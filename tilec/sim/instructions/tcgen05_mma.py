"""The tcgen05 instructions that one thread issues: mma, cp and commit.

They take effect in the order of their issue, which is one of the legal orders. What PTX does not promise of that order
is left to the race check in `tmem`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tilec.sim import descriptors, tmem_layouts
from tilec.sim.barriers import MBarrier
from tilec.sim.clocks import Unit, learn
from tilec.sim.decode import Op, translates
from tilec.sim.descriptors import KINDS, ROW_BYTES, Variant
from tilec.sim.faults import AccessError, ProtocolError, UnsupportedError
from tilec.sim.formats import F16, FORMATS
from tilec.sim.instructions.mbarrier import barrier_at, multicast_ranks
from tilec.sim.instructions.tcgen05 import block_count, cta_group
from tilec.sim.instructions.tcgen05_operands import Tile, elements, find_tile, scale_values, without_padding
from tilec.sim.instructions.tensor_core import round_sums
from tilec.sim.lanes import LANES, WARP, Array, in_lane, lanes_of
from tilec.sim.machine import Block, Step, Strand, Warp
from tilec.sim.memory import OFFSET_MASK, RANK_SHIFT, Access
from tilec.sim.queues import Work
from tilec.sim.races import by_agent
from tilec.sim.report import Form
from tilec.sim.syntax import Address, Instruction, Operand
from tilec.sim.tmem import STRIP, TMEM_LANES, Footprint, Use, split_address

_A_COLUMNS = ROW_BYTES // 4
_ALL_LANES = np.arange(TMEM_LANES)
_SCALE_COUNTS = {"scale_vec::1X": 1, "scale_vec::2X": 2, "scale_vec::4X": 4}


class _Pipe(deque[Work]):
    """What the tensor cores of a block or of a pair have yet to do."""


@dataclass(slots=True)
class _Uncommitted:
    """For each lane of a warp, the serial of its last MMA or copy, if no commit has followed."""

    serials: dict[int, int] = field(default_factory=dict)


class _Issue:
    """One thread's run of one instruction."""

    def __init__(self, strand: Strand, lane: int, instruction: Instruction, blocks: int) -> None:
        self.warp: Warp = strand.warp
        self.registers, self.lane, self.instruction = strand.registers, lane, instruction
        self.group = cta_group(self.warp.block, blocks)
        self.agent = self.warp.clock.base + Unit.MMA
        self.actor = by_agent(self.warp, instruction, 1 << lane, self.agent)

    def value(self, operand: tuple[int, int]) -> int:
        return in_lane(self.registers[operand[0]], self.lane) + operand[1]

    def use(self, chain: object = None) -> Use:
        self.warp.unit(_Uncommitted).serials[self.lane] = self.actor.serial
        return Use(self.instruction, self.warp, Unit.MMA, self.actor.serial, self.actor.clock[0], self.lane, chain)

    def read_shared(self, block: Block, descriptor: int, tile: Tile) -> Access:
        access = find_tile(block, descriptor, tile)
        block.must_outlive(self.agent, self.actor.serial)
        if shadow := block.cluster.shadow(block.shared):
            shadow.touch(access, self.actor)
        return access

    def chunks(self, access: Access, padded_bits: int = 0) -> Array:
        used = (
            Access(access.memory, access.origin, without_padding(access.pattern, padded_bits))
            if padded_bits
            else access
        )
        chunks = access.read()
        self.warp.warn_if_unwritten(self.instruction, used, used.read() if padded_bits else chunks)
        return chunks

    def start(self, effect: Callable[[], None], signals: MBarrier | None = None) -> None:
        pipe = self.group[0].unit(_Pipe)

        def land() -> None:
            while pipe[0].effect is not None:
                pipe[0].land()
            pipe.popleft()
            effect()

        pipe.append(Work(self.instruction, self.warp, land, signals))
        self.warp.block.cluster.issue(pipe[-1])


def _each_lane(op: Op, blocks: int, issue: Callable[[_Issue], None]) -> Step:
    def step(strand: Strand) -> None:
        for lane in lanes_of(strand.mask):
            issue(_Issue(strand, lane, op.instruction, blocks))

    return step


def _operand(op: Op, operand: Operand, kind: str = "b32") -> tuple[int, int]:
    return op.address(operand) if isinstance(operand, Address) else (op.source(operand, kind), 0)


def _column(address: int, name: str, lane: int = 0) -> int:
    given, column = split_address(address)
    if given != lane:
        raise AccessError(f"misaligned: {name} must begin at lane {lane} of tensor memory, not at lane {given}")
    return column


def _as_index(lanes: Array) -> slice | Array:
    first = int(lanes[0])
    return slice(first, first + len(lanes)) if np.array_equal(lanes, first + np.arange(len(lanes))) else lanes


class _Plan:
    """All that follows from an MMA's spelling, its instruction descriptor and the first lane of its accumulator."""

    def __init__(self, variant: Variant, bits: int, lane: int) -> None:
        self.variant, self.mma, self.k = variant, descriptors.decode_mma(bits, variant), KINDS[variant.kind].k
        mma, rows, size = self.mma, self.mma.m // variant.blocks, max(1, ROW_BYTES // self.k)
        folded = variant.weight_stationary or variant.blocks == 2
        if lane not in ((0,) if folded or rows == TMEM_LANES else (0, STRIP)):
            raise AccessError(f"misaligned: an accumulator with M = {mma.m} cannot begin at lane {lane}")
        if mma.scale and rows != TMEM_LANES:
            raise UnsupportedError("the simulator does not model block scales with M = 128 on a pair of blocks")
        lanes = tmem_layouts.row_lanes(rows, folded) + lane
        self.parts, self.width = [_as_index(part) for part in lanes], mma.n // len(lanes)
        self.d_cells, self.a_cells = Footprint.of(lanes, range(self.width)), Footprint.of(lanes, range(_A_COLUMNS))
        self.a_tile = Tile("A", rows, size, mma.a_mn_major)
        self.b_tile = Tile("B", mma.n // variant.blocks, size, mma.b_mn_major)
        self.scale_cells = [Footprint.of(_ALL_LANES, tmem_layouts.scale_cells(count)[1]) for count in (rows, mma.n)]
        self.forms = frozenset(Form(name, str(value)) for name, value in self._forms(lane))

    def _forms(self, lane: int) -> Iterator[tuple[str, object]]:
        variant, mma = self.variant, self.mma
        height = (
            f"{mma.m}{' on a pair' if variant.blocks == 2 else ''}{' with .ws' if variant.weight_stationary else ''}"
        )
        yield from (("kind", variant.kind), ("cta_group", variant.blocks), ("M", height))
        yield from (("N bit", 1 << bit) for bit in range(mma.n.bit_length()) if mma.n >> bit & 1)
        yield from ((f"{name.upper()} type", f"{variant.kind}: {getattr(mma, name)}") for name in "abd")
        yield from (("flag", name) for name in ("negate_a", "negate_b", "saturate") if getattr(mma, name))
        if lane:
            yield "flag", "accumulator at lane 16"
        if variant.a_in_tmem:
            yield "A in tensor memory", f"M = {height}"
            is_padded = self._padded_bits(mma.a)
            yield "A in tensor memory", f"padded {mma.a}" if is_padded else f"{8 * ROW_BYTES // self.k}-bit"
        if mma.scale:
            yield "scales", f"{variant.kind}: {variant.scales} {mma.scale}"
            yield "scaled M", height
            yield from (("A scale byte", mma.a_scale_byte), ("B scale byte", mma.b_scale_byte))

    def _padded_bits(self, kind: str) -> int:
        """The width of an element that takes a byte's room though it is narrower, or else 0."""
        return FORMATS[kind].bits % 8 if self.k == ROW_BYTES and kind in FORMATS else 0

    def matrix(self, thread: _Issue, access: Access, tile: Tile, kind: str) -> Array:
        """The (mn, k) values of an operand in shared memory."""
        values = elements(thread.chunks(access, self._padded_bits(kind)), kind, self.k)
        return values.reshape(-1, tile.rows).T if tile.mn_major else values.reshape(tile.rows, -1)

    def scales(self, cells: Array, rows: int, first_byte: int) -> Array:
        """The (mn, k) factors of an operand, from the cells at its scales' address."""
        lanes, columns = tmem_layouts.scale_cells(rows)
        words = cells[columns, lanes + np.arange(0, TMEM_LANES, WARP)[:, None]]
        copies = words[..., None] >> 8 * (first_byte + np.arange(self.variant.scales)) & 0xFF
        if (copies != copies[0]).any():
            raise ProtocolError("block scales must be the same in all four groups of 32 lanes of tensor memory")
        return scale_values(copies[0], str(self.mma.scale)).repeat(self.k // self.variant.scales, axis=1)

    def accumulate(self, product: Array, old: Array, weight: float) -> Array:
        """The cells that hold `product` plus `weight` times what the cells `old` hold."""
        kind = self.mma.d
        if weight:
            sums = F16.decode(old & 0xFFFF) if kind == "f16" else old.view(np.int32 if kind == "s32" else np.float32)
            product += sums if weight == 1 else weight * sums.astype(np.float64)
        sums = round_sums(product, kind, self.mma.saturate)
        if kind == "s32":
            return sums.astype(np.int64).astype(np.uint32)
        return sums.astype(np.float16).view(np.uint16) if kind == "f16" else sums.astype(np.float32).view(np.uint32)


_plan = lru_cache(maxsize=1024)(_Plan)


def _variant(op: Op) -> Variant:
    match, blocks = op.take_matching(r"kind::(\w+)"), block_count(op)
    op.take_matching(r"collector::.*")  # a permission to keep an operand, which changes no result
    name = match[1] if match else ""
    kind, scales = KINDS[name], 0
    if kind.scales and op.take("block_scale"):
        vector, block = op.take(*_SCALE_COUNTS), op.take("block16", "block32")
        scales = _SCALE_COUNTS[vector] if vector else kind.k // (16 if block == "block16" else 32)
    elif kind.scales:
        raise op.unsupported("without .block_scale")
    return Variant(name, blocks, isinstance(op.operands[1], Address), bool(op.take("ws")), scales)


@translates("tcgen05.mma")
def _multiply(op: Op) -> Step:
    if "sp" in op.modifiers:
        raise op.unsupported("`.sp` is not modelled")
    variant, rest = _variant(op), list(op.operands[4:])
    d, a, b, descriptor = (_operand(op, operand, "b64") for operand in op.operands[:4])
    scales = [_operand(op, rest.pop(0)) for _ in range(2 * bool(variant.scales))]
    lane_masks = op.sources(rest.pop(0)) if isinstance(rest[0], tuple) else []
    keep, flip = op.predicate(rest.pop(0))
    if rest and variant.weight_stationary and rest != ["0"]:
        raise op.unsupported("with a mask of zero columns")
    old_weight = 2.0 ** -op.immediate(rest[0]) if rest else 1.0

    def issue(thread: _Issue) -> None:
        launch, address = thread.warp.launch, thread.value(d)
        lane, column = split_address(address)
        plan = _plan(variant, thread.value(descriptor) & 0xFFFFFFFF, lane)
        mma, weight = plan.mma, old_weight * ((thread.registers[keep] ^ flip) >> thread.lane & 1)
        use, disabled = (
            thread.use((address, mma.m, mma.n, variant.kind)),
            [thread.value((slot, 0)) for slot in lane_masks],
        )
        a_column = _column(thread.value(a), "A", lane) if variant.a_in_tmem else 0
        scale_columns = [_column(thread.value(operand), "a block scale") for operand in scales]
        a_tiles, b_tiles = [], []
        for block in thread.group:
            memory = block.tensor_memory
            if variant.a_in_tmem:
                memory.touch(use, a_column, plan.a_cells, True, False)
            else:
                a_tiles.append(thread.read_shared(block, thread.value(a), plan.a_tile))
            b_tiles.append(thread.read_shared(block, thread.value(b), plan.b_tile))
            for first, cells in zip(scale_columns, plan.scale_cells, strict=False):
                memory.touch(use, first, cells, True, False)
            memory.touch(use, column, plan.d_cells, bool(weight), True)
        launch.forms |= plan.forms
        is_odd = thread.warp.block is not thread.group[0]
        flags = {"disabled lanes": any(disabled), "scaled D": old_weight != 1, "issued by the odd block": is_odd}
        launch.forms.update(Form("flag", name) for name, holds in flags.items() if holds)

        def land() -> None:
            halves = [plan.matrix(thread, tile, plan.b_tile, mma.b) for tile in b_tiles]
            whole_b = np.concatenate(halves) if halves[1:] else halves[0]
            for index, block in enumerate(thread.group):
                cells, right = block.tensor_memory.cells, whole_b
                if scale_columns:
                    right = right * plan.scales(cells[scale_columns[1] :], mma.n, mma.b_scale_byte)
                for part, lanes in enumerate(plan.parts):
                    if variant.a_in_tmem:
                        raw = np.ascontiguousarray(cells[a_column : a_column + _A_COLUMNS, lanes].T)
                        left = elements(raw, mma.a, plan.k, in_bytes=True).reshape(-1, plan.k)
                    else:
                        left = plan.matrix(thread, a_tiles[index], plan.a_tile, mma.a)
                    if scale_columns:
                        left = left * plan.scales(cells[scale_columns[0] :], len(left), mma.a_scale_byte)
                    if mma.negate_a != mma.negate_b:
                        left = -left
                    place = slice(column, column + plan.width), lanes
                    sums = plan.accumulate(right[part * plan.width :][: plan.width] @ left.T, cells[place], weight)
                    if any(disabled):
                        skipped = np.array(disabled[4 * index :][:4])[:, None] >> LANES & 1
                        sums = np.where(skipped.ravel()[lanes], cells[place], sums)
                    cells[place] = sums

        thread.start(land)

    return _each_lane(op, variant.blocks, issue)


@translates("tcgen05.cp")
def _copy(op: Op) -> Step:
    blocks, parts = block_count(op), (op.take_matching(r"\d+x\d+b"), op.take_matching(r"warpx.*"))
    name = ".".join(part[0] for part in parts if part)
    rows, chunks, _ = tmem_layouts.COPY_SHAPES[name]
    tile, cells = Tile("cp", rows, chunks=chunks), Footprint.of(_ALL_LANES, range(4 * chunks))
    target, descriptor = _operand(op, op.operands[0]), _operand(op, op.operands[1], "b64")

    def issue(thread: _Issue) -> None:
        use, column = thread.use(), _column(thread.value(target), "a copy")
        sources = [thread.read_shared(block, thread.value(descriptor), tile) for block in thread.group]
        for block in thread.group:
            block.tensor_memory.touch(use, column, cells, False, True)
        thread.warp.launch.forms |= {Form("cp shape", name), Form("cp cta_group", str(blocks))}

        def land() -> None:
            for block, source in zip(thread.group, sources, strict=True):
                words = thread.chunks(source).view(np.uint32).reshape(rows, -1)
                spread = words[tmem_layouts.COPY_SHAPES[name].row(_ALL_LANES)]
                block.tensor_memory.cells[column : column + cells.width] = spread.T

        thread.start(land)

    return _each_lane(op, blocks, issue)


@translates("tcgen05.commit")
def _commit(op: Op) -> Step:
    op.ignore("mbarrier::arrive::one", "shared::cluster")  # a generic address has the shared one in its low half
    blocks, address = block_count(op), _operand(op, op.operands[0])
    mask = _operand(op, op.operands[1]) if op.take("multicast::cluster") else None
    form = Form("commit", f"cta_group::{blocks}{', multicast' if mask else ''}")

    def issue(thread: _Issue) -> None:
        warp, place, clock = thread.warp, thread.value(address) & 0xFFFFFFFF, thread.actor.clock
        places = [place]
        if mask:
            places = [rank << RANK_SHIFT | place & OFFSET_MASK for rank in multicast_ranks(warp, thread.value(mask))]
        uncommitted = warp.unit(_Uncommitted).serials
        own = uncommitted.pop(thread.lane, 0)
        learn(clock, thread.agent, own if uncommitted else thread.actor.serial)
        learn(clock, warp.clock.base + Unit.TCGEN05_FENCE, thread.actor.serial, asynchronous_proxy=False)
        warp.launch.forms.add(form)
        for place in places:
            barrier = barrier_at(warp, "shared::cluster", place, 1 << thread.lane)
            if warp.launch.strict_tcgen05 and not uncommitted:
                barrier.block.must_outlive(thread.agent, thread.actor.serial)
            thread.start(_arrival(barrier, clock, op.instruction), barrier)

    return _each_lane(op, blocks, issue)


def _arrival(barrier: MBarrier, clock: Array, instruction: Instruction) -> Callable[[], None]:
    def arrive() -> None:
        np.maximum(barrier.gathering, clock, out=barrier.gathering)
        barrier.update(1, 0, instruction)

    return arrive
