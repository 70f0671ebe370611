"""`linalg.generic` and `scf`: every way in which a region can run."""

import tracemalloc

import numpy as np
import pytest

import attnladder as al
from support.single_op import f32, i32
from support.snippets import M, V, check, function, generic, updated, whole_numbers

ZERO_AND_ONE = "%c0 = arith.constant 0 : index\n%c1 = arith.constant 1 : index\n"
MULTIPLY_ADD = "%p = arith.mulf %xa, %xb : f32\n%r = arith.addf %p, %xo : f32"


@pytest.mark.parametrize("seed", range(40))
def test_a_generic_with_any_projections_is_an_einsum(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("ijkl", rng.choice([0, 1, 2, 3], 4, p=[0.04, 0.16, 0.4, 0.4]), strict=True))
    maps = ["".join(rng.permutation(list("ijkl"))[: rng.integers(5)]) for _ in range(3)]
    maps[0] += "".join(loop for loop in "ijkl" if loop not in maps[0] + maps[1])
    a, b, o = (np.asarray(rng.integers(-4, 5, [sizes[x] for x in map]), "f4") for map in maps)
    reduced = set("ijkl") - set(maps[2])
    body = generic(";".join(map(", ".join, maps)), "ab", MULTIPLY_ADD, "i, j, k, l", reduced)
    check(body, np.asarray(o + np.einsum("{},{}->{}".format(*maps), a, b)), a=a, b=b, o=o)


def test_a_contraction_never_holds_its_products():
    a = whole_numbers(200, 200)
    body = generic("i, k; j floordiv 2, k; i, j", "ab", MULTIPLY_ADD, "i, j, k", "k")
    program = al.parse(function(body, a, a=a, b=a, o=a))
    tracemalloc.start()
    program.run(a, a, a, rung="interpreter")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * a.nbytes


def test_maps_with_arithmetic():
    a, b = whole_numbers(7), whole_numbers(3)
    body = generic("i * 2 + j; j; i", "ab", MULTIPLY_ADD, reduced="j")
    check(body, np.correlate(a, b)[::2], a=a, b=b, o=b * 0)
    body = generic("i; j; i + j", "ab", MULTIPLY_ADD, reduced="j")
    check(body, np.convolve(a, b), a=a, b=b, o=f32([0] * 9))
    body = generic("i, 3 - j; 1, j mod 2; i, j", "ab", "%r = arith.subf %xa, %xb : f32")
    check(body, M[:, ::-1] - np.tile(M[1, :2], 2), a=M, b=M, o=M)
    check(
        generic("i; i, i", "a", "%r = arith.negf %xa : f32", "i"),
        updated(M[:, :3], np.diag_indices(3), -b),
        a=b,
        o=M[:, :3],
    )


def test_a_reduction_that_depends_on_its_order():
    horner = "%p = arith.addf %xo, %xo : f32\n%r = arith.addf %p, %xa : f32"
    check(generic("i, j; i", "a", horner, reduced="j"), M @ f32([8, 4, 2, 1]), a=M, o=V[:3] * 0)
    growing = "%p = arith.mulf %xo, %xa : f32\n%r = arith.addf %p, %xo : f32"
    check(generic("i, j; i", "a", growing, reduced="j"), (M + 1).prod(1), a=M, o=f32([1] * 3))


def test_parallel_steps_each_read_the_out_as_it_came():
    """MLIR's elementwise fusion makes such ops of IREE's decomposition, and IREE runs them so."""
    body = generic("i, j; i", "a", "%r = arith.mulf %xo, %xa : f32")
    check(body, V[:3] * M[:, -1], a=M, o=V[:3])


def test_argmax():
    body = """%best, %y = linalg.generic {iterator_types = ["parallel", "reduction"],
        indexing_maps =
        [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}
        ins(%a : A) outs(%b, %c : B, C) {
      ^bb0(%x: f32, %max: f32, %at: i32):
        %j = linalg.index 1 : index
        %here = arith.index_cast %j : index to i32
        %better = arith.cmpf ogt, %x, %max : f32
        %new_max = arith.maximumf %x, %max : f32
        %new_at = arith.select %better, %here, %at : i32
        linalg.yield %new_max, %new_at : f32, i32
      } -> (B, C)"""
    check(body, i32(M.argmax(1)), a=M, b=f32([-1] * 3), c=i32([9] * 3))


