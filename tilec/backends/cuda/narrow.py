"""Arithmetic in float16 and bfloat16, on one element or on the two that share a register.

Each instruction rounds once. So does the long way, through float32: that has more than twice the digits, so its own
rounding of a sum or a product never changes the next.
"""

from __future__ import annotations

import functools

from tilec import dtypes as t
from tilec.backends.calls import Helper, helper
from tilec.backends.cuda.types import C_TYPES, NARROW_FLOATS
from tilec.hardware.mma import PTX_TYPES
from tilec.ir.exact import EXACT
from tilec.ir.expr import ARITY, Const, Expr, Op, cast, const, is_op, op, select

HALVES = (t.float16, t.bfloat16)
_OPCODES = {
    "add": "add", "sub": "sub", "mul": "mul", "min": "min", "max": "max", "neg": "neg", "abs": "abs",
    "ieee_add": "add", "ieee_sub": "sub", "ieee_mul": "mul", "ieee_fma": "fma",
}  # fmt: skip
_ROUNDED = ("add", "sub", "mul", "fma")
_UNROUNDED = ("min", "max", "neg", "abs")
# Before sm_90, bfloat16 has only the fused instruction: its operands, and the bits of the constant k among them.
_AS_FMA = {"add": ("%1, k, %2", 0x3F80), "sub": ("%2, k, %1", 0xBF80), "mul": ("%1, %2, k", 0x8000)}

JOIN = helper("""
    template <class Half> DEVICE unsigned join(Half first, Half second) {
      unsigned pair;
      asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(first.bits), "h"(second.bits));
      return pair;
    }
""")
# ptxas makes this a part of the instruction that uses it, where a shift would be one of its own.
SECOND = helper("""
    template <class Half> DEVICE Half second(unsigned pair) {
      Half y;
      asm("{ .reg .b16 first; mov.b32 {first, %0}, %1; }" : "=h"(y.bits) : "r"(pair));
      return y;
    }
""")


def has_instruction(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.dtype in HALVES and expr.name in _OPCODES and expr.mode in ("", "rn", EXACT)


@functools.cache
def instruction(name: str, dtype: t.DType, is_pair: bool) -> Helper:
    """A pair is passed as an unsigned, with the first element in the low half."""
    opcode, operands = _OPCODES[name], "abc"[: ARITY[name]]
    kind = PTX_TYPES[dtype] + ("x2" if is_pair else "")
    c_type, constraint, field = ("unsigned", "r", "") if is_pair else (C_TYPES[dtype], "h", ".bits")
    inputs = ", ".join(f'"{constraint}"({x}{field})' for x in operands)

    def assembly(text: str) -> str:
        return f'  asm("{text}" : "={constraint}"(y{field}) : {inputs});\n'

    slots = ", ".join(f"%{n}" for n in range(len(operands) + 1))
    body = assembly(f"{opcode}{'.rn' if opcode in _ROUNDED else ''}.{kind} {slots};")
    if dtype is t.bfloat16 and opcode in _AS_FMA:
        order, bits = _AS_FMA[opcode]
        word, constant = ("b32", bits << 16 | bits) if is_pair else ("b16", bits)
        fused = assembly(f"{{ .reg .{word} k; mov.{word} k, {constant:#x}; fma.rn.{kind} %0, {order}; }}")
        body = f"#if __CUDA_ARCH__ >= 900\n{body}#else\n{fused}#endif\n"
    parameters = ", ".join(f"{c_type} {x}" for x in operands)
    source = f"DEVICE {c_type} {opcode}_{kind}({parameters}) {{\n  {c_type} y;\n{body}  return y;\n}}"
    return helper(source, *([] if is_pair else [NARROW_FLOATS[dtype]]))


@functools.cache
def pair_conversion(source: t.DType, target: t.DType) -> Helper:
    """From two float32, or between pairs of float16 and of 8-bit floats. The 8-bit ones need sm_89."""
    to = PTX_TYPES[target] + "x2"
    rounding = "rn.satfinite" if target.bits == 8 else "rn"
    result, constraint = ("unsigned", "r") if target.bits == 16 else ("unsigned short", "h")
    if source is t.float32:
        name, parameters = f"floats_to_{to}", "float first, float second"
        text, inputs = f"cvt.{rounding}.{to}.f32 %0, %1, %2;", '"f"(second), "f"(first)'
    else:
        origin = PTX_TYPES[source] + "x2"
        name, parameters = f"{origin}_to_{to}", "unsigned x" if source.bits == 16 else "unsigned short x"
        text = f"cvt.{rounding}.{to}.{origin} %0, %1;"
        inputs = '"r"(x)' if source.bits == 16 else '"h"(x)'
    body = f'  {result} y;\n  asm("{text}" : "={constraint}"(y) : {inputs});\n  return y;\n'
    return helper(f"DEVICE {result} {name}({parameters}) {{\n{body}}}")


def narrowed(expr: Expr) -> Expr:
    """A conversion from float32 without its detour through that type, where the result is the same.

    >>> from tilec.ir.expr import Var
    >>> x, y = (cast(Var(name, t.float16), t.float32) for name in "xy")
    >>> narrowed(cast(x * y, t.float16)), narrowed(cast(x * y + x, t.float16))
    (mul(x, y), float16(add(mul(float32(x), float32(y)), float32(x))))
    """
    if not (isinstance(expr, Op) and expr.name == "cast" and expr.dtype in NARROW_FLOATS and not expr.mode):
        return expr
    (wide,), dtype = expr.args, expr.dtype
    if wide.dtype is not t.float32 or not isinstance(wide, Op):
        return expr
    if wide.name == "cast" and fits(wide.args[0], t.float32) and wide.args[0].dtype is not dtype:
        return cast(wide.args[0], dtype)
    if dtype not in HALVES:
        return expr
    if wide.name in ("add", "sub", "mul"):
        operands = [operand for arg in wide.args if (operand := _exactly(arg, dtype)) is not None]
        return op(wide.name, *operands) if len(operands) == 2 else expr
    return _exactly(wide, dtype) or expr


def fits(value: Expr, dtype: t.DType) -> bool:
    """Whether `dtype`, which has 16 bits or more, surely holds the value without rounding."""
    if value.dtype.is_float:
        return value.dtype is dtype or value.dtype.bits < dtype.bits
    return max(-value.lo, value.hi) <= 2 << dtype.mantissa


def _exactly(wide: Expr, dtype: t.DType) -> Expr | None:
    """A float32 as a `dtype`, if that loses nothing."""
    if isinstance(wide, Const):
        narrow = const(wide.value, dtype)
        return narrow if narrow.value == wide.value else None
    if is_op(wide, "cast"):
        return cast(wide.args[0], dtype) if fits(wide.args[0], dtype) else None
    if not isinstance(wide, Op) or wide.name not in (*_UNROUNDED, "select"):
        return None
    values = wide.args[1:] if wide.name == "select" else wide.args
    operands = [operand for value in values if (operand := _exactly(value, dtype)) is not None]
    if len(operands) < len(values):
        return None
    return select(wide.args[0], *operands) if wide.name == "select" else op(wide.name, *operands)
