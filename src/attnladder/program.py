"""`Program`: one function of an MLIR module, ready to run on any rung."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from attnladder import rungs
from attnladder.reference.formats import F64, Array
from attnladder.reference.ir import inputs, numerics
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.interpreter import Interpreter
from attnladder.reference.ir.passes.lift_attention import lift_attention
from attnladder.reference.ir.reader import MAX_CHARACTERS, examples, read_function
from attnladder.reference.ir.ssa import Function
from attnladder.reference.problem import Problem, Result

INTERPRETER = "interpreter"


class Program:
    """Made by `load` and `parse`. Only `name`, `random_inputs` and `run` are public."""

    def __init__(self, function: Function) -> None:
        self.name = function.name
        self.function = function
        self.lifted = lift_attention(function)

    def __repr__(self) -> str:
        arguments = ", ".join(str(value.type) for value in self.function.body.arguments)
        results = ", ".join(str(value.type) for value in self.function.body.yielded)
        return f"<Program @{self.name}({arguments}) -> ({results})>"

    def random_inputs(self, seed: int = 0, dims: inputs.Dims = None) -> tuple[Array, ...]:
        """Arguments to try: normal floats, a small scale, masks, and lengths within the cache.

        Args:
            seed: The same seed gives the same arguments.
            dims: The sizes written `?`: one for all, one for each in order, or a dict from
                "arg0", "arg1", ... to either. The default is 20.
        """
        return tuple(inputs.random_arguments(self.lifted.function, seed, dims))

    def run(self, *args: Any, rung: str = "auto") -> tuple[Array, ...]:
        """The function's results, with its attention computed by `rung`.

        "interpreter" runs every op as it is written, and "exact" does so in float64. "auto" falls
        back to the interpreter for attention that cannot be lifted; a named rung raises.
        """
        if rung not in ("auto", "exact", INTERPRETER):
            rungs.named(rung)
            if reason := self.why_not_lifted():
                raise ValueError(
                    f"rung {rung!r} cannot take this program: {reason}. "
                    "These can: exact, interpreter"
                )
        return self.run_partly_lifted(inputs.bind(self.function, args), rung)

    def run_partly_lifted(self, arguments: list[Array], rung: str) -> tuple[Array, ...]:
        """`run` on checked arguments, leaving to the interpreter whatever was not lifted."""

        def attend(problem: Problem) -> Result:
            return rungs.choose(rung, problem).run(problem)

        if rung == "exact":
            results = self._run_in_float64(arguments)
        else:
            function = self.function if rung == INTERPRETER else self.lifted.function
            results = Interpreter(OPS, attend=attend).run(function, arguments)
        return tuple(_owned(result, arguments) for result in results)

    def why_not_lifted(self) -> str | None:
        if self.lifted.obstacles:
            return "; ".join(self.lifted.obstacles)
        return None if self.lifted.sites else f"@{self.name} has no softmax between two products"

    def _run_in_float64(self, arguments: list[Array]) -> tuple[Array, ...]:
        body = self.function.body
        results = Interpreter(OPS, unrounded=set(body.ops)).run(self.function, arguments)
        return tuple(
            numerics.cast(result, F64) if value.type.is_float else result
            for result, value in zip(results, body.yielded, strict=True)
        )


def _owned(result: Array, arguments: list[Array]) -> Array:
    """An array that the caller may write to without changing an argument or a constant."""
    result = numerics.contiguous(result)
    shared = not result.flags.writeable or any(np.may_share_memory(result, x) for x in arguments)
    return result.copy() if shared else result


def parse(text: str, *, func: str | None = None) -> Program:
    """Read MLIR text. `func` names the function; the default is the first with attention."""
    if not isinstance(text, str):
        raise TypeError(f"parse takes a str, not {type(text).__name__}; `load` takes a path")
    return Program(read_function(text, "<text>", func))


def load(path: str | os.PathLike[str], *, func: str | None = None) -> Program:
    """Read an MLIR file or, where there is no such file, the shipped example of that name."""
    name = os.fspath(path)
    if not Path(name).exists() or Path(name).is_dir():
        shipped = examples()
        if name in shipped:
            return Program(read_function(shipped[name], name, func))
        raise FileNotFoundError(f"{name} is not a file, nor an example: {', '.join(shipped)}")
    with open(name, "rb") as file:
        return from_bytes(file.read(MAX_CHARACTERS + 1), name, func)


def from_bytes(data: bytes, file: str, func: str | None) -> Program:
    # What is not UTF-8 is harmless in a comment, and anywhere else the lexer gives its place.
    return Program(read_function(data.decode("utf-8", errors="replace"), file, func))
