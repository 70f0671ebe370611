"""For each GPU rung: what it refuses, where it rounds, and which kernel and grid a problem gets."""

from attnladder.optimized.gpu import call, nvidia_plans
from attnladder.optimized.gpu.launch import Plan
from attnladder.optimized.gpu.sources import MFMA_RUNGS, mfma_source, simt_source
from attnladder.reference.core.config import Config
from attnladder.reference.core.formats import F16, FP8, short_name
from attnladder.reference.core.precision import Precision, working_precision
from attnladder.reference.problem import Problem

SIMT = "gpu-simt"
MAX_LENGTH = 1 << 29  # positions are 32-bit in a kernel, and are added to one another
EMULATED_MULTIPROCESSORS = 2  # few, so that small problems already share them

# For each rung and size of instruction: the instructions of the QK and the PV product.
_F16 = {16: "MFMA_F32_16x16x16_F16", 32: "MFMA_F32_32x32x8_F16"}
_FP8 = {16: "MFMA_F32_16x16x32_F8E4M3FNUZ", 32: "MFMA_F32_32x32x16_F8E4M3FNUZ"}
_INSTRUCTIONS = {
    "hip-mfma": {size: (name, name) for size, name in _F16.items()},
    "hip-mfma-fp8": {size: (name, name) for size, name in _FP8.items()},
    "hip-vmfma-fp8": {size: (name, f"V{name}") for size, name in _FP8.items()},
}


def refusal(rung: str, problem: Problem) -> str | None:
    if problem.needs_float64:
        return "it works in f32, and the problem holds f64"
    if max(problem.queries, problem.keys, problem.dim, problem.v_dim) > MAX_LENGTH:
        return f"it takes lengths up to {MAX_LENGTH}"
    if rung in nvidia_plans.OPERANDS:
        return nvidia_plans.refusal(rung, problem)
    if rung != SIMT:
        return _mfma_refusal(rung, problem)
    config = problem.config
    if config.names_instruction or {config.block_q, config.block_kv} - {None, 32}:
        return "it uses no matrix instruction, and its tiles are 32 by 32"
    return None


def _mfma_refusal(rung: str, problem: Problem) -> str | None:
    if problem.dim not in (64, 128) or problem.v_dim != problem.dim:
        return "it takes head size 64 or 128, the same in V"
    if problem.softcap or problem.sinks is not None or problem.page_table is not None:
        return "it takes no softcap, sinks or page_table"
    operand = MFMA_RUNGS[rung][1]
    caches = (F16, *FP8) if operand == F16 else (operand,)
    if problem.q.dtype != operand or not {problem.k.dtype, problem.v.dtype} <= set(caches):
        names = ", ".join(map(short_name, caches))
        return f"it takes Q in {short_name(operand)}, and K and V in {names}"
    if not _sizes(rung, problem.config):
        choices = (
            f"{qk} then {pv}, with block_q {4 * size}"
            for size, (qk, pv) in _INSTRUCTIONS[rung].items()
        )
        return f"its config is {' or '.join(choices)}; block_kv is 64"
    return None


def _sizes(rung: str, config: Config) -> list[int]:
    """The sizes of instruction that honour `config`."""
    choices = _INSTRUCTIONS[rung].items()
    return [size for size, names in choices if config.allows(*names, 4 * size, 64)]


def precision(rung: str, problem: Problem) -> Precision:
    if rung == SIMT:
        return working_precision(problem)
    if rung in nvidia_plans.OPERANDS:
        return nvidia_plans.precision(problem)
    return Precision(probs=MFMA_RUNGS[rung][1]).resolve(problem)


def plan(
    rung: str,
    problem: Problem,
    size: int | None = None,
    multiprocessors: int = EMULATED_MULTIPROCESSORS,
) -> Plan:
    """`size` is the M and N of an MFMA rung's instruction, if not the problem's to choose."""
    if rung in nvidia_plans.OPERANDS:
        return nvidia_plans.plan(rung, problem, multiprocessors)

    def blocks(block_q: int) -> int:
        return problem.batch * problem.heads * -(-problem.queries // block_q)

    if rung == SIMT:
        return Plan(simt_source(), (blocks(32), max(1, -(-problem.v_dim // 128))), 128, 32)
    # The larger instruction reads half as much LDS for its work, but a block then needs 128 rows.
    size = size or (min if problem.queries <= 64 else max)(_sizes(rung, problem.config))
    formats = {"k": problem.k.dtype, "v": problem.v.dtype, "out": problem.out_dtype}
    source = mfma_source(rung, size=size, dim=problem.dim, bias=call.bias_dtype(problem), **formats)
    return Plan(source, (blocks(4 * size), 1), 256, 64)
