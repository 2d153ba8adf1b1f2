"""A formula has one value: in the compiler, after the way through JSON, and in C."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest

import tilec
from tilec import dtypes as t
from tilec.ir.expr import Var, cast, const, le, lt, op, select
from tilec.runtime.export import c_launcher
from tilec.runtime.export.formulas import decode, encode
from tilec.runtime.formulas import evaluate
from tilec.runtime.plan import scalar_bytes

m, n, x = Var("m"), Var("n"), Var("x", t.float32)
NAMES = {m: "m", n: "n", x: "x"}
FLOATS = [t.float8_e4m3fn, t.float8_e5m2, t.float16, t.bfloat16, t.float32, t.float64]
BINARY = ("floordiv", "floormod", "truncdiv", "truncmod", "min", "max", "and", "or", "xor", "mul", "eq", "ne")
EXPRESSIONS = [
    *(op(name, m, n) for name in BINARY),
    3 * m - n + 7,
    cast(m, t.int64) * n * (1 << 20),
    op("shl", m, n % 5) + op("shr", m, n % 7) + op("abs", n) + op("not", m),
    cast(cast(m, t.uint8) * cast(n, t.uint8), t.int32),
    cast(cast(m, t.int64) * (1 << 20), t.int32),
    select(op("or", lt(m, n), op("not", op("and", le(0, m), lt(x, 0.5)))), m, 2 * n),
    cast(op("ceil", op("div", cast(m, t.float32), 128.0)), t.int32),
    cast(op("ceil", op("log2", cast(op("abs", n), t.float32))), t.int32),
    cast(op("max", op("neg", x) * x, op("floor", op("sqrt", op("abs", x)))), t.int16),
    lt(x, const(float("inf"), t.float32)),
    *(cast(cast(x, dtype), t.float64) for dtype in FLOATS),
]
REALS = [t.float32.nearest(value) for value in (0.1, -0.0, 2049.0, -3e-6, 1e-40, 470.0, 1e30, float("-inf"))]
CASES = list(zip(itertools.cycle([-300, 0, 7, 70001, 1025]), itertools.cycle([-7, 3, 4097]), REALS * 2, strict=False))


def outcomes(expr):
    return [evaluate(expr, dict(zip(NAMES, case, strict=True))) for case in CASES]


@pytest.mark.parametrize("expr", EXPRESSIONS, ids=repr)
def test_a_formula_comes_back_with_its_value(expr):
    formula = json.loads(json.dumps(encode(expr, NAMES), allow_nan=False))
    assert outcomes(decode(formula, {name: var for var, name in NAMES.items()})) == outcomes(expr)


def test_c_gives_the_same_values_and_the_same_bits(tmp_path):
    named = {name: c_launcher._Code(name, var.dtype.is_float) for var, name in NAMES.items()}
    values = [c_launcher._code(encode(expr, NAMES), named).real for expr in EXPRESSIONS]
    kinds = map(c_launcher._float_type, FLOATS)
    source = f"""
        #include <stdint.h>
        {c_launcher._STATUS}
        const char kTarget[] = "";
        const unsigned kOldestCard = 0, kNewestCard = 0, kTileCounters = 0, kMaxGrid[3] = {{}};
        #include "{Path(c_launcher.__file__).with_name("launch.inc")}"
        int main() {{
          int a, b;
          for (double x; scanf("%d %d %lf", &a, &b, &x) == 3;) {{
            const Whole m = a, n = b;
            for (double value : {{{", ".join(values)}}}) printf("%.17g ", value);
            for (FloatType type : {{{", ".join(kinds)}}}) printf("%lu ", (uint64_t)type.to_bits(type.nearest(x)));
            puts("");
          }}
        }}
    """
    subprocess.run(["g++", "-xc++", "-", "-o", tmp_path / "formulas"], input=source, text=True, check=True)
    typed = " ".join(map(str, itertools.chain(*CASES)))
    rows = subprocess.check_output([tmp_path / "formulas"], input=typed, text=True).splitlines()
    for row, case, expected in zip(rows, CASES, zip(*map(outcomes, EXPRESSIONS), strict=True), strict=True):
        bits = [int.from_bytes(scalar_bytes(dtype.nearest(case[2]), dtype), "little") for dtype in FLOATS]
        words = row.split()
        assert [*map(float, words[: len(expected)]), *map(int, words[len(expected) :])] == [*expected, *bits], case


def test_what_no_formula_says_is_refused():
    with pytest.raises(tilec.ProgramError, match=r"(?s)depends on sin\(x\).*pass it as a scalar"):
        encode(cast(op("sin", x), t.int32), NAMES)
