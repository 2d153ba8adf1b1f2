"""CUDA 12 beside CUDA 13. The programs named nvcc here are scripts that tell a version and refuse all else."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import tilec
from examples.gemm import gemm
from tilec.cli import main
from tilec.runtime import variants
from tilec.toolchain import nvcc, tools
from tilec.toolchain.report import Usage


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(driver, wheels=, CONDA_PREFIX=, PATH=, ...) installs an nvcc of that version in each place."""

    def install(driver, complaint="error", **versions):
        for variable in ("TILEC_NVCC", *tools._ROOTS):
            monkeypatch.delenv(variable, raising=False)
        for place, version in versions.items():
            (program := tmp_path / place / "bin" / "nvcc").parent.mkdir(parents=True)
            program.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo V{version} && exit\necho {complaint}; exit 1')
            program.chmod(0o755)
            if place in tools._ROOTS:
                monkeypatch.setenv(place, str(tmp_path / place))
        monkeypatch.setenv("PATH", str(tmp_path / "PATH" / "bin"))
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        wheel = str(tmp_path / "wheels/bin/nvcc") if "wheels" in versions else None
        monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", {"nvcc": wheel}.get)
        monkeypatch.setattr(tools, "driver_release", lambda: driver)
        monkeypatch.setattr(tools, "_search", tools._search.__wrapped__)

    return install


@pytest.mark.parametrize(
    ("driver", "installed", "chosen"),
    [
        (None, {"wheels": "13.0.88", "CONDA_PREFIX": "12.9.86"}, "wheels"),
        ((13, 0), {"wheels": "13.5.79", "CONDA_PREFIX": "12.9.86"}, "wheels"),
        ((12, 8), {"wheels": "13.0.88", "CONDA_PREFIX": "12.9.86"}, "CONDA_PREFIX"),
        ((12, 8), {"wheels": "13.0.88", "CUDA_HOME": "12.4.131", "PATH": "12.8.93"}, "PATH"),
        ((13, 0), {"CUDA_PATH": "broken", "CUDA_HOME": "12.10.1"}, "CUDA_HOME"),
        ((12, 8), {"wheels": "13.0.88", "PATH": "12.4.131"}, "wheels"),
    ],
)
def test_the_first_nvcc_that_suits_tilec_and_the_driver_is_taken(machine, driver, installed, chosen):
    machine(driver, **installed)
    assert tools.find("nvcc").parts[-3] == chosen


def test_beside_the_wheels_of_cuda_12_the_advice_is_not_to_replace_them(machine, monkeypatch):
    machine(None)
    monkeypatch.setattr(tools, "wheel_version", lambda name: "12.8.1")
    with pytest.raises(tilec.ToolchainError, match=r"have no nvcc.*conda install") as raised:
        tools.find("nvcc")
    assert "cuda-toolkit[" not in str(raised.value)


@pytest.mark.parametrize(
    ("version", "complaint", "cure"),
    [
        ("12.4.131", "error", "needs nvcc 12.8 or later"),
        ("12.8.93", "Unsupported gpu architecture compute_103a", "sm_103a needs 12.9"),
        ("12.8.93", "unsupported GNU version", "NVCC_CCBIN"),
    ],
)
def test_a_build_and_the_doctor_name_a_mismatch(machine, capsys, version, complaint, cure):
    machine(None, complaint, PATH=version)
    with pytest.raises(tilec.ToolchainError, match=cure):
        nvcc.build("no kernel", "sm_103a")
    assert main(["doctor"]) == 1
    assert f"nvcc {version}" in " ".join(capsys.readouterr().out.partition("PROBLEM")[2].split())


@pytest.mark.parametrize(("release", "folds"), [((12, 8), False), ((12, 9), True)])
def test_only_ptxas_12_8_gets_cleared_accumulators_when_it_serialises(monkeypatch, release, folds):
    loss = "wgmma.mma_async instructions are serialized due to non wgmma instructions defining accumulator registers"

    def build(source, arch, flags):
        binary = nvcc.Binary("", b"", "")
        binary.__dict__["usage"] = {"gemm_kernel": Usage(255, 0, 0, () if "] = 0.0f" in source else (loss,))}
        return binary

    monkeypatch.setattr(variants, "build", build)
    monkeypatch.setattr(variants.Variants, "_next_best", lambda *_: None)
    monkeypatch.setattr(variants.warnings, "warn_explicit", lambda *_, **__: None)
    monkeypatch.setattr(tools, "release", lambda program: release)
    remarks = {(r.topic, r.verdict) for r in tilec.compile(gemm(128, 128, 256), target="sm_90a").remarks}
    assert (("fold_clears", "applied") in remarks) == (("ptxas", "slow") in remarks) == folds


@pytest.mark.parametrize(
    "pins", [("12.6.3", "12.9.4"), ("12.8.1", "12.9.4"), ("12.9.1", "12.9.6"), ("13.0.2", "13.0.3")], ids="-".join
)
def test_the_requirements_admit_what_torch_pins(pins):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, version in zip(("cuda-toolkit", "cuda-bindings"), pins, strict=True):
        own = [each for each in map(Requirement, project["dependencies"]) if each.name == name]
        assert own and all(version in each.specifier for each in own)
