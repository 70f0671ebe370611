"""Places in the source text, and the error that names one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class IRError(ValueError):
    """IR that cannot be read or run. `line` and `column` count from 1."""

    def __init__(self, location: Location, reason: str) -> None:
        super().__init__(location, reason)
        self.file, self.line, self.column = location.file, location.line, location.column
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.reason}"


class Unsupported(ValueError):
    """Valid IR that we cannot run. It is an error only where a function's results need it."""


class UnsupportedIR(IRError):
    """`Unsupported`, once its place is known. Users only ever see a plain `IRError`."""


class UnknownOp(UnsupportedIR):
    """Its reason ends with the op's name."""


class RoundingWarning(UserWarning):
    """In some rows, a module's own rounding makes it differ from the kernel that stands for it."""
