"""`Flash`: a sound flash kernel in NumPy, cut into steps so that a mistake can replace one.

It works on all batches and heads at once, so arrays are (B, H, M or N, ...) throughout. Packed
sequences are padded as they are loaded, and packed again at the end.
"""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array, round_to, store_as
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.scores import cap, chosen, finite_or_zero
from attnladder.reference.oracle.packing import BY_KEY
from attnladder.reference.problem import Problem, times_block_scales


class Flash:
    tile = 64  # keys

    def __init__(self, precision: Precision | None = None, **settings: Any) -> None:
        self.declared = precision or Precision()
        vars(self).update(settings)

    def __call__(self, q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: Any) -> Any:
        self.take(q, k, v, options)
        with np.errstate(all="ignore"):
            out, lse = self.attend()
            lse = np.where(self.valid_rows()[..., 0], lse, -np.inf).astype(self.working)
            out = self.packed("out", self.store(out))
        return (out, self.packed("lse", lse)) if return_lse else out

    def take(self, q: Any, k: Any, v: Any, options: dict[str, Any]) -> None:
        self.options, self.problem = options, Problem(q, k, v, **options)
        self.precision = self.rounding(self.declared).resolve(self.problem)
        self.working = F64 if self.precision.accumulator == F64 else F32

    def attend(self) -> tuple[Array, Array]:
        problem = self.problem
        rows = (problem.batch, problem.heads, problem.queries)
        visible = np.broadcast_to(self.visible(), (*rows, problem.keys))
        logits = round_to(self.logits(visible), self.precision.logits)
        values = self.values(visible)
        row_max = np.full((*rows, 1), self.first_max(), self.working)
        row_sum, acc = np.zeros_like(row_max), np.zeros((*rows, problem.v_dim), self.working)
        for first in range(0, problem.keys, self.tile):
            keys = slice(first, first + self.tile)
            new_max = self.raise_max(row_max, logits[..., keys])
            shift = self.shift(new_max)
            for_sum, for_acc = self.corrections(self.exp(row_max - shift))
            probs = self.exp(logits[..., keys] - shift)
            row_sum = row_sum * for_sum + probs.sum(3, keepdims=True)
            acc = acc * for_acc + self.round_probs(probs) @ values[:, :, keys]
            row_max, acc = new_max, round_to(acc, self.precision.accumulator)

        if problem.sinks is not None:
            sinks = self.sinks().astype(self.working)[:, None, None]
            new_max = np.maximum(row_max, sinks)
            correction = self.exp(row_max - finite_or_zero(new_max))
            row_sum = row_sum * correction + self.exp(sinks - finite_or_zero(new_max))
            row_max, acc = new_max, acc * correction
        out = self.normalise(acc, row_sum) * self.descale("v")
        return out, self.lse(row_max[..., 0], row_sum[..., 0])

    def rounding(self, declared: Precision) -> Precision:
        return declared

    # Reading the operands.

    def stored(self, name: str) -> Array:
        return np.asarray(getattr(self.problem, name))

    def block_scales(self, name: str, scales: Array) -> Array:
        return scales

    def load(self, name: str) -> Array:
        values = self.stored(name).astype(self.working)
        if (scales := getattr(self.problem, f"{name}_scales", None)) is not None:
            values = times_block_scales(values, self.block_scales(name, scales), self.working)
        return self.padded(name, values)

    def starts(self, name: str) -> Array:
        """(B,): the row of "q" or "k" at which each packed sequence starts."""
        bands = self.problem.bands
        return np.array([band.q_start if name == "q" else band.kv_start for band in bands])

    def padded(self, name: str, array: Array) -> Array:
        """From (1, heads, tokens, ...), if it is packed. The padding is whatever comes next."""
        problem, by_key = self.problem, name in BY_KEY
        if not problem.is_packed or (by_key and problem.page_table is not None):
            return array
        starts, longest = self.starts("qk"[by_key]), problem.keys if by_key else problem.queries
        tokens = starts[:, None] + np.arange(longest)
        return np.asarray(array[0].take(tokens, 1, mode="clip")).swapaxes(0, 1)

    def packed(self, name: str, result: Array) -> Array:
        """A result in the caller's layout."""
        problem, by_key = self.problem, name in BY_KEY
        if not problem.is_packed:
            return result
        tokens = (problem.k if by_key else problem.q).shape[2]
        shape = result.shape[1], tokens, *result.shape[3:]
        whole = np.full(shape, -np.inf if name == "lse" else 0, result.dtype)
        for own, band in zip(result, problem.bands, strict=True):
            count = band.kv_len if by_key else band.q_len
            whole[:, (band.kv_rows if by_key else band.q_rows)(range(count))] = own[:, :count]
        return whole if name == "lse" else whole.swapaxes(0, 1)

    def page_table(self) -> Array:
        return np.asarray(self.problem.page_table)

    def heads_read(self, name: str) -> Array:
        """(H,): which of this operand's heads each query head reads."""
        group = self.problem.heads // getattr(self.problem, name).shape[1]
        return np.asarray(np.arange(self.problem.heads) // group)

    def cache(self, name: str) -> Array:
        """K or V as (B, H, N, dim)."""
        stored = self.load(name)[:, self.heads_read(name)]
        if self.problem.page_table is None:
            return stored
        pages = stored.take(self.page_table(), 0, mode="clip").swapaxes(1, 2)
        return pages.reshape(*pages.shape[:2], self.problem.keys, stored.shape[3])

    def values(self, visible: Array) -> Array:
        return np.where(np.expand_dims(visible.any(2), 3), self.cache("v"), 0)

    def descale(self, name: str) -> Array:
        descale = getattr(self.problem, f"{name}_descale")
        if descale is None:
            return np.ones((1, 1, 1, 1), self.working)
        return np.asarray(descale[:, self.heads_read(name), None, None], self.working)

    # Which keys a query sees. Lengths are (B, 1, 1, 1).

    def kv_len(self) -> Array:
        return np.reshape([band.kv_len for band in self.problem.bands], (-1, 1, 1, 1))

    def q_len(self) -> Array:
        return np.reshape([band.q_len for band in self.problem.bands], (-1, 1, 1, 1))

    def valid_rows(self) -> Array:
        return np.asarray(np.arange(self.problem.queries)[:, None] < self.q_len())

    def past_len(self) -> Array:
        return np.reshape(self.problem.past_len, (-1, 1, 1, 1))

    def rows(self) -> Array:
        return np.arange(self.problem.queries)[:, None]

    def columns(self) -> Array:
        return np.arange(self.problem.keys)

    def last_causal_key(self) -> Array:
        return np.asarray(self.rows() + self.past_len())

    def window(self) -> tuple[float, float]:
        left, right = self.problem.window or (None, None)
        return np.inf if left is None else left, np.inf if right is None else right

    def mask(self) -> Array:
        return np.asarray(self.problem.mask)

    def lists(self) -> Array:
        """`key_indices`, in the caller's order."""
        return np.asarray(self.options["key_indices"])

    def band(self) -> Array:
        problem, keys = self.problem, self.columns()
        visible: Array = np.arange(problem.keys) < self.kv_len()
        if problem.is_ragged:
            visible = visible & self.valid_rows()
        if problem.key_indices is not None:
            marks = chosen(self.lists(), range(problem.keys))
            visible = visible & marks.take(self.heads_read("k"), 1, mode="clip")
        if problem.causal:
            visible = visible & (keys <= self.last_causal_key())
        if problem.window:
            (left, right), position = self.window(), self.rows() + self.past_len()
            visible = visible & (keys >= position - left) & (keys <= position + right)
        return visible

    def visible(self) -> Array:
        return self.band() if self.problem.mask is None else self.band() & self.mask()

    # From Q and K to the logits.

    def scale(self) -> float:
        return self.problem.scale

    def scores(self) -> Array:
        q, k = self.load("q"), self.cache("k")
        factor = self.scale() * self.descale("q") * self.descale("k")
        if self.precision.query is not None:
            return np.asarray(round_to(q * factor, self.precision.query) @ k.swapaxes(2, 3))
        return np.asarray(q @ k.swapaxes(2, 3) * factor)

    def capped(self, scores: Array) -> Array:
        return cap(scores, self.problem.softcap)

    def bias(self) -> Array:
        return np.asarray(0 if self.problem.bias is None else self.problem.bias, self.working)

    def slopes(self) -> Array:
        return np.asarray(self.problem.alibi)[..., None, None]

    def distances(self) -> Array:
        return np.asarray(abs(np.arange(self.problem.keys) - self.rows() - self.past_len()))

    def logits(self, visible: Array) -> Array:
        logits = self.capped(self.scores()) + self.bias()
        if self.problem.alibi is not None:
            logits = logits - (self.slopes() * self.distances()).astype(self.working)
        return np.where(visible, logits, -np.inf)

    # The online softmax.

    def first_max(self) -> float:
        return -np.inf

    def raise_max(self, row_max: Array, logits: Array) -> Array:
        return np.asarray(np.maximum(row_max, logits.max(3, keepdims=True)))

    def shift(self, row_max: Array) -> Array:
        return finite_or_zero(row_max)

    def exp(self, exponent: Array) -> Array:
        return np.asarray(np.exp(exponent))

    def corrections(self, correction: Array) -> tuple[Array | float, Array | float]:
        """The factors for the running sum and for the accumulator."""
        return correction, correction

    def round_probs(self, probs: Array) -> Array:
        factor = self.precision.probs_scale or 1.0
        return round_to(probs * factor, self.precision.probs) / factor

    def sinks(self) -> Array:
        return np.asarray(self.problem.sinks)

    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return np.where(row_sum == 0, 0, acc / row_sum)

    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return np.asarray(row_max + np.log(row_sum))

    def store(self, out: Array) -> Array:
        return store_as(out, self.precision.output)
