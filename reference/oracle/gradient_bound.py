"""How far each element of a correct kernel's gradients can lie from the exact ones.

    dP = dO @ V.T        delta = rowsum(dO * out)        dS = P * (dP - delta)
    dV = P.T @ dO        dQ = scale * dS @ K             dK = scale * dS.T @ Q

A backward pass inherits the forward's errors, through `out` and `lse`. It makes the logits' errors
again when it recomputes P, and then it rounds P, dP and dS. Each step here gives a value together
with its error, and takes the worst case. `docs/gradients.md` derives the terms.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.formats import F32, F64, FORMATS, Array, DType, coarsest
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.exact import RUNG as EXACT
from attnladder.reference.exact import Block, blocks
from attnladder.reference.oracle.bound import Answer, Terms, error_terms, repeats, sum_roundoffs
from attnladder.reference.problem import Problem

LARGEST_ERROR = 1e60  # an error is capped at this, so that 0 times it is still 0


class _Steps(NamedTuple):
    """One block's way from dO to the gradients of its scores. Most are (rows, keys)."""

    probs_error: Array  # of P, as it enters the product for dV
    delta: Array  # (rows, 1)
    delta_error: Array  # (rows, 1)
    grad_logits: Array
    grad_logits_error: Array
    grad_scores: Array  # the same, before the cap
    grad_scores_error: Array  # without delta's error, which all keys of a row share
    by_delta: Array  # how far dS moves when delta moves by 1
    grad_sink: Array  # (rows, 1)
    grad_sink_error: Array  # (rows, 1)


@dataclass
class _Sum:
    """A gradient while it is added up."""

    exact: Array
    error: Array  # before the gradient is stored
    parts: Array  # the sizes of what it is added up from

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "_Sum":
        require_memory("a gradient in float64", shape, 6 * F64.itemsize)
        return cls(np.zeros(shape), np.zeros(shape), np.zeros(shape))

    def add(self, index: tuple[int | slice, ...], value: Array, error: Array) -> None:
        """Add a (rows, columns) part. Along an axis of length 1, all of it lands in one place."""
        broadcast = [length == 1 for length in self.exact.shape]
        place = tuple(
            (slice(1) if isinstance(at, slice) else 0) if is_broadcast else at
            for at, is_broadcast in zip(index, broadcast, strict=True)
        )
        summed = tuple(axis for axis in (0, 1) if broadcast[2 + axis])
        for total, part in (self.exact, value), (self.error, error), (self.parts, np.abs(value)):
            total[place] += part.sum(summed, keepdims=True)


def backward_problem(
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    grad_lse: Any = None,
    wrt: Any = ("q", "k", "v"),
    **options: Any,
) -> BackwardProblem:
    """A checked call whose `out` and `lse` are placeholders, since the bound finds its own."""
    forward = Problem(q, k, v, **options)
    out, lse, _ = forward.empty_result(F32)
    out = out if forward.layout == "bhsd" else out.swapaxes(1, 2)
    problem = BackwardProblem(grad_out, q, k, v, out, lse, grad_lse=grad_lse, wrt=wrt, **options)
    if reason := EXACT.refusal(problem):
        raise RefusalError(f"the float64 reference cannot judge these gradients: {reason}")
    return problem


def expect_gradients(
    problem: BackwardProblem, precision: Precision, dtypes: Mapping[str, DType]
) -> dict[str, Answer]:
    """Each wanted gradient in float64, with its bound if it is stored in its entry of `dtypes`."""
    # A backward pass recomputes P from lse, so its P is always normalised.
    precision = replace(precision.resolve(problem), normalised_probs=True)
    shapes = {name: getattr(problem, name).shape for name in "qkv"} | problem.gradient_shapes
    shapes["sinks"] = (1, problem.heads, 1, 1)
    sums = {name: _Sum.zeros(shape) for name, shape in shapes.items()}
    deltas = np.zeros(problem.lse.shape)
    with np.errstate(all="ignore"):
        for _, of_one_head in groupby(blocks(problem), key=lambda block: block.index[:2]):
            _add_head(problem, precision, of_one_head, sums, deltas)

        # These two are sums over many rows, whose terms repeat only if the rows' deltas do.
        counts = {"sinks": problem.batch * problem.queries}
        if "bias" in sums:
            counts["bias"] = deltas.size * problem.keys // max(sums["bias"].exact.size, 1)
        pairs = int(repeats(deltas.reshape(1, -1))[0, 0])
        for name, count in counts.items():
            total, roundoffs = sums[name], min(count, float(sum_roundoffs(count + pairs)))
            total.error += roundoffs * FORMATS[precision.accumulator].roundoff * total.parts

        answers = {}
        for name, shape in problem.gradient_shapes.items():
            group = problem.heads // max(shape[1], 1) if name in ("k", "v") else 1
            bound = _stored_bound(sums[name], dtypes[name], group)
            answers[name] = Answer(sums[name].exact.reshape(shape), bound.reshape(shape))
    return answers


