"""How a command names a kernel: `FILE.py:NAME key=value ... --target TARGET`."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tilec.language as T
from tilec.cli.loading import load, user_errors
from tilec.errors import ArgumentError, ProgramError, did_you_mean
from tilec.frontend import PrimFunc
from tilec.frontend.source import last_name
from tilec.ir.expr import Var
from tilec.options import Options
from tilec.runtime.api import JITKernel, PassConfigKey
from tilec.runtime.jit import JITFunction, jit

_NO_SINGLE_WORD = ("insert_barriers", "compile_flags", "ignored")
OPTIONS = {
    option.name: f"tilec.{option.name}" for option in dataclasses.fields(Options) if option.name not in _NO_SINGLE_WORD
} | {"fast_math": str(PassConfigKey.TL_ENABLE_FAST_MATH)}
"""The key in `pass_configs` of each option that a command line can set by its bare name."""

_WORDS = {"true": True, "false": False, "none": None}


def add_kernel_arguments(parser: argparse.ArgumentParser, metavar: str = "FILE.py:NAME") -> None:
    parser.add_argument("kernel", metavar=metavar, help="a factory, an eager function, a T.prim_func or a kernel")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="its arguments, and the schedule's options")
    parser.add_argument("--target", help="sm_80 to sm_120a (default: the GPU at hand, or sm_90a without one)")


def from_arguments(args: argparse.Namespace) -> Named:
    """What `add_kernel_arguments` parsed."""
    return name_kernel(args.kernel, parse_settings(args.settings), args.target)


def name_kernel(spec: str, settings: Mapping[str, Any], target: str | None = None) -> Named:
    subject = load(spec)
    return Named(spec, subject, _as_function(spec, subject), target=target).with_settings(settings)


@dataclass(frozen=True)
class Named:
    """A kernel as a command line names it. Nothing is traced until `program` or `compile` is called."""

    spec: str
    subject: Any  # what the file calls NAME, with whatever decorates it
    plain: JITFunction  # the same as a jit function, without the command line's options
    arguments: Mapping[str, Any] = field(default_factory=dict)  # compile-time arguments, and the sizes of `T.const`
    pass_configs: Mapping[str, Any] = field(default_factory=dict)
    run_time: Mapping[str, Any] = field(default_factory=dict)  # the other keys: dynamic sizes and scalars, if right
    target: str | None = None
    lent: frozenset[str] = frozenset()  # keys that were meant for another program, and that this one need not have

    def with_settings(self, settings: Mapping[str, Any]) -> Named:
        """A parameter hides an option of its name, which "tilec.NAME" still reaches."""
        arguments, configs, run_time = dict(self.arguments), dict(self.pass_configs), dict(self.run_time)
        target, known = self.target, self._compile_time_names()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self.plain.signature.parameters.values())
        for key, value in settings.items():
            if key in known:
                arguments[key] = value
            elif key == "target":
                target = value
            elif key in OPTIONS or "." in key:
                configs[OPTIONS.get(key, key)] = value
            else:
                (arguments if takes_any else run_time)[key] = value
        return dataclasses.replace(
            self, arguments=arguments, pass_configs=configs, run_time=run_time, target=target,
            lent=self.lent - settings.keys(),
        )  # fmt: skip

    @property
    def function(self) -> JITFunction:
        """The jit function with the command line's target and options."""
        changes: dict[str, Any] = {"pass_configs": self.pass_configs}
        return self.plain.with_options(**changes, **({} if self.target is None else {"target": self.target}))

    def program(self) -> PrimFunc:
        with self._tracing():
            return self._checked(self.plain.get_tir(**self.arguments))

    def compile(self) -> JITKernel:
        function = self.function
        with self._tracing():
            self._checked(function.get_tir(**self.arguments))
        kernel: JITKernel = function.compile(**self.arguments)
        return kernel

    def inputs(self) -> dict[str, Any]:
        """The dynamic sizes and the scalars."""
        variables = _variables(self.program())
        return {key: value for key, value in self.run_time.items() if key in variables}

    def _compile_time_names(self) -> list[str]:
        run_time = self.plain._eager.runtime_parameters if self.plain._eager else ()
        parameters = self.plain.signature.parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return [*(name for name in named if name not in run_time), *_constants(self.plain)]

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """A misspelt key leaves an argument out, and it is the key that the user needs to hear of."""
        parameters, names = self.plain.signature.parameters, self._compile_time_names()
        optional = [name for name, each in parameters.items() if each.default is not inspect.Parameter.empty]
        missing = [name for name in names if name not in self.arguments and name not in optional]
        try:
            with user_errors(f"tracing {self.spec}"):
                yield
        except ArgumentError:
            if not missing:
                raise
            for key in self.run_time.keys() - self.lent:
                if did_you_mean(key, missing):
                    raise self._unknown(key, names) from None
            problem = f"{self.spec} needs a value for {', '.join(missing)}"
            raise ArgumentError(problem, None, f"Add {' '.join(f'{name}=...' for name in missing)}") from None

    def _checked(self, func: PrimFunc) -> PrimFunc:
        variables = _variables(func)
        for key in self.run_time:
            if key not in variables and key not in self.lent:
                raise self._unknown(key, [*self._compile_time_names(), *variables])
        return func

    def _unknown(self, key: str, names: Sequence[str]) -> ArgumentError:
        guess = did_you_mean(key, [*names, *OPTIONS, "target"])
        advice = [guess, f"Its parameters are {', '.join(names)}." if names else "It has no parameters."]
        if not guess:
            advice.append(f"The options are {', '.join(OPTIONS)}.")
        return ArgumentError(f"{self.spec} has no parameter or option named `{key}`", None, *advice)


