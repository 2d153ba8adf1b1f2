"""`load`: from an export to a kernel that is checked and launched by the same code as a compiled one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilec.dtypes import BY_NAME, CODED, int64
from tilec.errors import NOWHERE, ArgumentError, DeviceError, PerformanceWarning
from tilec.hardware.targets import TARGETS, VECTOR_BYTES
from tilec.hardware.tma import Im2col
from tilec.ir.buffer import Buffer
from tilec.ir.expr import INF, Var
from tilec.ir.launch import Compiled, Launch, Requirement, SharedSpan, TensorMapSpec
from tilec.ir.program import Program
from tilec.options import Facts, Options
from tilec.runtime.aliasing.overlaps import Overlap
from tilec.runtime.aliasing.verdicts import SEPARATE
from tilec.runtime.driver import Device
from tilec.runtime.export.folder import ExportError, damaged, read_folder
from tilec.runtime.export.formulas import decode
from tilec.runtime.export.manifest import Entry, assumptions
from tilec.runtime.runnable import Runnable
from tilec.runtime.signature import Effects, Signature
from tilec.runtime.targets import capabilities_for
from tilec.runtime.variants import Variant, require_shared_memory
from tilec.toolchain.nvcc import Binary

Named = dict[str, Any]  # tensors, scalars and sizes
_WHAT_MAY_OVERLAP = (
    "A new export takes one tensor for both if that is safe for all sizes, and any overlap that its program declares."
)


class LoadedKernel(Runnable):
    """What `tilec.load` returns. It is called like a compiled kernel, and never compiles anything."""


def load(path: str | os.PathLike[str]) -> LoadedKernel:
    """The kernel that `kernel.export(path)` wrote. It needs neither nvcc nor the program."""
    folder = Path(path)
    try:
        manifest, files = read_folder(folder)
        if manifest["target"] not in TARGETS:
            problem = f"the export {folder} is for {manifest['target']}, a GPU that this tilec does not know"
            raise ExportError(problem, None, "Upgrade tilec.")
        signature, named = _signature(manifest)
        return LoadedKernel(signature, _StoredVariants(manifest, files, signature, named))
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise damaged(folder, f"its manifest does not follow the format ({error!r})") from None


def _signature(manifest: Entry) -> tuple[Signature, Named]:
    params = manifest["parameters"]
    numbers = [*manifest["sizes"], *(param for param in params if param["kind"] != "tensor")]
    named: Named = {entry["name"]: _variable(entry) for entry in numbers}
    tensors = [*manifest["scratch"], *(param for param in params if param["kind"] == "tensor")]
    named |= {entry["name"]: _buffer(entry, named) for entry in tensors}

    def those(entries: list[Entry], **wanted: str) -> tuple[Any, ...]:
        return tuple(named[entry["name"]] for entry in entries if wanted.items() <= entry.items())

    program = Program(
        manifest["name"], those(params), (), NOWHERE, sizes=those(manifest["sizes"]),
        pointers=frozenset(those(params, kind="pointer")), scratch=those(manifest["scratch"]),
        outputs=tuple(those(params).index(named[name]) for name in manifest["returns"]),
        requirements=_requirements(manifest["requires"], named),
    )  # fmt: skip
    touched = set(those(params, kind="tensor")) - set(those(params, access="none"))
    written, written_through = (set(those(params, kind=kind, access="write")) for kind in ("tensor", "pointer"))
    pointees = {named[param["name"]]: _buffer(param["tensor"], named) for param in params if "tensor" in param}
    return Signature(program, None, Effects(touched, written, written_through, pointees)), named


def _requirements(entries: list[Entry], named: Named) -> tuple[Requirement, ...]:
    return tuple((decode(entry["condition"], named), entry["message"], NOWHERE) for entry in entries)


def _variable(entry: Entry) -> Var:
    dtype = int64 if entry.get("kind") == "pointer" else BY_NAME[entry["dtype"]]
    return Var(entry["name"], dtype, entry.get("min", -INF), entry.get("max", INF), entry.get("multiple", 1))


def _buffer(entry: Entry, named: Named) -> Buffer:
    strides = _formulas(entry["strides"], named) if "strides" in entry else None
    shape, coded = _formulas(entry["shape"], named), CODED[entry["holds"]] if "holds" in entry else None
    return Buffer(entry["name"], shape, BY_NAME[entry["dtype"]], "global", NOWHERE, strides, coded=coded)


def _formulas(formulas: list[Any], named: Named) -> tuple[Any, ...]:
    return tuple(decode(formula, named) for formula in formulas)


def _launch(entry: Entry, named: Named) -> Launch:
    scratch = {each["name"]: _buffer(each, named) for each in entry["scratch"]}
    return Launch(
        entry["entry"], NOWHERE, _formulas(entry["grid"], named), entry["threads"], entry["shared_bytes"],
        tuple(_argument(argument, named | scratch) for argument in entry["arguments"]), frozenset(),
        tuple(SharedSpan(*tile) for tile in entry["shared_tiles"]), dependent_launch=entry["dependent_launch"],
        cluster=tuple(entry["cluster"]), cooperative=entry["cooperative"], scratch=tuple(scratch.values()),
        requirements=_requirements(entry.get("requires", []), named),
    )  # fmt: skip


def _argument(entry: Any, named: Named) -> Any:
    if not isinstance(entry, dict):
        return decode(entry, named)
    walk = entry.get("im2col")
    axes = _formulas(entry["dims"], named), _formulas(entry["strides"], named), tuple((walk or entry)["box"])
    im2col = Im2col(tuple(walk["lower"]), tuple(walk["upper"]), tuple(walk["strides"])) if walk else None
    modes = entry["swizzle"], entry["l2_promotion"], im2col
    return TensorMapSpec(named[entry["tensor"]], entry["data_type"], *axes, *modes)


class _Stored(NamedTuple):
    assumed: dict[Buffer | Var, int]
    in_place: set[tuple[int, int]]
    slow_paths: list[str]  # that no warning has told of yet
    variant: Variant


class _StoredVariants:
    """A call gets the first variant whose assumptions it meets."""

    def __init__(self, manifest: Entry, files: Mapping[str, Any], signature: Signature, named: Named) -> None:
        self.target, self._signature = TARGETS[manifest["target"]], signature
        first = manifest["variants"][0]
        hoped = tuple((named[name], divisor) for name, divisor in first["multiples"].items())
        position = {entry["name"]: at for at, entry in enumerate(manifest["parameters"])}

        def pairs(entry: Entry, key: str) -> set[tuple[int, int]]:
            return {(position[first], position[second]) for first, second in entry.get(key, ())}

        self._may_overlap = pairs(manifest, "may_overlap")
        self._variants: list[_Stored] = []
        for entry in manifest["variants"]:
            stem, launches = entry["name"], tuple(_launch(launch, named) for launch in entry["launches"])
            compiled = Compiled(files[f"{stem}.kernel.cu"], (), launches, (), (), hoped)
            variant = Variant(Options(), compiled, Binary(files[f"{stem}.ptx"], files[f"{stem}.cubin"], ""))
            assumed = {named[name]: n for name, n in (entry["alignments"] | entry["multiples"]).items()}
            slow_paths = [words for words in entry["slow_paths"] if words not in first["slow_paths"]]
            self._variants.append(_Stored(assumed, pairs(entry, "in_place"), slow_paths, variant))
        self.hopeful = self._variants[0].variant.compiled
        self.hoped_divisors = self.hopeful.hoped_divisors

    def needs_variant(self, overlap: Overlap) -> bool:
        params, first, second = self._signature.program.params, overlap.first, overlap.second
        pair = params.index(first), params.index(second)
        if pair in self._may_overlap or (isinstance(first, Var) and isinstance(second, Var)):
            return False
        if overlap.placement.is_in_place and any(pair in stored.in_place for stored in self._variants):
            return True
        problem = f"`{first.name}` and `{second.name}` share memory, and this export holds no variant for that"
        raise self._signature.error(problem, SEPARATE, _WHAT_MAY_OVERLAP)

    def get(self, facts: Facts) -> Variant:
        known, unmet = assumptions(self._signature, facts, self.hoped_divisors), []
        for assumed, in_place, slow_paths, variant in self._variants:
            if not in_place.issuperset(facts.overlaps):
                continue
            if not (unmet := [(x, n) for x, n in assumed.items() if known.get(x, 1) % n]):
                while slow_paths:
                    warnings.warn(slow_paths.pop(0), PerformanceWarning, stacklevel=2)
                return variant
        thing, n = unmet[0]
        need = f"aligned to {n} bytes" + (" and not empty" if n == VECTOR_BYTES else "")
        need = need if isinstance(thing, Buffer) else f"a multiple of {n}"
        raise ArgumentError(f"{self._signature.program.name}: this export needs `{thing.name}` to be {need}")

    def cubin_for(self, variant: Variant, card: Device) -> bytes:
        advice = f'Compile the program with target="{card.arch}" and export that, or pass host arrays to simulate.'
        if card.capability not in capabilities_for(self.target.name):
            problem = f"{self._signature.program.name} was exported for {self.target}; {card.name} is {card.arch}"
            raise DeviceError(problem, None, advice)
        require_shared_memory(variant, card, advice)
        return variant.binary.cubin

    def arch_for(self, card: Device) -> str:
        return self.target.name