def _stored_bound(total: _Sum, dtype: DType, group: int) -> Array:
    """Many kernels store dK and dV for each query head, and add up a group's afterwards."""
    format, error = FORMATS[dtype], total.error
    if group > 1:
        error = error + format.roundoff * (total.parts + error) + group * format.underflow
    return np.asarray(error + format.roundoff * (np.abs(total.exact) + error) + format.underflow)


def _add_head(
    problem: BackwardProblem,
    precision: Precision,
    of_one_head: Iterable[Block],
    sums: dict[str, _Sum],
    deltas: Array,
) -> None:
    """Add what one query head of one batch contributes to each gradient."""
    dk, dv = (np.zeros((2, problem.keys, dim)) for dim in (problem.dim, problem.v_dim))
    summing: dict[str, float] = {}
    for block in of_one_head:
        batch, head, rows = block.index
        summing = summing or _summing_errors(problem, precision, batch, head)
        keys = slice(block.keys.start, block.keys.stop)
        sees_keys = (block.logits != -np.inf).any(1, keepdims=True)  # other rows' dO may be NaN
        grad_out = np.where(sees_keys, problem.grad_out[block.index].astype(F64), 0)
        steps = _steps(problem, precision, block, grad_out)
        deltas[block.index] = steps.delta[:, 0]

        size, scale = np.abs(steps.grad_scores), abs(block.scale)
        q, k = _finite(block.q), _finite(block.k)
        # delta's error is common to a row, so in dQ it meets the keys' mean and not their sizes.
        dq_error = scale * (steps.grad_scores_error + summing["q"] * size) @ np.abs(k)
        dq_error += scale * steps.delta_error * np.abs(steps.by_delta @ k)
        dq_error += _of_scaled_operand(precision.key, size, scale * k)
        sums["q"].add(
            (batch, head, rows, slice(None)), block.scale * steps.grad_scores @ k, dq_error
        )

        whole_error = steps.grad_scores_error + steps.by_delta * steps.delta_error
        dk[0, keys] += block.scale * steps.grad_scores.T @ q
        dk[1, keys] += scale * (whole_error + summing["k"] * size).T @ np.abs(q)
        dk[1, keys] += _of_scaled_operand(precision.query, size.T, scale * q)
        dv[0, keys] += block.probs.T @ grad_out
        dv[1, keys] += (steps.probs_error + summing["v"] * block.probs).T @ np.abs(grad_out)

        sums["sinks"].add((batch, head, rows, slice(None)), steps.grad_sink, steps.grad_sink_error)
        if "bias" in sums and block.keys:
            sums["bias"].add((batch, head, rows, keys), steps.grad_logits, steps.grad_logits_error)

    whole = slice(None), slice(None)
    sums["k"].add((batch, problem.k_head(head), *whole), *dk)
    sums["v"].add((batch, problem.v_head(head), *whole), *dv)


