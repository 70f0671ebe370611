"""`Yardstick`: a module's results in float64, and how far from them rounding may take a compiler.

A result that is one attention's output, rearranged, gets the oracle's bound. No bound is derived
for the other ops of a model. What their rounding does is estimated instead, by running the module
a few times in float64 with an error of each type's size put into every value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from attnladder.climb.recording import Recorder
from attnladder.climb.results import expected_results
from attnladder.judging.explaining import explanations
from attnladder.program import Program
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F64, FORMATS, FP8, Array, DType, coarsest
from attnladder.reference.core.precision import Precision
from attnladder.reference.exact import exact
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import FLOATS, shape_text
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import fused_op
from attnladder.reference.ir.dialects.fused.fused_call import Call
from attnladder.reference.ir.dialects.fused.fused_spec import Kind
from attnladder.reference.ir.dialects.fused.fused_state import Arrays
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.oracle.verdict import Judgement, Verdict, judge_result
from attnladder.reference.problem import Problem, Result

NOISY_RUNS = 3
# An estimated bound is this many times the typical error in its row. That leaves room for the tail
# of the errors, for long sums, and for a compiler's quicker exp, tanh or sine.
MARGIN = 16
Attend = Callable[[Op, Call], Arrays]


@dataclass(frozen=True)
class Finding:
    """The verdict on one result."""

    name: str
    judgement: Judgement
    is_estimated: bool  # whether its bound is, in part or whole
    diagnosis: list[str] = field(default_factory=list)


class _Run(NamedTuple):
    results: tuple[Array, ...]
    outputs: list[Array]  # of each attention that ran, as (B, H, M, Dv)


class Yardstick:
    def __init__(self, program: Program, arguments: list[Array]) -> None:
        self._program, self._arguments = program, arguments
        self._precisions = {site.fused: site.precision for site in program.lifted.sites}
        self._calls: list[tuple[Op, Call]] = []  # with the operands as the module rounds them
        self._rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            self._dtypes = [x.dtype for x in self._run(self._recording, unrounded=False).results]
            self._exact = self._run(_exactly)

    @np.errstate(all="ignore")
    def judge(self, results: Sequence[Array], *, diagnose: bool = False) -> list[Finding]:
        if len(results) != len(self._dtypes):
            raise ArgumentError(
                f"@{self._program.name} has {len(self._dtypes)} results, but got {len(results)}"
            )
        return [self._judge_one(at, actual, diagnose) for at, actual in enumerate(results)]

    def _judge_one(self, at: int, actual: Array, diagnose: bool) -> Finding:
        name, expected = f"out{at}", self._exact.results[at]
        if actual.shape != expected.shape:
            raise ArgumentError(
                f"{name} has shape {shape_text(actual.shape)}, not {shape_text(expected.shape)}"
            )
        if expected.dtype.kind == "c":
            actual, expected = _real(actual.astype(expected.dtype)), _real(expected)
        is_float = expected.dtype in FLOATS or self._dtypes[at].kind == "c"
        actual, expected = actual.astype(F64), expected.astype(F64)
        if np.isnan(actual).any():  # a row without keys is 0 in kernels, and may be NaN as written
            as_written = np.isnan(self._as_written[at])
            if as_written.shape == actual.shape:
                actual = np.where(np.isnan(actual) & as_written, expected, actual)
        if not is_float:
            return Finding(name, self._judge_integers(at, actual, expected), is_estimated=False)
        if (places := self._places_in_output[at]) is not None:
            return self._judge_output(at, actual, places, diagnose)
        errors = [_real(run.results[at] - self._exact.results[at]) for run in self._noisy_runs]
        bound = _estimate(errors) + _roundoff(self._dtypes[at]) * _finite_size(expected)
        judgement = _judged(name, actual, expected, bound)
        if judgement.verdict is Verdict.PASS and self._hides_the_scores(at, expected, bound):
            reason = (
                "an attention that ignored Q and K would pass too: with these weights and inputs "
                "the scores move the result by little more than rounding does"
            )
            judgement = replace(judgement, verdict=Verdict.UNDETERMINED, reason=reason)
        return Finding(name, judgement, is_estimated=True)

    def _hides_the_scores(self, at: int, expected: Array, bound: Array) -> bool:
        """Whether a result depends on the scores, and yet would not fail without them."""
        flat = _real(self._without_scores.results[at]).astype(F64)
        if np.allclose(flat, expected, 1e-12, 0, equal_nan=True):
            return False
        return _judged("", flat, expected, bound).verdict is not Verdict.FAIL

    def _judge_integers(self, at: int, actual: Array, expected: Array) -> Judgement:
        """They must be equal, unless rounding decides them, as it may an argmax."""
        comparison = compare(actual, expected, np.zeros(()))
        if comparison.ok:
            return Judgement(Verdict.PASS, "", comparison)
        if any((run.results[at] != expected).any() for run in self._noisy_runs):
            reason = f"out{at} differs, but rounding alone can change these integers"
            return Judgement(Verdict.UNDETERMINED, reason, comparison)
        return Judgement(Verdict.FAIL, comparison.explain(f"out{at}"), comparison)

    def _judge_output(self, at: int, actual: Array, places: Array, diagnose: bool) -> Finding:
        ((op, call),), problem = self._calls, self._calls[0][1].problem
        precision = self._precision(op, problem, self._dtypes[at])
        expected = expect(problem, precision)
        by_head = np.empty(expected.out.shape)
        by_head.flat[places] = actual
        # The ops before the attention may round differently from the interpreter's.
        before = _estimate([run.outputs[0] - self._exact.outputs[0] for run in self._noisy_inputs])
        is_estimated = bool(before.any())
        judgement = judge_result(
            f"out{at}, as [batch, head, query, channel]: out",
            by_head,
            expected.out,
            expected.out_bound + before,
            output_of=None if is_estimated else (problem, precision),
        )
        is_wrong = diagnose and judgement.verdict is Verdict.FAIL
        diagnosis = list(explanations(call.problem, precision, by_head)) if is_wrong else []
        return Finding(f"out{at}", judgement, is_estimated, diagnosis)

    def _precision(self, op: Op, problem: Problem, stored: DType | None = None) -> Precision:
        """A compiler may round where the module does, or fuse it and round as flash kernels do."""
        own, q_dtype = self._precisions[op].resolve(problem), problem.q.dtype
        return replace(
            own,
            query=own.query or (None if q_dtype in FP8 else q_dtype),
            probs=own.probs if q_dtype in FP8 else coarsest(own.probs, q_dtype),
            output=coarsest(own.output, stored) if stored in FORMATS else own.output,
        )

    @cached_property
    def _as_written(self) -> tuple[Array, ...]:
        return self._program.run_partly_lifted(self._arguments, "exact")

    @cached_property
    def _places_in_output(self) -> list[Array | None]:
        """For each result, where each of its elements lies in the only attention's output.

        The module is run with an output that counts 0, 1, 2, ... A result that is only rearranged
        then holds each of those numbers once. For any other this gives None.
        """
        if len(self._calls) != 1:
            return [None] * len(self._dtypes)
        output = self._exact.outputs[0]

        def counting(op: Op, call: Call) -> Arrays:
            zeros = np.zeros(output.shape[:-1])
            numbers = np.arange(output.size, dtype=F64).reshape(output.shape)
            return _results(call, Result(numbers, zeros, zeros))

        def places(counted: Array, result: Array) -> Array | None:
            if counted.dtype != F64 or not np.array_equal(
                np.sort(counted, None), range(output.size)
            ):
                return None
            found = counted.astype(np.intp)
            return (
                found if np.allclose(output.flat[found], result, 1e-9, 0, equal_nan=True) else None
            )

        return list(map(places, self._run(counting).results, self._exact.results))

    @cached_property
    def _without_scores(self) -> _Run:
        def with_q_of_zeros(op: Op, call: Call) -> Arrays:
            problem = call.problem
            flat = problem.with_operands(np.zeros_like(problem.q), problem.k, problem.v)
            return _results(call, exact(flat))

        return self._run(with_q_of_zeros) if self._calls else self._exact

    @cached_property
    def _noisy_inputs(self) -> list[_Run]:
        """Runs in which every op errs but attention. If one changes nothing, it is enough."""
        first = self._run(_exactly, noisy=True)
        if np.array_equal(first.outputs[0], self._exact.outputs[0], equal_nan=True):
            return [first]
        return [first, *(self._run(_exactly, noisy=True) for _ in range(NOISY_RUNS - 1))]

    @cached_property
    def _noisy_runs(self) -> list[_Run]:
        """Runs in which attention errs too, by as much as keeps the estimate near its own bound."""
        bounds = []
        for op, call in self._calls:
            expected = expect(call.problem, self._precision(op, call.problem))
            bounds.append(expected_results(call.problem, expected, call.online, call.dtypes)[1])

        def run() -> _Run:
            remaining = iter(bounds)

            def erring(op: Op, call: Call) -> Arrays:
                results, own = _exactly(op, call), next(remaining, {})
                for kind, bound in own.items():
                    if bound.size == results[kind].size:
                        error = bound.reshape(results[kind].shape) * 2 / MARGIN
                        results[kind] = results[kind] + self._signs(error) * error
                return results

            return self._run(erring, noisy=True)

        return [run() for _ in range(NOISY_RUNS)]

    def _signs(self, like: Array) -> Array:
        return self._rng.choice([-1.0, 1.0], like.shape)

    def _with_error(self, value: Value, array: Array) -> Array:
        """An element that its type cannot hold moves by up to the type's roundoff."""
        if array.dtype not in (F64, np.complex128) or value.type.is_integer:
            return array
        stored = numerics.stored(array)
        moves = np.isfinite(stored) & (
            stored.astype(value.type.dtype).astype(stored.dtype) != stored
        )
        if value.type.real.dtype == F64 and value.producer and value.producer.operands:
            moves = np.isfinite(stored)  # here float64 cannot show whether the op rounded
        error = _roundoff(value.type.dtype) * self._rng.uniform(-1, 1, stored.shape)
        return np.broadcast_to(np.where(moves, stored * (1 + error), stored), array.shape)

    def _recording(self, op: Op, call: Call) -> Arrays:
        self._calls.append((op, call))
        return _exactly(op, call)

    def _run(self, attend: Attend, *, unrounded: bool = True, noisy: bool = False) -> _Run:
        outputs = []

        def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
            call = Call(op, arrays, F64 if unrounded else None)
            made = attend(op, call)
            has_state = Kind.ACC in made
            outputs.append(_mean(made) if has_state else made[Kind.OUT])
            return [call.as_declared(clause, made[clause.kind]) for clause in call.spec.results]

        function = self._program.lifted.function
        ops = OPS | {fused_op.ATTENTION: replace(OPS[fused_op.ATTENTION], evaluate=evaluate)}
        watch = self._with_error if noisy else lambda value, array: array
        interpreter = Recorder(
            ops, unrounded=set(function.body.ops) if unrounded else (), watch=watch
        )
        return _Run(interpreter.run(function, self._arguments), outputs)


