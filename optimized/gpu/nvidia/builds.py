"""What the NVIDIA rungs' records share: their limits, their precision and a build's settings."""

from collections.abc import Collection
from dataclasses import dataclass

from attnladder.optimized.gpu import sources
from attnladder.reference.core.formats import E4M3FN, DType, short_name
from attnladder.reference.core.precision import NVIDIA_FP8, Precision
from attnladder.reference.lanes.instructions import INSTRUCTIONS
from attnladder.reference.problem import Problem

MAX_DIM, MAX_FP8_DIM = 256, 128

_INSTRUCTION_NAMES = {(each.shape, each.dtype): name for name, each in INSTRUCTIONS.items()}


@dataclass(frozen=True)
class Build:
    """All that a kernel's text takes from a problem. settings.cuh lists the macros."""

    dim: int  # a multiple of 64, to which a head is padded with zeros
    operand: DType
    k: DType
    v: DType
    has_extras: bool  # a mask, a bias, ALiBi or a softcap
    has_alibi: bool
    has_pages: bool
    is_ragged: bool
    formats: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, problem: Problem) -> "Build":
        return cls(
            -(-max(problem.dim, problem.v_dim, 1) // 64) * 64,
            problem.q.dtype,
            problem.k.dtype,
            problem.v.dtype,
            has_extras=bool(problem.options_in_use & {"mask", "bias", "alibi", "softcap"}),
            has_alibi=problem.alibi is not None,
            has_pages=problem.page_table is not None,
            is_ragged=problem.is_ragged,
            formats=tuple(sources.format_settings(problem).items()),
        )

    def tile_bytes(self, rows: int, dtype: DType) -> int:
        """Its rows are cut into slabs of 128 bytes."""
        return rows * 128 * -(-self.dim * dtype.itemsize // 128)

    def instruction(self, m: int, n: int) -> str:
        """Its K is always 32 bytes' worth."""
        return _INSTRUCTION_NAMES[(m, n, 32 // self.operand.itemsize), self.operand]

    def text(self, file: str, own_settings: dict[str, int]) -> str:
        names = "dim", "has_extras", "has_alibi", "has_pages", "is_ragged"
        numbers = {name: getattr(self, name) for name in names}
        settings = {name.upper(): int(value) for name, value in (numbers | own_settings).items()}
        return sources.text(file, settings | dict(self.formats))


def limits(
    operands: Collection[DType], narrower_caches: Collection[DType], problem: Problem
) -> str | None:
    largest = MAX_FP8_DIM if E4M3FN in operands else MAX_DIM
    if max(problem.dim, problem.v_dim) > largest:
        return f"it takes head sizes up to {largest}"
    caches = {problem.k.dtype, problem.v.dtype}
    if problem.q.dtype not in operands or not caches <= {problem.q.dtype, *narrower_caches}:
        names, others = " or ".join(map(short_name, operands)), " or in FP8" * bool(narrower_caches)
        return f"it takes Q in {names}, and K and V in the same{others}"
    return None


def precision(problem: Problem) -> Precision:
    return (NVIDIA_FP8 if problem.q.dtype == E4M3FN else Precision()).resolve(problem)
