"""What a failing call needs in order to fail, and where its result is wrong.

Each clue is an observation: a call that was made and passed, or an element that is out of bounds.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from attnladder.reference.core.formats import CACHE_FORMATS, Array
from attnladder.reference.core.options import BLOCK_SCALES, OPTION_FEATURES
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import FEATURES, Limits
from attnladder.reference.oracle.diagnosis import variants
from attnladder.reference.oracle.diagnosis.experiments import Experiments
from attnladder.reference.oracle.diagnosis.variants import Size
from attnladder.reference.oracle.trial import Trial

RUNS_SHOWN = 4
SUDDEN = 3  # an error that grows by this factor in one step has a cause there, and is not a drift
FEW_QUERIES = 64  # up to here, a kernel may be on its path for decoding
DRAWS = range(4)  # the seeds of an experiment with new values, which must all agree
LARGE_LOGIT = 16.0
LARGEST_USUAL_HEAD = 256
CHANCE = 0.002  # a pattern among the failures is told only if it is less likely than this


def what_it_takes(
    experiments: Experiments, smallest: Trial, failed: Sequence[Trial]
) -> Iterator[str]:
    """The options, sizes and values without which the smallest failing call passes."""
    limits, case = experiments.limits, smallest.case
    if limits is None or case.earlier:
        return
    experiments.renew()
    others = *variants.simpler(case, limits), *variants.equivalent(case)
    if passing := [words for words, other in others if experiments.passes(other)]:
        yield f"it passes {'; or '.join(passing)}"
    starts = [_least_size(experiments, limits, smallest, failed, size) for size in Size]
    if any(starts):
        yield f"it starts at {' and at '.join(filter(None, starts))}; no probe fails with fewer"
    yield from _most_queries(experiments, limits, smallest, failed)

    if BLOCK_SCALES in case.features or case.k.dtype in CACHE_FORMATS or case.latent:
        return  # new values would not suit the scales, the format, or V

    # Smaller heads change the values too, so they tell something only if the values do not matter.
    ordinary = [experiments.run(variants.with_ordinary_logits(case, seed)) for seed in DRAWS]
    if all(trial and trial.fault for trial in ordinary):
        yield from _head_sizes(experiments, limits, smallest, failed)
    elif all(trial and not trial.fault for trial in ordinary) and largest_logit(smallest):
        yield (
            "it passes with ordinary random Q and K, where in this case the logits reach "
            f"{largest_logit(smallest):.3g}"
        )


def _least_size(
    experiments: Experiments, limits: Limits, smallest: Trial, failed: Sequence[Trial], size: Size
) -> str | None:
    """Words for the smallest case's length, if failure really starts there."""
    case = smallest.case
    length, step = size.of(case), size.step(case, limits)
    is_trivial = size == Size.KEYS and length <= 2  # one key has the weight 1, whatever its logit
    if length <= step or is_trivial or any(size.of(each.case) < length for each in failed):
        return None
    for kept in range(length - step), range(step, length):
        shorter = experiments.run(size.keep(case, kept, limits))
        if shorter is None or shorter.fault or 0 < smallest.ratio < SUDDEN * shorter.ratio:
            return None
    noun = "heads" if size == Size.GROUPS and case.shape.heads == length else size
    # A fault in one remainder of a tile is no threshold, though it is found the same way.
    again = ""
    if size == Size.KEYS and not case.features & {"paged", "kv_len", "varlen", "key_indices"}:
        longer = experiments.run(size.keep(case, range(length + step), limits))
        if longer and not longer.fault and smallest.ratio > SUDDEN * max(longer.ratio, 1):
            again = f", and again with {length + step}"
    return f"{length} {noun} (it passes with {length - step}{again})"


def _most_queries(
    experiments: Experiments, limits: Limits, smallest: Trial, failed: Sequence[Trial]
) -> Iterator[str]:
    most, step = max(each.case.shape.queries for each in failed), limits.query_multiple
    extra = most + step - smallest.case.shape.queries
    longer = range(most + step), range(-extra, smallest.case.shape.queries)
    if most <= FEW_QUERIES and all(
        experiments.passes(Size.QUERIES.keep(smallest.case, kept, limits)) for kept in longer
    ):
        yield f"it passes with {most + step} queries, and no probe fails with more than {most}"


