"""The interpreter: look each op up in a table, call its NumPy function, round to its type."""

from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from attnladder.reference.formats import F32, F64, FORMATS, Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import OpDefinition, Role
from attnladder.reference.ir.errors import IRError
from attnladder.reference.ir.ssa import Block, Function, Op, Value
from attnladder.reference.ir.types import Type, fits, shape_text
from attnladder.reference.online import online
from attnladder.reference.problem import Problem, Result

_MOVES_DATA_ONLY = (Role.CONSTANT, Role.RESHAPE, Role.TRANSPOSE, Role.VIEW)


class Interpreter:
    """Runs a function. Every value is a NumPy array, and a scalar has no axes.

    Args:
        ops: The table from an op's name to its definition.
        unrounded: The ops whose float results stay in float64, whatever their types say.
        attend: The rung that runs the fused attention op.
        watch: Sees each value of the function as it is made, and returns the array to go on with.
    """

    def __init__(
        self,
        ops: Mapping[str, OpDefinition],
        *,
        unrounded: Container[Op] = (),
        attend: Callable[[Problem], Result] = online,
        watch: Callable[[Value, Array], Array] = lambda value, array: array,
    ) -> None:
        self.ops, self.unrounded, self.attend, self.watch = ops, unrounded, attend, watch
        self.values: dict[Value, Array] = {}
        self.in_float64 = False  # whether the op in hand is one of `unrounded`
        self.loop_sizes: Sequence[int] = ()  # of the op whose region is running

    def run(self, function: Function, arguments: Sequence[Array]) -> tuple[Array, ...]:
        body = function.body
        self.values = dict(zip(body.arguments, arguments, strict=True))
        last_reader = {value: op for op in body.ops for value in op.values_read()}
        with np.errstate(all="ignore"):  # overflow and NaN are results like any other
            for op in body.ops[:-1]:
                self.in_float64 = op in self.unrounded
                self._step(op)
                for value in op.results:
                    self.values[value] = self.watch(value, self.values[value])
                for value in op.values_read():
                    if last_reader[value] is op:
                        self.values.pop(value, None)
        return tuple(self.values[value] for value in body.yielded)

    def run_region(
        self, region: Block, arguments: Sequence[Array], loop_sizes: Sequence[int]
    ) -> list[Array]:
        """Run a region written for scalars once, on arrays that hold every point of its loops."""
        outer_sizes, self.loop_sizes = self.loop_sizes, loop_sizes
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops[:-1]:
            self._step(op)
        self.loop_sizes = outer_sizes
        return [self.values[value] for value in region.yielded]

    def _step(self, op: Op) -> None:
        definition = self.ops[op.name]
        try:
            made = definition.evaluate(self, op, *(self.values[value] for value in op.operands))
            arrays = made if isinstance(made, list) else [made]
            for value, array in zip(op.results, map(np.asarray, arrays), strict=True):
                if value.type.is_tensor and not fits(value.type.shape, array.shape):
                    raise ValueError(f"it made a {shape_text(array.shape)}, not a {value.type}")
                moved = definition.role in _MOVES_DATA_ONLY
                self.values[value] = array if moved else self.rounded(array, value.type)
        except IRError:
            raise
        except ValueError as error:
            raise op.error(str(error)) from None

    def rounded(self, array: Array, type: Type) -> Array:
        return numerics.cast(array, F64 if self.in_float64 and type.is_float else type.dtype)

    def widened(self, array: Array) -> Array:
        """A float array in the type that arithmetic is done in: f32 at least, as hardware does."""
        if array.dtype not in FORMATS or array.dtype == F64:
            return array
        return numerics.cast(array, F64 if self.in_float64 else F32)


def pointwise(function: Callable[..., object]) -> Callable[..., Array]:
    """The `evaluate` of an op that applies a NumPy function to each element."""

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
        return numerics.elementwise(function, *map(interpreter.widened, arrays))

    return evaluate


def unchanged(interpreter: Interpreter, op: Op, array: Array) -> Array:
    """The `evaluate` of a cast: the rounding that follows every op does the work."""
    return array
