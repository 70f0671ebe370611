"""Other libraries' signatures and conventions, in both directions.

A function with a library's own name stands in for it. A `from_` function wraps a kernel that has
that signature, so that `attnladder.check` can take it.
"""

from attnladder.adapters.flash import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from attnladder.adapters.flashinfer import (
    BatchDecodeWithPagedKVCacheWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    from_flashinfer_decode,
    from_flashinfer_prefill,
)
from attnladder.adapters.from_flash import (
    from_flash_attn_func,
    from_flash_attn_varlen_func,
    from_flash_attn_with_kvcache,
)
from attnladder.adapters.onnx_op import from_onnx_attention, onnx_attention
from attnladder.adapters.sdpa import from_sdpa, scaled_dot_product_attention

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "from_flash_attn_func",
    "from_flash_attn_varlen_func",
    "from_flash_attn_with_kvcache",
    "from_flashinfer_decode",
    "from_flashinfer_prefill",
    "from_onnx_attention",
    "from_sdpa",
    "onnx_attention",
    "scaled_dot_product_attention",
]
