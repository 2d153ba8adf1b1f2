"""Traces whole functions: `T.prim_func` and `T.macro`."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from tilec.dtypes import Coded, DType
from tilec.errors import Loc, ProgramError
from tilec.frontend import limits, texts
from tilec.frontend.buffers import Element, Tile, Variable
from tilec.frontend.builder import Builder, active
from tilec.frontend.coded import as_declared, as_held, evenness
from tilec.frontend.diagnostics import error, here, operation, run_program
from tilec.frontend.element_types import UNSUPPORTED, PointerType, as_dtype
from tilec.frontend.frame import Frame
from tilec.frontend.parameters import Ref, TensorType, is_runtime_type
from tilec.frontend.refused import Refused
from tilec.frontend.rewrite import own_nodes, rewritten
from tilec.frontend.scalar import Scalar
from tilec.frontend.source import Definition, last_name, parameters
from tilec.frontend.untraced import untraced
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Load, Var
from tilec.ir.program import Program

__all__ = ["PrimFunc", "macro", "prim_func"]

_COMPILE_TIME_TYPES = ("int", "float", "bool", "str", "list", "tuple", "dict", "dtype")


class PrimFunc:
    """A traced program, ready for `tilec.compile`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.__name__ = program.name

    def __deepcopy__(self, memo: object) -> PrimFunc:
        return self  # it never changes

    @property
    def params(self) -> list[Tile | Scalar]:
        """The parameters, in order."""
        return [Tile(as_declared(x)) if isinstance(x, Buffer) else Scalar(x) for x in self.program.params]

    @property
    def buffer_map(self) -> dict[Tile, Tile]:
        """The parameters that are tensors, each under itself."""
        return {param: param for param in self.params if isinstance(param, Tile)}

    @property
    def attrs(self) -> dict[str, Any]:
        """The name, and whatever the body said about how to compile it, under the keys that TileLang uses."""
        program = self.program
        said = {
            "tilelang_out_idx": [position - len(program.params) for position in program.outputs],
            "tilelang_pass_configs": dict(program.pass_configs),
            "tilelang_compile_flags": list(program.compile_flags),
        }
        return {"global_symbol": program.name} | {key: value for key, value in said.items() if value}

    def script(self) -> str:
        """The IR, as text."""
        from tilec.ir.printer import format_program

        return format_program(self.program)

    def show(self) -> None:
        """Prints the IR."""
        print(self.script())

    def __str__(self) -> str:
        return self.script()

    def __repr__(self) -> str:
        return f"<tile program {self.program.name} at {self.program.loc}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self.program.name
        raise error(
            f"`{name}` is a program, not yet a kernel", f"Call `tilec.compile({name})`, or inline it as a T.macro."
        )


