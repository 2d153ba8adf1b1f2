"""Says what each tile operation of the schedule does, and reads its method from the code that it was lowered to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tilec.analysis.moves import move_of, only_store
from tilec.backends import library
from tilec.explain.facts import Operation
from tilec.explain.opcodes import assembly_of, calls_in, shorten
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Const, Load, is_op
from tilec.ir.scheduled import Instruction, TensorCopy
from tilec.ir.stmt import Block, Collective, Gemm, Parallel, Reduce, Scan, Stmt, accesses, walk
from tilec.ir.tmem import TmemMove

_PRODUCT = re.compile(r"(mma|wgmma\.mma_async|tcgen05\.mma)\b")
_MOVE = re.compile(r"(cp\.async\.(c[ag]|bulk\.tensor)|cp\.reduce|ldmatrix|stmatrix|tcgen05\.(ld|st|cp)|red|atom)\b")
_HOMES = {"fragment": "registers", "tmem": "tensor memory"}
_VECTOR_BYTES = {f"<{name}>": nbytes for nbytes, name in library.VECTOR_TYPES.items()}
_STORE_BYTES = {function: nbytes for nbytes, function in library.STORE_GLOBAL.items()}


def operation_of(stmt: Stmt, lowered: Block, role: str, names: Mapping[Buffer, str]) -> Operation | None:
    def name(buffer: Buffer) -> str:
        return names.get(buffer.root, buffer.name)

    def made(kind: str, what: str, method: str) -> Operation:
        return Operation(stmt.loc, role, kind, what, method)

    moves = ", ".join(dict.fromkeys(_moves(lowered)))
    match stmt:
        case Gemm(plan=plan) if plan is not None:
            what = f"{name(stmt.c.buffer)} from {name(stmt.a.buffer)} and {name(stmt.b.buffer)}"
            parts = _products(lowered) + (
                [f"{plan.warps_m} x {plan.warps_n} warps"] if stmt.c.buffer.scope != "tmem" else []
            )
            parts += [f"A in {home}" for scope, home in _HOMES.items() if stmt.a.buffer.scope == scope]
            parts += (["transposed, with A and B swapped"] if stmt.transpose_c else []) + (
                [f"operands by {moves}"] if moves else []
            )
            return made("gemm", what, f"{' x '.join(map(str, (*stmt.mnk[:2], stmt.depth)))} by {'; '.join(parts)}")
        case TensorCopy():
            sides = [name(stmt.tensor.buffer), name(stmt.tile.buffer)]
            parts = [f"TMA {'load' if stmt.channel else 'store'}", f"boxes of {' x '.join(map(str, stmt.box))}"]
            parts += (["multicast"] if stmt.multicast is not None else []) + (
                ["by each warp"] if stmt.by_each_warp else []
            )
            if stmt.eviction != "evict_normal":
                parts.append(stmt.eviction)
            return made("copy", " to ".join(sides if stmt.channel else sides[::-1]), ", ".join(parts))
        case TmemMove():
            sides = [name(stmt.tile.buffer), name(stmt.fragment.buffer)]
            return made("copy", " to ".join(sides[::-1] if stmt.is_store else sides), moves)
        case Reduce():
            shuffles = any(isinstance(inner, Collective) for inner in walk(lowered))
            what = f"{stmt.kind} of {name(stmt.src.buffer)} into {name(stmt.dst.buffer)}"
            return made("reduce", what, "in registers" + (", then by shuffles" if shuffles else ""))
        case Scan():
            shuffles = any(isinstance(inner, Collective) for inner in walk(lowered))
            what = f"running {stmt.kind} of {name(stmt.src.buffer)}"
            return made("scan", what, "in registers" + (", then by shuffles" if shuffles else ""))
        case Parallel():
            in_memory = any(access.buffer.scope in ("global", "shared") for access in accesses(stmt.body))
            shuffles = any(isinstance(inner, Collective) for inner in walk(lowered))
            method = moves or ("one element at a time" if in_memory else "by shuffles" if shuffles else "in registers")
            store, source = only_store(stmt.body), _source(stmt)
            if store and source:
                converted = f", as {store.place.dtype}" if store.place.dtype != source.dtype else ""
                return made("copy", f"{name(source.buffer)} to {name(store.place.buffer)}{converted}", method)
            targets = dict.fromkeys(name(access.buffer) for access in accesses(stmt.body) if access.mode != "read")
            return made("fill" if store and isinstance(store.value, Const) else "loop", ", ".join(targets), method)
        case Instruction() if method := "; ".join(filter(None, [*_products(lowered), moves])):
            buffers = dict.fromkeys(name(access.buffer) for access in stmt.accesses() if access.buffer.shape)
            return made("atom", ", ".join(buffers), method)
    return None


def _source(loop: Parallel) -> Load | None:
    if move := move_of(loop.body):
        return move.src
    store = only_store(loop.body)
    value = store.value.args[0] if store and is_op(store.value, "cast") else None
    return value if isinstance(value, Load) else None


def _products(lowered: Block) -> list[str]:
    opcodes = (opcode for call in calls_in(lowered) for opcode in assembly_of(call))
    return list(dict.fromkeys(shorten(opcode, keep_types=True) for opcode in opcodes if _PRODUCT.match(opcode)))


def _moves(lowered: Block) -> Iterator[str]:
    for call in calls_in(lowered):
        places = [arg.args[0] for arg in call.args if is_op(arg, "address")]
        in_memory = any(isinstance(place, Load) and place.buffer.scope != "local" for place in places)
        if call.helper is library.CP_ASYNC:
            yield f"{call.template.strip('<>')}-byte cp.async"
        elif in_memory and (nbytes := _VECTOR_BYTES.get(call.template) or _STORE_BYTES.get(call.helper)):
            yield f"{nbytes}-byte vectors"
        else:
            yield from (shorten(op).removesuffix(".shared") for op in assembly_of(call) if _MOVE.match(op))
