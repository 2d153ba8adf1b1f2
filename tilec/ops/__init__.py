"""Ready kernels, as PyTorch operators. docs/ops.md is the manual.

Their programs are in `tilec.ops.kernels`. They are there to be read and copied, and may change in any release.
"""

import torch

if torch.__version__ < "2.8.0.dev0":
    raise ImportError(f"tilec.ops needs torch 2.8 or later, and this is {torch.__version__}. Upgrade torch.")

from tilec.ops.attending import attention
from tilec.ops.blocks import options
from tilec.ops.custom import custom_op
from tilec.ops.decoding import decode_attention
from tilec.ops.grouping import grouped_matmul
from tilec.ops.hugging_face import register_with_transformers
from tilec.ops.multiplying import gated_matmul, matmul
from tilec.ops.scaling import scaled_matmul

__all__ = [
    "attention",
    "custom_op",
    "decode_attention",
    "gated_matmul",
    "grouped_matmul",
    "matmul",
    "options",
    "register_with_transformers",
    "scaled_matmul",
]
