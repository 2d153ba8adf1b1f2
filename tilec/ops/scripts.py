"""What one call of an operator comes down to: allocations, launches, and perhaps a few of torch's own operators.

A dry run of the call writes that down as a `Script`. It serves every call whose tensors have the same layouts.

    matmul(x, weight.T)         # x is [2, 8, 64]
    ->  tensors[2] = empty_strided((2, 8, 32), (256, 32, 1))
        launch(address of tensors[0], address of tensors[1], address of tensors[2])

Checks, views and the choice of a kernel leave no step. A view is a `Place` in one of the script's tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._library.utils import fill_defaults
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilec.autotuner.cases import bind
from tilec.ir.buffer import Buffer
from tilec.ops.blocks import Request, dry_run
from tilec.ops.tables import refusing_bad_tables
from tilec.ops.warming import build_all
from tilec.runtime.arrays import reach, require_storage
from tilec.runtime.frameworks import TORCH
from tilec.runtime.gpu import GpuPlan
from tilec.runtime.plan import Plan

Step = Callable[[list[Tensor]], object]
_ALLOCATIONS = frozenset(("empty", "new_empty", "empty_like", "empty_permuted", "empty_strided", "new_empty_strided"))
_FILLS = frozenset(("zero_", "fill_", "copy_", "mul_"))
# With views and pointwise operators, those whose results' layouts follow from their arguments', on any values.
_HARMLESS = frozenset((
    "_unsafe_view", "clone", "_to_copy", "sum", "zeros", "new_zeros", "zeros_like", "new_ones", "new_full", "full",
))  # fmt: skip


class UnscriptableError(Exception):
    """The call reads a tensor's values, draws random numbers, or does something else that a dry run must not."""


