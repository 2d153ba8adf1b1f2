"""The arguments on which trials run. The user's functions are called here, in the user's process, and nowhere else."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilec.analysis.uniformity import Taint
from tilec.autotuner.estimates import variables_of
from tilec.autotuner.names import unknown_name
from tilec.autotuner.recipes import Recipe
from tilec.autotuner.settings import Settings
from tilec.autotuner.tensors import Packed, pack
from tilec.autotuner.trials import Bench
from tilec.dtypes import float8_e8m0fnu
from tilec.errors import ArgumentError
from tilec.ir import stmt as ir
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var
from tilec.ir.program import Program
from tilec.measuring.comparison import Tolerance
from tilec.measuring.inputs import TensorSupplyType, random_scales, require_values
from tilec.measuring.tensors import SupplyError, bits_of, listed, require_torch, strided_copy
from tilec.measuring.timers import Timer, time_with_flushes
from tilec.runtime.arrays import HOST, describe, device_of, is_tensor, is_torch, is_traced
from tilec.runtime.formulas import evaluate, show
from tilec.runtime.runnable import KernelParam
from tilec.runtime.signature import Call, Signature

chosen_inputs: ContextVar[Sequence[Any] | None] = ContextVar("chosen_inputs", default=None)
_ADVICE = "Give real inputs with `with set_autotune_inputs(...):`, or pass supply_prog"
_REFERENCE_ATOL = 0.01


@contextlib.contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Trials in this block run on copies of these arguments, given one by one or as a list."""
    token = chosen_inputs.set(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    try:
        yield
    finally:
        chosen_inputs.reset(token)


def parameter_types(program: Program) -> tuple[str, ...]:
    def spelled(formulas: Sequence[Expr]) -> str:
        return f"[{', '.join(map(show, formulas))}]"

    return tuple(
        f"{x.name}: {x.dtype}"
        + (spelled(x.shape) + (f" by {spelled(x.strides)}" if x.strides else "") if isinstance(x, Buffer) else "")
        for x in program.params
    )


def bind(signature: Signature, args: Sequence[Any]) -> Call:
    """Reads no tensor's memory, and waits for nothing."""
    signature.device(args)
    return signature.bind(args, lambda value, name: describe(value, name, device_of(value, name), 0))


def follows_addresses(program: Program) -> bool:
    """Whether it reaches memory through addresses that it loads. No copy of its arguments would hold that memory."""
    roots = {access.buffer.root for kernel in program.kernels for access in ir.accesses(kernel.body)}
    return any(root.address is not None and not root.address.variables & program.pointers for root in roots)


@dataclass(frozen=True)
class _Reference:
    arguments: Sequence[Any]  # after it ran on them
    results: list[Any]


class Case:
    """The inputs of the candidates that have the same parameters."""

    def __init__(
        self, recipe: Recipe, settings: Settings, call_inputs: Sequence[Any] | None, bucket: Mapping[str, int]
    ) -> None:
        self._program, self._settings, self._bucket = recipe.program, settings, bucket
        self._signature = Signature(recipe.program, recipe.out_idx)
        self._variables = variables_of(recipe.program)
        names = [var.name for var in self._variables]
        for name in (*settings.sizes, *bucket):
            if name not in names:
                raise unknown_name(f"`{name}` is no T.dynamic size or scalar of {self._program.name}", name, names)
        self._given = chosen_inputs.get()
        if (
            self._given is None
            and settings.supply_prog is None
            and len(call_inputs or ()) == len(self._signature.inputs)
        ):
            self._given = call_inputs
        self.sizes: dict[str, Any] = {**settings.sizes, **bucket}
        if self._given is not None:
            self.sizes = self._sizes_of(self._given) | dict(bucket)
            if any(map(is_traced, self._given)):  # under jax.jit there are shapes, and no values
                self.sizes, self._given = {**settings.sizes, **self.sizes}, None
        elif settings.supply_prog and not self.sizes.keys() >= set(names):
            self.sizes = self._sizes_of(self._inputs)

    def _sizes_of(self, args: Sequence[Any]) -> dict[str, Any]:
        values = bind(self._signature, args).values
        return {var.name: values[var] for var in self._variables if var in values}

    @property
    def whole_sizes(self) -> dict[str, int]:
        """The dynamic sizes and the integer scalars."""
        return {v.name: int(self.sizes[v.name]) for v in self._variables if v.name in self.sizes and v.dtype.is_integer}

    def require_values(self, scalars_too: bool) -> None:
        needed = self._variables if scalars_too else self._program.sizes
        require_values(self._program, needed, self.sizes, f'{_ADVICE}, or sizes={{"NAME": ...}}.')

    @property
    def _values(self) -> dict[Var, Any]:
        return {var: self.sizes[var.name] for var in self._variables if var.name in self.sizes}

    @functools.cached_property
    def _inputs(self) -> list[Any]:
        """The user's tensors and scalars, and a `Packed` for each tensor that is to be made up."""
        params = self._signature.inputs
        if self._given is None and (supply := self._settings.supply_prog):
            supplied = listed(supply([self._described(param) for param in params]))
            if wrong := [name for name, n in self._sizes_of(supplied).items() if self._bucket.get(name, n) != n]:
                problem = (
                    f"supply_prog ignores the shapes that it is given: `{wrong[0]}` must be {self._bucket[wrong[0]]}"
                )
                raise SupplyError(problem, self._program.loc)
            return supplied
        given = self._given or [None] * len(params)
        return [
            self._made_up(param) if self._given is None or self._depends_on_bucket(param) else arg
            for param, arg in zip(params, given, strict=True)
        ]

    def _described(self, param: Buffer | Var) -> KernelParam:
        values, extents = self._values, param.shape if isinstance(param, Buffer) else ()
        shape = tuple(int(evaluate(x, values)) if x.variables <= values.keys() else show(x) for x in extents)
        return KernelParam(param.name, param.dtype, shape, isinstance(param, Buffer))

    def _depends_on_bucket(self, param: Buffer | Var) -> bool:
        formulas = param.geometry if isinstance(param, Buffer) else (param,)
        return any(var.name in self._bucket for formula in formulas for var in formula.variables)

    def _made_up(self, param: Buffer | Var) -> Any:
        supply = self._settings.supply_type
        if param in self._program.pointers or (
            supply is TensorSupplyType.Auto and _holds_indices(param, self._program)
        ):
            problem = f"{self._program.name}: `{param.name}` says where to read or write, so it cannot be made up"
            raise SupplyError(problem, self._program.loc, f"{_ADVICE}.")
        if isinstance(param, Var):
            return self.sizes[param.name]
        packed = Packed(*self._signature.geometry(param, self._values), param.dtype.storage, 0, supply)
        if param.coded is float8_e8m0fnu:
            return replace(packed, content=random_scales([packed.nbytes], np.random.default_rng(0)))
        return packed

    @functools.cached_property
    def _real_inputs(self) -> list[Any]:
        """For the reference. The random state is left as it was."""
        inputs = list(map(self._without_answer, self._signature.inputs, self._inputs))
        if not any(isinstance(x, Packed) for x in inputs):
            return inputs
        torch = require_torch()
        is_cuda = torch.cuda.is_available()
        on_host = not is_cuda or any(is_tensor(x) and device_of(x, "an input") == HOST for x in self._inputs)
        with torch.random.fork_rng([torch.cuda.current_device()] if is_cuda else []):
            return [x.tensor("cpu" if on_host else "cuda") if isinstance(x, Packed) else x for x in inputs]

    @functools.cached_property
    def _read(self) -> set[Buffer]:
        return {buffer for kernel in self._program.kernels for buffer in ir.read(kernel.body)}

    def _without_answer(self, param: Buffer | Var, arg: Any) -> Any:
        """An output that holds the answer already would hide a lazy kernel, so its elements move on by one place.

        Poison would not do: a kernel may count on the value with which its caller has filled it.
        """
        if param not in self._signature.written or param in self._read or sum(x is arg for x in self._inputs) > 1:
            return arg
        if is_torch(arg):
            bits_of(moved := strided_copy(arg)).copy_(bits_of(arg.detach()).roll(1))
            return moved
        if isinstance(arg, np.ndarray):
            (moved := strided_copy(arg))[...] = np.roll(arg, 1)
            return moved
        return arg

    def _private_inputs(self) -> list[Any]:
        return [strided_copy(x) if is_tensor(x) else x for x in self._real_inputs]

    @functools.cached_property
    def reference(self) -> _Reference:
        assert self._settings.ref_prog is not None
        arguments = self._private_inputs()
        return _Reference(arguments, listed(self._settings.ref_prog(*arguments)))

    def time_reference(self) -> float | None:
        settings = self._settings
        if (reference := settings.ref_prog) is None or not require_torch().cuda.is_available():
            return None
        args = self._private_inputs()
        if any(is_tensor(x) and device_of(x, "an input") == HOST for x in args):
            return None
        backend = settings.backend or "event"
        return statistics.fmean(time_with_flushes(lambda: reference(*args), settings.warmup, settings.rep, backend))

    def bench(self, timer: type[Timer]) -> Bench:
        settings, signature, program = self._settings, self._signature, self._program
        inputs = self._real_inputs if settings.check == "reference" else self._inputs
        packed: dict[int, Packed] = {}  # a tensor that is passed twice stays one
        params: dict[Buffer | Var, Any] = {}
        for param, arg in zip(signature.inputs, inputs, strict=True):
            if param in program.pointers and not is_tensor(arg) and arg:
                raise SupplyError(f"a trial cannot copy `{param.name}`, which is an address", None, "Pass its tensor.")
            if is_tensor(arg) and (isinstance(param, Buffer) or param in program.pointers):
                arg = packed.get(id(arg)) or packed.setdefault(id(arg), pack(arg, param.name))
            params[param] = self.sizes.get(param.name, arg) if isinstance(param, Var) else arg
        for output in signature.outputs:
            params[output] = Packed(*signature.geometry(output, self._values), output.dtype.storage)

        def positions(chosen: Sequence[Buffer | Var]) -> list[int]:
            return [program.params.index(param) for param in chosen if isinstance(params[param], Packed)]

        stored = {var for root in signature.written if root.address is not None for var in root.address.variables}
        written = [param for param in program.params if param in signature.written or param in stored]
        read_memory = [params[param] for param in program.params if param in self._read or param in program.pointers]
        updated = [param for param in written if any(params[param] is each for each in read_memory)]
        compared: Sequence[Buffer | Var] = signature.outputs or written
        others = [x for x in written if x not in compared and isinstance(params[x], Packed)]
        expected, doubtful = None, []
        if settings.check == "reference" and not settings.manual_check_prog:
            expected = [None if x is None else _as_packed(x) for x in self._expected(compared)]
            for param in others:
                left = pack(self.reference.arguments[signature.inputs.index(param)], param.name)
                if not np.array_equal(left.content, params[param].content):  # type: ignore[arg-type]
                    expected.append(left)
                    doubtful.append(param)
            compared = [*compared, *doubtful]
        elif settings.check == "each other":
            compared = [*compared, *others]
            # An output that holds the answer already would hide a lazy kernel.
            params |= {param: replace(params[param], content=None) for param in written if param not in updated}
        return Bench(
            timer, [param.name for param in program.params], [params[param] for param in program.params],
            positions(written), positions(updated), positions(compared), expected, positions(doubtful),
            self._tolerance(), settings.early_stop_factor if settings.early_stop else None,
        )  # fmt: skip

    def _expected(self, compared: Sequence[Buffer | Var]) -> list[Any]:
        """What the reference returns; or, if that is nothing, what it left in its arguments."""
        reference, inputs = self.reference, self._signature.inputs
        if not reference.results and not self._signature.outputs:
            return [reference.arguments[inputs.index(param)] for param in compared]
        if len(reference.results) != len(compared):
            names = ", ".join(f"`{param.name}`" for param in compared)
            problem = (
                f"ref_prog returns {len(reference.results)} tensors, and the kernel gives {len(compared)}: {names}"
            )
            raise ArgumentError(problem, self._program.loc, "Return one for each, or None for one to leave unchecked.")
        return reference.results

    def _tolerance(self) -> Tolerance | None:
        settings = self._settings
        if settings.check == "reference":
            atol = _REFERENCE_ATOL if settings.atol is None else settings.atol
            return None if settings.manual_check_prog else Tolerance(settings.rtol, atol, settings.max_mismatched_ratio)
        # Two right candidates round differently, by as much as the narrowest type that the program computes in.
        types = {buffer.dtype for kernel in self._program.kernels for buffer in _computed(kernel.body)}
        rounding = max((2.0 ** (2 - dtype.mantissa) for dtype in types if dtype.is_float), default=0)
        rtol = max(settings.rtol, rounding)
        return None if settings.skip_check else Tolerance(rtol, settings.atol, settings.max_mismatched_ratio)


def _as_packed(result: Any) -> Packed:
    return pack(result if is_tensor(result) else np.asarray(result), "what ref_prog returns")


def _computed(body: ir.Block) -> Iterator[Buffer]:
    """The buffers that get anything but plain copies."""
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Gemm):
            yield stmt.c.buffer
        elif isinstance(stmt, ir.Atomic) or (isinstance(stmt, ir.Store) and not hasattr(stmt.value, "buffer")):
            yield stmt.place.buffer


def _holds_indices(param: Buffer | Var, program: Program) -> bool:
    if not isinstance(param, Buffer) or not param.dtype.is_integer or param.dtype.bits < 16:
        return False
    for kernel in program.kernels:
        tainted, clean = (Taint(kernel.body, (), is_source) for is_source in (lambda b: b is param, lambda b: False))
        for stmt in ir.walk(kernel.body):
            indices = [
                index for element in stmt.elements() if element.buffer.scope == "global" for index in element.args
            ]
            steering = [stmt.extent] if isinstance(stmt, ir.For) else indices
            if any(tainted.in_value(each) and not clean.in_value(each) for each in steering):
                return True
    return False
