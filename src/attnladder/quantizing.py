"""Tools for narrow formats, for arrays of any library. Each returns the kind that it is given."""

from typing import Any

from attnladder import foreign
from attnladder.reference.core import quantization
from attnladder.reference.core.formats import E2M1


def quantize(
    x: Any, dtype: Any = "e4m3fn", *, per: str = "tensor", descale: Any = None, layout: str = "bhsd"
) -> tuple[Any, Any]:
    """Round to 8 or 4 bits. What lies beyond the format saturates, infinity too.

    NaN stays NaN in FP8, makes its block's scale NaN in a block format, and is otherwise an error.

    Args:
        x: Any shape for one scale, or Q, K or V for more.
        dtype: "e4m3fn", "e4m3fnuz", "e5m2", "int8" or "e2m1", or one of the block formats, "mxfp8",
            "mxfp4" and "nvfp4".
        per: "tensor", "head" or "token": the largest finite magnitude of each becomes the format's
            largest.
        descale: Use this, in any shape that `attention` takes, and do not derive one. For "nvfp4"
            it is the scale of the whole tensor, which multiplies those of the blocks.
        layout: Where the heads are: "bhsd", "bshd" or "thd".

    Returns:
        `(stored, descale)`. The descale is f32, in the shape that `attention` takes. PyTorch and
        CuPy have no dtype that holds one e2m1 in a byte, so for them that stays a NumPy array.
    """
    inputs = foreign.operands(x=x, descale=descale)
    stored, descale = quantization.quantize(**inputs, dtype=dtype, per=per, layout=layout)
    if stored.dtype != E2M1 or foreign.library_of(x) == "jax":
        stored = foreign.like(x, stored)
    return stored, foreign.like(x, descale)


def dequantize(stored: Any, descale: Any = 1.0, *, layout: str = "bhsd") -> Any:
    """The inverse of `quantize`: `stored * descale`, in f32."""
    inputs = foreign.operands(stored=stored, descale=descale)
    return foreign.like(stored, quantization.dequantize(**inputs, layout=layout))


def hadamard_rotate(x: Any, *, seed: int = 0) -> Any:
    """Spread each outlier over the channels of the last axis, whose size must be even.

    The rotation is orthogonal: give Q and K the same seed, and `q.k` does not change. The result is
    f32, or f64 if `x` is, so that nothing is rounded twice on the way to FP8.
    """
    return foreign.like(x, quantization.hadamard_rotate(**foreign.operands(x=x), seed=seed))
