"""From a file's text to the one function that is to be run."""

import difflib
import re
from collections import ChainMap, Counter
from collections.abc import Sequence
from functools import partial
from importlib import resources

from attnladder.reference.core.errors import ArgumentError, AttnladderError
from attnladder.reference.ir.core.ssa import Function
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.errors import IRError, Location, UnknownOp, UnsupportedIR, counted
from attnladder.reference.ir.frontends import translation
from attnladder.reference.ir.modules.boundary import on_tensors
from attnladder.reference.ir.modules.function_parser import KINDS
from attnladder.reference.ir.modules.linking import Linker
from attnladder.reference.ir.modules.module_parser import Entry, ModuleParser
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.text.lexer import MAX_CHARACTERS as MAX_CHARACTERS

_OP_NAMES = re.compile(r"//[^\n]*|(?<![\w%@#!.])([a-z]\w*+\.[\w.]++)")
# Where an op starts: after its results' names, or at the start of a line.
_OP_STARTS = re.compile(
    r"""//[^\n]*|(?:^[ \t]*+|%[\w$.:-]++[ \t]*+=[ \t]*+)(?:torch\.operator\s*+)?"""
    r""""?(?P<name>[a-z]\w*+\.[\w.]++)(?!"?\s*+[=,}])|@(?P<symbol>[\w$.]++)""",
    re.MULTILINE,
)
_PRIVATE = re.compile(r"\S++\s++private\b")
_FRONT_ENDS = ("torch.", "tm_tensor.", "stablehlo.", "chlo.", "onnx.")
# These state what holds anyway, and nothing needs them.
_REMARKS = ("torch.symbolic_int", "torch.bind_symbolic_shape", "torch.runtime.assert")
KNOWN_OPS = ChainMap(OPS, translation.OPS)  # a view, so that it has any op that is added later
_NUMBERED = re.compile(r"(.+)#([1-9][0-9]{0,8})")


def read_function(text: str, file: str, name: str | None = None) -> Function:
    """The function called `name`, or else the first that holds attention and that we can run.

    Where a name recurs, as in a dump of the IR after each pass, `name#2` is the second.
    """
    start = Location(file, 1, 1)
    if len(text) > MAX_CHARACTERS:
        raise IRError(start, f"the text is longer than the limit of {MAX_CHARACTERS >> 20} MiB")
    if text.startswith("ML\ufffdR"):
        raise IRError(start, "this is MLIR's bytecode; `mlir-opt` or `iree-opt` prints it as text")
    parser = ModuleParser(text, file, KNOWN_OPS)
    entries = parser.entries()
    candidates = [entry for entry in entries if _has_a_body(entry)]
    if not candidates:
        raise IRError(start, "there is no function with a body here" + _what_there_is(entries))
    if name is not None:
        candidates = _called(name.removeprefix("@"), candidates, file)
    elif len(candidates) > 1 and _is_an_export(entries, parser.text):
        # A framework puts the user's function first, and its parts in private functions.
        public = [each for each in candidates if not _PRIVATE.match(parser.text, each.span[0])]
        candidates = public or candidates
    if len(candidates) > 1:
        likeness = {entry: _likeness_to_attention(entry, parser.text) for entry in candidates}
        best = max(likeness.values())
        candidates = [entry for entry in candidates if likeness[entry] == best]
    linker, reasons = Linker(), []
    for entry in candidates:
        try:
            function = translation.translated(linker.linked(entry), partial(linker.named, entry))
            return _with_arguments_checked(on_tensors(function))
        except UnsupportedIR as reason:
            reasons.append(reason)
    raise _as_public(reasons[0], _unknown_ops(candidates[0], parser))


def _is_an_export(entries: list[Entry], text: str) -> bool:
    functions = (entry.span for entry in entries if entry.is_function)
    names = (name for span in functions for name in _OP_NAMES.findall(text, *span))
    return any(name.startswith(_FRONT_ENDS) for name in names)


