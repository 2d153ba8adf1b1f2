"""`jit` traces again when a value that it read has changed, and only then."""

import collections
import linecache
import random
import struct
import sys
import textwrap
import types

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.frontend.tracing import run

PRELUDE = """\
import argparse, array, collections, contextvars, dataclasses, enum, functools, math, operator, os
import sys, threading, types
from json import JSONEncoder as Coder
import numpy as np
import tilec
import tilec.language as T
class Box:
    def __init__(self, **fields):
        vars(self).update(fields)
arg = None
"""
STYLES = {
    "factory": """
@tilec.jit
def subject(arg):
    @T.prim_func
    def program(Y: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            Y[0] = {}
    return program
""",
    "eager": """
@tilec.jit
def subject(arg, Y):
    Y: T.Tensor((1,))
    with T.Kernel(1, threads=1):
        Y[0] = {}
""",
}
SETTER = "def make():\n k = 2\n def put(v):\n  nonlocal k\n  k = v\n return (lambda: k), put\nget, put = make()"
ALL_EQUAL = "class C(Box):\n __eq__ = lambda s, o: True\n __hash__ = lambda s: 0\n"
IMPORTABLE = "M = sys.modules['guarded'] = types.ModuleType('guarded')\n"
# What is set up, a formula that gives 2, and a change after which it gives 3.
CHANGES = {
    "global": ("G = 2", "G", "G = 3"),
    "builtin": ("", "abs(-2)", "abs = lambda x: 3"),
    "attribute": ("G = Box(a=Box(b=2))", "G.a.b", "G.a.b = 3"),
    "replaced owner": ("G = Box(a=Box(b=2))", "G.a.b", "G.a = Box(b=3)"),
    "replaced fields": ("G = Box(b=2)", "G.b", "G.__dict__ = {'b': 3}"),
    "class attribute": ("class C: b = 2", "C.b", "C.b = 3"),
    "inherited": ("class C: b = 2\nclass D(C): pass\nG = D()", "G.b", "C.b = 3"),
    "shadowed by a subclass": ("class C: b = 2\nclass D(C): pass\nG = D()", "G.b", "D.b = 3"),
    "shadowed by an instance": ("class C: b = 2\narg = C()", "arg.b", "arg.b = 3"),
    "slot": ("class C: __slots__ = ('b',)\narg = C()\narg.b = 2", "arg.b", "arg.b = 3"),
    "property": ("class C(Box):\n b = property(lambda s: s._b)\nG = C(_b=2)", "G.b", "G._b = 3"),
    "method": ("class C(Box):\n def f(s): return s.b * K\narg = C(b=1)\nK = 2", "arg.f()", "K = 3"),
    "replaced method": ("class C:\n def f(s): return 2\narg = C()", "arg.f()", "C.f = lambda s: 3"),
    "class method": ("class C:\n b = 2\n @classmethod\n def f(c): return c.b", "C.f()", "C.b = 3"),
    "super": ("class C:\n def f(s): return K\nclass D(C):\n def f(s): return super().f()\nK = 2", "D().f()", "K = 3"),
    "constructor": ("class C:\n def __init__(s): s.b = K\nK = 2", "C().b", "K = 3"),
    "operator": ("class C(Box):\n def __getitem__(s, i): return s.b\nG = C(b=2)", "G[0]", "G.b = 3"),
    "callable": ("class C(Box):\n def __call__(s): return s.b\narg = C(b=2)", "arg()", "arg.b = 3"),
    "hook": ("class C(Box):\n def __getattr__(s, n): return s.d[n]\nG = C(d={'b': 2})", "G.b", "G.d['b'] = 3"),
    "dict of attributes": ("class C(dict): __getattr__ = dict.get\nG = C(b=2)", "G.b", "G['b'] = 3"),
    "absent": ("arg = Box()", "getattr(arg, 'b', 2)", "arg.b = 3"),
    "deleted": ("G = Box(b=1)", "3 - hasattr(G, 'b')", "del G.b"),
    "caught": ("G = Box()\ndef f(x):\n try: return x.b\n except AttributeError: return 2", "f(G)", "G.b = 3"),
    "computed name": ("arg = Box(b1=2)", "getattr(arg, f'b{1 + 0}')", "arg.b1 = 3"),
    "chosen owner": ("G, H = Box(b=1), Box(b=2)\nN = 'b'", "getattr(G and H, N)", "H.b = 3"),
    "either of two": ("arg, G = Box(b=2), Box(b=1)", "(arg or G).b", "arg.b = 3"),
    "override": ("class C(Coder):\n def default(s, o): return K\nG, K = C(), 2", "int(G.encode(...))", "K = 3"),
    "computed method": ("class C:\n g = lambda s: K\n f = lambda s, n: getattr(s, n)()\nK = 2", "C().f('g')", "K = 3"),
    "computed helper": ("arg = types.ModuleType('m')\narg.g, K, N = lambda: K, 2, 'g'", "getattr(arg, N)()", "K = 3"),
    "described": ("class C(Box):\n __str__ = lambda s: str(s.b)\nG = C(b=2)", "int(str(G))", "G.b = 3"),
    "vars": ("G = types.SimpleNamespace(b=2)", "sum(vars(G).values())", "G.c = 1"),
    "attrgetter": ("G = Box(b=2)", "operator.attrgetter('b')(G)", "G.b = 3"),
    "getter made earlier": ("G = Box(b=2)\nf = operator.attrgetter('b')", "f(G)", "G.b = 3"),
    "format": ("G = Box(b=2)", "int('{0.b}'.format(G))", "G.b = 3"),
    "printed": ("G = argparse.Namespace(b=2)", "int(str(G)[-2])", "G.b = 3"),
    "globals": ("K = 2", "globals()['K']", "K = 3"),
    "dataclass": ("G = dataclasses.make_dataclass('D', ['b'])(2)", "dataclasses.astuple(G)[0]", "G.b = 3"),
    "beside the fields": ("arg = dataclasses.make_dataclass('D', [])()\narg.b = 2", "arg.b", "arg.b = 3"),
    "equal object": (f"{ALL_EQUAL}arg = C(b=2)", "arg.b", "arg = C(b=3)"),
    "cycle": ("arg = dataclasses.make_dataclass('D', ['b', 'me'])(2, None)\narg.me = arg", "arg.me.b", "arg.b = 3"),
    "in a named tuple": ("arg = collections.namedtuple('N', 'a')(Box(b=2))", "arg.a.b", "arg.a.b = 3"),
    "enum": ("class E(enum.Enum):\n A = 2\n B = 3\nG = E.A", "G.value", "G = E.B"),
    "module": ("M = types.ModuleType('m')\nM.b = 2", "M.b", "M.b = 3"),
    "module as an argument": ("arg = types.ModuleType('m')\narg.b = 2", "arg.b", "arg.b = 3"),
    "import": (f"{IMPORTABLE}M.b = 2\ndef f():\n from guarded import b\n return b", "f()", "M.b = 3"),
    "list": ("G = [0, 2]", "G[-1]", "G.append(3)"),
    "long list": ("G = [[0] * 50 for _ in range(400)]\nG[0][0] = 2", "sum(map(sum, G))", "G[-1][-1] = 1"),
    "dict": ("G = {'a': {'b': 2}}", "G['a']['b']", "G['a']['b'] = 3"),
    "new key": ("G = {}", "G.get('b', 2)", "G['b'] = 3"),
    "order of keys": ("G = {2: 0, 3: 0}", "list(G)[0]", "G[2] = G.pop(2)"),
    "set": ("G = {1, 2}", "len(G)", "G.add(5)"),
    "deque": ("arg = collections.deque([2])", "arg[0]", "arg[0] = 3"),
    "chain map": ("D = {'b': 2}\nG = collections.ChainMap({}, D)", "G['b']", "D['b'] = 3"),
    "bytes": ("arg = array.array('f', [2])", "arg[0]", "arg[0] = 3"),
    "small array": ("arg = np.full(3, 2.0)", "float(arg[1])", "arg[1] = 3"),
    "large array": ("arg = np.full(9000, 2.0)", "float(arg[4567])", "arg[4567] = 3"),
    "huge array": ("G = np.full(99000, 2.0)", "float(G[4567])", "G[4567] = 3"),
    "view": ("A = np.full(9000, 2.0)\nG = A[::2]", "float(G[9])", "A[18] = 3"),
    "shape": ("G = np.zeros((2, 3))", "G.shape[0]", "G = G.T"),
    "array of objects": ("G = np.array([Box(b=2)])", "G[0].b", "G[0].b = 3"),
    "helper": ("K = 2\ndef f(): return g()\ndef g(): return [K for _ in 'a'][0]", "f()", "K = 3"),
    "rebound helper": ("f = lambda: 2", "f()", "f = lambda: 3"),
    "helper's code": ("f = lambda: 2", "f()", "f.__code__ = (lambda: 3).__code__"),
    "helper's attribute": ("f = lambda: f.b\nf.b = 2", "f()", "f.b = 3"),
    "helper in a table": ("K = 2\nG = {'f': [lambda: K]}", "[f() for f in G['f']][0]", "K = 3"),
    "helper as an argument": ("K = 2\narg = lambda: K", "arg()", "K = 3"),
    "bound method": ("class C(Box):\n def f(s): return s.b\nG = C(b=2)\narg = G.f", "arg()", "G.b = 3"),
    "bound builtin": ("D = {1: 2}\nf = D.get", "f(1)", "D[1] = 3"),
    "partial": ("L = [2]\nf = functools.partial(max, L)", "f()", "L[0] = 3"),
    "dispatch": ("K = 2\nf = functools.singledispatch(lambda x: 0)\nf.register(int, lambda x: K)", "f(1)", "K = 3"),
    "cached settings": ("f = functools.cache(lambda: Box(b=2))", "f().b", "f().b = 3"),
    "cached table": ("f = functools.lru_cache(lambda: {'b': 2})", "f()['b']", "f()['b'] = 3"),
    "cleared cache": ("I = iter([2, 3])\nf = functools.lru_cache(lambda: next(I))", "f()", "f.cache_clear()"),
    "weak reference": ("import weakref\nB = Box(b=2)\nG = weakref.ref(B)", "G().b", "B.b = 3"),
    "default": ("def f(b=2): return b", "f()", "f.__defaults__ = (3,)"),
    "mutable default": ("L = [2]\ndef f(*, b=L): return b[0]", "f()", "L[0] = 3"),
    "cell": (SETTER, "get()", "put(3)"),
    "macro": ("K = 2\n@T.macro\ndef m(): return K", "m()", "K = 3"),
    "macro's default": ("@T.macro\ndef m(b=2): return b", "m()", "m.__wrapped__.__defaults__ = (3,)"),
    "annotation": ("D = T.int32\n@T.macro\ndef m():\n x: D = T.float32(1.5)\n return 2 * x", "m()", "D = T.float32"),
    "environment": ("os.environ['GUARDED'] = '2'", "int(os.environ['GUARDED'])", "os.environ['GUARDED'] = '3'"),
    "getenv": ("", "int(os.getenv('GUARDED', '2'))", "os.environ['GUARDED'] = '3'"),
    "context variable": ("V = contextvars.ContextVar('V', default=2)", "V.get()", "V.set(3)"),
    "thread's own": ("G = threading.local()\nG.b = 2", "G.b", "G.b = 3"),
    "int to float": ("G = 1", "2 + isinstance(G, float)", "G = 1.0"),
    "int to bool": ("G = [1]", "2 + any(x is True for x in G)", "G[0] = True"),
    "zero": ("G = {'z': 0.0}", "2.5 - math.copysign(0.5, G['z'])", "G['z'] = -0.0"),
    "sign of NaN": ("arg = math.nan", "2.5 - math.copysign(0.5, arg)", "arg = -math.nan"),
    "sentinel": ("A, B = Box(), Box()\nG = A", "2 + (G is B)", "G = B"),
}  # fmt: skip
TORCH_CHANGES = {
    "large": ("arg = torch.full((9000,), 2.0)", "float(arg[4567])", "arg[4567] = 3"),
    "behind torch's back": ("G = torch.full((9,), 2.0)", "G.tolist()[4]", "G.numpy()[4] = 3"),
    "rebound": ("G = torch.tensor(2, dtype=torch.bfloat16)", "G.item()", "G = G + 1"),
    "through numpy": ("G = torch.full((9,), 2.0)", "float(np.asarray(G)[4])", "G.data += 1"),
    "shape": ("G = torch.zeros(2)", "len(G)", "G.resize_(3)"),
    "strides": ("arg = torch.zeros(8)[::2][:2]", "arg.stride(0)", "arg = torch.zeros(8)[::3][:2]"),
    "buffer": ("arg = torch.nn.Module()\narg.register_buffer('b', torch.tensor(2))", "int(arg.b)", "arg.b += 1"),
    "layer": ("G = torch.nn.Sequential(torch.nn.Dropout(0.25))", "1 + 4 * G[0].p", "G[0].p = 0.5"),
    "flag": ("import torch.backends.mkldnn as B", "3 - B.enabled", "B.enabled = False"),
}
# What is set up, a formula that gives 2, and a change that tracing cannot have seen.
NON_CHANGES = {
    "other global": ("G = 2", "G", "H = 3"),
    "other attribute": ("arg = Box(b=2, step=0)", "arg.b", "arg.step += 1"),
    "other attribute of self": ("class C(Box):\n def f(s): return s.b\nG = C(b=2, step=0)", "G.f()", "G.step += 1"),
    "other key": ("G = {'b': 2, 'step': 0}", "G['b'] * G.get('c', 1)", "G['step'] += 1"),
    "other variable": ("", "int(os.environ.get('GUARDED', 2))", "os.environ['UNREAD'] = '1'"),
    "equal number": ("G = 2.0", "G", "G = float('2')"),
    "same NaN": ("G = float('nan')", "1 + math.isnan(G)", "G = float('nan')"),
    "equal table": ("G = [np.ones(2)]", "float(sum(G).sum())", "G = [np.ones(2)]"),
    "equal owner": ("G = Box(b=2)", "G.b", "G = Box(b=2)"),
    "values beside a shape": ("G = np.zeros(2)", "G.shape[0]", "G += 1"),
    "log": ("G = []", "G.append(1) or 2", "G.clear()"),
    "library's getattr": ("arg = Box(b=2, step=0)\nN = 'floor'", "getattr(math, N)(arg.b)", "arg.step += 1"),
    "mock": ("from unittest import mock\narg = mock.Mock(b=2)", "arg.b", "arg.c = 1"),
}


