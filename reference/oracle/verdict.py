"""Judging one result: it passes, it fails, or the check could not have told.

This is for results on the caller's inputs, which may be random, so long rows are also tested as a
whole. `check` picks its own inputs so that single elements decide, and judges those in trial.py.
"""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from attnladder.reference.core.arguments import in_layout, operand
from attnladder.reference.core.formats import F64, Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.compare import Comparison, compare
from attnladder.reference.oracle.long_rows import reach
from attnladder.reference.problem import Problem

GROSS_ERROR = 0.5  # a check that lets this share of a row go missing decides nothing
WIDE_BOUND = 1 / 16  # a row whose bounds are this share of its size is also judged as a whole
BLIND_SHARE = 0.25  # of a head's gradient: rows that hold less may be too small to judge
ROWS_SHOWN = 3


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNDETERMINED = "undetermined"


class UndeterminedWarning(UserWarning):
    """A result passed, but a wrong one would have passed too."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str  # a sentence for the user; empty for a pass
    comparison: Comparison  # element by element; it is ok if only a row as a whole failed


def judge_result(
    name: str,
    actual: Array,
    exact: Array,
    bound: Array,
    *,
    output_of: tuple[Problem, Precision] | None = None,
    is_log: bool = False,
    layout: str = "bhsd",
) -> Judgement:
    """Judge `actual` against its float64 value `exact`, from which each element may be `bound` off.

    It is undetermined if nothing is wrong, but some row could be off by half and still pass.

    Args:
        name: What the reason calls the array.
        actual: (B, H, M, columns). Without `output_of` any (..., rows, columns) will do, and if
            `is_log` any shape.
        exact: Of the same shape.
        bound: Broadcasts to that shape.
        output_of: The problem and precision, if `actual` is their normalised output. Rows with wide
            bounds are then also judged as a whole, which decides long rows in FP8.
        is_log: The array holds logs, as lse and a row's max do, so "off by half" is log(2).
        layout: With "bshd" the arrays are (B, M, H, columns), and with "thd" (tokens, H, columns).
    """
    comparison = compare(actual, exact, bound)
    if not comparison.ok:
        return Judgement(Verdict.FAIL, comparison.explain(name), comparison)
    if not actual.size:
        return Judgement(Verdict.PASS, "", comparison)
    bound = np.broadcast_to(bound, exact.shape)
    with np.errstate(all="ignore"):
        if is_log:
            failure, blind = "", ~(bound < -math.log(GROSS_ERROR))
        else:
            failure, blind = _judge_rows(name, actual, exact, bound, output_of, layout)
    if failure:
        return Judgement(Verdict.FAIL, failure, comparison)
    if blind.any():
        return Judgement(Verdict.UNDETERMINED, _undetermined(name, blind), comparison)
    return Judgement(Verdict.PASS, "", comparison)


def judge_gradient(
    name: str, actual: Array, exact: Array, bound: Array, *, heads_axis: int = 1
) -> Judgement:
    """Judge a gradient, whose last axis is a row, against its float64 value.

    Many rows of a gradient nearly vanish, as where one key rules a softmax, and rounding rightly
    swamps those. So it is undetermined only where such rows hold much of a head's gradient.
    """
    comparison = compare(actual, exact, bound)
    if not comparison.ok:
        return Judgement(Verdict.FAIL, comparison.explain(name), comparison)
    if not (share := blind_share(exact, bound, heads_axis)) > BLIND_SHARE:
        return Judgement(Verdict.PASS, "", comparison)
    reason = (
        f"in rows that hold {share:.0%} of a head's {name}, rounding may move the result by half "
        "its size, so a wrong one would pass too: the terms cancel, or the precision is too coarse "
        "for so many of them, or for such large logits or biases"
    )
    return Judgement(Verdict.UNDETERMINED, reason, comparison)


def blind_share(exact: Array, bound: Array, heads_axis: int = 1) -> float:
    """The largest share of any head's gradient that lies in rows where half of it would pass."""
    exact, bound = (np.array(x, ndmin=4, copy=None).swapaxes(1, heads_axis) for x in (exact, bound))
    sizes = np.linalg.norm(exact, axis=3)
    blind = ~(GROSS_ERROR * np.abs(exact) > bound).any(3)
    whole = sizes.sum(2)
    return float(((sizes * blind).sum(2) / np.where(whole > 0, whole, 1)).max(initial=0))


def _judge_rows(
    name: str,
    actual: Array,
    exact: Array,
    bound: Array,
    output_of: tuple[Problem, Precision] | None,
    layout: str,
) -> tuple[str, Array]:
    """Why a row fails as a whole, if one does, and the rows in which a gross error would pass."""
    axes = {"bhsd": (0, 1, 2), "bshd": (0, 2, 1), "thd": (2, 1)}[layout]  # of ours, in its order
    actual, exact, bound = (x.astype(F64) for x in (actual, exact, bound))
    if layout != "bhsd":
        actual, exact, bound = (operand(name, x, layout) for x in (actual, exact, bound))
    finite = np.isfinite(exact)  # an infinity that is expected has been matched already
    error, exact = np.where(finite, actual - exact, 0), np.where(finite, exact, 0)

    # A row that cancels to almost nothing is measured against the other rows of its head.
    own_size = np.linalg.norm(exact, axis=-1)
    gross = GROSS_ERROR * np.maximum(own_size, np.median(own_size, axis=-1, keepdims=True))
    gross_error = gross[..., None] * _unit(exact)
    blind = np.where(
        own_size > 0, ~(np.abs(gross_error) > bound).any(-1), ~np.isfinite(bound).all(-1)
    )

    wide = np.linalg.norm(bound, axis=-1) > WIDE_BOUND * own_size
    wide &= own_size > 0
    if output_of is None or not wide.any():
        return "", in_layout(blind, layout)
    along_error, along_exact = reach(*output_of, np.stack([_unit(error), _unit(exact)]), wide)
    blind &= ~(along_exact < gross)
    distance = np.linalg.norm(error, axis=-1)
    wrong = wide & (distance > along_error)
    if not wrong.any():
        return "", in_layout(blind, layout)

    worst = np.unravel_index(np.where(wrong, distance / along_error, 0).argmax(), wrong.shape)
    slope = float(actual[worst] @ exact[worst] / own_size[worst] ** 2)
    failure = (
        f"each element is within its bound, but the row {name}{[int(worst[x]) for x in axes]} as a "
        f"whole is off by {distance[worst] / own_size[worst]:.1%} of its size, where rounding "
        f"explains {along_error[worst] / own_size[worst]:.1%}: its slope against the right answer "
        f"is {slope:.3g}, and its mean error {error[worst].mean():+.2g} "
        f"({wrong.sum()} of {wrong.size} rows are wrong)"
    )
    return failure, in_layout(blind, layout)


def _unit(rows: Array) -> Array:
    length = np.linalg.norm(rows, axis=-1, keepdims=True)
    return np.where(length > 0, rows / length, 0)


def _undetermined(name: str, blind: Array) -> str:
    rows = [f"{name}{index.tolist()}" for index in np.argwhere(blind)[:ROWS_SHOWN]]
    return (
        f"in {blind.sum()} of {blind.size} rows, such as {', '.join(rows)}, rounding may move the "
        "result by half its size, so a wrong one would pass too: the precision is too coarse for "
        "so many keys, or for such large logits or biases, as where a bias pads a whole row"
    )