def _unknown_ops(entry: Entry, parser: ModuleParser) -> list[tuple[int, str]]:
    """The line and the name of each, in a function and in those that it calls.

    They are looked for in the text, because the parser skips an op that reads an unknown one's
    result, with all of its regions.
    """
    found, entries = [], {entry: None}
    pending = [entry]
    while pending:
        each = pending.pop()
        for match in _OP_STARTS.finditer(parser.text, *each.span):
            name, callee = match["name"], each.scope.get(match["symbol"] or "?")
            if name and name not in KNOWN_OPS and name not in (*KINDS, *_REMARKS):
                found.append((parser.location(match.start("name")).line, name[:100]))
            elif callee and callee.is_function and callee not in entries:
                entries[callee] = None
                pending.append(callee)
    return found


def _has_a_body(entry: Entry) -> bool:
    content = entry.content
    return entry.is_function and (not isinstance(content, Function) or bool(content.body.ops))


def _what_there_is(entries: list[Entry]) -> str:
    errors = [entry.content for entry in entries if isinstance(entry.content, IRError)]
    return f" (line {errors[0].line}: {_as_public(errors[0]).reason})" if errors else ""


def _called(name: str, entries: list[Entry], file: str) -> list[Entry]:
    found = [entry for entry in entries if entry.name == name]
    if not found and (numbered := _NUMBERED.fullmatch(name)):
        at = int(numbered[2])
        found = [entry for entry in entries if entry.name == numbered[1]][at - 1 : at]
    broken_sections = [entry for entry in entries if not entry.name]  # it may be in one of these
    if not found and not broken_sections:
        counts = Counter(entry.name for entry in entries)
        names = [each + f" (up to {each}#{n})" * (n > 1) for each, n in counts.items()]
        listed = ", ".join(names[:50]) + ", ..." * (len(names) > 50)
        raise ArgumentError(f"{file} has no function {name!r}; it has: {listed}")
    return found or broken_sections


def _likeness_to_attention(entry: Entry, text: str) -> int:
    """Judged by the names of its ops, which even a function that we cannot read has."""
    names = set(_OP_NAMES.findall(text, *entry.span))
    if any(name.startswith(_FRONT_ENDS) for name in names):
        return 3 if re.search("attention|softmax|exponential", " ".join(names), re.I) else 2
    roles = {OPS[name].role for name in names if name in OPS}
    has_softmax = bool(roles & {Role.SOFTMAX, Role.EXP, Role.EXP2})
    has_product = Role.MATMUL in roles or any(name.startswith("linalg.") for name in names)
    if Role.ATTENTION in roles or (has_softmax and has_product):
        return 3
    return 2 if has_softmax else int(isinstance(entry.content, IRError))


def _with_arguments_checked(function: Function) -> Function:
    for argument in function.body.arguments:
        try:
            _ = argument.type.dtype
        except AttnladderError as error:
            raise UnsupportedIR(function.location, f"argument {argument.name}: {error}") from None
    return function


def _as_public(error: IRError, unknown: Sequence[tuple[int, str]] = ()) -> IRError:
    # Looked for only now: a dump has thousands of unknown ops.
    hint = _instead_of(error.reason.split()[-1]) if isinstance(error, UnknownOp) else ""
    if unknown and not isinstance(error, UnknownOp):
        unknown = [*unknown, (error.line, error.reason.partition("\n")[0])]
    return IRError(error.location, error.reason + hint + counted(unknown))


def _instead_of(name: str) -> str:
    if name.startswith(_FRONT_ENDS):
        return "; `iree-compile --compile-to=input` may lower it to ops that run here"
    similar = difflib.get_close_matches(name, OPS, n=1, cutoff=0.9)
    return f"; did you mean {similar[0]}?" if similar else ""


def examples() -> dict[str, str]:
    """The text of each module that ships with the package, by name."""
    files = resources.files("attnladder.reference.ir").joinpath("examples").iterdir()
    return {
        file.name.removesuffix(".mlir"): file.read_text(encoding="utf-8")
        for file in sorted(files, key=lambda file: file.name)
        if file.name.endswith(".mlir")
    }
