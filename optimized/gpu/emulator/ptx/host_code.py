"""Leaving out the host code that does not compile, as for want of PyTorch's or cuBLAS's headers.

The text has been preprocessed, so its braces match and no macro hides a `__device__`.
"""

import re
from collections.abc import Iterator

_MARKER = re.compile(r'# (\d+) "(.*)"')
_TOKEN = re.compile(
    r"""^\#.*|R"(\w*)\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*"|(?<!\w)'(?:[^'\\\n]|\\.)*'|[(){};]""",
    re.MULTILINE,
)
_ON_DEVICE = re.compile(r"__attribute__\(\((global|device|constant|shared)\)\)")
_OPENS_NAMESPACE = re.compile(r'\s*((inline\s+)?namespace\b[^=;]*|extern\s*"C(\+\+)?"\s*)\{')
_GOES_ON = re.compile(r"\s*[;,{)]")  # after a `}` that is not the end of a declaration


def without_failures(text: str, messages: str) -> str:
    """`text` with blanks in place of each host declaration that `messages` has an error in."""
    failed = {
        (file, int(line)) for file, line in re.findall(r"(?m)^(.+)\((\d+)\): error", messages)
    }
    lines = [span for place, span in _lines(text) if place in failed]
    pieces: list[str] = []
    done = 0
    for start, stop in _declarations(text):
        if any(first < stop and start < last for first, last in lines) and not _ON_DEVICE.search(
            text, start, stop
        ):
            pieces += text[done:start], re.sub(r"(?m)^(?!# \d).+", "", text[start:stop])
            done = stop
    return "".join(pieces) + text[done:]


def _lines(text: str) -> Iterator[tuple[tuple[str, int], tuple[int, int]]]:
    """Each line's file and number, and where it starts and stops in `text`."""
    file, number, start = "", 1, 0
    for line in text.split("\n"):
        if marker := _MARKER.match(line):
            file, number = marker[2], int(marker[1])
        else:
            yield (file, number), (start, start + len(line))
            number += 1
        start += len(line) + 1


def _declarations(text: str) -> Iterator[tuple[int, int]]:
    """Where each one outside any function or class starts and stops."""
    start = depth = 0
    for token in _TOKEN.finditer(text):
        ends = False
        if (token[0].startswith("#") and not text[start : token.start()].strip()) or (
            token[0] == "{"
            and not depth
            and _OPENS_NAMESPACE.fullmatch(re.sub(r"(?m)^#.*", "", text[start : token.end()]))
        ):
            start = token.end()
        elif token[0] in ("(", "{"):
            depth += 1
        elif token[0] in (")", "}") and not depth:  # a namespace ends
            start = token.end()
        elif token[0] in (")", "}"):
            depth -= 1
            # A function's body ends it, but a class or an initial value goes on to a `;`.
            ends = (
                token[0] == "}"
                and not depth
                and not _GOES_ON.match(text, token.end())
                and _is_function(text[start : token.end()])
            )
        else:
            ends = token[0] == ";" and not depth
        if ends:
            yield token.end() - len(text[start : token.end()].lstrip()), token.end()
            start = token.end()


def _is_function(declaration: str) -> bool:
    head = re.sub(
        r"(?m)^#.*|__attribute__\s*\(\(.*?\)\)+|alignas\s*\(.*?\)",
        "",
        declaration.partition("{")[0],
    )
    return "(" in head
