"""Lets imported source and CUDA's own intrinsics meet the kernel's narrow floats.

The kernel keeps these as plain structs, since CUDA's headers double the time of a build. A file gets the headers only
if a call or imported source needs them. Its calls then pass CUDA's types, such as `__half` and `__nv_bfloat16*`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from tilec import dtypes as t
from tilec.backends.calls import Helper, helper
from tilec.backends.cuda.functions import BIT_CAST
from tilec.backends.cuda.types import C_TYPES, NARROW_FLOATS
from tilec.ir.expr import is_op
from tilec.ir.program import Kernel
from tilec.ir.stmt import Extern, walk

CUDA_TYPES = {
    t.float16: "__half", t.bfloat16: "__nv_bfloat16", t.float8_e4m3fn: "__nv_fp8_e4m3", t.float8_e5m2: "__nv_fp8_e5m2",
}  # fmt: skip
_HALF_HEADERS = Helper("cuda_bf16.h", "#include <cuda_fp16.h>\n#include <cuda_bf16.h>")
_FP8_HEADER = Helper("cuda_fp8.h", "#include <cuda_fp8.h>", (_HALF_HEADERS,))
_HALF_WORDS = re.compile(r"\b(half2?\b|half_t\b|bfloat16_t\b|nv_bfloat16|__\w*(half|bfloat16))")
_FP8_WORDS = re.compile(r"\b(__nv_\w*fp8|fp8_e[45]_t\b)")
_COMMENTS_AND_STRINGS = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"', re.DOTALL)

# The names that source written for TileLang expects to find.
_EXPECTED = (
    Helper("TL_DEVICE", "#define TL_DEVICE __device__ __forceinline__"),
    Helper("TL_DEVICE_NOINLINE", "#define TL_DEVICE_NOINLINE __device__ __noinline__"),
    Helper("uchar", "using uchar = unsigned char;"),
    Helper("half_t", "using half_t = __half;", (_HALF_HEADERS,)),
    Helper("bfloat16_t", "using bfloat16_t = __nv_bfloat16;", (_HALF_HEADERS,)),
    Helper("fp8_e4_t", "using fp8_e4_t = __nv_fp8_e4m3;", (_FP8_HEADER,)),
    Helper("fp8_e5_t", "using fp8_e5_t = __nv_fp8_e5m2;", (_FP8_HEADER,)),
    *(Helper(f"uint{bits}_t", f"using uint{bits}_t = __UINT{bits}_TYPE__;") for bits in (8, 16, 32, 64)),
    *(
        helper(
            f"""
            template <class T> DEVICE unsigned {name}(T low, T high) {{
              return (unsigned)bit_cast<unsigned short>(high) << 16 | bit_cast<unsigned short>(low);
            }}""",
            BIT_CAST,
        )
        for name in ("__pack_half2", "__pack_nv_bfloat162")
    ),
)


class Imported:
    """What a kernel's imported source and external calls need."""

    def __init__(self, kernel: Kernel) -> None:
        calls = [stmt for stmt in walk(kernel.body) if isinstance(stmt, Extern)]
        self._source = _COMMENTS_AND_STRINGS.sub(" ", "\n".join(kernel.prelude))
        self._text = " ".join([self._source, *(call.name for call in calls)])
        intrinsics = [call for call in calls if not self._mentions(call.name.partition("<")[0].rpartition("::")[2])]
        passed = {dtype for call in calls for dtype in _narrow_types(call)}
        names_cuda_types = any(not self._defines(found[0]) for found in _HALF_WORDS.finditer(self._text))
        self._has_fp8 = bool(_FP8_WORDS.search(self._text))
        # A template may compute with what it is given, which the plain structs do not allow.
        takes_any_type = bool(passed) and (self._mentions("template") or any(map(_narrow_types, intrinsics)))
        self._has_headers = names_cuda_types or self._has_fp8 or takes_any_type
        own_types = {dtype for dtype in passed if self._mentions(C_TYPES[dtype])}
        self.converted = passed - own_types if self._has_headers else set()

    def _mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self._source))

    def _defines(self, name: str) -> bool:
        as_type = rf"(struct|class|using|define)\s+{name}\b|typedef\b[^;]*\b{name}\s*;"
        as_function_or_variable = rf"\b(?!return\b)\w+\s+{name}\s*(\([^()]*\)\s*\{{|=)"
        return bool(re.search(f"{as_type}|{as_function_or_variable}", self._source))

    def helpers(self) -> Iterator[Helper]:
        if self._has_headers:
            has_fp8 = self._has_fp8 or any(dtype.bits == 8 for dtype in self.converted)
            yield _FP8_HEADER if has_fp8 else _HALF_HEADERS
        yield from (
            struct
            for struct in NARROW_FLOATS.values()
            if self._mentions(struct.name) and not self._defines(struct.name)
        )
        for expected in _EXPECTED if self._text else ():
            if re.search(rf"\b{expected.name}\b", self._text) and not self._defines(expected.name):
                yield expected


def _narrow_types(call: Extern) -> set[t.DType]:
    """Those of the values that it passes or gets, and of the elements that it points to."""
    values = [arg.args[0] if is_op(arg, "address") else arg for arg in call.args]
    return {value.dtype for value in (*values, call.result) if value is not None and value.dtype in CUDA_TYPES}
