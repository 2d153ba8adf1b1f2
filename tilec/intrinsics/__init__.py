"""Emitters of single tensor-core instructions, for programs that build their GEMMs themselves."""

from tilec.intrinsics.descriptors import DescriptorParams, SwizzleMode
from tilec.intrinsics.mma import TensorCoreIntrinEmitter, get_mma_micro_size, mma_store_index_map
from tilec.intrinsics.tcgen05 import TCGEN05TensorCoreIntrinEmitter
from tilec.intrinsics.wgmma import WGMMATensorCoreIntrinEmitter
from tilec.layout import get_swizzle_layout, make_mma_swizzle_layout

__all__ = [
    "DescriptorParams",
    "SwizzleMode",
    "TCGEN05TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitter",
    "WGMMATensorCoreIntrinEmitter",
    "get_mma_micro_size",
    "get_swizzle_layout",
    "make_mma_swizzle_layout",
    "mma_store_index_map",
]
