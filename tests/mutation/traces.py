"""Records what each warp of an intact kernel does, for the rules that say which mutants are harmless."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from unittest import mock

from tests.mutation.mutants import SYNCHRONISES
from tilec import sim
from tilec.sim.barriers import MBarrier
from tilec.sim.decode import Op
from tilec.sim.instructions import mbarrier
from tilec.sim.races import Kind, Shadow

COLLECTIVES = ("ldmatrix", "stmatrix", "mma.sync", "shfl.sync", "wgmma")  # at which all of a warp's lanes meet


@dataclasses.dataclass(eq=False)
class Touch:
    access: object
    writes: bool

    @functools.cached_property
    def bytes(self):
        return frozenset((self.access.origin + self.access.pattern.cells(1)[0]).tolist())

    @property
    def is_shared(self):
        return self.access.memory.block is not None

    def conflicts_with(self, other):
        mine, theirs = self.access, other.access
        near = mine.memory is theirs.memory and mine.pages & theirs.pages
        return near and (self.writes or other.writes) and not self.bytes.isdisjoint(other.bytes)


@dataclasses.dataclass(eq=False)
class Event:
    """One run of an instruction that synchronises or touches memory."""

    instruction: object
    time: int = dataclasses.field(default_factory=itertools.count().__next__)
    touches: list = dataclasses.field(default_factory=list)
    phases: list = dataclasses.field(default_factory=list)  # (mbarrier, the phase that it was in)

    def is_a(self, *prefixes):
        return self.instruction.opcode.startswith(prefixes)


def run_with(subject, module, **options):
    """Runs the subject's launch on other PTX."""
    run_ptx = sim.run_ptx
    with mock.patch.object(sim, "run_ptx", lambda _, args, **launch: run_ptx(module, args, **launch)):
        return subject.run(**options)


def trace(subject):
    """Each warp's events, in order."""
    recorder, module = _Recorder(), sim.parse(subject.kernel.get_ptx())
    recorder.attach(module.kernel(None))
    with recorder.listening():
        run_with(subject, module)
    return dict(recorder.events)


class _Recorder:
    def __init__(self):
        self.events = collections.defaultdict(list)
        self.now = None

    def attach(self, kernel):
        blocks = [kernel.start]
        for block in blocks:
            blocks += [successor for successor in dict.fromkeys(block.successors) if successor not in blocks]
            pairs = zip(block.steps, block.instructions, strict=True)
            block.steps = [self._recorded(step, instruction, kernel) for step, instruction in pairs]

    def _recorded(self, step, instruction, kernel):
        guard = instruction.guard and Op(instruction, "", kernel.registers).predicate(instruction.guard)
        synchronises = SYNCHRONISES.match(instruction.opcode) or instruction.opcode.startswith(COLLECTIVES)

        def recorded(strand):
            runs = not guard or (strand.registers[guard[0]] ^ guard[1]) & strand.mask
            event = self.now = Event(instruction)
            wait = step(strand)
            self.now = Event(instruction)  # takes what happens between instructions
            if runs and (synchronises or event.touches) and not (wait and wait.retry):
                self.events[strand.warp].append(event)
            return wait

        return recorded

    @contextlib.contextmanager
    def listening(self):
        def touched(_, shadow, access, actor, kind=Kind.READ, own_lanes=True):
            if not any(touch.access is access for touch in self.now.touches):
                self.now.touches.append(Touch(access, kind is not Kind.READ))

        def landed(_, shadow, access, *rest):
            self.now.touches.append(Touch(access, True))

        with (
            _spy(Shadow, "clashes", touched),
            _spy(Shadow, "touch", touched),
            _spy(Shadow, "settle", landed),
            _spy(MBarrier, "__init__", lambda _, barrier, *rest: self.now.phases.append((barrier, 0))),
            _spy(mbarrier, "barrier_at", lambda barrier, *rest: self.now.phases.append((barrier, barrier.phase))),
        ):
            yield


def _spy(owner, name, listener):
    original = getattr(owner, name)

    def spied(*args, **keywords):
        result = original(*args, **keywords)
        listener(result, *args, **keywords)
        return result

    return mock.patch.object(owner, name, spied)
