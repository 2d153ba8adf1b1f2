"""`kernel.export`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from dataclasses import astuple, replace
from pathlib import Path

from tilec.errors import ProgramError, ResourceError, TilecWarning
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.options import Facts
from tilec.runtime.aliasing.verdicts import overlaps_for_any_sizes
from tilec.runtime.export.c_launcher import c_header, c_source, c_symbol
from tilec.runtime.export.folder import Content, write_folder
from tilec.runtime.export.manifest import assumptions, describe_kernel
from tilec.runtime.signature import Signature
from tilec.runtime.variants import HOPEFUL, Variant, Variants
from tilec.toolchain.file_names import without_paths


def export_kernel(signature: Signature, variants: Variants, path: Path, c: bool | str) -> None:
    symbol = c_symbol(signature.program.name, c)
    hoped = variants.get(HOPEFUL).compiled.hoped_divisors
    pairs = overlaps_for_any_sizes(signature, variants.options.insert_barriers)
    least = _least_facts(signature, variants)
    facts = {*(each for each in variants.built if not each.overlaps), least}
    if pairs.in_place:
        called = (each for each in variants.built if each.overlaps)
        wanted = (replace(each, overlaps=pairs.in_place) for each in (HOPEFUL, least, *called))
        facts |= {each for each in wanted if _obstacle(variants, each) is None}
    room = max((each.tile_room for each in variants.built if each.tile_room), key=math.prod, default=())
    facts = {replace(each, tile_room=room) for each in facts}  # that of the largest call so far
    # A variant that assumes more than another comes before it.
    demands = {each: assumptions(signature, each, hoped) for each in facts}
    order = sorted(facts, key=lambda each: (-math.prod(demands[each].values()), astuple(each)))
    held = [(each, variants.unannounced(each)) for each in order]
    kernel = describe_kernel(signature, variants.target.name, held, pairs.in_any_way)
    files: dict[str, Content] = {}
    for entry, (_, variant) in zip(kernel["variants"], held, strict=True):
        files |= _files(entry["name"], variant)
    extras = {}
    if symbol:
        cubins = [variant.binary.cubin for _, variant in held]
        extras = {f"{symbol}.h": c_header(kernel, symbol), f"{symbol}.cu": c_source(kernel, cubins, symbol)}
    write_folder(path, kernel, files, extras)


def _files(name: str, variant: Variant) -> dict[str, Content]:
    """The dotted suffix keeps the source apart from a launch function of any name."""
    source, binary = without_paths(variant.compiled.source)[0], variant.binary
    return {f"{name}.kernel.cu": source, f"{name}.ptx": binary.ptx, f"{name}.cubin": binary.cubin}


def _obstacle(variants: Variants, facts: Facts) -> ProgramError | ResourceError | None:
    try:
        variants.translated(facts)
    except (ProgramError, ResourceError) as error:
        return error
    return None


def _least_facts(signature: Signature, variants: Variants) -> Facts:
    """Those that assume nothing, or as little as a program that asks for TMA by name can do with."""
    hoped = variants.hoped_divisors
    hopes = assumptions(signature, HOPEFUL, hoped)

    def without(dropped: Collection[Buffer | Var]) -> Facts:
        params = enumerate(signature.program.params)
        alignments = tuple((at, x.dtype.bytes) for at, x in params if isinstance(x, Buffer) and x in dropped)
        return Facts(alignments, tuple((at, 1) for at, (variable, _) in enumerate(hoped) if variable in dropped))

    if (error := _obstacle(variants, without(hopes))) is None:
        return without(hopes)
    dropped: list[Buffer | Var] = []
    for hope in hopes:
        if _obstacle(variants, without([*dropped, hope])) is None:
            dropped.append(hope)
    kept = ", ".join(f"`{hope.name}`" for hope in hopes if hope not in dropped)
    message = (
        f"the export of {signature.program.name} refuses calls with {kept} not aligned, since then {error.message}"
    )
    warnings.warn(message, TilecWarning, stacklevel=4)
    return without(dropped)
