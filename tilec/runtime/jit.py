"""`jit`: compiles a function on first use, and again for each new set of compile-time arguments."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from tilec.errors import ArgumentError, Loc, ProgramError, TilecError
from tilec.frontend import PrimFunc
from tilec.frontend.builder import NotTracing
from tilec.frontend.eager import EagerFunction, SizeSource, looks_eager
from tilec.frontend.source import Definition, are_same, parts_of
from tilec.frontend.untraced import untraced
from tilec.runtime import api, copying, shipping
from tilec.runtime.arrays import is_jax, is_tensor, row_major
from tilec.runtime.configs import Flags
from tilec.runtime.dynamo import untraced_call
from tilec.runtime.guards.memo import Memo
from tilec.runtime.guards.values import PLAIN, frozen
from tilec.runtime.kernel import JITKernel

__all__ = ["JITFunction", "jit"]

_ABSENT = object()


def _make_splitter(
    signature: inspect.Signature, name: str, runtime: Sequence[str], optional: Iterable[str]
) -> Callable[..., tuple[tuple[Any, ...], Hashable]]:
    """A function with this signature that returns its run-time arguments, and a key made of the others.

    It is generated, because Python binds arguments far faster than `inspect` does.
    """
    plain, defaults, keyword_defaults = [], [], {}
    for parameter in signature.parameters.values():
        plain.append(inspect.Parameter(parameter.name, parameter.kind))
        default = _ABSENT if parameter.default is parameter.empty else parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY:
            keyword_defaults[parameter.name] = default
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            defaults.append(default)
    if not plain or plain[-1].kind is not inspect.Parameter.VAR_KEYWORD:
        plain.append(inspect.Parameter("_tilec_sizes", inspect.Parameter.VAR_KEYWORD))
    *named, extra = (parameter.name for parameter in plain)
    key = [f"{x} if {x}.__class__ in _tilec_plain else _tilec_frozen({x})" for x in named if x not in runtime]
    key += [*(f"{x} is None" for x in optional), f"_tilec_frozen({extra}) if {extra} else None"]
    namespace: dict[str, Any] = {"_tilec_plain": PLAIN, "_tilec_frozen": frozen}
    tensors = "".join(f"{x}, " for x in runtime)
    exec(f"def split{inspect.Signature(plain)}: return ({tensors}), ({', '.join(key)},)", namespace)
    split = namespace["split"]
    split.__defaults__, split.__kwdefaults__, split.__qualname__ = tuple(defaults), keyword_defaults, name
    return split  # type: ignore[no-any-return]


def _stride(tensor: Any, dim: int) -> int:
    if is_jax(tensor):
        return row_major(tensor.shape)[dim]
    return int(tensor.stride()[dim] if hasattr(tensor, "stride") else tensor.strides[dim] // tensor.itemsize)


@dataclass
class _Instance:
    """The function with all its compile-time arguments and sizes fixed."""

    program: PrimFunc
    taken: tuple[int, ...] | None = None  # the run-time arguments that the kernel takes, unless it takes all
    kernel: JITKernel | None = None


@dataclass
class _Family:
    """The instances that have the same compile-time arguments, by the sizes that they read from their tensors."""

    sources: list[tuple[int, SizeSource]] = field(default_factory=list)
    instances: dict[tuple[int, ...], _Instance] = field(default_factory=dict)

    def __post_init__(self) -> None:
        reads = (
            (f"stride(args[{at}], {source.dim})" if source.is_stride else f"args[{at}].shape[{source.dim}]")
            + (f" * {source.factor}" if source.factor > 1 else "")
            + ", "
            for at, source in self.sources
        )
        # Runs on every call, so it is one expression.
        self.sizes: Callable[..., tuple[int, ...]] = eval(f"lambda args: ({''.join(reads)})", {"stride": _stride})


class JITFunction(copying.Shared):
    """What `tilec.jit` makes. Calling a factory returns a kernel; calling an eager function runs one."""

    def __init__(self, func: Callable[..., Any], options: Mapping[str, Any], definition: Definition | None) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func, self._options = func, dict(options)
        self._name = getattr(func, "__name__", type(func).__name__)
        self._families: Memo[_Family] = Memo(func)
        self._latest = self._families.latest
        self._kernels: weakref.WeakValueDictionary[object, JITKernel] = weakref.WeakValueDictionary()  # by program
        self._has_made_programs = False
        self._define(definition)

    def _define(self, definition: Definition | None) -> None:
        self._definition, self._parts = definition, _parts_of(self.func)
        self.signature = inspect.signature(self.func)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self.signature.parameters.values())
        self._eager: EagerFunction | None = None
        self._split = _make_splitter(self.signature, self._name, (), ())
        if definition is not None and looks_eager(definition):
            self._become_eager(definition)

    def _follow_function(self) -> None:
        """It may be given other code or defaults, as by a notebook's autoreload."""
        if not are_same(self._parts, _parts_of(self.func)):
            self._define(_definition_of(self.func))

    def _become_eager(self, definition: Definition) -> None:
        self._eager = eager = EagerFunction(definition)
        self._split = _make_splitter(self.signature, self._name, eager.runtime_parameters, sorted(eager.typed_in_body))

    def __repr__(self) -> str:
        return f"<tilec {'factory' if self.is_factory else 'function'} {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _jitted, (copying.name_of(self.func) or self.func, self._options)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    @property
    def is_factory(self) -> bool:
        return self._eager is None

    @property
    def _loc(self) -> Loc | None:
        return None if self._definition is None else self._definition.loc

    @untraced_call
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:  # a short cut past `_find`
            runtime, key = self._split(*args, **kwargs)
            entry = self._latest[key]
            family: Any = entry.value
            instance = family.instances[family.sizes(runtime)] if entry.holds() else None
        except (LookupError, TypeError, AttributeError):
            instance = None  # a first call or a wrong one
        if instance is None:
            instance, runtime = self._find(args, kwargs)
        kernel = instance.kernel or self._build(instance)
        if self._eager is None:
            return kernel
        if instance.taken is not None:
            runtime = tuple(runtime[position] for position in instance.taken)
        for value in runtime:
            if value is _ABSENT:
                raise self._missing(self._eager.runtime_parameters, self._split(*args, **kwargs)[0])
        return kernel._enter(runtime)

    @untraced
    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. An eager function's tensors may be left out, given its sizes by keyword."""
        instance = self._find(args, kwargs)[0]
        return instance.kernel or self._build(instance)

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        """The traced program for these arguments."""
        return self._find(args, kwargs)[0].program

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        """The CUDA source for these arguments."""
        return self.compile(*args, **kwargs).get_kernel_source()

    def runtime_args(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Those of a call's arguments that go on to the kernel. Any that the call leaves out are left out."""
        if self._eager is None:
            return ()
        runtime = self._arguments(args, kwargs)[0]
        if any(value is None for value in runtime):  # the body may not have declared that one
            with contextlib.suppress(TilecError):
                taken = self._find(args, kwargs)[0].taken
                runtime = runtime if taken is None else tuple(runtime[position] for position in taken)
        return tuple(value for value in runtime if value is not _ABSENT)

    def par_compile(
        self,
        configs: Iterable[Mapping[str, Any] | Sequence[Any]],
        num_workers: int | None = None,
        ignore_error: bool = False,
    ) -> list[JITKernel | None]:
        """`compile` for several sets of keyword or positional arguments. With `ignore_error`, a failure gives None."""
        instances: list[_Instance | None] = []
        for config in configs:
            args, kwargs = ((), dict(config)) if isinstance(config, Mapping) else (tuple(config), {})
            try:
                instances.append(self._find(args, kwargs)[0])
            except TilecError:
                if not ignore_error:
                    raise
                instances.append(None)
        wanted = list({id(one): one for one in instances if one is not None and one.kernel is None}.values())
        programs = [instance.program for instance in wanted]
        kernels = api.par_compile(
            programs, **self._compile_options(), num_workers=num_workers, ignore_error=ignore_error
        )
        for instance, kernel in zip(wanted, kernels, strict=True):
            instance.kernel = kernel and self._keep_sources(kernel)
        return [None if instance is None else instance.kernel for instance in instances]

    def with_options(self, **options: Any) -> JITFunction:
        """The same function with some of `jit`'s keywords changed. New `pass_configs` are added to the old."""
        _check_keywords(options)
        if "pass_configs" in options:
            options["pass_configs"] = {**(self._options["pass_configs"] or {}), **(options["pass_configs"] or {})}
        self._follow_function()
        return JITFunction(self.func, self._options | options, self._definition)

    def compile_time_arguments(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A call's values for the parameters that do not go on to the kernel, with the defaults."""
        self._arguments(args, kwargs)
        named = {k: v for k, v in kwargs.items() if self._takes_any or k in self.signature.parameters}
        bound = self.signature.bind_partial(*args, **named)
        bound.apply_defaults()
        runtime = self._eager.runtime_parameters if self._eager else ()
        return {name: value for name, value in bound.arguments.items() if name not in runtime}

    def _compile_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name != "debug_root_path"}

    def _build(self, instance: _Instance) -> JITKernel:
        """A trace that gave the same program as an earlier one gets that one's kernel."""
        digest = _digest(instance.program)
        if (kernel := self._kernels.get(digest)) is None:
            kernel = self._keep_sources(api.compile(instance.program, **self._compile_options()))
            self._kernels[digest] = kernel
        instance.kernel = kernel
        return kernel

    def _keep_sources(self, kernel: JITKernel) -> JITKernel:
        if self._options["debug_root_path"] is not None:
            folder, name = Path(self._options["debug_root_path"]), kernel.prim_func.program.name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.cu").write_text(kernel.get_kernel_source(), encoding="utf-8")
            (folder / f"{name}.ir").write_text(kernel.prim_func.script(), encoding="utf-8")
        return kernel

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], Hashable]:
        try:
            return self._split(*args, **kwargs)
        except TypeError as slip:
            raise ArgumentError(str(slip), self._loc) from None

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Instance, tuple[Any, ...]]:
        """The instance for a call, traced if it is new, and the call's run-time arguments."""
        self._follow_function()
        if self._eager is None:
            try:
                return self._trace_factory(args, kwargs), ()
            except NotTracing:
                if self._has_made_programs:
                    raise
                # Its kernel is in a macro; or it has no source, and this says so.
                self._become_eager(self._definition or Definition(self.func))
        return self._trace_eager(args, kwargs)

    def _trace_factory(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Instance:
        entry = self._families.find(self._arguments(args, kwargs)[1])
        if entry.value is not None:
            return entry.value.instances[()]
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as slip:
            raise ArgumentError(f"{self._name}(): {slip}", self._loc) from None
        with self._families.tracing(entry):
            program = self.func(*args, **kwargs)
        if not isinstance(program, PrimFunc):
            problem = f"`{self._name}` returned {program!r}, which is not a function decorated with T.prim_func"
            raise ProgramError(problem, self._loc, "A factory ends by returning the program that it defines.")
        self._has_made_programs = True
        entry.value = entry.value or _Family(instances={(): _Instance(program)})
        return entry.value.instances[()]

    def _missing(self, names: Iterable[str], values: Iterable[Any]) -> ArgumentError:
        name = next(name for name, value in zip(names, values, strict=True) if value is _ABSENT)
        return ArgumentError(f"`{self._name}` is called without its argument `{name}`", self._loc)

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """An eager call's compile-time arguments, with the tensors that are None; and its keywords that name none."""
        assert self._eager is not None
        parameters = self.signature.parameters
        extra = {name: value for name, value in kwargs.items() if name not in parameters}
        bound = self.signature.bind_partial(
            *args, **{k: v for k, v in kwargs.items() if self._takes_any or k not in extra}
        )
        bound.apply_defaults()
        values: dict[str, Any] = {}
        for name in parameters:
            value = bound.arguments.get(name, _ABSENT)
            if name in self._eager.runtime_parameters:
                if value is None and name in self._eager.typed_in_body:
                    values[name] = None
            elif value is _ABSENT:
                raise self._missing([name], [value])
            elif is_tensor(value):
                way_out = f"Annotate it, as in `{name}: T.Tensor(shape, dtype)`, or pass a list of its values."
                raise ArgumentError(f"the argument `{name}` is a tensor, but has no tensor type", self._loc, way_out)
            else:
                values[name] = value
        return values, extra

    def _size(self, tensor: Any, source: SizeSource) -> int:
        where = f"the size `{source.name}` is read from the argument `{source.parameter}`"
        if tensor is _ABSENT:
            raise ArgumentError(f"{where}, which is missing", self._loc, f"Pass it, or the keyword {source.name}=.")
        if not hasattr(tensor, "shape"):
            raise ArgumentError(f"{where}, which is not a tensor but a {type(tensor).__name__}", self._loc)
        if len(tensor.shape) != source.rank:
            problem = f"{where}, which must have {source.rank} dimensions, but has the shape {tuple(tensor.shape)}"
            raise ArgumentError(problem, self._loc)
        return (_stride(tensor, source.dim) if source.is_stride else int(tensor.shape[source.dim])) * source.factor

    def _trace_eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Instance, tuple[Any, ...]]:
        assert self._eager is not None
        names = self._eager.runtime_parameters
        runtime, key = self._arguments(args, kwargs)
        entry = self._families.find(key)
        if entry.value is not None:
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                return entry.value.instances[entry.value.sizes(runtime)], runtime
        values, extra = self._values(args, kwargs)
        if entry.value is None:
            with self._families.tracing(entry):
                found = self._eager.size_sources(values, extra)
            entry.value = entry.value or _Family([(names.index(source.parameter), source) for source in found])
        family = entry.value
        sizes = {source.name: self._size(runtime[at], source) for at, source in family.sources}
        with self._families.tracing(entry):
            program, taken = self._eager.trace(values, extra | sizes, set() if self._takes_any else set(extra))
        instance = _Instance(program, None if taken == names else tuple(map(names.index, taken)))
        return family.instances.setdefault(tuple(sizes.values()), instance), runtime


