"""From a padded batch to the packed call that a serving kernel takes, and its results back.

A `Case` is always held padded, with `q_len` and `kv_len`, so that it can be cut, judged and
described like any other. Only the kernel sees it packed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array

BY_KEY = frozenset({"k", "v", "dk", "dv", "k_descale", "v_descale"})  # the rest are by query
SPARE_VALUE = 5  # what the rows after the last sequence hold. Every format has it, or nearly.


def pack(name: str, padded: Array, lengths: Array, spare_rows: int = 0) -> Array:
    """(B, H, length, dim) as (tokens, H, dim), or lse's (B, H, M) as (H, tokens)."""
    rows = padded.swapaxes(1, 2)[np.arange(padded.shape[2]) < lengths[:, None]]
    rows = np.concatenate([rows, np.full((spare_rows, *rows.shape[1:]), SPARE_VALUE, rows.dtype)])
    return np.ascontiguousarray(rows.T) if name == "lse" else rows


def unpack(name: str, packed: Array, lengths: Array, longest: int) -> tuple[Array, bool]:
    """The reverse, and whether the rows after the last sequence hold what an empty row does."""
    rows, empty = (packed.T, -np.inf) if name == "lse" else (packed, 0)
    padded = np.full((len(lengths), longest, *rows.shape[1:]), empty, rows.dtype)
    padded[np.arange(longest) < lengths[:, None]] = rows[: lengths.sum()]
    return padded.swapaxes(1, 2), bool((rows[lengths.sum() :] == empty).all())


def lengths_of(name: str, options: Mapping[str, Any]) -> Array:
    return np.asarray(options["kv_len" if name in BY_KEY else "q_len"])


def packed_call(
    operands: Mapping[str, Array], padded_options: Mapping[str, Any], spare_rows: int
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The same operands and options in the layout thd."""
    is_paged = "page_table" in padded_options

    def packed(name: str, array: Array) -> Array:
        if is_paged and name in BY_KEY:
            return array.swapaxes(1, 2)  # a pool's axes are as in bshd
        return pack(name, array, lengths_of(name, padded_options), spare_rows)

    options = {**padded_options, "layout": "thd"}
    options["cu_seqlens_q"] = _offsets(options.pop("q_len"))
    if not is_paged:
        options["cu_seqlens_k"] = _offsets(options.pop("kv_len"))
    for name in "k_descale", "v_descale":
        if np.ndim(options.get(name, 1)) == 4:
            options[name] = packed(name, options[name])

    # M and N are now the longest sequence's, which may be less than the padded lengths.
    queries = padded_options["q_len"].max()
    keys = None if is_paged else padded_options["kv_len"].max()
    for name in options.keys() & {"mask", "bias"}:
        options[name] = options[name][:, :, :queries, :keys]
    if "key_indices" in options:
        lists = options["key_indices"][:, :, :queries]
        options["key_indices"] = lists if is_paged else np.where(lists < keys, lists, -1)
    return {name: packed(name, array) for name, array in operands.items()}, options


def _offsets(lengths: Array) -> Array:
    return np.cumsum([0, *lengths], dtype=np.int32)
