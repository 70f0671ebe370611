"""Evidence about a backward pass: which gradients are wrong, and through which queries and keys.

The gradients are linear in `grad_out`, so with one row of it left they show one query's share. And
with Q = 0 and one-hot rows of K, each channel of dq is one key's dS.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis.clues import common_error, listed
from attnladder.reference.oracle.diagnosis.experiments import Experiments
from attnladder.reference.oracle.diagnosis.hypotheses import wrong_results
from attnladder.reference.oracle.diagnosis.weights import MOST_CALLS
from attnladder.reference.oracle.trial import Trial

# What the wrong gradients are all made from, and the right ones are not.
_SUSPECTS = {
    ("dq", "dk"): "those two need dP, delta and dS, and dv does not",
    ("dk", "dv"): "those two are the sums over the queries, and over a group's heads",
}


def which_gradients(failed: Sequence[Trial]) -> Iterator[str]:
    wrong = wrong_results(failed)
    if len(wrong) < 3:
        suspects = f": {_SUSPECTS[wrong]}" if wrong in _SUSPECTS else ""
        verb = "is" if len(wrong) == 1 else "are"
        yield f"in every probe that fails, only {' and '.join(wrong)} {verb} wrong{suspects}"
    judged = [trial for trial in failed if trial.results]
    if not any(_is_wrong_where_seen(trial) for trial in judged):
        yield "it is wrong only for queries that see no key, or keys that no query sees: 0 is right"


def _is_wrong_where_seen(trial: Trial) -> bool:
    visible = trial.case.visible
    takes_part = {"dq": visible.any(3)}
    for name in "dk", "dv":
        batch, kv_heads, keys, _ = trial.results[name].shape
        takes_part[name] = visible.reshape(batch, kv_heads, -1, keys).any(2)
    return any(trial.wrong(name)[rows].any() for name, rows in takes_part.items())


def one_query(experiments: Experiments, smallest: Trial) -> Iterator[str]:
    """Find one query whose share of the gradients is wrong, and say for which keys."""
    if smallest.case.earlier:
        return
    experiments.renew()
    trial, rows = smallest, np.flatnonzero(_grad_out(smallest.case).any(3))
    if not len(rows):
        return
    while len(rows) > 1:
        for half in np.array_split(rows, 2):
            attempt = experiments.run(_with_only(smallest.case, half))
            if attempt is not None and attempt.fault in attempt.results:
                trial, rows = attempt, half
                break
        else:
            return  # no half fails by itself

    place = tuple(map(int, np.unravel_index(rows[0], smallest.case.q.shape[:3])))
    where = f"in the smallest case, with only the row grad_out{list(place)}"
    for name in "dv", "dk":
        if (wrong := trial.wrong(name)).any():
            found, exact = trial.results[name], trial.case.answers[name].exact
            by_key = (np.asarray(each.any((0, 1, 3))) for each in (wrong, found))
            words = list(_keys(trial.case.visible[place], *by_key))
            how = common_error(name, found[wrong], exact[wrong])
            yield f"{where}, {name} shows {'; '.join([*words, *how])}"
            return
    if words := list(_read_grad_scores(experiments, trial.case, place)):
        yield f"{where}, one-hot K and Q = 0, dq shows {'; '.join(words)}"


def _grad_out(case: Case) -> Array:
    assert case.grad_out is not None
    return case.grad_out


def _with_only(case: Case, rows: Array) -> Case:
    grad_out = _grad_out(case)
    kept = np.isin(np.arange(grad_out[..., 0].size), rows).reshape(*grad_out.shape[:3], 1)
    return replace(case, grad_out=np.where(kept, grad_out, np.zeros_like(grad_out)))


def _read_grad_scores(
    experiments: Experiments, case: Case, place: tuple[int, ...]
) -> Iterator[str]:
    keys, dim = case.shape.keys, case.shape.dim
    if keys > MOST_CALLS * dim:
        return
    parts = []
    for first in range(0, keys, dim):
        one_hot = np.arange(keys)[:, None] == first + np.arange(dim)
        k = np.broadcast_to(one_hot.astype(case.k.dtype), case.k.shape)
        trial = experiments.run(replace(case, q=np.zeros_like(case.q), k=k))
        if trial is None or not trial.results or not np.isfinite(trial.results["dq"]).all():
            return
        parts.append((trial.wrong("dq")[place], trial.results["dq"][place] != 0))
    wrong, has_share = (np.concatenate(part)[:keys] for part in zip(*parts, strict=True))
    yield from _keys(case.visible[place], wrong, has_share)


def _keys(visible: Array, wrong: Array, has_share: Array) -> Iterator[str]:
    """Sort one query's wrong keys by what has become of them. Each argument is (N,)."""
    for words, hit in {
        "a share for the hidden": wrong & ~visible,
        "no share for the visible": wrong & visible & ~has_share,
        "a wrong share for": wrong & visible & has_share,
    }.items():
        if hit.any():
            yield f"{words} {listed('key', hit)}"
