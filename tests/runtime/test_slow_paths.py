"""Warnings and stepping back, with a scripted compiler whose builds spill as each test needs."""

import dataclasses
import shlex
import warnings

import numpy as np
import pytest

import tilec
import tilec.compiler
from tests.runtime.programs import axpy, integers
from tilec.errors import Loc, Remark
from tilec.options import Options
from tilec.runtime import variants
from tilec.toolchain import cache, tools
from tilec.toolchain.report import Usage

HERE = Loc(__file__, 1)
CLEAN, SPILLING, SERIALISED = Usage(168, 0, 0, ()), Usage(168, 8, 8, ()), Usage(168, 0, 0, ("wgmma is serialized",))
LADDER = [Options(), Options(rotate=False), Options(rotate=False, share_sm=False), Options(share_sm=False)]


@pytest.fixture
def script(monkeypatch):
    """script(*usages) gives the options of LADDER these builds. Three are ranked in turn; one is a shortcut."""
    compile_program, build = tilec.compiler.compile_program, variants.build

    def set_script(*usages, remarks=(), registers=None):
        def scripted_compile(program, target, options, facts):
            rung = LADDER.index(options)
            compiled = compile_program(program, target, options, facts)
            return dataclasses.replace(
                compiled,
                source=f"{compiled.source}//{rung}",
                remarks=remarks,
                launches=tuple(dataclasses.replace(launch, registers=registers) for launch in compiled.launches),
            )

        def scripted_build(source, arch, flags):
            if isinstance(usages[int(source[-1])], Exception):
                raise usages[int(source[-1])]
            binary = build(source[:-3], arch, flags)
            binary.__dict__["usage"] = dict.fromkeys(binary.usage, usages[int(source[-1])])
            return binary

        monkeypatch.setattr(tilec.compiler, "compile_program", scripted_compile)

        def scripted_ranking(program, target, options, facts, spill_bytes):
            return iter(LADDER[LADDER.index(options) + 1 : min(len(usages), 3)])

        monkeypatch.setattr(variants, "build", scripted_build)
        monkeypatch.setattr("tilec.ranking.ranked_candidates", scripted_ranking)

    return set_script


def test_it_steps_back_until_a_build_is_clean(script):
    script(SPILLING, SERIALISED, CLEAN, SPILLING)
    kernel = tilec.compile(axpy(), strict=True)
    assert kernel.get_kernel_source().endswith("//2")
    first, second = (remark.message for remark in kernel.remarks)
    assert "rotate=False" in first and "spills 8 bytes" in first
    assert "share_sm=False" in second and "serialized" in second


def test_what_was_given_up_in_vain_is_taken_back(script):
    script(SPILLING, SERIALISED, CLEAN, CLEAN)
    (remark,) = tilec.compile(axpy(), strict=True).remarks
    assert "with share_sm=False, because" in remark.message


def test_it_steps_back_if_ptxas_runs_out_of_registers_but_not_from_other_failures(script):
    script(tilec.ToolchainError("refused", None, "ptxas fatal : (C7602) Insufficient registers (80)"), CLEAN)
    (remark,) = tilec.compile(axpy()).remarks
    assert "rotate=False" in remark.message and "more registers" in remark.message
    script(tilec.ToolchainError("refused", None, "syntax error"), CLEAN)
    with pytest.raises(tilec.ToolchainError, match="syntax"):
        tilec.compile(axpy())


@pytest.mark.parametrize("crashes_always", [False, True])
def test_a_crash_of_nvcc_is_tried_again_with_fewer_optimisations(tmp_path, monkeypatch, crashes_always):
    real, find, wrapper = tools.find("nvcc"), tools.find, tmp_path / "nvcc"
    spared = "--version" if crashes_always else "--version|*Ofast-compile*"
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in {spared}) exec {shlex.quote(str(real))} "$@";; esac\nexit 139\n')
    wrapper.chmod(0o755)
    monkeypatch.setattr(tools, "find", lambda name: wrapper if name == "nvcc" else find(name))
    monkeypatch.setattr(cache, "_enabled", False)
    if crashes_always:
        with pytest.raises(tilec.ToolchainError, match=r"(?s)crashed.*Another release"):
            tilec.compile(axpy())
    else:
        kernel, x = tilec.compile(axpy(), out_idx=-1), integers(4 * 64).reshape(4, 64)
        assert any("because nvcc crashed" in remark.message for remark in kernel.remarks)
        np.testing.assert_array_equal(kernel(x, x, 1.0), 2 * x)


def test_if_no_build_is_clean_the_least_bad_is_kept_with_a_warning(script):
    script(SPILLING, Usage(168, 400, 400, ()))
    with pytest.warns(tilec.PerformanceWarning, match="spills 8 bytes") as caught:
        kernel = tilec.compile(axpy())
    assert kernel.get_kernel_source().endswith("//0")
    assert caught[0].filename.endswith("programs.py")
    with pytest.raises(tilec.PerformanceError, match=r"(?s)spills 8 bytes.*T\.Kernel"):
        tilec.compile(axpy(), strict=True)


def test_a_build_with_too_few_registers_is_never_kept(script):
    script(Usage(128, 0, 0, ()), SPILLING, registers=168)
    with pytest.warns(tilec.PerformanceWarning):
        assert tilec.compile(axpy()).get_kernel_source().endswith("//1")
    script(Usage(128, 0, 0, ()), registers=168)
    with pytest.raises(tilec.ResourceError, match=r"wait forever.* 128 registers.* 168"):
        tilec.compile(axpy())


def test_a_remark_warns_once_however_many_variants_repeat_it(script):
    script(CLEAN, remarks=tuple(Remark(verdict, "t", HERE, verdict) for verdict in ("applied", "slow", "suspect")))
    x = integers(4 * 64 + 1)[1:].reshape(4, 64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_array_equal(tilec.compile(axpy(), out_idx=-1)(x, x, 1.0), 2 * x)
    seen = [(warning.category, str(warning.message), warning.lineno) for warning in caught]
    assert seen == [(tilec.PerformanceWarning, "t: slow", 1), (tilec.TilecWarning, "t: suspect", 1)]


def test_a_crash_in_the_compiler_is_called_a_bug_in_tilec(monkeypatch):
    monkeypatch.setattr(tilec.compiler, "compile_program", lambda *args: {}["missing"])
    with pytest.raises(tilec.TilecError, match=r"(?s)KeyError.*bug in tilec") as raised:
        tilec.compile(axpy())
    assert isinstance(raised.value.__cause__, KeyError)


def test_a_postproc_callback_changes_what_is_built(monkeypatch):
    from tilec.engine.callback import register_cuda_postproc_callback

    monkeypatch.setattr(variants, "_source_hook", None)  # so that it is put back
    register_cuda_postproc_callback(lambda code, target: f"{code}\n__device__ int added_for_{target};")
    assert "added_for_sm_80" in tilec.compile(axpy(), target="sm_80").get_ptx()
