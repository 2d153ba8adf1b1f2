"""Single instructions against exact arithmetic on Python's integers and fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tilec import sim

COUNT = 256
FLOATS = {
    **{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}


def execute(text, inputs, output, uniform=False):
    """Runs `text` on registers a, b, c and d for each element: one to a lane, or one to a block if `uniform`."""
    result = np.full(len(inputs[0]), 0x55, f"u{np.dtype(output).itemsize}")
    arrays = dict(zip("dabc", [result, *inputs], strict=False))
    access = "ld.param.u64 at, [{0}_array]; mad.wide.u32 at, i, {1}, at;"
    loads = [f"{access.format(n, a.itemsize)} ld.global.u{8 * a.itemsize} {n}, [at];" for n, a in arrays.items()]
    ptx = f"""
    .entry one({", ".join(f".param .u64 {name}_array" for name in arrays)}) {{
      .reg .b32 i; .reg .b64 at; .reg .pred p, q;
      {" ".join(f".reg .b{max(16, 8 * array.itemsize)} {name};" for name, array in arrays.items())}
      mov.u32 i, %{"ctaid" if uniform else "tid"}.x;
      {" ".join(loads[1:])}
      {text};
      {access.format("d", result.itemsize)} st.global.u{8 * result.itemsize} [at], d;
    }}"""
    shape = {"grid": len(result), "block": 1} if uniform else {"grid": 1, "block": len(result)}
    sim.run_ptx(ptx, list(arrays.values()), checks=False, **shape)
    return result.view(output)


def integers(seed, kind):
    """Random values of all magnitudes, and the edges. "n" stands for a small count."""
    rng = np.random.default_rng(seed)
    if kind == "n":
        return rng.integers(0, 40, COUNT).astype(np.uint32)
    dtype = np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")
    values = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype) >> rng.choice(
        [0, 0, 3, int(kind[1:]) - 4], COUNT
    ).astype(dtype)
    values[rng.permutation(COUNT)[:12]] = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max] * 3
    return values


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else -1


def bytes_of(word, signed=False):
    return [int.from_bytes([byte], signed=signed) for byte in word.to_bytes(4, "little")]


def permuted(a, b, selector):
    picks = [(bytes_of(a) + bytes_of(b))[selector >> 4 * i & 7] for i in range(4)]
    return int.from_bytes([255 * (p > 127) if selector >> 4 * i & 8 else p for i, p in enumerate(picks)], "little")


def signed_field(a, start, length):
    bits = [a >> min(start + min(i, length - 1), 31) & 1 if length else 0 for i in range(32)]
    return sum(bit << i for i, bit in enumerate(bits))


INTEGER_CASES = [
    ("add.s16", "s16 s16 s16", lambda a, b: a + b),
    ("sub.u64", "u64 u64 u64", lambda a, b: a - b),
    ("add.sat.s32", "s32 s32 s32", lambda a, b: max(-(2**31), min(a + b, 2**31 - 1))),
    ("mul.lo.s64", "s64 s64 s64", lambda a, b: a * b),
    ("mul.hi.s32", "s32 s32 s32", lambda a, b: a * b >> 32),
    ("mul.hi.u16", "u16 u16 u16", lambda a, b: a * b >> 16),
    ("mul.hi.s64", "s64 s64 s64", lambda a, b: a * b >> 64),
    ("mul.wide.s32", "s64 s32 s32", lambda a, b: a * b),
    ("mul.wide.u16", "u32 u16 u16", lambda a, b: a * b),
    ("mad.lo.s32", "s32 s32 s32 s32", lambda a, b, c: a * b + c),
    ("mad.wide.u32", "u64 u32 u32 u64", lambda a, b, c: a * b + c),
    ("mul24.hi.u32", "u32 u32 u32", lambda a, b: (a % 2**24) * (b % 2**24) >> 16),
    ("div.s32", "s32 s32 s32", quotient),
    ("div.u64", "u64 u64 u64", quotient),
    ("rem.s64", "s64 s64 s64", lambda a, b: a - b * quotient(a, b) if b else -1),
    ("min.s32", "s32 s32 s32", min),
    ("max.u32", "u32 u32 u32", max),
    ("min.relu.s32", "s32 s32 s32", lambda a, b: max(0, min(a, b))),
    ("add.u16x2", "u32 u32 u32", lambda a, b: (a + b) % 65536 + ((a >> 16) + (b >> 16) << 16)),
    ("abs.s32", "s32 s32", abs),
    ("neg.s64", "s64 s64", lambda a: -a),
    ("not.b16", "u16 u16", lambda a: ~a),
    ("sad.u32", "u32 u32 u32 u32", lambda a, b, c: abs(a - b) + c),
    ("shl.b32", "u32 u32 n", lambda a, n: a << n),
    ("shr.s32", "s32 s32 n", lambda a, n: a >> n),
    ("shr.u16", "u16 u16 n", lambda a, n: a >> n),
    ("shr.s64 d, a, 35", "s64 s64", lambda a: a >> 35),
    ("shf.l.wrap.b32", "u32 u32 u32 n", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.clamp.b32", "u32 u32 u32 n", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("lop3.b32 d, a, b, c, 0xCA", "u32 u32 u32 u32", lambda a, b, c: a & b | ~a & c),
    ("prmt.b32", "u32 u32 u32 u32", permuted),
    ("prmt.b32.f4e", "u32 u32 u32 u32", lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)),
    ("bfe.u32", "u32 u32 n n", lambda a, start, length: (a >> start) % 2**length),
    ("bfe.s32", "s32 s32 n n", signed_field),
    ("bfe.s32 d, a, 4, 8", "s32 s32", lambda a: signed_field(a, 4, 8)),
    ("bfi.b32 d, a, b, c, 5", "u32 u32 u32 n", lambda a, b, n: b ^ ((b >> n ^ a) % 32 << n)),
    ("popc.b64", "u32 u64", lambda a: bin(a).count("1")),
    ("clz.b32", "u32 u32", lambda a: f"{a:032b}1".index("1")),
    ("brev.b32", "u32 u32", lambda a: sum((a >> i & 1) << 31 - i for i in range(32))),
    ("bfind.u32", "u32 u32", lambda a: math.frexp(a)[1] - 1),
    ("fns.b32 d, a, 3, 2", "u32 u32", lambda a: [*(i for i in range(3, 32) if a >> i & 1), -1, -1][1]),
    ("szext.clamp.s32 d, a, 12", "s32 s32", lambda a: signed_field(a, 0, 12)),
    ("dp4a.s32.u32", "u32 u32 u32 u32", lambda a, b, c: int(np.dot(bytes_of(a, True), bytes_of(b))) + c),
    ("add.cc.u32 d, a, b; addc.u32 d, c, 0", "u32 u32 u32 u32", lambda a, b, c: c + (a + b >> 32)),
    ("sub.cc.u32 d, a, b; subc.u32 d, c, 0", "u32 u32 u32 u32", lambda a, b, c: c - (a < b)),
    ("mad.lo.cc.u32 d, a, b, c; madc.hi.u32 d, a, b, 0", "u32 u32 u32 u32", lambda a, b, c: a * b + c >> 32),
    ("setp.lt.s32 p, a, b; selp.b32 d, a, 7, p", "s32 s32 s32", lambda a, b: a if a < b else 7),
    ("setp.hs.u64 p|q, a, b; mov.b32 d, 1; @q mov.b32 d, 2", "u32 u64 u64", lambda a, b: 1 + (a < b)),
    (
        "setp.gt.s32 q, c, 0; setp.le.or.s32 p, a, b, !q; selp.b32 d, 1, 0, p",
        "u32 s32 s32 s32",
        lambda a, b, c: a <= b or c <= 0,
    ),
    ("set.gt.u32.s32", "u32 s32 s32", lambda a, b: -(a > b)),
    ("slct.b32.s32", "u32 u32 u32 s32", lambda a, b, c: a if c >= 0 else b),
    ("cvt.s64.s16", "s64 s16", lambda a: a),
    ("cvt.s32.s8", "s32 u32", lambda a: bytes_of(a, True)[0]),
    ("cvt.s8.s32", "s32 u32", lambda a: bytes_of(a, True)[0]),
    ("cvt.u16.u64", "u16 u64", lambda a: a),
    ("cvt.sat.u8.s32", "u16 s32", lambda a: max(0, min(a, 255))),
    (
        "cvt.pack.sat.u8.s32.b32",
        "u32 s32 s32 u32",
        lambda a, b, c: c << 16 | max(0, min(a, 255)) << 8 | max(0, min(b, 255)),
    ),
    ("mov.b64 d, {a, b}", "u64 u32 u32", lambda a, b: b << 32 | a),
    ("mov.b32 {_, d}, a", "u16 u32", lambda a: a >> 16),
]


def spelt(opcode, count):
    return opcode if " " in opcode else f"{opcode} {', '.join('dabc'[: count + 1])}"


@pytest.mark.parametrize("uniform", [False, True], ids=["lanes", "uniform"])
@pytest.mark.parametrize(("opcode", "types", "reference"), INTEGER_CASES, ids=[case[0] for case in INTEGER_CASES])
def test_integer_instruction(opcode, types, reference, uniform):
    output, *kinds = types.split()
    inputs = [integers(seed, kind)[: 48 if uniform else None] for seed, kind in enumerate(kinds)]
    result = execute(spelt(opcode, len(inputs)), inputs, f"u{int(output[1:]) // 8}", uniform)
    assert result.tolist() == [value % 2 ** int(output[1:]) for value in map(reference, *(x.tolist() for x in inputs))]


def floats(seed, kind, special=True):
    """A mixture of ordinary values, ties for narrower types, arbitrary bits and the special values."""
    rng, dtype = np.random.default_rng(seed), np.dtype(FLOATS[kind])
    with np.errstate(all="ignore"):
        values = (rng.standard_normal(COUNT) * 4.0 ** rng.integers(-3, 4, COUNT)).astype(dtype)
        values[:64] = np.frombuffer(rng.bytes(64 * dtype.itemsize), dtype)
        values[64:128] = rng.integers(-(2**12), 2**12, 64) / 2.0 ** rng.integers(0, 12, 64)
        values[rng.permutation(COUNT)[:20]] = [0.0, -0.0, np.inf, -np.inf, np.nan] * 4
        return values if special else np.where(np.isfinite(values) & (values != 0), values, dtype.type(1))


def rounded(exact, kind, mode):
    """The neighbour of a fraction that `mode` picks."""
    info = ml_dtypes.finfo(FLOATS["f32" if kind == "tf32" else kind])
    digits, size = 10 if kind == "tf32" else info.nmant, abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent - (size < Fraction(2) ** exponent), info.minexp) - digits)
    away = {"rz": False, "rp": exact > 0, "rm": exact < 0, "rna": size % step >= step / 2}
    result = step * (round(size / step) if mode == "rn" else math.ceil(size / step) if away[mode] else size // step)
    if result > Fraction(float(info.max)):
        result = math.inf if away.get(mode, True) else float(info.max)
    return float(result) * (-1 if exact < 0 else 1)


def assert_same(result, expected):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result.astype(np.float64), np.asarray(expected).astype(np.float64))


def wide(array):
    with np.errstate(all="ignore"):
        return array.astype(np.float64)


EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "fma": lambda a, b, c: a * b + c,
}
EXACT |= {"div": lambda a, b: a / b, "rcp": lambda a: 1 / a}


@pytest.mark.parametrize(
    ("name", "mode", "kind"),
    [(name, mode, kind) for name in EXACT for mode in ("rn", "rz", "rm", "rp") for kind in ("f32", "f64")]
    + [(name, "rn", kind) for name in list(EXACT)[:4] for kind in ("f16", "bf16", "f16x2", "bf16x2", "f32x2")],
)
def test_arithmetic_rounds_once(name, mode, kind):
    element, count = kind.removesuffix("x2"), EXACT[name].__code__.co_argcount
    inputs = [floats(seed, element, special=False) for seed in range(count)]
    word = f"u{inputs[0].itemsize * (2 if 'x2' in kind else 1)}"
    result = execute(spelt(f"{name}.{mode}.{kind}", count), [x.view(word) for x in inputs], word).view(FLOATS[element])
    exact = map(EXACT[name], *(map(Fraction, wide(x).tolist()) for x in inputs))
    assert_same(result, [rounded(value, element, mode) for value in exact])


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_directed_roots_enclose_the_true_one(kind):
    values = np.abs(floats(0, kind, special=False))
    below, above = (execute(f"sqrt.{mode}.{kind} d, a", [values], FLOATS[kind]) for mode in ("rz", "rp"))
    assert (np.nextafter(below, np.inf) >= above).all()
    for low, value, high in zip(below.tolist(), values.tolist(), above.tolist(), strict=True):
        assert Fraction(low) ** 2 <= value <= Fraction(high) ** 2


def test_pairs_are_compared_half_by_half():
    a, b = floats(0, "f16"), floats(1, "f16")
    text = "setp.lt.f16x2 p|q, a, b; selp.b32 d, 1, 0, p; @q or.b32 d, d, 65536"
    assert_same(execute(text, [a.view("u4"), b.view("u4")], np.uint32).view(np.uint16), a < b)


def test_conversion_to_and_from_four_bits():
    both = np.random.default_rng(0).integers(-32, 32, (COUNT, 2)).astype(np.float32) / 4
    text = "{.reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, a, b; cvt.rn.f16x2.e2m1x2 d, t;}"
    result = execute(text, [both[:, 1].copy(), both[:, 0].copy()], np.uint32).view(np.float16)
    assert_same(result, both.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).ravel())


@pytest.mark.parametrize(("kind", "dtype"), [("e2m3", ml_dtypes.float6_e2m3fn), ("e3m2", ml_dtypes.float6_e3m2fn)])
def test_conversion_to_and_from_six_bits(kind, dtype):
    both = np.random.default_rng(0).integers(-512, 512, (COUNT, 2)).astype(np.float32) / np.float32([16, 128])
    text = f"{{.reg .b16 t; cvt.rn.satfinite.{kind}x2.f32 t, a, b; cvt.rn.f16x2.{kind}x2 d, t;}}"
    result = execute(text, [both[:, 1].copy(), both[:, 0].copy()], np.uint32).view(np.float16)
    largest = float(ml_dtypes.finfo(dtype).max)
    assert_same(result, both.clip(-largest, largest).astype(dtype).ravel())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("rz", [127, 128, 125, 0, 254, 255, 255, 0]), ("rp.satfinite", [127, 129, 126, 0, 254, 254, 255, 0])],
)
def test_conversion_to_and_from_block_scales(mode, expected):
    values = np.float32([1, 3, 0.3, 0, 3e38, np.inf, np.nan, 2.0**-127])
    codes = execute(f"cvt.{mode}.ue8m0x2.f32 d, a, b", [values[1::2].copy(), values[::2].copy()], np.uint16)
    assert codes.view(np.uint8).tolist() == expected
    widened = execute("cvt.rn.bf16x2.ue8m0x2 d, a", [codes], np.uint32)
    assert_same(widened.view(ml_dtypes.bfloat16), codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))
    assert execute(f"cvt.{mode}.ue8m0x2.bf16x2 d, a", [widened], np.uint16).tolist() == codes.tolist()


def test_a_warp_transposes_and_reduces_floats():
    matrix, values = np.arange(64, dtype=np.uint16).reshape(8, 8), floats(0, "f32")[:32]
    moved = execute("movmatrix.sync.aligned.m8n8.trans.b16 d, a", [matrix.ravel().view("u4")], np.uint32)
    np.testing.assert_array_equal(moved.view(np.uint16).reshape(8, 8), matrix.T)
    assert_same(execute("redux.sync.min.abs.f32 d, a, -1", [values], np.float32), [np.nanmin(np.abs(values))] * 32)


def test_fma_is_not_a_float64_sum_rounded_again():
    a, b, c = (np.full(32, x, np.float32) for x in (1 + 2**-12, 1 + 2**-12, 2**-80))
    assert execute("fma.rn.f32 d, a, b, c", [a, b, c], np.float32)[0] == 1 + 2**-11 + 2**-23
    assert np.float32(wide(a) * b + c)[0] == 1 + 2**-11


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, 0 * x, x)


FLOAT_CASES = [
    ("add.ftz.f32", "f32 f32 f32", lambda a, b: flushed(flushed(a) + flushed(b))),
    ("mul.sat.f32", "f32 f32 f32", lambda a, b: np.nan_to_num(np.clip(a * b, 0, 1))),
    ("fma.rn.relu.f16", "f16 f16 f16 f16", lambda a, b, c: np.maximum(a * b + c, 0)),
    ("sub.f32.bf16", "f32 bf16 f32", np.subtract),
    ("fma.rn.f32.f16", "f32 f16 f16 f32", lambda a, b, c: a * b + c),
    ("sqrt.rn.f32", "f32 f32", np.sqrt),
    ("min.f32", "f32 f32 f32", np.fmin),
    ("max.bf16", "bf16 bf16 bf16", np.fmax),
    ("max.NaN.f32", "f32 f32 f32", np.maximum),
    ("max.f32", "f32 f32 f32 f32", lambda a, b, c: np.fmax(np.fmax(a, b), c)),
    ("neg.f16", "f16 f16", np.negative),
    ("abs.f64", "f64 f64", np.abs),
    ("copysign.f32", "f32 f32 f32", lambda a, b: np.copysign(b, a)),
    ("set.ne.f32.f32", "f32 f32 f32", lambda a, b: (a != b) & ~np.isnan(a) & ~np.isnan(b)),
    ("set.geu.f16.f16", "f16 f16 f16", lambda a, b: (a >= b) | np.isnan(a) | np.isnan(b)),
    ("setp.ltu.f64 p, a, b; selp.f64 d, a, b, p", "f64 f64 f64", lambda a, b: np.where(a >= b, b, a)),
    ("testp.finite.f32 p, a; selp.f32 d, a, 0f40000000, p", "f32 f32", lambda a: np.where(np.isfinite(a), a, 2)),
    ("cvt.rni.f32.f32", "f32 f32", np.rint),
    ("cvt.rmi.f64.f64", "f64 f64", np.floor),
    ("cvt.sat.f32.f32", "f32 f32", lambda a: np.nan_to_num(np.clip(a, 0, 1))),
    ("cvt.f32.bf16", "f32 bf16", np.positive),
    ("cvt.f64.f16", "f64 f16", np.positive),
    ("cvt.rn.relu.satfinite.f16.f32", "f16 f32", lambda a: np.clip(a, 0, 65504)),
]


@pytest.mark.parametrize("uniform", [False, True], ids=["lanes", "uniform"])
@pytest.mark.parametrize(("opcode", "types", "reference"), FLOAT_CASES, ids=[case[0] for case in FLOAT_CASES])
def test_float_instruction_with_special_values(opcode, types, reference, uniform):
    output, *kinds = types.split()
    inputs = [floats(seed, kind)[:: 8 if uniform else 1].copy() for seed, kind in enumerate(kinds)]
    with np.errstate(all="ignore"):
        expected = reference(*map(wide, inputs)).astype(FLOATS[output])
    assert_same(execute(spelt(opcode, len(inputs)), inputs, FLOATS[output], uniform), expected)


def test_minimum_and_maximum_order_the_zeros():
    a, b = np.array([[0.0, -0.0, -0.0, 0.0], [-0.0, 0.0, -0.0, 0.0]], np.float32)
    assert np.signbit(execute("min.f32 d, a, b", [a, b], np.float32)).tolist() == [True, True, True, False]
    assert np.signbit(execute("max.f32 d, a, b", [a, b], np.float32)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    "types",
    ["f16.f32", "bf16.f32", "f32.f64", "f16.f64", "bf16.f64", "bf16.f16", "f32.s32", "f32.u64", "f64.s64", "f16.u16"],
)
def test_conversion_to_float(types, mode):
    output, kind = types.split(".")
    values = floats(0, kind, special=False) if kind in FLOATS else integers(0, kind)
    exact = map(Fraction, (wide(values) if kind in FLOATS else values).tolist())
    assert_same(
        execute(f"cvt.{mode}.{types} d, a", [values], FLOATS[output]), [rounded(x, output, mode) for x in exact]
    )


@pytest.mark.parametrize("mode", ["rna", "rn", "rz"])
def test_conversion_to_tf32(mode):
    values = floats(0, "f32", special=False).clip(-1e38, 1e38)
    expected = [rounded(Fraction(x), "tf32", mode) for x in values.tolist()]
    assert_same(execute(f"cvt.{mode}.tf32.f32 d, a", [values], np.float32), expected)


@pytest.mark.parametrize("kind", ["f16", "bf16", "e4m3", "e5m2"])
def test_conversion_to_a_pair_puts_the_first_operand_on_top(kind):
    dtype, both = np.dtype(FLOATS[kind]), np.stack([floats(0, "f32"), floats(1, "f32")], axis=1)
    limit = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
    opcode = f"cvt.rn{'.satfinite' * (dtype.itemsize == 1)}.{kind}x2.f32 d, a, b"
    result = execute(opcode, [both[:, 1].copy(), both[:, 0].copy()], f"u{2 * dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        assert_same(result, both.clip(-limit, limit).astype(dtype).ravel())


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_every_fp8_code_widens(kind):
    codes = np.arange(256, dtype=np.uint8)
    result = execute(f"cvt.rn.f16x2.{kind}x2 d, a", [codes.view(np.uint16)], np.uint32)
    assert_same(result.view(np.float16), codes.view(FLOATS[kind]))


@pytest.mark.parametrize(
    ("mode", "whole"), [("rni", round), ("rzi", math.trunc), ("rmi", math.floor), ("rpi", math.ceil)]
)
@pytest.mark.parametrize(
    ("types", "dtype"), [("s32.f32", "i4"), ("u16.f16", "u2"), ("s64.f64", "i8"), ("u64.f32", "u8")]
)
def test_conversion_to_integer_saturates(types, dtype, mode, whole):
    values, limits = floats(0, types[4:]), np.iinfo(dtype)
    numbers = ~np.isnan(values)
    expected = [max(limits.min, min(whole(x), limits.max)) for x in wide(values[numbers]).clip(-1e30, 1e30).tolist()]
    result = execute(f"cvt.{mode}.{types} d, a", [values], dtype)
    assert result[numbers].tolist() == expected
    assert set(result[~numbers].view(f"u{limits.bits // 8}").tolist()) == {2**63 if limits.bits == 64 else 0}
