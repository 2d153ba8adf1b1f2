"""Where a program's source may live, and how it may be spelt."""

import ast
import importlib.util
import linecache
import runpy
import subprocess
import sys

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests import checking
from tests.frontend.tracing import run
from tilec.ir.stmt import Store, walk

SOURCE = '''\
import tilec.language as T

def make(größe):
    @T.prim_func
    def füllen(數據: T.Tensor((größe,), "int32")):
        """A docstring
that starts a line in column 0, with a \x0c form feed."""
        with T.Kernel(1):
            for í in T.Parallel(größe):
                數據[í] = í
    return füllen
'''


def check(program):
    out = np.zeros(4, "int32")
    run(program, out)
    assert out.tolist() == [0, 1, 2, 3]
    assert program.program.kernels[0].body[0].body[0].loc.text == "數據[í] = í"


@pytest.mark.parametrize(("encoding", "newline", "indent"), [("utf-8", "\n", "    "), ("utf-8-sig", "\r\n", "\t")])
def test_files(tmp_path, encoding, newline, indent):
    path = tmp_path / "núcleo con espacios.py"
    path.write_text(SOURCE.replace("    ", indent), encoding=encoding, newline=newline)
    check(runpy.run_path(str(path))["make"](4))


def test_a_file_that_is_edited_and_run_again(tmp_path):
    path = tmp_path / "edited.py"
    for text in (SOURCE.replace("] = í", "] = 7 * í"), SOURCE):
        path.write_text(text, encoding="utf-8")
        program = runpy.run_path(str(path))["make"](4)
    check(program)


def test_a_notebook_cell(monkeypatch):
    name, namespace = "/nowhere/ipykernel_1/123.py", {}
    lines = [line + "\n" for line in SOURCE.split("\n")]
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, lines, name))  # as IPython registers a cell
    exec(compile(SOURCE, name, "exec"), namespace)
    check(namespace["make"](4))


HELPERS = """\
import tilec.language as T

@T.macro
def store(Y, value):
    Y[0] = value + 10  # imported

def make_late():
    @T.macro
    def late(Y):
        half: T.int32 = Y[0] / 2
        Y[1] = half  # imported
    return late
"""
PLAIN = """\
def finish(Y):
    Y[2] = 3  # imported
"""
PROGRAMS = """\
import tilec
from tilec import language as T
import stale_helpers, stale_plain

def factory(n):
    @T.prim_func
    def program(Y: T.Tensor((n,))):
        with T.Kernel(1, threads=1):  # imported
            stale_helpers.store(Y, 1)
            stale_helpers.make_late()(Y)
            stale_plain.finish(Y)
    return program

jitted = tilec.jit(factory)

@tilec.jit
def eager(Y, n):
    Y: T.Tensor((n,), "float32")
    with T.Kernel(1, threads=1):  # imported
        @T.macro
        def inner():
            stale_helpers.store(Y, 1)
        inner()
        stale_helpers.make_late()(Y)
        stale_plain.finish(Y)
"""
EDITS = {
    "constants": lambda text: text.replace("+ 10", "+ 90").replace("Y, 1", "Y, 7").replace("imported", "rewritten"),
    "annotations": lambda text: text.replace("T.int32", "T.float32").replace('"float32"', '"float16"'),
    "shifted": lambda text: "# rewritten\n" * 3 + text,
    "broken": lambda text: "def (rewritten" + text,
    "deleted": None,
}


def imported(path, text, **how):
    path.write_text(text, **how)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a .pyc knows its file's time only to a second
    return module


def result_of(program, size):
    run(program, y := np.full(size, np.nan, "float32"))
    return y[:3].tolist()


@pytest.mark.parametrize("traced_before", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_programs_follow_what_was_imported(tmp_path, edit, traced_before):
    sources = {"stale_helpers": HELPERS, "stale_plain": PLAIN, "stale_programs": PROGRAMS}
    module = [imported(tmp_path / f"{name}.py", text) for name, text in sources.items()][-1]
    earlier = [module.factory(5)] if traced_before else []
    for name, text in sources.items():
        if EDITS[edit]:
            (tmp_path / f"{name}.py").write_text(EDITS[edit](text))
        else:
            (tmp_path / f"{name}.py").unlink()
    linecache.checkcache()
    for program in (*earlier, module.factory(5), module.jitted.get_tir(5), module.eager.get_tir(n=5)):
        assert result_of(program, 5) == [11, 5, 3]
        kernel = program.program.kernels[0]
        assert kernel.loc.text == "with T.Kernel(1, threads=1):  # imported"
        stores = [stmt.loc.text for stmt in walk(kernel.body) if isinstance(stmt, Store)]
        assert stores[:2] == ["Y[0] = value + 10  # imported", "Y[1] = half  # imported"]
        # Its file imports nothing of tilec's, so nothing may have read it in time.
        assert stores[2].startswith("Y[2] = 3") or (stores[2] == "" and not traced_before)


@pytest.mark.parametrize(
    ("head", "how"),
    [("", {"encoding": "utf-8-sig", "newline": "\r\n"}), ("# coding: latin-1\n", {"encoding": "latin-1"})],
)
def test_each_import_of_a_file_keeps_its_own_text(tmp_path, head, how):
    source = head + SOURCE.replace("數據", "Daten")
    texts = [source.replace("] = í", f"] = {factor} * í") for factor in (2, 3)]
    modules = [imported(tmp_path / "twice.py", text, **how) for text in texts]
    for factor, module in zip((2, 3, 2), (*modules, modules[0]), strict=True):
        run(program := module.make(4), out := np.zeros(4, "int32"))
        assert out.tolist() == [0, factor, 2 * factor, 3 * factor]
        assert program.program.kernels[0].body[0].body[0].loc.text == f"Daten[í] = {factor} * í"


@pytest.mark.parametrize("line", ["import tilec.language as T", "from tilec import language as T"])
def test_the_first_file_to_import_the_language_is_read_too(tmp_path, line):
    script = SOURCE.replace("import tilec.language as T", line) + "open(__file__, 'w').close()\nmake(4)\n"
    (tmp_path / "first.py").write_text(script, encoding="utf-8")
    subprocess.run([sys.executable, "-c", f"import runpy; runpy.run_path({str(tmp_path / 'first.py')!r})"], check=True)


def test_a_cell_that_is_run_again_under_the_same_name(monkeypatch):
    namespaces = []
    for text in (SOURCE, SOURCE.replace("] = í", "] = 7")):
        lines = [line + "\n" for line in text.split("\n")]
        monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, lines, "<cell>"))
        namespaces.append({})
        for statement in ast.parse(text).body:  # as IPython does
            exec(compile(ast.Module([statement], []), "<cell>", "exec"), namespaces[-1])
        namespaces[-1]["make"](3)
    check(namespaces[0]["make"](4))


