"""A candidate's traced program with its options, and the two jobs that turn it into an estimate and a kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilec.autotuner import digests
from tilec.autotuner.estimates import Estimate, Planned, facts_of
from tilec.autotuner.workers import Failure, reason_of
from tilec.cost.rates import Rates
from tilec.errors import ProgramError, ResourceError, TilecError
from tilec.frontend import PrimFunc
from tilec.hardware.targets import Target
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
        return digests.fingerprint(self.program, self.options)

    @functools.cached_property
    def annotations(self) -> str:
        return digests.of_annotations(self.program)

    def is_described_by(self, record: Mapping[str, Any]) -> bool:
        """`record` is a stored key or winner."""
        if "annotations" in record:
            return (record["program"], record["annotations"]) == (self.fingerprint, self.annotations)
        unguarded = digests.unguarded(self.program)
        return record["program"] in (self.fingerprint, digests.fingerprint(unguarded, self.options))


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
