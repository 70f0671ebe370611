"""From a file as people save it to the stretches of IR in it. Lines and columns never move."""

import re
from itertools import accumulate, pairwise

_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")  # in IR that was saved from a log
# A fence starts a line, perhaps in a quotation, or follows the IR's last bracket.
_FENCE = re.compile(
    r"""^(?P<margin>[ \t>]*+)(?:```|~~~)[`~]*+(?:[^\n%\#@{]*+$|mlir)?
      | (?<=[})>])[ \t]*+```[ \t]*+$""",
    re.VERBOSE | re.MULTILINE,
)
_FUNCTION = re.compile(r"""\b(?:func|util)\.func(?:"|\s+(?:\w+\s+)?@)""")
_ALIAS = re.compile(r"^[ \t]*+[#!][\w$.]++[ \t]*+=", re.MULTILINE)
_LANDMARK = re.compile(
    r"""(?P<separator>//[ ]-----(?://[^\n]*|[ \t]*+$)|//[ ]\*\*\*[ ]IR[ ]Dump[^\n]*)
      | //[^\n]* | "(?:[^"\\\n]++|\\.)*+"? | (?P<opener>\{) | (?P<closer>\})""",
    re.VERBOSE | re.MULTILINE,
)

Span = tuple[int, int]


def cleaned(text: str) -> str:
    text = _TERMINAL_COLOUR.sub("", text.removeprefix("\ufeff"))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def sections(text: str) -> tuple[str, list[Span]]:
    """The text without Markdown's margins, and the spans that are each read as a file."""
    # Here and in `_split`, a plain search spares most files a pattern that is far slower.
    fences = list(_FENCE.finditer(text)) if "```" in text or "~~~" in text else []
    if not fences:
        return text, _split(text, 0, len(text))
    edges = [0, *(edge for fence in fences for edge in fence.span()), len(text)]
    between = list(zip(edges[::2], edges[1::2], strict=True))
    pieces = [text[start:end] for start, end in pairwise(edges)]
    for block, fence in enumerate(fences[::2]):
        if margin := (fence["margin"] or "").rstrip():
            at = 4 * block + 2
            pieces[at] = pieces[at].replace("\n" + margin, "\n" + " " * len(margin))
    text = "".join(pieces)
    # Someone who copied a block without its opening fence has the IR on the outside.
    inside = any(_FUNCTION.search(text, *span) for span in between[1::2])
    return text, [
        part
        for span in between[inside::2]
        if _FUNCTION.search(text, *span) or _ALIAS.search(text, *span)
        for part in _split(text, *span)
    ]


def _split(text: str, start: int, end: int) -> list[Span]:
    """Cut at each `// -----` and IR-dump banner, but not inside braces that close later on."""
    if all(text.find(sign, start, end) < 0 for sign in ("// -----", "// ***")):
        return [(start, end)]
    places, depths, depth = [], [], 0
    for landmark in _LANDMARK.finditer(text, start, end):
        depth += (landmark.lastgroup == "opener") - (landmark.lastgroup == "closer")
        if landmark.lastgroup == "separator":
            places.append(landmark.start())
            depths.append(depth)
    lowest_from_here = list(accumulate(reversed(depths), min, initial=depth))[:0:-1]
    cuts, floor = [start], 0
    for place, depth, lowest in zip(places, depths, lowest_from_here, strict=True):
        if depth <= max(floor, lowest):
            cuts.append(place)
            floor = depth
    return list(pairwise([*cuts, end]))
