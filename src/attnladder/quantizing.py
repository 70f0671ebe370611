"""FP8 tools, for arrays of any library. Each returns the kind that it is given."""

from typing import Any

from attnladder import foreign
from attnladder.reference.core import quantization


def quantize(
    x: Any, dtype: Any = "e4m3fn", *, per: str = "tensor", descale: Any = None, layout: str = "bhsd"
) -> tuple[Any, Any]:
    """Round to FP8. What lies beyond the format saturates, infinity too; NaN stays NaN.

    Args:
        x: Any shape for one scale, or Q, K or V for a scale per head.
        dtype: "e4m3fn", "e4m3fnuz" or "e5m2".
        per: "tensor" or "head": the largest finite magnitude of each becomes the format's largest.
        descale: Use this, a scalar or (batch, heads), and do not derive one.
        layout: Where the heads are: "bhsd" or "bshd".

    Returns:
        `(stored, descale)`. The descale is f32, in the shape that `attention` takes.
    """
    inputs = foreign.operands(x=x, descale=descale)
    stored, descale = quantization.quantize(**inputs, dtype=dtype, per=per, layout=layout)
    return foreign.like(x, stored), foreign.like(x, descale)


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
