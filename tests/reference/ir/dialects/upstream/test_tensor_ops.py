"""`tensor`, `linalg`'s named ops and IREE's ops on tensors, against NumPy."""

import numpy as np
import pytest

import attnladder as al
from support.single_op import f16, f32, i1, i8, i32, typed
from support.snippets import M, V, X, check, function, generic, updated, whole_numbers


@pytest.mark.parametrize(
    ("body", "y", "operands"),
    [
        ("tensor.rank %a : A", 3, [X]),
        ("tensor.splat %a : Y", f32([[2, 2]]), [np.float32(2)]),
        ("tensor.from_elements %a, %b : Y", i32([[1], [2]]), [np.int32(1), np.int32(2)]),
        ("tensor.extract %a[%b, %c] : A", M[1, 2], [M, 1, 2]),
        ("tensor.insert %a into %b[%c] : B", updated(V, 2, -1), [np.float32(-1), V, 2]),
        ("tensor.concat dim(1) %a, %b : (A, B) -> Y", np.hstack([M, M[:, :1]]), [M, M[:, :1]]),
        ("tensor.collapse_shape %a [] : A into Y", f32(3), [f32([[3]])]),
        ("tensor.expand_shape %a [[0], [1, 2]] : A into Y", M.reshape(3, 2, 2), [M]),
        ("tensor.reshape %a(%b) : (A, B) -> Y", X.reshape(4, 6), [X, i32([4, 6])]),
        (
            "tensor.extract_slice %a[%b, 0, 1] [1, 2, 2] [1, 2, %c] : A to Y",
            X[1, ::2, 1::2],
            [X, 1, 2],
        ),
        ("tensor.extract_slice %a[1, 2, 0] [1, 1, 4] [1, 1, 1] : A to Y", X[1, 2:], [X]),
        ("tensor.extract_slice %a[%b] [4] [%c] : A to Y", V[::-1], [V, 3, -1]),
        (
            "tensor.insert_slice %a into %b[0, %c, 0] [2, 1, 2] [1, 1, 3] : A into B",
            updated(X, np.s_[:, 1, ::3], -M[:2, :2]),
            [-M[:2, :2], X, 1],
        ),
        (
            "tensor.pad %a low[1, 0] high[0, 2] "
            "{^bb0(%i: index, %j: index): tensor.yield %b : B} : A to Y",
            np.pad(M, [(1, 0), (0, 2)], constant_values=9),
            [M, np.float32(9)],
        ),
        (
            "tensor.generate {^bb0(%i: index, %j: index):\n"
            "%r = tensor.extract %a[%j, %i] : A\n tensor.yield %r : f32} : Y",
            M.T[:2],
            [M],
        ),
        ("linalg.fill ins(%a : A) outs(%b : B) -> Y", f32([2] * 4), [np.int32(2), V]),
        ("linalg.copy ins(%a : A) outs(%b : B) -> Y", f16(V), [typed("bf16")(V), f16(-V)]),
        (
            "linalg.transpose ins(%a : A) outs(%b : B) permutation = [2, 0, 1]",
            X.transpose(2, 0, 1),
            [X, whole_numbers(4, 2, 3)],
        ),
        ("linalg.broadcast ins(%a : A) outs(%b : B) dimensions = [0, 1]", X * 0 + V, [V, X]),
        (
            "linalg.reduce { arith.addf } ins(%a : A) outs(%b : B) dimensions = [0, 1]",
            X.sum((0, 1)) + V,
            [X, V],
        ),
        (
            "linalg.reduce { arith.subf } ins(%a : A) outs(%b : B) dimensions = [0]",
            V - M.sum(0),
            [M, V],
        ),
        (
            "linalg.reduce ins(%a : A) outs(%b : B) dimensions = [1] (%x: i1, %old: i1) {\n"
            "%r = arith.andi %x, %old : i1\n linalg.yield %r : i1}",
            i1([1, 0]),
            [i1([[1, 1], [1, 0]]), i1([1, 1])],
        ),
        ("linalg.map { arith.subf } ins(%a, %b : A, B) outs(%a : A)", M - X[1], [M, X[1]]),
        ("linalg.div ins(%a, %b : A, B) outs(%a : A) -> Y", i8([-3]), [i8([-7]), i8([2])]),
        ("linalg.max ins(%a, %b : A, B) outs(%a : A) -> Y", np.maximum(M, X[1]), [M, X[1]]),
        ("linalg.square ins(%a : A) outs(%a : A) -> Y", M * M, [M]),
        ("linalg.reciprocal ins(%a : A) outs(%a : A) -> Y", 1 / V, [V]),
        (
            "linalg.select ins(%a, %b, %c : A, B, C) outs(%b : B) -> Y",
            i8([1, 4]),
            [i1([1, 0]), i8([1, 2]), i8([3, 4])],
        ),
        ("linalg.elementwise <exp> ins(%a : A) outs(%a : A) -> Y", np.exp(V), [V]),
        (
            "linalg.elementwise kind=#linalg.elementwise_kind<sub> "
            "indexing_maps = [affine_map<(i, j) -> (i, j)>, "
            "affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>] "
            "ins(%a, %b : A, B) outs(%a : A) -> Y",
            M - V,
            [M, V],
        ),
        (
            "linalg.softmax dimension(0) ins(%a : A) outs(%a : A) -> Y",
            f32(np.exp(M, dtype=float) / np.exp(M, dtype=float).sum(0)),
            [M],
        ),
        ("linalg.dot ins(%a, %a : A, A) outs(%b : B) -> Y", i32(10002), [i8([100, -1]), i32(1)]),
        (
            "linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} "
            "ins(%a, %a : A, A) outs(%b : B) -> Y",
            i32([[255 * 255]]),
            [i8([[-1]]), i32([[0]])],
        ),
        (
            "linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, "
            "affine_map<(m, n, k) -> (n, k)>, "
            "affine_map<(m, n, k) -> (n, m)>] ins(%a, %b : A, B) outs(%c : C) -> Y",
            X[1, :2] @ M.T,
            [f16(M), f16(X[1, :2]), f32(np.zeros((2, 3)))],
        ),
        ("flow.tensor.reshape %a : A -> Y", M.reshape(2, 6), [M]),
        ("flow.tensor.bitcast %a : A -> Y", i1([1, 0, 1, 0, 0, 0, 0, 0]), [i8([5])]),
        ("flow.tensor.bitcast %a : A -> Y", typed("i4")([2, -1]), [i8([-14])]),
        ("flow.tensor.bitcast %a : A -> Y", V.view(np.int8), [V]),
        ("flow.dispatch.region -> (Y) {%r = arith.negf %a : A\n flow.return %r : Y}", -V, [V]),
        (
            "iree_linalg_ext.gather dimension_map = [0] ins(%a, %b : A, B) outs(%c : C) -> Y",
            M[[[2, 0]]],
            [M, i32([[2, 0]]), X[:1, :2]],
        ),
        (
            "iree_linalg_ext.gather dimension_map = [1, 0] ins(%a, %b : A, B) outs(%c : C) -> Y",
            X[[1, 0], [2, 1]],
            [X, i32([[2, 1], [1, 0]]), M[:2]],
        ),
        (
            "iree_linalg_ext.gather dimension_map = [0] "
            "ins(%a, %b, %c : A, B, C) outs(%d : D) -> Y",
            np.stack([M[2], -M[1]]),
            [M, i32([[2], [99]]), i1([1, 0]), -M[:2]],
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_one_op(body, y, operands):
    check(f"%y = {body}", y, **dict(zip("abcd", operands, strict=False)))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("matvec", "ij,j->i"),
        ("vecmat", "i,ij->j"),
        ("matmul", "ij,jk->ik"),
        ("matmul_transpose_a", "ji,jk->ik"),
        ("matmul_transpose_b", "ij,kj->ik"),
        ("batch_matvec", "hij,hj->hi"),
        ("batch_vecmat", "hi,hij->hj"),
        ("batch_matmul", "hij,hjk->hik"),
        ("batch_matmul_transpose_a", "hji,hjk->hik"),
        ("batch_matmul_transpose_b", "hij,hkj->hik"),
        ("batch_reduce_matmul", "hij,hjk->ik"),
        ("mmt4d", "ijxy,kjzy->ikxz"),
        ("batch_mmt4d", "hijxy,hkjzy->hikxz"),
    ],
)
def test_named_products(name, formula):
    sizes = dict(zip("hijkxyz", (2, 3, 4, 5, 1, 6, 7), strict=True))
    a, b, c = (
        whole_numbers(*map(sizes.get, axes)) for axes in formula.replace("->", ",").split(",")
    )
    body = f"%y = linalg.{name} ins(%a, %b : A, B) outs(%c : C) -> C"
    check(body, c + np.einsum(formula, a, b), a=a, b=b, c=c)


DYNAMIC = "tensor<?xf32>"
GATHER = "iree_linalg_ext.gather dimension_map = [0] ins(%a, %b : A, B) outs(%a : A) -> A"
ENDLESS = "scf.for %i = %b to %c step %d iter_args(%x = %a) -> (A) { scf.yield %x : A }"


@pytest.mark.parametrize(
    ("body", "operands", "message"),
    [
        ("tensor.extract_slice %a[%b] [%c] [1] : A to Y", [2, 3], "3 from 2 .* axis 0, of size 4"),
        ("tensor.extract_slice %a[%b] [%c] [1] : A to Y", [-1, 1], "1 from -1"),
        ("tensor.insert_slice %a into %a[0] [%b] [1] : A into Y", [1], "puts a 4 in a 1"),
        ("tensor.empty(%b) : Y", [-1], "a size cannot be -1"),
        ("tensor.expand_shape %a [[0]] output_shape [%b] : A into Y", [5], "4 cannot be split"),
        ("tensor.insert %c into %a[%b] : A", [4, np.float32(0)], "index 4 is outside axis 0"),
        (GATHER, [i32([0, 1, -1, 2])], "index -1 is outside axis 0"),
        (GATHER, [i32([0, 1])], "its indices are 2, not 4x1"),
        (ENDLESS, [0, 1, 0], "its step is 0"),
        (ENDLESS, [-(2**63), 2**63 - 1, 1], "more than 1,048,576 steps"),
        (
            generic("i + 1; i", "a", "%r = arith.negf %xa : f32", "i")[5:]
            .replace("%o : O", "%a : A")
            .replace("> O", "> A"),
            [],
            "index 4 for axis 0",
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_what_only_a_run_shows_is_an_error_at_its_op(body, operands, message):
    program = al.parse(
        function(f"%y = {body}", DYNAMIC, a=DYNAMIC, **dict(zip("bcd", operands, strict=False)))
    )
    with pytest.raises(al.IRError, match=f"2:6: {body.split()[0].partition('(')[0]}: .*{message}"):
        program.run(V, *operands, rung="interpreter")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tensor.extract_slice %a[1, 0] [3, 4] [1, 1] : A to Y", "does not fit axis 0"),
        (
            "tensor.extract_slice %a[0, 0] [2, 4] [1, 1] : A to Y",
            "slice is 2x4, but is declared 3x4",
        ),
        ("tensor.extract_slice %a[0] [3] [1] : A to Y", "for each axis"),
        ("tensor.expand_shape %b [[0, 1]] : B into Y", "4 cannot be split into a 3x4"),
        ("tensor.concat dim(0) %a, %a : (A, A) -> Y", "has shape 6x4"),
        ("tensor.cast %b : B to Y", "has shape 4"),
        ("linalg.matmul ins(%a, %a : A, A) outs(%a : A) -> Y", "loop d2 runs over both"),
        ("linalg.transpose ins(%a : A) outs(%a : A) permutation = [1, 1]", "not a permutation"),
        ("linalg.broadcast ins(%b : B) outs(%a : A) dimensions = [2]", "not distinct axes"),
        ("linalg.softmax dimension(2) ins(%a : A) outs(%a : A) -> Y", "no axis 2"),
        ("scf.if %c -> Y { scf.yield %a : A }", r"a branch yields \(\), but must be"),
        ("arith.truncf %a toward_zero : A to tensor<3x4xf16>", "can only round to_nearest_even"),
    ],
    ids=lambda value: value.split()[0],
)
def test_an_op_that_does_not_add_up_is_refused(body, message):
    with pytest.raises(al.IRError, match=f"2:6: {body.split()[0]}: .*{message}"):
        al.parse(function(f"%y = {body}", M, a=M, b=V, c="i1"))
