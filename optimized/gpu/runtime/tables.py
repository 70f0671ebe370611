"""The launches of tables.cu, which come before an attention kernel where it needs them."""

from collections.abc import Iterator, Mapping

import numpy as np

from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.call import TENSOR, Addresses, Launch, Layout, Struct
from attnladder.optimized.gpu.launch import Kernel
from attnladder.reference.core.band import Band
from attnladder.reference.core.formats import Array
from attnladder.reference.problem import Problem

# The options that `finish_tables` can read on the device.
INTEGER_OPTIONS = "kv_len", "past_len", "page_table"
FLOAT_OPTIONS = "q_descale", "k_descale", "v_descale", "sinks", "alibi"

_THREADS, _PIECE_WORDS, _OPEN_SIDE = 256, 1021, 1 << 61
_PIECE = np.dtype([("to", "u8"), ("count", "i4"), ("words", "u4", _PIECE_WORDS)])
_MOST_FILLING_BLOCKS = 1024
_FILL = np.dtype([("to", "u8"), ("bytes", "i8"), ("pattern", "f4")], align=True)
_UNSEEN_OPTIONS = np.dtype(
    [
        *((name, TENSOR) for name in (*INTEGER_OPTIONS, *FLOAT_OPTIONS)),
        *((name, "u8") for name in ("bands", "per_head", "checked_pages")),
        *((name, "i8") for name in ("left", "right")),
        *((name, "i4") for name in ("ends_at_last_key", "keys", "pool_pages")),
    ],
    align=True,
)


def _kernel(name: str) -> Kernel:
    return Kernel(sources.text("runtime/tables.cu"), _THREADS, name)


class _Piece:
    """The struct `Piece`: some words of a table, from `start` on."""

    def __init__(self, name: str, words: Array, start: int) -> None:
        record, own = np.zeros(1, _PIECE), words[start : start + _PIECE_WORDS]
        record["count"], record["words"][0, : len(own)] = len(own), own
        self._struct, self._name, self._offset = Struct(record, {"to": "to"}), name, 4 * start

    def at(self, addresses: Addresses) -> Array:
        return self._struct.at({"to": addresses[self._name] + self._offset})


def writing(name: str, table: Array) -> Iterator[Launch]:
    """The launches that put a host's table at the address called `name`."""
    words = table.reshape(-1).view(np.uint32)
    for start in range(0, len(words), _PIECE_WORDS):
        yield Launch(_kernel("write_table"), (1, 1), (_Piece(name, words, start),))


def filling(name: str, size: int, value: float) -> Launch:
    """The launch that fills `size` bytes at the address called `name` with an f32, or zeros."""
    record = np.array([(0, size, value)], _FILL)
    blocks = min(size // (4 * _THREADS) + 1, _MOST_FILLING_BLOCKS)
    return Launch(_kernel("fill"), (blocks, 1), (Struct(record, {"to": name}),))


def finished_bytes(problem: Problem) -> dict[str, int]:
    """The size of each table that `finishing` makes, at the address called "finished NAME"."""
    sizes = {"bands": 4 * len(Band._fields), "per_head": 16 * problem.heads}
    if problem.page_table is not None:
        sizes["page_table"] = 4 * problem.page_table.shape[1]
    return {name: problem.batch * size for name, size in sizes.items()}


def finishing(problem: Problem, call: Struct, unseen: Mapping[str, Layout]) -> Launch:
    """The launch that joins the options on the device to the tables in `call`."""
    record = np.zeros(1, _UNSEEN_OPTIONS)
    for name, layout in unseen.items():
        record[name] = layout.as_tensor()
        if name in INTEGER_OPTIONS:
            record[name]["format"] = layout.dtype.itemsize
    left, right = problem.window or (None, None)
    for name, side in ("left", left), ("right", 0 if problem.causal else right):
        record[name] = _OPEN_SIDE if side is None else min(side, _OPEN_SIDE)
    record["ends_at_last_key"] = problem.ends_at_last_key
    record["keys"], record["pool_pages"] = problem.keys, len(problem.k)

    pointers = {name: name for name in unseen}
    pointers |= {"bands": "finished bands", "per_head": "finished per_head"}
    if problem.page_table is not None:
        pointers["checked_pages"] = "finished page_table"
    return Launch(_kernel("finish_tables"), (problem.batch, 1), (call, Struct(record, pointers)))
