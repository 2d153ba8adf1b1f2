"""Records what each warp of an intact kernel does, for the rules that say which mutants are harmless."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np

from tests.mutation.mutants import SYNCHRONISES
from tilec import sim
from tilec.sim.barriers import MBarrier, Meeting
from tilec.sim.decode import Op
from tilec.sim.instructions import bulk, mbarrier, tcgen05_mma
from tilec.sim.races import Kind, Shadow
from tilec.sim.tmem import STRIP, TMEM_LANES, TensorMemory

BARRIERS = ("bar.sync", "barrier.sync", "barrier.cluster.wait")
# All of a warp's lanes meet at these.
COLLECTIVES = (
    "ldmatrix", "stmatrix", "mma.sync", "shfl.sync", "elect.sync", "wgmma", "tcgen05.ld", "tcgen05.st", "tcgen05.wait",
)  # fmt: skip
_STRIPS = TMEM_LANES // STRIP


@dataclasses.dataclass(eq=False)
class Touch:
    space: str  # global, shared or tensor
    memory: object
    cells: int  # a bit for each
    writes: bool

    @property
    def is_shared(self):
        return self.space == "shared"


@dataclasses.dataclass(eq=False)
class Event:
    """One run of an instruction that synchronises or touches memory."""

    instruction: object
    warp: object
    touches: list = dataclasses.field(default_factory=list)
    phases: list = dataclasses.field(default_factory=list)  # (mbarrier, the phase that it was in)
    meeting: object = None  # the use of a barrier in which it takes part
    chain: object = None  # a tcgen05.mma's accumulator, shape and kind

    def is_a(self, *prefixes):
        return self.instruction.opcode.startswith(prefixes)


class Trace:
    """The events of a launch in the order in which they began, and those of each warp."""

    def __init__(self, events):
        self.events, self.warps, self._kinds = events, {}, {}
        for event in events:
            self.warps.setdefault(event.warp, []).append(event)

    def all(self, *prefixes, warp=None):
        if (prefixes, warp) not in self._kinds:
            events = self.warps[warp] if warp else self.events
            self._kinds[prefixes, warp] = frozenset(event for event in events if event.is_a(*prefixes))
        return self._kinds[prefixes, warp]


def run_with(subject, module, **options):
    """Runs the subject's launch on other PTX."""
    run_ptx = sim.run_ptx
    with mock.patch.object(sim, "run_ptx", lambda _, args, **launch: run_ptx(module, args, **launch)):
        return subject.run(**options)


def trace(subject):
    recorder, module = _Recorder(), sim.parse(subject.kernel.get_ptx())
    recorder.attach(module.kernel(None))
    with recorder.listening():
        run_with(subject, module)
    return Trace(recorder.events)


class _Recorder:
    def __init__(self):
        self.events, self.now, self.meetings = [], None, {}

    def attach(self, kernel):
        blocks = [kernel.start]
        for block in blocks:
            blocks += [successor for successor in dict.fromkeys(block.successors) if successor not in blocks]
            pairs = zip(block.steps, block.instructions, strict=True)
            block.steps = [self._recorded(step, instruction, kernel) for step, instruction in pairs]

    def _recorded(self, step, instruction, kernel):
        guard = instruction.guard and Op(instruction, "", kernel.registers).predicate(instruction.guard)
        synchronises = SYNCHRONISES.match(instruction.opcode) or instruction.opcode.startswith(COLLECTIVES)

        def as_part_of(event, action, *args):
            self.now = event
            result = action(*args)
            self.now = Event(instruction, None)  # takes what happens between instructions
            return result

        def recorded(strand):
            runs = not guard or (strand.registers[guard[0]] ^ guard[1]) & strand.mask
            event = Event(instruction, strand.warp)
            wait = as_part_of(event, step, strand)
            if runs and (synchronises or event.touches) and not (wait and wait.retry):
                self.events.append(event)
                if event.is_a("barrier.cluster"):
                    event.meeting = self.meetings[strand.warp] = event.meeting or self.meetings[strand.warp]
            if wait and (finish := wait.then):
                wait.then = lambda: as_part_of(event, finish)
            return wait

        return recorded

    @contextlib.contextmanager
    def listening(self):
        def touched(_, shadow, access, actor, kind=Kind.READ, own_lanes=True):
            offsets = access.origin + access.pattern.cells(1)[0]
            flags = np.packbits(np.bincount(offsets.astype(np.int64)) > 0, bitorder="little")
            space = "global" if access.memory.block is None else "shared"
            self.now.touches.append(Touch(space, access.memory, int.from_bytes(flags, "little"), kind is not Kind.READ))

        def used(_, memory, use, column, footprint, reads, writes):
            self.now.touches.append(Touch("tensor", memory, footprint.cells << column * _STRIPS, writes))
            self.now.chain = use.chain

        def freed(_, memory, column, columns, use):
            self.now.touches.append(Touch("tensor", memory, (1 << columns * _STRIPS) - 1 << column * _STRIPS, True))

        def found(barrier, *rest):
            self.now.phases.append((barrier, barrier.phase))

        with (
            _spy(Shadow, "clashes", touched),
            _spy(Shadow, "touch", touched),
            _spy(
                Shadow, "settle", lambda _, shadow, access, actor, *rest: touched(_, shadow, access, actor, Kind.WRITE)
            ),
            _spy(TensorMemory, "touch", used),
            _spy(TensorMemory, "check_release", freed),
            _spy(Meeting, "arrive", lambda _, meeting, *rest: setattr(self.now, "meeting", meeting)),
            _spy(MBarrier, "__init__", lambda _, barrier, *rest: found(barrier)),
            _spy(mbarrier, "barrier_at", found),
            _spy(bulk, "barrier_at", found),
            _spy(tcgen05_mma, "barrier_at", found),
        ):
            yield


def _spy(owner, name, listener):
    original = getattr(owner, name)

    def spied(*args, **keywords):
        result = original(*args, **keywords)
        listener(result, *args, **keywords)
        return result

    return mock.patch.object(owner, name, spied)
