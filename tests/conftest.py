"""Fixtures that run one test in the simulator, or on the GPU where there is one."""

import dataclasses
import gc
import os
import sys
import types
import warnings

import numpy as np
import pytest

import tilec
from tilec.hardware.targets import Feature
from tilec.runtime import arrays, driver, memory

_ALIGNMENT = 256
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the card
# These need a recent Triton. Their tests skip without one, but the search for doctests would import them.
collect_ignore = ["sim/witnesses.py", "sim/witness_kernels.py"]


# The tier that needs no nvcc, as the starts of its tests' paths. Those in tilec/ are the examples of the passes.
_QUICK = (
    "tilec/",
    "tests/ir/",
    "tests/layout/",
    "tests/interpreter/",
    *(f"tests/frontend/test_{name}.py" for name in ("control", "names", "reductions", "scalars", "tiles")),
    "tests/schedule/test_obstacles.py",
    "tests/sim/test_arithmetic.py",
    "tests/test_dtypes.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(_QUICK) and not any(map(item.get_closest_marker, ("gpu", "sweep"))):
            item.add_marker(pytest.mark.quick)
        if item.get_closest_marker("gpu") and not driver.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_configure():
    gc.set_threshold(20_000)  # the compiler and the simulator make many small objects, and few cycles


def pytest_collection_finish():
    gc.freeze()  # torch, JAX and the tests themselves are here to stay


@pytest.fixture(autouse=True)
def _forget_temporary_modules(tmp_path_factory):
    """A test's file would otherwise stand in for a package of the same name in later tests."""
    before = set(sys.modules)
    yield
    temporary = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [folder for folder in sys.path if not str(folder).startswith(temporary)]
    for name in sys.modules.keys() - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(temporary):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _no_nvcc_in_the_quick_tier(request, monkeypatch):
    if request.node.get_closest_marker("quick"):
        monkeypatch.setattr("tilec.toolchain.nvcc._cached_build", lambda *_: pytest.fail("a quick test needs nvcc"))


@pytest.fixture(params=["sm_80", "sm_90a", "sm_100a", pytest.param("sm_120a", marks=pytest.mark.sweep)])
def target(request):
    return request.param


@pytest.fixture
def no_slow_paths():
    """Makes a PerformanceWarning fail the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", tilec.PerformanceWarning)
        yield


@pytest.fixture
def run():
    """run(kernel, *numpy_args, exact=False, **simulator_options): updates the arrays, and returns numpy outputs.

    With a GPU that can run the kernel's target, it runs there. If TILEC_TEST_BOTH=1 it is then simulated too, on
    copies, and with exact=True the two must agree bit for bit.
    """
    return _run


def _run(kernel, *args, exact=False, **options):
    # Tables of host addresses mean nothing to a GPU.
    if "memory" in options or not card_runs(kernel.target) or _needs_own_card(kernel):
        return kernel.simulate(*args, **options)
    copies = _relocate(args, _copy_on_host) if os.environ.get("TILEC_TEST_BOTH") == "1" else None
    result = _run_on_card(kernel, args)
    if copies is not None:
        simulated = kernel.simulate(*copies, **options)
        pairs = zip([*args, *_listed(result)], [*copies, *_listed(simulated)], strict=True)
        for position, (on_card, in_simulator) in enumerate(pairs):
            if exact and isinstance(on_card, np.ndarray):
                np.testing.assert_array_equal(_bits(on_card), _bits(in_simulator), f"card and simulator: {position}")
    return result


def _needs_own_card(kernel):
    """Other code for sm_120a runs on a Hopper too."""
    remarks = getattr(kernel, "remarks", ())  # a loaded kernel has none
    is_scaled = any((remark.topic, remark.verdict) == ("block_scales", "applied") for remark in remarks)
    return is_scaled and driver.current_device().arch != kernel.target.name


def card_runs(target):
    if not driver.is_available():
        return False
    card = driver.current_device()
    if target.has(Feature.WGMMA) or target.has(Feature.TCGEN05):
        return card.arch == target.name
    return min(target.capability, (9, 0)) <= card.capability and target.shared_bytes <= card.shared_bytes


def _run_on_card(kernel, args):
    uploads = []

    def copy_to_card(block):
        skew = _address(block) % _ALIGNMENT
        on_card = memory.upload(np.concatenate([np.zeros(skew, np.uint8), block]))
        uploads.append((block, on_card, skew))
        return lambda view, offset: dataclasses.replace(
            arrays.describe(view, "argument", arrays.HOST, None),
            address=on_card.address + skew + offset,
            device=on_card.device,
            owner=on_card,
        )

    result = kernel(*_relocate(args, copy_to_card))
    for block, on_card, skew in uploads:
        written = memory.download(on_card)[skew:]
        if block.flags.writeable:
            block[:] = written
    outputs = [_to_host(output) for output in _listed(result)]
    return outputs if isinstance(result, list) else outputs[0] if outputs else None


def _to_host(output):
    if isinstance(output, arrays.Array):
        return memory.download(output)
    return arrays.describe(output.cpu(), "output", arrays.HOST, None).owner


def _copy_on_host(block):
    spare = np.empty(block.size + _ALIGNMENT, np.uint8)
    start = (_address(block) - _address(spare)) % _ALIGNMENT
    spare[start : start + block.size] = block
    return lambda view, offset: np.ndarray(view.shape, view.dtype, spare, start + offset, view.strides)


def _relocate(args, copy):
    """Copies the whole allocation behind each array, so that guard bands, misalignment and overlaps carry over."""
    placers, moved = {}, []
    for arg in args:
        if isinstance(arg, np.ndarray):
            whole = arg
            while isinstance(base := getattr(whole, "base", None), np.ndarray) or hasattr(base, "base"):
                whole = base
            low, high = np.lib.array_utils.byte_bounds(whole)
            if (low, high) not in placers:
                interface = {"data": (low, not whole.flags.writeable), "shape": (high - low,), "typestr": "|u1"}
                placers[low, high] = copy(np.asarray(types.SimpleNamespace(__array_interface__=interface)))
            arg = placers[low, high](arg, _address(arg) - low if arg.size else 0)
        moved.append(arg)
    return moved


def _address(array):
    return array.__array_interface__["data"][0]


def _listed(result):
    return [] if result is None else result if isinstance(result, list) else [result]


def _bits(array):
    """With all NaNs alike, since their payloads differ between instructions."""
    bits = array.view(f"u{array.itemsize}")
    return np.where(array != array, np.iinfo(bits.dtype).max, bits)