def _summing_errors(
    problem: BackwardProblem, precision: Precision, batch: int, head: int
) -> dict[str, float]:
    """The relative errors of the sums that give dQ, dK and dV.

    A term repeats only if its factor from K, Q or dO does. A group's heads may share one sum.
    """
    band, roundoff = problem.bands[batch], FORMATS[precision.accumulator].roundoff
    rows = batch, head, band.q_rows(range(band.q_len))
    k, _ = problem.keys_and_values(batch, head, band.keys_for(range(band.q_len)))
    factors = {
        "q": (k, 1),
        "k": (problem.q[rows], problem.heads // problem.k.shape[1]),
        "v": (problem.grad_out[rows], problem.heads // problem.v.shape[1]),
    }
    errors = {}
    for name, (factor, group) in factors.items():
        count = group * len(factor)
        errors[name] = count * roundoff  # the worst case, which beside a coarse P is little
        if errors[name] > FORMATS[precision.probs].roundoff / 16:
            pairs = group**2 * int(repeats(factor.T).max(initial=0))
            errors[name] = float(sum_roundoffs(count + pairs)) * roundoff
    return errors


def _of_scaled_operand(dtype: DType | None, weights: Array, scaled: Array) -> Array | float:
    """The error of `weights @ scaled`, where Q or K times the scale is rounded to `dtype`."""
    if dtype is None:
        return 0.0
    format = FORMATS[dtype]  # the factor is rounded too
    return np.asarray(weights @ (2 * format.roundoff * np.abs(scaled) + format.underflow))


def _steps(problem: BackwardProblem, precision: Precision, block: Block, grad_out: Array) -> _Steps:
    accumulator, softmax = FORMATS[precision.accumulator], FORMATS[precision.softmax]
    narrow = FORMATS[coarsest(precision.probs, precision.logits)]  # of dP and dS
    terms, probs = error_terms(problem, precision, block), block.probs
    visible = block.logits != -np.inf

    # 1. P is exp(logit - lse), and both are off. The last column is the sink's.
    sink_weight = np.exp(block.sink - finite_or_zero(block.row_max)) / block.row_sum
    by_lse = np.minimum(np.expm1(terms.lse), LARGEST_ERROR)
    moved = terms.rise * (1 + by_lse) + np.hstack([probs, sink_weight]) * by_lse
    moved, sink_moved = moved[:, :-1], moved[:, -1:]
    probs_error = moved + FORMATS[precision.probs].roundoff * (probs + moved) + terms.lost

    # 2. dP is a dot product, which an unfused kernel then stores.
    v = _finite(block.v)
    grad_probs = grad_out @ v.T
    magnitude = np.abs(grad_out) @ np.abs(v).T
    grad_probs_error = sum_roundoffs(problem.v_dim) * accumulator.roundoff * magnitude
    grad_probs_error += narrow.roundoff * np.abs(grad_probs) + narrow.underflow

    # 3. delta is the mean of dP. Taken in that form, it cancels exactly where a row has one key.
    mean = (probs * grad_probs).sum(1, keepdims=True)
    mean[~np.isfinite(block.out).all(1)] = np.nan  # a visible value is not finite
    delta = mean if problem.grad_lse is None else mean - problem.grad_lse[block.index][:, None]
    delta_error = _delta_error(precision, block, terms, grad_out, grad_probs, grad_probs_error)
    delta_error += by_lse * np.abs(mean) + 2 * softmax.roundoff * np.abs(delta)

    # 4. The product P * (dP - delta), and then the cap's slope.
    centred = np.where(visible, grad_probs - delta, 0)
    grad_logits = probs * centred
    error = (
        probs_error * (np.abs(centred) + grad_probs_error + delta_error) + probs * grad_probs_error
    )
    error += 2 * softmax.roundoff * probs * (np.abs(grad_probs) + np.abs(delta))
    grad_logits_error = error + probs * delta_error
    grad_logits_error += narrow.roundoff * (np.abs(grad_logits) + grad_logits_error)
    grad_scores, by_delta = grad_logits, probs
    if problem.softcap:
        slope = np.where(visible, np.cosh(block.scores / problem.softcap) ** -2.0, 0)
        grad_scores, by_delta = slope * grad_logits, slope * probs
        # 1 - tanh^2 moves by twice tanh's error, which times P and the cap is within `rise`.
        error = slope * error + 2 / problem.softcap * terms.rise[:, :-1] * np.abs(centred)

    # 5. dS is rounded, perhaps after it is scaled. An unfused kernel rounds it at each scaling.
    roundings = narrow.roundoff + precision.logit_roundings * FORMATS[precision.logits].roundoff
    highest = np.abs(grad_scores) + error + by_delta * delta_error
    floor = narrow.underflow / min(1.0, abs(block.scale) or 1.0)
    error += roundings * highest + np.minimum(highest, floor)

    grad_sink_error = sink_moved * np.abs(delta) + (sink_weight + sink_moved) * delta_error
    return _Steps(
        *(probs_error, delta, delta_error, grad_logits, grad_logits_error),
        *(grad_scores, error, by_delta, -sink_weight * delta, grad_sink_error),
    )


def _delta_error(
    precision: Precision,
    block: Block,
    terms: Terms,
    grad_out: Array,
    grad_probs: Array,
    grad_probs_error: Array,
) -> Array:
    """(rows, 1): the forward's error along dO. A weight that moves pulls along dP, not along V."""
    output, size_of_dp = FORMATS[precision.output], np.abs(grad_probs)
    total_rise = terms.rise.sum(1, keepdims=True)
    error = ((terms.rise[:, :-1] + terms.lost) * size_of_dp).sum(1, keepdims=True)
    mean = np.abs((block.probs * grad_probs).sum(1, keepdims=True))
    error += (total_rise + terms.lost.sum(1, keepdims=True)) * mean
    error *= (1 + total_rise) / terms.kept
    # A flash kernel rounded P on its way to `out`, and an unfused one rounds dP by as much.
    error += (block.probs * grad_probs_error).sum(1, keepdims=True)
    stored = terms.arithmetic + output.roundoff * np.abs(block.out) + output.underflow
    error += (np.abs(grad_out) * stored).sum(1, keepdims=True)
    return np.asarray(np.minimum(error, LARGEST_ERROR))


def _finite(operand: Array) -> Array:
    """With 0 for NaN and infinity, which matter only if they are visible, and then spoil P."""
    return np.where(np.isfinite(operand), operand, 0)
