"""Atomics: one instruction where the target has it, and otherwise a loop around compare-and-swap."""

from __future__ import annotations

import functools

from tilec import dtypes as t
from tilec.backends import library
from tilec.backends.addresses import is_inside
from tilec.backends.calls import Helper, helper, pointer, run
from tilec.backends.cuda.types import C_TYPES
from tilec.hardware.mma import PTX_TYPES
from tilec.hardware.targets import Feature, Target
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, Var, eq, op, reinterpret
from tilec.ir.stmt import Atomic, Block, Forever, Jump, Let, Stmt, guarded, store
from tilec.selection.atomics import atomic_width

_WORDS = (t.int32, t.uint32, t.int64, t.uint64)
_REGISTER_CONSTRAINTS = {8: "h", 16: "h", 32: "r", 64: "l"}
# The caller has read `expected` atomically. Every swap differs in its own byte alone, so that a checker can tell which.
_BYTE_SWAP = helper("""
    DEVICE unsigned char compare_and_swap_byte(void* place, unsigned char expected, unsigned char desired) {
      if (desired == expected) return expected;
      unsigned* word = (unsigned*)((size_t)place & ~(size_t)3);
      const int shift = (size_t)place % 4 * 8;
      for (unsigned guess = (unsigned)expected << shift;;) {
        const unsigned seen = atomicCAS(word, guess, guess ^ (unsigned)(expected ^ desired) << shift);
        if (seen == guess || (unsigned char)(seen >> shift) != expected) return seen >> shift;
        guess = seen;
      }
    }
""")


def lower_atomic(stmt: Atomic, target: Target) -> Block:
    place, loc = stmt.place, stmt.loc
    bits = t.unsigned(place.dtype.bits)
    old = Buffer.new(f"{place.buffer.name}_old", (), bits, "local")[()]
    value = reinterpret(stmt.value, bits) if stmt.kind != "load" else old
    steps: list[Stmt]
    if stmt.mask is not None:
        steps = [run(_store_bits(place)(pointer(place), value, stmt.mask), loc)]
    elif stmt.kind == "store":
        steps = [run(_instruction("st.relaxed.gpu", place, f"b{bits.bits}", 1, False)(pointer(place), value), loc)]
    elif stmt.kind == "load":
        steps = [store(old, _load(place), loc)]
    elif (spelling := _spelling(stmt, target)) is None:
        steps = _by_swapping(stmt, old)
    elif stmt.result is None:
        steps = [run(_instruction("red", place, spelling, 1, False)(pointer(place), value), loc)]
    else:
        steps = [store(old, _instruction("atom", place, spelling, 1, True)(pointer(place), value, dtype=bits), loc)]
    fence = run(library.THREAD_FENCE(), loc)
    before = [fence] if stmt.order in ("release", "acq_rel", "seq_cst") else []
    after = [fence] if stmt.order in ("acquire", "acq_rel", "seq_cst") else []
    body = guarded(is_inside(place), [*before, *steps, *after], loc)
    if stmt.result is None:
        return body
    return store(old, 0, loc), *body, Let(stmt.result, reinterpret(old, place.dtype), loc=loc)


def _spelling(stmt: Atomic, target: Target) -> str | None:
    dtype = stmt.place.dtype.storage
    if dtype in _WORDS:
        kind = "b" if stmt.kind == "or" else "u" if stmt.kind == "add" else PTX_TYPES[dtype][0]
        return f"{stmt.kind}.{kind}{dtype.bits}"
    if stmt.kind == "add" and dtype in (t.float32, t.float64):
        return f"add.{PTX_TYPES[dtype]}"
    if stmt.kind == "add" and (dtype is t.float16 or (dtype is t.bfloat16 and target.has(Feature.WIDE_ATOMICS))):
        return f"add.noftz.{PTX_TYPES[dtype]}"
    return None


