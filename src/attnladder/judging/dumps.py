"""Reading what `--mlir-print-ir-after-all` prints, one pass at a time."""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from attnladder.reference.ir.modules.reader import MAX_CHARACTERS

_BANNER = re.compile(rb"// (?:-----//|\*\*\*) IR Dump (Before|After) ([\w:<>-]{1,200})( Failed)?")
# MLIR indents a function's closing brace as it does its first line.
_FUNCTION = re.compile(
    r"^(?P<indent> *+)(?:func|util)\.func (?:public )?@(?P<name>[\w$.]++)\(.*\{$", re.MULTILINE
)
_GENERIC_FUNCTION = re.compile(
    r'^(?P<indent> *+)"(?:func|util)\.func"\(\)(?!.*"private").*sym_name = "(?P<name>[\w$.]++)"',
    re.MULTILINE,
)
_PIECE = 1 << 20  # a line of weights may be longer than all the memory there is


class Snapshot(NamedTuple):
    """The IR after one pass."""

    number: int  # counted from 1
    name: str  # of the pass
    line: int  # of its banner
    text: str
    is_whole: bool  # false if it is over the limit, and `text` only its start
    has_failed: bool  # the compiler says so


def snapshots(stream: BinaryIO) -> Iterator[Snapshot]:
    """Only one is in memory at a time. What is printed before a pass is passed over.

    But the IR before the very first pass counts, under the name "the input".
    """
    pieces: list[bytes] = []
    number = line = size = 0
    current: tuple[str, int] | None = None
    starts_a_line, has_failed = True, False

    def finished() -> Iterator[Snapshot]:
        if current:
            text = b"".join(pieces).decode(errors="replace").replace("\r\n", "\n")
            yield Snapshot(number, *current, text, size <= MAX_CHARACTERS, has_failed)

    while piece := stream.readline(_PIECE):
        line += starts_a_line
        if banner := starts_a_line and _BANNER.search(piece, 0, 400):
            yield from finished()
            pieces, size, current, has_failed = [], 0, None, bool(banner[3])
            if banner[1] == b"After":
                number, current = number + 1, (banner[2].decode().rstrip(":"), line)
            elif not number:
                current = "the input", line
        elif current and (size := size + len(piece)) <= MAX_CHARACTERS:
            pieces.append(piece)
        starts_a_line = piece.endswith(b"\n")
    yield from finished()


def functions(text: str) -> Iterator[tuple[str, str]]:
    """The name of each public function, and its text without the indentation that it had."""
    for pattern in _FUNCTION, _GENERIC_FUNCTION:
        at = 0
        while start := pattern.search(text, at):
            indent = f"\n{start['indent']}"
            end = text.find(indent + "}", start.end())
            at = text.find("\n", end + 1) if end >= 0 else -1
            at = len(text) if at < 0 else at
            yield start["name"], text[start.start() : at].lstrip().replace(indent, "\n")
