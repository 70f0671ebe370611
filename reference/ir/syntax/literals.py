"""From the digits in the text to an array of the declared type."""

import math

import numpy as np

from attnladder.reference.formats import Array
from attnladder.reference.ir.types import Type, shape_text

Nested = str | list["Nested"]  # numbers stay text until their type, which follows them, is known


def dense_array(literal: Nested, type: Type) -> Array:
    """The read-only value of `dense<literal> : type`. One element fills the whole shape."""
    shape = type.static_shape
    if isinstance(literal, list):
        elements = np.array([_element(text, type) for text in _flatten(literal, shape, shape)])
    elif literal.startswith('"'):
        elements = _from_bytes(literal.strip('"'), type)
    else:
        elements = np.array([_element(literal, type)])
    elements = elements.astype(type.dtype, copy=False)
    return np.broadcast_to(elements.reshape(() if elements.size == 1 else shape), shape)


def _flatten(literal: Nested, rest: tuple[int, ...], shape: tuple[int, ...]) -> list[str]:
    if isinstance(literal, str) and not rest:
        return [literal]
    if isinstance(literal, str) or not rest or len(literal) != rest[0]:
        raise ValueError(f"these elements do not have the shape {shape_text(shape)}")
    return [text for item in literal for text in _flatten(item, rest[1:], shape)]


def _element(text: str, type: Type) -> Array:
    dtype, is_hex = type.dtype, "0x" in text
    bits = 1 if dtype == np.bool_ else 8 * dtype.itemsize
    if type.is_float and text.isalpha():
        raise ValueError(f"{text} is not a value of the type {type.element}")
    if type.is_float and not is_hex:
        with np.errstate(over="ignore"):
            return np.array(float(text)).astype(dtype)
    try:
        number = (
            {"false": 0, "true": 1}[text] if text.isalpha() else int(text, 16 if is_hex else 10)
        )
    except ValueError:
        raise ValueError(f"{text[:40]} is not a value of the type {type.element}") from None
    # In a float, hex is a bit pattern: 0xFC00 is f16's -inf. A signless integer reads both ways.
    lowest = 0 if type.is_float or dtype.kind == "u" else -(2 ** (bits - 1))
    highest = 2 ** (bits - 1 if type.element.startswith("si") else bits) - 1
    if not lowest <= number <= highest:
        raise ValueError(f"{text[:40]} does not fit the type {type.element}")
    return np.array(number % 2**bits, f"u{dtype.itemsize}").view(dtype)


def _from_bytes(text: str, type: Type) -> Array:
    """`"0x..."` holds the elements' bytes, little-endian, in row-major order."""
    if not text.startswith("0x"):
        raise ValueError('a string in `dense` must be hex that starts with "0x"')
    data, count = bytes.fromhex(text[2:]), math.prod(type.static_shape)
    if type.dtype == np.bool_ and len(data) == (count + 7) // 8:  # eight to a byte
        return np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little")
    itemsize = type.dtype.itemsize
    if len(data) not in (itemsize, count * itemsize):
        raise ValueError(f"{type} needs {count * itemsize} bytes, but the string holds {len(data)}")
    return np.frombuffer(data, type.dtype)