@pytest.fixture
def script(monkeypatch):
    """script(setup, formula, style) gives a namespace, and a function that calls its `subject`."""
    for name in ("GUARDED", "UNREAD"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "guarded", None)

    def load(setup, formula, style="factory"):
        source = f"{PRELUDE}{setup}\n{STYLES[style].format(formula)}"
        name = f"<guarded {hash(source)}>"
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
        exec(compile(source, name, "exec"), namespace := {"__name__": "script"})
        return namespace, lambda: namespace["subject"].get_tir(namespace["arg"])

    return load


def value_of(program):
    run(program, y := np.full(1, np.nan, "float32"))
    return y[0]


def check_change(script, setup, formula, change, style):
    namespace, call = script(setup, formula, style)
    first = call()
    assert value_of(first) == 2 and call() is first
    assert all(entry.holds() for entry in namespace["subject"]._latest.values())  # the quick check is enough
    exec(change, namespace)
    second = call()
    assert value_of(second) == 3 and call() is second


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen(script, case, style):
    setup, formula, change = CHANGES[case]
    if style == "eager" and setup.startswith("arg = np"):  # it takes no table as an argument
        setup, formula, change = (text.replace("arg", "G") for text in CHANGES[case])
    check_change(script, setup, formula, change, style)


@pytest.mark.parametrize("case", TORCH_CHANGES)
def test_a_change_in_torch_is_seen(script, case):
    torch = pytest.importorskip("torch")
    setup, formula, change = TORCH_CHANGES[case]
    with torch.backends.mkldnn.flags(enabled=True, allow_tf32=None):
        check_change(script, f"import torch\n{setup}", formula, change, "factory")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("case", NON_CHANGES)