@pytest.mark.parametrize(
    ("old", "new"), [("] = í", "] = -í"), ("Kernel(1)", "Kernel(True)"), ("Parallel(größe)", "serial(größe)")]
)
def test_text_that_was_never_seen_is_not_guessed(tmp_path, old, new):
    source = SOURCE.replace("import tilec.language as T", "")
    module = imported(tmp_path / "unseen.py", source, encoding="utf-8")
    module.T = T
    (tmp_path / "unseen.py").write_text(source.replace(old, new), encoding="utf-8")
    with pytest.raises(tilec.ProgramError, match="import it again"):
        module.make(4)
    (tmp_path / "unseen.py").write_text("# only moved\n\n" + source, encoding="utf-8")
    check(module.make(4))


def test_a_function_without_source_is_refused():
    namespace = {}
    exec(SOURCE, namespace)
    with pytest.raises(tilec.ProgramError, match="file or a notebook cell"):
        namespace["make"](4)


POSTPONED = """\
from __future__ import annotations
import tilec, tilec.language as T

def outer(rows, dtype):
    def inner(columns):
        @T.prim_func
        def program(A: T.Tensor((rows, columns), dtype), B):
            B: T.Tensor((columns, rows), dtype)
        return program

    @tilec.jit
    def eager(A, hint: OnlyForTypeCheckers = 1):
        A: T.Tensor((rows,), dtype)
    return inner(5), eager
"""


def test_postponed_annotations_see_the_factorys_variables(tmp_path):
    (tmp_path / "postponed.py").write_text(POSTPONED)
    program, eager = runpy.run_path(str(tmp_path / "postponed.py"))["outer"](3, "int8")
    params = [*program.params, *eager.get_tir().params]
    assert [(param.shape, param.dtype) for param in params] == [((3, 5), "int8"), ((5, 3), "int8"), ((3,), "int8")]


class Scaler:
    def __init__(self):
        self.__factor = 3

    def plain(self, x):
        return T.__exp2(x)

    @T.macro
    def scaled(self, x):
        self.__last = T.__exp2(x)
        return self.__last * self.__factor * (Scaler is type(self))


def test_private_names_inside_a_class():
    scaler = Scaler()

    @T.prim_func
    def program(A: T.Tensor((2,))):
        with T.Kernel(1, threads=1):
            A[0], A[1] = scaler.plain(A[0]), scaler.scaled(A[1])

    a = np.array([3, 4], "float32")
    run(program, a)
    assert a.tolist() == [8, 48]


def test_one_type_object_gives_each_parameter_its_own_tensor():
    vector = T.Tensor[4, "int32"]

    @T.prim_func
    def program(A: vector, B: vector):
        with T.Kernel(1):
            T.copy(A, B)

    a, b = np.arange(4, dtype="int32"), np.zeros(4, "int32")
    run(program, a, b)
    assert b.tolist() == [0, 1, 2, 3]


def test_the_users_own_exception_passes():
    with pytest.raises(ValueError, match=r"^mine$"):

        @T.prim_func
        def program():
            raise ValueError("mine")


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_names_of_cpp_and_of_the_generated_code_are_free_to_use(tmp_path, run, target):
    source = """
import tilec.language as T

@T.prim_func
def elect_one(register: T.Tensor((64, 96), "float16"), größe: T.int32, float: T.Tensor((64, 64))):
    with T.Kernel(1) as threadIdx:
        shared_memory, DEVICE = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
        T.clear(DEVICE)
        for warp in T.Pipelined(3, num_stages=2):
            mbarrier_wait = 32 * warp + threadIdx
            T.copy(register[0, mbarrier_wait], shared_memory)
            T.gemm(shared_memory, shared_memory, DEVICE, transpose_B=True)
        for lane, NULL in T.Parallel(64, 64):
            tensor_memory, __syncthreads, min, unix = DEVICE[lane, NULL], register[0, 0], register[0, 1], register[0, 2]
            float[lane, NULL] = tensor_memory + größe + T.min(__syncthreads, min) + unix
"""
    (path := tmp_path / "names.py").write_text(source, encoding="utf-8")
    a = checking.Draw().integers(64, 96)
    expected = checking.Out(checking.product(a, a.T) + 5 + a[0, :2].min() + a[0, 2])
    checking.check(run, target, runpy.run_path(str(path))["elect_one"], a, 5, expected)