def _store_bits(place: Load) -> Helper:
    """The instructions take a word, whose other bytes their operands leave as they are."""
    clear, set_ = (_instruction("red", place, f"{kind}.b32", 1, False, bits=32) for kind in ("and", "or"))
    return helper(
        f"DEVICE void store_bits_of_{place.buffer.scope}_byte(void* place, unsigned value, unsigned mask) {{\n"
        "  const int byte = (size_t)place % 4;\n"
        f"  {clear.name}((char*)place - byte, ~(mask << byte * 8));\n"
        f"  if (value) {set_.name}((char*)place - byte, value << byte * 8);\n"
        "}",
        clear,
        set_,
    )


def _load(place: Load) -> Expr:
    return _instruction("ld.relaxed.gpu", place, f"b{place.dtype.bits}", 0, True)(
        pointer(place), dtype=t.unsigned(place.dtype.bits)
    )


def _by_swapping(stmt: Atomic, old: Load) -> list[Stmt]:
    place, loc, expected, operand = stmt.place, stmt.loc, Var("expected", old.dtype), Var("operand", stmt.value.dtype)
    desired = reinterpret(op(stmt.kind, reinterpret(expected, place.dtype), operand), old.dtype)
    swap = _BYTE_SWAP if old.dtype.bits == 8 else _instruction("atom", place, f"cas.b{old.dtype.bits}", 2, True)
    attempt = (
        Let(expected, old, loc=loc),
        store(old, swap(pointer(place), expected, desired, dtype=old.dtype), loc),
        *guarded(eq(old, expected), [Jump("break", loc=loc)], loc),
    )
    return [Let(operand, stmt.value, loc=loc), store(old, _load(place), loc), Forever(attempt, loc=loc)]


def _instruction(opcode: str, place: Load, spelling: str, operands: int, returns: bool, bits: int = 0) -> Helper:
    """Takes and returns raw bits."""
    space, bits = place.buffer.scope, bits or place.dtype.bits
    register, c_type = _REGISTER_CONSTRAINTS[bits], C_TYPES[t.unsigned(max(bits, 16))]
    names = ["a", "b"][:operands]
    address = '"r"(shared_address(place))' if space == "shared" else '"l"(place)'
    slots = (["%0"] if returns else []) + [f"[%{returns:d}]"] + [f"%{returns + 1 + n}" for n in range(operands)]
    name = f"{opcode.split('.')[0]}_{space}_{spelling.replace('.', '_')}"
    parameters = ", ".join(["void* place", *(f"{c_type} {n}" for n in names)])
    return helper(
        f"DEVICE {c_type if returns else 'void'} {name}({parameters}) {{\n"
        + (f"  {c_type} old;\n" if returns else "")
        + f'  asm volatile("{opcode}.{space}.{spelling} {", ".join(slots)};" : '
        + (f'"={register}"(old)' if returns else "")
        + " : "
        + ", ".join([address, *(f'"{register}"({n})' for n in names)])
        + ' : "memory");\n'
        + ("  return old;\n" if returns else "")
        + "}",
        *([library.SHARED_ADDRESS] if space == "shared" else []),
    )


def vector_add(stmt: Atomic, count: int, target: Target) -> tuple[Helper, int]:
    """The widest instruction that adds up to `count` neighbouring elements, and how many it takes."""
    count = atomic_width(stmt, count, target)
    return _vector_instruction(stmt.place.dtype.storage, count) if count > 1 else Helper(""), count


@functools.cache
def _vector_instruction(dtype: t.DType, count: int) -> Helper:
    words, is_float = count * dtype.bytes // 4, dtype is t.float32
    vector = f".v{words}" if words > 1 else ""
    spelling = f"add{vector}.f32" if is_float else f"add.noftz{vector}.{PTX_TYPES[dtype]}x2"
    word = "float" if is_float else "unsigned"
    return helper(f"""
        DEVICE void red_global_add_{PTX_TYPES[dtype]}x{count}(void* place, const void* from) {{
          const {word}* words = (const {word}*)from;
          asm volatile("red.global.{spelling} [%0], {library.operand_list(1, words) if words > 1 else "%1"};"
                       :: "l"(place), {library.constraints("f" if is_float else "r", "words", words)} : "memory");
        }}""")
