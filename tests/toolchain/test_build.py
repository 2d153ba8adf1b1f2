import os
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilec
from tilec.toolchain import cache, nvcc, tools
from tilec.toolchain.report import Usage, parse_report

SOURCE = 'extern "C" __global__ void fill(int* out) { out[threadIdx.x] = VALUE; }'
SPILLING = """
extern "C" __global__ void lean(float* out) { *out = 1; }
extern "C" __global__ void hungry(volatile float* out) {
  float held[96];
  #pragma unroll
  for (int i = 0; i < 96; ++i) held[i] = out[i];
  #pragma unroll
  for (int i = 0; i < 96; ++i) out[i] = held[95 - i];
}
"""


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Replaces nvcc by a function that is quick, and lists what it was asked to build."""
    asked = []

    def run_nvcc(program, source, options):
        asked.append(source)
        return nvcc.Binary(source, bytes(range(256)), " ".join(options))

    monkeypatch.setattr(nvcc, "_run_nvcc", run_nvcc)
    return asked


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_build_gives_ptx_machine_code_and_usage_and_another_process_reuses_it():
    binary = nvcc.build(SOURCE, "sm_80", ["-DVALUE=1234567"])
    assert "1234567" in binary.ptx and ".target sm_80" in binary.ptx
    assert "0x12d687" in nvcc.disassemble(binary.cubin)
    assert binary.usage["fill"].registers > 0
    script = (
        "from tilec.toolchain import nvcc; nvcc._run_nvcc = None;"
        f"print(nvcc.build({SOURCE!r}, 'sm_80', ['-DVALUE=1234567']).cubin.hex())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == binary.cubin.hex()


def test_spills_are_reported_for_the_entry_that_has_them():
    usage = nvcc.build(SPILLING, "sm_90a", ["-maxrregcount=32"]).usage
    assert usage["hungry"].spill_bytes >= 4 * (96 - 32)
    assert usage["hungry"].registers <= 32
    assert usage["lean"].spill_bytes == 0


def test_a_loss_goes_to_the_entry_that_it_names_wherever_it_is_printed():
    log = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
        "insufficient register resources for the wgmma pipeline in the function 'second'\n"
        "ptxas info    : Compiling entry function 'first' for 'sm_90a'\n"
        "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
        "ptxas info    : Used 24 registers, used 1 barriers\n"
        "ptxas info    : Compiling entry function 'second' for 'sm_90a'\n"
        "    40 bytes stack frame, 36 bytes spill stores, 44 bytes spill loads\n"
        "ptxas info    : Used 168 registers, used 1 barriers\n"
    )
    loss = "wgmma.mma_async instructions are serialized due to insufficient register resources for the wgmma pipeline"
    assert parse_report(log) == {"first": Usage(24, 0, 0, ()), "second": Usage(168, 40, 36, (loss,))}


def test_the_key_covers_source_architecture_flags_environment_and_toolchain(builds, monkeypatch):
    first = nvcc.build("a", "sm_80")
    assert nvcc.build("a", "sm_80") == first
    assert len(builds) == 1
    nvcc.build("b", "sm_80")
    nvcc.build("a", "sm_86")
    nvcc.build("a", "sm_80", ["-O0"])
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    nvcc.build("a", "sm_80")
    monkeypatch.setattr(tools, "fingerprint", lambda program: "another release")
    nvcc.build("a", "sm_80")
    assert len(builds) == 6


def test_a_source_that_includes_a_header_is_built_every_time(builds):
    for _ in range(2):
        nvcc.build('#include "mine.h"', "sm_80")
    assert len(builds) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"sm_", b"xx_")]
)
def test_a_damaged_entry_is_built_again_and_replaced(builds, cache_folder, damage):
    intact = nvcc.build("a", "sm_80")
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert nvcc.build("a", "sm_80") == nvcc.build("a", "sm_80") == intact
    assert len(builds) == 2


def test_a_cache_that_cannot_be_made_does_not_stop_a_build(builds, cache_folder):
    cache_folder.write_text("a file, where the folder should be")
    assert nvcc.build("a", "sm_80").ptx == "a"


def test_a_full_disk_leaves_nothing_behind(builds, cache_folder, monkeypatch):
    def write_half(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(cache_folder), "write_bytes", write_half)
    assert nvcc.build("a", "sm_80").ptx == "a"
    assert not entries(cache_folder)


def test_readers_never_see_a_partly_written_entry(cache_folder):
    payloads = [bytes([writer]) * 1_000_000 for writer in range(8)]
    cache.store("key", payloads[0])

    def write_then_read(payload):
        cache.store("key", payload)
        return cache.load("key")

    with ThreadPoolExecutor(8) as pool:
        assert all(seen in payloads for seen in pool.map(write_then_read, payloads * 4))
    assert len(entries(cache_folder)) == 1


def test_the_cache_can_be_switched_off(builds, cache_folder):
    tilec.disable_cache()
    try:
        assert not tilec.is_cache_enabled()
        nvcc.build("a", "sm_80")
    finally:
        tilec.enable_cache()
    assert not entries(cache_folder)


def test_a_refused_source_is_kept_and_the_complaint_is_shown():
    with pytest.raises(tilec.ToolchainError, match='"VALUE" is undefined') as raised:
        nvcc.build(SOURCE, "sm_80")
    kept = str(raised.value).split()[-1]
    with open(kept) as file:
        assert file.read() == SOURCE
    os.remove(kept)


def test_a_missing_nvcc_says_what_was_searched_and_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr(tools, "_search", tools._search.__wrapped__)
    monkeypatch.setattr(tools, "wheel_version", lambda name: "13.0.2")
    for variable in ("TILEC_NVCC", *tools._ROOTS):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        tilec.ToolchainError, match=r"(?s)nvcc was not found.*CUDA_HOME.*cuda-toolkit\[nvcc,nvvm,crt,cudart\]"
    ) as raised:
        nvcc.build(SOURCE, "sm_80")
    assert str(tmp_path) in str(raised.value)


def test_parts_of_different_releases_are_named_with_the_requirement_that_aligns_them(monkeypatch):
    log = "ptxas kernel.ptx, line 9; fatal   : Unsupported .version 9.5; current version is '9.0'"
    tools.fingerprint(tools.find("nvcc"))
    monkeypatch.setattr(tools, "run", lambda command: (1, log))
    with pytest.raises(tilec.ToolchainError, match="NVVM is newer than its ptxas") as raised:
        nvcc.build(SOURCE, "sm_80")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    name_and_extras = shlex.split(str(raised.value).splitlines()[-1])[-1].partition(">=")[0]
    assert any(requirement.startswith(f"{name_and_extras}>=") for requirement in project["dependencies"])


def test_a_missing_gcc_says_what_to_install(monkeypatch, tmp_path):
    tools.fingerprint(tools.find("nvcc"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tilec.ToolchainError, match=r"(?s)needs gcc.*apt install g\+\+"):
        nvcc.build(SOURCE, "sm_80")


def test_the_cache_keeps_to_its_size_by_dropping_what_was_used_least_recently(cache_folder, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_MB", "0.0035")
    keys, others = [cache.key_of(number) for number in range(4)], cache_folder / "tuning" / "kept.json"
    others.parent.mkdir(parents=True)
    others.write_bytes(bytes(9000))
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(1000))
        os.utime(cache._path(key), (age, age))
    assert cache.load(keys[0])
    cache.store(keys[3], bytes(1000))
    assert [cache.load(key) is not None for key in keys] == [True, False, True, True] and others.exists()


@pytest.mark.parametrize("text", ["2 GB", "-1", "inf", "nan"])
def test_a_size_limit_that_is_no_number_is_named(builds, monkeypatch, text):
    monkeypatch.setenv("TILEC_CACHE_MB", text)
    with pytest.raises(tilec.ToolchainError, match="TILEC_CACHE_MB"):
        nvcc.build(SOURCE, "sm_80")