def _head_sizes(
    experiments: Experiments, limits: Limits, smallest: Trial, failed: Sequence[Trial]
) -> Iterator[str]:
    def passes_with(sizes: tuple[int, int]) -> bool:
        draws = (variants.with_ordinary_logits(smallest.case, seed, sizes) for seed in DRAWS)
        return all(map(experiments.passes, draws))

    dim, v_dim = smallest.case.shape.dim, smallest.case.shape.v_dim
    if dim != v_dim and limits.head_size_near(dim, dim) == (dim, dim) and passes_with((dim, dim)):
        yield f"it passes when V's head size is {dim}, like Q's and K's, and not {v_dim}"
        return
    near = [size for size in (max(dim // 2, 1), 64, 2 * dim) if size <= LARGEST_USUAL_HEAD]
    failing = sorted({each.case.shape.dim for each in failed})
    passing = [
        str(sizes[0])
        for sizes in sorted({limits.head_size_near(size, size) for size in near})
        if sizes[0] not in failing and passes_with(sizes)
    ]
    if passing:
        yield (
            f"it passes with a head size of {' or '.join(passing)}, and the probes that fail have "
            f"{', '.join(map(str, failing))}"
        )


def what_failures_share(
    smallest: Trial, failed: Sequence[Trial], passed: Sequence[Trial]
) -> Iterator[str]:
    """What all the probes that fail have, or none has, where chance would not explain that.

    This finds the options that lead a kernel around its bug, which taking options away cannot.
    """
    case = smallest.case
    peers = [
        _traits(each.case)
        for each in passed
        if case.features - {"lse"} <= each.case.features
        and all(size.of(each.case) >= size.of(case) for size in Size)
    ]
    failing = [_traits(each.case) for each in failed]

    def is_no_chance(among_peers: int) -> bool:
        """Whether it is unlikely that the failures would all miss so many of the peers."""
        probes, count = len(peers) + len(failing), len(failing)
        return math.comb(probes - among_peers, count) / math.comb(probes, count) < CHANCE

    always = set.intersection(*failing) - FEATURES.keys()
    always = {each for each in always if is_no_chance(sum(each not in peer for peer in peers))}
    if always:
        yield f"every probe that fails has {' and '.join(sorted(always))}"
    never = OPTION_FEATURES.keys() - set.union(*failing)
    never = {each for each in never if is_no_chance(sum(each in peer for peer in peers))}
    if never:
        yield f"no probe that also has {' or '.join(sorted(never))} fails"


def _traits(case: Case) -> set[str]:
    is_placed = "past_len" in case.options
    traits = {
        "more queries than keys": case.shape.queries > case.shape.keys,
        "a negative past_len": is_placed and min(case.problem.past_len) < 0,
    }
    return case.features | {words for words in traits if traits[words]}


def largest_logit(trial: Trial) -> float:
    """About the row's max that is furthest from 0, or 0 if none is large."""
    lse = trial.case.expected.lse
    large = lse[np.isfinite(lse) & (np.abs(lse) > LARGE_LOGIT)]
    return float(large[np.abs(large).argmax()]) if large.size else 0.0


def where_wrong(trial: Trial) -> Iterator[str]:
    """Which batches, heads, queries and channels of a probe's result are wrong, and how."""
    case, name, wrong = trial.case, trial.worst, trial.wrong()
    labels = ["batch", "KV head", "key"] if name in ("dk", "dv") else ["batch", "head", "query"]
    factor = {"out": case.v, "dq": case.k, "dk": case.q, "dv": case.grad_out}.get(name)
    if factor is not None and np.count_nonzero(factor) > 0.9 * factor.size:
        labels.append("channel")  # in a sparse V, a channel stands for keys
    places = []
    for axis, label in enumerate(labels):
        hit = np.asarray(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        if hit.any() and not hit.all() and len(runs_of(hit)) <= RUNS_SHOWN:
            places.append(f"{listed(label, hit)} of {len(hit)}")
    words = [f"{name} is wrong only in {'; and in '.join(places)}"] if places else []
    words += common_error(name, trial.results[name][wrong], case.answers[name].exact[wrong])
    if words:
        yield f"in the probe {case.name}, {'; '.join(words)}"


def common_error(name: str, actual: Array, exact: Array) -> Iterator[str]:
    """What the wrong elements share, if they do: they are 0, or off by a factor or an offset."""
    if len(actual) < 8 or not np.isfinite(actual).all():
        return
    if np.count_nonzero(actual) <= len(actual) / 10:
        yield f"where it is wrong, {name} is {'mostly ' * bool(actual.any())}0"
        return
    if not exact.all():
        return
    low, factor, high = np.percentile(actual / exact, [10, 50, 90])
    if high - low < 0.2 * abs(factor - 1):
        yield f"where it is wrong, {name} is {shown(factor)} times what it should be"
    low, offset, high = np.percentile(actual - exact, [10, 50, 90])
    if high - low < 0.2 * abs(offset):
        yield f"where it is wrong, {name} is {offset:+.4g} from what it should be"


def runs_of(hit: Array) -> list[range]:
    """The stretches of True in a vector."""
    edges = np.flatnonzero(np.diff(hit, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def listed(noun: str, hit: Array) -> str:
    """Where a vector is True, as in "key 7" or "keys 0 to 63, 70"."""
    runs = runs_of(hit)
    words = [str(run.start) if len(run) == 1 else f"{run.start} to {run[-1]}" for run in runs]
    more = sum(map(len, runs[RUNS_SHOWN:]))
    if hit.sum() > 1:
        noun = {"batch": "batches", "query": "queries"}.get(noun, f"{noun}s")
    return f"{noun} {', '.join(words[:RUNS_SHOWN])}{f' and {more} more' if more else ''}"


def shown(factor: float) -> str:
    """To 4 digits, or to as many more as tell it from 1."""
    short = float(f"{factor:.4g}")
    return f"{short if short != 1 else 1 + float(f'{factor - 1:.2g}'):.15g}"
