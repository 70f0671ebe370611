"""A call that is checked once for its signature must never answer for another call."""

import weakref

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.problem import Problem


def operands(seed, batch=2):
    return np.random.default_rng(seed).standard_normal((3, batch, 2, 4, 8), np.float32)


def test_the_second_call_is_not_checked_again_but_reads_its_own_arrays(monkeypatch):
    al.attention(*operands(0), causal=True, layout="bshd")
    q, k, v = operands(1)
    with monkeypatch.context() as patch:
        patch.setattr(Problem, "__init__", None)
        out = al.attention(q, k[:, ::-1], v, causal=True, layout="bshd")
    al.assert_attention_close(out, q, k[:, ::-1], v, causal=True, layout="bshd")


def test_tables_that_change_in_place_are_checked_again():
    q, k, v = operands(0)
    paged = {"page_table": np.array([[0], [1]]), "kv_len": np.array([4, 4])}
    al.attention(q, k, v, **paged)
    paged["page_table"][:], paged["kv_len"][0] = [[1], [0]], 2
    al.assert_attention_close(al.attention(q, k, v, **paged), q, k, v, **paged)
    paged["page_table"][1] = 2
    with pytest.raises(al.ArgumentError, match=r"page_table\[1, 0\] is 2"):
        al.attention(q, k, v, **paged)


@pytest.mark.parametrize(
    ("name", "shape"), [("bias", (4, 4)), ("sinks", (2,)), ("alibi", (2,)), ("k_descale", (2, 2))]
)
def test_an_earlier_calls_array_is_not_read(name, shape):
    q, k, v = operands(0)
    earlier = np.random.default_rng(1).uniform(0.5, 2, shape)
    later = earlier.copy()
    expected = al.attention(q, k, v, **{name: earlier})
    earlier *= 3
    assert np.array_equal(al.attention(q, k, v, **{name: later}), expected)


def test_equal_values_of_other_types_are_not_taken_for_each_other():
    al.attention(*operands(0), kv_len=1, window=(1, 1), past_len=0)
    for wrong in {"kv_len": 1.0, "window": (1, 1)}, {"kv_len": 1, "window": (1.0, 1)}:
        with pytest.raises(al.ArgumentTypeError):
            al.attention(*operands(0), **wrong, past_len=0)


def test_no_operand_is_kept_alive():
    arrays = operands(0, batch=5)
    al.attention(*arrays)
    alive = weakref.ref(arrays)
    del arrays
    assert alive() is None
