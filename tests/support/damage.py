"""Seeded damage to MLIR text, for the tests that fuzz the readers."""

import random
import re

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
