"""From the digits in the text to an array of the declared type."""

import math
import re

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.types import Type, shape_text
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.text.lexer import SPACE

MAX_DIGITS = 400
ELEMENTS = re.compile(rf"(?:[-+\w.,\[\]()]++|{SPACE})*+")  # all that stands in `dense<...>`
_ELEMENT = re.compile(r"[^,\[\]]+")
_DECIMAL = re.compile(r"-?[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?")
_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]++|[0-9]++)")
NO_DATA = "this constant's data is not in the text; print it without eliding"


def dense_array(literal: str, type: Type) -> Array:
    """The read-only value of `dense<literal> : type`. One element fills the whole shape.

    A literal can hold millions of numbers, so it is cut up by patterns and not token by token.
    """
    shape, dtype = type.static_shape, type.dtype
    if "..." in literal:  # as people shorten it for a bug report
        raise Unsupported(NO_DATA)
    if literal.startswith('"'):
        if not re.fullmatch(r'"0x(?:[0-9a-fA-F]{2})*+"', literal):
            raise Invalid('a string in `dense` must be pairs of hex digits after "0x"')
        return from_bytes(bytes.fromhex(literal[3:-1]), type)
    if type.is_complex:  # each is `(real, imaginary)`, so the parts are one more axis
        pairs = literal.replace("(", "[").replace(")", "]")
        is_one = literal.lstrip().startswith("(")
        parts = dense_array(pairs, Type(type.real.element, (2,) if is_one else (*shape, 2), True))
        return _filling(numerics.contiguous(parts).view(dtype), shape)
    literal = " ".join(re.sub(r"//[^\n]*|[\ufeff\u200b]", "", literal).split())
    texts = [text.replace("- ", "-") for text in map(str.strip, _ELEMENT.findall(literal)) if text]
    skeleton = _ELEMENT.sub("0", literal.replace(" ", ""))
    if skeleton != "0" and (len(texts) != math.prod(shape) or not _nests_as(skeleton, shape)):
        raise Invalid(f"these elements do not have the shape {shape_text(shape)}")
    patterns = np.zeros(len(texts), f"u{dtype.itemsize}")
    decimal = np.array([type.is_float] * len(texts), bool)
    if type.is_float:
        decimal[:] = [_DECIMAL.fullmatch(text) is not None for text in texts]
        numbers = np.array([float(texts[at]) for at in np.flatnonzero(decimal).tolist()])
        with np.errstate(over="ignore", invalid="ignore"):
            patterns[decimal] = numbers.astype(dtype).view(patterns.dtype)
    others = [texts[at] for at in np.flatnonzero(~decimal).tolist()]
    patterns[~decimal] = np.array(_bit_patterns(others, type), patterns.dtype)
    return _filling(patterns.view(dtype), shape)


def _nests_as(skeleton: str, shape: tuple[int, ...]) -> bool:
    """Whether the brackets and commas are those of `shape`. Each element is spelled 0."""
    if not skeleton:
        return 0 in shape
    expected = "0"
    for size in reversed(shape[: shape.index(0) + 1] if 0 in shape else shape):
        if size * len(expected) > len(skeleton):
            return False
        expected = "[" + ",".join([expected] * size) + "]"
    return skeleton == expected


def _bit_patterns(texts: list[str], type: Type) -> list[int]:
    """In a float, hex is a bit pattern: 0xFC00 is f16's -inf. A signless integer may be either."""
    bits, is_float = type.bits, type.is_float
    lowest = 0 if is_float or type.dtype.name.startswith("u") else -(2 ** (bits - 1))
    highest = 2 ** (bits - 1 if type.element.startswith("si") else bits) - 1
    patterns = []
    for text in texts:
        if text in ("false", "true") and not is_float:
            number = int(text == "true")
        elif len(text) <= MAX_DIGITS and _INTEGER.fullmatch(text):
            number = int(text, 16 if "x" in text else 10)
        else:
            raise Invalid(f"{text[:40]} is not a value of the type {type.element}")
        if not lowest <= number <= highest:
            raise Invalid(f"{text[:40]} does not fit the type {type.element}")
        patterns.append(number % 2**bits)
    return patterns


def from_bytes(data: bytes, type: Type) -> Array:
    """The elements' bytes, little-endian, in row-major order. A narrower one has a byte too."""
    shape, itemsize = type.static_shape, type.dtype.itemsize
    count = math.prod(shape)
    patterns: Array
    if type.is_complex and len(data) in (itemsize, count * itemsize):
        return _filling(np.frombuffer(data, type.dtype), shape)
    if type.bits == 1 and len(data) == (count + 7) // 8:  # older MLIR packs eight to a byte
        patterns = np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little")
    elif len(data) in (itemsize, count * itemsize):
        patterns = np.frombuffer(data, f"u{itemsize}") & (2**type.bits - 1)
    else:
        raise Invalid(f"{type} needs {count * itemsize} bytes, but the string holds {len(data)}")
    return _filling(patterns.view(type.dtype), shape)


def _filling(elements: Array, shape: tuple[int, ...]) -> Array:
    return numerics.broadcast(elements.reshape(() if elements.size == 1 else shape), shape)
