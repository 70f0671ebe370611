"""For each GPU rung: what it refuses, where it rounds, and which kernel and grid a problem gets."""

from dataclasses import dataclass

from attnladder.optimized.gpu.sources import MFMA_RUNGS, mfma_source, simt_source
from attnladder.reference.formats import F16, F32, F64, FP8, DType, short_name
from attnladder.reference.precision import Precision, working_precision
from attnladder.reference.problem import Problem

SIMT = "gpu-simt"
MAX_LENGTH = 1 << 29  # positions are 32-bit in a kernel, and are added to one another


@dataclass(frozen=True)
class Plan:
    source: str
    grid: tuple[int, int]
    threads: int
    wave_size: int
    block_q: int
    block_kv: int


def bias_dtype(problem: Problem) -> DType:
    """An f64 bias is narrowed before the launch."""
    return F32 if problem.bias is None or problem.bias.dtype == F64 else problem.bias.dtype


def refusal(rung: str, problem: Problem) -> str | None:
    if problem.needs_float64:
        return "it works in f32, and the problem holds f64"
    if max(problem.queries, problem.keys, problem.dim, problem.v_dim) > MAX_LENGTH:
        return f"it takes lengths up to {MAX_LENGTH}"
    if rung == SIMT:
        return None
    if problem.dim not in (64, 128) or problem.v_dim != problem.dim:
        return "it takes head size 64 or 128, the same in V"
    lacking = {
        "softcap": problem.softcap or None,
        "sinks": problem.sinks,
        "page_table": problem.page_table,
    }
    for name, value in lacking.items():
        if value is not None:
            return f"it does not take {name}"
    operand = MFMA_RUNGS[rung][1]
    caches = (F16, *FP8) if operand == F16 else (operand,)
    if problem.q.dtype != operand or not {problem.k.dtype, problem.v.dtype} <= set(caches):
        return f"it takes Q in {short_name(operand)}, and K and V in {', '.join(map(short_name, caches))}"
    return None


def precision(rung: str, problem: Problem) -> Precision:
    if rung == SIMT:
        return working_precision(problem)
    return Precision(probs=MFMA_RUNGS[rung][1]).resolve(problem)


def plan(rung: str, problem: Problem, size: int | None = None) -> Plan:
    """`size` is the M and N of an MFMA rung's instruction."""

    def blocks(block_q: int) -> int:
        return problem.batch * problem.heads * -(-problem.queries // block_q)

    if rung == SIMT:
        return Plan(simt_source(), (blocks(32), max(1, -(-problem.v_dim // 128))), 128, 32, 32, 32)
    # The larger instruction reads half as much LDS for its work, but a block then needs 128 rows.
    size = size or (16 if problem.queries <= 64 else 32)
    formats = {"k": problem.k.dtype, "v": problem.v.dtype, "out": problem.out_dtype}
    source = mfma_source(rung, size=size, dim=problem.dim, bias=bias_dtype(problem), **formats)
    return Plan(source, (blocks(4 * size), 1), 256, 64, 4 * size, 64)
