"""What the tests of layout inference share."""

import re

from tilec.compiler import compile_program
from tilec.hardware.targets import TARGETS
from tilec.options import Options


def translated(program, target="sm_90a", **options):
    """Compiled as far as its source."""
    return compile_program(program.program, TARGETS[target], Options(**options))


def layout_of(compiled, name):
    return dict(compiled.layouts)[name]


def said(compiled, topic):
    return [remark for remark in compiled.remarks if remark.topic == topic]


def count(kernel, opcode):
    """In the PTX."""
    return len(re.findall(rf"\b{opcode}", kernel.get_ptx()))
