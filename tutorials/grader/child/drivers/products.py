"""Counting the work that a function gives to its file's stand-in for a matrix unit."""

from typing import Any
from unittest.mock import patch

from numpy.typing import NDArray


def multiplications_in_fp8(function: Any, *args: Any) -> int:
    """Those that one call makes through `product`, with operands of one byte."""
    product, made = function.__globals__.get("product"), 0

    def counted(a: NDArray[Any], b: NDArray[Any]) -> Any:
        nonlocal made
        result = product(a, b)
        if a.itemsize == b.itemsize == 1:
            made += result.size * a.shape[-1]
        return result

    with patch.dict(function.__globals__, product=counted):
        function(*args)
    return int(made)
