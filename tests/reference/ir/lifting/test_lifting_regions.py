"""Lifting attention that is written in regions: `linalg`, IREE's score regions, calls and loops."""

import re

import numpy as np
import pytest

import attnladder as al
from support.lifting import lifted_problem, quick_climb
from support.linalg_attention import ALIBI, SOFTCAP, WINDOW, generics, named_ops, score_region

sizes = pytest.mark.parametrize("dynamic", ["", "bmn"])


@sizes
@pytest.mark.parametrize(
    "spelling",
    [{}, {"keep": "1"}, {"scores": "nbhm"}, {"scores": "hbnm", "result": "ehbm"}],
    ids=str,
)
def test_generics_in_any_order_of_axes(dynamic, spelling):
    program = al.parse(generics(dynamic, **spelling))
    problem = lifted_problem(program, *program.random_inputs(dims=5 if dynamic else None))
    assert (problem.causal, set(problem.past_len), problem.mask) == (True, {2}, None)
    assert problem.scale == pytest.approx(5**-0.5)
    assert problem.bias is not None
    assert "reduction" not in str(program.opt("lift-attention"))


@sizes
def test_named_ops(dynamic):
    program = al.parse(named_ops(dynamic))
    q, k, v, bias = program.random_inputs(dims=5 if dynamic else None)
    problem = lifted_problem(program, q, k, v, bias)
    assert problem.scale == 0.25
    assert all(
        map(np.shares_memory, (problem.q, problem.k, problem.v, problem.bias), (q, k, v, bias))
    )


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("constant 0.0", "constant 1.0", "adds to something other than zeros"),
        ("constant 0xFF800000 : f32\n%t", "constant -9.0 : f32\n%t", "starts its max from"),
    ],
)
def test_a_reduction_must_start_from_nothing(old, new, reason):
    assert reason in al.parse(generics().replace(old, new)).why_not_lifted()


def test_a_softmax_in_base_2():
    problem = lifted_problem(al.parse(generics().replace("math.exp", "math.exp2")))
    assert problem.scale == pytest.approx(np.log(2) / 5**0.5)


def test_a_generated_mask_that_is_negated_and_added():
    mask = """%mask = tensor.generate {
      ^bb0(%i: index, %j: index):
        %future = arith.cmpi sgt, %j, %i : index
        %true = arith.constant true
        %seen = arith.xori %future, %true : i1
        %zero = arith.constant 0.0 : f32
        %low = arith.constant -1.0e9 : f32
        %y = arith.select %seen, %zero, %low : f32
        tensor.yield %y : f32
      } : tensor<4x6xf32>
    """
    text = named_ops().replace("%t0 =", mask + "%t0 =").replace("ins(%arg3", "ins(%mask")
    problem = lifted_problem(al.parse(text))
    assert (problem.causal, problem.bias) == (True, None)


def test_reshapes_with_several_dynamic_axes():
    text = named_ops("bmn")
    probs = re.search(r"(%t\d+) = linalg.softmax.*\n", text)
    groups, flat, split = "[[0, 1], [2], [3]]", "tensor<?x?x?xf32>", "tensor<?x1x?x?xf32>"
    sizes = "".join(
        f"%c{i} = arith.constant {i} : index\n%n{i} = tensor.dim %p, %c{i} : {flat}\n"
        for i in range(3)
    )
    reshapes = f"""%s = tensor.expand_shape %p {groups} output_shape [%n0, 1, %n1, %n2]
          : {flat} into {split}
        {probs[1]} = tensor.collapse_shape %s {groups} : {split} into {flat}
    """
    program = al.parse(text.replace(probs[0], probs[0].replace(probs[1], "%p") + sizes + reshapes))
    assert lifted_problem(program, *program.random_inputs(dims=3)).scale == 0.25


def climbed(text, past=1):
    program = al.parse(text)
    arguments = list(program.random_inputs(dims=6 if "?" in text else None))
    arguments[4] = past
    report = quick_climb(program, arguments)
    assert report.ok, report.rows
    return report.attentions[0][1], any("log2(e)" in note for note in report.notes)


