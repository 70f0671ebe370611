"""Reading and writing `.npz` files, without pickle and without ever leaving half a file."""

import os
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, FORMATS, Array
from attnladder.reference.core.memory import require_memory

_DAMAGED = (
    ValueError,
    OverflowError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    RuntimeError,
)


def load_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            require_memory("its content", [sum(entry.file_size for entry in entries)], 1)
            return {
                entry.filename.removesuffix(".npy"): np.lib.format.read_array(
                    archive.open(entry), allow_pickle=False
                )
                for entry in entries
            }
    except _DAMAGED as error:
        raise ValueError(f"{path} cannot be read as an .npz of plain arrays: {error}") from None


def save_arrays(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """bf16 and FP8 are stored as float32, which holds them exactly: `.npz` has no name for them."""
    storable: dict[str, Any] = {
        name: array.astype(F32) if array.dtype in FORMATS and array.dtype.isbuiltin != 1 else array
        for name, array in arrays.items()
    }
    with replacing(path, ".npz") as draft:
        np.savez(draft, allow_pickle=False, **storable)


@contextmanager
def replacing(path: str | os.PathLike[str], suffix: str) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole."""
    target = Path(path).resolve()  # through a link, so that the link survives
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".attnladder-") as folder:
        draft = Path(folder, f"draft{suffix}")
        yield draft
        draft.replace(target)
