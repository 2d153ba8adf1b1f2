"""Ready kernels, as PyTorch operators. docs/ops.md is the manual.

Their programs are in `tilec.ops.kernels`. They are there to be read and copied, and may change in any release.
"""

from tilec.ops.attending import attention
from tilec.ops.blocks import options
from tilec.ops.decoding import decode_attention
from tilec.ops.hugging_face import register_with_transformers

__all__ = ["attention", "decode_attention", "options", "register_with_transformers"]
