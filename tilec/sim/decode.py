"""What the translator of an instruction works with: its modifiers, and its operands as slots of the register file."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec.math import round_up
from tilec.sim.faults import UnsupportedError
from tilec.sim.lanes import ALL_LANES, UNSIGNED, Array, Value, flags_of, mask_of
from tilec.sim.machine import SPECIAL_REGISTERS, Step, Strand
from tilec.sim.memory import SHARED_START, address_of
from tilec.sim.syntax import TYPE_BITS, Address, Instruction, Operand, Scope, Variable, integer_literal

_SYMBOL = re.compile(r"(?:generic\()?([^+()]+)\)?(?:\+(-?\d+))?")
_SPACES = {
    **{name: name for name in ("global", "local", "param", "shared", "shared::cluster")},
    **{"const": "global", "shared::cta": "shared", "param::entry": "param", "param::func": "param"},
}
SCOPES = ("cta", "cluster", "gpu", "sys")


def literal_bits(text: str, kind: str) -> int:
    """An immediate of type `kind`, as unsigned bits."""
    number: float
    if text[:2] in ("0f", "0F", "0d", "0D"):
        if TYPE_BITS[kind] == 4 * len(text[2:]):
            return int(text[2:], 16)
        number = struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))[0]
    elif "." in text or kind in ("f32", "f64"):
        number = float(text)
    elif kind == "pred":
        return ALL_LANES if integer_literal(text) else 0
    else:
        return integer_literal(text) & (1 << TYPE_BITS[kind]) - 1
    return int.from_bytes(struct.pack("<d" if TYPE_BITS[kind] == 64 else "<f", number), "little")


class ModuleData:
    """A module's `.global` and `.const` variables. As on a device, they keep their values from launch to launch."""

    def __init__(self) -> None:
        self.arrays: dict[Variable, Array] = {}

    def address(self, variable: Variable, scope: Scope) -> int:
        if variable not in self.arrays:
            array = self.arrays[variable] = aligned_zeros(variable.nbytes)
            elements = array.view(UNSIGNED[TYPE_BITS[variable.type]])
            elements[: len(variable.initial)] = [self._initial(text, variable.type, scope) for text in variable.initial]
        return address_of(self.arrays[variable])

    def _initial(self, text: str, kind: str, scope: Scope) -> int:
        if text[0] in "-0123456789" and "(" not in text:
            return literal_bits(text, kind)
        match = _SYMBOL.fullmatch(text)
        target = match and scope.find(match[1])
        if not match or not isinstance(target, Variable):
            raise UnsupportedError(f"the simulator does not know the initialiser `{text}`")
        return self.address(target, scope) + int(match[2] or 0)


def aligned_zeros(nbytes: int) -> Array:
    spare = np.zeros(nbytes + 256, np.uint8)
    return spare[-address_of(spare) % 256 :][:nbytes]


class Storage:
    """Gives a kernel's registers, immediates and symbols their slots, and its variables their addresses."""

    def __init__(self, data: ModuleData, parameters: Sequence[Variable]) -> None:
        self.data = data
        self.initial: list[Value] = []
        self.bits: list[int] = []
        self.constants: set[int] = set()
        self.factors: dict[int, list[int]] = {}  # for the slot of a product that ptxas may fuse, those of its factors
        self.special: dict[str, int] = {}
        self.shared_addresses: list[int] = []  # slots to which each block adds its rank
        self.sizes = {"param": 0, "local": 0, "shared": SHARED_START}
        self.offsets: dict[Variable, int] = {}
        self.parameters = list(parameters)
        self._dynamic: list[int] = []
        self._dynamic_align = 16
        self._slots: dict[object, int] = {}
        for parameter in parameters:
            self.offset(parameter)

    def slot(self, key: object, bits: int, value: int | None = None) -> int:
        slot = self._slots.get(key)
        if slot is None:
            slot = self._slots[key] = len(self.initial)
            self.bits.append(bits)
            # A register that nothing wrote holds all ones: a NaN in any floating-point type.
            self.initial.append(value if value is not None else (1 << bits) - 1 if bits > 1 else 0)
        return slot

    def constant(self, value: int, bits: int) -> int:
        slot = self.slot((value, bits), bits, value)
        self.constants.add(slot)
        return slot

    def offset(self, variable: Variable) -> int:
        """A variable's place in its space. The parameters of device functions live in local memory."""
        if variable not in self.offsets:
            space = "local" if variable.space == "param" and variable not in self.parameters else variable.space
            self.offsets[variable] = round_up(self.sizes[space], variable.align)
            self.sizes[space] = self.offsets[variable] + variable.nbytes
        return self.offsets[variable]

    def symbol(self, variable: Variable, offset: int, bits: int, scope: Scope) -> int:
        if variable.space in ("global", "const"):
            return self.constant(self.data.address(variable, scope) + offset, bits)
        if variable.space != "shared":
            return self.constant(self.offset(variable) + offset, bits)
        slot = self.slot((variable, offset, bits), bits, offset + (self.offset(variable) if variable.nbytes else 0))
        if slot not in self.shared_addresses:
            self.shared_addresses.append(slot)
            if not variable.nbytes:
                self._dynamic.append(slot)
                self._dynamic_align = max(self._dynamic_align, variable.align)
        return slot

    def place_dynamic_shared(self) -> int:
        """Dynamic shared memory follows the static variables, so its address is known last."""
        start = round_up(self.sizes["shared"], self._dynamic_align)
        for slot in self._dynamic:
            self.initial[slot] += start
        return start


