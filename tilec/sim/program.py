"""Translates parsed PTX, once, into basic blocks of Python closures. Device functions are inlined."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from tilec.errors import ArgumentError
from tilec.sim import instructions
from tilec.sim.decode import ModuleData, Op, Storage, find_translator
from tilec.sim.faults import UnsupportedError
from tilec.sim.flow import BasicBlock, rank_blocks
from tilec.sim.lanes import blend
from tilec.sim.machine import Step, Strand, Wait
from tilec.sim.syntax import Function, Instruction, Label, read_functions

_CONTROL = ("bra", "brx", "ret", "exit", "call")


class Kernel:
    """One `.entry`, ready to run."""

    def __init__(
        self, function: Function, functions: dict[str, Function], data: ModuleData, capability: int | None
    ) -> None:
        self.name, self.directives, self.data = function.name, function.directives, data
        self.capability = capability  # such as 90, if the PTX names a target
        self.registers = Storage(data, function.parameters)
        self._functions = functions
        self._translated: dict[Instruction, tuple[Step | None, Op]] = {}
        self._exit = BasicBlock()
        self.start = self._inline(function, self._exit, ())
        rank_blocks(self.start)
        self.dynamic_shared_start = self.registers.place_dynamic_shared()
        self.local_bytes = self.registers.sizes["local"]
        self._translated.clear()

    def _inline(self, function: Function, after: BasicBlock, callers: tuple[Function, ...]) -> BasicBlock:
        if function in callers:
            raise UnsupportedError(f"the simulator cannot run the recursive function `{function.name}`")
        labels = {item: BasicBlock() for item in function.body if isinstance(item, Label)}
        start = block = BasicBlock()
        for item in _batches(function.body):
            if isinstance(item, Label):
                block.successors, block = [labels[item]], labels[item]
                continue
            block.size += len(item)
            instruction = item[0]
            name, translator = find_translator(instruction.opcode)
            if translator and not (translator.blocking and instruction.guard):
                self._append(block, item)
                continue
            op, following = Op(instruction, name, self.registers), BasicBlock()
            if translator:
                taken = BasicBlock(successors=[following])
                self._append(taken, item)
            elif name not in _CONTROL:
                raise op.unsupported()
            elif name == "call":
                taken = self._call(op, following, (*callers, function))
            elif name == "brx":
                targets = [labels[_label(op, target)] for target in _label(op, op.operands[1]).targets]
                taken = BasicBlock(successors=targets, selector=op.source(op.operands[0]))
            else:
                taken = labels[_label(op, op.operands[0])] if name == "bra" else after if name == "ret" else self._exit
            block.successors = [taken]
            if instruction.guard:
                block.condition, negated = op.predicate(instruction.guard)
                block.successors = [following, taken] if negated else [taken, following]
            block = following
        block.successors = [after]
        return start

    def _call(self, op: Op, after: BasicBlock, callers: tuple[Function, ...]) -> BasicBlock:
        name, results, arguments = instructions.calls.split_call(op)
        before, back = BasicBlock(), BasicBlock(successors=[after])
        callee = self._functions.get(name)
        if callee is None:
            before.steps, before.successors = [instructions.calls.external(op, name, results, arguments)], [after]
        else:
            before.steps = [instructions.calls.pass_values(op, arguments, callee.parameters)]
            before.successors = [self._inline(callee, back, callers)]
            back.steps = [instructions.calls.pass_values(op, callee.results, results)]
        before.instructions = back.instructions = [op.instruction]
        return before

    def _append(self, block: BasicBlock, batch: list[Instruction]) -> None:
        first = batch[0]
        if first not in self._translated:
            self._translated[first] = self._translate(batch)
        step, op = self._translated[first]
        if step is not None:
            block.steps.append(step)
            block.instructions.append(first)
            block.writes.update(op.written)

    def _translate(self, batch: list[Instruction]) -> tuple[Step | None, Op]:
        instruction = batch[0]
        if len(batch) > 1:
            instruction = replace(instruction, operands=instructions.mma.join_operands(batch))
        name, translator = find_translator(instruction.opcode)
        op = Op(instruction, name, self.registers)
        assert translator is not None
        try:
            step = translator.translate(op)
        except (KeyError, IndexError, ValueError) as error:  # a type, a mode or an operand that is in no table
            raise op.unsupported("in this form") from error
        if op.modifiers:
            raise op.unsupported(f"`.{op.modifiers[0]}` is not modelled")
        if step is not None and instruction.guard and not translator.blocking:
            step = _guarded(op, step, instruction.guard)
        return step, op


def _label(op: Op, name: object) -> Label:
    label = op.instruction.scope.find(str(name))
    if not isinstance(label, Label):
        raise op.unsupported(f"`{name}` is no label")
    return label


def _batches(body: list[Instruction | Label]) -> Iterator[list[Instruction] | Label]:
    """The body, with neighbouring instructions together where one step can run them all."""
    batch: list[Instruction] = []
    for item in body:
        if batch and not (isinstance(item, Instruction) and instructions.mma.can_join(batch, item)):
            yield batch
            batch = []
        if isinstance(item, Label):
            yield item
        else:
            batch.append(item)
    if batch:
        yield batch


def _guarded(op: Op, step: Step, guard: str) -> Step:
    predicate, flip = op.predicate(guard)
    written = [(slot, op.bits(slot)) for slot in op.written]

    def guarded(strand: Strand) -> Wait | None:
        registers, active = strand.registers, strand.mask
        mask = (registers[predicate] ^ flip) & active
        if mask == active:
            return step(strand)
        if not mask:
            return None
        before = [registers[slot] for slot, _ in written]
        strand.mask = mask
        wait = step(strand)
        strand.mask = active
        for (slot, bits), old in zip(written, before, strict=True):
            registers[slot] = blend(mask, registers[slot], old, bits)
        return wait

    return guarded


class Module:
    """Translated PTX. It can be run any number of times."""

    def __init__(self, ptx: str) -> None:
        functions, data = read_functions(ptx), ModuleData()
        target = re.search(r"^\s*\.target\s+sm_(\d+)", ptx, re.M)
        capability = int(target[1]) if target else None
        self._kernels = {name: Kernel(f, functions, data, capability) for name, f in functions.items() if f.is_entry}

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(self._kernels)

    def kernel(self, entry: str | None) -> Kernel:
        if entry is None and len(self._kernels) == 1:
            entry = self.entries[0]
        if entry not in self._kernels:
            problem = "`entry` must name a kernel" if entry is None else f"there is no kernel `{entry}`"
            raise ArgumentError(f"{problem}; the PTX has: {', '.join(self.entries) or 'none'}")
        return self._kernels[entry]


def parse(ptx: str) -> Module:
    """Reads and translates `ptx`. An instruction that the simulator does not know is an `UnsupportedError`."""
    return Module(ptx)
