"""Runs the statements of one block. Its threads keep in step, so barriers have nothing to do."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilec.errors import ProgramError, SimulationError
from tilec.interpreter import tile_ops
from tilec.interpreter.arithmetic import Value
from tilec.interpreter.collectives import collective
from tilec.interpreter.lanes import Fault, Lanes, evaluate, evaluate_uniform
from tilec.interpreter.memory import BlockMemory, GlobalMemory
from tilec.ir import explicit, tmem
from tilec.ir import stmt as ir
from tilec.ir.expr import Expr, Var
from tilec.ir.map_updates import MapUpdate
from tilec.ir.program import Kernel
from tilec.ir.scheduled import ProxyFence

SPIN_CHECK = 256  # iterations of a while loop between checks that it still changes something
# Work ends at once here, so these have nothing to do.
_ONLY_TIMING = (
    explicit.CommitGroup, explicit.WaitGroups, explicit.WgmmaFence, explicit.PinRegisters, explicit.RegisterBudget,
    explicit.DependentLaunch, ProxyFence, tmem.TmemFence, tmem.TmemCommit, tmem.ReleaseTile,
)  # fmt: skip
# For these, the order of the statements alone means nothing.
_NAMES: dict[type[ir.Stmt], str] = {
    **dict.fromkeys((*explicit.ATOMS, explicit.RoleWarp, tmem.Tcgen05Atom), "an atom"),
    **dict.fromkeys((explicit.SetDescriptor, explicit.MoveDescriptor), "an atom's descriptor"),
    explicit.MbarrierOp: "an mbarrier",
    explicit.NamedArrive: "T.named_barrier_arrive",
    explicit.ClusterBarrier: "a cluster barrier",
    explicit.RemoteCopy: "T.copy_cluster",
    explicit.GridBarrier: "T.sync_grid",
    explicit.TmaCopy: "T.tma_copy",
    explicit.LoadMatrices: "T.ptx_ldmatrix",
    explicit.CpAsync: "T.ptx_cp_async",
    tmem.ScaleCopy: "T.tcgen05_cp_warpx4",
}


@dataclass(slots=True)
class _Loop:
    """A running loop, and the lanes that have left it or its current iteration."""

    stmt: ir.For | ir.Forever
    finished: Lanes
    continuing: Lanes
    iteration: int = 0

    def __str__(self) -> str:
        return f"iteration {self.iteration} of the loop at {self.stmt.loc}"


class BlockRun:
    def __init__(
        self,
        kernel: Kernel,
        position: Sequence[int],
        values: Mapping[Var, Value],
        tensors: GlobalMemory,
        trap_nan: bool,
        has_own_barriers: bool,
    ) -> None:
        self.memory = BlockMemory(tensors, kernel.threads, kernel.safe_values, trap_nan)
        self._kernel, self._position = kernel, tuple(position)
        self._loops: list[_Loop] = []
        self._has_own_barriers = has_own_barriers
        self._at_barriers: dict[Expr | None, set[frozenset[int]]] = {}  # the threads, by the barrier's number
        self._everyone = Lanes(dict(values), np.arange(kernel.threads), np.arange(kernel.threads), self.memory)

    def run(self) -> None:
        kernel, lanes = self._kernel, self._everyone
        for var, value in zip((*kernel.block, kernel.thread), (*self._position, lanes.threads), strict=True):
            _bind_number(lanes, var, value)
        self._block(kernel.body, lanes)

    def _block(self, block: Iterable[ir.Stmt], lanes: Lanes) -> Lanes:
        """Returns the lanes that reach the end."""
        for stmt in block:
            if not lanes:
                break
            try:
                lanes = self._statement(stmt, lanes)
            except Fault as fault:
                where = ", ".join([f"In block {self._position} of `{self._kernel.name}`", *map(str, self._loops)])
                raise SimulationError(str(fault), stmt.loc, f"{where}.") from None
        return lanes

    def _statement(self, stmt: ir.Stmt, lanes: Lanes) -> Lanes:
        match stmt:
            case ir.Let():
                lanes.bind(stmt.var, evaluate(stmt.value, lanes))
            case ir.Store():
                indices = [evaluate(index, lanes) for index in stmt.place.args]
                self.memory.write(stmt.place.buffer, indices, evaluate(stmt.value, lanes), lanes)
            case ir.If():
                taken = evaluate(stmt.condition, lanes)
                then = self._block(stmt.then, lanes.where(taken))
                return then.joined(self._block(stmt.otherwise, lanes.where(~taken)))
            case ir.OnThreads():
                inside = (lanes.threads >= stmt.first) & (lanes.threads < stmt.first + stmt.count)
                return self._block(stmt.body, lanes.where(inside)).joined(lanes.where(~inside))
            case ir.For() | ir.Forever():
                return self._loop(stmt, lanes)
            case ir.Jump():
                if stmt.kind == "break":
                    self._loops[-1].finished = self._loops[-1].finished.joined(lanes)
                elif stmt.kind == "continue":
                    self._loops[-1].continuing = self._loops[-1].continuing.joined(lanes)
                return lanes.where(np.False_)
            case ir.Parallel():
                self._parallel(stmt, lanes)
            case tmem.TmemGemm() if stmt.scaling or stmt.blocks_in_group > 1:
                raise _refusal("T.tcgen05_gemm_blockscaled" if stmt.scaling else "a GEMM on a pair of blocks", stmt)
            case tmem.TmemMove():
                sides = (stmt.fragment, stmt.tile) if stmt.is_store else (stmt.tile, stmt.fragment)
                self._parallel(ir.copy(*sides, stmt.loc), lanes)
            case ir.Gemm():
                tile_ops.gemm(stmt, lanes, self.memory)
            case ir.Reduce():
                tile_ops.reduce(stmt, lanes, self.memory)
            case ir.Scan():
                tile_ops.scan(stmt, lanes, self.memory)
            case ir.Atomic():
                self._atomic(stmt, lanes)
            case explicit.Semaphore():
                self._semaphore(stmt, lanes.where(np.arange(len(lanes)) == 0))
            case ir.Collective():
                result = collective(stmt.name, [lanes.each(evaluate(arg, lanes)) for arg in stmt.args], lanes.threads)
                if stmt.result is not None:
                    _bind_number(lanes, stmt.result, result)
            case ir.Barrier():
                if stmt.count is not None and np.max(evaluate(stmt.count, lanes)) > len(lanes):
                    raise _refusal("a named barrier between threads in different branches", stmt)
                if stmt.count is None and (stmt.number is not None or self._has_own_barriers):
                    self._note_barrier(stmt, lanes)
            case ir.Print():
                columns = [
                    _texts(part if isinstance(part, str) else evaluate(part, lanes), lanes) for part in stmt.parts
                ]
                for lane in range(len(lanes)):
                    print("".join(column[lane] for column in columns))
            case ir.Assert():
                if failed := lanes.where(~evaluate(stmt.condition, lanes)):
                    thread = "" if lanes.in_tile_op else f" in thread {failed.threads[0]}"
                    raise Fault(f"assertion failed{thread}: {stmt.message}".removesuffix(": "))
            case ir.Extern():
                raise _refusal(f"the external function `{stmt.name}`", stmt)
            case MapUpdate():
                if lanes.where(~evaluate(stmt.is_valid, lanes)):
                    raise Fault(f"no tensor map can describe `{stmt.tensor.name}`")
            case _ if not isinstance(stmt, _ONLY_TIMING):
                raise _refusal(_NAMES.get(type(stmt), f"`{type(stmt).__name__}`"), stmt)
        return lanes

    def _note_barrier(self, barrier: ir.Barrier, lanes: Lanes) -> None:
        """Branches run one after another here, so they cannot meet at a barrier."""
        threads, earlier = frozenset(lanes.threads.tolist()), self._at_barriers.setdefault(barrier.number, set())
        if any(map(threads.isdisjoint, earlier)):
            raise _refusal("a barrier between threads in different branches", barrier)
        earlier.add(threads)

    def _loop(self, stmt: ir.For | ir.Forever, lanes: Lanes) -> Lanes:
        nobody = lanes.where(np.False_)
        self._loops.append(loop := _Loop(stmt, nobody, nobody))
        for loop.iteration in itertools.count():
            if isinstance(stmt, ir.For):
                running = loop.iteration < evaluate(stmt.extent, lanes)
                loop.finished, lanes = loop.finished.joined(lanes.where(~running)), lanes.where(running)
                _bind_number(lanes, stmt.var, loop.iteration)
            watched = isinstance(stmt, ir.Forever) and loop.iteration % SPIN_CHECK == SPIN_CHECK - 1
            self.memory.unchanged |= watched
            entered, loop.continuing = len(lanes), nobody
            if not (lanes := self._block(stmt.body, lanes).joined(loop.continuing)):
                break
            if watched and self.memory.unchanged and len(lanes) == entered:
                raise Fault("this loop never ends, unless a block or a branch that the interpreter runs later ends it")
        return self._loops.pop().finished

    def _parallel(self, loop: ir.Parallel, lanes: Lanes) -> None:
        indices = tile_ops.coordinates([max(evaluate_uniform(extent, lanes), 0) for extent in loop.extents])
        numbers = np.arange(indices.shape[1])
        turns, owners = np.divmod(numbers, len(lanes))
        if loop.layout is not None and loop.layout.threads <= len(lanes) and len(numbers):
            flat = np.ravel_multi_index(tuple(indices), loop.layout.shape) if loop.vars else numbers
            turns, owners = loop.layout.register_of(flat), loop.layout.first_holder(flat)
        threads = lanes.threads[owners]
        private = any(buffer.scope == "local" for buffer in ir.written(loop.body))
        if not private and not any(isinstance(stmt, ir.Collective) for stmt in ir.walk(loop.body)):
            batches = [(lanes.iterations(threads), numbers)]
        else:  # a thread's iterations share its locals and its place in a warp, so it runs them one after another
            turn_takers = (np.flatnonzero(turns == turn) for turn in np.unique(turns))
            by_thread = (chosen[np.argsort(threads[chosen])] for chosen in turn_takers)
            batches = [(dataclasses.replace(lanes, members=threads[c], in_tile_op=True), c) for c in by_thread]
        for batch, chosen in batches:
            for var, index in zip(loop.vars, indices, strict=True):
                _bind_number(batch, var, index[chosen])
            self._block(loop.body, batch)

    def _semaphore(self, stmt: explicit.Semaphore, lane: Lanes) -> None:
        """Blocks run one after another here, so a wait that is not over at once would never end."""
        if stmt.signals is None:
            self.memory.atomic("add", stmt.counter, np.int32(explicit.SIGNAL), lane, False)
        elif np.any(self.memory.load(stmt.counter, lane) // explicit.SIGNAL < evaluate(stmt.signals, lane)):
            raise Fault("the earlier blocks have not signalled this semaphore so often")

    def _atomic(self, stmt: ir.Atomic, lanes: Lanes) -> None:
        if stmt.kind == "load":
            old = self.memory.load(stmt.place, lanes)
        elif stmt.mask is not None:
            kept, value = np.invert(evaluate(stmt.mask, lanes)), evaluate(stmt.value, lanes)
            self.memory.atomic("and", stmt.place, kept, lanes, False)
            old = self.memory.atomic("or", stmt.place, value, lanes, False)
        else:
            old = self.memory.atomic(stmt.kind, stmt.place, evaluate(stmt.value, lanes), lanes, stmt.result is not None)
        if stmt.result is not None:
            lanes.bind(stmt.result, old)


def _bind_number(lanes: Lanes, var: Var, value: Value) -> None:
    lanes.bind(var, np.asarray(value).astype(var.dtype.as_numpy())[()])


def _texts(value: Value, lanes: Lanes) -> list[str]:
    return [
        f"{x:g}" if isinstance(x, float) else str(int(x) if isinstance(x, bool) else x)
        for x in lanes.each(value).tolist()
    ]


def _refusal(what: str, stmt: ir.Stmt) -> ProgramError:
    return ProgramError(f"the interpreter cannot run {what}", stmt.loc, "Run the kernel in the simulator instead.")