class Op:
    """An instruction being translated. A modifier that its translator does not take makes it unsupported."""

    def __init__(self, instruction: Instruction, name: str, storage: Storage) -> None:
        self.instruction, self.name, self.storage = instruction, name, storage
        self.operands = instruction.operands
        rest = instruction.opcode[len(name) :].split(".")[1:]
        self.types = [word for word in rest if word in TYPE_BITS]
        self.modifiers = [word for word in rest if word not in TYPE_BITS]
        self.written: list[int] = []

    def unsupported(self, why: str = "") -> UnsupportedError:
        message = f"the simulator does not know the instruction `{self.instruction.opcode}`{why and ': '}{why}"
        return UnsupportedError(message).at(self.instruction.loc, f"PTX line {self.instruction.ptx_line}.")

    def take(self, *choices: str) -> str:
        """Removes and returns the first modifier that is among `choices`, or ""."""
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return ""

    def take_matching(self, pattern: str) -> re.Match[str] | None:
        for word in self.modifiers:
            if match := re.fullmatch(pattern, word):
                self.modifiers.remove(word)
                return match
        return None

    def ignore(self, *words: str) -> None:
        self.modifiers = [word for word in self.modifiers if word not in words]

    def ignore_cache_hints(self) -> None:
        self.modifiers = [word for word in self.modifiers if not word.startswith(("L1::", "L2::"))]

    def space(self) -> str:
        return _SPACES.get(self.take(*_SPACES), "generic")

    def variable(self, name: str) -> Variable | None:
        found = self.instruction.scope.find(name)
        return found if isinstance(found, Variable) else None

    def source(self, operand: Operand, kind: str = "b32") -> int:
        if not isinstance(operand, str):
            raise self.unsupported("with such operands")
        storage, variable = self.storage, self.variable(operand)
        if variable and variable.space == "reg":
            return storage.slot(variable, TYPE_BITS[variable.type])
        if operand[0] in "~-0123456789":
            return storage.constant(literal_bits(operand, kind), TYPE_BITS[kind])
        if operand in SPECIAL_REGISTERS:
            return storage.special.setdefault(operand, storage.slot(operand, 32))
        match = _SYMBOL.fullmatch(operand)
        if match and (variable := self.variable(match[1])) and variable.space != "reg":
            return storage.symbol(variable, int(match[2] or 0), TYPE_BITS[kind], self.instruction.scope)
        raise self.unsupported(f"its operand `{operand}` is unknown")

    def sources(self, operand: Operand, kind: str = "b32") -> list[int]:
        return [self.source(part, kind) for part in (operand if isinstance(operand, tuple) else (operand,))]

    def target(self, operand: Operand, bits: int = 32) -> int:
        slot = self.storage.slot(("_", bits), bits) if operand == "_" else self.source(operand)
        self.written.append(slot)
        return slot

    def targets(self, operand: Operand, bits: int = 32) -> list[int]:
        return [self.target(part, bits) for part in (operand if isinstance(operand, tuple) else (operand,))]

    def target_pair(self, operand: Operand, bits: int = 32) -> tuple[int, int]:
        """The slots of `d|p`, where the predicate may be absent."""
        first, _, second = str(operand).partition("|")
        return self.target(first, bits), self.target(second or "_", 1)

    def predicate(self, operand: Operand) -> tuple[int, int]:
        """The slot of `p` or `!p`, and the mask to XOR it with."""
        text = str(operand)
        return self.source(text.lstrip("!"), "pred"), ALL_LANES * text.startswith("!")

    def immediate(self, operand: Operand) -> int:
        return integer_literal(str(operand))

    def address(self, operand: Operand) -> tuple[int, int]:
        """The slot of an address's base, and its offset."""
        if not isinstance(operand, Address):
            raise self.unsupported("with such operands")
        return self.source(operand.base, "b64"), operand.offset

    def bits(self, slot: int) -> int:
        return self.storage.bits[slot]