def test_nothing_is_traced_again_without_cause(script, case, style):
    setup, formula, change = NON_CHANGES[case]
    namespace, call = script(setup, formula, style)
    first = call()
    exec(change, namespace)
    assert value_of(first) == 2 and call() is first


def test_the_values_of_a_tensor_count_only_if_they_were_read(script):
    pytest.importorskip("torch")
    namespace, call = script("import torch\nG = torch.zeros(2, 9000)\nf = lambda x: x.size(0) * x.dim() // 2", "f(G)")
    first = call()
    for change in ("G += 1", "G = G + 1"):
        exec(change, namespace)
        assert call() is first


def test_an_object_that_cannot_be_looked_at_is_never_trusted(script):
    namespace, call = script("G = memoryview(b'a')\nG.release()\nH = Box(b=2)", "H.b if G is not None else 0")
    assert value_of(call()) == 2
    namespace["H"].b = 3
    assert value_of(call()) == 3


@pytest.mark.gpu
def test_a_table_on_the_card_is_guarded_during_a_graph_capture():
    torch = pytest.importorskip("torch")
    table, x = torch.full((8,), 2.0, device="cuda"), torch.zeros(32, device="cuda")

    @tilec.jit
    def fill(X: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            T.fill(X, float(table[3]))

    fill(x)
    table.data += 1
    fill(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fill(x)
    x.zero_()
    graph.replay()
    assert (x == 3).all()


COUNTERS = [
    ("N = 0\ndef f():\n global N\n N += 1", "N"),
    ("G = Box(n=0)\ndef f(): G.n += 1", "G.n"),
    ("class C: n = 0\ndef f(): C.n += 1", "C.n"),
    ("G = collections.Counter()\ndef f(): G['n'] += 1", "G['n']"),
    ("G = {}\ndef f(): G['n'] = G.get('n', 0) + 1", "G['n']"),
    ("G = Box(log=[])\ndef f(g=G): g.log.append([len(g.log)])", "len(G.log)"),
    ("G = np.zeros(1)\ndef f(): G[0] += 1", "G[0]"),
    ("G = Box()\ndef f(g=G): g.n = getattr(g, 'n', 0) + 1", "G.n"),
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("setup", "count"), COUNTERS)
def test_what_tracing_changes_outdates_nothing(script, setup, count, style):
    namespace, _ = script(f"{setup}\nK = 1", "f() or K * arg", style)
    functions = [namespace["subject"], namespace["subject"].with_options()]
    for _ in range(4):
        for function in functions:
            assert [value_of(function.get_tir(n)) for n in (1, 2, 3)] == [1, 2, 3]
    assert eval(count, namespace) == 6
    namespace["K"] = 5
    assert value_of(functions[0].get_tir(2)) == 10


def test_a_table_that_tracing_fills_is_still_guarded(script):
    namespace, _ = script("G = {}", "G.setdefault(arg, 2 * arg)")
    subject = namespace["subject"]
    programs = [subject.get_tir(n) for n in (1, 2)]
    assert [subject.get_tir(n) for n in (1, 2)] == programs
    namespace["G"][1] = 7
    subject.get_tir(3)
    assert [value_of(subject.get_tir(n)) for n in (1, 2, 3)] == [7, 4, 6]


def test_one_functions_trace_may_change_what_another_reads():
    settings = types.SimpleNamespace(value=2)

    def make(value):
        @T.prim_func
        def program(Y: T.Tensor((1,))):
            with T.Kernel(1, threads=1):
                Y[0] = value

        return program

    reader = tilec.jit(lambda: make(settings.value))
    writer = tilec.jit(lambda: setattr(settings, "value", 3) or make(0))
    assert value_of(reader.get_tir()) == 2
    writer.get_tir()
    assert value_of(reader.get_tir()) == 3


def test_kernels_are_built_once_for_each_program():
    settings = types.SimpleNamespace(value=2, step=0)

    @tilec.jit
    def filled(log, value=1):
        Y = T.empty((4,))
        log.append(settings.step)
        with T.Kernel(1, threads=32):
            T.fill(Y, settings.value * value)
        return Y

    log = []
    first = filled.compile(log)
    settings.step += 1
    assert filled.compile(log) is first and filled(log).tolist() == [2] * 4
    settings.value = 3
    assert filled(log).tolist() == [3] * 4
    settings.value, filled.func.__defaults__ = 1, (2,)
    assert filled.compile(log) is first


def test_types_and_sizes_that_only_annotations_name(script):
    setup = """
    N, D = 4, "float32"
    def outer():
        rows = 2
        @tilec.jit
        def eager(X):
            M = T.const("M")
            X: T.Tensor((M, rows, N), D)
        def grow():
            nonlocal rows
            rows += 1
        return eager, grow
    @tilec.jit
    def factory():
        @T.prim_func
        def program(X: "T.Tensor((N,), D)"):
            pass
        return program
    """
    namespace, _ = script(textwrap.dedent(setup), "0")
    (eager, grow), factory = namespace["outer"](), namespace["factory"]

    def declared():
        return [(f.params[0].shape, f.params[0].dtype) for f in (eager.get_tir(M=1), factory.get_tir())]

    assert declared() == [((1, 2, 4), "float32"), ((4,), "float32")]
    namespace.update(N=5, D="int8")
    assert declared() == [((1, 2, 5), "int8"), ((5,), "int8")]
    grow()
    if sys.version_info < (3, 14):
        assert declared()[0] == ((1, 3, 5), "int8")
    else:  # Python makes no cell for `rows`, so it counts as in a signature
        with pytest.raises(tilec.ArgumentError, match="X"):
            eager(np.zeros((1, 3, 5), "int8"))


def test_a_function_that_is_given_new_code(script):
    namespace, call = script("", "2", "eager")
    assert value_of(call()) == 2
    namespace["subject"].func.__code__ = script("", "3", "eager")[0]["subject"].func.__code__
    assert value_of(call()) == 3


def test_random_changes_against_tracing_afresh(script):
    setup = """
    A = Box(x=1, items=[1, 2], inner=Box(x=1, table={"k": 1}))
    B, TABLE, COUNT = A, np.ones(5000), collections.Counter()
    def pick(box):
        COUNT[box.x] += 1
        return box.inner.table.get("k", 7) if box.x else sum(box.items)
    """
    namespace, _ = script(textwrap.dedent(setup), "pick(B) * math.copysign(arg, A.inner.x) + float(TABLE[arg])")
    changes = [
        "A.x = v", "B.x = v", "B.items.append(v)", "B.items[0] = v", "A.inner.x = v", "B.inner.table['k'] = v",
        "B.inner.table.clear()", "B = A", "A, B = B, A", "B = Box(x=v, items=[1, 2], inner=A.inner)", "TABLE[1] = v",
        "A.inner = Box(x=v, table={})", "TABLE = TABLE.copy()", "COUNT.clear()", "pass", "pass",
    ]  # fmt: skip
    draw, subject, seen = random.Random(0), namespace["subject"], collections.Counter()
    for _ in range(150):
        namespace["v"] = draw.choice([0, 1, 1.0, True, 0.0, -0.0, 3])
        exec(draw.choice(changes), namespace)
        program, afresh = (
            function.get_tir(n) for n in [draw.choice([1, 2])] for function in (subject, subject.with_options())
        )
        assert struct.pack("f", value_of(program)) == struct.pack("f", value_of(afresh))
        seen[program] += 1
    assert 1 < len(seen) < 150


def test_a_layout_is_taken_as_it_is_when_the_program_is_traced():
    pitch = 9
    layout = T.Layout((8, 8), lambda i, j: i * pitch + j)

    def trace():
        @T.prim_func
        def program(X: T.Tensor((8, 8)), Y: T.Tensor((8, 8))):
            with T.Kernel(1, threads=32):
                tile = T.alloc_shared((8, 8), "float32")
                T.annotate_layout({tile: layout})
                T.copy(X, tile)
                for i, j in T.Parallel(8, 8):
                    Y[i, j] = tile[j, i]

        return program

    programs = [trace()]
    pitch = 21
    programs.append(trace())
    pitch = 1
    x = np.random.default_rng(0).standard_normal((8, 8), "float32")
    for program in programs:
        assert (tilec.compile(program, out_idx=-1, target="sm_80")(x) == x.T).all()


def test_an_operator_follows_its_function():
    torch = pytest.importorskip("torch")
    settings = types.SimpleNamespace(factor=2, clears=False)

    @tilec.jit
    def scale(X: T.Tensor((32,))):
        Y = T.empty((32,))
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = X[i] * settings.factor
                if settings.clears:
                    X[i] = 0
        return Y

    operator = tilec.ops.custom_op("test_guards::scale", scale)
    x = torch.randn(32, device="cuda" if torch.cuda.is_available() else "cpu")
    for settings.factor in (2, 3):
        assert torch.equal(operator(x), x * settings.factor)
    settings.clears = True
    with pytest.raises(tilec.ArgumentError, match="does not declare"):
        operator(x)
