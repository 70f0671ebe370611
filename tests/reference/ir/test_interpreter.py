"""The bare interpreter runs the example that it is written for, as the full one does."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.interpreter import MEANINGS, interpret

PROGRAM = al.load("prefix_cache")


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_the_full_interpreter(seed):
    arguments = PROGRAM.random_inputs(seed)
    (out,) = interpret(PROGRAM.function, arguments)
    (expected,) = PROGRAM.run(*arguments, rung="interpreter")
    np.testing.assert_allclose(out, expected, rtol=2**-10, atol=2**-10, strict=True)


def test_it_knows_no_op_that_the_example_lacks():
    assert set(MEANINGS) == {op.name for op in PROGRAM.function.body.ops[:-1]}
