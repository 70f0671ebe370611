"""`Case`: one call to a kernel, with all that is needed to judge it again later."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.files import load_arrays, save_arrays
from attnladder.reference.core.formats import (
    F32,
    F64,
    FORMATS,
    Array,
    DType,
    cache_dtype,
    coarsest,
    short_name,
)
from attnladder.reference.core.options import BLOCK_SCALES, OPTIONS
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.scores import chosen
from attnladder.reference.oracle.bound import Answer, Expected, expect
from attnladder.reference.oracle.contract import FEATURES
from attnladder.reference.oracle.gradient_bound import backward_problem, expect_gradients
from attnladder.reference.oracle.packing import packed_call
from attnladder.reference.oracle.strides import LAYOUTS, Strides, layouts_of
from attnladder.reference.problem import Problem

FILE_VERSION = 2  # version 1 had one layout for Q, K and V alike, and no `_SERVING_FIELDS`
HEAVY = 200_000  # a probe that costs more runs after the others

# What the axes of each array count, in the letters of `Option.axes`.
_AXES = {"q": "bhm", "grad_out": "bhm", "k": "bKn", "v": "bVn"}
_AXES |= {name: option.axes for name, option in OPTIONS.items()}

# Where sound libraries differ from `attention`. Each is a note, or in strict mode a failure.
CONVENTIONS = {
    "nan_in_unused_v": "NaN in V's unused keys (padding, or outside a window) reaches the result",
    "nan_in_unused_k": "NaN in K's unused keys (padding, or outside a window) reaches the result",
    "unused_pages_read": "entries of the page table beyond kv_len must be valid pages",
    "empty_row_averages_v": "a fully masked row gives the mean of V, not 0",
    "empty_row_lse": "the lse of a fully masked row is not -inf, or its sink",
    "empty_row_by_bias": "a row whose bias is -inf throughout does not give 0",
    "rows_after_last_sequence": "packed rows after the last sequence do not give 0 and lse -inf",
    "scale_not_positive": "a scale of zero or less gives the wrong result",
    "huge_logits": "logits below -1e6 give the wrong result",
    "output_reused": "the next call overwrites the array that a call returned",
}


class Shape(NamedTuple):
    """The sizes of a call."""

    batch: int
    heads: int
    k_heads: int
    v_heads: int
    queries: int
    keys: int
    dim: int
    v_dim: int
    page_size: int = 1
    pages: int = 0  # in the pool; 0 without a page table

    @property
    def cost(self) -> int:
        """About how many scores could be computed in the time that judging the call takes."""
        per_head = (self.queries + self.dim // 8) * (self.keys + self.dim)
        return self.batch * self.heads * per_head + self.pages * self.page_size * self.dim // 8

    @property
    def is_heavy(self) -> bool:
        return self.cost > HEAVY


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """The call `kernel(q, k, v, **options)`.

    With a `grad_out`, it is the call `backward(grad_out, q, k, v, out, lse, **options)`.
    A packed case is held padded, and `call` has what the kernel is given.
    """

    name: str
    q: Array
    k: Array
    v: Array
    options: dict[str, Any]
    precision: Precision = field(default_factory=Precision)
    strides: Strides = "contiguous"
    convention: str | None = None  # the entry of `CONVENTIONS` that a failure here amounts to
    statistical: bool = False  # the output is the weights, and their errors must average out
    judges_empty_rows: bool = True
    earlier: "Case | None" = None  # called first, in the same buffers
    period: int | None = None  # the batches repeat after so many, which makes the answer cheap
    grad_out: Array | None = None
    packed: bool = False  # `q_len` and `kv_len` reach the kernel as the layout thd
    spare_rows: int = 0  # after the last packed sequence
    latent: bool = False  # the kernel gets V as a view of K's first channels
    invariant: bool = False  # each sequence must have the same bits in a batch of its own

    def __post_init__(self) -> None:
        if self.latent:  # so that an experiment can change V without a thought for K
            k = np.concatenate([self.v, self.k[..., self.v.shape[3] :]], axis=3)
            object.__setattr__(self, "k", k)

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.q, self.k, self.v, **_without_lse(self.options))

    @cached_property
    def expected(self) -> Expected:
        if self.period is None:
            return expect(self.problem, self.precision)
        once = self._one_period.expected
        repeated = np.arange(self.problem.batch) % self.period
        return Expected(*(array[repeated] for array in once))

    @cached_property
    def _one_period(self) -> "Case":
        return self.select(batches=range(self.period or self.shape.batch))

    @cached_property
    def answers(self) -> dict[str, Answer]:
        """The right value and the bound of each result: out and lse, or else dq, dk and dv."""
        if self.grad_out is None:
            out, lse, out_bound, lse_bound = self.expected
            return {"out": Answer(out, out_bound), "lse": Answer(lse, lse_bound)}
        problem = backward_problem(self.grad_out, self.q, self.k, self.v, **self.options)
        dtypes = {name: self.gradient_dtype(name) for name in problem.wrt}
        answers = expect_gradients(problem, self.precision, dtypes)
        return {f"d{name}": answer for name, answer in answers.items()}

    def gradient_dtype(self, operand: str) -> DType:
        """The coarsest format in which the gradient of "q", "k" or "v" may come."""
        own: DType = getattr(self, operand).dtype
        return coarsest(own, self.precision.output or own)

    @cached_property
    def operands(self) -> dict[str, Array]:
        """The kernel's positional arguments. Those from the forward are exact, then rounded."""
        operands = {"q": self.q, "k": self.k, "v": self.v}
        if self.grad_out is None:
            return operands
        out = self.expected.out.astype(self.grad_out.dtype)
        lse = self.expected.lse.astype(F64 if out.dtype == F64 else F32)
        return {"grad_out": self.grad_out, **operands, "out": out, "lse": lse}

    @cached_property
    def call(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """The operands and the options, as the kernel gets them."""
        if self.packed:
            return packed_call(self.operands, self.options, self.spare_rows)
        return self.operands, self.options

    @cached_property
    def visible(self) -> Array:
        """(B, H, M, N), True where the query sees the key."""
        problem = self.problem
        if self.period is not None:
            return self._one_period.visible[np.arange(problem.batch) % self.period]
        rows, keys = range(problem.queries), range(problem.keys)
        visible = np.stack([band.visible(rows, keys) for band in problem.bands])[:, None]
        visible &= self._valid_rows[..., None]
        if problem.key_indices is not None:
            group = problem.heads // self.k.shape[1]
            visible = visible & chosen(problem.key_indices, keys).repeat(group, axis=1)
        if problem.mask is not None:
            visible = visible & problem.mask
        if problem.bias is not None:
            visible = visible & (problem.bias != -np.inf)
        return np.broadcast_to(visible, (problem.batch, problem.heads, len(rows), len(keys)))

    @property
    def _valid_rows(self) -> Array:
        q_len: Any = self.options.get("q_len", self.q.shape[2])
        return np.asarray(np.arange(self.q.shape[2]) < np.reshape(q_len, (-1, 1, 1)))

    @cached_property
    def empty_rows(self) -> Array:
        """(B, H, M), True for each row of the kernel's result that sees no key."""
        return np.asarray(~self.visible.any(3) & (self._valid_rows if self.packed else True))

    @cached_property
    def shape(self) -> Shape:
        batch, heads, queries, dim = self.q.shape
        keys, v_dim = self.problem.keys, self.v.shape[3]
        shape = Shape(batch, heads, self.k.shape[1], self.v.shape[1], queries, keys, dim, v_dim)
        if "page_table" in self.options:
            return shape._replace(page_size=self.k.shape[2], pages=len(self.k))
        return shape

    @property
    def cost(self) -> int:
        return self.shape.cost

    @property
    def arrays(self) -> dict[str, Array]:
        """Q, K, V, and whichever of `grad_out` and the options are arrays."""
        values = {"grad_out": self.grad_out, "q": self.q, "k": self.k, "v": self.v, **self.options}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    @property
    def layouts(self) -> dict[str, str]:
        """The layout of each array that is not simply contiguous."""
        passed = {*self.arrays, *(() if self.grad_out is None else ("out", "lse"))}
        return {name: how for name, how in layouts_of(self.strides).items() if name in passed}

    @property
    def features(self) -> set[str]:
        problem = self.problem
        keywords = self.options.keys() - self._block_scales
        if self.packed:  # the offsets stand for the lengths
            keywords -= {"q_len"} if "page_table" in keywords else {"q_len", "kv_len"}
        used = {name: not keywords.isdisjoint(FEATURES[name]) for name in FEATURES}
        used |= {"varlen": self.packed, "latent": self.latent, "batch_invariant": self.invariant}
        used[BLOCK_SCALES] = bool(self._block_scales)
        used["gqa"] = self.k.shape[1] != problem.heads
        used["v_heads"] = self.k.shape[1] != self.v.shape[1]
        used["v_dim"] = problem.v_dim != problem.dim
        used["batch_past_len"] = np.ndim(self.options.get("past_len", 0)) > 0
        return {name for name in used if used[name]}

    @property
    def _block_scales(self) -> set[str]:
        return {name for name in FEATURES[BLOCK_SCALES] if np.ndim(self.options.get(name, 1)) == 4}

    def select(
        self,
        *,
        batches: Sequence[int] | None = None,
        heads: tuple[Sequence[int], ...] | None = None,
        queries: range | None = None,
        keys: range | None = None,
    ) -> "Case":
        """A part of this call, in which each query sees what it saw of the keys that are left.

        `heads` lists those of Q, of K and of V. An index past either end of an axis wraps around,
        so the "part" may be longer than the whole. With pages, `keys` must be whole pages.
        """
        shape, axes = self.shape, dict(_AXES)
        kept: dict[str, Any] = {"b": batches, "m": queries, "n": keys}
        if heads is not None:
            kept.update(zip("hKV", heads, strict=False))  # K's and V's may be left out
        lengths = {"b": shape.batch, "m": shape.queries, "n": shape.keys}
        lengths |= {"h": shape.heads, "K": shape.k_heads, "V": shape.v_heads}
        lengths["p"] = shape.keys // shape.page_size
        if shape.pages:
            axes.update(k="-K", v="-V")  # "-" is never cut: the pools keep all of their pages
            kept["p"] = keys and range(keys.start // shape.page_size, keys.stop // shape.page_size)
        axes.update({name: axes[name[0]] for name in self._block_scales})
        if np.ndim(self.options.get("alibi", 0)) == 1:
            axes["alibi"] = "h"

        values = dict(self.options)
        for name, array in self.arrays.items():
            for axis, letter in enumerate(axes[name][: array.ndim]):
                # An axis that is shorter than the call's is broadcast, and stays as it is.
                if kept.get(letter) is not None and array.shape[axis] == lengths[letter]:
                    array = array.take(kept[letter], axis, mode="wrap")
            values[name] = array
        if "past_len" in values:
            moved = (queries.start if queries else 0) - (keys.start if keys else 0)
            values["past_len"] = values["past_len"] + moved
        for name, part in ("q_len", queries), ("kv_len", keys):
            if part and name in values:
                values[name] = values[name].clip(part.start, part.stop) - part.start
        if keys and (lists := values.get("key_indices")) is not None:
            is_kept = (lists >= max(keys.start, 0)) & (lists < keys.stop)
            values["key_indices"] = np.where(is_kept, lists - keys.start, -1)
        operands = {name: values.pop(name, None) for name in _OPERANDS}
        # A stretch of the batches still repeats, if it is longer than the period.
        stretch = range(shape.batch) if batches is None else batches
        repeats = isinstance(stretch, range) and 0 <= stretch.start < stretch.stop <= shape.batch
        period = self.period if repeats and len(stretch) > (self.period or 0) else None
        return replace(self, **operands, options=values, period=period)

    def overflows(self, precision: Precision) -> bool:
        """Whether a stage of this precision is too narrow to hold the case's numbers."""
        return self._overflows_forward(precision) or self._overflows_backward()

    def _overflows_backward(self) -> bool:
        if self.grad_out is None:
            return False
        largest = min(FORMATS[self.gradient_dtype(name)].largest for name in "qkv")
        # A kernel may store the product before it applies the scale.
        room = largest / 2 * min(1, abs(self.problem.scale) or 1)
        return any(np.abs(answer.exact).max() > room for answer in self.answers.values())

    def _overflows_forward(self, precision: Precision) -> bool:
        precision = precision.resolve(self.problem)
        stages = precision.logits, precision.accumulator
        if all(FORMATS[stage].largest > FORMATS[F32].largest / 2 for stage in stages):
            return False
        q, k, v = (np.nan_to_num(np.abs(x.astype(np.float32))) for x in (self.q, self.k, self.v))
        product = float(q.max((0, 1, 2)).astype(float) @ k.max((0, 1, 2)))
        pages = self.problem.keys // self.v.shape[2]
        total = float(v.sum(2).max()) * pages * (precision.probs_scale or 1)
        return (
            product * max(1, abs(self.problem.scale)) > FORMATS[precision.logits].largest
            or total > FORMATS[precision.accumulator].largest
        )

    def __repr__(self) -> str:
        operands, options = self.call
        parts = [_brief(name, operands[name]) for name in "qkv"]
        if self.latent:
            parts[2] = f"v=k[..., :{self.v.shape[3]}]"
        function = "kernel"
        if self.grad_out is not None:
            function, parts = "backward", ["grad_out", *parts, "out", "lse"]
        parts += [_brief(name, value) for name, value in options.items()]
        strides = "".join(f", {name} laid out {how}" for name, how in self.layouts.items())
        second = ", as a second call" if self.earlier else ""
        return f"{function}({', '.join(parts)}){strides}{second}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file. It holds arrays and JSON, and nothing pickled."""
        arrays: dict[str, Array] = {}
        record = {"version": FILE_VERSION, **self._record(arrays, "")}
        save_arrays(path, {**arrays, "case": np.frombuffer(json.dumps(record).encode(), np.uint8)})

    def _record(self, arrays: dict[str, Array], prefix: str) -> dict[str, Any]:
        stored = self.arrays
        arrays.update({prefix + name: array for name, array in stored.items()})
        return {
            **{name: getattr(self, name) for name in (*_PLAIN_FIELDS, *_SERVING_FIELDS)},
            "dtypes": {name: short_name(array.dtype) for name, array in stored.items()},
            "options": {name: value for name, value in self.options.items() if name not in stored},
            "precision": {
                name: short_name(value) if isinstance(value, np.dtype) else value
                for name, value in asdict(self.precision).items()
            },
            "earlier": self.earlier and self.earlier._record(arrays, "earlier_"),
        }

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Case":
        """Read what `save` wrote."""
        arrays = load_arrays(path)
        try:
            record = json.loads(arrays["case"].tobytes())
            if record["version"] not in range(1, FILE_VERSION + 1):
                raise ArgumentError(
                    f"it has version {record['version']}, and the newest known is {FILE_VERSION}"
                )
            return cls._from_record(record, arrays, "")
        except KeyError as error:
            raise ArgumentError(f"{path} is not a saved case: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError) as error:  # JSON of any shape gets here
            raise ArgumentError(f"{path} cannot be read as a saved case: {error}") from None

    @classmethod
    def _from_record(cls, record: Any, arrays: dict[str, Array], prefix: str) -> "Case":
        options = dict(record["options"])
        for name, dtype in record["dtypes"].items():
            array = arrays[prefix + name]  # bf16 and FP8 are stored as f32
            options[name] = array if array.dtype.kind in "bi" else array.astype(cache_dtype(dtype))
        if "window" in options:
            options["window"] = tuple(options["window"])
        case = cls(
            **{name: record[name] for name in _PLAIN_FIELDS},
            **{name: record[name] for name in _SERVING_FIELDS if name in record},
            **{name: options.pop(name) for name in "qkv"},
            grad_out=options.pop("grad_out", None),
            options=options,
            precision=Precision(**record["precision"]),
            earlier=record["earlier"] and cls._from_record(record["earlier"], arrays, "earlier_"),
        )
        known_layouts = LAYOUTS.keys() >= set(layouts_of(case.strides).values())
        if not known_layouts or case.convention not in (None, *CONVENTIONS):
            raise ArgumentError("its strides or its convention is unknown")
        case.precision.resolve(case.problem)  # checks every argument
        if case.packed:
            Problem(*(case.call[0][name] for name in "qkv"), **_without_lse(case.call[1]))
        if case.grad_out is not None:
            backward_problem(case.grad_out, case.q, case.k, case.v, **case.options)
        return case


_OPERANDS = ("q", "k", "v", "grad_out")
_PLAIN_FIELDS = ("name", "strides", "convention", "statistical", "judges_empty_rows")
_SERVING_FIELDS = ("packed", "spare_rows", "latent", "invariant")


def _without_lse(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "return_lse"}


def _brief(name: str, value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"{name}={value!r}" if isinstance(value, str) else f"{name}={value}"
    if value.dtype.kind == "i" and value.size <= 8 and name not in ("k", "v"):
        return f"{name}={value.tolist()}"
    return f"{name}={short_name(value.dtype)}[{'x'.join(map(str, value.shape))}]"
