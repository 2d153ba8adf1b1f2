"""Makes the mutants of a kernel: its PTX with one CUDA statement's synchronisation removed or miscounted."""

import dataclasses
import re

from tilec.sim.syntax import Instruction, read_functions
from tilec.toolchain.nvcc import build

# Everything that waits, signals, fences or claims tensor memory. One of these without a row in CHANGES is an error.
SYNCHRONISES = re.compile(
    r"(bar|barrier|mbarrier|fence|membar)\b|.*\.(wait|wait_group|wait_all|commit_group|fence)\b"
    r"|tcgen05\.(commit|alloc|dealloc|ld|st)\b|cp\.async\.mbarrier\b"
)


def removed(opcode, operands):
    return ""


def repeated(opcode, operands):
    return f"{opcode} {', '.join(operands)};" * 2


def passes_at_once(opcode, operands):
    return f"setp.eq.u32 {operands[0]}, 0, 0;"


def one_more_pending(opcode, operands):
    return f"{opcode} {int(operands[0]) + 1};"


def last_operand_plus(amount):
    def change(opcode, operands):
        changed = f"{opcode} {', '.join(operands[:-1])}, mutated;"
        return f"add.s32 mutated, {operands[-1]}, {amount}; {changed}"

    return change


def plain_arrival(opcode, operands):
    if "multicast" not in opcode:
        return f"mbarrier.arrive.release.cluster.shared::cluster.b64 _, {operands[0]};"
    arrive = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [mutated];"
    return "".join(f"mapa.shared::cluster.u32 mutated, {operands[0][1:-1]}, {rank}; {arrive}" for rank in range(PAIR))


def columns_times(factor):
    return lambda opcode, operands: f"{opcode} {operands[0]}, {int(int(operands[1]) * factor)};"


def lane_bits(operation, bits):
    """Changes the lane, which is the upper half of an address in tensor memory."""

    def change(opcode, operands):
        (address,) = (operand for operand in operands if operand.startswith("["))
        changed = ", ".join(operands).replace(address, "[mutated]")
        return f"{operation}.b32 mutated, {address[1:-1]}, {bits & 0xFFFFFFFF}; {opcode} {changed};"

    return change


def counts(what, step):
    return {f"{what} {amount:+}": last_operand_plus(amount) for amount in (step, -step)}


PAIR = 2  # the blocks that share a multicast
REMOVED = {"removed": removed}
# An opcode's pattern, the fewest operands that it must have, and its changes. The first row that fits is taken.
CHANGES = [
    (r"tcgen05\.commit", 1, REMOVED | {"repeated": repeated, "plain arrival": plain_arrival}),
    (r"tcgen05\.(de)?alloc", 2, REMOVED | {"columns halved": columns_times(0.5), "columns doubled": columns_times(2)}),
    (
        r"tcgen05\.(ld|st)",
        2,
        {"first warp's lanes": lane_bits("and", ~(96 << 16)), "next warp's lanes": lane_bits("xor", 32 << 16)},
    ),
    (r"mbarrier\.init", 2, counts("arrivals", 1)),
    (r"mbarrier\.(arrive\.)?expect_tx", 2, REMOVED | counts("bytes", 16)),
    (r"mbarrier\.arrive", 2, REMOVED | {"repeated": repeated}),
    (r"cp\.async\.mbarrier", 1, REMOVED | {"repeated": repeated}),
    (r"mbarrier\.try_wait", 3, {"removed": passes_at_once}),
    (r"bar(rier)?(\.cta)?\.(sync|arrive)", 2, REMOVED | counts("threads", 32)),
    (r".*\.wait_group", 1, REMOVED | {"groups +1": one_more_pending}),
    (r"bar\.(warp\.)?sync|barrier\.(sync|cluster)|fence|membar|.*\.(wait|wait_all|commit_group|fence)\b", 0, REMOVED),
]


@dataclasses.dataclass(frozen=True)
class Mutant:
    statement: str  # the line of CUDA
    opcode: str
    change: str
    lines: frozenset[int]  # in the PTX, one for each unrolled copy
    ptx: str = dataclasses.field(repr=False)

    def __str__(self):
        return f"{self.change}: {self.opcode} in {self.statement}"


def mutants(kernel):
    ptx = kernel.get_ptx()
    for (statement, opcode), copies in _synchronising_statements(kernel).items():
        for name, change in _changes(copies[0]).items():
            lines = ptx.split("\n")
            for copy in copies:
                lines[copy.ptx_line - 1] = _rewrite(lines[copy.ptx_line - 1], copy, change)
            yield Mutant(statement, opcode, name, frozenset(copy.ptx_line for copy in copies), "\n".join(lines))


def _changes(instruction):
    for pattern, operands, changes in CHANGES:
        if re.match(pattern, instruction.opcode) and len(instruction.operands) >= operands:
            return changes
    raise NotImplementedError(f"no mutation is defined for {instruction}")


def _rewrite(line, instruction, change):
    (match,) = re.finditer(rf"(@!?[%\w]+\s+)?{re.escape(instruction.opcode)}(\s[^;]*)?;", line)
    guard, operands = match[1] or "", [operand.strip() for operand in (match[2] or "").split(",")]
    guarded = "".join(f" {guard}{part.strip()};" for part in change(instruction.opcode, operands).split(";")[:-1])
    return f"{line[: match.start()]}{{ .reg .b32 mutated;{guarded} }}{line[match.end() :]}"


def _synchronising_statements(kernel):
    """The instructions of each CUDA statement. Its line comes from a second build, which lacks the #line directives."""
    source = re.sub(r"(?m)^#line .*\n", "", kernel.kernel_source)
    numbered = _synchronising_instructions(build(source, kernel.target.name).ptx)
    statements, lines = {}, source.splitlines()
    for shipped, twin in zip(_synchronising_instructions(kernel.get_ptx()), numbered, strict=True):
        assert shipped.opcode == twin.opcode, "the two builds differ in more than their line numbers"
        loc = twin.loc
        while loc.caller:
            loc = loc.caller
        statements.setdefault((f"line {loc.line}, {lines[loc.line - 1].strip()}", shipped.opcode), []).append(shipped)
    return statements


def _synchronising_instructions(ptx):
    body = [item for function in read_functions(ptx).values() for item in function.body]
    return [item for item in body if isinstance(item, Instruction) and SYNCHRONISES.match(item.opcode)]