@dataclass(frozen=True, slots=True)
class Place:
    """A view of the script's tensor `number`. It starts `offset` bytes after that one."""

    number: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def view(self, tensors: Sequence[Tensor]) -> Tensor:
        tensor = tensors[self.number]
        if self.offset == 0 and (tensor.shape, tensor.stride(), tensor.dtype) == (self.shape, self.strides, self.dtype):
            return tensor
        start = (tensor.storage_offset() * tensor.element_size() + self.offset) // self.dtype.itemsize
        if tensor.dtype == self.dtype:
            return tensor.as_strided(self.shape, self.strides, start)
        return tensor.new_empty(0, dtype=self.dtype).set_(tensor.untyped_storage(), start, self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return reach(self.shape, self.strides) * int(self.dtype.itemsize)


def viewed(value: Any, tensors: Sequence[Tensor]) -> Any:
    """`value`, with a tensor for each `Place` in it."""
    if type(value) is Place:
        return value.view(tensors)
    if type(value) in (list, tuple):
        return type(value)([viewed(item, tensors) for item in value])
    return {name: viewed(item, tensors) for name, item in value.items()} if type(value) is dict else value


class OperatorCall(NamedTuple):
    """One of tilec's registered operators, with the dry run's tensors."""

    operator: Any
    args: tuple[Any, ...]
    output: Any


@dataclass
class Script:
    """Its tensors are the call's own, then those that it allocates, and then the results of torch's operators."""

    extents: list[tuple[int, int]]  # of each of the call's own, its elements from first to last, and their size
    allocators: list[Callable[[], Tensor]]
    steps: list[Step]
    written: list[int]  # of the call's own
    wholes: dict[Place, int]  # the allocations, in the layouts that they are made in

    def meets_overlap(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a kernel would write within another of the call's tensors, which their layouts do not tell."""
        starts = [tensor.data_ptr() for tensor in tensors]
        ends = [start + elements * size for start, (elements, size) in zip(starts, self.extents, strict=True)]
        others = range(len(tensors))
        return any(x != y and starts[x] < ends[y] and starts[y] < ends[x] for x in self.written for y in others)

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Appends to the call's tensors."""
        for tensor, (elements, size) in zip(tensors, self.extents, strict=True):
            if (tensor.storage_offset() + elements) * size > tensor.untyped_storage().nbytes():
                require_storage(tensor, "tensor")
        for allocate in self.allocators:
            tensors.append(allocate())
        for step in self.steps:
            step(tensors)
        if self.written:
            torch.autograd.graph.increment_version([tensors[number] for number in self.written])
        return tensors


@dataclass
class _TorchCall:
    function: Callable[..., Any]
    args: Any
    keywords: Any
    makes: Tensor | None


@dataclass
class DryRun(TorchDispatchMode):
    """Notes what a call does. No kernel runs, and no argument is written.

    A view is known by its storage. So the call gets the `stand_ins`, which share their memory with its tensors, and a
    storage with nothing.
    """

    stand_ins: list[Tensor]
    operator_calls: list[OperatorCall] = field(default_factory=list)
    _allocated: list[Tensor] = field(default_factory=list)
    _events: list[Request | _TorchCall] = field(default_factory=list)
    _roots: dict[int, Tensor] = field(default_factory=dict)  # by storage
    _numbers: dict[int, int] = field(default_factory=dict)  # likewise

    def __post_init__(self) -> None:
        super().__init__()
        self._roots = {_storage(tensor): tensor for tensor in self.stand_ins}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To skip it, torch would import it, which takes seconds. The callers' frames are skipped already."""
        return False

    def __enter__(self) -> None:
        """For this thread alone. torch's own also sets global flags, which threads could restore out of order."""
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        # The caller's hooks, such as those of a checkpoint, must not see what the dry run saves.
        hooks = saved_tensors_hooks(lambda _: None, lambda x: x) if has_saving_hooks() else contextlib.nullcontext()
        with hooks, dry_run(self._events.append), self:
            return function(*args, **keywords)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, name = kwargs or {}, function._opname
        if function.namespace == "tilec":
            operator = OPDEFS[function._schema.name]
            args, keywords = fill_defaults(function._schema, args, keywords)
            with self:
                output = operator._init_fn(*args, **keywords)
            self.operator_calls.append(OperatorCall(operator, args, output))
            return output
        if name in _FILLS:
            self._events.append(_TorchCall(function, args, keywords, None))
            return args[0]
        is_pointwise = torch.Tag.pointwise in function.tags and not function._schema.is_mutable
        if not (function.is_view or name in _ALLOCATIONS or name in _HARMLESS or is_pointwise):
            raise UnscriptableError
        if not isinstance(result := function(*args, **keywords), Tensor) or result.is_neg():
            raise UnscriptableError
        if result.is_cpu and getattr(args[0], "is_cpu", True) is False:  # the host is about to read it, as in `tolist`
            raise UnscriptableError
        if _storage(result) not in self._roots:
            if function.is_view:  # of a tensor from outside the call, such as the 0 of `x[i] = 0`
                raise UnscriptableError
            self._roots[_storage(result)] = result
            if name in _ALLOCATIONS:
                self._allocated.append(result)
            else:
                self._events.append(_TorchCall(function, args, keywords, result))
        return result

    def root_of(self, tensor: Tensor) -> Tensor:
        if (root := self._roots.get(_storage(tensor))) is None:  # such as a global, which a later call may find changed
            raise UnscriptableError
        return root

    def place_of(self, tensor: Tensor) -> Place:
        """Once the script is written."""
        root = self.root_of(tensor)
        offset = tensor.storage_offset() * tensor.element_size() - root.storage_offset() * root.element_size()
        return Place(self._numbers[_storage(root)], offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def places(self, value: Any) -> Any:
        return tree_map_only(Tensor, self.place_of, value)

    def script(self, results: Sequence[Tensor]) -> Script:
        """It makes all that the `results` view. Where one fills its allocation, that is made in its layout."""
        used = [*tree_leaves([(x.args, getattr(x, "keywords", None)) for x in self._events]), *results]
        needed = {_storage(tensor) for tensor in used if isinstance(tensor, Tensor)}
        allocated = [tensor for tensor in self._allocated if _storage(tensor) in needed]
        made = [x.makes for x in self._events if isinstance(x, _TorchCall) and x.makes is not None]
        self._numbers = {_storage(x): number for number, x in enumerate([*self.stand_ins, *allocated, *made])}
        layouts = {place.number: place for place in map(self.place_of, allocated)}
        for place in map(self.place_of, reversed(results)):
            if place.number in layouts and (place.offset, place.nbytes) == (0, layouts[place.number].nbytes):
                layouts[place.number] = place
        allocators = [
            functools.partial(torch.empty_strided, place.shape, place.strides, dtype=place.dtype, device=tensor.device)
            for place, tensor in zip(layouts.values(), allocated, strict=True)
        ]
        builds: list[Any] = []
        written: set[int] = set()
        steps = [
            self._launch(event, builds, written) if isinstance(event, Request) else self._torch_step(event)
            for event in self._events
        ]
        build_all(builds)
        extents = [(reach(tensor.shape, tensor.stride()), tensor.element_size()) for tensor in self.stand_ins]
        wholes = {place: number for number, place in layouts.items()}
        return Script(extents, [*allocators], steps, [number for number in written if number < len(extents)], wholes)

    def _torch_step(self, call: _TorchCall) -> Step:
        function, args, keywords = call.function, self.places(call.args), self.places(call.keywords)

        def run(tensors: list[Tensor]) -> Any:
            return function(*viewed(args, tensors), **viewed(keywords, tensors))

        return run if call.makes is None else lambda tensors: tensors.append(run(tensors))

    def _launch(self, request: Request, builds: list[Any], written: set[int]) -> Step:
        kernel, args = request.kernel, self.places(request.args)
        signature, variants = kernel._signature, kernel._variants
        if signature.program.pointers:  # a plan holds their addresses
            raise UnscriptableError
        call = bind(signature, request.args)
        plan = Plan(signature, variants, call)
        builds.append((variants, plan.facts_of(call)))
        places = {param: arg for param, arg in zip(signature.inputs, args, strict=True) if isinstance(param, Buffer)}
        written.update(place.number for param, place in places.items() if param in signature.changed)
        if not request.args[0].is_cuda:
            return functools.partial(_simulate, kernel, args)
        return _launcher(GpuPlan(plan, variants, TORCH, request.args[0].get_device()), list(places.values()))


def _simulate(kernel: Callable[..., Any], args: Sequence[Any], tensors: list[Tensor]) -> None:
    with refusing_bad_tables():
        kernel(*viewed(args, tensors))


def _launcher(plan: GpuPlan, places: Sequence[Place | None]) -> Step:
    current_stream, device = torch._C._cuda_getCurrentRawStream, plan.device
    # As in torch, an empty tensor has the address 0.
    starts = [(place.number, place.offset) if place and place.nbytes else (None, 0) for place in places]

    def launch(tensors: list[Tensor]) -> None:
        addresses = [0 if number is None else tensors[number].data_ptr() + offset for number, offset in starts]
        if plan.allocators:
            scratch = [allocate() for allocate in plan.allocators]
            addresses += map(Tensor.data_ptr, scratch)
        plan.launch((current_stream(device), *addresses))

    return launch


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def stand_in(tensor: Tensor) -> Tensor:
    if tensor.numel():
        require_storage(tensor, "tensor")
        memory = tensor.untyped_storage()[:]  # a new storage
        alias = tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    else:
        alias = tensor.new_empty_strided(tensor.shape, tensor.stride())
    return alias.requires_grad_(tensor.requires_grad)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
