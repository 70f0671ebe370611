"""Places in the source text, and what can be wrong with IR."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from attnladder.reference.core.errors import AttnladderError

MOST_LISTED = 100


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int
    origin: str = field(default="", compare=False)  # the op there, if simpler ones replaced it

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class IRError(AttnladderError, ValueError):
    """IR that cannot be read or run. `line` and `column` count from 1."""

    def __init__(self, location: Location, reason: str) -> None:
        super().__init__(location, reason)
        self.file, self.line, self.column = location.file, location.line, location.column
        self.location, self.reason = location, reason

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.reason}"


class Invalid(AttnladderError, ValueError):
    """An op, or what it was given, makes no sense. The parser or the interpreter adds its place.

    They pass on any error that is not ours, such as NumPy's own `ValueError`, since that is a bug.
    """


class Unsupported(AttnladderError, ValueError):
    """Valid IR that we cannot run. It is an error only where a function's results need it."""


class UnsupportedIR(IRError):
    """`Unsupported`, once its place is known. Users only ever see a plain `IRError`."""


class UnknownOp(UnsupportedIR):
    """Its reason ends with the op's name."""


def counted(found: Sequence[tuple[int, str]]) -> str:
    """The rest of a message, if it is about one of several unsupported ops: a list of them all.

    `found` has the line and the name of each.
    """
    if len(found) < 2:
        return ""
    counts, first_lines = (
        Counter(name for _, name in found),
        {name: n for n, name in sorted(found)[::-1]},
    )
    lines = [
        f"  {name}: "
        + (f"{count} times, first at" if count > 1 else "at")
        + f" line {first_lines[name]}"
        for name, count in counts.most_common(MOST_LISTED)
    ]
    more = [f"  and {len(counts) - MOST_LISTED} other kinds"] * (len(counts) > MOST_LISTED)
    return "\n".join([f"\nIn all, {len(found)} ops are not supported:", *lines, *more])


class RoundingWarning(UserWarning):
    """In some rows, a module's own rounding makes it differ from the kernel that stands for it."""
