"""Version 1 of the export format: describes a kernel's parameters and launches as plain data.

A folder has `manifest.json`, and for each variant `<name>.kernel.cu`, `<name>.ptx` and `<name>.cubin`. The keys are:

- `format`, `version`: "tilec export", and 1.
- `name`, `target`: the program's name, and what the cubins are built for.
- `parameters`: in order, each with a `name` and a `kind`: "tensor", "scalar" or "pointer". Tensors and pointers have
  `access`: "read", "write", or "none" for one that may be absent. A pointer may have the `tensor` that is made of it.
- `returns`: the names of the parameters that a call allocates and returns.
- `sizes`: the dynamic sizes, described like scalars.
- `scratch`: tensors that each call allocates, and all its launches share.
- `requires`: each a `condition` that a call must meet, and the `message` if it does not.
- `may_overlap`: optional pairs of names whose memory may overlap in any way.
- `variants`: in order of preference. Each has a `name`, the `alignments` in bytes and the `multiples` that it assumes,
  optionally the pairs that it takes `in_place`, its `slow_paths` in words, and its `launches`.
- `files`: each file's SHA-256. Text is hashed as UTF-8 with LF line endings. `extras` are the C files, unchecked.
- `checksum`: the SHA-256 of all the other keys, as ASCII JSON with sorted keys and no spaces.

A tensor has a `dtype`, a `shape` of formulas and, unless it is row-major, `strides` in elements. One of a storage-only
type is described as its bytes, and names that type in `holds`. A scalar has a `dtype`, and may have `min`, `max` and
`multiple`. A launch has:

- `entry`: the function in the cubin.
- `grid`, `threads`, `cluster`: three formulas, a number, and three numbers. An empty grid is not launched.
- `cooperative`, `dependent_launch`: launch attributes; the first wins over the second.
- `shared_bytes`, `shared_tiles`: dynamic shared memory, and `[name, offset, bytes]` of its parts, for messages.
- `scratch`, `requires`: as above, for this launch alone. The second is optional, and is skipped if the grid is empty.
- `arguments`: each the name of a tensor (its address) or of a number (its value), a value of the launcher's, or a
  tensor map: an object with its `tensor`, and `data_type`, `dims`, `strides`, `box`, `swizzle` and `l2_promotion` for
  `cuTensorMapEncodeTiled`. For `cuTensorMapEncodeIm2col`, `im2col` stands in place of `box`: an object with that
  `box`, and the pixels' `lower` and `upper` corners and `strides`, along W and H.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tilec.errors import ProgramError
from tilec.hardware.targets import VECTOR_BYTES
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.launch import Launch, Requirement, TensorMapSpec
from tilec.options import Facts
from tilec.runtime.export.formulas import encode
from tilec.runtime.plan import Pairs
from tilec.runtime.signature import Signature
from tilec.runtime.variants import Variant

Entry = dict[str, Any]
Names = Mapping[Buffer | Var, str]


def describe_kernel(
    signature: Signature, target: str, variants: Sequence[tuple[Facts, Variant]], may_overlap: Pairs = ()
) -> Entry:
    """The variants come in order of preference. The first is named "aligned" if it assumes all that one can.

    `may_overlap` are the pairs of parameters that can share memory in any way, in every variant.
    """
    program = signature.program
    names = _named({}, (*program.params, *program.sizes, *program.scratch))
    described = [_variant(signature, facts, variant, names) for facts, variant in variants]
    for number, ((facts, _), entry) in enumerate(zip(variants, described, strict=True)):
        assumes = entry["alignments"] or entry["multiples"]
        is_aligned = not facts.alignments and not facts.divisors
        entry["name"] = "aligned" if is_aligned else f"partly_aligned_{number}" if assumes else "general"
        if facts.overlaps:
            entry["name"] += "_in_place"
    return {
        "name": program.name,
        "target": target,
        "parameters": [_parameter(signature, param, names) for param in program.params],
        "returns": [names[output] for output in signature.outputs],
        "sizes": [_number(size, names) for size in program.sizes],
        "scratch": [_tensor(buffer, names) for buffer in program.scratch],
        "requires": _requirements(program.requirements, names),
        "may_overlap": _pairs(may_overlap, signature, names),
        "variants": described,
    }


def _requirements(requirements: Iterable[Requirement], names: Names) -> list[Entry]:
    return [{"condition": encode(test, names), "message": words} for test, words, _ in requirements]


def _pairs(pairs: Pairs, signature: Signature, names: Names) -> list[list[str]]:
    return [[names[signature.program.params[at]] for at in pair] for pair in pairs]


def assumptions(signature: Signature, facts: Facts, hoped: Sequence[tuple[Var, int]]) -> dict[Buffer | Var, int]:
    """What each tensor's address, and each scalar or size, is taken to be a multiple of."""
    alignments, divisors = dict(facts.alignments), dict(facts.divisors)
    assumed: dict[Buffer | Var, int] = {
        param: alignments.get(position, VECTOR_BYTES)
        for position, param in enumerate(signature.program.params)
        if isinstance(param, Buffer) and param in signature.touched
    }
    assumed |= {variable: divisors.get(position, divisor) for position, (variable, divisor) in enumerate(hoped)}
    return {x: n for x, n in assumed.items() if n > (x.dtype.bytes if isinstance(x, Buffer) else 1)}


