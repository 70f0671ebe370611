"""The full interpreter. Read `../interpreter.py` first, which is the same loop with nothing added.

This one adds four things. It checks each result against its declared type, and gives an error the
op's place in the text. It frees each array after its last use. It can leave results unrounded, in
float64, which is how `exact` runs a module. And it runs regions: one that is written for scalars,
as that of `linalg.generic` is, runs once on whole arrays, with an axis for each loop around it.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.core.types import FLOATS, Type, shape_text
from attnladder.reference.ir.errors import Invalid, IRError
from attnladder.reference.ir.ops.definition import MOVES_DATA, OpDefinition, Role
from attnladder.reference.online import online
from attnladder.reference.problem import Problem, Result

Watch = Callable[[Value, Array], Array]


def _unwatched(value: Value, array: Array) -> Array:
    return array


class Interpreter:
    """Runs a function. Every value is a NumPy array, and a scalar has no axes.

    Only in a region that is written for scalars does a scalar have axes: one for each loop.

    Args:
        ops: The table from an op's name to its definition.
        unrounded: The ops whose float results stay in float64, whatever their types say.
        rounded_anyway: Ops in the regions of those that round all the same.
        attend: The rung that runs the fused attention op.
        watch: Sees each value of the function as it is made, and returns the array to go on with.
    """

    def __init__(
        self,
        ops: Mapping[str, OpDefinition],
        *,
        unrounded: Container[Op] = (),
        rounded_anyway: Container[Op] = (),
        attend: Callable[[Problem], Result] = online,
        watch: Watch = _unwatched,
    ) -> None:
        self.ops, self.unrounded, self.attend, self.watch = ops, unrounded, attend, watch
        self.rounded_anyway = rounded_anyway
        self.values: dict[Value, Array] = {}
        self.shown: list[Array] = []  # the tensors that were printed or checked
        self.globals: dict[object, Array] = {}  # those that were stored to
        self.in_float64 = False  # whether the current op is one of `unrounded`, or inside one
        self.loops: Sequence[range] = ()  # the loops around the current scalar region
        self.active: Array = np.asarray(True)  # the points of those that took the current branch

    def run(self, function: Function, arguments: Sequence[Array]) -> tuple[Array, ...]:
        """The function's results or, if it has none, the tensors that it prints or checks."""
        self.values, self.shown, self.globals = {}, [], {}
        with np.errstate(all="ignore"):  # overflow and NaN are results like any other
            return tuple(self.run_block(function.body, arguments, self.watch) or self.shown)

    def run_block(
        self, block: Block, arguments: Sequence[Array], watch: Watch = _unwatched
    ) -> list[Array]:
        """What the block yields. Each of its values is freed after the last op that reads it."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        own = {*block.arguments, *(value for op in block.ops for value in op.results)}
        last_reader = {value: op for op in block.ops for value in op.values_read() if value in own}
        outer = self.in_float64
        for op in block.ops[:-1]:
            self.in_float64 = (outer or op in self.unrounded) and op not in self.rounded_anyway
            self._step(op)
            for value in op.results:
                self.values[value] = watch(value, self.values[value])
            for value in op.values_read():
                if last_reader.get(value) is op:
                    self.values.pop(value, None)
        self.in_float64 = outer
        yielded = [self.values[value] for value in block.yielded]
        for value in own:
            self.values.pop(value, None)
        return yielded

    def run_op(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        """The results of one op, apart from its function."""
        self.values.update(zip(op.operands, operands, strict=True))
        self._step(op)
        return [self.values[value] for value in op.results]

    def run_region(
        self, region: Block, arguments: Sequence[Array], loops: Sequence[range]
    ) -> list[Array]:
        """Run a region written for scalars once, on arrays that hold every point of its loops."""
        outer, self.loops = self.loops, loops
        with self.only_where(np.asarray(all(loops))):
            yielded = self.run_block(region, arguments)
        self.loops = outer
        return yielded

    @contextmanager
    def only_where(self, taken: Array) -> Iterator[None]:
        """Run a branch that only some points take.

        NumPy computes it at every point. But a division by zero or a bad index is an error only
        where the branch is `taken`, and `first_fault` looks only there.
        """
        outer, self.active = self.active, self.active & taken
        yield
        self.active = outer

    def first_fault(self, faulty: Array, values: Array) -> int | None:
        """The element of `values` at the first active point that is `faulty`, for a message."""
        faulty, values = np.broadcast_arrays(faulty & self.active, values)
        return int(values.flat[faulty.argmax()]) if faulty.any() else None

    def _step(self, op: Op) -> None:
        definition = self.ops[op.name]
        try:
            made = definition.evaluate(self, op, *(self.values[value] for value in op.operands))
            arrays = made if isinstance(made, list) else [made]
            for value, array in zip(op.results, map(np.asarray, arrays), strict=True):
                self._check_shape(op, value.type, array)
                # An op that computes nothing needs no rounding, and so its result stays a view.
                computes = definition.role not in (Role.CONSTANT, *MOVES_DATA)
                needs_rounding = computes and not definition.any_type
                self.values[value] = self.rounded(array, value.type) if needs_rounding else array
        except IRError:
            raise
        except AttnladderError as error:
            raise op.error(str(error)) from None

    def _check_shape(self, op: Op, type: Type, array: Array) -> None:
        if self.loops and type.shape and op.operands:
            raise Invalid(f"it makes a {type} in a region that must work on scalars")
        one_a_point = self.loops and not type.shape  # a tensor without axes counts as a scalar
        if type.is_tensor and not one_a_point and not type.admits(array.shape):
            raise Invalid(f"it made a {shape_text(array.shape)}, not a {type}")

    def rounded(self, array: Array, type: Type) -> Array:
        """The array as a value of this type holds it. In float64, floats are not rounded."""
        if self.in_float64 and not type.is_integer:
            return numerics.cast(array, F64 if type.is_float else np.dtype(np.complex128))
        return numerics.cast(array, type.dtype)

    def widened(self, array: Array) -> Array:
        """The array in the type to compute in. As in hardware, that is at least f32, or a byte."""
        if array.dtype in FLOATS:
            return numerics.cast(array, F64 if self.in_float64 or array.dtype == F64 else F32)
        return array if array.dtype.kind in "biuc" else numerics.cast(array, np.dtype(np.int8))


def pointwise(function: Callable[..., object]) -> Callable[..., Array]:
    """The `evaluate` of an op that applies a NumPy function to each element."""

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
        return numerics.elementwise(function, *map(interpreter.widened, arrays))

    return evaluate


def unchanged(interpreter: Interpreter, op: Op, array: Array) -> Array:
    """The `evaluate` of a cast: the rounding that follows every op does the work."""
    return array
