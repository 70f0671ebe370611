"""How a decode fills a GPU: heads that share K and V share a block, and the keys are split."""

import math
from dataclasses import replace

from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.launch import Kernel, Plan
from attnladder.reference.problem import Problem

DECODE_QUERIES = 16  # a call with up to this many is a decode


def packed_and_split(plan: Plan, problem: Problem, resident_blocks: int) -> Plan:
    """`plan` with the grid that `find_decode_work` of common/call.cuh expects.

    `resident_blocks` is how many blocks of its kernel the GPU can run at once.
    """
    groups = (problem.heads // (cache.shape[1] or 1) for cache in (problem.k, problem.v))
    pack = math.gcd(*groups) or 1
    row_blocks = -(-problem.queries * pack // plan.tiling.block_q)
    blocks = problem.batch * problem.heads // pack * row_blocks
    # As many splits as can run at once, so long as each has a few tiles to pay for its start.
    rows = range(problem.queries)
    longest = max((len(band.keys_for(rows)) for band in set(problem.bands)), default=0)
    splits = min(resident_blocks // (blocks or 1), longest // (4 * plan.tiling.block_kv))
    threads = 128 if problem.v_dim <= 128 else 256  # merge.cu has one for each dim
    merge = Kernel(sources.text("common/merge.cu"), threads, "merge", plan.kernel.wave_size)
    return replace(plan, grid=(blocks, max(splits, 1)), pack=pack, merge=merge)
