"""Arrays on the command line, spelled as `iree-run-module` spells them."""

import math
import re
from collections.abc import Sequence

import numpy as np

from attnladder.reference.core.errors import ArgumentError, AttnladderError
from attnladder.reference.core.files import load_npy
from attnladder.reference.core.formats import Array
from attnladder.reference.core.memory import require_memory
from attnladder.reference.ir.core.types import ELEMENT_DTYPES, Type
from attnladder.reference.ir.text.dense_parser import dense_array
from attnladder.reference.ir.text.type_parser import MAX_RANK

SPELLINGS = "@x.npy, 2x4xf32=@x.bin, 2x4xf32=1.0 or '2xi32=3 4'"
_TYPED = re.compile(rf"((?:\d{{1,18}}x){{0,{MAX_RANK}}})([a-z][\w<>]*)(?:=(.*))?", re.DOTALL)


def spelled_arrays(texts: Sequence[str], declared: Sequence[Type], option: str) -> list[Array]:
    """`declared` gives a format to the `.npy` of bf16 or FP8, which NumPy saves as plain bytes."""
    arrays = []
    for at, text in enumerate(texts):
        try:
            array = load_npy(text[1:]) if text.startswith("@") else _typed(text)
        except AttnladderError as error:
            raise ArgumentError(f"{option} {text[:80]}: {error}") from None
        if array.dtype.kind == "V" and not array.dtype.names and at < len(declared):
            is_bytes = array.dtype.type is np.void and array.itemsize == declared[at].dtype.itemsize
            array = array.view(declared[at].dtype) if is_bytes else array
        arrays.append(array)
    return arrays


def _typed(text: str) -> Array:
    found = _TYPED.fullmatch(text.strip())
    if not found or found[2] not in ELEMENT_DTYPES:
        raise ArgumentError(f"spell an array as {SPELLINGS}")
    shape, contents = tuple(map(int, found[1].split("x")[:-1])), (found[3] or "0").strip()
    dtype, count = ELEMENT_DTYPES[found[2]], math.prod(shape)
    require_memory("it", shape, dtype.itemsize)
    if contents.startswith("@"):
        with open(contents[1:], "rb") as file:
            data = file.read(count * dtype.itemsize + 1)
        if len(data) != count * dtype.itemsize:
            raise ArgumentError(f"the file must hold exactly {count * dtype.itemsize} bytes")
        return np.frombuffer(data, dtype).reshape(shape)
    words = re.findall(r"[^\s,\[\]]+", contents)
    if len(words) not in (1, count):
        raise ArgumentError(f"it needs one number or {count}, but has {len(words)}")
    type = Type(found[2], (len(words),), is_tensor=True)
    numbers = _floats(words, type) if type.is_float else dense_array(f"[{','.join(words)}]", type)
    return np.broadcast_to(numbers[0], shape) if len(words) == 1 else numbers.reshape(shape)


def _floats(words: list[str], type: Type) -> Array:
    try:
        numbers = np.array(list(map(float, words)))
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    with np.errstate(all="ignore"):
        stored = numbers.astype(type.dtype)
    if (np.isfinite(numbers) & ~np.isfinite(stored)).any():
        raise ArgumentError(f"one of its numbers does not fit {type.element}")
    return stored