@sizes
@pytest.mark.parametrize("online", [False, True])
def test_a_region_that_masks_by_index(dynamic, online):
    problem, differs = climbed(score_region(*WINDOW, dynamic=dynamic, online=online))
    assert (problem.causal, problem.past_len, problem.window) == (True, (1,), (2, None))
    assert (problem.mask, differs) == (None, False)


@sizes
def test_a_region_that_adds_a_bias_is_not_what_iree_computes(dynamic):
    problem, differs = climbed(score_region(*ALIBI, dynamic=dynamic))
    assert (problem.bias is not None, differs) == (True, True)


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("fill", ["%inf", "%low"])
def test_dynamic_sizes_of_nothing_or_one(size, fill):
    body = "%low = arith.constant -1.0e4 : f32", *WINDOW[:-1], WINDOW[-1].replace("%inf", fill)
    for dynamic in "hmn":
        program = al.parse(score_region(*body, dynamic=dynamic, online=True))
        assert quick_climb(program, program.random_inputs(dims=size)).ok


def test_a_region_that_caps():
    problem, differs = climbed(score_region(*SOFTCAP))
    assert (problem.softcap, differs) == (3, True)


def test_the_part_of_a_condition_that_is_no_edge_stays_dense():
    odd = [line.replace("cmpi slt", "cmpi ne") for line in WINDOW]
    problem, _ = climbed(score_region(*odd))
    assert (problem.causal, problem.window, problem.mask is None) == (True, None, False)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("math.absf %s : f32", "math.absf changes the scores"),
        ("arith.mulf %s, %s : f32", "arith.mulf combines the scores with themselves"),
        ("arith.negf %inf : f32", "arith.negf gives its region a result that does not follow"),
    ],
)
def test_a_region_that_no_problem_expresses(line, reason):
    program = al.parse(score_region(f"%y = {line}"))
    assert reason in program.why_not_lifted()
    assert "log2(e)" in " ".join(quick_climb(program, program.random_inputs()).notes)


def test_a_dynamic_size_is_not_folded_into_a_constant():
    scale = (
        "%size = tensor.dim %t4, %t0 : tensor<3x?x7xf32>",
        "%narrow = arith.index_cast %size : index to i32",
        "%float = arith.sitofp %narrow : i32 to f32",
        "%y = arith.divf %s, %float : f32",
    )
    text = score_region(*scale, dynamic="m")
    filled = """%one = arith.constant 1.0 : f32
        %t4 = linalg.fill ins(%one : f32) outs(%t2 : tensor<3x?x7xf32>) -> tensor<3x?x7xf32>
    """
    program = al.parse(text.replace("%r:1", filled + "%r:1"))
    q, k, v, _, past, slopes = program.random_inputs(dims=8)
    assert lifted_problem(program, q, k, v, 1.0, past, slopes).scale == 1 / 8


def test_an_attention_in_a_called_function():
    kernel = named_ops()
    signature = kernel[kernel.index("(") : kernel.index("{")]
    types = ", ".join(
        part.split(" : ")[1] for part in signature[1 : signature.index(")")].split(", ")
    )
    result = signature.split("-> ")[1]
    main = (
        f"func.func @main{signature}{{\n"
        f"%r = call @f(%arg0, %arg1, %arg2, %arg3) : ({types}) -> {result}\nreturn %r : {result}}}"
    )
    assert lifted_problem(al.parse(kernel + main, func="main")).scale == 0.25


def test_an_attention_in_a_loop_over_tiles():
    program = al.load("fp8_cache").opt("to-online", "tile{block_kv=8}")
    arguments = program.random_inputs(dims=[2, 20, 20])
    report = quick_climb(program, arguments)
    assert (report.ok, report.attentions[0][1].keys) == (True, 8)
    assert "first and last runs" in report.notes[0]
    assert report.rows["cpu"].result_error < 2e-3  # the result is f16
