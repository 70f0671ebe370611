"""A damaged module is refused with an `IRError`, or it is read, printed and read again."""

import random
import re

import pytest

import attnladder as al
from attnladder.reference.ir.modules.module_printer import to_text
from attnladder.reference.ir.modules.reader import examples, read_function
from support.ir_equality import difference

TOKENS = re.compile(r'[%@#!^]?[A-Za-z_][\w.]*|%?\d+(?:\.\d+)?|"[^"\n]*"|\s+|.')
NUMBERS = ["0", "1", "2", "3", "-1", "7", "?", "9" * 12, "9" * 30, "1.5", "0x7", "1e999"]
TYPES = ["f32", "f16", "i1", "i4", "i32", "index", "tensor<*xf32>", "tensor<f32>", "!a.b"]
ATTRIBUTES = [
    *("[]", "[[]]", "[0, 0]", "{}", "{a}", '"a"', "true", "@f", "unit", "#a.b<c>", "f32", "1 : i8"),
    *("array<i64>", "array<i32: -1, 9>", "dense<1> : tensor<2xi32>", "affine_map<() -> ()>"),
    *("affine_map<(d0)[s0] -> (d0 mod s0)>", "dense_resource<__elided__> : tensor<2xf32>"),
]
DEBRIS = [*'(){}[]<>",:=%#@^\\\0é', "", "{-#", "->", "\n// -----\n", "\n```\n", "loc(", "a.b "]


def mutated(text, seed):
    rng = random.Random(seed)
    for _ in range(rng.choice([1, 1, 2])):
        text = rng.choice([other_token, other_token, other_number, other_attribute, other_line])(
            text, rng
        )
    return text


def other_token(text, rng):
    tokens = TOKENS.findall(text)
    at = rng.choice([at for at, token in enumerate(tokens) if not token.isspace()])
    alike = [token for token in tokens if token[0] == tokens[at][0]]
    tokens[at] = rng.choice(rng.choice([alike, alike, tokens, TYPES, DEBRIS]))
    return "".join(tokens)


def other_number(text, rng):
    """Everywhere at once, so that the types still agree with each other."""
    pattern, choices = rng.choice([(r"(?<![\d%a-wyz.])\d+", NUMBERS), (r"b?f\d+|s?i\d+", TYPES)])
    old, new = rng.choice(re.findall(pattern, text) or [""]), rng.choice(choices)
    return re.sub(pattern, lambda found: new if found[0] == old else found[0], text)


def other_attribute(text, rng):
    found = list(re.finditer(r"(?<=[{, ])(\w+) = (\[[^][]*\]|\w+<[^<>]*>|[^,{}\n]+)", text))
    if not found:
        return text
    entry = rng.choice(found)
    new = rng.choice([f"{entry[1]} = {rng.choice(ATTRIBUTES)}"] * 3 + ["other"])
    return text[: entry.start()] + new + text[entry.end() :]


def other_line(text, rng):
    lines = text.splitlines()
    lines[rng.randrange(len(lines))] = rng.choice(["", rng.choice(lines)])
    return "\n".join(lines)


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
