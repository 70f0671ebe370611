"""Reading arrays without pickle, and writing any file without ever leaving half of it."""

import io
import os
import shutil
import sys
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import ALL_FORMATS, F32, Array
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
    """The arrays of an `.npz` file, by name. It may also come down a pipe."""
    with open(path, "rb") as file:
        if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
            raise ArgumentError(
                f"{path} is an .npy, which holds one array with no name; an .npz is needed, as "
                "np.savez(path, arg0=..., arg1=...) writes it"
            )
        try:
            # A zip's index is at its end, and a pipe cannot go back.
            with zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read())) as archive:
                return _arrays_in(archive)
        except _DAMAGED as error:
            # np.savez gives e5m2 the name "<f1", which NumPy itself cannot read.
            advice = "; save bf16 and FP8 as float32" if "f1'" in str(error) else ""
            raise ArgumentError(
                f"{path} cannot be read as an .npz of plain arrays: {error}{advice}"
            ) from None


def load_npy(path: str | os.PathLike[str]) -> Array:
    with open(path, "rb") as file:
        try:
            source = file if file.seekable() else io.BytesIO(file.read())
            return np.lib.format.read_array(source, allow_pickle=False)
        except _DAMAGED as error:
            raise ArgumentError(f"{path} cannot be read as an .npy of numbers: {error}") from None


def _arrays_in(archive: zipfile.ZipFile) -> dict[str, Array]:
    entries = [
        entry
        for entry in archive.infolist()
        if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/")
    ]
    require_memory("its content", [sum(entry.file_size for entry in entries)], 1)
    return {
        entry.filename.removesuffix(".npy"): np.lib.format.read_array(
            archive.open(entry), allow_pickle=False
        )
        for entry in entries
    }


def save_arrays(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """bf16 and FP8 are stored as float32, which holds them exactly: `.npz` has no name for them."""
    storable: dict[str, Any] = {
        name: x.astype(F32) if x.dtype in ALL_FORMATS and x.dtype.isbuiltin != 1 else x
        for name, x in arrays.items()
    }
    with replacing(path, ".npz") as draft:
        np.savez(draft, allow_pickle=False, **storable)


@contextmanager
def replacing(path: str | os.PathLike[str], suffix: str = "") -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole.

    Every file that attnladder writes for a user goes through here. The old file's mode is kept, and
    a link to it stays a link. A pipe, a device or `/dev/stdout` cannot be replaced, and is sent
    the whole draft. `suffix` ends the draft's name, for writers that choose a format by it.
    """
    require_writable(path)
    streams = is_stream(path)
    target = Path(os.path.realpath(path))
    try:
        # Beside the target, since a rename is atomic only within one file system.
        beside = None if streams else target.parent
        with tempfile.TemporaryDirectory(dir=beside, prefix=".attnladder-") as folder:
            draft = Path(folder, f"draft{suffix}")
            yield draft
            if streams:
                _send(draft, path)
            else:
                _rename(draft, target)
    except OSError as error:  # name the user's file, and not the draft
        raise type(error)(f"cannot write {path}: {error.strerror or error}") from error


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise if `replacing` is bound to fail. Call it before work that is long."""
    if is_stream(path):
        return
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if os.path.lexists(target) and not target.is_file():
        raise ArgumentError(f"cannot write {path}: it is not a regular file")
    for needed in target, target.parent:
        if needed.exists() and not os.access(needed, os.W_OK):
            raise PermissionError(f"cannot write {path}: {needed} is read-only")


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a pipe, a terminal or the like, which takes bytes but holds none."""
    return descriptor_of(path) is not None or Path(path).is_fifo() or Path(path).is_char_device()


def descriptor_of(path: str | os.PathLike[str]) -> int | None:
    """1 for `/dev/stdout`, 63 for `/dev/fd/63`, and None for a name that leads to no descriptor."""
    step = Path(path)
    while step.exists():  # which a loop of links does not
        if step.name.isdecimal() and step.parent.resolve() == Path("/dev/fd").resolve():
            return int(step.name)
        if not step.is_symlink():
            break
        step = step.parent / step.readlink()
    return None


def _send(draft: Path, path: str | os.PathLike[str]) -> None:
    sys.stdout.flush()  # what was printed comes first
    # Opening `/dev/stdout` by name would empty the file that the shell is appending to.
    descriptor = descriptor_of(path)
    destination = path if descriptor is None else os.dup(descriptor)
    with open(destination, "wb") as stream, draft.open("rb") as content:
        shutil.copyfileobj(content, stream)


def _rename(draft: Path, target: Path) -> None:
    with draft.open("rb") as content:
        os.fsync(content.fileno())  # or a power cut could leave the new name on an empty file
    if target.exists():
        old = target.stat()
        # Anyone in a group may keep the group, but only root may keep another's ownership.
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
        shutil.copymode(target, draft)
    draft.replace(target)
