"""`Precision`: the format in which a kernel holds each stage of attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import (
    F16,
    F32,
    F64,
    FORMATS,
    FP8,
    DType,
    coarsest,
    float_dtype,
)
from attnladder.reference.problem import Problem

_STAGES = ("query", "key", "logits", "softmax", "probs", "accumulator", "output")


@dataclass(frozen=True, kw_only=True)
class Precision:
    """Where a kernel rounds. The error bound follows from this and from the inputs alone.

    A stage is a dtype or its name, such as "bf16". One left as None takes the value that any sound
    flash kernel meets, given below.
    """

    query: Any = None
    """Q times the scale is rounded to this before the first product. Default: it is not."""
    key: Any = None
    """The same for K. With block scales, it also covers rounding V once that is scaled."""
    product_bits: int | None = None
    """The matrix unit cuts each term of q.k to this many fraction bits of the largest term or
    partial sum: 13 in NVIDIA's FP8 tensor cores. Default: it sums as well as the accumulator."""
    logits: Any = None
    """The scores, up to the masks. Default: the accumulator."""
    logit_roundings: int = 2
    """How often a score is rounded before the bias: once as a product, once for each scaling."""
    softmax: Any = None
    """The subtraction of the max, exp, the finished sum and the division. Default: accumulator."""
    probs: Any = None
    """P as it enters the second product. Default: Q's dtype."""
    probs_scale: float | None = None
    """P is multiplied by this before it is rounded. Default: 256 in FP8 (128 in e4m3fnuz), or 1."""
    normalised_probs: bool = False
    """P is divided by its row's sum before it is rounded, so more of it underflows."""
    accumulator: Any = None
    """The running sums of both products and of the softmax. Default: f32, or f64 if Q is."""
    output: Any = None
    """The result. Default: the dtype that `attention` would return."""

    def __post_init__(self) -> None:
        for stage in _STAGES:
            if (spelling := getattr(self, stage)) is not None:
                object.__setattr__(self, stage, float_dtype(spelling, f"precision.{stage}"))
        scale = self.probs_scale
        if scale is not None and arguments.finite_number("precision.probs_scale", scale) <= 0:
            raise ArgumentError(f"precision.probs_scale is {scale}; it must be positive")
        bits = self.product_bits
        if bits is not None and arguments.integer("precision.product_bits", bits) < 1:
            raise ArgumentError("precision.product_bits must be at least 1")
        if arguments.integer("precision.logit_roundings", self.logit_roundings) < 1:
            raise ArgumentError("precision.logit_roundings must be at least 1")

    def resolve(self, problem: Problem) -> "Precision":
        """This precision with the defaults filled in for `problem`."""
        accumulator = _first(self.accumulator, F64 if problem.q.dtype == F64 else F32)
        probs = _first(self.probs, coarsest(problem.q.dtype, accumulator))
        if (self.probs_scale or 1) > FORMATS[probs].largest:
            raise ArgumentError(
                f"precision.probs_scale is {self.probs_scale:g}, but P is held in "
                f"{FORMATS[probs].name}, which ends at {FORMATS[probs].largest:g}"
            )
        return replace(
            self,
            logits=_first(self.logits, accumulator),
            softmax=_first(self.softmax, accumulator),
            probs=probs,
            probs_scale=_first(self.probs_scale, default_probs_scale(probs)),
            accumulator=accumulator,
            output=_first(self.output, problem.out_dtype),
        )


NVIDIA_FP8 = Precision(product_bits=13)  # any kernel on the FP8 tensor cores of Ada or Hopper


def default_probs_scale(dtype: Any) -> float:
    """P lies in [0, 1], so FP8 has room above it. Scaling up by a power of two keeps the tail."""
    if dtype not in FP8:
        return 1.0
    return min(256.0, 2.0 ** math.floor(math.log2(FORMATS[dtype].largest)))


def working_precision(problem: Problem) -> Precision:
    """f32 for every stage but the output, or f64 where the problem holds any."""
    working = F64 if problem.needs_float64 else F32
    return Precision(accumulator=working, probs=working).resolve(problem)


def presets(q_dtype: DType, v_dtype: DType) -> dict[str, Precision]:
    """The precisions of libraries that round earlier than a flash kernel, the tighter first."""
    narrow = F16 if q_dtype in FP8 else q_dtype
    return {
        **({"nvidia-fp8": NVIDIA_FP8} if q_dtype in FP8 else {}),
        # Folds the scale into Q, unless Q is FP8. Narrows P to V's type, without scaling it.
        "iree": Precision(
            query=None if q_dtype in FP8 else q_dtype,
            probs=v_dtype if v_dtype in FORMATS else narrow,
            probs_scale=1.0,
            normalised_probs=True,
        ),
        # Every step yields a tensor of the input's type, as in any unfused implementation.
        "onnxruntime": Precision(
            query=narrow, key=narrow, logits=narrow, softmax=narrow, normalised_probs=True
        ),
    }


def as_precision(declared: Any, q_dtype: DType, v_dtype: DType) -> Precision:
    """The `precision=` argument: None, a `Precision`, its fields in a dict, or a preset's name."""
    if declared is None:
        return Precision()
    if isinstance(declared, Precision):
        return declared
    if isinstance(declared, Mapping):
        known = [field.name for field in fields(Precision)]
        for name in declared:
            if name not in known:
                raise ArgumentTypeError(
                    f"precision has no {name!r}; choose from {', '.join(known)}"
                )
        return Precision(**declared)
    if not isinstance(declared, str):
        raise ArgumentTypeError(
            f"precision must be a Precision or a preset's name, not {declared!r}"
        )
    named = presets(q_dtype, v_dtype)
    if declared not in named:
        names = ", ".join(named)
        raise ArgumentError(f"precision is {declared!r}; for this Q the presets are {names}")
    return named[declared]


def _first(declared: Any, default: Any) -> Any:
    return default if declared is None else declared
