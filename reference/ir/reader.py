"""From a module's text to the one function that is to be run."""

from importlib import resources

from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import OPS, SOURCE_OPS
from attnladder.reference.ir.errors import IRError, Location
from attnladder.reference.ir.ssa import Function
from attnladder.reference.ir.syntax.parser import Parser

MAX_CHARACTERS = 64 << 20
_SIGNS_OF_ATTENTION = (Role.ATTENTION, Role.SOFTMAX, Role.EXP)


def read_function(text: str, file: str, name: str | None = None) -> Function:
    """The function called `name`, or else the first that holds attention."""
    start = Location(file, 1, 1)
    if len(text) > MAX_CHARACTERS:
        raise IRError(start, f"the text is longer than the limit of {MAX_CHARACTERS >> 20} MiB")
    functions = Parser(text, file, SOURCE_OPS).functions()
    if not functions:
        raise IRError(start, "there is no function with a body here")
    if name is None:
        candidates = [
            *filter(_holds_attention, functions),
            *(function for function in functions if function.unreadable),
            *functions,
        ]
    else:
        candidates = [function for function in functions if function.name == name.lstrip("@")]
        if not candidates:
            names = ", ".join(dict.fromkeys(function.name for function in functions))
            raise ValueError(f"{file} has no function {name!r}; it has: {names}")
    function = candidates[0]
    if function.unreadable:
        raise function.unreadable
    for argument in function.body.arguments:
        try:
            _ = argument.type.dtype
        except ValueError as error:
            raise IRError(function.location, f"argument {argument.name}: {error}") from None
    return function


def _holds_attention(function: Function) -> bool:
    return any(OPS[op.name].role in _SIGNS_OF_ATTENTION for op in function.body.ops)


def examples() -> dict[str, str]:
    """The text of each module that ships with the package, by name."""
    files = resources.files("attnladder.reference.ir").joinpath("examples").iterdir()
    return {
        file.name.removesuffix(".mlir"): file.read_text(encoding="utf-8")
        for file in sorted(files, key=lambda file: file.name)
        if file.name.endswith(".mlir")
    }
