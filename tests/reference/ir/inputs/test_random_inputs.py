"""Random arguments fit the function: its dynamic sizes agree, and its indices are in range."""

import numpy as np
import pytest

import attnladder as al
from support.snippets import function

ROW, MATRIX = "tensor<?xf32>", "tensor<?x?xf32>"


def drawn(body, y, dims=None, **types):
    program = al.parse(function(body, y, **types), func="f")
    arguments = program.random_inputs(dims=dims)
    program.run(*arguments, rung="interpreter")
    return arguments


def sizes(*args, **options):
    return [array.shape or array.item() for array in drawn(*args, **options)]


def test_sizes_follow_static_ones_and_those_that_are_given():
    body = "%y = linalg.matmul ins(%a, %b : A, B) outs(%c : C) -> Y"
    types = {"y": MATRIX, "a": MATRIX, "b": "tensor<5x?xf32>", "c": MATRIX}
    assert sizes(body, **types) == [(20, 5), (5, 20), (20, 20)]
    assert sizes(body, dims=3, **types) == [(3, 5), (5, 3), (3, 3)]
    assert sizes(body, dims={"arg2": [2, 7]}, **types) == [(2, 5), (5, 7), (2, 7)]
    with pytest.raises(al.IRError, match="loop d2 runs over both"):
        sizes(body, dims={"arg0": [2, 7]}, **types)


@pytest.mark.parametrize(
    ("body", "types", "expected"),
    [
        (
            "%flat = tensor.collapse_shape %b [[0, 1]] : B into A\n%y = arith.addf %a, %flat : A",
            {"a": ROW, "b": "tensor<?x16xf32>"},
            [(320,), (20, 16)],
        ),
        (
            "%both = tensor.concat dim(0) %b, %b : (B, B) -> A\n%y = arith.addf %a, %both : A",
            {"a": ROW, "b": ROW},
            [(40,), (20,)],
        ),
        (
            "%s = tensor.expand_shape %a [[0, 1]] : A into tensor<?x32xf32>\n"
            "%y = tensor.collapse_shape %s [[0, 1]] : tensor<?x32xf32> into Y",
            {"a": ROW},
            [(32,)],
        ),
        (
            "%y = tensor.extract_slice %a[%b] [%b] [2] : A to Y",
            {"a": ROW, "b": "index"},
            [(59,), 20],
        ),
        (
            "%n = util.assume.int %b<umin = 64, udiv = 48> : index\n"
            "%y = flow.tensor.tie_shape %a : A{%n}",
            {"a": ROW, "b": "index"},
            [(96,), 96],
        ),
        (
            "%n = arith.index_cast %b : B to index\n%e = tensor.empty(%n) : A\n"
            "%y = arith.addf %a, %e : A",
            {"a": ROW, "b": "i64"},
            [(20,), 20],
        ),
        (
            "func.func private @g(%x: A) -> A {\n%s = tensor.cast %x : A to tensor<3xf32>\n"
            "return %x : A}\n// inside\n%y = call @g(%a) : (A) -> A",
            {"a": ROW},
            [(3,)],
        ),
    ],
    ids=["collapse", "concat", "expand", "slice", "assume", "integer size", "call"],
)
def test_sizes_that_are_computed_from_each_other(body, types, expected):
    assert sizes(body, ROW, **types) == expected


def test_a_tiled_program_still_ties_its_keys_to_its_values():
    tiled = al.load("fp8_cache").opt("to-online", "tile{block_kv=16}")
    assert 33 in tiled.random_inputs(dims={"arg1": 33})[2].shape


def test_a_page_table_reaches_every_page_and_no_further():
    body = """%two = arith.constant dense<2> : B
      %one = arith.constant dense<1> : B
      %even = arith.muli %b, %two : B
      %odd = arith.addi %even, %one : B
      %y = iree_linalg_ext.gather dimension_map = [0] ins(%a, %odd : A, B) outs(%c : C) -> Y"""
    pool, table, out = drawn(body, MATRIX, 7, a="tensor<?x3xf32>", b="tensor<99xi64>", c=MATRIX)
    assert (pool.shape, out.shape, set(table)) == ((7, 3), (99, 3), {0, 1, 2})


def test_indices_that_a_region_looks_up():
    body = """%y = linalg.map ins(%b : B) outs(%c : C) (%i: i8) {
        %index = arith.index_cast %i : i8 to index
        %x = tensor.extract %a[%index] : A
        linalg.yield %x : f32
      }"""
    _, indices, _ = drawn(body, ROW, a="tensor<3xf32>", b="tensor<?xi8>", c=ROW)
    assert np.unique(indices).tolist() == [0, 1, 2]
