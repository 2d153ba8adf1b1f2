"""Ready kernels, as PyTorch operators. docs/ops.md is the manual.

Their programs are in `tilec.ops.kernels`. They are there to be read and copied, and may change in any release.
"""

import torch

if torch.__version__ < "2.8.0.dev0":
    raise ImportError(f"tilec.ops needs torch 2.8 or later, and this is {torch.__version__}. Upgrade torch.")

from tilec.ops.attention_api import attention
from tilec.ops.blocks import options
from tilec.ops.custom import custom_op
from tilec.ops.decode_attention_api import decode_attention
from tilec.ops.experts_api import experts
from tilec.ops.grouped_matmul_api import grouped_matmul
from tilec.ops.hugging_face import register_with_transformers
from tilec.ops.matmul_api import gated_matmul, matmul
from tilec.ops.packing import PackedWeight, pack_weight
from tilec.ops.quantized_matmul_api import quantized_matmul
from tilec.ops.scaled_matmul_api import scaled_matmul
from tilec.ops.warming import warm_up

__all__ = [
    "PackedWeight",
    "attention",
    "custom_op",
    "decode_attention",
    "experts",
    "gated_matmul",
    "grouped_matmul",
    "matmul",
    "options",
    "pack_weight",
    "quantized_matmul",
    "register_with_transformers",
    "scaled_matmul",
    "warm_up",
]
