"""Judging a program after passes: against float64, and within the bound of its attention."""

import math
from dataclasses import replace

import numpy as np

import attnladder as al
from attnladder.reference.core.files import load_arrays
from attnladder.reference.ir.core.loops import along_loops, loop_sizes
from attnladder.reference.ir.core.ssa import Block
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem
from support import shared_file

FLASH = "fuse-broadcast", "to-online", "tile{block_kv=5}", "decompose"  # 5 leaves ragged tiles


def public(name):
    """A public module and its recorded arguments, or random ones where it has none."""
    path = shared_file(f"ir/{name}.mlir")
    program = al.load(path)
    if not path.with_suffix(".npz").exists():
        return program, list(program.random_inputs(dims=6))
    arrays = load_arrays(path.with_suffix(".npz"))
    return program, [arrays[f"arg{at}"] for at in range(len(program.function.body.arguments))]


def cut_after(program, op):
    """The program that returns the results of one of its ops."""
    body = program.function.body
    kept = [*body.ops[: body.ops.index(op) + 1], replace(body.ops[-1], operands=op.results)]
    return al.Program(replace(program.function, body=Block(body.arguments, kept)))


def ops(program, name):
    return [op for op in program.function.body.walk() if op.name == name]


def assert_same_in_float64(before, after, args):
    """`exact` skips every rounding but that of log2(e), which `decompose` writes in f32."""
    results = (program.run(*args, rung="exact") for program in (after, before))
    for ours, theirs in zip(*results, strict=True):
        reach = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-6 * reach)


class Judge:
    """A program cut short after its IREE attention op, where the bound applies."""

    def __init__(self, program, args):
        body = program.function.body
        self.op = op = next(op for op in body.ops if op.name.endswith("attention"))
        self.program = cut_after(program, op)
        self.groups, self.maps = iree_spec.loop_groups(op), iree_spec.operand_maps(op)

        # The bound knows nothing of earlier keys, so a state that is an argument starts empty.
        empty = dict(zip(op.operands[-3:], (0, -3e38, 0), strict=True)) if self.maps.row_max else {}
        self.args = [
            np.full(x.shape, empty[value]) if value in empty else x
            for value, x in zip(body.arguments, map(np.asarray, args), strict=True)
        ]
        arguments = [step.array for step in self.program.trace(*self.args)[: len(args)]]
        self.interpreter = Interpreter(OPS, watch=self._watch)
        self.interpreter.run(self.program.function, arguments)

    def _watch(self, value, array):
        if value is self.op.result:
            arrays = [self.interpreter.values[operand] for operand in self.op.operands]
            self.sizes = loop_sizes(self.op, [x.shape for x in arrays])
            problem = self._problem(iree_spec.by_operand(self.op, arrays))
            self.expected = expect(problem, iree_spec.precision(self.op))
        return array

    def _matrices(self, array, map, rows, columns):
        parts = self.groups.batch, rows, columns
        view = along_loops(array, map, [loop for part in parts for loop in part], self.sizes)
        return view.reshape(1, *(math.prod(self.sizes[loop] for loop in part) for part in parts))

    def _problem(self, arrays):
        """Whatever the region and the mask do to a score is its bias."""
        batch, queries, dim, keys, v_dim = self.groups
        q = self._matrices(arrays.q, self.maps.q, queries, dim)
        k = self._matrices(arrays.k, self.maps.k, keys, dim)
        v = self._matrices(arrays.v, self.maps.v, keys, v_dim)
        scores = q.astype("f8") @ k.astype("f8").mT * float(arrays.scale)
        space = [self.sizes[loop] for loop in batch + queries + keys]
        outer, self.interpreter.in_float64 = self.interpreter.in_float64, True
        region = self.op.regions[0], [scores.reshape(space)], list(map(range, space))
        (changed,) = self.interpreter.run_region(*region)
        self.interpreter.in_float64 = outer
        bias = np.broadcast_to(changed, space).reshape(scores.shape) - scores
        if arrays.mask is not None:
            mask = self._matrices(arrays.mask, self.maps.mask, queries, keys)
            bias = bias + (np.where(mask & 1, 0, -np.inf) if mask.dtype.kind in "bi" else mask)
        return Problem(q, k, v, scale=float(arrays.scale), bias=bias)

    def assert_within_bound(self, results):
        _, queries, _, _, v_dim = self.groups
        expected, rows = self.expected, self.expected.lse > -np.inf
        out = self._matrices(results[0], self.maps.out, queries, v_dim).astype("f8")
        assert np.isnan(out[~rows]).all() or self.maps.row_max
        if self.maps.row_max:
            row_max, row_sum = (
                self._matrices(x, map, queries, [])[..., 0].astype("f8")[rows]
                for x, map in zip(results[1:], self.maps[-2:], strict=True)
            )
            out[rows] /= row_sum[:, None]
            lse = (row_max - iree_spec.fp8_offset(self.op)) / iree_spec.log_base_factor(self.op)
            lse = compare(lse + np.log(row_sum), expected.lse[rows], expected.lse_bound[rows])
            assert lse.ok, lse.explain("lse")
        found = compare(out[rows], expected.out[rows], expected.out_bound[rows])
        assert found.ok, found.explain("out")
