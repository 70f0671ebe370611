"""What a library must be told about an op before it runs, and what has no gradient."""

from collections.abc import Iterable, Mapping
from typing import Any

from attnladder.reference.core.backward_problem import DIFFERENTIABLE
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.formats import F16, F32, F64, DType, float_dtype


def forward_dtypes(rung: str, given: Mapping[str, Any]) -> tuple[DType, DType]:
    """Those of `out` and of `lse`."""
    if given.get("out_dtype") is not None:
        out = float_dtype(given["out_dtype"], "out_dtype")
    elif rung == "exact":
        out = F64
    else:
        stored = float_dtype(given["q"].dtype, "q's dtype")
        out = F16 if stored.itemsize == 1 else stored
    return out, F64 if out == F64 else F32


def refuse_other_gradients(wanted: Iterable[str]) -> None:
    """To give such an argument a gradient of 0 would be a wrong answer."""
    for name in wanted:
        if name not in DIFFERENTIABLE:
            raise RefusalError(
                f"a gradient of {name} is needed, and attnladder gives only those of "
                f"{', '.join(DIFFERENTIABLE)}; detach it, or fold it into one of those"
            )
