"""A call with JAX arrays, traced or not. They never change, so what the kernel writes is returned."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var, as_int
from tilec.options import Facts
from tilec.runtime import driver
from tilec.runtime.arrays import Array, is_jax, is_tensor, is_traced, outline, reach, row_major
from tilec.runtime.frameworks import Shape
from tilec.runtime.host import poisoned
from tilec.runtime.plan import Geometry, Plan
from tilec.runtime.xla.handler import target_name

if TYPE_CHECKING:
    from tilec.runtime.runnable import Runnable

_HOST = "cpu"


def call_with_jax(kernel: Runnable, args: Sequence[Any]) -> Any:
    call = _JaxCall(kernel, args)
    operands = call.operands(args)
    if any(map(is_traced, operands)):
        results = _by_platform(call, operands)
    else:
        device = next(iter(next(filter(is_jax, args)).devices()))
        with jax.default_device(device):
            is_simulated = device.platform == _HOST
            results = map(jnp.asarray, call.simulate(*operands)) if is_simulated else call.launch(device, *operands)
    results = list(results)
    return results[0] if len(results) == 1 else results


def _by_platform(call: _JaxCall, operands: Sequence[Any]) -> Any:
    """Where a traced function runs is settled only when it is compiled."""
    if jax.default_backend() == _HOST:
        return call.simulate_later(*operands)
    launch = functools.partial(call.launch, jax.local_devices()[0])
    return jax.lax.platform_dependent(*operands, cpu=call.simulate_later, cuda=launch)


class _JaxCall:
    """Checked arguments. It holds no array, since the simulator's callback outlives the trace."""

    def __init__(self, kernel: Runnable, args: Sequence[Any]) -> None:
        self._kernel, self._signature = kernel, (signature := kernel._signature)
        signature.require_count(args)
        given = dict(zip(signature.inputs, args, strict=True))
        self._passed: list[Buffer | Var] = []
        for param, arg in given.items():
            if not self._is_scalar(param):
                if is_tensor(arg):
                    self._require_type(param.name, arg.dtype)
                    self._passed.append(param)
            elif isinstance(param, Var) and is_traced(arg):
                self._require_traceable(param, arg)
                self._passed.append(param)
        self._call = signature.bind(args, self._describe)
        self._geometries: dict[Any, Geometry] = {x: (a.shape, a.strides) for x, a in self._call.arrays.items()}
        self._geometries |= {buffer: signature.geometry(buffer, self._call.values) for buffer in signature.outputs}
        self._updated = [param for param in self._passed if param in signature.changed]
        self._types: dict[Buffer | Var, Any] = {}  # of the results
        for output in signature.outputs:
            self._require_type(output.name, output.dtype.as_numpy())
            self._types[output] = jax.ShapeDtypeStruct(self._geometries[output][0], output.dtype.as_numpy())
        self._types |= {x: jax.ShapeDtypeStruct(given[x].shape, given[x].dtype) for x in self._updated}
        if not self._types:
            raise signature.error("it returns nothing and writes none of its arguments, so JAX would never run it")

    def _require_type(self, name: str, dtype: Any) -> None:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            advice = 'Call jax.config.update("jax_enable_x64", True) first.'
            raise self._signature.error(f"`{name}` has dtype {dtype}, which JAX would narrow", advice)

    def _require_traceable(self, param: Var, arg: Any) -> None:
        signature, is_real = self._signature, jnp.issubdtype(arg.dtype, jnp.floating)
        tensors = (x for x in (*signature.inputs, *signature.allocated) if isinstance(x, Buffer))
        if any(param in formula.variables for tensor in tensors for formula in tensor.geometry):
            advice = "Pass a Python number; under jax.jit, name it in static_argnums."
            raise signature.error(f"`{param.name}` sets a tensor's shape or strides, so it cannot be traced", advice)
        if arg.shape or (is_real and not param.dtype.is_float):
            raise signature.error(f"`{param.name}` must be a number of type {param.dtype}, but is {jax.typeof(arg)}")

    def _is_scalar(self, param: Buffer | Var) -> bool:
        return isinstance(param, Var) and param not in self._signature.program.pointers

    def operands(self, args: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._signature.inputs, args, strict=True))
        return [_widened(given[x], x.dtype.is_float) if self._is_scalar(x) else given[x] for x in self._passed]

    def _describe(self, value: Any, name: str) -> Array:
        """A JAX array has no strides of its own, so it takes any fixed ones that the program declares."""
        array = outline(value)
        param = next(param for param in self._signature.inputs if param.name == name)
        if isinstance(param, Buffer) and param.strides and len(param.strides) == len(array.shape):
            fixed = tuple(n for stride in param.strides if (n := as_int(stride)) is not None)
            array.strides = fixed if len(fixed) == len(array.shape) else array.strides
        return array

    def simulate(self, *operands: Any) -> list[Any]:
        args: dict[Any, Any] = {**self._call.values, **dict(zip(self._passed, map(np.asarray, operands), strict=True))}
        for param in self._passed:
            if isinstance(param, Buffer):
                values, args[param] = args[param], poisoned(*self._geometries[param], param.dtype)
                args[param][...] = values
            else:
                args[param] = args[param].item() if self._is_scalar(param) else args[param].copy()
        returned = self._kernel.simulate(*map(args.get, self._signature.inputs))
        outputs = [] if returned is None else returned if isinstance(returned, list) else [returned]
        return [np.array(array, order="C") for array in (*outputs, *map(args.get, self._updated))]

    def simulate_later(self, *operands: Any) -> list[Any]:
        return list(jax.pure_callback(self.simulate, list(self._types.values()), *operands, vmap_method="sequential"))

    def launch(self, device: Any, *operands: Any) -> list[Any]:
        signature, variants = self._signature, self._kernel._variants
        card = driver.device(device.local_hardware_id or 0)
        name = target_name(signature, variants, self._facts(), card)
        strided = {x: geometry for x, geometry in self._geometries.items() if not _is_row_major(*geometry)}
        stored = [_spread(x, *strided[p]) if p in strided else x for p, x in zip(self._passed, operands, strict=True)]
        types = [
            jax.ShapeDtypeStruct((reach(*self._geometries[x]),), each.dtype) if x in strided else each
            for x, each in self._types.items()
        ]
        aliases = {self._passed.index(x): list(self._types).index(x) for x in self._updated}
        arrays = {**dict(zip(self._passed, stored, strict=True)), **dict(zip(self._types, types, strict=True))}
        nbytes = {x: math.prod(array.shape) * array.dtype.itemsize for x, array in arrays.items()}
        places = " ".join(self._place(x, nbytes) for x in (*signature.program.params, *signature.program.sizes))
        results = jax.ffi.ffi_call(name, types, vmap_method="sequential", input_output_aliases=aliases)(
            *stored, places=places
        )
        return [x[_positions(*strided[p])] if p in strided else x for p, x in zip(self._types, results, strict=True)]

    def _facts(self) -> Facts:
        """XLA aligns its buffers. Of a traced scalar nothing is known."""
        variants = self._kernel._variants
        facts = Plan(self._signature, variants, self._call).facts(dict.fromkeys(self._geometries, 0))
        hoped = enumerate(variants.hoped_divisors)
        divisors = dict(facts.divisors) | {at: 1 for at, (variable, _) in hoped if variable in self._passed}
        return Facts(facts.alignments, tuple(sorted(divisors.items())), tile_room=facts.tile_room)

    def _place(self, param: Buffer | Var, nbytes: Mapping[Buffer | Var, int]) -> str:
        """In the words of handler.inc."""
        if param in self._types:
            result = f"r{list(self._types).index(param)}:{nbytes[param]}"
            return f"{result}={self._passed.index(param)}" if param in self._updated else result
        if param in self._passed:
            operand = self._passed.index(param)
            return f"s{operand}" if self._is_scalar(param) else f"a{operand}:{nbytes[param]}"
        value = self._call.values.get(param, 0) if isinstance(param, Var) else 0
        if isinstance(param, Var) and param.dtype.is_float:
            return f"f{int.from_bytes(struct.pack('<d', value), 'little')}"
        return f"{'i' if value < 0 else 'u'}{value}"


def _widened(scalar: Any, is_float: bool) -> Any:
    """In one of the types that the handler reads."""
    if is_float:
        return scalar.astype(jnp.float64 if scalar.dtype.itemsize == 8 else jnp.float32)
    return scalar if scalar.dtype.itemsize >= 4 else scalar.astype(jnp.int32)


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape), strict=True))


def _positions(shape: Shape, strides: Shape) -> Any:
    """Each element's place in memory."""
    return sum(index * stride for index, stride in zip(jnp.indices(shape, sparse=True), strides, strict=True))


def _spread(values: Any, shape: Shape, strides: Shape) -> Any:
    return jnp.zeros(reach(shape, strides), values.dtype).at[_positions(shape, strides)].set(values)
