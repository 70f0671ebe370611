"""What each op computes, with the traps of its dialect."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from support.modules import Module

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def run_op(name, *arrays, element="f32", rung="interpreter", **details):
    module = Module()
    operands = [module.arg(np.shape(array), element) for array in arrays]
    details.setdefault("element", details.pop("to", None))
    return al.parse(module.text(module.op(name, *operands, **details))).run(*arrays, rung=rung)[0]


def generic(maps, ins, out, body):
    """A function of one `linalg.generic`. `%x0`, ... are the scalars, and `%y` is yielded."""
    types, loops = [*ins, out], maps[0].split("->")[0].count(",") + 1
    elements = [type.rstrip(">").rsplit("x", 1)[-1] for type in types]
    names = [f"%t{index}" for index in range(len(types))]
    return al.parse(f"""
        func.func @f({", ".join(map(": ".join, zip(names, types, strict=True)))}) -> {out} {{
          %r = linalg.generic {{
              indexing_maps = [{", ".join(f"affine_map<{map}>" for map in maps)}],
              iterator_types = [{", ".join(['"parallel"'] * loops)}]}}
              ins({", ".join(names[:-1])} : {", ".join(ins)}) outs({names[-1]} : {out}) {{
          ^bb0({", ".join(f"%x{i}: {element}" for i, element in enumerate(elements))}):
            {body}
            linalg.yield %y : {elements[-1]}
          }} -> {out}
          return %r : {out}
        }}""")


@pytest.mark.parametrize(
    ("name", "details", "expected"),
    [
        ("transpose", {"permutation": [2, 0, 1]}, X.transpose(2, 0, 1)),
        ("reshape", {"dims": [-1, 6]}, X.reshape(4, 6)),
        ("slice", {"axes": [2, 0], "ends": [3, 2], "starts": [1, 1]}, X[1:2, :, 1:3]),
        ("reduce_max", {"axes": [1]}, X.max(1, keepdims=True)),
        ("reduce_sum", {"axes": [0, -1]}, X.sum((0, 2), keepdims=True)),
        (
            "broadcast",
            {"axis": 1, "out_lens": [4, 2, 3, 4, 4]},
            np.tile(X[..., None], (4, 1, 1, 1, 4)),
        ),
        ("multibroadcast", {"out_lens": [2, 2, 3, 4], "strides": (0, 12, 4, 1)}, np.stack([X, X])),
        # NumPy's rule would also fit these shapes, and give other numbers.
        (
            "multibroadcast",
            {"out_lens": [2, 2, 3, 4], "strides": (12, 0, 4, 1)},
            np.stack([X, X], 1),
        ),
    ],
)
def test_migraphx_views_and_reductions(name, details, expected):
    np.testing.assert_array_equal(run_op(name, X, shape=expected.shape, **details), expected)


def test_a_comparison_gives_the_operands_type():
    result = run_op("greater", [1, 2, 3], [2], element="si32")
    np.testing.assert_array_equal(result, np.int32([0, 0, 1]), strict=True)
    assert run_op("greater_or_equal", [1, 2, 3], [2], element="si32").tolist() == [0, 1, 1]


def test_where_takes_any_non_zero_as_true():
    assert run_op("where", [2, 0, -1], [1, 1, 1], [5, 5, 5], element="si8").tolist() == [1, 5, 1]


def test_convert_trusts_the_result_type():
    assert run_op("convert", [257.0], to="bf16", target_type=7).tolist() == [256]


def test_dot_accumulates_in_f32_and_rounds_once():
    a, b = np.ones((1, 4099)), np.ones((4099, 1))  # an f16 sum would stall at 2048
    assert run_op("dot", a, b, element="f16", shape=(1, 1)).item() == 4100
    assert run_op("dot", a, b, element="f16", shape=(1, 1), rung="exact").item() == 4099


def test_exact_keeps_a_literal_as_its_type_rounds_it():
    module = Module()
    product = module.op("mul", module.arg([1], "f16"), module.literal([0.1], "f16"))
    (result,) = al.parse(module.text(product)).run([3], rung="exact")
    np.testing.assert_array_equal(result, np.array([3 * float(np.float16(0.1))]), strict=True)


def test_a_fully_masked_row_is_nan():
    result = run_op("softmax", [[-np.inf, -np.inf], [0, 0]], axis=1)
    np.testing.assert_array_equal(result, [[np.nan, np.nan], [0.5, 0.5]])


def test_generic_transposes_broadcasts_and_reads_its_indices():
    program = generic(
        ["(i, j, k) -> (k, i)", "(i, j, k) -> (0, j)", "(i, j, k) -> (j, k, i)"],
        ["tensor<4x2xf32>", "tensor<1x3xf32>"],
        "tensor<3x4x2xf32>",
        """%i = linalg.index 0 : index
           %k = linalg.index 2 : index
           %below = arith.cmpi slt, %i, %k : index
           %product = arith.mulf %x0, %x1 : f32
           %y = arith.select %below, %product, %x2 : f32""",
    )
    a, b, out = X[0, :2].T, X[1, :1, :3], -X.reshape(3, 4, 2)
    expected = out.copy()
    for j, k, i in np.ndindex(3, 4, 2):
        if i < k:
            expected[j, k, i] = a[k, i] * b[0, j]
    np.testing.assert_array_equal(program.run(a, b, out)[0], expected)


@pytest.mark.parametrize(
    ("body", "element", "expected"),
    [
        ("%y = arith.subf %x0, %x1 : f32", "f32", [-3, 2]),
        ("%y = arith.divf %x0, %x1 : f32", "f32", [-0.5, 2]),
        ("%y = arith.maximumf %x0, %x1 fastmath<fast> : f32", "f32", [2, 4]),
        ('%y = "arith.addf"(%x0, %x1) : (f32, f32) -> f32', "f32", [1, 6]),
        ("%y = math.exp2 %x0 : f32", "f32", [0.5, 16]),
        ("%y = arith.muli %x0, %x1 : i32", "i32", [-2, 8]),
        (
            "%c = arith.cmpi slt, %x0, %x1 : i32\n%y = arith.select %c, %x0, %x1 : i32",
            "i32",
            [-1, 2],
        ),
        (
            "%c = arith.cmpi ult, %x0, %x1 : i32\n%y = arith.select %c, %x0, %x1 : i32",
            "i32",
            [2, 2],
        ),
    ],
)
def test_arithmetic(body, element, expected):
    type = f"tensor<2x{element}>"
    program = generic(["(i) -> (i)"] * 3, [type, type], type, body)
    assert program.run([-1, 4], [2, 2], [0, 0])[0].tolist() == expected


def test_a_region_rounds_after_each_op_and_runs_once():
    type = "tensor<?xf16>"
    body = "%sum = arith.addf %x0, %x1 : f16\n%y = arith.subf %sum, %x0 : f16"
    program = generic(["(i) -> (i)"] * 3, [type, type], type, body)
    arguments = [np.full(1000, value, np.float16) for value in (2048, 1, 0)]
    assert not program.run(*arguments, rung="interpreter")[0].any()
    assert program.run(*arguments, rung="exact")[0].all()

    looked_up = []

    class Spy(dict):
        def __getitem__(self, name):
            looked_up.append(name)
            return OPS[name]

    Interpreter(Spy()).run(program.function, arguments)
    assert looked_up == ["linalg.generic", "arith.addf", "arith.subf"]


def test_dynamic_sizes_that_disagree():
    program = generic(
        ["(i) -> (i)"] * 2, ["tensor<?xf32>"], "tensor<?xf32>", "%y = arith.negf %x0 : f32"
    )
    with pytest.raises(al.IRError, match=r"3:16: linalg.generic: axis 0 of %t1 has size 5, but"):
        program.run(np.ones(4), np.ones(5))


def test_a_tensor_too_large_is_refused_at_its_op():
    module = Module()
    column, row = module.arg([10**6, 1], "f32"), module.arg([1, 10**6], "f32")
    program = al.parse(module.text(module.dot(column, row)))
    with pytest.raises(al.IRError, match=r"2:8: migraphx.dot: .*too large for memory"):
        program.run(*program.random_inputs())
