"""How far each element of a correct kernel's gradients can lie from the exact ones.

    dP = dO @ V.T        delta = rowsum(dO * out)        dS = P * (dP - delta)
    dV = P.T @ dO        dQ = scale * dS @ K             dK = scale * dS.T @ Q

A backward pass inherits the forward's errors, through `out` and `lse`. It makes the logits' errors
again when it recomputes P, and then it rounds P, dP and dS. Each step here gives a value together
with its error, and takes the worst case. `docs/gradients.md` derives the terms.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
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
# A gradient may be stored after each tile. These are PyTorch's tiles on the CPU, which does so.
KEYS_PER_STORE = 512
QUERIES_PER_STORE = ((768, 256), (192, 64), (0, 32))  # (from so many queries on, so many a tile)
STORE_DEVIATIONS = 1.5  # five standard deviations of one store's error, in roundoffs of the sum
PEAK = 16  # a weight so many times the mean one's size is rare: most tiles have none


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


class _Sum(NamedTuple):
    """A gradient, or a part of one, before it is stored."""

    exact: Array
    error: Array
    sizes: Array  # of its terms, added up
    squares: Array  # likewise
    peaks: Array  # the part of `exact` that comes from the few weights that stand out
    peak_squares: Array  # and their part of `squares`

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "_Sum":
        require_memory("a gradient in float64", shape, 12 * F64.itemsize)
        return cls(*np.zeros((6, *shape)))

    @classmethod
    def of_terms(cls, terms: Array, error: Array) -> "_Sum":
        return cls(terms, error, np.abs(terms), terms**2, *2 * [np.zeros_like(terms)])

    @classmethod
    def of_product(cls, weights: Array, error: Array, rows: Array) -> "_Sum":
        """`weights @ rows`, where each weight may be off by its `error`."""
        size, square, weight_size = np.abs(rows), rows**2, np.abs(weights)
        mean_size = weight_size.sum(1, keepdims=True) / max(len(rows), 1)
        peaks = np.where(weight_size > PEAK * mean_size, weights, 0)
        return cls(
            *(weights @ rows, error @ size, weight_size @ size, weights**2 @ square),
            *(peaks @ rows, peaks**2 @ square),
        )

    def add(self, index: tuple[int | slice, ...], part: "_Sum") -> None:
        """Add a (rows, columns) part. Along an axis of length 1, all of it lands in one place."""
        broadcast = [length == 1 for length in self.exact.shape]
        place = tuple(
            (slice(1) if isinstance(at, slice) else 0) if is_broadcast else at
            for at, is_broadcast in zip(index, broadcast, strict=True)
        )
        summed = tuple(axis for axis in (0, 1) if broadcast[2 + axis])
        for total, addend in zip(self, part, strict=True):
            total[place] += addend.sum(summed, keepdims=True) if summed else addend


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
    out, lse = forward.for_the_caller(out, lse)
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
    answers = {}
    with np.errstate(all="ignore"):
        for block in blocks(problem):
            deltas[block.index] = _add_block(problem, precision, block, sums)
        for name, shape in problem.gradient_shapes.items():
            total = sums[name]
            error = total.error + _summing_error(problem, precision, name, deltas) * total.sizes
            error += _flushing_error(problem, precision, name, total)
            error += _storing_error(problem, precision, name, total, dtypes[name])
            format = FORMATS[dtypes[name]]
            bound = error + format.roundoff * (np.abs(total.exact) + error) + format.underflow
            answers[name] = Answer(total.exact.reshape(shape), bound.reshape(shape))
    return answers


def _add_block(
    problem: BackwardProblem, precision: Precision, block: Block, sums: dict[str, _Sum]
) -> Array:
    """Add what some queries of one head contribute to each gradient, and return their deltas."""
    batch, head, channels = block.batch, block.head, slice(None)
    rows = slice(block.rows.start, block.rows.stop)
    sees_keys = (block.logits != -np.inf).any(1, keepdims=True)  # other rows' dO may be NaN
    grad_out = np.where(sees_keys, problem.grad_out[block.index].astype(F64), 0)
    steps = _steps(problem, precision, block, grad_out)
    q, k = block.scale * _finite(block.q), block.scale * _finite(block.k)

    # delta's error is common to a row, so in dQ it meets the keys' mean and not their sizes.
    dq = _Sum.of_product(steps.grad_scores, steps.grad_scores_error, k)
    dq.error[...] += steps.delta_error * np.abs(steps.by_delta @ k)
    dq.error[...] += _of_scaled_operand(precision.key, steps.grad_scores, k)
    sums["q"].add((*block.index, channels), dq)

    whole_error = steps.grad_scores_error + steps.by_delta * steps.delta_error
    dk = _Sum.of_product(steps.grad_scores.T, whole_error.T, q)
    dk.error[...] += _of_scaled_operand(precision.query, steps.grad_scores.T, q)
    sums["k"].add((*problem.key_index(batch, problem.k_head(head), block.keys), channels), dk)

    dv = _Sum.of_product(block.probs.T, steps.probs_error.T, grad_out)
    sums["v"].add((*problem.key_index(batch, problem.v_head(head), block.keys), channels), dv)

    grad_sink = _Sum.of_terms(steps.grad_sink, steps.grad_sink_error)
    sums["sinks"].add((batch, head, rows, channels), grad_sink)
    if "bias" in sums:
        grad_bias = _Sum.of_terms(steps.grad_logits, steps.grad_logits_error)
        sums["bias"].add((batch, head, rows, slice(block.keys.start, block.keys.stop)), grad_bias)
    return np.asarray(steps.delta[:, 0])


def _term_count(problem: BackwardProblem, name: str) -> int:
    """How many scores reach one element of this operand's gradient."""
    if name == "q":
        return problem.keys
    if name == "sinks":
        return problem.batch * problem.queries
    if name == "bias":
        return problem.lse.size * problem.keys // max(math.prod(problem.gradient_shapes[name]), 1)
    return problem.queries * _group(problem, name)