def _parts_of(func: object) -> tuple[object, ...]:
    return parts_of(func) if isinstance(func, FunctionType) else ()


def _definition_of(function: Callable[..., Any]) -> Definition | None:
    try:
        return Definition(function)
    except ProgramError:
        return None  # only a factory can do without its source


def _digest(func: PrimFunc) -> object:
    """Programs with the same digest are the same, down to their source lines."""
    try:
        return hashlib.sha256(shipping.dumps(func.program)).digest()
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return func


def _check_keywords(keywords: Iterable[str]) -> None:
    known = [name for name in inspect.signature(jit).parameters if name not in ("func", "unknown")]
    for keyword in keywords:
        if keyword not in known:
            raise ProgramError(f"jit has no keyword `{keyword}`", None, f"Its keywords are {', '.join(known)}.")


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: object = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, object] | None = None,
    compile_flags: Flags = None,
    debug_root_path: str | os.PathLike[str] | None = None,
    strict: bool = False,
    max_sms: int | None = None,
    **unknown: Any,
) -> Any:
    """Decorates a factory, which returns a `T.prim_func`, or an eager function, whose body is the kernel.

    The keywords are those of `tilec.compile`. `debug_root_path` is a folder for each kernel's IR and CUDA source.
    """
    _check_keywords(unknown)
    options = {
        "out_idx": out_idx, "execution_backend": execution_backend, "target": target, "target_host": target_host,
        "verbose": verbose, "pass_configs": pass_configs, "compile_flags": compile_flags,
        "debug_root_path": debug_root_path, "strict": strict, "max_sms": max_sms,
    }  # fmt: skip

    return functools.partial(_jitted, options=options) if func is None else _jitted(func, options)


@dataclass(frozen=True)
class _Traced:
    """The factory of a program that is traced already."""

    program: PrimFunc

    def __call__(self) -> PrimFunc:
        return self.program


def _jitted(function: Callable[..., Any], options: Mapping[str, Any]) -> JITFunction:
    if isinstance(function, PrimFunc):
        return JITFunction(_Traced(function), options, None)
    if not callable(function):
        raise ProgramError(f"jit decorates a function, not {function!r}", None, "Give its options by keyword.")
    return JITFunction(function, options, _definition_of(function))
