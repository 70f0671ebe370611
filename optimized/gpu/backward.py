"""A `BackwardProblem` as launches: a rung's own passes, between the kernels that all rungs share.

common/backward.cuh says what a pass is, and has the struct `Backward` that is laid out here.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attnladder.optimized.gpu import call, sources
from attnladder.optimized.gpu.call import Launch, Layout, Struct
from attnladder.optimized.gpu.launch import Kernel, row_blocks
from attnladder.reference.backward import LARGE_LSE, LSE_ROUNDINGS
from attnladder.reference.core.backward_problem import DIFFERENTIABLE, BackwardProblem
from attnladder.reference.core.formats import F32, FORMATS

INPUTS = *call.INPUTS, "out", "grad_out", "lse", "grad_lse"
ROW_BYTES = 16  # of the struct `Row`

_SHARED_THREADS, _SHARED_TILE = 128, 32  # as in simt/simt_tiles.cuh
_BITS = {"q": 1, "k": 2, "v": 4}
_TENSORS = "grad_out", "lse", "grad_lse", *(f"grad_{name}" for name in DIFFERENTIABLE)
_BACKWARD = np.dtype(
    [
        *((name, call.TENSOR) for name in _TENSORS),
        ("rows", "u8"),
        *((name, "i4") for name in ("keys", "gradients")),
        *((name, "f4") for name in ("large_lse", "lse_roundoff")),
    ],
    align=True,
)


class Pass(NamedTuple):
    """One launch of a rung's backward kernel."""

    gives: str  # "q", "k", "v" or "kv"
    kernel: Kernel
    block_rows: int  # of the gradient, that a block owns
    column_blocks: int = 1

    def grid(self, problem: BackwardProblem) -> tuple[int, int]:
        heads = problem.gradient_shapes[self.gives[0]][1]
        rows = problem.queries if self.gives == "q" else problem.keys
        return problem.batch * heads * -(-rows // self.block_rows), self.column_blocks


def code_of(gives: str) -> int:
    """The GRADIENTS of a pass."""
    return sum(_BITS[name] for name in gives)


def wanted_of_qkv(problem: BackwardProblem) -> list[str]:
    return [name for name in _BITS if name in problem.wrt]


def needs_one_format(problem: BackwardProblem) -> str | None:
    """The limit of a rung that gives all four to one matrix instruction."""
    is_one = problem.q.dtype == problem.k.dtype == problem.v.dtype == problem.grad_out.dtype
    return None if is_one else "its backward pass takes K, V and grad_out in the format of Q"


def gradient_layout(problem: BackwardProblem, name: str) -> Layout:
    """Of a gradient that is contiguous in the caller's layout."""
    is_swapped = name in _BITS and problem.layout != "bhsd"
    return Layout.contiguous(
        problem.gradient_shapes[name], problem.gradient_dtypes[name], is_swapped
    )


def launches(
    passes: Sequence[Pass], problem: BackwardProblem, struct: Struct, layouts: Mapping[str, Layout]
) -> list[Launch]:
    """The kernels, in order. They keep each query's `Row` at the address called "rows".

    `struct` is the `Call`, and `layouts` has the inputs. A gradient goes to "grad_" and its name.
    """
    gradients = {f"grad_{name}": gradient_layout(problem, name) for name in problem.wrt}
    tensors = {name: layouts[name] for name in _TENSORS if name in layouts} | gradients

    def launch(kernel: Kernel, grid: tuple[int, int], gives: str = "") -> Launch:
        record = np.zeros(1, _BACKWARD)
        for name, layout in tensors.items():
            record[name] = layout.as_tensor()
        record["keys"], record["gradients"] = problem.keys, code_of(gives)
        record["large_lse"] = LARGE_LSE
        record["lse_roundoff"] = LSE_ROUNDINGS * FORMATS[F32].roundoff
        back = Struct(record, {name: name for name in (*tensors, "rows")})
        return Launch(kernel, grid, (struct, back))

    found = [launch(_shared("prepare_rows"), (row_blocks(problem, _SHARED_TILE), 1))]
    found += [launch(each.kernel, each.grid(problem), each.gives) for each in passes]
    if "bias" in problem.wrt:
        batch, heads, *sides = problem.gradient_shapes["bias"]
        tiles = batch * heads * math.prod(-(-side // _SHARED_TILE) for side in sides)
        found.append(launch(_shared("bias_gradient"), (tiles, 1)))
    if "sinks" in problem.wrt:
        found.append(launch(_shared("sinks_gradient"), (problem.heads, 1)))
    return [each for each in found if each.grid[0]]


def _shared(name: str) -> Kernel:
    return Kernel(sources.text("simt/shared_backward.cu"), _SHARED_THREADS, name)
