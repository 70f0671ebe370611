"""Places in the source text, and what can be wrong with IR."""

from dataclasses import dataclass

from attnladder.reference.core.errors import AttnladderError


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class IRError(AttnladderError, ValueError):
    """IR that cannot be read or run. `line` and `column` count from 1."""

    def __init__(self, location: Location, reason: str) -> None:
        super().__init__(location, reason)
        self.file, self.line, self.column = location.file, location.line, location.column
        self.reason = reason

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


class RoundingWarning(UserWarning):
    """In some rows, a module's own rounding makes it differ from the kernel that stands for it."""
