"""Change one thing in a module. Whatever is then lifted must still mean what the module says."""

import re

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from support.lifting import repeated
from support.linalg_attention import WINDOW, generics, named_ops, score_region
from support.modules import Module

ALIKE = [
    "greater greater_or_equal equal",
    "add sub mul div max",
    "reduce_max reduce_sum reduce_min",
    "exp tanh log",
    "addf subf mulf divf maximumf",
    "addi subi muli",
    "andi ori xori",
    "slt sle sgt sge ne ult",
    "0xFF800000 0.0 1.0 -3.0 -2000.0",
]


def cube(text):
    """With every size the same, an exchange of axes is still well typed."""
    return re.sub(r"tensor<[\dx?]+", lambda type: re.sub(r"[2-9](?=x)", "4", type[0]), text)


def prefix_window():
    """Grouped heads, three edges, a finite fill and an lse, with every axis of length 4."""
    m, shape = Module(), (4, 4, 4, 4)
    q, k, v = m.arg(shape, "f32"), m.arg((4, 2, 4, 4), "f32"), m.arg(shape, "f32")
    past, length = m.arg((4, 1, 1, 1), "si32"), m.arg((1, 4, 1, 1), "si32")
    k = m.op("mul", m.transpose(repeated(m, k, 4), 0, 1, 3, 2), m.literal([0.5], "f32"))
    scores = m.dot(m.transpose(q, 0, 2, 1, 3), k)
    j = m.broadcast(m.literal(np.arange(4), "si32"), shape)
    i = m.op("add", m.transpose(j, 0, 1, 3, 2), m.broadcast(past, shape))
    near = m.op("greater", m.op("add", j, m.literal([3], "si32")), i)
    for hidden, fill in (
        (m.op("greater", j, i), "0xFF800000"),
        (m.op("greater", j, length), "-2000.0"),
    ):
        scores = m.op("where", m.convert(hidden, "si8"), m.literal(fill, "f32"), scores)
    scores = m.op("where", m.convert(near, "si8"), scores, m.literal("-2000.0", "f32"))
    scores = m.op("add", scores, m.literal(np.tri(4, k=2) * 2000 - 2000, "f32"))
    row_max = m.reduce("max", scores)
    weights = m.op("exp", m.op("sub", scores, m.transpose(m.broadcast(row_max, shape), 0, 1, 2, 3)))
    total = m.reduce("sum", m.reshape(weights, *shape))
    probs = m.op("div", weights, m.transpose(m.broadcast(total, shape), 0, 1, 2, 3))
    lse = m.op("add", m.op("log", total), row_max)
    return m.text(m.dot(m.transpose(probs, 0, 1, 2, 3), v), lse)


MODULES = {
    "migraphx": prefix_window(),
    "generics": cube(generics()),
    "dynamic": cube(generics("bmn", keep="1")),
    "named ops": cube(named_ops()),
    "score region": cube(score_region(*WINDOW, online=True)),
}


def mutated(text, rng):
    def other_word(word):
        return rng.choice(next(words for words in map(str.split, ALIKE) if word in words))

    def exchanged(items):
        items = items.split(", ")
        a, b = rng.integers(len(items), size=2)
        items[a], items[b] = items[b], items[a]
        return ", ".join(items)

    words = "|".join(map(re.escape, " ".join(ALIKE).split()))
    changes = [
        (rf"(?<![\w%-])(?:{words})(?![\w.])", other_word),
        (r"(?<=-> \()[\w, ]+,[\w ]+(?=\)>)|(?<=\[)\d[\d, ]*,[\d ]+(?=\])", exchanged),
        (r"%\w+(?:, %\w+)+", exchanged),
        (r"(?<=[ \[<(])\d(?=[\],>)]| :)", lambda digit: str(int(digit) + rng.choice([-1, 1]))),
        (r"%\w+(?=,| :)", lambda name: rng.choice(re.findall(r"%\w+", text))),
    ]
    pattern, change = changes[rng.integers(len(changes))]
    found = list(re.finditer(pattern, text))
    match = found[rng.integers(len(found))]
    return text[: match.start()] + change(match[0]) + text[match.end() :]


def lifts_and_agrees(text, seed):
    try:
        program = al.parse(text)
        arguments = program.random_inputs(seed, dims=4 if "?" in text else None)
        exact = program.run(*arguments, rung="exact")
    except al.IRError:
        return False
    lifted = program.lifted.function
    results = Interpreter(OPS, unrounded=lifted.body.ops).run(lifted, arguments)
    for result, expected in zip(results, exact, strict=True):
        known = ~np.isnan(expected)  # as a row that sees no key is
        # Lifting folds constants in their own type, f32.
        np.testing.assert_allclose(result[known], expected[known], 1e-5, 1e-5, err_msg=text)
    return bool(program.lifted.sites)


@pytest.mark.parametrize("name", MODULES)
def test_a_mutant_is_lifted_rightly_or_not_at_all(name):
    assert lifts_and_agrees(MODULES[name], 0)
    rng = np.random.default_rng(0)
    mutants = dict.fromkeys(mutated(MODULES[name], rng) for _ in range(60))
    lifted = [lifts_and_agrees(text, seed) for seed, text in enumerate(mutants)]
    assert 5 < sum(lifted) < len(lifted)
