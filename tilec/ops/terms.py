"""The values with which a user's function is called, and the recorder that notes what is done to them.

Types are settled here, by torch's rules. Every conversion is a step of its own, so a step's operands share one type.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilec.errors import ArgumentError
from tilec.ops.tensors import EIGHTS

# In a promotion, an operand gives way to one of a higher standing, unless its kind (bool, integer, float) is wider.
NUMBER, NO_DIMENSIONS, DIMENSIONS = range(3)
NARROW_FLOATS = (torch.float16, torch.bfloat16)
_TYPE_NAMES = {
    getattr(torch, name): name
    for name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "bfloat16", "float32",
        "float64",
    )
}  # fmt: skip
_ONE_ELEMENT = "Read one element at a time, as in table[i, j]."


class UnknownFunction(ArgumentError, AttributeError):
    """A formula uses a function or an attribute that no kernel computes."""


class Recorder:
    """A step is a name, the type of its result, and its operands, which are the numbers of earlier steps."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], tensors: list[torch.Tensor], device: torch.device | None
    ) -> None:
        self.steps: list[str] = []
        self.functions = functions
        self.tensors = tensors
        self.device = device

    def add(self, name: str, dtype: torch.dtype, operands: Sequence[object], standing: int = DIMENSIONS) -> Term:
        if dtype not in _TYPE_NAMES:
            advice = f"It computes in {', '.join(_TYPE_NAMES.values())}."
            raise ArgumentError(f"a function inside a kernel cannot compute in {dtype}", None, advice)
        text = f"{name} {_TYPE_NAMES[dtype]}"
        for operand in operands:
            text += f" {operand}"
        self.steps.append(text)
        return Term(self, len(self.steps) - 1, dtype, standing)

    def step(self, name: str, dtype: torch.dtype, terms: Sequence[Term]) -> Term:
        standing = NO_DIMENSIONS
        operands = []
        for term in terms:
            standing = max(standing, term.standing)
            operands.append(term.number)
        return self.add(name, dtype, operands, standing)

    def operand(self, value: Any) -> Any:
        """A term, or a Python number that has yet to be given a type."""
        if isinstance(value, Term):
            if value.recorder is not self:
                raise ArgumentError("a value was kept from another call of a function that runs inside a kernel")
            return value
        if isinstance(value, Row):
            return self.load(value.tensor, value.indices)  # which refuses it
        if isinstance(value, torch.Tensor):
            return self.load(value, [0] * value.dim() if value.numel() == 1 else [])
        if isinstance(value, bool):
            return True if value else False  # noqa: SIM210  # a branch makes torch.compile guard on it
        if _is_symbolic(value):
            return self._changing_number(value)
        if isinstance(value, (int, torch.SymInt, numbers.Integral)):
            if not -(2**63) <= int(value) < 2**63:
                raise ArgumentError(f"{value} does not fit in int64")
            return int(value)
        if isinstance(value, (float, torch.SymFloat, numbers.Real)):
            return float(value)
        raise ArgumentError(f"a {type(value).__name__} cannot take part in a kernel's arithmetic")

    def _changing_number(self, value: Any) -> Term:
        """What torch.compile has made symbolic reaches the kernel in a tensor, so that one kernel serves all values."""
        dtype = torch.int64 if isinstance(value, (int, torch.SymInt)) else torch.float64
        term = self.load(torch.ones((), dtype=dtype, device=self.device) * value, [])
        term.standing = NUMBER
        return term

    def cast(self, value: Any, dtype: torch.dtype) -> Term:
        value = self.operand(value)
        if not isinstance(value, Term):
            return self.add("constant", dtype, [int(value) if isinstance(value, bool) else value], NO_DIMENSIONS)
        return value if value.dtype == dtype else self.add("cast", dtype, [value.number], value.standing)

    def term(self, value: Any) -> Term:
        value = self.operand(value)
        return self.cast(value, promoted([value]))

    def index(self, tensor: torch.Tensor, index: Any) -> Term | Row:
        indices = _as_tuple(index)
        return Row(self, tensor, indices) if len(indices) < tensor.dim() else self.load(tensor, indices)

    def load(self, tensor: torch.Tensor, indices: Sequence[Any]) -> Term:
        if len(indices) != tensor.dim():
            problem = f"a captured tensor has {tensor.dim()} dimensions, and is read with {len(indices)} indices"
            raise ArgumentError(problem, None, _ONE_ELEMENT)
        terms = [self.term(index) for index in indices]
        for term in terms:
            if term.dtype.is_floating_point or term.dtype in (torch.bool, torch.uint8):  # to torch, those are masks
                raise ArgumentError(f"an index cannot be {term.dtype}", None, "Convert it with .long().")
        known = [number for number, other in enumerate(self.tensors) if other is tensor]
        if not known:
            self.tensors.append(tensor)
        slot = known[0] if known else len(self.tensors) - 1
        dtype = torch.float32 if tensor.dtype in EIGHTS else tensor.dtype
        standing = DIMENSIONS if terms else NO_DIMENSIONS
        return self.add("load", dtype, [slot, *[term.number for term in terms]], standing)

    def call(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Calls the function that torch knows by this name. With a trailing underscore, it works in place."""
        if name.endswith("_") and name[:-1] in self.functions:
            return self.overwrite(args[0], self.call(name[:-1], args, keywords))
        self.require_known(name)
        args = [self.operand(arg) if isinstance(arg, Row) else arg for arg in args]
        try:
            return self.functions[name](self, *args, **keywords)
        except TypeError as slip:
            given = ", ".join([*["..." for _ in args], *[f"{keyword}=..." for keyword in keywords]])
            raise ArgumentError(f"`{name}({given})` cannot run inside a kernel in this form") from slip

    def require_known(self, name: str) -> None:
        if name not in self.functions:
            known = ", ".join(sorted([each for each in self.functions if each.isidentifier() and each[0] != "_"]))
            raise UnknownFunction(f"`{name}` cannot run inside a kernel", None, f"These can: {known}.")

    def overwrite(self, target: Any, value: Term) -> Term:
        """Every name of `target` sees the new value, in the old type."""
        if not isinstance(target, Term) or target.is_index:
            advice = "Write `x = x + y`, or use the function without the underscore."
            raise ArgumentError("an index or a captured tensor cannot be changed in place", None, advice)
        if _kind(value.dtype) > _kind(target.dtype):
            raise ArgumentError(f"a result of {value.dtype} cannot be stored in place in a value of {target.dtype}")
        target.number = self.cast(value, target.dtype).number
        return target


def _is_symbolic(value: Any) -> bool:
    """To torch.compile, a symbolic number is an int or a float."""
    kinds = (int, float) if torch.compiler.is_dynamo_compiling() else (torch.SymInt, torch.SymFloat)
    return isinstance(value, kinds) and not torch.fx.experimental.symbolic_shapes.has_static_value(value)


def promoted(operands: Sequence[Any]) -> torch.dtype:
    """`torch.result_type`, of terms and Python numbers."""
    if len(operands) == 1 and standing_of(operands[0]) != NUMBER:
        return operands[0].dtype
    groups: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        standing = standing_of(operand)
        dtype = operand.dtype if standing != NUMBER else _number_type(operand)
        other = groups[standing]
        groups[standing] = dtype if other is None or other == dtype else _common(other, dtype)
    result, *others = [dtype for dtype in groups if dtype is not None]
    for higher in others:
        result = result if _kind(result) > _kind(higher) else higher
    return result


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _common(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """torch itself promotes neither uint16 nor uint32."""
    a, b = [torch.int64 if dtype in (torch.uint16, torch.uint32) else dtype for dtype in (a, b)]
    return torch.promote_types(a, b)


def standing_of(operand: Any) -> int:
    return operand.standing if isinstance(operand, Term) else NUMBER


def _number_type(number: Any) -> torch.dtype:
    if isinstance(number, Term):
        return torch.get_default_dtype() if number.dtype.is_floating_point else number.dtype
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64


def first_term(values: Sequence[Any]) -> Operand | None:
    """Among a call's arguments, and the indices in them."""
    for value in values:
        term = first_term(value) if isinstance(value, (tuple, list)) else value
        if isinstance(term, Operand):
            return term
    return None


def name_of(function: Any) -> str:
    """x.where(condition, y) is torch.where(condition, x, y). torch.export calls those of Python's `operator`."""
    name = f"{function.__name__}"
    if function is getattr(operator, name, None):
        return f"__{name.strip('_')}__"
    return "Tensor.where" if function is torch.Tensor.where else name


class Operand:
    """It takes Python's operators, and torch's and tilec's elementwise functions."""

    recorder: Recorder
    device = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        term = first_term([*args, *(kwargs or {}).values()])
        return NotImplemented if term is None else term.recorder.call(name_of(function), args, kwargs or {})

    def _record_call(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """For a function of tilec.language. A few mean something else than torch's of the same name."""
        name = name.removeprefix("__")
        return self.recorder.call(f"T.{name}" if f"T.{name}" in self.recorder.functions else name, args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.recorder.require_known(name.removesuffix("_"))
        return functools.partial(_call_method, name, self)

    def __bool__(self) -> bool:
        advice = "Use torch.where(condition, a, b), and & or | between conditions."
        raise ArgumentError("this function runs inside a kernel, where Python cannot branch on a value", None, advice)

    def __float__(self) -> float:
        advice = "Use torch's function of that name, not the one in `math`."
        raise ArgumentError("this function runs inside a kernel, where a value is no Python number", None, advice)

    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # makes numpy's numbers defer to the reflected operators


class Term(Operand):
    """One value inside the kernel."""

    def __init__(self, recorder: Recorder, number: int, dtype: torch.dtype, standing: int) -> None:
        self.recorder = recorder
        self.number = number
        self.dtype = dtype
        self.standing = standing
        self.is_index = False


class Row(Operand):
    """What `table[h]` gives when the table has more dimensions, so that `table[h][j]` is an element."""

    def __init__(self, recorder: Recorder, tensor: torch.Tensor, indices: tuple[Any, ...]) -> None:
        self.recorder = recorder
        self.tensor = tensor
        self.indices = indices

    def __getitem__(self, index: Any) -> Term | Row:
        return self.recorder.index(self.tensor, (*self.indices, *_as_tuple(index)))

    __iter__ = None  # or Python would index it without end


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _call_method(name: str, term: Operand, *args: Any, **keywords: Any) -> Any:
    return term.recorder.call("Tensor.where" if name == "where" else name, (term, *args), keywords)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Operand, *others: Any) -> Any:
        return self.recorder.call(name, (self, *others), {})

    return method


OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
for _name in OPERATORS:
    setattr(Operand, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(Operand, f"__r{_name}__", _operator(f"__r{_name}__"))
    setattr(Operand, f"__i{_name}__", _operator(f"__i{_name}__"))
for _name in ("pos", "neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Operand, f"__{_name}__", _operator(f"__{_name}__"))
