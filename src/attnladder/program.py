"""`Program`: one function of an MLIR module, ready to run on any rung."""

import html
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attnladder import hints, rungs
from attnladder.reference.core.errors import ArgumentTypeError, RefusalError
from attnladder.reference.core.formats import F64, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Function, Value
from attnladder.reference.ir.core.types import FLOATS
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import fused_op
from attnladder.reference.ir.inputs import binding
from attnladder.reference.ir.inputs.random_inputs import Dims, random_arguments
from attnladder.reference.ir.lifting.lift_attention import Lifted, lift_attention
from attnladder.reference.ir.lifting.swallowed import SwallowedRows
from attnladder.reference.ir.modules.module_printer import to_text
from attnladder.reference.ir.modules.reader import MAX_CHARACTERS, examples, read_function
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.passes.materialised import materialised
from attnladder.reference.ir.passes.pipeline import read_steps, run_steps

INTERPRETER = "interpreter"


class Traced(NamedTuple):
    """One value of a function, as `Program.trace` found it."""

    name: str
    op: str  # the name of the op that made it, or "argument"
    type: str
    array: Array


class Program:
    """Made by `load`, `parse` and `opt`. `docs/reference.md` lists what is public."""

    def __init__(self, function: Function, notes: Sequence[str] = ()) -> None:
        self.name = function.name
        self.function = function
        self.notes = tuple(notes)  # what the passes that made it left as it was, and why

    @cached_property
    def lifted(self) -> Lifted:
        return lift_attention(self.function)

    def __str__(self) -> str:
        return to_text(self.function)

    def _repr_html_(self) -> str:
        notes = "".join(f"// {note}\n" for note in self.notes)
        return f'<pre style="white-space: pre">{html.escape(notes + str(self))}</pre>'

    def __repr__(self) -> str:
        arguments = ", ".join(str(value.type) for value in self.function.body.arguments)
        results = ", ".join(str(value.type) for value in self.function.body.yielded)
        return f"<Program @{self.name}({arguments}) -> ({results})>"

    def random_inputs(self, seed: int = 0, dims: Dims = None) -> tuple[Array, ...]:
        """Arguments to try: normal floats, a small scale, masks, and lengths within the cache.

        Args:
            seed: The same seed gives the same arguments.
            dims: The sizes written `?`: one for each in order, or a dict from "arg0", "arg1", ...
                to theirs. One number, 20 by default, is for all, as nearly as the ops allow.
        """
        return tuple(random_arguments(self.function, self.lifted.function, seed, dims))

    def run(self, *args: Any, rung: str = "auto") -> tuple[Array, ...]:
        """The function's results, with its attention computed by `rung`.

        "interpreter" runs every op as it is written, and "exact" does so in float64. "auto" falls
        back to the interpreter for attention that cannot be lifted; a named rung raises.

        Warns with `RoundingWarning` of rows where the module's own types lose the scores, and the
        kernel's do not.
        """
        if rung not in ("auto", "exact", INTERPRETER):
            rungs.named(rung)
            if reason := self.why_not_lifted():
                raise RefusalError(
                    f"rung {rung!r} cannot take this program: {reason}. "
                    "These can: exact, interpreter"
                )
        arguments = binding.bind(self.function, args)
        if rung in ("exact", INTERPRETER):
            return self.run_partly_lifted(arguments, rung)
        swallowed = SwallowedRows(self.lifted.sites)
        results = self.run_partly_lifted(arguments, rung, swallowed.observe)
        swallowed.warn(stacklevel=2)
        return results

    def trace(self, *args: Any) -> list[Traced]:
        """Each argument, then each op's results, as the interpreter makes them.

        A loop, a call or a `linalg.generic` counts as one op.
        """
        arguments = binding.bind(self.function, args)
        traced = []

        def watch(value: Value, array: Array) -> Array:
            op = value.producer.name if value.producer else "argument"
            traced.append(Traced(value.name, op, str(value.type), array))
            return array

        arguments = list(map(watch, self.function.body.arguments, arguments))
        Interpreter(OPS, watch=watch).run(self.function, arguments)
        return traced

    def opt(self, *passes: str) -> "Program":
        """The program after these passes, such as "to-online" and "tile{block_kv=16}".

        A pass that does not apply changes nothing, and says why in the new program's `notes`.
        """
        if not all(isinstance(each, str) for each in passes):
            raise ArgumentTypeError("each pass is a str; for a list of them, write opt(*passes)")
        done = run_steps(self.function, read_steps(",".join(passes)))
        # Reading the text back verifies the new ops, and makes names and lines match `str`.
        function = read_function(to_text(done.function), "<after the passes>", self.name)
        return Program(function, done.notes)

    def materialised(self, dims: Dims = None) -> dict[str, int]:
        """The bytes of each tensor that is made between the arguments and the results, by name.

        This is a model (see `docs/passes.md`). `dims` is as for `random_inputs`.
        """
        return materialised(self.function, dims)

    def run_partly_lifted(
        self, arguments: list[Array], rung: str, observe: fused_op.Observer | None = None
    ) -> tuple[Array, ...]:
        """`run` on checked arguments, leaving to the interpreter whatever was not lifted."""
        if rung == "exact":
            results = self._run_in_float64(arguments)
        else:
            function = self.function if rung == INTERPRETER else self.lifted.function
            attend = partial(hints.attend, "online" if rung == INTERPRETER else rung)
            observed = replace(
                OPS[fused_op.ATTENTION], evaluate=partial(fused_op.evaluate, observe=observe)
            )
            results = Interpreter(OPS | {fused_op.ATTENTION: observed}, attend=attend).run(
                function, arguments
            )
        return tuple(_owned(result, arguments) for result in results)

    def why_not_lifted(self) -> str | None:
        if self.lifted.obstacles:
            return "; ".join(self.lifted.obstacles)
        return None if self.lifted.sites else f"@{self.name} has no softmax between two products"

    def _run_in_float64(self, arguments: list[Array]) -> tuple[Array, ...]:
        interpreter = Interpreter(OPS, unrounded=set(self.function.body.ops))
        results = interpreter.run(self.function, arguments)
        return tuple(numerics.cast(x, F64) if x.dtype in FLOATS else x for x in results)


def _owned(result: Array, arguments: list[Array]) -> Array:
    """An array that the caller may write to without changing an argument or a constant."""
    result = numerics.contiguous(result)
    shared = not result.flags.writeable or any(np.may_share_memory(result, x) for x in arguments)
    return result.copy() if shared else result


def parse(text: str, *, func: str | None = None) -> Program:
    """Read MLIR text. `func` names the function; the default is the first with attention."""
    if not isinstance(text, str):
        raise ArgumentTypeError(
            f"parse takes a str, not {type(text).__name__}; `load` takes a path"
        )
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