def test_a_loop_over_tiles_with_a_short_last_one():
    body = f"""{ZERO_AND_ONE}%length = tensor.dim %a, %c0 : A
      %y = scf.for %i = %c0 to %length step %b iter_args(%sofar = %a) -> (A) {{
        %n = affine.min affine_map<(i)[tile, length] -> (tile, length - i)>(%i)[%b, %length]
        %tile = tensor.extract_slice %sofar[%i, 0] [%n, 4] [1, 1] : A to tensor<?x4xf32>
        %twice = arith.addf %tile, %tile : tensor<?x4xf32>
        %next = tensor.insert_slice %twice into %sofar[%i, 0] [%n, 4] [1, 1]
          : tensor<?x4xf32> into A
        scf.yield %next : A
      }}"""
    check(body, 2 * M, a=M, b=2)


def test_forall():
    body = """%y = scf.forall (%i, %j) = (1, 0) to (%b, 4) step (1, 2)
          shared_outs(%out = %a) -> (A) {
        %tile = tensor.extract_slice %out[%i, %j] [1, 2] [1, 1] : A to tensor<2xf32>
        %minus = arith.negf %tile : tensor<2xf32>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %minus into %out[%i, %j] [1, 2] [1, 1] : tensor<2xf32> into A
        }
      }"""
    check(body, M * f32([[1], [-1], [-1]]), a=M, b=3)


@pytest.mark.parametrize(
    ("body", "y"),
    [
        (  # the branch that is not taken would read before the start
            """%inside = arith.cmpi sgt, %j, %c0 : index
            %r = scf.if %inside -> f32 {
              %before = arith.subi %j, %c1 : index
              %x = tensor.extract %a[%i, %before] : A
              scf.yield %x : f32
            } else {
              scf.yield %xo : f32
            }""",
            np.hstack([-M[:, :1], M[:, :-1]]),
        ),
        (
            """%r = scf.for %k = %c0 to %j step %c1 iter_args(%sum = %xa) -> f32 {
              %x = tensor.extract %a[%i, %k] : A
              %more = arith.addf %sum, %x : f32
              scf.yield %more : f32
            }""",
            M.cumsum(1),
        ),
        (
            """%two = arith.constant 2.0 : f32
            %r = scf.while (%x = %xa) : (f32) -> f32 {
              %large = arith.cmpf oge, %x, %two : f32
              scf.condition(%large) %x : f32
            } do {
            ^bb0(%x: f32):
              %less = arith.subf %x, %two : f32
              scf.yield %less : f32
            }""",
            M % 2,
        ),
        (  # as PyTorch's flex attention wraps each scalar
            """%t = tensor.from_elements %xa : tensor<f32>
            %u = linalg.negf ins(%t : tensor<f32>) outs(%t : tensor<f32>) -> tensor<f32>
            %r = tensor.extract %u[] : tensor<f32>""",
            -M,
        ),
    ],
    ids=["if", "for", "while", "rank 0"],
)
def test_each_point_of_a_region_goes_its_own_way(body, y):
    indices = "%i = linalg.index 0 : index\n%j = linalg.index 1 : index\n"
    check(ZERO_AND_ONE + generic("i, j; i, j", "a", indices + body), y, a=M, o=-M)


def test_calls_and_globals():
    body = """util.global private mutable @total = dense<1.0> : A
      func.func private @add(%x: A) {
        %old = util.global.load @total : A
        %new = arith.addf %old, %x : A
        util.global.store %new, @total : A
        return
      }
      // inside
      call @add(%a) : (A) -> ()
      scf.if %b { func.call @add(%a) : (A) -> () }
      %y = util.global.load @total : A"""
    check(body, 1 + 2 * V, a=V, b=np.True_)
    check(body, 1 + V, a=V, b=np.False_)
