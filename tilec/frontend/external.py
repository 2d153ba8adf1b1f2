"""What reaches outside the program: printing, and calls of the user's CUDA functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from tilec.dtypes import float32, float64, int32
from tilec.frontend.barriers import named_barrier_arrive
from tilec.frontend.buffers import Address, Slice, Tile, as_slice
from tilec.frontend.builder import current
from tilec.frontend.collectives import sync_threads
from tilec.frontend.copies import box_extents, copy
from tilec.frontend.diagnostics import error, here, named, operation
from tilec.frontend.element_types import PointerType, as_dtype
from tilec.frontend.half_intrinsics import as_operation
from tilec.frontend.loops import nest
from tilec.frontend.scalar import Scalar, convert, is_scalar, static_int, to_expr, unify
from tilec.ir import stmt
from tilec.ir.expr import Expr, Var, cast, eq
from tilec.ir.stmt import Extern, Print

__all__ = [
    "acosh", "asinh", "atanh", "call_extern", "call_pure_extern", "hypot", "import_source", "ldexp", "nextafter",
    "print",
]  # fmt: skip

_FUNCTION_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*(<[\w, ]+>)?", re.ASCII)
# Functions of TileLang's headers that are barriers of the language.
_BARRIERS: dict[str, Callable[..., None]] = {
    "tl::__sync_thread_partial": sync_threads,
    "tl::__named_barrier_arrive": named_barrier_arrive,
}


def _listed(values: tuple[Expr, ...]) -> list[str | Expr]:
    return [part for value in values for part in (", ", value)][1:]


@operation
def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar from every thread, or a buffer once a block, from the first lane of the given warp."""
    builder, loc = current(), here()
    draft = builder.kernel("T.print")
    if isinstance(obj, str):
        obj, msg = None, f"{obj} {msg}".rstrip()
    heading: list[str | Expr] = [(f"{msg} " if msg else "") + "block (", *_listed(draft.block), ")"]
    if obj is None or is_scalar(obj):
        value: list[str | Expr] = [] if obj is None else [": ", to_expr(obj)]
        builder.emit(Print((*heading, " thread ", draft.thread, *value), loc=loc))
        return
    box = as_slice(obj, "what T.print shows")
    if builder.in_parallel:
        raise error("a whole buffer cannot be printed inside T.Parallel", "Print one element, or print after the loop.")
    printer = 128 * static_int(warp_group_id, "warp_group_id", least=0) + 32 * static_int(warp_id, "warp_id", least=0)
    if printer >= draft.threads:
        raise error(f"thread {printer} is to print, but the kernel has {draft.threads} threads")
    if box.source.scope in ("fragment", "tmem"):  # no one thread holds it all
        staged = builder.allocate(box.source.name, box.source.extents, box.dtype, "shared")
        copy(Tile(box.source), Tile(staged))
        box = Slice(staged, box.start, box.extents, box.is_sliced)
    extents = box_extents(box)
    at = [Var.counter("i", extent) for extent in extents]
    element = box.at(at)
    line = Print((*heading, f": {box.source.name}[", *_listed(element.args), "] = ", element), loc=loc)
    builder.emit(*stmt.guarded(eq(draft.thread, printer), nest(at, extents, [line], loc, "serial"), loc))


@operation
def import_source(source: str) -> None:
    """Adds self-contained CUDA, such as device functions, ahead of the kernel.

    It may use `half`, `half2`, `__nv_bfloat16` and the fp8 types, and TileLang's `half_t`, `bfloat16_t`, `TL_DEVICE`
    and `__pack_half2`. It then receives values and pointers of those types, as a template does, and takes about a
    second longer to build. A function with fences, atomics or volatile accesses counts as an acquire and a release.
    """
    if not isinstance(source, str):
        raise error(f"T.import_source takes the text of CUDA source, not {source!r}")
    builder = current()
    (builder.prelude if builder.draft is None else builder.draft.prelude).append(source)


def _argument(value: Any) -> Expr:
    if isinstance(value, Tile | Slice):
        raise error(f"`{value!r}` must be passed as a pointer", 'Use T.access_ptr(element, "r"), or "w" or "rw".')
    if isinstance(value, Address) and value.place.buffer.scope == "fragment":
        raise error(
            f"the fragment `{value.place.buffer}` lies in registers, and has no address", "Use a T.alloc_local."
        )
    if isinstance(value, Address) and value.place.buffer in current().kernel().padded_tiles:
        problem = f"the rows of `{value.place.buffer}` have a run-time length, and gaps between them"
        raise error(problem, "For an external function, allocate it with one dimension.")
    return value.expr if isinstance(value, Address) else to_expr(value)


@operation
def call_extern(*args: Any, dtype: Any = None) -> Scalar | None:
    """`call_extern(dtype, name, *args)` calls a device function. The result's type may be a keyword instead.

    The function may touch only the memory that its pointer arguments say it does.
    """
    if dtype is None and args:
        dtype, args = args[0], args[1:]
    func_name, args = (args or (None,))[0], args[1:]
    if not isinstance(func_name, str) or not _FUNCTION_NAME.fullmatch(func_name):
        raise error(f"{func_name!r} is not the name of a function", "The result's type comes first, then the name.")
    if func_name in _BARRIERS:
        _BARRIERS[func_name](*args)
        return None
    if func_name.startswith(("tl::", "cute::", "cutlass::")):
        raise error(f"`{func_name}` needs headers that tilec does not have", "Give its source with T.import_source.")
    is_void = dtype in (None, "", "void", "handle") or isinstance(dtype, PointerType)
    builder, arguments = current(), tuple(map(_argument, args))
    is_imported = any(func_name in text for text in (builder.draft or builder).prelude)
    if not is_void and not is_imported and (value := as_operation(func_name, arguments)) is not None:
        return Scalar(convert(value, as_dtype(dtype)))
    result = None if is_void else builder.result("result", as_dtype(dtype))
    builder.emit(Extern(func_name, arguments, result, loc=here()))
    return None if result is None else Scalar(result)


call_pure_extern = call_extern


def _call_library(name: str, floats: Sequence[Any], *others: Expr) -> Scalar:
    """Calls a function of CUDA's math library, in float32 unless the operands are float64."""
    values = unify(*floats)
    dtype = values[0].dtype if values[0].dtype.is_float else float32
    wide = float64 if dtype is float64 else float32
    result = call_extern(wide, name if wide is float64 else f"{name}f", *(cast(x, wide) for x in values), *others)
    return Scalar(convert(result, dtype))


def _library(name: str, function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return named(name, function, f"`{name}` of CUDA's math library. The interpreter cannot run it.")


acosh = _library("acosh", lambda x: _call_library("acosh", [x]))
asinh = _library("asinh", lambda x: _call_library("asinh", [x]))
atanh = _library("atanh", lambda x: _call_library("atanh", [x]))
hypot = _library("hypot", lambda x1, x2: _call_library("hypot", [x1, x2]))
ldexp = _library("ldexp", lambda x1, x2: _call_library("ldexp", [x1], convert(x2, int32)))


@operation
def nextafter(x1: Any, x2: Any) -> Scalar:
    """The float32 or float64 next to `x1`, towards `x2`. The interpreter cannot run it."""
    if (dtype := unify(x1, x2)[0].dtype) not in (float32, float64):
        raise error(f"T.nextafter needs float32 or float64, not {dtype}", "Step the bits that T.reinterpret gives.")
    return _call_library("nextafter", [x1, x2])
