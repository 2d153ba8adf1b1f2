"""The forms of tcgen05 that Triton's kernels exercise in the simulator. `test_witnesses.py` keeps this list true.

The simulator also runs these, which no kernel witnesses:

- u8, e2m3, e3m2 and unscaled e2m1; narrow floats that take a byte each; ue8m0 in kind::mxf4nvf4.
- .ws; MN-major tf32, and its swizzle in TMA; a base offset; a start inside a swizzle's 8 rows; an A in tensor memory
  with M = 128 on a pair.
- Negation, saturation, disabled lanes, a scaled D, issue by a pair's odd block, and a pair's commit without multicast.
- The copies 128x128b and 64x128b.
- In mma.sync, other selectors, and which of a quad's lanes is read: Triton's repeat each other, and so do tilec's.
"""

from tilec.sim import Form

_SWIZZLES = ["no swizzle", "32-byte swizzle", "64-byte swizzle", "128-byte swizzle"]
_LAYOUTS = [
    f"{major}, {swizzle}" for major in ("K-major", "MN-major 8-bit", "MN-major 16-bit") for swizzle in _SWIZZLES
]
_INPUTS = [
    *("f16: f16", "f16: bf16", "tf32: tf32", "f8f6f4: e4m3", "f8f6f4: e5m2", "i8: s8"),
    *("mxf8f6f4: e4m3", "mxf8f6f4: e5m2", "mxf8f6f4: e2m1", "mxf4: e2m1", "mxf4nvf4: e2m1"),
]
_SHAPES = ["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"]
_VALUES = {
    "kind": ["f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"],
    "cta_group": [1, 2],
    "M": [64, 128, "128 on a pair", "256 on a pair"],
    "N bit": [8, 16, 32, 64, 128, 256],  # Triton's N is a power of two, so each bit of the field is seen alone
    "A type": _INPUTS,
    "B type": _INPUTS,
    "D type": [
        *("f16: f16", "f16: f32", "tf32: f32", "f8f6f4: f16", "f8f6f4: f32", "i8: s32"),
        *("mxf8f6f4: f32", "mxf4: f32", "mxf4nvf4: f32"),
    ],
    "A layout": _LAYOUTS,
    "B layout": _LAYOUTS,
    "A in tensor memory": ["M = 64", "M = 128", "M = 256 on a pair", "4-bit", "8-bit", "16-bit", "32-bit"],
    "flag": ["accumulator at lane 16"],
    "scales": ["mxf8f6f4: 1 ue8m0", "mxf4: 2 ue8m0", "mxf4nvf4: 4 ue4m3"],
    "scaled M": [128, "256 on a pair"],
    "A scale byte": [0, 1, 2, 3],
    "B scale byte": [0, 1, 2, 3],
    "ld shape": _SHAPES,
    "st shape": _SHAPES,
    "ld packing": ["none", "16-bit"],
    "st packing": ["none", "16-bit"],
    "cp shape": ["128x256b", "32x128b.warpx4"],
    "cp layout": _LAYOUTS[:4],
    "cp cta_group": [1, 2],
    "commit": ["cta_group::1", "cta_group::1, multicast", "cta_group::2, multicast"],
    "packed float32": ["add", "sub", "mul", "fma"],
    "launch control": ["one block", "multicast"],
    "TMA load": ["cta_group::2", "gather4"],
}

WITNESSED = frozenset(Form(field, str(value)) for field, values in _VALUES.items() for value in values)

# Those of sm_120a's narrow mma.sync, which `test_scaled_mma.py` keeps true.
_MMA_VALUES = {
    **{f"mma.sync {side} type": ["mxf8f6f4: e4m3", "mxf8f6f4: e5m2", "mxf4nvf4: e2m1"] for side in "AB"},
    "mma.sync scales": ["mxf8f6f4: 1 ue8m0", "mxf4nvf4: 2 ue8m0", "mxf4nvf4: 4 ue4m3"],
    "mma.sync selectors": ["0, 0"],
}
MMA_WITNESSED = frozenset(Form(field, value) for field, values in _MMA_VALUES.items() for value in values)
