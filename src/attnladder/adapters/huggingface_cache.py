"""A cache for `transformers` that appends in place. Its default copies every key at every step."""

from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer

from attnladder import foreign, frameworks
from attnladder.kv_cache import KVCache

__all__ = ["AppendingCache"]

SPARE_TOKENS = 256


class AppendingCache(DynamicCache):  # type: ignore[misc]
    """`DynamicCache`, with a `KVCache` behind each layer that keeps all of its keys.

    Pass `AppendingCache(config=model.config)` as the cache of a model, with any back end.
    """

    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config)
        self.layers: list[Any] = [
            _AppendingLayer() if type(layer) is DynamicLayer else layer for layer in self.layers
        ]
        if not self.layers:  # they are made as the model asks for them
            self.layer_class_to_replicate = _AppendingLayer


class _Room:
    """A `KVCache` with one long page for each sequence, since a model wants its keys unbroken."""

    def __init__(self, k: Any, v: Any, tokens: int) -> None:
        batch, heads, _, dim = k.shape
        dtype = foreign.numpy_dtype(k.dtype)
        self.tokens, self.dtype = tokens, k.dtype
        self.cache = KVCache(
            heads, dim, batch * tokens, v_dim=v.shape[3], dtype=dtype, page_size=tokens
        )
        self.requests = [self.cache.new() for _ in range(batch)]  # request `b` will get page `b`
        stored = self.cache.arguments(self.requests)
        self.pools = [foreign.like(k, stored[name]) for name in "kv"]

    def append(self, k: Any, v: Any) -> tuple[Any, Any]:
        """Add tokens, and return views of all the keys and values."""
        self.cache.append(self.requests, k, v)
        length = self.cache.length(self.requests[0])
        return self.pools[0][:, :, :length], self.pools[1][:, :, :length]


class _AppendingLayer(DynamicLayer):  # type: ignore[misc]
    keys: Any
    values: Any
    _room: _Room | None = None
    _returned: tuple[Any, Any] = None, None

    def update(self, k: Any, v: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # Beam search and `crop` put other tensors in the place of ours. They may do so at every
        # step, so room is made again only after a step without that.
        is_untouched = self.keys is self._returned[0] and self.values is self._returned[1]
        room = self._room if is_untouched and _can_store(k, v) else None
        if room and k.dtype == room.dtype and self.keys.shape[2] + k.shape[2] <= room.tokens:
            both = room.append(k, v)
        else:
            both, room = super().update(k, v, *args, **kwargs), None
            if is_untouched and _can_store(*both):
                length = both[0].shape[2]
                room = _Room(both[0], both[1], length + length // 2 + SPARE_TOKENS)
                both = room.append(*both)
        self._room, self._returned = room, both
        self.keys, self.values = both
        return both

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not append to the same pages, so it finds room of its own."""
        return self.__dict__ | {"_room": None}


def _can_store(k: Any, v: Any) -> bool:
    """Whether these are plain keys and values on the CPU, which no gradient or trace follows."""
    if frameworks.following({"q": k, "v": v}) is not None or not k.is_cpu or k.ndim != 4:
        return False
    is_alike = k.shape[:3] == v.shape[:3] and k.dtype == v.dtype
    return bool(is_alike and k.is_floating_point() and k.itemsize > 1 and k.numel() and v.numel())
