"""Arguments, launch limits and the reading of PTX text."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

from tilec import sim
from tilec.errors import ArgumentError, SimulationError


def kernel(body, parameters=".param .u64 out", directives=""):
    return f"""
    .version 8.0
    .target sm_90a
    .address_size 64
    .visible .entry test({parameters}) {directives} {{
      .reg .b32 %r<9>; .reg .b64 %rd<4>; .reg .pred %p<2>;
      ld.param.u64 %rd0, [out];
      {body}
    }}"""


@pytest.mark.parametrize(
    ("declaration", "argument", "expected"),
    [
        (".u32 x", -2, b"\xfe\xff\xff\xff"),
        (".u32 x", True, b"\x01\0\0\0"),
        (".u32 x", np.int64(3), b"\x03\0\0\0"),
        (".f32 x", 2, b"\0\0\0\x40"),
        (".f32 x", np.float64(2), b"\0\0\0\x40"),
        (".b32 x", 2.0, b"\0\0\0\x40"),
        (".u64 x", None, bytes(4)),
        (".align 8 .b8 x[16]", b"abcdefghijklmnop", b"abcd"),
    ],
)
def test_an_argument_is_converted_by_its_parameters_type(declaration, argument, expected):
    out = np.full(4, 0xEE, np.uint8)
    ptx = kernel("ld.param.b32 %r0, [x]; st.global.b32 [%rd0], %r0;", f".param .u64 out, .param {declaration}")
    sim.run_ptx(ptx, [out, argument], grid=1, block=1)
    assert out.tobytes() == expected


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ([None], {}, "takes 2 arguments, not 1"),
        ([None, 2**32], {}, "argument 1 is a .u32 parameter"),
        ([None, 1.5], {"names": ["out", "n"]}, "n is a .u32 parameter"),
        ([None, np.zeros(1)], {}, "got ndarray"),
        ([None, 1], {"block": 256}, "allows 128 threads"),
        ([None, 1], {"grid": (1, 0)}, "positive"),
        ([None, 1], {"grid": 3, "cluster": 2}, "divides the grid"),
        ([None, 1], {"shared_bytes": 1 << 20}, "shared memory"),
        ([None, 1], {"order": "soon"}, "late, early, random"),
        ([None, 1], {"entry": "other"}, "no kernel `other`; the PTX has: test"),
    ],
)
def test_a_bad_launch_is_refused(args, options, words):
    ptx = kernel("ret;", ".param .u64 out, .param .u32 n", ".maxntid 128, 1, 1")
    with pytest.raises(ArgumentError, match=words):
        sim.run_ptx(ptx, args, **{"grid": 1, "block": 32, **options})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%rd0, {%r4}];", "`tex.1d.v4.f32.s32`"),
        ("add.sideways.s32 %r0, %r1, %r2;", r"`\.sideways` is not modelled"),
        ("mov.u32 %r0, %pm0;", "`%pm0` is unknown"),
        ("call.uni malloc, ();", "does not define the function `malloc`"),
        ("<html>", "cannot read this as PTX"),
    ],
)
def test_what_is_unknown_is_named(body, words):
    with pytest.raises(sim.UnsupportedError, match=words):
        sim.parse(kernel(body))


def test_scopes_may_reuse_names_and_tables_may_branch():
    count_up = "{ .reg .pred p; AGAIN: add .u32 %r1, %r1, 1; setp.lt.u32 p, %r1, LIMIT; @p bra AGAIN; }"
    body = f"""
      mov.u32 %r0, %laneid; mov.u32 %r1, 0;
      TABLE: .branchtargets SHORT, LONG, DONE;
      brx.idx %r0, TABLE;
      SHORT: {count_up.replace("LIMIT", "3")} bra DONE; /* a comment; with a {{ */
      LONG: {count_up.replace("LIMIT", "010")}
      DONE: mad.wide.u32 %rd1, %r0, 4, %rd0; st.global.u32 [%rd1 + 0], %r1;"""
    out = np.full(3, 99, np.uint32)
    sim.run_ptx(kernel(body), [out], grid=1, block=3)
    assert out.tolist() == [3, 8, 0]


def test_a_fault_in_a_helper_is_given_the_python_lines_that_led_to_it():
    body = """
      .loc 2 20 1
      .loc 3 5 1, function_name $L__info0, inlined_at 2 20 1
      .loc 1 99 1, function_name $L__info1, inlined_at 3 5 1
      trap;"""
    files = '\n.file 1 "kernel.cu"\n.file 2 "/home/a//model.py"\n.file 3 "macro.py"\n'
    with pytest.raises(sim.TrapError) as caught:
        sim.run_ptx(kernel(body) + files, [None], grid=1, block=1)
    assert [str(caught.value.loc), str(caught.value.loc.caller)] == ["macro.py:5", "model.py:20"]


def test_views_of_one_array_alias_and_a_module_can_run_again():
    body = "ld.param.u64 %rd1, [source]; ld.global.u32 %r0, [%rd1+-8]; add.u32 %r0, %r0, 1; st.global.u32 [%rd0], %r0;"
    module, data = sim.parse(kernel(body, ".param .u64 out, .param .u64 source")), np.zeros(8, np.uint32)
    for _ in range(2):
        report = sim.run_ptx(module, [data[5:], data[::-2]], grid=1, block=1)
    assert data.tolist() == [0, 0, 0, 0, 0, 2, 0, 0]
    assert report.instructions == 5


def test_an_endless_kernel_shows_progress_and_can_be_cut_short(capsys):
    with pytest.raises(SimulationError, match="has not ended after 50,000"):
        sim.run_ptx(kernel("SPIN: bra SPIN;"), [None], grid=3, block=1, progress=True, max_instructions=50_000)
    assert "simulating test" in capsys.readouterr().err


def test_the_simulator_imports_nothing_of_the_compiler():
    # The package's own __init__ is left out, since it gathers the whole public API.
    script = (
        "import importlib.util, sys; sys.modules['tilec'] = importlib.util.module_from_spec("
        "importlib.util.find_spec('tilec')); import tilec.sim;"
        "print(*sorted({name.split('.')[1] for name in sys.modules if name.startswith('tilec.')}))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "errors math sim\n"


def test_a_finished_launch_holds_no_argument():
    out = np.zeros(1, np.uint32)
    alive = weakref.ref(out)
    gc.disable()
    try:
        sim.run_ptx(kernel("st.global.b32 [%rd0], 7;"), [out], grid=1, block=1)
        assert out[0] == 7
        del out
        assert alive() is None
    finally:
        gc.enable()