class Undeclared:
    """A run-time parameter, until the body annotates it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"{self._name} (which has no type yet)"

    def _refuse(self, *_: Any) -> Any:
        raise error(
            f"`{self._name}` is used before it has a type", f"Put `{self._name}: T.Tensor(shape, dtype)` first."
        )

    __getitem__ = __setitem__ = __getattr__ = __bool__ = _refuse


def annotated_in_body(definition: Definition) -> set[str]:
    """The parameters that the body gives a run-time type."""
    statements = (node for node in own_nodes(definition.node.body) if isinstance(node, ast.AnnAssign))
    return {
        node.target.id
        for node in statements
        if node.value is None
        and isinstance(node.target, ast.Name)
        and not (isinstance(node.annotation, ast.Name) and node.annotation.id in _COMPILE_TIME_TYPES[:-1])
        and last_name(node.annotation) != "dtype"
    } & {arg.arg for arg in parameters(definition.node)}


def signature_type(definition: Definition, name: str) -> Any:
    """The run-time type that the signature gives a parameter, if any."""
    annotation = run_program(lambda: definition.annotation(name))
    if isinstance(annotation, Refused):
        annotation()
    if isinstance(annotation, Coded) or (isinstance(annotation, str) and UNSUPPORTED.fullmatch(annotation)):
        as_dtype(annotation)
    return annotation if is_runtime_type(annotation) else None


def _body(definition: Definition) -> Callable[..., Any]:
    body = rewritten(definition)
    texts.adopt(body.__code__, definition.text)
    return body


class Trace:
    """One run of a program's function."""

    def __init__(self, definition: Definition, types: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """`types` has the parameters typed by the signature. Those that are not in `values` either, the body types."""
        self._definition, self._types, self._values = definition, types, values
        self._args = {arg.arg: arg for arg in parameters(definition.node)}
        self.builder = Builder(definition.function.__name__, definition.loc)
        self.after_declaration: Callable[[], None] = lambda: None

    def _parameter(self, name: str, annotation: Any, loc: Loc) -> Tile | Scalar:
        if isinstance(annotation, TensorType):
            tensor = annotation.new(name, loc)
            self.builder.add_parameter(name, tensor)
            return Tile(as_declared(tensor))
        scalar = Var(name, as_dtype(annotation))
        self.builder.add_parameter(name, scalar)
        if isinstance(annotation, PointerType):
            self.builder.pointers.add(scalar)
        return Scalar(scalar)

    def _declare(self, name: str, annotation: Any) -> Tile | Scalar | None:
        if not is_runtime_type(annotation):
            if name in self._args and name not in self._values and name not in self.builder.params:
                raise error(
                    f"{annotation!r} is not a parameter's type", "Use T.Tensor(shape, dtype), T.ptr or a dtype."
                )
            return None
        if name not in self._args:
            if isinstance(annotation, DType):
                return None
            raise error(f"`{name}` is annotated as a tensor, but is not a parameter", "An output is made by T.empty.")
        if self.builder.draft is not None or self.builder.kernels:
            raise error(f"`{name}` must be given its type before the first kernel")
        value = self._parameter(name, annotation, here())
        self.after_declaration()
        return value

    def run(self) -> PrimFunc:
        body, frame = _body(self._definition), Frame(self.builder, self._declare)
        arguments = []
        value: Any
        with self.builder.tracing():
            for name, arg in self._args.items():
                loc = self._definition.text.loc(arg.lineno)
                if isinstance(types := self._types.get(name), tuple):
                    value = tuple(map(self._parameter, self._names(name), types, itertools.repeat(loc)))
                elif name in self._types:
                    value = self._parameter(name, types, loc)
                else:
                    value = self._values[name] if name in self._values else Undeclared(name)
                frame.adopt(name, value)
                arguments.append(value)
            returned = run_program(lambda: body(*arguments, frame))
        return PrimFunc(self._program(returned))

    def _names(self, name: str) -> list[str]:
        """A starred parameter stands for one of each of its types."""
        types = self._types.get(name)
        return [f"{name}[{number}]" for number in range(len(types))] if isinstance(types, tuple) else [name]

    def _program(self, returned: Any) -> Program:
        builder, loc = self.builder, self._definition.loc
        inputs = [builder.params[name] for arg in self._args for name in self._names(arg) if name in builder.params]
        results = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
        for result in results:
            if not isinstance(result, Tile) or as_held(result.source) not in builder.outputs:
                raise ProgramError(f"`{builder.name}` returns `{result!r}`, which was not made by T.empty", loc)
        outputs = [as_held(result.source) for result in results]
        for output in builder.outputs:
            if (count := outputs.count(output)) != 1:
                raise ProgramError(f"the output `{output}` must be returned once, not {count} times", output.loc)
        for tensor in (*inputs, *outputs, *builder.scratch):
            builder.requirements += evenness(tensor) if isinstance(tensor, Buffer) else []
        needed = [(size, buffer.loc) for buffer in (*outputs, *builder.scratch) for size in buffer.shape]
        for expr, where in [*needed, *((test, where) for test, _, where in builder.requirements)]:
            if unknown := expr.variables - builder.visible:
                name = min(var.name for var in unknown)
                raise ProgramError(
                    f"the size `{name}` is in no input's shape or strides, so a call cannot tell it", where
                )
        declared = (size for p in inputs if isinstance(p, Buffer) for size in (*p.shape, *(p.strides or ())))
        variables = dict.fromkeys(part for size in declared for part in size.walk() if isinstance(part, Var))
        return Program(
            builder.name,
            (*inputs, *outputs),
            tuple(builder.kernels),
            loc,
            sizes=tuple(var for var in variables if var not in inputs),
            pointers=frozenset(builder.pointers),
            scratch=tuple(builder.scratch),
            outputs=tuple(range(len(inputs), len(inputs) + len(outputs))),
            requirements=tuple(builder.requirements),
            pass_configs=builder.pass_configs,
            compile_flags=tuple(builder.compile_flags),
        )


_run = untraced(Trace.run)


@operation
def prim_func(func: Callable[..., Any] | None = None, *, private: bool = False) -> Any:
    """Traces a function into a program for `tilec.compile`. All its parameters are run-time ones."""
    if func is None:
        return prim_func
    definition = Definition(func)
    in_body, types = annotated_in_body(definition), {}
    for arg in parameters(definition.node):
        annotation = signature_type(definition, arg.arg)
        if arg is definition.node.args.vararg and isinstance(several := definition.annotation(arg.arg), tuple | list):
            annotation = tuple(several) if all(map(is_runtime_type, several)) else None
        if annotation is None and arg.arg not in in_body:
            plain = definition.annotation(arg.arg)
            annotation = as_dtype(plain) if plain in (int, float, bool) else None
            if annotation is None:
                raise ProgramError(
                    f"the parameter `{arg.arg}` has no run-time type",
                    definition.text.loc(arg.lineno),
                    "Annotate it with T.Tensor(shape, dtype), T.ptr or a dtype such as T.int32.",
                )
        if annotation is not None:
            types[arg.arg] = annotation
    return _run(Trace(definition, types, {}))


class _Macro:
    """A function's code and defaults, ready to be traced."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.definition = definition = Definition(func)
        self._body, self._signature = _body(definition), inspect.signature(func, follow_wrapped=False)
        for annotation in func.__annotations__.values():
            if isinstance(annotation, Refused):
                annotation()
        self._names = [arg.arg for arg in parameters(definition.node)]
        self._references = {
            arg.arg
            for arg in parameters(definition.node)
            if arg.annotation and (func.__annotations__.get(arg.arg) is Ref or last_name(arg.annotation) == "Ref")
        }

    def expand(self, builder: Builder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as slip:
            raise error(f"the macro `{self.definition.function.__name__}` is called wrongly: {slip}") from None
        bound.apply_defaults()
        frame, arguments = Frame(builder), []
        for name, value in zip(self._names, bound.arguments.values(), strict=True):
            if name not in self._references:
                arguments.append(frame.assign(name, value))
                continue
            if not isinstance(value, Element):
                raise error(f"`{name}` is a T.Ref, so it needs a T.alloc_var or a buffer's element, not `{value!r}`")
            place = value.place
            arguments.append(Variable(Load(place.buffer, [builder.snapshot(at) for at in place.args])))
            frame.adopt(name, arguments[-1])
        builder.macro_depth += 1
        try:
            limits.MACRO_DEPTH.check(builder.macro_depth)
            return self._body(*arguments, frame)
        finally:
            builder.macro_depth -= 1


@operation
def macro(func: Callable[..., Any] | None = None) -> Any:
    """Makes a function that is inlined at each call, and may branch and loop on the device."""
    if func is None:
        return macro
    prepared = _Macro(func)

    @functools.wraps(func)
    def expand(*args: Any, **kwargs: Any) -> Any:
        nonlocal prepared
        builder = active()
        if builder is None:
            return func(*args, **kwargs)
        if prepared.definition.is_outdated:
            prepared = _Macro(func)
        return prepared.expand(builder, args, kwargs)

    return expand
