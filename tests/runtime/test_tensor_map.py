import ctypes
import random

import numpy as np
import pytest

import tilec
from tests.runtime.programs import axpy_kernel, gemm_kernel, integers
from tests.sim.support import aligned, vectors
from tilec import MatrixDescriptor, TensorMap
from tilec.hardware import tensor_maps
from tilec.runtime import driver

ADDRESS = 0x7F1234560000
BF16 = {"dtype": 9, "rank": 2, "address": ADDRESS, "dims": (16, 128), "strides": (32,), "box": (16, 16)}


def tensor(shape, dtype):
    dtype = tilec.DataType(dtype).as_numpy()
    return aligned(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)


def refuses(arguments):
    return any(finding.refused for finding in TensorMap.check(**arguments))


@pytest.mark.parametrize("case", vectors("tensor_map"), ids=lambda case: case["name"])
def test_verdicts_and_bytes_are_the_drivers(case):
    arguments = {"rank": len(case["map"]["dims"]), "address": ADDRESS, **case["map"]}
    assert refuses(arguments) != case["ok"]
    if not case["ok"]:
        with pytest.raises(tilec.ArgumentError, match="would refuse"):
            TensorMap.from_arguments(**arguments)
        return
    raw = bytes.fromhex(case["bytes"]).ljust(128, b"\0")
    assert bytes(TensorMap.from_arguments(**arguments)) == raw
    decoded = TensorMap.from_bytes(raw).arguments
    for name, given in arguments.items():
        assert decoded[name] == (tuple(given[: len(decoded[name])]) if isinstance(given, list) else given)


@pytest.mark.parametrize(
    ("mistake", "field", "refused", "words"),
    [
        ({"dtype": 2, "rank": 9}, "rank", True, "look swapped"),
        ({"dims": (128, 16)}, "dims", False, "outermost first"),
        ({"dims": (16, 128), "strides": (256,)}, "dims", False, "outermost first"),
        ({"strides": (32, 2)}, "strides", False, "innermost axis is contiguous"),
        ({"strides": (2,)}, "strides", True, "no multiple of 16"),
        ({"strides": (16,)}, "strides", False, "bytes, not elements"),
        ({"strides": (0,)}, "strides", False, "stride of 0"),
        ({"strides": ()}, "strides", True, "only 0"),
        ({"dims": (16 | 128 << 32, 1)}, "dims", True, "64 bits"),
        ({"address": 0}, "address", False, "null"),
        ({"box": (16, 256)}, "box", False, "larger than the tensor"),
        ({"swizzle": 3}, "swizzle", False, "takes 128 bytes"),
    ],
)
def test_a_mistake_is_named(mistake, field, refused, words):
    assert TensorMap.check(**BF16) == []
    first = TensorMap.check(**BF16 | mistake)[0]
    assert (first.field, first.refused) == (field, refused)
    assert words in first.message


