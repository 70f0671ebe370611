"""Python reads the same codes from the header as a C compiler does."""

import subprocess

from attnladder.optimized.format_codes import FORMAT_CODES, HEADER
from attnladder.reference.core.formats import short_name


def test_the_header_is_plain_c_with_the_codes_and_sizes_that_python_has():
    source = f'#include "{HEADER}"\n_Static_assert(BOOL == {len(FORMAT_CODES) - 1}, "count");\n'
    for dtype, code in FORMAT_CODES.items():
        name = short_name(dtype).upper()
        agrees = f"{name} == {code} && FORMAT_BYTES({name}) == {dtype.itemsize}"
        source += f'_Static_assert({agrees}, "{name}");\n'
    command = ["cc", "-std=c11", "-pedantic-errors", "-fsyntax-only", "-x", "c", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
