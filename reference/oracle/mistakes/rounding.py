"""Mistakes of precision, FP8's among them."""

from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import (
    ALL_FORMATS,
    BF16,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    F16,
    F32,
    F64,
    FORMATS,
    FP8,
    Array,
    DType,
    float_dtype,
    round_to,
)
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import mistake

HALVES = ("f16", "bf16")
WITH_NEGATIVE_ZERO = [dtype for dtype in FP8 if not dtype.name.endswith("uz")]
_DECLARE = "; if that is meant, declare Precision({stage}='{{dtype}}')"


class _Narrowed(Flash):
    stage: str
    dtype: str

    def rounding(self, declared: Precision) -> Precision:
        return replace(declared, **{self.stage: self.dtype})  # type: ignore[arg-type]


@mistake(
    "the errors are those of logits rounded to {dtype}" + _DECLARE.format(stage="logits"),
    evidence="error size",
    dtype=HALVES,
)
class NarrowLogits(_Narrowed):
    stage = "logits"


@mistake(
    "the errors are those of Q * scale rounded to {dtype}" + _DECLARE.format(stage="query"),
    dtypes=(F32, F16, BF16),
    evidence="error size",
    dtype=HALVES[::-1],
)
class PrescaledQuery(_Narrowed):
    stage = "query"


@mistake(
    "the errors are those of an accumulator in {dtype}" + _DECLARE.format(stage="accumulator"),
    evidence="error size",
    dtype=HALVES,
)
class NarrowAccumulator(_Narrowed):
    stage = "accumulator"

    def rounding(self, declared: Precision) -> Precision:
        # Left alone, these two would follow the accumulator.
        wide = replace(declared, logits=declared.logits or F32, softmax=declared.softmax or F32)
        return super().rounding(wide)


@mistake(
    "the errors are those of P rounded to {dtype}" + _DECLARE.format(stage="probs"),
    dtypes=(F64, F32, F16),
    evidence="error size",
    dtype=("bf16", "f16", "e4m3fn"),
)
class NarrowProbs(_Narrowed):
    stage = "probs"


@mistake(
    "the errors are those of an output rounded to {dtype}" + _DECLARE.format(stage="output"),
    dtypes=(F64, F32, F16),
    evidence="error size",
    dtype=HALVES[::-1],
)
class NarrowOutput(_Narrowed):
    stage = "output"

    def store(self, out: Array) -> Array:
        return super().store(out).astype(self.declared.resolve(self.problem).output)


@mistake("Q, K and V pass through {dtype}", dtypes=(F64, F32, BF16), dtype=HALVES)
class NarrowInputs(Flash):
    dtype: str

    def load(self, name: str) -> Array:
        return round_to(super().load(name), float_dtype(self.dtype))


def _truncate(values: Array, dtype: DType) -> Array:
    fractions, exponents = np.frexp(values)
    step = FORMATS[dtype].roundoff
    return round_to(np.ldexp(np.trunc(fractions / step) * step, exponents), dtype)


@mistake("Q, K and V are cut to TF32, which keeps 10 bits", dtypes=(F32,), nearest=(False, True))
class Tf32Inputs(Flash):
    nearest: bool

    def load(self, name: str) -> Array:
        bits = super().load(name).astype(F32).view(np.uint32) + np.uint32(0x1000 * self.nearest)
        return (bits & np.uint32(0xFFFFE000)).view(F32)


@mistake(
    "P or the output is truncated, not rounded to nearest",
    dtypes=(F16, BF16, *FP8),
    stage=("probs", "output"),
)
class Truncation(Flash):
    stage: str

    def round_probs(self, probs: Array) -> Array:
        if self.stage != "probs":
            return super().round_probs(probs)
        factor = self.precision.probs_scale or 1.0
        return _truncate(probs * factor, self.precision.probs) / factor

    def store(self, out: Array) -> Array:
        return super().store(
            _truncate(out, self.precision.output) if self.stage == "output" else out
        )


@mistake("subnormal inputs are read as zero", dtypes=(F16, *FP8))
class SubnormalsFlushed(Flash):
    def load(self, name: str) -> Array:
        format, values = ALL_FORMATS[getattr(self.problem, name).dtype], super().load(name)
        return np.where(np.abs(values) < format.underflow / (format.roundoff or 1), 0, values)


class _Misread(Flash):
    read_as: DType

    def stored(self, name: str) -> Array:
        stored = super().stored(name)
        return stored.view(self.read_as) if stored.dtype in FP8 else stored


@mistake("FP8 bytes are read as fnuz: values are halved, and 0x80 is NaN", dtypes=(E4M3FN,))
class Fp8ReadAsFnuz(_Misread):
    read_as = E4M3FNUZ


@mistake("FP8 bytes are read as e4m3fn, but they are not", dtypes=(E4M3FNUZ, E5M2))
class Fp8ReadAsFn(_Misread):
    read_as = E4M3FN


@mistake(
    "the FP8 byte 0x80 is read as NaN, as in fnuz, but here it is -0", dtypes=WITH_NEGATIVE_ZERO
)
class Fp8NegativeZeroIsNan(Flash):
    def load(self, name: str) -> Array:
        values, in_fp8 = super().load(name), getattr(self.problem, name).dtype in FP8
        return np.where((values == 0) & np.signbit(values) & in_fp8, np.nan, values)


@mistake(
    "P is rounded to FP8 without being scaled up, so small weights underflow; "
    "if that is meant, declare Precision(probs_scale=1)",
    dtypes=FP8,
    evidence="error size",
)
class Fp8ProbsUnscaled(Flash):
    def rounding(self, declared: Precision) -> Precision:
        return replace(declared, probs_scale=1.0)


@mistake(
    "P clips in FP8: it is scaled up while the max may lag, by a factor of {lag}",
    dtypes=(E4M3FN, E4M3FNUZ),
    lag=(256, 16, 4),
)
class Fp8ProbsClipped(Flash):
    lag: int

    def raise_max(self, row_max: Array, logits: Array) -> Array:
        new_max = super().raise_max(row_max, logits)
        return np.where(new_max - row_max > np.log(self.lag), new_max, row_max)

    def round_probs(self, probs: Array) -> Array:
        largest = FORMATS[self.precision.probs].largest / (self.precision.probs_scale or 1.0)
        return super().round_probs(probs.clip(max=min(largest, self.lag)))


@mistake("P is scaled up for FP8, and the output is never scaled back", dtypes=FP8)
class Fp8ProbsScaleKept(Flash):
    def round_probs(self, probs: Array) -> Array:
        return super().round_probs(probs) * (self.precision.probs_scale or 1.0)
