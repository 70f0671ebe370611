"""Numbers and strings, spelled so that they read back bit for bit."""

import math
import re

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.types import FLOATS

MOST_IN_DECIMAL = 256  # nobody reads more elements than this, and hex is shorter


def quoted(text: str) -> str:
    def escaped(match: re.Match[bytes]) -> bytes:
        return b"\\%02X" % ord(match.group())

    data = text.encode(errors="surrogateescape")
    return '"' + re.sub(rb'[^ -~]|["\\]', escaped, data).decode() + '"'


def bare_or_quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w$.]*", name, re.ASCII) else quoted(name)


def decimal(number: float) -> str:
    """MLIR takes `1.0e-05` for a float, but not `1e-05`."""
    text = repr(number)
    return text if "." in text else text.replace("e", ".0e")


def element(value: Array) -> str:
    """One number, as an array without axes."""
    if value.dtype == np.bool_:
        return "true" if value else "false"
    if value.dtype.kind == "c":
        return f"({element(value.real)}, {element(value.imag)})"
    if value.dtype not in FLOATS:
        return str(int(value))
    with np.errstate(all="ignore"):
        number = float(value)
        for digits in (7, 8, 9, 17) if math.isfinite(number) else ():
            rounded = float(f"{number:.{digits}g}")
            if np.array(rounded).astype(value.dtype).tobytes() == value.tobytes():
                return decimal(rounded)
    return f"0x{value.tobytes()[::-1].hex().upper()}"


def dense(data: Array, bits: int) -> str:
    """What stands in `dense<...>`."""
    if not data.size:
        return ""
    patterns = numerics.stored(data).view(f"V{data.itemsize}")
    if (patterns == patterns.flat[0]).all():
        return element(data[(0,) * data.ndim + (...,)])
    if data.size > MOST_IN_DECIMAL and bits > 1:  # versions of MLIR disagree on i1 in hex
        return f'"0x{data.tobytes().hex().upper()}"'
    return _nested(data)


def _nested(data: Array) -> str:
    if not data.ndim:
        return element(data)
    return "[" + ", ".join(_nested(data[at, ...]) for at in range(len(data))) + "]"
