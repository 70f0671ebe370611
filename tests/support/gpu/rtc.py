"""Compiles standard input with hiprtc or NVRTC, which share an interface, and prints the log.

Usage: rtc.py LIBRARY OUTPUT OPTION...
It runs as a process of its own, because hiprtc needs a newer libstdc++ than NumPy may have loaded.
"""

import ctypes
import sys
from pathlib import Path


def main(library_path, output, *options):
    library = ctypes.CDLL(library_path)
    prefix, code = ("nvrtc", "CUBIN") if "nvrtc" in Path(library_path).name else ("hiprtc", "Code")
    code = "PTX" if output.endswith(".ptx") else code
    program = ctypes.c_void_p()

    def call(name, *arguments):
        return getattr(library, prefix + name)(*arguments)

    def get(name):
        size = ctypes.c_size_t()
        call(f"Get{name}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        call(f"Get{name}", program, buffer)
        return buffer.raw[: size.value]

    call("CreateProgram", ctypes.byref(program), sys.stdin.buffer.read(), b"kernel", 0, None, None)
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = call("CompileProgram", program, len(options), encoded)
    print(get("ProgramLog").rstrip(b"\0").decode(), end="")
    if not status:
        Path(output).write_bytes(get(code))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
