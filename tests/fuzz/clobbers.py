"""Finds in SASS a write to the registers of a wgmma that may still be running. The simulator, on PTX, cannot."""

import re

_LINE = re.compile(r"^ */\*\w+\*/ +(@!?U?P\w+)? *([^\s;]+) *(.*?) *;", re.MULTILINE)
_INSTRUCTION_BYTES = 16
_WRITES_NO_REGISTER = re.compile("ST|RED|R2UR|BAR|WARPSYNC|NANOSLEEP|LDGSTS|BRX|RET")
_MOST_GROUPS = 8  # older ones are merged, so that loops reach a fixed point
_OPERAND_REGISTERS = 4


def _registers(operand, count=1):
    first = re.fullmatch(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()


def clobbers(sass):
    """The offending instructions, along any path of any function."""
    return set().union(*(_in_function(_LINE.findall(function)) for function in sass.split("Function :")))


def _in_function(code):
    found, seen, paths = set(), set(), [(0, (), frozenset())]
    while paths:
        at, groups, uncommitted = state = paths.pop()
        if state in seen or at == len(code):
            continue
        seen.add(state)
        predicate, name, text = code[at]
        operands = text.split(", ")
        if shape := re.search(r"GMMA\.64x(\d+)x\d+(\.F16)?", name):
            uncommitted |= _registers(operands[0], int(shape[1]) // (4 if shape[2] else 2))
            uncommitted |= _registers(operands[1], _OPERAND_REGISTERS)
            if "gsb0" in operands:
                groups, uncommitted = (*groups, uncommitted), frozenset()
            if len(groups) > _MOST_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif name.startswith("WARPGROUP.DEPBAR"):
            pending = int(operands[1], 16)
            groups = groups[-pending:] if pending else ()
        elif not _WRITES_NO_REGISTER.match(name):
            after_a_predicate = re.match("SHFL|LOP3|ATOM", name) and operands[0].startswith("P")
            if _registers(operands[bool(after_a_predicate)]) & uncommitted.union(*groups):
                found.add(f"{name} {text}")
        if name.startswith("BRA"):
            paths.append((int(operands[-1], 16) // _INSTRUCTION_BYTES, groups, uncommitted))
        if predicate or not (name.startswith(("EXIT", "RET")) or (name.startswith("BRA") and len(operands) == 1)):
            paths.append((at + 1, groups, uncommitted))
    return found
