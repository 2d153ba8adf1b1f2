"""The device function behind each scalar operation that C++ has no operator for."""

from __future__ import annotations

import functools

from tilec import dtypes as t
from tilec.backends.calls import Helper, helper
from tilec.backends.cuda.conversions import PTX_ROUNDING
from tilec.ir.expr import Expr, Op, cast, const, op, reinterpret

_C_NAMES = {"abs": "fabs", "min": "fmin", "max": "fmax", "round_away": "round"}
_FAST = {"exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan"}  # nvcc has an intrinsic for each
_APPROXIMATIONS = {
    "exp2": "ex2.approx.ftz.f32", "log2": "lg2.approx.ftz.f32", "rcp": "rcp.approx.ftz.f32",
    "sqrt": "sqrt.approx.ftz.f32", "rsqrt": "rsqrt.approx.ftz.f32", "tanh": "tanh.approx.f32",
}  # fmt: skip
_FLOOR_DIVISION = {
    "floordiv": helper(
        "template <class T> DEVICE T floor_div(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }"
    ),
    "floormod": helper(
        "template <class T> DEVICE T floor_mod(T a, T b) { return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0); }"
    ),
}
BIT_CAST = helper("""
    template <class To, class From> DEVICE To bit_cast(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
""")


def as_call(node: Op) -> Expr:
    """For operands of 32 or 64 bits."""
    return _float_call(node) if node.args[0].dtype.is_float else _integer_call(node)


def _float_call(node: Op) -> Expr:
    name, args, dtype = node.name, node.args, node.dtype
    x, is_double = args[0], args[0].dtype is t.float64
    if name in ("isnan", "isinf", "isfinite"):
        return Helper(name)(x, dtype=dtype)
    if name == "floordiv":
        return op("floor", op("div", *args))
    if name == "floormod":
        return x - op("floordiv", *args) * args[1]
    if name in ("truncdiv", "truncmod"):
        return op("trunc", op("div", *args)) if name == "truncdiv" else op("fmod", *args)
    if name == "sigmoid":
        return op("div", 1, 1 + op("exp", -x))
    if name.startswith("fast_"):
        plain = name.removeprefix("fast_")
        if is_double:
            return op("div", 1, x) if plain == "rcp" else op(plain, x)
        if plain == "sigmoid":
            return op("fast_rcp", 1 + op("fast_exp", -x))
        return (Helper(f"__{plain}f") if plain in _FAST else approximation(plain))(x, dtype=dtype)
    if name == "ieee_rsqrt":
        return op("rsqrt", x) if is_double else Helper("__frsqrt_rn")(x, dtype=dtype)
    if name.startswith("ieee_"):
        plain = name.removeprefix("ieee_")
        return _rounded_once(plain, node.mode or "rn", len(args), is_double)(*args, dtype=dtype)
    return Helper(_C_NAMES.get(name, name) + ("" if is_double else "f"))(*args, dtype=dtype)


@functools.cache
def approximation(name: str) -> Helper:
    return helper(
        f'DEVICE float approximate_{name}(float x) {{ asm("{_APPROXIMATIONS[name]} %0, %0;" : "+f"(x)); return x; }}'
    )


@functools.cache
def _rounded_once(name: str, mode: str, arity: int, is_double: bool) -> Helper:
    """In PTX, since fast math makes nvcc's own float32 intrinsics flush subnormal numbers to zero."""
    if is_double:
        return Helper(f"__{name if name == 'fma' else 'd' + name}_{mode}")
    parameters = ", ".join(f"float {x}" for x in "abc"[:arity])
    instruction = f"{name}.{PTX_ROUNDING[mode]}.f32 " + ", ".join(f"%{n}" for n in range(arity + 1))
    inputs = ", ".join(f'"f"({x})' for x in "abc"[:arity])
    body = f'float y; asm("{instruction};" : "=f"(y) : {inputs}); return y;'
    return helper(f"DEVICE float ieee_{name}_{mode}({parameters}) {{ {body} }}")


def _integer_call(node: Op) -> Expr:
    name, args, dtype = node.name, node.args, node.dtype
    wide = "ll" if dtype.bits == 64 else ""
    if name in _FLOOR_DIVISION:
        return _FLOOR_DIVISION[name](*args, dtype=dtype)
    if name == "abs":
        return args[0] if dtype.kind == "uint" else Helper(f"{wide}abs")(*args, dtype=dtype)
    if name in ("popcount", "clz", "ffs"):
        return cast(Helper(f"__{name[:4]}{wide}")(*args), dtype)
    if name == "fns":
        return reinterpret(Helper("__fns")(*args, dtype=t.uint32), dtype)
    if name == "pow":
        return cast(op("nearbyint", op("pow", *(cast(arg, t.float64) for arg in args))), dtype)
    if name in ("isnan", "isinf", "isfinite"):
        return const(name == "isfinite", t.bool_)
    return Helper("__dp4a" if name == "dp4a" else name)(*args, dtype=dtype)
