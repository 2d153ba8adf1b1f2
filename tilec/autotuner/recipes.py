"""A candidate's traced program with its options, and the two jobs that turn it into an estimate and a kernel."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilec.autotuner.model.estimates import Estimate, Planned, facts_of
from tilec.autotuner.model.rates import Rates
from tilec.autotuner.workers import Failure, reason_of
from tilec.errors import ProgramError, ResourceError, TilecError
from tilec.frontend import PrimFunc
from tilec.hardware.targets import Target
from tilec.ir.buffer import Buffer
from tilec.ir.printer import format_expr, format_program
from tilec.ir.program import Program
from tilec.options import Options
from tilec.runtime import shipping
from tilec.runtime.configs import make_options
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature
from tilec.runtime.targets import parse_target
from tilec.runtime.variants import Variants
from tilec.toolchain import cache

Sizes = Mapping[str, int | float]


@dataclass(frozen=True)
class Recipe:
    program: Program
    out_idx: Any
    target: Target
    options: Options
    strict: bool

    @staticmethod
    def of(func: object, keywords: Mapping[str, Any], default_target: Target) -> Recipe:
        """`keywords` are those of `tilec.compile`."""
        if not isinstance(func, PrimFunc):
            raise ProgramError(f"the function returned {func!r}, which is not decorated with T.prim_func")
        program, target = func.program, keywords.get("target")
        options = make_options(program, *map(keywords.get, ("pass_configs", "compile_flags", "max_sms")))
        target = default_target if target in (None, "auto", "cuda") else parse_target(target)
        return Recipe(program, keywords.get("out_idx"), target, options, bool(keywords.get("strict")))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the program and its options, and not with its file, its lines or its process."""
        usual = Options()
        parts: list[object] = [format_program(self.program)]
        parts += [(k, v) for k, v in sorted(dataclasses.asdict(self.options).items()) if v != getattr(usual, k)]
        for kernel in self.program.kernels:
            order = kernel.block_order and (kernel.block_order.panel, kernel.block_order.order)
            parts += [order, kernel.min_blocks_per_sm, kernel.cluster, kernel.prelude]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    @functools.cached_property
    def annotations(self) -> str:
        """A digest of what the program says and its printed form leaves out.

        Stored results hold this and `fingerprint`, so a change to what either covers makes them all miss.
        """
        parts: list[object] = [(x.name, str(x.coded)) for x in self.program.params if isinstance(x, Buffer) and x.coded]
        for kernel in self.program.kernels:
            registers = kernel.role_registers
            parts += [
                sorted((buffer.name, format_expr(value)) for buffer, value in kernel.safe_values.items()),
                sorted(buffer.name for buffer in kernel.may_alias),
                sorted((buffer.name, each.counts, each.for_cluster) for buffer, each in kernel.mbarriers.items()),
                registers and (registers.producer, registers.consumer),
                sorted((buffer.name, _table_of(layout)) for buffer, (layout, _) in kernel.layouts.items()),
            ]
        return cache.key_of(parts)[:16]


def _table_of(layout: object) -> list[int]:
    """Where the user's function puts each element. Other layouts are printed in full."""
    values = getattr(layout, "values", None)
    return [] if values is None else np.ravel(values).tolist()


class Unfit(NamedTuple):
    reason: str


class Scheduled(NamedTuple):
    estimate: Estimate
    digest: str


class Built(NamedTuple):
    kernel: bytes  # takes its outputs as arguments, so that they can be poisoned
    estimate: Estimate | None  # where ptxas made the compiler step back
    spill_bytes: int
    is_serialised: bool


def schedule(recipe: Recipe, sizes: Sizes, rates: Rates) -> Scheduled | Unfit | Failure:
    try:
        planned = Planned(recipe.program, recipe.target, recipe.options, facts_of(recipe.program, sizes))
    except ResourceError as error:
        return Unfit(reason_of(error))
    except TilecError as error:
        return Failure(reason_of(error))
    return Scheduled(planned.estimate(sizes, rates), planned.digest())


def build(recipe: Recipe, sizes: Sizes, rates: Rates, uses_cache: bool) -> Built | Failure:
    (cache.enable_cache if uses_cache else cache.disable_cache)()
    program = dataclasses.replace(recipe.program, outputs=())
    facts = facts_of(program, sizes)
    try:
        variants = Variants(program, recipe.target, recipe.options, recipe.strict)
        variant = variants.get(facts)
    except TilecError as error:
        return Failure(reason_of(error))
    variants._hook = None  # the user's code, which does not travel
    estimate = None
    if variant.options != recipe.options:
        estimate = Planned(program, recipe.target, variant.options, facts).estimate(sizes, rates)
    kernel = shipping.dumps(JITKernel(PrimFunc(program), Signature(program, None), variants))
    usages = variant.binary.usage.values()
    return Built(kernel, estimate, sum(each.spill_bytes for each in usages), any(each.losses for each in usages))
