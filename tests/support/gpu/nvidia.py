"""What the tests of the NVIDIA rungs share, in the emulator and on a device."""

from functools import partial

import numpy as np

import attnladder as al
from attnladder.optimized.gpu.nvidia.builds import MAX_DIM, MAX_FP8_DIM
from attnladder.reference.core.formats import float_dtype
from attnladder.reference.oracle.contract import USUAL_FEATURES
from support.cases import assert_rung_is_right, pick, qkv, random_case, restrided

# Each rung with each (Q, cache) that it takes.
DTYPES = [
    *(
        ("cuda-mma", dtype, cache)
        for dtype in ("f16", "bf16")
        for cache in (dtype, "e4m3fn", "e4m3fnuz", "e5m2")
    ),
    ("cuda-mma-fp8", "e4m3fn", "e4m3fn"),
    ("cuda-wgmma", "f16", "f16"),
    ("cuda-wgmma", "bf16", "bf16"),
    ("cuda-wgmma-fp8", "e4m3fn", "e4m3fn"),
]


def check_strictly(rung, dtype, kv_dtype, **settings):
    """With every feature."""
    al.check(
        partial(al.attention, rung=rung),
        dtype=dtype,
        kv_dtype=kv_dtype,
        features=USUAL_FEATURES,
        precision="nvidia-fp8" if dtype == "e4m3fn" else None,
        limits=al.Limits(head_sizes=(24, 64, 80, MAX_FP8_DIM if dtype == "e4m3fn" else MAX_DIM)),
        strict=True,
        **settings,
    ).raise_if_failed()


def fitted_random_case(rung, seed):
    """`random_case`, in dtypes that the rung takes."""
    (q, k, v), options = random_case(seed)
    choices = [dtypes for name, *dtypes in DTYPES if name == rung]
    dtype, *_ = choices[seed % len(choices)]
    caches = [cache for own, cache in choices if own == dtype]
    rng = np.random.default_rng(seed)
    dtypes = dtype, pick(rng, caches), pick(rng, caches)
    arrays = (x.astype(float_dtype(each)) for x, each in zip((q, k, v), dtypes, strict=True))
    return [restrided(rng, array) for array in arrays], options


def assert_small_cases_are_right(rung, dtype):
    """Prefill and decode, with whole and ragged tiles, through TMA and through cp.async."""
    for queries, dim in (200, 128), (150, 64), (2, 128):
        arrays = qkv(4, queries, 400, dim, batch=2, kv_heads=2, dtype=float_dtype(dtype))
        assert_rung_is_right(rung, arrays, causal=True, past_len="end", kv_len=[400, 333])