def _named(names: Names, things: Iterable[Buffer | Var]) -> Names:
    """A program may give one name to several things."""
    result = dict(names)
    for thing in things:
        name, number = thing.name, 1
        while name in result.values():
            name = f"{thing.name}_{(number := number + 1)}"
        result[thing] = name
    return result


def _parameter(signature: Signature, param: Buffer | Var, names: Names) -> Entry:
    is_written = param in signature.changed
    if isinstance(param, Buffer):
        access = "write" if is_written else "read" if param in signature.touched else "none"
        return {"kind": "tensor", **_tensor(param, names), "access": access}
    if param in signature.program.pointers:
        entry: Entry = {"kind": "pointer", "name": names[param], "access": "write" if is_written else "read"}
        if tensor := signature.pointees.get(param):
            with contextlib.suppress(ProgramError):  # its shape is no formula
                entry["tensor"] = _tensor(tensor, {**names, tensor: names[param]})
        return entry
    return {"kind": "scalar", **_number(param, names)}


def _tensor(buffer: Buffer, names: Names) -> Entry:
    entry = {"name": names[buffer], "dtype": str(buffer.dtype.storage)}
    entry |= {"holds": str(buffer.coded)} if buffer.coded else {}
    axes = {"shape": buffer.shape} | ({} if buffer.strides is None else {"strides": buffer.strides})
    return entry | {key: [encode(x, names) for x in exprs] for key, exprs in axes.items()}


def _number(variable: Var, names: Names) -> Entry:
    entry: Entry = {"name": names[variable], "dtype": str(variable.dtype.storage)}
    if not variable.dtype.is_float:
        entry |= {key: int(n) for key, n in (("min", variable.lo), ("max", variable.hi)) if math.isfinite(n)}
        entry |= {"multiple": variable.multiple} if variable.multiple > 1 else {}
    return entry


def _variant(signature: Signature, facts: Facts, variant: Variant, names: Names) -> Entry:
    assumed = assumptions(signature, facts, variant.compiled.hoped_divisors)
    remarks = (*variant.compiled.remarks, *variant.losses())
    return {
        "name": "",
        "alignments": {names[x]: n for x, n in assumed.items() if isinstance(x, Buffer)},
        "multiples": {names[x]: n for x, n in assumed.items() if isinstance(x, Var)},
        "in_place": _pairs(facts.overlaps, signature, names),
        "slow_paths": list(dict.fromkeys(f"{r.topic}: {r.message}" for r in remarks if r.verdict == "slow")),
        "launches": [_launch(launch, _named(names, launch.scratch)) for launch in variant.compiled.launches],
    }


def _launch(launch: Launch, names: Names) -> Entry:
    return {
        "entry": launch.entry,
        "grid": [encode(extent, names) for extent in launch.grid],
        "threads": launch.threads,
        "cluster": list(launch.cluster),
        "cooperative": launch.cooperative,
        "dependent_launch": launch.dependent_launch,
        "shared_bytes": launch.shared_bytes,
        "shared_tiles": [[span.name, span.offset, span.nbytes] for span in launch.shared_spans],
        "scratch": [_tensor(buffer, names) for buffer in launch.scratch],
        "requires": _requirements(launch.requirements, names),
        "arguments": list(_arguments(launch, names)),
    }


def _arguments(launch: Launch, names: Names) -> Iterator[Any]:
    for arg in launch.args:
        if isinstance(arg, TensorMapSpec):
            box: Entry = {"box": list(arg.box)}
            if arg.im2col:  # a reader that does not know this must not find a box
                box = {"im2col": box | {name: list(pair) for name, pair in asdict(arg.im2col).items()}}
            yield {
                "tensor": names[arg.tensor.root],
                "data_type": arg.dtype_code,
                "dims": [encode(extent, names) for extent in arg.dims],
                "strides": [encode(stride, names) for stride in arg.strides],
                **box,
                "swizzle": arg.swizzle_code,
                "l2_promotion": arg.l2_code,
            }
        else:
            yield names[arg.root] if isinstance(arg, Buffer) else encode(arg, names)
