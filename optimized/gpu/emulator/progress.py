"""A bar for a launch that takes long. It shows only in a terminal or a notebook."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

QUIET_SECONDS = 2.0


@contextmanager
def shown(name: str, blocks: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call, as often as may be, with the number of blocks that are done."""
    due = time.monotonic() + QUIET_SECONDS
    draw: Callable[[int], None] | None = None

    def report(done: int) -> None:
        nonlocal due, draw
        if time.monotonic() >= due:
            draw = draw or _start(name, blocks, stack)
            draw(done)
            due = time.monotonic() + 0.2

    with ExitStack() as stack:
        yield report


def _start(name: str, blocks: int, stack: ExitStack) -> Callable[[int], None]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if console.is_jupyter:  # where rich's own bar needs ipywidgets
        stack.callback(print, "\r" + " " * (len(name) + 60), end="\r")
        return lambda done: print(
            f"\remulating {name}: {done} of {blocks} blocks", end="", flush=True
        )
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = stack.enter_context(bar).add_task(f"emulating {escape(name)}", total=blocks)
    return lambda done: bar.update(task, completed=done, refresh=True)
