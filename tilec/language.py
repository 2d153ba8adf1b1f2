"""The tile language: `import tilec.language as T`."""

# ruff: noqa: F403
import typing as _typing

from tilec import dtypes as _dtypes
from tilec.frontend import refused as _refused
from tilec.frontend import texts as _texts
from tilec.frontend.annotate import *
from tilec.frontend.asynchronous import *
from tilec.frontend.atomics import *
from tilec.frontend.barriers import *
from tilec.frontend.block_scales import *
from tilec.frontend.collectives import *
from tilec.frontend.control import *
from tilec.frontend.copies import *
from tilec.frontend.element_types import dtype as dtype
from tilec.frontend.external import *
from tilec.frontend.function import *
from tilec.frontend.functions import *
from tilec.frontend.gemm import *
from tilec.frontend.kernel import *
from tilec.frontend.loops import *
from tilec.frontend.memory import *
from tilec.frontend.parameters import *
from tilec.frontend.persistent import *
from tilec.frontend.random import *
from tilec.frontend.raw_instructions import *
from tilec.frontend.reducers import *
from tilec.frontend.reductions import *
from tilec.frontend.scalar import Scalar as _Scalar
from tilec.frontend.sparse import *
from tilec.frontend.tensor_maps import *
from tilec.frontend.tensor_memory import *
from tilec.frontend.tvm_spellings import *
from tilec.frontend.vector_values import vector_type as _vector_type
from tilec.frontend.vectors import *

PrimExpr = _Scalar

_texts.watch_importers(__name__, "tilec")

bool = _dtypes.bool_
int8, int16, int32, int64 = _dtypes.int8, _dtypes.int16, _dtypes.int32, _dtypes.int64
uint8, uint16, uint32, uint64 = _dtypes.uint8, _dtypes.uint16, _dtypes.uint32, _dtypes.uint64
float8_e4m3fn, float8_e5m2 = _dtypes.float8_e4m3fn, _dtypes.float8_e5m2
float16, bfloat16, tfloat32 = _dtypes.float16, _dtypes.bfloat16, _dtypes.tfloat32
float32, float64 = _dtypes.float32, _dtypes.float64
float4_e2m1fn, float4_e2m1fnx2, float8_e8m0fnu = _dtypes.float4_e2m1fn, _dtypes.float4_e2m1fnx2, _dtypes.float8_e8m0fnu
int4, uint4 = _dtypes.int4, _dtypes.uint4
short, int, long, uint = int16, int32, int64, uint32
float8_e4m3, half, float, double = float8_e4m3fn, float16, float32, float64

__all__ = [name for name in dir() if not name.startswith("_") or (name.startswith("__") and not name.endswith("__"))]


def __getattr__(name: str) -> _typing.Any:
    unmangled = name[name.rfind("__") :]  # inside `class C`, Python turns T.__exp into T._C__exp
    if name.startswith("_") and unmangled in __all__:
        return globals()[unmangled]
    return _vector_type(name) or _refused.missing(name, __all__)
