"""A kernel compiled for the host: its parameters, its shared arrays, and each access's line."""

import ctypes
import itertools
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from attnladder.optimized.gpu.emulator import build, runtime
from attnladder.optimized.gpu.emulator.runtime import Parameter, Region
from attnladder.reference.core.formats import Array


class Binary:
    def __init__(self, path: Path, code: str, *, traced: bool) -> None:
        self._path, self._code = path, code
        self.library, self.matrices, self.prints = (
            runtime.library(),
            runtime.MATRICES,
            "printf" in code,
        )
        position = runtime.address_of("emu_position", self.library)
        self._library = ctypes.CDLL(str(path))
        self.entry = ctypes.cast(self._library.emu_entry, ctypes.c_void_p).value or 0
        self._library.emu_parameters.restype = ctypes.POINTER(Parameter)
        listed = self._library.emu_parameters()
        self.parameters = list(itertools.takewhile(lambda each: each.bytes, listed))
        self.regions = [Region(b"threadIdx", position, 64, False, False, False)]
        self._traced = traced
        if traced:
            self.regions = self._own_regions() + self.regions

    def bind(self, values: Sequence[Array], block: Sequence[int], shared_mem: int) -> runtime.Bound:
        pointers = np.array([value.ctypes.data for value in values], np.uintp)
        return runtime.Bound(pointers.ctypes.data, self.regions, pointers)

    def _own_regions(self) -> list[Region]:
        listing = _output("nm", "--demangle", "--print-size", "--defined-only", self._path)
        symbols = [
            (int(offset, 16), int(size or "0", 16), kind, name)
            for offset, size, kind, name in re.findall(
                r"(?m)^(\w+) (?:(\w{2,}) )?(\w) (.*)$", listing
            )
        ]
        offsets = {name: offset for offset, _, _, name in symbols}
        self._base = self.entry - offsets["emu_entry"]
        regions = []
        for offset, size, kind, name in symbols:
            if size and kind in "bBdDuV" and not name.startswith(("completed", "__", "DW.")):
                shared = offset % build.SHARED_SPACING == 0
                label = f"{'shared ' * shared}`{name.rpartition('::')[2]}`"
                regions.append(
                    Region(label.encode(), self._base + offset, size, shared, True, True)
                )
        return [
            *regions,
            Region(b"a constant", self._base, offsets["_DYNAMIC"], False, False, False),
        ]

    def place_of(self, file: bytes | None, line: int, code: int) -> tuple[str, int] | None:
        """The innermost line that is the kernel's own, and not a header's."""
        if file or not self._traced:
            return (file.decode(), line) if file else None
        offset = code - 1 - self._base  # `code` is a return address
        frames = _output("addr2line", "--inlines", "--basenames", "-e", self._path, hex(offset))
        places = re.findall(r"(?m)^(.*):(\d+)", frames)
        own = ((name, int(number)) for name, number in places if self.text_of(name, int(number)))
        return next(own, ("?", 0))

    def text_of(self, file: str, line: int) -> str:
        return source_line(self._code, file, line)


def source_line(code: str, file: str, line: int) -> str:
    """A line of `code`, as its `#line` directives number it."""
    current, number = build.KERNEL_FILE, 1
    for text in code.split("\n"):
        if directive := re.match(r'#line (\d+) "(.*)"', text):
            number, current = int(directive[1]), directive[2]
        elif (current, number) == (file, line):
            return text.strip()
        else:
            number += 1
    return ""


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