def _variables(func: PrimFunc) -> list[str]:
    return [each.name for each in (*func.program.sizes, *func.program.params) if isinstance(each, Var)]


def parse_settings(words: Iterable[str]) -> dict[str, Any]:
    """
    >>> parse_settings(["M=4096", "dtype=float16", "causal=true", "block_N=[64,128]", "out=[float16, float32]"])
    {'M': 4096, 'dtype': 'float16', 'causal': True, 'block_N': [64, 128], 'out': ['float16', 'float32']}
    >>> parse_settings(["block_M=64,128", "shape=(4,4)"])
    {'block_M': [64, 128], 'shape': (4, 4)}
    """
    settings: dict[str, Any] = {}
    for word in words:
        key, _, text = (part.strip() for part in word.partition("="))
        if not key or not text:
            advice = "Write key=value with no spaces, and quote a list that has any: 'block_M=[64, 128]'."
            raise ArgumentError(f"{word!r} is not of the form key=value", None, advice)
        if key in settings:
            raise ArgumentError(f"`{key}` is given twice")
        try:
            value = _value(ast.parse(text, mode="eval").body)
            settings[key] = list(value) if isinstance(value, tuple) and text[0] != "(" else value
        except (SyntaxError, ValueError):
            if not text[0].isalpha() and text[0] not in "/_~":
                advice = "Give a number, a word, True, False, None, T.NAME, a 'quoted string' or a [list]."
                raise ArgumentError(f"the value in {word!r} cannot be read", None, advice) from None
            settings[key] = text
    return settings


def _value(node: ast.expr) -> Any:
    """A Python literal, in which a bare word is a string."""
    match node:
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.List(elts=items):
            return [_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item) for item in items)
        case ast.Attribute(value=owner, attr=name) if ast.unparse(node).startswith("T."):
            holder = T if isinstance(owner, ast.Name) else _value(owner)
            if name not in dir(holder):
                raise ArgumentError(f"there is no {ast.unparse(node)}", None, did_you_mean(name, dir(holder), most=1))
            return getattr(holder, name)
    return ast.literal_eval(node)


def _constants(function: JITFunction) -> list[str]:
    """The sizes that the body declares with `T.const`."""
    if function._definition is None or function.is_factory:
        return []
    calls = (node for node in ast.walk(function._definition.node) if isinstance(node, ast.Call))
    texts = (arg for call in calls if last_name(call) == "const" for arg in call.args[:1])
    return [name for text in texts if isinstance(text, ast.Constant) for name in _names_in(str(text.value))]


def _names_in(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _as_function(spec: str, subject: Any) -> JITFunction:
    if isinstance(subject, JITKernel):
        return jit(subject.prim_func, **subject._keywords)  # type: ignore[no-any-return]
    function = getattr(subject, "jit_function", subject)  # under `autotune`
    if isinstance(function, JITFunction):
        return function
    if not callable(function) or isinstance(function, type):
        advice = "Name a factory, an eager function, a T.prim_func or a compiled kernel."
        raise ProgramError(f"{spec} is no kernel, but of type {type(subject).__name__}", None, advice)
    return jit(function)  # type: ignore[no-any-return]
