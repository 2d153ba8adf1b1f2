"""Questions about the GPU and the toolkit. Without a GPU they are answered for the one that the simulator plays."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

from tilec.dtypes import DType, float8_e4m3fn, float8_e5m2
from tilec.errors import ProgramError
from tilec.frontend.element_types import as_dtype
from tilec.hardware.mma import SPARSE_GROUPS, elements_described
from tilec.runtime import driver
from tilec.runtime.targets import parse_target
from tilec.toolchain import tools

_SIMULATED_MULTIPROCESSORS = 132  # an H100's


def get_num_sms(device_id: int = 0) -> int:
    return driver.device(device_id).multiprocessors if driver.is_available() else _SIMULATED_MULTIPROCESSORS


def get_device_name(device_id: int = 0) -> str:
    return driver.device(device_id).name if driver.is_available() else "tilec simulator"


def get_max_dynamic_shared_size_bytes(device_id: int = 0) -> int:
    return (driver.device(device_id) if driver.is_available() else parse_target(None)).shared_bytes


def get_available_cpu_count() -> int:
    return len(os.sched_getaffinity(0))


class TargetName(str):
    """A target as `tilec.compile` takes it, with the attributes that libraries read from TVM's."""

    kind = SimpleNamespace(name="cuda")
    arch: str

    def __new__(cls, target: object = None) -> TargetName:
        arch = parse_target(target).name
        self = super().__new__(cls, f"cuda -arch={arch}")
        self.arch = arch
        return self

    @property
    def attrs(self) -> dict[str, str]:
        return {"arch": self.arch}


def determine_target(target: object = "auto", return_object: bool = False) -> object:
    checked = TargetName(target)
    return checked if return_object else "cuda" if target == "auto" else target


def check_cuda_availability() -> bool:
    return driver.is_available()


def check_hip_availability() -> bool:
    return False


def target_is_cuda(target: object) -> bool:
    return str(target.get("kind") if isinstance(target, dict) else target).startswith(("cuda", "sm_", "auto"))


def target_is_hip(target: object) -> bool:
    return str(target).startswith("hip")


def target_is_metal(target: object) -> bool:
    return str(target).startswith("metal")


def target_is_ampere(target: object) -> bool:
    return target_is_cuda(target) and parse_target(target).capability[0] == 8


def target_is_hopper(target: object) -> bool:
    return target_is_cuda(target) and parse_target(target).capability[0] == 9


def get_target_compute_version(target: object = None) -> str:
    """Such as "9.0"."""
    card_or_target = driver.current_device() if target is None and driver.is_available() else parse_target(target)
    return "{}.{}".format(*card_or_target.capability)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    """
    >>> parse_compute_version("9.0")
    (9, 0)
    """
    try:
        major, minor = map(int, compute_version.split(".")[:2])
    except ValueError:
        raise ProgramError(f'a compute version looks like "9.0", not {compute_version!r}') from None
    return major, minor


def get_cuda_version() -> tuple[int, ...]:
    return tuple(map(int, tools.version(tools.find("nvcc")).split(".")))


def determine_fp8_type(fp8_format: str = "e4m3") -> DType:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ProgramError(f'the fp8 format must be "e4m3" or "e5m2", not {fp8_format!r}')
    return float8_e4m3fn if fp8_format == "e4m3" else float8_e5m2


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()


GROUP_CONFIG = SPARSE_GROUPS


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many elements along K one element of a sparse GEMM's metadata describes."""
    return elements_described(as_dtype(a_dtype), as_dtype(meta_dtype).bits)


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many lanes hold each word of metadata."""
    return 1 if as_dtype(a_dtype).bits == 8 else 2
