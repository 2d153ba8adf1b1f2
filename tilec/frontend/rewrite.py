"""Rewrites a function so that its control flow and its names go through a `Frame`.

    if c:              branch = frame.branch(c)
        x = A[i]       if branch.enter_then():
                           x = frame.assign("x", frame.read("A")[frame.read("i")])
                       branch.enter_else()
                       branch.close()

The new code keeps the old file name and lines. It adds no `with` or `try`, of which Python lets only 20 nest.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

from tilec.errors import Loc, ProgramError
from tilec.frontend.source import Definition, last_name, parameters

_FRAME = "_tilec_frame"
_BODY = "_tilec_body"
_Node = TypeVar("_Node", bound=ast.AST)
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_OWN_SCOPE = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_REFUSED: dict[type[ast.AST], str] = {
    ast.Try: "`try`", ast.TryStar: "`try`", ast.Match: "`match`", ast.NamedExpr: "`:=`", ast.Yield: "`yield`",
    ast.YieldFrom: "`yield`", ast.AsyncFunctionDef: "`async`", ast.Global: "`global`",
}  # fmt: skip


def rewritten(definition: Definition) -> Callable[..., Any]:
    """The function, taking each of its parameters by position and then a Frame."""
    function = definition.function
    cells = {name: CellType(value) for name, value in definition.annotation_scope.items()}
    cells.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    code = _compile(definition.node, definition.class_name, definition.loc.file, tuple(sorted(cells)))
    return FunctionType(code, function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))


def own_nodes(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of a function's body, without the insides of those that have a scope of their own."""
    for node in body:
        yield node
        if not isinstance(node, _OWN_SCOPE):
            yield from own_nodes(ast.iter_child_nodes(node))


@functools.lru_cache(maxsize=256)
def _compile(node: ast.FunctionDef, class_name: str | None, file: str, free: tuple[str, ...]) -> CodeType:
    names = [arg.arg for arg in parameters(node)]
    body = _Rewriter(node, class_name, file).block(copy.deepcopy(node.body))
    inner: ast.stmt = _function(_BODY, [*names, _FRAME], body)
    if class_name is not None:
        inner = ast.ClassDef(name=class_name, bases=[], keywords=[], body=[inner], decorator_list=[])
    # The class only mangles names. It must not hide the real one from a method that mentions it.
    hidden: list[ast.stmt] = [ast.Global([class_name])] if class_name and class_name not in free else []
    module = ast.Module([_located(_function("_tilec_scope", free, [*hidden, inner]), node)], [])
    code: CodeType = compile(module, file, "exec", dont_inherit=True)
    while code.co_name != _BODY:
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(co_name=node.name, co_qualname=node.name)


def _arguments(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _function(name: str, names: Iterable[str], body: list[ast.stmt]) -> ast.FunctionDef:
    return ast.FunctionDef(name=name, args=_arguments(names), body=body, decorator_list=[])


def _located(new: _Node, old: Any) -> _Node:
    """Puts the new nodes on the first line of `old`."""
    pending: list[Any] = [new]
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno"):
            node.lineno = node.end_lineno = old.lineno
            node.col_offset = node.end_col_offset = old.col_offset
            pending += ast.iter_child_nodes(node)
    return new


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _store(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _call(owner: str, method: str, *args: ast.expr | str | int | None) -> ast.Call:
    nodes = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_load(owner), method, ast.Load()), nodes, [])


