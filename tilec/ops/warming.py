"""Builds kernels ahead of their calls, several at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from tilec.autotuner.cases import bind
from tilec.ops.blocks import Request, dry_run
from tilec.ops.tensors import require
from tilec.options import Facts
from tilec.runtime.api import in_parallel
from tilec.runtime.plan import Plan
from tilec.runtime.variants import Variants

Build = tuple[Variants, Facts]


def warm_up(*calls: Callable[[], object]) -> int:
    """Builds the ready kernels that these functions would run, and runs none of them. Returns how many it built.

    Each function is called once, with no arguments. The operators' results are uninitialised meanwhile.
    """
    require(all(map(callable, calls)), "warm_up takes functions", "Pass, say, `lambda: ops.matmul(a, b)`.")
    builds: list[Build] = []
    # A backward pass must stay in this thread, whose calls alone are noted.
    with dry_run(lambda request: builds.append(build_for(request))), torch.autograd.set_multithreading_enabled(False):
        for call in calls:
            call()
    return build_all(builds)


def build_for(request: Request) -> Build:
    kernel = request.kernel
    call = bind(kernel._signature, request.args)
    return kernel._variants, Plan(kernel._signature, kernel._variants, call).facts_of(call)


def build_all(builds: Iterable[Build]) -> int:
    missing = [(variants, facts) for variants, facts in dict.fromkeys(builds) if facts not in variants.built]
    if missing:
        in_parallel(lambda build: build[0].get(build[1]), missing)
    return len(missing)
