"""Rewrite the parts of the docs that come from the code: `python docs/update.py`.

Such a part stands between `<!-- generated: NAME -->` and `<!-- end -->`. A test fails while one is
out of date.
"""

import re
from pathlib import Path

from attnladder.reference.core.options import OPTIONS

PAGES = sorted(Path(__file__).parent.glob("*.md"))


def table(*rows: tuple[str, ...]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def options() -> str:
    rows = [(f"`{name}`", each.meaning, each.feature or "") for name, each in OPTIONS.items()]
    return table(("option", "meaning", "feature"), *rows)


PARTS = {"options": options}


def updated(text: str) -> str:
    def part(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n{PARTS[match[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", part, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        if (text := updated(page.read_text())) != page.read_text():
            page.write_text(text)
            print(f"updated {page.name}")
