"""Rewrite the parts of the docs that come from the code: `python docs/update.py`.

Such a part stands between `<!-- generated: NAME -->` and `<!-- end -->`. A test fails while one is
out of date.
"""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attnladder as al
from attnladder import adapters, emulator
from attnladder.reference.core.options import OPTIONS
from attnladder.reference.ir.modules.function_parser import KINDS
from attnladder.reference.ir.modules.reader import KNOWN_OPS

PAGES = sorted(Path(__file__).parent.glob("*.md"))

# Users are handed these classes and do not construct them, so only their methods are shown.
RETURNED = {"Program", "Report", "Case", "Counts"}
METHODS = {
    "Program": ["random_inputs", "run", "opt", "trace", "materialised"],
    "Report": ["raise_if_failed", "as_dict"],
    "Case": ["save", "load"],
    "KVCache": ["new", "fork", "free", "length", "append", "attend"],
    "BatchPrefillWithPagedKVCacheWrapper": ["plan", "run"],
    "BatchDecodeWithPagedKVCacheWrapper": ["plan"],
    "RawKernel": ["from_ptx", "__call__"],
}


def table(*rows: tuple[str, ...]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def options() -> str:
    rows = [(f"`{name}`", each.meaning, each.feature or "") for name, each in OPTIONS.items()]
    return table(("option", "meaning", "feature"), *rows)


def signatures_of_other_libraries() -> str:
    rows = []
    for stand_in, wrap in (
        (adapters.scaled_dot_product_attention, adapters.from_sdpa),
        (adapters.flash_attn_func, adapters.from_flash_attn_func),
        (adapters.flash_attn_with_kvcache, adapters.from_flash_attn_with_kvcache),
        (adapters.flash_attn_varlen_func, adapters.from_flash_attn_varlen_func),
        (adapters.BatchPrefillWithPagedKVCacheWrapper, adapters.from_flashinfer_prefill),
        (adapters.BatchDecodeWithPagedKVCacheWrapper, adapters.from_flashinfer_decode),
        (adapters.onnx_attention, adapters.from_onnx_attention),
    ):
        adapted = wrap(stand_in)
        limits = ", ".join(f"`{name}={value!r}`" for name, value in adapted.limits.items())
        names = f"`{stand_in.__name__}`", f"`{wrap.__name__}`"
        rows.append((*names, ", ".join(adapted.features), limits or "none"))
    header = "in the library's place", "to check a kernel like it", "its features", "its limits"
    return table(header, *rows)


def ops() -> str:
    by_dialect = defaultdict(list)
    for name in sorted([*KNOWN_OPS, *KINDS]):
        dialect, _, rest = name.partition(".")
        if rest.startswith("aten."):
            dialect, rest = "torch.aten", rest.removeprefix("aten.")
        by_dialect[dialect].append(f"`{rest}`")
    return table(("dialect", "ops"), *((f"`{x}`", ", ".join(y)) for x, y in by_dialect.items()))


def signature(name: str, function: Callable[..., Any]) -> str:
    """The parameters and their defaults, without the types, wrapped to the page's width."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace(repr(al.Product()), "al.Product()")
    return textwrap.fill(text.replace("'", '"'), 96, subsequent_indent="    ")


def public_signatures() -> Iterator[str]:
    for prefix, module in ("al", al), ("al.adapters", adapters), ("emulator", emulator):
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            if callable(value) and not is_error and name not in (*RETURNED, "attention"):
                yield signature(f"{prefix}.{name}", value)
            for method in METHODS.get(name, []):
                yield signature(f"{name}.{method}", getattr(value, method))
        yield ""


def code(*lines: str) -> str:
    return "\n".join(["```text", "\n".join(lines).strip(), "```"])


PARTS = {
    "attention": lambda: code(signature("al.attention", al.attention)),
    "ops": ops,
    "options": options,
    "signatures": lambda: code(*public_signatures()),
    "adapters": signatures_of_other_libraries,
}


def updated(text: str) -> str:
    def part(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n{PARTS[match[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", part, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        if (text := updated(page.read_text())) != page.read_text():
            page.write_text(text)
            print(f"updated {page.name}")
