"""Counting what a function reads of arrays that stand for slow memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

_ABOUT_IT = {"shape", "dtype", "ndim", "size", "itemsize", "nbytes"}
_VIEW_METHODS = {"reshape", "swapaxes", "transpose", "squeeze"}
_VIEW_FUNCTIONS = {np.reshape, np.swapaxes, np.transpose, np.moveaxis, np.expand_dims}
_SHAPE_FUNCTIONS = {np.zeros_like, np.empty_like, np.full_like, np.shape, np.ndim}


@dataclass
class Tally:
    tile_tokens: int
    token_size: int  # the elements that one token has in the whole array
    tokens_read: float = 0
    most_at_once: float = 0
    latest: object = None


class Watched(NDArrayOperatorsMixin):
    """A view of more than a tile costs nothing. To take a tile from it, or to use it, is a read."""

    def __init__(self, array: NDArray[Any], tally: Tally) -> None:
        self.__array, self.__tally = array, tally

    def __len__(self) -> int:
        return len(self.__array)

    def __getitem__(self, index: Any) -> Any:
        return self.__taken(self.__array[index])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _ABOUT_IT:
            return getattr(self.__array, name)
        if name in ("T", "mT"):
            return self.__taken(getattr(self.__array, name))
        if name in _VIEW_METHODS:
            return lambda *args: self.__taken(getattr(self.__array, name)(*args))
        return getattr(self.__read(self.__array), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.__read(self.__array)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Watched) for each in kwargs.get("out", ())):
            raise ValueError("it changes an argument, which is its caller's")
        return getattr(ufunc, method)(*_all_read(inputs), **kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        if function in _SHAPE_FUNCTIONS:
            return function(self.__array, *args[1:], **kwargs)
        if function in _VIEW_FUNCTIONS or function is np.take:
            return self.__taken(function(self.__array, *args[1:], **kwargs))
        return function(*_all_read(args), **kwargs)

    def __taken(self, part: Any) -> Any:
        tile = self.__tally.tile_tokens
        is_large = part.size > tile * self.__tally.token_size or max(part.shape, default=0) > tile
        if is_large and np.may_share_memory(part, self.__array):
            return Watched(part, self.__tally)
        return self.__read(part)

    def __read(self, part: Any) -> Any:
        """To read the same view twice running is free, since it would still be in the cache."""
        tally, tokens = self.__tally, part.size / self.__tally.token_size
        is_view = np.may_share_memory(part, self.__array)
        place = (part.ctypes.data, part.shape, part.strides) if is_view else object()
        tally.tokens_read += 0 if place == tally.latest else tokens
        tally.most_at_once = max(tally.most_at_once, tokens, *part.shape)
        tally.latest = place
        return part.copy()


def _all_read(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return type(values)(map(_all_read, values))
    return np.asarray(values) if isinstance(values, Watched) else values


def call_watched(
    function: Callable[..., Any], *args: Any, token_sizes: dict[str, int], tile_tokens: int
) -> dict[str, Any]:
    """`token_sizes` has an entry for the place of each argument that is to be watched."""
    tallies = {int(place): Tally(tile_tokens, size) for place, size in token_sizes.items()}
    given = [Watched(arg, tallies[at]) if at in tallies else arg for at, arg in enumerate(args)]
    return {
        "returned": function(*given),
        "tokens_read": round(sum(tally.tokens_read for tally in tallies.values())),
        "most_at_once": round(max(tally.most_at_once for tally in tallies.values())),
    }