def _results(call: Call, result: Result) -> Arrays:
    return call.online.results(call.problem, result, dict.fromkeys(call.dtypes, F64))


def _exactly(op: Op, call: Call) -> Arrays:
    return _results(call, exact(call.problem))


def _mean(state: Arrays) -> Array:
    acc = state[Kind.ACC]
    return np.asarray(acc / state[Kind.ROW_SUM].reshape(*acc.shape[:-1], 1))


def _real(array: Array) -> Array:
    """Complex numbers get a last axis for their two parts."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2  # type: ignore[no-untyped-call, unused-ignore]


def _finite_size(array: Array) -> Array:
    return np.where(np.isfinite(array), np.abs(array), 0)


def _estimate(errors: Sequence[Array]) -> Array:
    """A bound from the errors of a few runs: an element's largest, or its row's typical one."""
    sizes = _finite_size(np.stack([np.atleast_1d(error) for error in errors]))
    if not sizes.size:
        return np.zeros(errors[0].shape)
    typical = np.sqrt((sizes**2).mean(axis=(0, -1)))[..., None]
    return np.asarray(MARGIN * np.maximum(typical, sizes.max(axis=0) / 2)).reshape(errors[0].shape)


def _judged(name: str, actual: Array, expected: Array, bound: Array) -> Judgement:
    """The oracle judges rows, so a result with fewer than two axes counts as one."""
    actual, expected, bound = np.atleast_2d(actual, expected, bound)
    return judge_result(name, actual, expected, bound)
