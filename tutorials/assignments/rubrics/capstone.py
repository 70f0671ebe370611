"""The rubric of `capstone`. The model runs here, and calls the student's process for attention."""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np

from attnladder import api
from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import declare
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.assignments.rubrics import tiling
from attnladder.tutorials.gpt import GPT
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong

CONTRACT = declare(
    "f32",
    features=("causal", "gqa"),
    limits={"square": True, "alignment": "start", "always": "lse", "max_keys": 300},
)
MOST_SCORES = 24_000
FEWER_TOKENS, TOKENS, DIM = 768, 1280, 2  # where work is counted
STEPS = 25
PROMPT, WRITTEN = "The value of ", 20
LONG_CACHE = 4096  # tokens
SHARP = 60  # a factor on the queries
_numbers = count()


@lru_cache(16)
def _random_cases(seed: int, heads: int, tokens: int, dim: int, causal: bool) -> dict[str, Case]:
    """The same inputs for both passes, with two heads of Q for each of K."""
    shapes = (1, heads, tokens, dim), (1, -(-heads // 2), tokens, dim)
    case = tiling.random_case(seed, *shapes, causal=causal)
    ahead = replace(case, grad_out=None, options={"causal": causal, "return_lse": True})
    return {"forward": ahead, "backward": case}


def _call(student: Student, name: str, *operands: Array, **options: Any) -> Reply:
    return student.call(name, *operands, options.get("causal", False))


def _require_right_on_many_tiles(student: Student, name: str, seed: int) -> None:
    for causal in False, True:
        case = _random_cases(seed, 4, 531, 8, causal)[name]
        returned = _call(student, name, *case.operands.values(), causal=causal).returned
        tiling.require_right(case, returned, f"causal is {causal}")


def forward(student: Student, seed: int) -> str:
    def attend(student: Student, *operands: Array, **options: Any) -> tuple[Any, Reply]:
        reply = _call(student, "forward", *operands, **options)
        return reply.returned, reply

    found = judging.require_oracle(student, attend, CONTRACT, seed, MOST_SCORES // 6)
    _require_right_on_many_tiles(student, "forward", seed)

    def out_alone(student: Student, *operands: Array, **options: Any) -> tuple[Any, Reply]:
        returned, reply = attend(student, *operands, **options)
        return returned[0], reply

    judging.require_no_lowest_score(student, out_alone, causal=True)
    return found


def backward(student: Student, seed: int) -> str:
    subject = Subject(lambda *args, **how: _call(student, "backward", *args, **how).returned)
    cases = tiling.backward_cases(CONTRACT, seed, MOST_SCORES)
    found = judging.require_passing(subject, cases, CONTRACT)
    _require_right_on_many_tiles(student, "backward", seed)
    return found


def _require_only_tiles(student: Student, name: str, seed: int) -> None:
    """A strip of a few queries by all the keys is small too, but it grows with the keys."""
    peaks, results = [], []
    for tokens in FEWER_TOKENS, TOKENS:
        case = _random_cases(seed, 1, tokens, DIM, True)[name]
        reply = student.call(name, *case.operands.values(), True, traced=True)
        tiling.require_right(case, reply.returned)
        tiling.require_small_peak(name, reply.counts, case.q, case.k)
        peaks.append(reply.counts["peak_bytes"])
        results.append(F32.itemsize * sum(result.size for result in reply.returned))
    what = f"further bytes that {name} allocates for {TOKENS:,} tokens over {FEWER_TOKENS}"
    hint = "Its scores grow with the keys. Finish with each tile of them before you make the next"
    judging.require_at_most(peaks[1] - peaks[0], 10 * (results[1] - results[0]), what, hint)


def tiles(student: Student, seed: int) -> str:

    def reads_when(name: str, causal: bool) -> int:
        case = _random_cases(seed, 1, TOKENS, DIM, causal)[name]
        slow = {at: DIM for at, operand in enumerate(case.operands) if operand in ("q", "k", "v")}
        returned, reads = tiling.watched(student, name, [*case.operands.values(), causal], slow)
        tiling.require_right(case, returned)
        return reads

    for name in "forward", "backward":
        _require_only_tiles(student, name, seed)
        found = tiling.require_few_reads(name, TOKENS, partial(reads_when, name))
    return found


class _TheirCache:
    """A `Cache` in the student's process. Each result is judged against all that was appended."""

    def __init__(self, student: Student, kv_heads: int, dim: int, capacity: int) -> None:
        self._drive = partial(student.drive, number=next(_numbers))
        self._drive("caches.new_cache", "Cache", kv_heads, dim, capacity)
        self._k = self._v = np.empty((1, kv_heads, 0, dim), F32)
        self.peaks: list[int] = []

    def append(self, k: Array, v: Array) -> None:
        self._k, self._v = np.concatenate([self._k, k], 2), np.concatenate([self._v, v], 2)

    def attend(self, q: Array, *, judged: bool = True) -> Array:
        past_len = self._k.shape[2] - q.shape[2]
        new = self._k[:, :, past_len:], self._v[:, :, past_len:]
        out, peak = self._drive("caches.append_and_attend", "Cache", q, *new)
        self.peaks.append(peak)
        if judged:
            case = Case("step", q, self._k, self._v, {"causal": True, "past_len": past_len})
            why = f"{past_len} tokens were cached before this step"
            if np.abs(q).max() > SHARP:
                why = f"the scores are large enough to overflow exp, {why}"
            tiling.require_right(case, out, why)
        return judging.as_array(out, "the result of attend", q.shape)


def cache(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)

    def step(cache: _TheirCache, tokens: int, heads: tuple[int, int], dim: int, **how: Any) -> None:
        cache.append(*rng.standard_normal((2, 1, heads[1], tokens, dim), F32))
        sharpness = SHARP if tokens == 5 else 2
        cache.attend(sharpness * rng.standard_normal((1, heads[0], tokens, dim), F32), **how)

    both = [_TheirCache(student, 2, 8, 81) for _ in range(2)]  # they must share nothing
    for tokens in 3, 1, 1, 70, 5, 1:
        for each in both:
            step(each, tokens, (6, 2), 8)

    long = _TheirCache(student, 1, 64, LONG_CACHE + 16)
    for _ in range(16):
        step(long, LONG_CACHE // 16, (1, 1), 64, judged=False)
    for _ in range(16):
        step(long, 1, (4, 1), 64)
    k_bytes = LONG_CACHE * 64 * 4
    hint = (
        f"The cached K alone is {k_bytes:,}. Do not copy it for a new token, whether by "
        "concatenating, by repeating its heads or by changing its dtype"
    )
    usual = int(np.median(long.peaks[-16:]))  # a cache that doubles when it is full is fine
    return judging.require_at_most(usual, k_bytes * 3 // 4, "bytes allocated for a token", hint)


@lru_cache(4)
def _our_losses(seed: int) -> list[float]:
    def ahead(q: Array, k: Array, v: Array, causal: bool) -> Any:
        return api.attention(q, k, v, causal=causal, return_lse=True, threads=1)

    def back(*args: Any) -> Any:
        return api.attention_backward(*args[:-1], causal=args[-1], threads=1)

    return list(GPT(seed).train(ahead, back, STEPS, batch=2))


def model(student: Student, seed: int) -> str:
    """Adam hides a gradient that is wrong by a factor, so the first calls are judged too."""
    calls = count()

    def theirs(name: str, *args: Any) -> Any:
        returned = student.call(name, *args).returned
        grad_out, (q, k, v) = (None, args[:3]) if name == "forward" else (args[0], args[1:4])
        options = {"causal": True} | ({"return_lse": True} if grad_out is None else {})
        if next(calls) < 4:  # both passes of both layers
            case = Case("training", q, k, v, options, grad_out=grad_out)
            tiling.require_right(case, returned, f"{name} is called by the model")
        return returned

    gpt = GPT(seed)
    losses = gpt.train(partial(theirs, "forward"), partial(theirs, "backward"), STEPS, batch=2)
    with np.errstate(all="ignore"):
        for step, (loss, ours) in enumerate(zip(losses, _our_losses(seed), strict=True), 1):
            if not abs(loss - ours) <= 0.01 * ours:
                raise Wrong(f"the loss at step {step} is {loss:.3f}, and should be {ours:.3f}")
    written = gpt.generate(PROMPT, WRITTEN, partial(_TheirCache, student), seed=seed)
    return f"in {STEPS} steps the loss falls to {loss:.2f}, and it writes {written!r}"


ASSIGNMENT = Assignment(
    "capstone.py",
    (Part(forward, 2), Part(backward, 2), Part(tiles, 2), Part(cache, 2), Part(model, 2)),
)
