"""The enum of format_codes.h, for the Python that hands arrays to compiled code."""

import re
from pathlib import Path

import numpy as np

from attnladder.reference.core.formats import DType, cache_dtype

HEADER = Path(__file__).with_suffix(".h")

_NAMES = re.findall(r"^  ([A-Z][A-Z0-9]*),?$", HEADER.read_text(), re.MULTILINE)

FORMAT_CODES: dict[DType, int] = {
    np.dtype(np.bool_) if name == "BOOL" else cache_dtype(name.lower()): code
    for code, name in enumerate(_NAMES)
}