def test_the_builder_takes_the_users_axis_order():
    x = tensor((3, 40, 96), "bfloat16")[:, :, 8:72]
    built = TensorMap(x, (1, 8, 64), 128, l2_promotion=256, nan_fill=True, element_strides=(1, 2, 1))
    raw = 9, 3, x.ctypes.data, (64, 40, 3), (192, 7680), (64, 8, 1), (1, 2, 1), 0, 3, 3, 1
    assert built == TensorMap.from_arguments(*raw) == TensorMap.from_bytes(np.frombuffer(bytes(built), np.uint8))
    assert (built.dtype, built.shape, built.strides, built.box) == ("bfloat16", x.shape, x.strides, (1, 8, 64))
    assert "swizzle          128 bytes" in built.describe()
    assert bytes.fromhex("".join(line[4:] for line in built.hexdump().splitlines())) == bytes(built)
    other = TensorMap(x[:2], (1, 8, 64), 128, l2_promotion=256, element_strides=(1, 2, 1))
    assert built.diff(other) == {"shape": ((3, 40, 64), (2, 40, 64)), "nan_fill": (True, False)}
    assert built.diff(bytes(built)[:-1] + b"\1") == {"byte 127": (0, 1)}
    assert TensorMap(tensor((4, 32), "float8_e5m2"), (4, 32)).dtype == "uint8"


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda x: TensorMap(x[:, 4:], (8, 8)), "address: .* no multiple of 16"),
        (lambda x: TensorMap(x.reshape(-1, 4), (8, 8)), "strides: a stride of 8 bytes"),
        (lambda x: TensorMap(x.T, (8, 8)), "strides: the last axis must be contiguous"),
        (lambda x: TensorMap(x[:0], (8, 8)), "shape: an extent is 1 to"),
        (lambda x: TensorMap(x, (8, 64), 64), "box: .* 128 bytes, which is wider than the swizzle of 64"),
        (lambda x: TensorMap(x, (300, 8)), "box: a side is 1 to 256"),
        (lambda x: TensorMap(x, (8,)), "box: .* each axis"),
        (lambda x: TensorMap(x, 8), "box: a sequence"),
        (lambda x: TensorMap(x, (8, 8), 3), "swizzle: it is None or one of"),
        (lambda x: TensorMap(x.view("int16"), (8, 8), nan_fill=True), "nan_fill: only a floating-point"),
        (lambda x: TensorMap(x.reshape(2, 2, 2, 2, 2, -1), [1] * 5 + [8]), "rank: a map has 1 to 5 axes"),
        (lambda x: TensorMap([1], (8,)), "not list"),
        (lambda x: TensorMap.from_bytes(bytes(64)), "128 bytes, not 64"),
        (lambda x: TensorMap.from_bytes(b"\xff" * 128), "no tiled tensor map"),
    ],
)
def test_the_builder_names_the_field_and_the_rule(make, complaint):
    with pytest.raises(tilec.ArgumentError, match=complaint):
        make(tensor((32, 64), "float16"))


def test_a_kernel_shows_the_maps_of_a_call():
    a, b, c = (tensor(shape, "float16") for shape in ((72, 128), (64, 128), (72, 64)))
    maps = {each.name: each for each in gemm_kernel("sm_90a").tensor_maps(a, b, c)}
    for name, array in {"A": a, "B": b}.items():
        assert maps[name] == TensorMap(array.view("uint16"), maps[name].box, 128, l2_promotion=128)
    assert axpy_kernel().tensor_maps(integers(4, 64), integers(4, 64), 1.0) == []


