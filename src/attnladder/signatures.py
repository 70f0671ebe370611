"""Checking a call once for each signature, since the checks take longer than a short kernel.

A signature is all that the checks look at: the shapes and dtypes of Q, K and V, and the value of
every option. So lengths or a page table that have changed make a new signature, and are checked.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.reference.core.config import Config
from attnladder.reference.problem import Problem
from attnladder.rungs import Rung, choose

REMEMBERED_CALLS = 256
PLAIN = frozenset({type(None), bool, int, float, str})  # they stand for themselves in a signature
_LARGEST_REMEMBERED_TABLE = 1 << 18  # bytes
_LENGTHS = "past_len", "kv_len", "q_len", "cu_seqlens_q", "cu_seqlens_k"
# A `Problem` copies these. Any other array it may hold as a view, which the caller could change.
_COPIED = frozenset({*_LENGTHS, "page_table", "alibi", "sinks"})

_checked: dict[tuple[Any, ...], tuple[Rung, Problem]] = {}


def host_call(
    rung: str, q: Any, k: Any, v: Any, options: Mapping[str, Any]
) -> tuple[Rung, Problem]:
    """`Problem(q, k, v, **options)` and the rung for it, which is quicker the second time."""
    is_auto = rung == "auto"
    signature = _signature(is_auto, q, k, v, options)
    if (known := _checked.get(signature)) is not None:
        problem = known[1].with_operands(q, k, v)
        # A rung that is asked for by name may refuse some strides, which no signature holds.
        return known[0] if is_auto else choose(rung, problem), problem

    problem = Problem(q, k, v, **options)
    chosen = choose(rung, problem)
    if signature and problem.batch <= 1024:  # it holds a `Band` for each
        if len(_checked) >= REMEMBERED_CALLS:
            _checked.clear()
        _checked[signature] = chosen, problem.without_operands()
    return chosen, problem


def _signature(
    is_auto: bool, q: Any, k: Any, v: Any, options: Mapping[str, Any]
) -> tuple[Any, ...]:
    """It is empty for a call that cannot be remembered."""
    if not type(q) is type(k) is type(v) is np.ndarray:
        return ()
    parts: list[Any] = [is_auto, q.shape, q.dtype, k.shape, k.dtype, v.shape, v.dtype]
    for name, value in options.items():
        kind = type(value)  # 1, 1.0 and True are equal, but not equally valid
        if kind in PLAIN:
            parts += name, kind, value
        elif (name in _COPIED or kind in (tuple, list)) and (key := content(value)):
            parts += name, kind, key
        else:
            return ()
    return tuple(parts)


def content(value: Any) -> tuple[Any, ...] | None:
    """An option on the host as a key, or None if it is large or of an unusual type."""
    if type(value) is np.ndarray:
        if value.nbytes > _LARGEST_REMEMBERED_TABLE or value.dtype.hasobject:
            return None
        return value.dtype, value.shape, value.tobytes()
    if type(value) in (tuple, list):
        kinds = tuple(map(type, value))
        return (*value, kinds) if PLAIN.issuperset(kinds) else None
    if foreign.library_of(value) == "torch":
        return content(foreign.operands(value=value)["value"])
    torch_dtype = getattr(sys.modules.get("torch"), "dtype", ())
    return (
        (value,) if isinstance(value, (Config, np.dtype, np.generic, type, torch_dtype)) else None
    )
