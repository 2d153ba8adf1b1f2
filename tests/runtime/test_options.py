import dataclasses

import pytest

import tilec
from tests.runtime.programs import axpy
from tilec import PassConfigKey as Key
from tilec.options import Options
from tilec.runtime.configs import make_options
from tilec.runtime.driver import Device
from tilec.runtime.targets import parse_target, target_of


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ({Key.TL_ENABLE_FAST_MATH: True}, {"fast_math": True}),
        ({"tl.disable_fast_math": False}, {"fast_math": True}),
        ({Key.TL_DISABLE_TMA_LOWER: True, Key.TL_DISABLE_WGMMA: False}, {"tma": False}),
        ({Key.TL_DISABLE_THREAD_STORAGE_SYNC: True}, {"insert_barriers": False}),
        ({"tilec.rotate": False, Key.TL_DISABLE_WARP_SPECIALIZED: 1}, {"rotate": False, "warp_specialize": False}),
        ({Key.TL_DISABLE_DATA_RACE_CHECK: True}, {"ignored": ("tl.disable_data_race_check",)}),
    ],
)
def test_pass_configs_become_options(configs, expected):
    assert make_options(axpy().program, configs, None) == Options(**expected)


def test_the_callers_configs_win_and_its_flags_come_last():
    own = {Key.TL_ENABLE_FAST_MATH: True, Key.TL_DEVICE_COMPILE_FLAGS: ["-DB"]}
    program = dataclasses.replace(axpy().program, pass_configs=own, compile_flags=("-DA",))
    options = make_options(program, {"tl.enable_fast_math": False}, "-O2 '-DC=1 + 1'")
    assert options == Options(compile_flags=("-DA", "-DB", "-O2", "-DC=1 + 1"))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"pass_configs": {"tl.enable_fastmath": True}}, "(?s)unknown pass config.*mean 'tl.enable_fast_math'"),
        ({"pass_configs": {"tilec.fast_math": True}}, "unknown pass config"),
        ({"pass_configs": {"tilec.tma": "no"}}, "takes True or False, not 'no'"),
        ({"pass_configs": [Key.TL_ENABLE_FAST_MATH]}, "must be a dict"),
        ({"compile_flags": 3}, "a string or a list of strings"),
        ({"target": "hip"}, "the target 'hip' is not supported"),
        ({"target": {"kind": "cuda", "arch": "sm_70"}}, "from sm_80 on"),
        ({"execution_backend": "cutedsl"}, "'cutedsl' is not supported"),
        ({"out_idx": 4}, "has 4 parameters"),
        ({"out_idx": [2]}, "`a` is not a tensor"),
        ({"out_idx": [3, -1]}, "twice"),
    ],
)
def test_a_bad_option_is_refused(options, complaint):
    with pytest.raises(tilec.ProgramError, match=complaint):
        tilec.compile(axpy(), **options)


def test_a_factory_in_place_of_its_program_is_refused():
    with pytest.raises(tilec.ProgramError, match="call it and compile what it returns"):
        tilec.compile(axpy)


def test_a_config_without_effect_leaves_a_remark():
    kernel = tilec.compile(axpy(), pass_configs={Key.TL_FORCE_LET_INLINE: True})
    assert sum("tl.force_let_inline" in remark.message for remark in kernel.remarks) == 1


@pytest.mark.parametrize("spec", ["sm_100", "sm_100a", "cuda -arch=sm_100", {"kind": "cuda", "arch": "sm_100a"}])
def test_spellings_of_a_target(spec):
    assert parse_target(spec).name == "sm_100a"


@pytest.mark.parametrize(
    ("capability", "kib", "name"),
    [((8, 0), 163, "sm_80"), ((8, 7), 163, "sm_86"), ((9, 0), 227, "sm_90a"), ((12, 1), 99, "sm_120a")],
)
def test_a_card_gets_the_latest_target_that_it_can_run(capability, kib, name):
    assert target_of(Device(0, "card", capability, kib << 10, 100, None)).name == name


def test_a_card_before_ampere_is_refused():
    with pytest.raises(tilec.DeviceError, match="T4 is sm_75; tilec needs sm_80"):
        target_of(Device(0, "T4", (7, 5), 64 << 10, 40, None))


def test_par_compile_keeps_the_order_and_can_pass_over_failures():
    programs = [axpy(64), None, axpy(32)]
    first, failed, last = tilec.par_compile(programs, out_idx=-1, ignore_error=True)
    assert (first.params[0].shape, failed, last.params[0].shape) == (("rows", 64), None, ("rows", 32))
    with pytest.raises(tilec.ProgramError):
        tilec.par_compile(programs)
