"""A damaged module is refused with an `IRError`, or it is read, printed and read again."""

import re

import pytest

import attnladder as al
from attnladder.reference.ir.modules.module_printer import to_text
from attnladder.reference.ir.modules.reader import examples, read_function
from support.damage import mutated
from support.ir_equality import difference


def reread(function, generic):
    return read_function(to_text(function, generic=generic), "printed", function.name)


def outcome(text):
    try:
        function = read_function(text, "mutant")
    except al.IRError as error:
        line = text.split("\n")[error.line - 1]
        return "refused" if 1 <= error.column <= len(line) + 1 else f"misplaced: {error}"
    assert difference(function, reread(function, generic=True)) is None
    custom = reread(function, generic=False)  # which supplies what a mutant's generic form lacks
    assert difference(custom, reread(custom, generic=False)) is None
    return "read"


@pytest.mark.parametrize("generic", [False, True], ids=["custom", "generic"])
@pytest.mark.parametrize("example", ["prefix_cache", "fp8_cache"])
def test_a_mutant_is_refused_or_survives_printing(example, generic):
    text = to_text(read_function(examples()[example], example), generic=generic)
    assert {outcome(mutated(text, seed)) for seed in range(60)} == {"read", "refused"}


@pytest.mark.parametrize("example", ["prefix_cache", "fp8_cache"])
def test_a_mutant_is_refused_or_runs(example):
    text, outcomes = re.sub("//.*", "", examples()[example]), set()
    for seed in range(100, 160):
        try:
            program = al.parse(mutated(text, seed))
            program.run(*program.random_inputs(dims=3))
            outcomes.add("ran")
        except al.IRError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
