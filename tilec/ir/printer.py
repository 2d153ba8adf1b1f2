"""The IR as text that reads like Python. It is for people: nothing parses it."""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Iterable, Iterator

from tilec.ir import stmt as ir
from tilec.ir.buffer import Access, Buffer, Region
from tilec.ir.expr import Const, Expr, Load, Op, Sum, Var
from tilec.ir.program import Kernel, Program
from tilec.layout.fragment import FragmentLayout

INDENT = "    "
# Python's precedence, loosest first.
_SELECT, _OR, _AND, _NOT, _COMPARE, _BIT_OR, _BIT_XOR, _BIT_AND, _SHIFT, _ADD, _MULTIPLY, _UNARY, _ATOM = range(13)
_LOGICAL = {"and": ("and", _AND), "or": ("or", _OR), "not": ("not ", _NOT)}
_OPERATORS = {
    "lt": ("<", _COMPARE), "le": ("<=", _COMPARE), "eq": ("==", _COMPARE), "ne": ("!=", _COMPARE),
    "or": ("|", _BIT_OR), "xor": ("^", _BIT_XOR), "and": ("&", _BIT_AND), "shl": ("<<", _SHIFT), "shr": (">>", _SHIFT),
    "add": ("+", _ADD), "sub": ("-", _ADD), "mul": ("*", _MULTIPLY), "div": ("/", _MULTIPLY),
    "floordiv": ("//", _MULTIPLY), "floormod": ("%", _MULTIPLY), "neg": ("-", _UNARY), "not": ("~", _UNARY),
}  # fmt: skip


def format_program(program: Program) -> str:
    return "\n".join(_Printer().program(program))


def format_block(block: Iterable[ir.Stmt]) -> str:
    return "\n".join(_Printer().block(block))


def format_expr(expr: Expr) -> str:
    return _Printer().expr(expr)


def _indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines] or [INDENT + "pass"]


