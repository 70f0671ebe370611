"""An exception in a student's process, put into words that lead to the student's own line."""

import os
import re
import traceback
from pathlib import Path
from typing import Any

FRAMES_SHOWN = 3
_HINTS = {
    "EOFError": "nobody is there to answer input()",
    "ModuleNotFoundError": "only this one file is handed in, and it may need only NumPy",
    "SystemExit": "a function must return its result, not exit",
}
# A C compiler's first error, and its excerpt. What follows is mostly that error's echo.
_FIRST_ERROR = re.compile(r"(?s:.*?): error: .*(\n .*)*")


class Missing(Exception):
    """The file does not define what a part needs. The message says why."""


def explain(error: BaseException, file: Path) -> dict[str, Any]:
    """The reply to a request that failed. Unless it `says_all`, the grader adds the call."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).name == file.name]
    kind, text = type(error).__name__, str(error)  # by name, since the emulator may not be loaded
    says_all = True
    if kind == "NotImplementedError" and own:
        text = f"{own[-1].name.rpartition('.')[2]} is not written yet"
    elif kind == "KernelFault" and "not written yet" in text:
        text = f"line {vars(error)['line']} is not written yet"
    elif kind == "CompileError" and file.suffix == ".py" and text.endswith("not written yet"):
        text = "the kernel is not written yet"
    elif kind in ("BuildError", "CompileError"):
        first = _FIRST_ERROR.match(text)
        text = f"it does not compile:\n{first[0] if first else text}"
    elif isinstance(error, SyntaxError):
        text = f"it does not compile:\n{''.join(traceback.format_exception_only(error)).rstrip()}"
    elif not isinstance(error, Missing):
        if kind not in ("Refused", "KernelFault"):
            text = "".join(traceback.format_exception_only(error)).strip()
        text += "".join(f"\n  {file.name}:{at.lineno}: {at.line}" for at in own[-FRAMES_SHOWN:])
        text += f"\n{_HINTS[kind]}" if kind in _HINTS else ""
        if "SlowMemory" in text:
            text += "\nk and v can only be sliced here: leave them untyped, and use k[first:stop]"
        says_all = False
    text = text.replace(f"{file.parent}{os.sep}", "")
    return {"error": text, "says_all": says_all, "does_not_compile": kind == "CompileError"}
