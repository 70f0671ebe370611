"""Arithmetic on sizes while tracing, so that a shape which a module computes stays known.

Each function in `FOLDS` takes numbers or symbolic sizes, and gives None if only running can tell.
"""

import operator
from collections.abc import Callable
from typing import Any

from attnladder.reference.ir.frontends.arrays.tracer import Size, Symbolic, Tracer


def _equal(left: Size, right: Size) -> bool | None:
    """None if only running can tell."""
    if left == right or (isinstance(left, int) and isinstance(right, int)):
        return left == right
    numbers = [x for x in (left, right) if isinstance(x, int)]
    all_natural = all(x.is_natural for x in (left, right) if isinstance(x, Symbolic))
    return False if numbers and numbers[0] < 0 and all_natural else None


def _quotient(left: Size, right: Size) -> Size | None:
    """Only where rounding towards 0, as `div` does, is the same as rounding down."""
    natural = all(x.is_natural if isinstance(x, Symbolic) else x >= 0 for x in (left, right))
    return left // right if natural and right != 0 else None


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *sizes: function(*sizes) if all(isinstance(x, int) for x in sizes) else None


FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: _on_numbers(getattr(operator, name)) for name in ("ne", "lt", "le", "gt", "ge")},
    "max": lambda a, b: (
        _tracer_of(a, b).most(a, b) if Symbolic in (type(a), type(b)) else max(a, b)
    ),
    "min": lambda a, b: (
        _tracer_of(a, b).least(a, b) if Symbolic in (type(a), type(b)) else min(a, b)
    ),
    "abs": _on_numbers(abs),
    "eq": _equal,
    "div": _quotient,
    "select": lambda condition, yes, no: yes if condition else no,
}


def _tracer_of(*sizes: Size) -> Tracer:
    return next(size.tracer for size in sizes if isinstance(size, Symbolic))
