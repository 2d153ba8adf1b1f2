"""The model of sm_120a's block-scaled mma.sync gives right numbers for Triton's kernels, and a faulty one does not."""

import itertools

import pytest

pytest.importorskip("triton", minversion="3.9")

from tests.sim.witnessed import MMA_WITNESSED
from tests.sim.witnesses import MX, NVFP4, scaled_gemm
from tilec.sim.instructions import mma

pytestmark = pytest.mark.filterwarnings("error::tilec.errors.TilecWarning")
FORMATS = {"MXFP8": ("e4m3", MX), "MXFP8 in e5m2": ("e5m2", MX), "MXFP4": ("e2m1", MX), "NVFP4": ("e2m1", NVFP4)}
PLACES, VALUES, ELEMENTS = mma.scale_places, mma.scale_values, mma.elements


def witness(format, **options):
    return scaled_gemm(*FORMATS[format], capability=120, k=128, **options)


def test_the_witnessed_forms_are_those_that_the_witnesses_use():
    assert frozenset().union(*(witness(format).forms for format in FORMATS)) == MMA_WITNESSED


def misplaced(side, lanes=0, byte=0):
    """Flips these bits of where one operand's scales lie."""

    def places(rows, count):
        found = PLACES(rows, count)
        return (found[0] ^ lanes, found[1] ^ byte) if rows == {"A": 16, "B": 8}[side] else found

    return "scale_places", places


def misread(side):
    """Takes one operand for the other 8-bit type, or its 4-bit values in the other order."""

    def elements(raw, kind, k, in_bytes):
        if len(raw) == {"A": 16, "B": 8}[side]:
            raw, kind = (raw >> 4 | raw << 4, kind) if kind == "e2m1" else (raw, {"e4m3": "e5m2", "e5m2": "e4m3"}[kind])
        return ELEMENTS(raw, kind, k, in_bytes)

    return "elements", elements


def faults():
    other_type = "scale_values", lambda codes, kind: VALUES(codes, {"ue8m0": "ue4m3", "ue4m3": "ue8m0"}[kind])
    for format in FORMATS:
        yield format, "the scales' type", other_type
        yield format, "rows 8 apart", misplaced("A", lanes=1)
        for side in "AB":
            yield format, f"the values of {side}", misread(side)
            yield from ((format, f"lane {bit} of {side}", misplaced(side, lanes=bit)) for bit in (4, 8, 16))
    for side, (format, bit) in itertools.product("AB", (("MXFP4", 1), ("NVFP4", 1), ("NVFP4", 2))):
        yield format, f"byte {bit} of {side}", misplaced(side, byte=bit)


@pytest.mark.parametrize(
    ("format", "fault"),
    [
        pytest.param(format, fault, id=f"{format}: {name}", marks=() if format == "NVFP4" else pytest.mark.sweep)
        for format, name, fault in faults()
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a misread scale may overflow
def test_a_fault_in_the_model_fails_its_witness(monkeypatch, format, fault):
    monkeypatch.setattr(mma, *fault)
    with pytest.raises(AssertionError, match="not equal"):
        witness(format, checks=False)
