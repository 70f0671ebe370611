"""What can be said about a failure that no known mistake reproduces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis.hypotheses import wrong_elements
from attnladder.reference.oracle.trial import Fault, Subject, Trial

MOST_READBACKS = 32
_SIZES: dict[str, Callable[[Case], int]] = {
    "the batch size": lambda case: case.problem.batch,
    "the head count": lambda case: case.problem.heads,
    "M": lambda case: case.problem.queries,
    "N": lambda case: case.problem.keys,
    "D": lambda case: case.problem.dim,
}


def in_common(failed: Sequence[Trial], passed: Sequence[Trial]) -> Iterator[str]:
    """What sets the probes that failed apart from those that passed."""
    features = set.intersection(*(trial.case.features for trial in failed))
    if all(trial.fault == Fault.OUT for trial in failed):
        features.discard("lse")  # most probes ask for it
    others = [trial.case for trial in passed if features <= trial.case.features]
    if features and len(others) < len(passed):
        yield f"every probe that fails has {' and '.join(sorted(features))}"
    for name, size in _SIZES.items() if others else ():
        sizes = [size(trial.case) for trial in failed]
        # A limit is worth telling if few of the probes within it pass.
        for words, limit, sign in ("at least", min(sizes), 1), ("at most", max(sizes), -1):
            within = sum(sign * size(case) >= sign * limit for case in others)
            if 4 * within < len(others) and within <= len(failed):
                yield f"in every probe that fails, {name} is {words} {limit}"


def where_wrong(trial: Trial) -> Iterator[str]:
    name, wrong = wrong_elements(trial)
    actual, exact = trial.results[name], getattr(trial.case.expected, name)
    for axis, label in enumerate(("batches", "heads", "queries", "channels")[: wrong.ndim]):
        hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(wrong.shape[axis], -1).any(1))
        run = len(hit) and hit[-1] - hit[0] + 1 == len(hit)
        if run and len(hit) < wrong.shape[axis] and wrong.sum() >= 4 * len(hit):
            yield f"in {trial.case.name}, only {label} {hit[0]} to {hit[-1]} of {name} are wrong"
    if wrong.sum() >= 8 and np.isfinite(actual[wrong]).all() and exact[wrong].all():
        actual, exact = actual[wrong], exact[wrong]
        for words, change in ("{:.15g} times", actual / exact), ("{:+.15g} from", actual - exact):
            low, middle, high = np.percentile(change, [10, 50, 90])
            if high - low < 0.2 * abs(middle - ("times" in words)):
                amount = words.format(_shown(middle))
                yield f"where it is wrong, {name} is {amount} what it should be"


def _shown(number: float) -> float:
    """To 4 digits, or as many more as tell it from 1."""
    short = float(f"{number:.4g}")
    return short if short != 1 else 1 + float(f"{number - 1:.2g}")


def read_back(subject: Subject, case: Case) -> Iterator[str]:
    """Run the case again with V as an identity, and describe the weights that come out."""
    keys, dim = case.problem.keys, case.problem.v_dim
    if "page_table" in case.options or keys > MOST_READBACKS * dim:
        return
    options = dict(case.options)
    if "v_descale" in options:  # the kernel may require it, and the weights must not carry it
        options["v_descale"] = np.ones_like(case.options["v_descale"])
    trials = []
    for first in range(0, keys, dim):
        identity = np.arange(keys)[:, None] == first + np.arange(dim)
        v = np.broadcast_to(identity, case.v.shape).astype(case.v.dtype)
        trials.append(subject.try_on(replace(case, v=v, options=options, statistical=False)))
    if not all(trial.results for trial in trials):
        return
    if not any(trial.fault == Fault.OUT for trial in trials):
        yield "with V as an identity the weights are right, so look at V and the second product"
        return
    weights = np.concatenate([trial.results["out"] for trial in trials], 3)[..., :keys]
    exact = np.concatenate([trial.case.expected.out for trial in trials], 3)[..., :keys]
    wrong = np.concatenate([wrong_elements(trial, "out")[1] for trial in trials], 3)[..., :keys]
    if not np.isfinite(weights).all():
        return
    if (seen := wrong & ~case.visible).any():
        yield f"{_first(seen)} is hidden, but has weight"
    elif (dropped := wrong & (weights == 0)).any():
        yield f"{_first(dropped)} is visible, but has no weight"
    elif len(pair := np.flatnonzero(wrong.any((0, 1, 2)))) == 2 and np.allclose(
        weights[..., pair], exact[..., pair[::-1]], rtol=0.15, atol=1e-6
    ):
        yield f"in the smallest case, keys {pair[0]} and {pair[1]} have each other's rows of V"
    else:
        yield from _shape_of(weights, exact)


def _first(pairs: Array) -> str:
    *_, query, key = np.argwhere(pairs)[0]
    return f"for query {query} of the smallest case, key {key}"


def _shape_of(weights: Array, exact: Array) -> Iterator[str]:
    row = np.unravel_index(np.abs(weights - exact).max(3).argmax(), weights.shape[:3])
    usable = (weights[row] > 1e-4) & (exact[row] > 1e-4)
    logits, found = np.log(exact[row][usable]), np.log(weights[row][usable])
    if len(np.unique(logits)) >= 4:
        slope, offset = np.polyfit(logits, found, 1)
        if np.std(found - slope * logits - offset) < 0.3 * np.std(found - logits):
            factor = _shown(slope)
            yield f"the logits are {factor:.15g} times what they should be: look at the scale"
            return
    total, right = weights[row].sum(), exact[row].sum()
    if abs(total - right) > 0.5 * np.abs(weights[row] - exact[row]).sum():
        yield f"the weights of query {row[2]} add up to {total:.6g}, not {right:.6g}"