class _Printer:
    """Tells apart the variables and buffers in scope that have one name, by numbering all but the first."""

    def __init__(self) -> None:
        self._names: dict[Var | Buffer, str] = {}
        self._uses: Counter[str] = Counter()
        self._holders: dict[object, Buffer] = {}  # the first buffer that has each layout

    def name(self, thing: Var | Buffer) -> str:
        if thing not in self._names:
            name = thing.name
            while self._uses[name]:
                name = f"{thing.name}_{self._uses[thing.name]}"
                self._uses[thing.name] += 1
            self._names[thing] = name
            self._uses[name] += 1
        return self._names[thing]

    def program(self, program: Program) -> Iterator[str]:
        params = (
            f"{self.name(p)}: {'ptr' if p in program.pointers else p.dtype if isinstance(p, Var) else self.type(p)}"
            for p in program.params
        )
        yield f"def {program.name}({', '.join(params)}):"
        lines = [f"{self.name(size)} = dynamic({size.dtype})" for size in program.sizes]
        lines += [f"require({self.expr(condition)})" for condition, _, _ in program.requirements]
        lines += [f"{self.name(buffer)} = scratch({self.type(buffer)})" for buffer in program.scratch]
        yield from _indented([*lines, *(line for kernel in program.kernels for line in self.kernel(kernel))])

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        grid, names = self.value(kernel.grid), self.value((*kernel.block, kernel.thread))
        yield f"with kernel({kernel.name!r}, grid={grid}, threads={kernel.threads}) as {names}:"
        lines = []
        for buffer in dict.fromkeys(b for a in ir.accesses(kernel.body) for b in (a.buffer.root, a.buffer)):
            if buffer.scope != "global" or buffer.base or buffer.address:
                home = f", base={self.name(buffer.base)}" if buffer.base else ""
                home += f", address={self.expr(buffer.address)}" if buffer.address else ""
                layout = f"  # {kernel.layouts[buffer][0]}" if buffer in kernel.layouts else ""
                if buffer in kernel.layouts:
                    self._holders.setdefault(kernel.layouts[buffer][0], buffer)
                lines.append(f"{self.name(buffer)} = {buffer.scope}({self.type(buffer)}{home}){layout}")
        yield from _indented([*lines, *self.block(kernel.body)])

    def type(self, buffer: Buffer) -> str:
        strides = "" if buffer.strides is None else f".strided{self.value(buffer.strides)}"
        return f"{buffer.dtype}[{', '.join(map(self.expr, buffer.shape))}]{strides}"

    def block(self, block: Iterable[ir.Stmt]) -> list[str]:
        block, outer = tuple(block), dict(self._names)
        lines = []
        for stmt in block:
            lines += self.statement(stmt)
            if stmt.blocks:
                self._forget(stmt.binds)
        self._forget([var for stmt in block for var in stmt.binds if var not in outer])
        return lines

    def _forget(self, variables: Iterable[Var]) -> None:
        for var in variables:
            if (name := self._names.pop(var, None)) is not None:
                del self._uses[name]

    def statement(self, stmt: ir.Stmt) -> list[str]:
        match stmt:
            case ir.Let():
                return [f"{self.name(stmt.var)}: {stmt.var.dtype} = {self.expr(stmt.value)}"]
            case ir.Store():
                return [f"{self.expr(stmt.place)} = {self.expr(stmt.value)}"]
            case ir.Jump():
                return [stmt.kind]
            case ir.If():
                lines = [f"if {self.expr(stmt.condition)}:", *_indented(self.block(stmt.then))]
                return [*lines, "else:", *_indented(self.block(stmt.otherwise))] if stmt.otherwise else lines
            case ir.Forever():
                return ["while True:", *_indented(self.block(stmt.body))]
        call, bound = f"{type(stmt).__name__}({', '.join(self._operands(stmt))})", ", ".join(map(self.name, stmt.binds))
        if not stmt.block_fields:
            return [f"{bound} = {call}" if bound else call]
        if isinstance(stmt, ir.For | ir.Parallel):
            lines = [f"for {bound or '()'} in {call}:"]
        else:
            lines = [f"with {call} as {bound}:" if bound else f"with {call}:"]
        for position, name in enumerate(stmt.block_fields):
            lines += ([f"{name}:"] if position else []) + _indented(self.block(getattr(stmt, name)))
        return lines

    def _operands(self, stmt: ir.Stmt) -> Iterator[str]:
        """The fields that a statement must have, and by name those that differ from their default."""
        for field in dataclasses.fields(stmt):
            value = getattr(stmt, field.name)
            if field.name in ("loc", *stmt.block_fields, *stmt.binding_fields):
                continue
            if field.default is dataclasses.MISSING:
                yield ", ".join(map(self.value, value)) if field.name == "extents" else self.value(value)
            elif value != field.default:
                yield f"{field.name}={self.value(value)}"

    def value(self, value: object) -> str:
        if isinstance(value, Expr):
            return self.expr(value)
        if isinstance(value, Buffer):
            return self.name(value)
        if isinstance(value, ir.Stmt):
            return " ".join(self.statement(value))
        if isinstance(value, Access):
            return f"{value.mode}({self.name(value.buffer)})"
        if isinstance(value, FragmentLayout) and value in self._holders:
            return f"like({self.name(self._holders[value])})"
        if isinstance(value, Region):
            sides = zip(value.start, value.extents, strict=True)
            box = ", ".join(self.expr(at) if n == 1 else f"{self.expr(at)} : {self.expr(at + n)}" for at, n in sides)
            return self.name(value.buffer) + ("" if value.is_whole else f"[{box}]")
        if isinstance(value, tuple):
            return f"({', '.join(map(self.value, value))})"
        if isinstance(value, enum.Enum):
            return value.name
        return repr(value) if isinstance(value, str) or type(value).__str__ is object.__str__ else f"<{value}>"

    def expr(self, expr: Expr, context: int = _SELECT) -> str:
        text, precedence = self._spell(expr)
        return f"({text})" if precedence < context else text

    def _spell(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Var):
            return self.name(expr), _ATOM
        if isinstance(expr, Const):
            return repr(expr.value), _UNARY
        if isinstance(expr, Load):
            return self.name(expr.buffer) + (f"[{', '.join(map(self.expr, expr.args))}]" if expr.args else ""), _ATOM
        if isinstance(expr, Sum):
            terms = [
                (k, self.expr(term, _MULTIPLY) + (f" * {abs(k)}" if abs(k) != 1 else ""))
                for term, k in zip(expr.args, expr.factors, strict=True)
            ]
            terms = sorted(
                terms + ([(expr.offset, str(abs(expr.offset)))] if expr.offset else []), key=lambda t: t[0] < 0
            )
            text = "".join(f" {'-' if k < 0 else '+'} {term}" for k, term in terms)
            if terms[0][0] < 0:  # a leading minus would bind tighter than // and %
                return "0" + text, _ADD
            return text[3:], _ADD if len(terms) > 1 else _MULTIPLY
        assert isinstance(expr, Op)
        args = expr.args
        if expr.name == "select":
            return f"{self.expr(args[1], _OR)} if {self.expr(args[0], _OR)} else {self.expr(args[2])}", _SELECT
        logical = _LOGICAL.get(expr.name) if expr.dtype.kind == "bool" else None
        if spelling := logical or _OPERATORS.get(expr.name):
            sign, precedence = spelling
            if len(args) == 1:
                return sign + self.expr(args[0], precedence), precedence
            left = self.expr(args[0], precedence + (precedence == _COMPARE))
            return f"{left} {sign} {self.expr(args[1], precedence + 1)}", precedence
        extras = ([str(expr.dtype)] if expr.name == "reinterpret" else []) + ([repr(expr.mode)] if expr.mode else [])
        function = expr.dtype if expr.name == "cast" else expr.name
        return f"{function}({', '.join([*map(self.expr, args), *extras])})", _ATOM
