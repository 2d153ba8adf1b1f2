"""From what a user writes as `target` to a GPU that tilec knows."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tilec.errors import DeviceError, ProgramError
from tilec.hardware.targets import DEFAULT_TARGET, TARGETS, Target
from tilec.runtime import driver


def parse_target(spec: object) -> Target:
    """
    >>> parse_target("cuda -arch=sm_90").name, parse_target({"kind": "cuda", "arch": "sm_86"}).name
    ('sm_90a', 'sm_86')
    """
    if isinstance(spec, Target):
        return spec
    arch: object = spec
    if isinstance(spec, Mapping) and spec.get("kind") == "cuda" and spec.keys() <= {"kind", "arch"}:
        arch = spec.get("arch")
    elif isinstance(spec, str) and (match := re.fullmatch(r"cuda\s+--?arch[= ](\S+)", spec.strip())):
        arch = match[1]
    if arch is None or arch in ("auto", "cuda"):
        return target_of(driver.current_device()) if driver.is_available() else DEFAULT_TARGET
    if isinstance(arch, str) and (target := TARGETS.get(arch) or TARGETS.get(f"{arch}a")):
        return target
    raise ProgramError(
        f"the target {spec!r} is not supported: tilec compiles for NVIDIA GPUs from sm_80 on",
        None,
        f"Use one of {', '.join(TARGETS)}, or leave the target out for the GPU at hand.",
    )


def target_of(card: driver.Device) -> Target:
    """The latest target that is no newer than the card. Its source is then built for the card itself."""
    fitting = [
        target
        for target in TARGETS.values()
        if target.capability <= card.capability and target.shared_bytes <= card.shared_bytes
    ]
    if not fitting:
        raise DeviceError(
            f"{card.name} is {card.arch}; tilec needs sm_80 or later",
            None,
            'Pass target="sm_80" and arrays in host memory to run in the simulator.',
        )
    return max(fitting, key=lambda target: target.capability)


def capabilities_for(arch: str) -> list[tuple[int, int]]:
    """The cards that load a cubin: later ones of the same generation too, unless it is built for one alone.

    >>> capabilities_for("sm_90a"), capabilities_for("sm_87")
    ([(9, 0)], [(8, 7), (8, 8), (8, 9)])
    """
    major, minor = divmod(int(arch.removeprefix("sm_").removesuffix("a")), 10)
    return [(major, each) for each in range(minor, minor + 1 if arch.endswith("a") else 10)]
