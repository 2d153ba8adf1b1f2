"""Every pass leaves IR that keeps the IR's rules, and the check of them finds a pass that does not."""

import warnings
from dataclasses import replace

import pytest

from examples.attention import attention
from examples.gemm import gemm
from examples.lazy_attention import lazy_attention
from tests.fuzz.seeds import source_of
from tests.fuzz.sharing import alias_program, flag_program, role_program
from tests.fuzz.trial import load, options_of, verify_passes
from tests.passes import replay
from tests.schedule.test_plan import PRODUCT
from tilec.analysis.verify import verify_roles
from tilec.errors import ResourceError
from tilec.hardware.targets import TARGETS
from tilec.ir.scheduled import ChannelOp
from tilec.ir.stmt import For, Gemm, transform
from tilec.ir.verify import MalformedIR
from tilec.options import Options

PROGRAMS = {
    "gemm": lambda: gemm(4096, 4096, 4096, 128, 128, 64, 3, 128),
    "attention": lambda: attention(4, 16, 4096, 64, True, 128, 64),
    "lazy attention": lambda: lazy_attention(4, 16, 4096, 64, True, 128, 64),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_examples(name, target):
    assert verify_passes(PROGRAMS[name]().program, TARGETS[target], Options(fast_math=True)) > 30


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, target):
    families = [flag_program, alias_program, role_program]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = load(source_of(seed, *families[seed : seed + 1]))
    try:
        assert verify_passes(module.main.program, TARGETS[getattr(module, "TARGET", target)], options_of(module)) > 30
    except ResourceError:
        pytest.skip("too large for this target")


FAULTS = {
    "stands in 2 places": lambda stmt: [stmt, stmt] if isinstance(stmt, Gemm) else [stmt],
    "where it is not bound": lambda stmt: stmt.body if isinstance(stmt, For) else [stmt],
    "holds the last one": lambda stmt: [] if isinstance(stmt, ChannelOp) and stmt.kind == "advance" else [stmt],
    "holds none": lambda stmt: (
        [stmt, replace(stmt)] if isinstance(stmt, ChannelOp) and stmt.kind == "commit" else [stmt]
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_pass_is_found(message):
    built = replay(PRODUCT)
    kernel, (snapshot,) = (
        built.program.kernels[0],
        [s for s in built.kernels[0].journal.snapshots if s.name == "form_channels"],
    )
    names = (*kernel.block, kernel.thread), built.program.params, kernel.loc
    verify_roles(snapshot.roles, *names)
    body = transform(snapshot.roles[""], FAULTS[message])
    with pytest.raises(MalformedIR, match=message):
        verify_roles({"": body}, *names)
