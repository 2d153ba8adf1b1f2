"""Conversions between element types, each with a single rounding."""

from __future__ import annotations

import functools

from tilec import dtypes as t
from tilec.backends.calls import Helper, helper
from tilec.backends.cuda.types import C_TYPES, NARROW_FLOATS
from tilec.hardware.mma import PTX_TYPES
from tilec.ir.expr import Expr, cast, op

PTX_ROUNDING = {"": "rn", "rn": "rn", "rz": "rz", "ru": "rp", "rd": "rm"}
_TO_INTEGER = {"rn": "nearbyint", "ru": "ceil", "rd": "floor"}
_CUDA_NAMES = {
    t.int32: "int",
    t.uint32: "uint",
    t.int64: "ll",
    t.uint64: "ull",
    t.float64: "double",
    t.float32: "float",
}

_FROM_FLOAT16 = helper(
    "DEVICE float float16_to_float(float16 x) "
    '{ float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }',
    NARROW_FLOATS[t.float16],
)
_WIDEN = {
    t.float16: _FROM_FLOAT16,
    t.bfloat16: helper(
        "DEVICE float bfloat16_to_float(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }",
        NARROW_FLOATS[t.bfloat16],
    ),
    t.float8_e5m2: helper(
        "DEVICE float e5m2_to_float(float8_e5m2 x) { return float16_to_float({(unsigned short)(x.bits << 8)}); }",
        NARROW_FLOATS[t.float8_e5m2],
        _FROM_FLOAT16,
    ),
    t.float8_e4m3fn: helper(
        """
        DEVICE float e4m3_to_float(float8_e4m3 x) {
        #if __CUDA_ARCH__ >= 890
          unsigned pair;
          asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)x.bits));
          return float16_to_float({(unsigned short)pair});
        #else
          const int magnitude = x.bits & 0x7f;
          const int bits = magnitude == 0x7f ? 0x7fff : (x.bits & 0x80) << 8 | magnitude << 7;
          return float16_to_float({(unsigned short)bits}) * 256.0f;
        #endif
        }
        """,
        NARROW_FLOATS[t.float8_e4m3fn],
        _FROM_FLOAT16,
    ),
}
_SOFT_FP8 = helper("""
    template <int MANTISSA, int BIAS> DEVICE unsigned char round_to_fp8(float x, float largest) {
      if (x != x) return 0x7f;
      const float magnitude = fminf(fabsf(x), largest);
      const unsigned bits = __float_as_uint(magnitude), sign = __float_as_uint(x) >> 31 << 7, cut = 23 - MANTISSA;
      if (bits >> 23 < 128 - BIAS) return sign | __float2int_rn(magnitude * (1 << (BIAS - 1 + MANTISSA)));
      return sign | (((bits + (1 << (cut - 1)) - 1 + (bits >> cut & 1)) >> cut) - ((127 - BIAS) << MANTISSA));
    }
""")


@functools.cache
def _rounded_to_odd(source: t.DType) -> Helper:
    return helper(f"""
        // Keeps a trace of what float32 drops, so that rounding the result again is rounding once.
        DEVICE float {_CUDA_NAMES[source]}_to_odd_float({C_TYPES[source]} x) {{
          const float cut = __{_CUDA_NAMES[source]}2float_rz(x);
          return __uint_as_float(__float_as_uint(cut) | (({C_TYPES[source]})cut != x));
        }}""")


@functools.cache
def pair_converter(dtype: t.DType) -> Helper | None:
    """Rounds two floats into neighbouring elements."""
    if dtype not in NARROW_FLOATS:
        return None
    name = PTX_TYPES[dtype]
    head = f"DEVICE void store_{name}_pair(void* to, float first, float second) {{\n"
    if dtype.bits == 16:
        return helper(
            head + f'  asm("cvt.rn.{name}x2.f32 %0, %1, %2;" : "=r"(*(unsigned*)to) : "f"(second), "f"(first));\n}}'
        )
    soft = f"round_to_fp8<{dtype.mantissa}, {(1 << 6 - dtype.mantissa) - 1}>"
    return helper(
        head + "#if __CUDA_ARCH__ >= 890\n"
        f'  asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %2;" : "=h"(*(unsigned short*)to) : "f"(second), "f"(first));\n'
        "#else\n"
        f"  *(unsigned short*)to = {soft}(first, {dtype.highest}f) | {soft}(second, {dtype.highest}f) << 8;\n"
        "#endif\n}",
        _SOFT_FP8,
    )


@functools.cache
def _narrow(dtype: t.DType, rounding: str) -> Helper | None:
    name, c_type, pair = PTX_TYPES[dtype], C_TYPES[dtype], pair_converter(dtype)
    head = f"DEVICE {c_type} float_to_{name}{'' if rounding == 'rn' else '_' + rounding}(float x)"
    if dtype.bits == 8 and rounding == "rn" and pair:
        body = f"unsigned short pair; {pair.name}(&pair, x, 0.0f); return {{(unsigned char)pair}};"
        return helper(f"{head} {{ {body} }}", NARROW_FLOATS[dtype], pair)
    if dtype is t.float16 or (dtype is t.bfloat16 and rounding in ("rn", "rz")):
        body = f'{c_type} y; asm("cvt.{rounding}.{name}.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y;'
        return helper(f"{head} {{ {body} }}", NARROW_FLOATS[dtype])
    if dtype is t.bfloat16:
        away = f"x {'>' if rounding == 'rp' else '<'} 0 && (bits & 0xffff)"
        rounded = f"(unsigned short)(x != x ? 0x7fff : (bits >> 16) + ({away}))"
        body = f"const unsigned bits = __float_as_uint(x); return {{{rounded}}};"
        return helper(f"{head} {{ {body} }}", NARROW_FLOATS[dtype])
    return None


def spelled_out(value: Expr, dtype: t.DType, mode: str) -> Expr | None:
    """The conversion in simpler steps, or None if a C++ cast does it. Raises ValueError if nothing does."""
    source, dtype = value.dtype.storage, dtype.storage
    if source in NARROW_FLOATS:
        return cast(_WIDEN[source](value, dtype=t.float32), dtype, mode)
    if dtype in NARROW_FLOATS:
        is_exact = source is t.float32 or (not source.is_float and max(-value.lo, value.hi) <= 1 << 24)
        wide = cast(value, t.float32) if is_exact else _rounded_to_odd(source)(value, dtype=t.float32)
        if mode not in PTX_ROUNDING or (narrow := _narrow(dtype, PTX_ROUNDING[mode])) is None:
            raise ValueError(f'the hardware does not round to {dtype} in mode "{mode}"')
        return narrow(wide, dtype=dtype)
    if source.is_float and not dtype.is_float and mode in _TO_INTEGER:
        return cast(op(_TO_INTEGER[mode], value), dtype)
    if source.is_float and dtype.is_integer and dtype.bits < 32:
        return cast(cast(value, t.int32), dtype)
    may_round = (
        source.bits >= 32
        and dtype.is_float
        and source is not dtype
        and (dtype is t.float32 or (source.bits, source.is_float) == (64, False))
    )
    if may_round and mode in ("rz", "ru", "rd"):
        return Helper(f"__{_CUDA_NAMES[source]}2{_CUDA_NAMES[dtype]}_{mode}")(value, dtype=dtype)
    return None
