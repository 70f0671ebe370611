"""The error experiment of the FlashAttention-3 paper, on the rung `online`.

python -m attnladder.bench.fp8_error
"""

from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.formats import E4M3FN, F16, F32, Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.quantization import dequantize, hadamard_rotate, quantize
from attnladder.reference.exact import exact
from attnladder.reference.online import online
from attnladder.reference.problem import Problem

BLOCK = 128  # rows that share a scale


@dataclass(frozen=True)
class Method:
    name: str
    published: float | None  # the paper's RMSE
    fp8: bool = True
    blocks: bool = False
    rotated: bool = False
    probs_scale: float | None = None

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        if not self.fp8:
            return online(Problem(*(x.astype(F16) for x in (q, k, v))), Precision()).out
        if self.rotated:
            q, k = hadamard_rotate(q), hadamard_rotate(k)
        precision = Precision(probs=E4M3FN, probs_scale=self.probs_scale, output=F16)
        return online(Problem(*map(self._through_fp8, (q, k, v))), precision).out

    def _through_fp8(self, x: Array) -> Array:
        """The real values of the FP8 tensor. Each block is quantised as if it were a head."""
        if not self.blocks:
            return dequantize(*quantize(x))
        return dequantize(*quantize(x.reshape(1, -1, BLOCK, x.shape[3]), per="head")).reshape(
            x.shape
        )


METHODS = (
    Method("f16", 1.9e-4, fp8=False),
    Method("e4m3, a scale per tensor", 2.4e-2),
    Method("e4m3, a scale per tensor, P not scaled", None, probs_scale=1),
    Method("e4m3, a scale per block", 2.4e-2, blocks=True),
    Method("e4m3, a scale per tensor, rotated", 9.3e-3, rotated=True),
    Method("e4m3, a scale per block, rotated", 9.1e-3, blocks=True, rotated=True),
)


def errors(length: int, heads: int, dim: int = 128, seed: int = 0) -> dict[str, float]:
    """Each method's RMSE against float64. One entry in 1000 has a term of deviation 10 added."""
    rng, shape = np.random.default_rng(seed), (3, 1, heads, length, dim)
    outliers = 10 * rng.standard_normal(shape) * (rng.random(shape) < 0.001)
    q, k, v = (rng.standard_normal(shape) + outliers).astype(F32)
    truth = exact(Problem(q, k, v)).out
    return {
        method.name: float(np.sqrt(np.mean((method.attend(q, k, v) - truth) ** 2)))
        for method in METHODS
    }


def main() -> None:
    measured = {length: errors(length, heads=16384 // length) for length in (1024, 4096, 8192)}
    print("| method | paper |", " | ".join(f"N = {length}" for length in measured), "|")
    print("|---" * (2 + len(measured)) + "|")
    for method in METHODS:
        cells = [method.published, *(each[method.name] for each in measured.values())]
        print(f"| {method.name} |", " | ".join(f"{x:.1e}" if x else "" for x in cells), "|")


if __name__ == "__main__":
    main()
