"""The GPU rungs from the bottom up, and the plan that one of them makes for the emulator."""

from attnladder.optimized.gpu.amd import rungs as amd
from attnladder.optimized.gpu.launch import Plan
from attnladder.optimized.gpu.nvidia.mma import rungs as mma
from attnladder.optimized.gpu.nvidia.wgmma import rungs as wgmma
from attnladder.optimized.gpu.simt import rungs as simt
from attnladder.reference.problem import Problem

GPU_RUNGS = {rung.name: rung for rung in (*simt.RUNGS, *amd.RUNGS, *mma.RUNGS, *wgmma.RUNGS)}


def plan(rung: str, problem: Problem) -> Plan:
    return GPU_RUNGS[rung].plan(problem)
