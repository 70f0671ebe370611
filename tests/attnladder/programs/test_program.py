"""A program's arguments and results."""

import numpy as np
import pytest

import attnladder as al
from support.modules import Module


def identity(shape, element, strides=None):
    module = Module()
    return al.parse(module.text(module.arg(shape, element, strides)))


def test_a_flat_buffer_is_read_through_the_strides():
    program = identity((2, 3), "bf16", (1, 4))
    for length in 10, 12:  # the least that the strides reach, and the whole rectangle
        assert program.run(np.arange(length))[0].tolist() == [[0, 4, 8], [1, 5, 9]]
    with pytest.raises(ValueError, match="must be 2x3, or a flat buffer of at least 10 elements"):
        program.run(np.arange(9))


def test_random_inputs_repeat_along_a_stride_of_zero():
    (drawn,) = identity((4, 3), "f16", (0, 1)).random_inputs()
    assert (drawn == drawn[0]).all()
    assert len(set(drawn[0])) == 3


def test_random_inputs_follow_the_seed_and_keep_lengths_within_the_cache():
    program = al.load("prefix_cache")
    np.testing.assert_array_equal(program.random_inputs(3)[0], program.random_inputs(seed=3)[0])
    past = {program.random_inputs(seed)[3].item() for seed in range(60)}
    assert past == set(range(9, 19))  # 6 queries and 24 keys


@pytest.mark.parametrize("dims", [[2, 7, 7], {"arg0": 2, "arg1": [7], "arg2": 7}])
def test_dims(dims):
    q, k, v = al.load("fp8_cache").random_inputs(dims=dims)
    assert (q.shape[2], k.shape[1], v.shape[1]) == (2, 7, 7)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([1, 2], "gives 2 sizes, but the function has 3"),
        (-1, "cannot be negative"),
        ({"q": 1}, "dims names q"),
        (10**12, "arg0 is too large for memory"),
    ],
)
def test_bad_dims(dims, message):
    with pytest.raises(ValueError, match=message):
        al.load("fp8_cache").random_inputs(dims=dims)


@pytest.mark.parametrize("rung", ["exact", "interpreter", "cpu"])
def test_empty_and_mismatched_dynamic_sizes(rung):
    program = al.load("fp8_cache")
    assert program.run(*program.random_inputs(dims=0), rung=rung)[0].shape == (3, 8, 0, 64)
    assert not program.run(*program.random_inputs(dims=[2, 0, 0]), rung=rung)[0].any()
    with pytest.raises(al.IRError, match="has size 6"):
        program.run(*program.random_inputs(dims=[2, 5, 6]), rung=rung)


@pytest.mark.parametrize("rung", ["exact", "interpreter", "cpu"])
def test_an_output_of_the_wrong_size_is_refused_on_every_rung(rung):
    text = al.reference.ir.modules.reader.examples()["fp8_cache"].replace(
        "empty(%queries)", "empty(%keys)"
    )
    program = al.parse(text)
    with pytest.raises(al.IRError, match=r"loop (d2|m)"):
        program.run(*program.random_inputs(dims=[2, 5, 5]), rung=rung)


@pytest.mark.parametrize(
    ("element", "given", "error", "message"),
    [
        ("f8E4M3FN", [1, 500], ValueError, "arg0 holds 500, which does not fit f8E4M3FN"),
        ("f16", [1, 1e6], ValueError, "arg0 holds 1000000.0"),
        ("si32", [1, 1.5], ValueError, "arg0 holds 1.5, which does not fit si32"),
        ("si8", [1, 200], ValueError, "arg0 holds 200"),
        ("f32", ["a", "b"], TypeError, "does not hold real numbers"),
        ("f32", np.zeros(2, "V2"), TypeError, "save bf16 and FP8 as float32"),
        ("f32", [[1, 2]], ValueError, "arg0 has shape 1x2, but must be 2"),
    ],
)
def test_bad_arguments(element, given, error, message):
    with pytest.raises(error, match=message):
        identity((2,), element).run(given)


def test_the_count_of_arguments():
    with pytest.raises(TypeError, match="takes 1 arguments but got 0"):
        identity((2,), "f32").run()


def test_a_result_never_aliases_an_argument():
    given = np.float32([1, -np.inf])
    (result,) = identity((2,), "f32").run(given)
    result[:] = 0
    assert given.tolist() == [1, -np.inf]


def test_a_softmax_in_f32_is_held_to_f32_though_its_logits_are_f16():
    precision = al.load("prefix_cache").lifted.sites[0].precision
    assert (precision.logits, precision.softmax, precision.probs) == ("f2", "f4", "f2")