def test_matrix_descriptors_decode_to_what_the_card_read():
    for case in vectors("wgmma_smem"):
        bits, size = int(case["desc"], 16), {"f16": 2, "bf16": 2, "tf32": 4}.get(case["type"], 1)
        swizzle = None if case["swizzle"] == "none" else int(case["swizzle"].rstrip("B"))
        descriptor = MatrixDescriptor.from_int(bits)
        assert descriptor == MatrixDescriptor(case["start"], case["lbo"], case["sbo"], swizzle, case["base_offset"])
        assert int(descriptor) == bits
        if case["major"] == "K":
            read = [descriptor.address(mn, k, size) for mn in range(case["mn"]) for k in (0, 16 // size)]
        else:
            read = [descriptor.address(mn, k, size, False) for k in range(16) for mn in range(0, case["mn"], 8)]
        assert read == case["chunks"]


def test_matrix_descriptors_explain_themselves():
    descriptor = MatrixDescriptor(1024, 16, 1024, 32)
    assert MatrixDescriptor.from_int(np.uint64(int(descriptor)).view(np.int64)) == descriptor
    assert descriptor.diff(MatrixDescriptor(1024, 16, 512, 32)) == {"sbo": (1024, 512)}
    assert descriptor.describe().splitlines()[2].split()[:2] == ["sbo", "1024"]
    with pytest.raises(tilec.ArgumentError, match=r"unused bits \[14\]"):
        MatrixDescriptor.from_int(1 << 14)
    with pytest.raises(tilec.ArgumentError, match=r"lbo: .* in steps of 16, and is 8"):
        MatrixDescriptor(1024, 8, 1024)


def random_arguments(rng):
    """Mostly legal, with each field now and then at a limit or beyond it."""

    def pick(usual, *rare):
        return rng.choice(rare) if rng.random() < 0.04 else usual

    rank = pick(rng.randint(1, 5), 0, 6)
    first = pick(rng.choice([4, 8, 16, 16, 32, 64]), 0, 1, 12, 256, 257)
    return {
        "dtype": pick(rng.randrange(13), 16, 40),
        "rank": rank,
        "address": pick(rng.randrange(1 << 43) * 16, 0, 8, 2**57 - 32, 2**57),
        "dims": [pick(rng.randint(1, 1 << rng.randrange(32)), 0, 2**32, 2**32 + 1) for _ in range(rank)],
        "strides": [pick(rng.getrandbits(rng.randrange(36)) * 16, 0, 24, 2**40 - 32, 2**40) for _ in range(rank - 1)],
        "box": [first, *(pick(rng.randint(1, 1 << rng.randrange(7)), 0, 256, 257) for _ in range(rank - 1))],
        "element_strides": [pick(rng.choice([1, 1, 1, 2, 3]), 0, 8, 9) for _ in range(rank)],
        "interleave": rng.choice([0, 0, 0, 0, 1, 2]),
        "swizzle": pick(rng.choice([0, 0, 1, 2, 3, 3]), 7),
        "l2": pick(rng.randrange(4), 4),
        "oob_fill": pick(rng.random() < 0.2, 2),
    }


def test_random_arguments_agree_with_the_simulators_own_rules():
    from tilec.sim.tensormap import MapFields

    rng, accepted = random.Random(0), 0
    for arguments in (random_arguments(rng) for _ in range(1500)):
        theirs = MapFields(**{name: value for name, value in arguments.items() if name != "rank"})
        assert refuses(arguments) == bool(theirs.refusal()), arguments
        if not theirs.refusal():
            accepted += 1
            assert tensor_maps.encode(tensor_maps.MapArguments(**arguments)) == theirs.encode(), arguments
    assert 300 < accepted < 1200


@pytest.mark.gpu
def test_random_arguments_agree_with_the_driver():
    card = driver.current_device()
    if card.capability < (9, 0):
        pytest.skip("this GPU has no TMA")
    encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled  # cuda-python would refuse the unknown codes itself
    rng, accepted, out, disagreements = random.Random(1), 0, aligned(128), []
    for given in (random_arguments(rng) for _ in range(5000)):
        wide, narrow = ctypes.c_uint64 * 8, ctypes.c_uint32 * 8
        out[:] = 0
        with card.current():
            status = encode(
                ctypes.c_void_p(out.ctypes.data), given["dtype"], given["rank"], ctypes.c_void_p(given["address"]),
                wide(*given["dims"]), wide(*given["strides"]), narrow(*given["box"]), narrow(*given["element_strides"]),
                given["interleave"], given["swizzle"], given["l2"], int(given["oob_fill"]),
            )  # fmt: skip
        if refuses(given) != bool(status):
            found = [str(finding) for finding in TensorMap.check(**given) if finding.refused]
            disagreements.append(f"driver's status {status}, refused by {found}: {given}")
        elif not status:
            accepted += 1
            built, modelled = TensorMap.from_arguments(**given), tensor_maps.encode(tensor_maps.MapArguments(**given))
            if differences := built.diff(out.tobytes()) or built.diff(modelled):
                disagreements.append(f"the driver's bytes and tilec's differ in {differences}: {given}")
    if disagreements:
        pytest.fail("\n".join([*disagreements, f"{len(disagreements)} disagreements"]), pytrace=False)
    assert accepted > 1000
