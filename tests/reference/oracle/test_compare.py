import numpy as np
import pytest

from attnladder.reference.oracle.compare import compare


def test_the_worst_element_is_the_furthest_beyond_its_own_bound():
    actual, bound = np.array([[5.0, 0.3], [0.2, 0.0]]), np.array([[10, 0.2], [0.05, 0]])
    comparison = compare(actual, np.zeros((2, 2)), bound)
    assert (comparison.index, comparison.failures, comparison.max_error) == ((1, 0), 2, 5)
    assert comparison.explain("out") == (
        "out[1, 0] is 0.2, expected 0: off by 0.2, 4 times its bound of 0.05 "
        "(2 of 4 elements are out of bounds)"
    )


@pytest.mark.parametrize(
    ("actual", "expected", "bound", "ok"),
    [
        (np.nan, 0, np.inf, False),
        (np.nan, np.nan, 1, False),
        (0, np.nan, 1, False),
        (1, 0, np.nan, False),
        (np.inf, 0, np.inf, False),
        (np.inf, -np.inf, 1, False),
        (-np.inf, -np.inf, 0, True),
        (1, 0, 1, True),
        (1e-300, 0, 0, False),
    ],
)
def test_edge_values(actual, expected, bound, ok):
    assert compare(*(np.array([x], float) for x in (actual, expected, bound))).ok == ok


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match="cannot compare shape"):
        compare(np.zeros(1), np.zeros(3), np.ones(3))