@dataclass(frozen=True, slots=True)
class Translator:
    translate: Callable[[Op], Step | None]  # None: the instruction has no effect here
    blocking: bool


TRANSLATORS: dict[tuple[str, bool], Translator] = {}
_Translate = Callable[[Op], Step | None]


def translates(*names: str, floats: bool = False, blocking: bool = False) -> Callable[[_Translate], _Translate]:
    """Registers a translator. With `floats` it takes these opcodes only where their last type is floating-point.

    `blocking` instructions may have to wait before they finish, so a guard on one becomes a branch around it.
    """

    def register(translate: _Translate) -> _Translate:
        TRANSLATORS.update({(name, floats): Translator(translate, blocking) for name in names})
        return translate

    return register


@functools.cache  # all are registered before the first is looked for
def find_translator(opcode: str) -> tuple[str, Translator | None]:
    """The longest registered name with which `opcode` begins."""
    words = opcode.split(".")
    floats = words[-1] in TYPE_BITS and "f" in words[-1]
    for length in range(min(len(words), 5), 0, -1):
        name = ".".join(words[:length])
        if found := TRANSLATORS.get((name, floats)) or TRANSLATORS.get((name, False)):
            return name, found
    return words[0], None


def dtype_of(kind: str) -> np.dtype[Any]:
    """How `lanewise` presents a type: signed integers, f32 and f64 as themselves, all else as bits."""
    bits = TYPE_BITS[kind]
    if kind in ("f32", "f64"):
        return np.dtype(f"f{bits // 8}")
    return np.dtype(f"i{bits // 8}") if kind[0] == "s" and "x" not in kind else UNSIGNED[bits]


def reader(op: Op, operand: Operand, kind: str) -> Callable[[list[Value]], Array]:
    """Reads an operand as an array of 32 lanes, or of 1 if it is uniform."""
    if kind == "pred":
        slot, flip = op.predicate(operand)
        return lambda registers: flags_of(registers[slot] ^ flip)
    slot, dtype, bits = op.source(operand, kind), dtype_of(kind), TYPE_BITS[kind]
    unsigned, ones, wider = UNSIGNED[bits], (1 << bits) - 1, op.bits(slot) != bits
    if slot in op.storage.constants:
        constant = np.array([op.storage.initial[slot]], unsigned).view(dtype)
        return lambda registers: constant

    def read(registers: list[Value]) -> Array:
        value = registers[slot]
        if value.__class__ is int:
            return np.array([value & ones], unsigned).view(dtype)
        return (value.astype(unsigned) if wider else value).view(dtype)  # type: ignore[no-any-return]

    return read


def lanewise(op: Op, function: Callable[..., Array], inputs: Sequence[str], output: str) -> Step:
    """The step `d = function(a, b, ...)` over arrays. The result must have the width of `output`."""
    sources = [part for operand in op.operands[1:] for part in (operand if isinstance(operand, tuple) else (operand,))]
    if len(sources) != len(inputs):
        raise op.unsupported(f"with {len(sources)} operands")
    readers = [reader(op, operand, kind) for operand, kind in zip(sources, inputs, strict=True)]
    d = op.target(op.operands[0])
    if output == "pred":

        def test(strand: Strand) -> None:
            registers = strand.registers
            registers[d] = mask_of(function(*[read(registers) for read in readers]))

        return test
    unsigned, dtype, wider = UNSIGNED[op.bits(d)], dtype_of(output), op.bits(d) != TYPE_BITS[output]

    def step(strand: Strand) -> None:
        registers = strand.registers
        result = function(*[read(registers) for read in readers])
        result = result.view(dtype).astype(unsigned) if wider else result.view(unsigned)
        registers[d] = result if len(result) > 1 else result.item()

    return step
