"""Builds and exports hold no paths, and faults are still traced to the right file."""

import re
import runpy

import numpy as np
import pytest

import tilec
from tilec.toolchain import cache, file_names

HELPER = """import tilec.language as T
@T.macro
def check(X, i):
    T.device_assert(X[i] < 5)
"""
PROGRAM = """import tilec.language as T
def make(check):
    @T.prim_func
    def count(X: T.Tensor((32,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                check(X, i)
                T.atomic_add(Total[0], X[i])
    return count
"""


def compiled_in(folder):
    """From two files of one name."""
    made = {}
    for part, text in (("helpers", HELPER), ("program", PROGRAM)):
        (folder / part).mkdir(parents=True)
        (folder / part / "same.py").write_text(text)
        made |= runpy.run_path(str(folder / part / "same.py"))
    return tilec.compile(made["make"](made["check"]), compile_flags=f"-I{folder.parent}/include")


def test_copies_of_a_program_share_a_build_and_each_names_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    for folder in (tmp_path / "first", tmp_path / "deuxième"):
        kernel, total = compiled_in(folder), np.zeros(1, "int32")
        kernel.simulate(np.ones(32, "int32"), total)
        assert (str(folder / "program/same.py"), 8) in {(loc.file, loc.line) for loc in kernel.last_report.lines}
        with pytest.raises(tilec.SimulationError) as caught:
            kernel.simulate(np.full(32, 9, "int32"), total)
        assert (caught.value.loc.file, caught.value.loc.line) == (str(folder / "helpers/same.py"), 4)
    (entry,) = cache.entries()
    assert bytes(tmp_path) not in entry.read_bytes()

    kernel.export(tmp_path / "out", c=True)
    for file in (tmp_path / "out").iterdir():
        content = file.read_bytes()
        assert not re.search(rb"""(?:^|[\s"'\0\1=I])/[\w.-]{2,}/[\w.-]{2,}""", content), file.name
        assert ", ".join(map(str, bytes(tmp_path))).encode() not in content  # as PTX spells a string
    with pytest.raises(tilec.SimulationError, match=r"same\.py:4"):
        tilec.load(tmp_path / "out").simulate(np.full(32, 9, "int32"), total)


def test_paths_go_into_a_line_table_without_moving_anything():
    source = "".join(f'#line 1 "{path}"\n' for path in ("/a/k.py", "/b/k.py", "/caf\\303\\251/kernel.cu", "/x" * 2000))
    short, paths = file_names.without_paths(source)
    assert re.findall('"(.*)"', short) == [*paths] == ["k.py", "2~k.py", "2~kernel.cu", "x"]
    table = b"\0".join(name.encode() + bytes(3) for name in ("kernel.cu", *paths, file_names._PADDING))
    cubin = b"head\0" + table + b"code\0" + table + b"tail"
    located = file_names.cubin_with_paths(cubin, paths)
    assert len(located) == len(cubin) and located.index(b"code") == cubin.index(b"code")
    assert located.count("\0/a/k.py\0\0\0\0/b/k.py\0\0\0\0/café/kernel.cu\0\0\0\0x\0\0\0\0padding".encode()) == 2