def _group(problem: BackwardProblem, name: str) -> int:
    return problem.heads // max(problem.gradient_shapes[name][1], 1)


def _summing_error(
    problem: BackwardProblem, precision: Precision, name: str, deltas: Array
) -> float:
    """The relative error of a gradient's sums. A term repeats only if each of its factors does."""
    count, roundoff = _term_count(problem, name), FORMATS[precision.accumulator].roundoff
    if count * roundoff <= FORMATS[precision.probs].roundoff / 16 or not deltas.size:
        return count * roundoff  # the worst case, which is nothing beside a coarse P's rounding
    if name in ("bias", "sinks"):
        factors = [deltas.reshape(1, -1)]
    else:  # for each head of the gradient, the columns of K, Q or dO that its sums run along
        operand = {"q": problem.k, "k": problem.q, "v": problem.grad_out}[name]
        group = 1 if name == "q" else _group(problem, name)
        factors = [
            np.concatenate(heads[first : first + group]).T
            for heads in operand
            for first in range(0, len(heads), group)
        ]
    pairs = max((int(repeats(each).max(initial=0)) for each in factors if len(each)), default=0)
    return min(count, float(sum_roundoffs(count + pairs))) * roundoff


def _flushing_error(
    problem: BackwardProblem, precision: Precision, name: str, total: _Sum
) -> Array:
    """Each term may underflow, perhaps before it is scaled. No more is lost than there was."""
    of_one = FORMATS[precision.accumulator].underflow * max(1.0, abs(problem.scale))
    return np.asarray(np.minimum(total.sizes, _term_count(problem, name) * of_one))


def _storing_error(
    problem: BackwardProblem, precision: Precision, name: str, total: _Sum, dtype: DType
) -> Array | float:
    """What it costs to keep the running sum in the gradient's own format, tile after tile.

    Kernels that round P do so: PyTorch's for each tile, and FlashAttention for each head of a
    group. The running sum stays near its end or its terms' norm. Most of the errors have either
    sign, but see `_drift_of_a_store` and `_swallowed_by_a_store`.
    """
    if name == "q":
        stores = math.ceil(problem.keys / KEYS_PER_STORE)
    elif name in ("k", "v"):
        tile = next(tile for least, tile in QUERIES_PER_STORE if problem.queries >= least)
        stores = _group(problem, name) * math.ceil(problem.queries / tile)
    else:
        return 0.0
    if stores <= 1:
        return 0.0
    format = min(FORMATS[dtype], FORMATS[precision.probs], key=lambda each: each.roundoff)
    running = np.abs(total.exact) + np.sqrt(total.squares)
    one_store = format.roundoff * running + format.underflow
    one_sum = total, _term_count(problem, name), stores, format.roundoff
    drift = np.maximum(_drift_of_a_store(*one_sum), _swallowed_by_a_store(*one_sum))
    likely = STORE_DEVIATIONS * math.sqrt(stores) * one_store + stores * drift
    return np.where(running > 0, np.fmin(likely, (stores - 1) * one_store), 0)


def _drift_of_a_store(total: _Sum, terms: int, stores: int, roundoff: float) -> Array:
    """The mean of a store's error, which adds up where the others cancel.

    If each tile adds about 6 to a sum whose neighbours are 8 apart, nearly every store rounds up.
    The error is a sawtooth in what is added, and a normal spread in that damps its first harmonic.
    """
    end = np.abs(total.exact)
    added, variance = end / stores, np.maximum(total.squares - end**2 / terms, 0) / stores
    drift, power = np.zeros_like(end), np.ldexp(1.0, np.frexp(end)[1])
    for top in power, power / 2, power / 4:  # the spacing doubles at each power of two on the way
        spacing, share_of_stores = roundoff * top, (np.minimum(end, top) - top / 2) / end
        off = np.abs(added - spacing * np.round(added / spacing))
        drift += share_of_stores * off * np.exp(-2 * np.pi**2 * variance / spacing**2)
    return np.where(end > 0, drift, 0)


def _swallowed_by_a_store(total: _Sum, terms: int, stores: int, roundoff: float) -> Array:
    """The same where a few peaks lift the sum, and the other tiles each add a little of one sign.

    What is less than half the spacing is lost whole, every time. The peaks' spread does not damp
    that, since most tiles have no peak.
    """
    spacing = 2 * roundoff * (np.abs(total.peaks) + np.sqrt(total.peak_squares))
    rest = np.abs(total.exact - total.peaks)
    variance = np.maximum(total.squares - total.peak_squares - rest**2 / terms, 0) / stores
    lost = np.minimum(rest / stores, spacing / 2) * np.exp(-2 * np.pi**2 * variance / spacing**2)
    return np.where(spacing > 0, lost, 0)


def _of_scaled_operand(dtype: DType | None, weights: Array, scaled: Array) -> Array | float:
    """The error of `weights @ scaled`, where Q or K times the scale is rounded to `dtype`."""
    if dtype is None:
        return 0.0
    format = FORMATS[dtype]  # the factor is rounded too
    return np.asarray(np.abs(weights) @ (2 * format.roundoff * np.abs(scaled) + format.underflow))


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