def _later(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(_arguments(()), value)


def _bound_names(body: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return names


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, class_name: str | None, file: str) -> None:
        self._class_name, self._file = class_name, file
        self._parameters = {arg.arg for arg in parameters(function)}
        self._locals = self._parameters | _bound_names(function.body)
        helpers = (node for node in own_nodes(function.body) if isinstance(node, ast.FunctionDef))
        self._captured = {node.id for helper in helpers for node in ast.walk(helper) if isinstance(node, ast.Name)}
        self._temporaries = (f"_tilec_{number}" for number in itertools.count())

    def _refuse(self, what: str, node: Any) -> ProgramError:
        way_out = "If it works on compile-time values only, move it into a plain Python helper."
        return ProgramError(f"{what} is not supported in a tile program", Loc(self._file, node.lineno), way_out)

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _REFUSED:
            raise self._refuse(_REFUSED[type(node)], node)
        new = super().visit(node)
        return (
            [_located(part, node) for part in new]
            if isinstance(new, list)
            else new
            if new is node
            else (_located(new, node))
        )

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, body)
        return [stmt for new in visited for stmt in (new if isinstance(new, list) else [new])]

    # Names and assignment.

    def visit_Name(self, node: ast.Name) -> ast.expr:
        tracked = isinstance(node.ctx, ast.Load) and node.id in self._locals
        return _call(_FRAME, "read", node.id) if tracked else node

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _call(_FRAME, "loaded", node) if isinstance(node.ctx, ast.Load) else node

    visit_Attribute = visit_Subscript

    def _key(self, target: ast.Subscript) -> ast.expr:
        return ast.Subscript(ast.Attribute(_load(_FRAME), "key", ast.Load()), self.visit(target.slice), ast.Load())

    def _assign(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [_store(target.id, _call(_FRAME, method, target.id, value))]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_call(_FRAME, "set_item", value, self.visit(target.value), self._key(target)))]
        if isinstance(target, ast.Attribute):
            name = target.attr
            if self._class_name and name.startswith("__") and not name.endswith("__"):
                name = f"_{self._class_name.lstrip('_')}{name}"
            return [ast.Expr(_call(_FRAME, "set_attribute", value, self.visit(target.value), name))]
        assert isinstance(target, ast.Tuple | ast.List)
        slots: list[ast.expr] = []
        assignments: list[ast.stmt] = []
        for part in target.elts:
            slot = ast.Name(next(self._temporaries), ast.Store())
            slots.append(ast.Starred(slot, ast.Store()) if isinstance(part, ast.Starred) else slot)
            assignments += self._assign(part.value if isinstance(part, ast.Starred) else part, _load(slot.id), method)
        return [ast.Assign([ast.Tuple(slots, ast.Store())], _call(_FRAME, "unpack", value)), *assignments]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return self._assign(node.targets[0], self.visit(node.value))
        value = next(self._temporaries)
        assignments = [stmt for target in node.targets for stmt in self._assign(target, _load(value))]
        return [_store(value, self.visit(node.value)), *assignments]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, prologue = node.target, []
        if isinstance(target, ast.Name):
            old = self.visit(_located(_load(target.id), node))
        else:  # the owner and the key are evaluated once
            owner = next(self._temporaries)
            prologue.append(_store(owner, self.visit(target.value)))
            target.value = _located(_load(owner), node)
            if isinstance(target, ast.Subscript):
                key = next(self._temporaries)
                prologue.append(_store(key, self._key(target)))
                target.slice = _located(_load(key), node)
            old = copy.copy(target)
            old.ctx = ast.Load()
            old = _call(_FRAME, "loaded", old)
        value = _call(_FRAME, "update", type(node.op).__name__, old, self.visit(node.value))
        return [*prologue, *self._assign(target, value)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        annotation = self.visit(node.annotation)
        if node.value is not None:
            return self._assign(node.target, _call(_FRAME, "annotated", self.visit(node.value), annotation))
        if not isinstance(node.target, ast.Name):
            raise self._refuse("an annotation of anything but a name", node)
        return [_store(node.target.id, _call(_FRAME, "declare", node.target.id, annotation))]

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        return [
            ast.Expr(_call(_FRAME, "forget", target.id))
            if isinstance(target, ast.Name)
            else ast.Delete([self.visit(target)])
            for target in node.targets
        ]

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        return [node, *(ast.Expr(_call(_FRAME, "adopt", name, _load(name))) for name in node.names)]

    def _definition(self, node: ast.stmt) -> list[ast.stmt]:
        """A statement that Python runs as it stands, and that binds names."""
        return [node, *(_store(name, _call(_FRAME, "bind", name, _load(name))) for name in _bound_names([node]))]

    visit_FunctionDef = visit_ClassDef = visit_Import = visit_ImportFrom = _definition

    # Control flow.

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = next(self._temporaries)
        # Helpers read Python's own variables, which the first arm of a run-time branch may have overwritten.
        overwritten = sorted(_bound_names(node.body) & self._captured)
        restore = [_store(name, _call(_FRAME, "peek", name)) for name in overwritten]
        return [
            _store(branch, _call(_FRAME, "branch", self.visit(node.test))),
            ast.If(_call(branch, "enter_then"), self.block(node.body), []),
            ast.If(_call(branch, "enter_else"), [*restore, *self.block(node.orelse), ast.Pass()], []),
            ast.Expr(_call(branch, "close")),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        if node.orelse:
            raise self._refuse("`else` after a loop", node)
        loop, item = next(self._temporaries), next(self._temporaries)
        source = self.visit(node.iter)
        if isinstance(node.iter, ast.Call) and last_name(node.iter.func) == "range":
            source.func = _located(_call(_FRAME, "device_range", source.func), node)
        body = [*self._assign(node.target, _load(item), "bind"), *self.block(node.body)]
        return [
            _store(loop, _call(_FRAME, "loop", source)),
            ast.For(ast.Name(item, ast.Store()), _load(loop), body, []),
            ast.Expr(_call(_FRAME, "end_loop")),
        ]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        if node.orelse:
            raise self._refuse("`else` after a loop", node)
        loop = next(self._temporaries)
        test = ast.BoolOp(ast.And(), [_call(loop, "begin_iteration"), _call(loop, "test", self.visit(node.test))])
        return [
            _store(loop, _call(_FRAME, "while_loop")),
            ast.While(test, self.block(node.body), []),
            ast.Expr(_call(_FRAME, "end_loop")),
        ]

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.If(_call(_FRAME, "jump", "break"), [node], [])

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.If(_call(_FRAME, "jump", "continue"), [node], [])

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_call(_FRAME, "leave", node.value and self.visit(node.value)))

    def visit_Raise(self, node: ast.Raise) -> list[ast.stmt]:
        self.generic_visit(node)
        return [ast.Expr(_call(_FRAME, "before_raise")), node]

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.block(node.body)
        for item in reversed(node.items):
            value = next(self._temporaries)
            binding = self._assign(item.optional_vars, _load(value), "bind") if item.optional_vars else []
            body = [
                ast.With([ast.withitem(self.visit(item.context_expr), ast.Name(value, ast.Store()))], binding + body)
            ]
        return body[0]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = ast.unparse(node.test)
        message = _later(self.visit(node.msg) if node.msg else ast.Constant(text))
        return ast.Expr(_call(_FRAME, "check", self.visit(node.test), message))

    # Expressions that Python does not let an object overload.

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        method = "both" if isinstance(node.op, ast.And) else "either"
        values: list[ast.expr] = [self.visit(value) for value in node.values]
        return functools.reduce(lambda rest, first: _call(_FRAME, method, first, _later(rest)), reversed(values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call(_FRAME, "negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = (_later(self.visit(arm)) for arm in (node.body, node.orelse))
        return _call(_FRAME, "choose", self.visit(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        links = [
            ast.Tuple([ast.Constant(type(op).__name__), _later(self.visit(right))], ast.Load())
            for op, right in zip(node.ops, node.comparators, strict=True)
        ]
        return _call(_FRAME, "compare", self.visit(node.left), *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_select = last_name(node.func) == "if_then_else" and len(node.args) == 3 and not node.keywords
        callee, node.func = node.func, ast.Constant(None)
        self.generic_visit(node)
        if isinstance(callee, ast.Attribute):  # left as it is, so that the call keeps the method's line
            callee.value = self.visit(callee.value)
        node.func = callee if isinstance(callee, ast.Attribute) else self.visit(callee)
        if isinstance(callee, ast.Name) and callee.id in ("min", "max") and not node.keywords:
            return _call(_FRAME, "call_extreme", node.func, *node.args)
        if is_select and not any(isinstance(arg, ast.Starred) for arg in node.args):
            return _call(_FRAME, "call_lazily", node.func, node.args[0], *map(_later, node.args[1:]))
        return node

    def _visit_hiding(self, node: ast.expr, names: set[str]) -> ast.AST:
        outer, self._locals = self._locals, self._locals - names
        self.generic_visit(node)
        self._locals = outer
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        signature, node.args = self.visit(node.args), _arguments(())  # defaults belong to the outer scope
        self._visit_hiding(node, {arg.arg for arg in parameters(ast.Lambda(signature, node.body))})
        node.args = signature
        return node

    def _comprehension(self, node: _Comprehension) -> ast.AST:
        first = node.generators[0]
        source, first.iter = self.visit(first.iter), ast.Constant(None)  # and so does the first iterable
        self._visit_hiding(node, _bound_names(generator.target for generator in node.generators))
        first.iter = source
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension
