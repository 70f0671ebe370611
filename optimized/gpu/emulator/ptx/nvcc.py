"""NVIDIA's compiler, from the extra `ptx`: a whole .cu file in, one kernel's PTX out."""

import importlib.metadata
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from attnladder.optimized.gpu.emulator import build
from attnladder.optimized.gpu.emulator.build import CompileError
from attnladder.optimized.gpu.emulator.ptx import host_code, resources
from attnladder.optimized.gpu.emulator.ptx.program import Program
from attnladder.optimized.gpu.emulator.runtime import Parameter
from attnladder.reference.core.errors import RefusalError

_HERE = Path(__file__).parent
_PACKAGE = "nvidia-cuda-nvcc"
_MAX_ROUNDS = 40  # of standing in for a header, or of leaving out host code
# What PyTorch's extensions and most makefiles turn on. They only let more code compile.
_LENIENT = "--expt-relaxed-constexpr", "--extended-lambda", "--disable-warnings"


def why_unavailable() -> str | None:
    try:
        importlib.metadata.distribution(_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return "this needs NVIDIA's compiler, which the extra `ptx` installs: attnladder[ptx]"
    return build.why_unavailable()


def _tool(name: str) -> Path:
    if reason := why_unavailable():
        raise RefusalError(reason)
    package = importlib.metadata.distribution(_PACKAGE)
    return Path(str(package.locate_file(f"nvidia/cu13/bin/{name}")))


def _run(tool: str, *arguments: str | Path, folder: str | None = None) -> str:
    """What it printed. The host compiler's messages are read here, so they must be in English."""
    done = subprocess.run(
        [_tool(tool), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},
    )
    printed = done.stdout.decode(errors="replace")
    if done.returncode:
        raise CompileError(printed.strip())
    return printed


def compile_kernel(code: str, name: str, options: Sequence[str], arch: str) -> Program:
    """The compiler itself is asked which function `name` means, and what its parameters are."""
    arch = "sm_90a" if arch == "sm_90" else arch  # the same device, with wgmma
    flags = [f"-arch={arch}", f"-ccbin={build.compiler()[0]}", *_LENIENT]
    flags += [option for option in options if not re.match(r"--?(arch|gpu-arch|gencode)", option)]
    if not any(re.match(r"--?std\b", option) for option in options):
        flags.append("-std=c++20")
    question = f'#include "{_HERE / "signature.cuh"}"\n#line 1 "(name)"\nEMU_DESCRIBE({name})\n'
    old_names = f'#include "{_HERE / "old_cub.cuh"}"\n' * bool(re.search(r"\bcub\b", code))
    text, missing = _preprocessed(
        f'{old_names}#line 1 "{build.KERNEL_FILE}"\n{code}\n{question}', flags
    )
    key = importlib.metadata.version(_PACKAGE), flags, text
    path = build.cached(key, ".ptx", lambda to: to.write_text(_ptx(text, flags, missing), "utf-8"))
    ptx = path.read_text("utf-8")

    entry = re.search(r"\bemu_kernel = (?:generic\()?([\w$]+)", ptx)
    described = re.search(r"\bemu_parameters\[\d+\](?: = \{(.*?)\})?", ptx)
    if not entry or not described:
        raise CompileError(f"{name} is not a __global__ function")
    assemble(ptx, entry[1], arch)  # only ptxas reads inline assembly
    program = Program(ptx, entry[1], code)
    fields = [*map(int, re.findall(r"\d+", described[1] or "")), 0, 0]
    program.parameters = [
        Parameter(bytes([kind]), bool(pointee_bytes), pointee_bytes or each.bytes)
        for each, kind, pointee_bytes in zip(
            program.parameters, fields[::2], fields[1::2], strict=False
        )
    ]
    return program


def _preprocessed(text: str, flags: Sequence[str]) -> tuple[str, list[str]]:
    """`text` with its headers in place, and the names of those that had a stand-in."""
    missing: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "source.cu"), Path(scratch, "output.cu")
        source.write_text(text, "utf-8")
        while True:
            try:
                _run(
                    "nvcc", "-E", *flags, f"-Xcompiler=-idirafter,{scratch}/h", source, "-o", output
                )
                return output.read_text("utf-8", "replace").replace(scratch, ""), missing
            except CompileError as error:
                found = re.search(
                    r"error: (?:(\w[\w./+-]*): No such file|'(\w[\w./+-]*)' file not)", str(error)
                )
                header = found and (found[1] or found[2])
                if not header or ".." in header or len(missing) == _MAX_ROUNDS:
                    raise
            missing.append(header)
            stand_in = Path(scratch, "h", header)
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.write_text(f'#include "{_HERE / "stand_in.cuh"}"\n', "utf-8")


def _ptx(text: str, flags: Sequence[str], missing: list[str]) -> str:
    """Host code never runs here, so whatever of it does not compile is left out."""
    complaints = []
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(_MAX_ROUNDS):
            Path(scratch, "source.cu").write_text(text, "utf-8")
            try:
                # The macro stops nvcc from including what the text already has.
                _run(
                    "nvcc",
                    "-ptx",
                    "-lineinfo",
                    "-D__CUDA_RUNTIME_H__",
                    *flags,
                    "source.cu",
                    folder=scratch,
                )
                return (
                    Path(scratch, "source.ptx")
                    .read_text("utf-8", "replace")
                    .replace(f"{Path(scratch).resolve()}/", "")
                )
            except CompileError as error:
                complaints.append(str(error))
            if (shorter := host_code.without_failures(text, complaints[-1])) == text:
                break
            text = shorter
    notes = [complaints[-1]]
    if missing:
        notes.append(f"These headers were not found (-I names a folder): {', '.join(missing)}")
    if len(complaints) > 1:
        first = "\n".join(re.findall(r"(?m)^.*\): error.*", complaints[0])[:5])
        notes.append(
            f"Code that seemed to be the host's was left out, for errors like these:\n{first}"
        )
    raise CompileError("\n\n".join(notes))


def assemble(ptx: str, entry: str, arch: str) -> resources.Resources:
    def make(report: Path) -> None:
        Path(report.parent, "kernel.ptx").write_text(ptx, "utf-8")
        printed = _run(
            "ptxas",
            "-v",
            f"-arch={arch}",
            f"--entry={entry}",
            "kernel.ptx",
            folder=str(report.parent),
        )
        report.write_text(printed, "utf-8")

    _tool("ptxas")
    try:
        path = build.cached((importlib.metadata.version(_PACKAGE), ptx, entry), ".txt", make)
    except CompileError as error:
        if not (found := re.search(r"kernel\.ptx, line (\d+)", str(error))):
            raise
        raise CompileError(f"{error}\n{_origin_of(ptx, int(found[1]))}") from None
    return resources.from_report(path.read_text("utf-8"), entry, arch)


def _origin_of(ptx: str, line: int) -> str:
    """ptxas names a line of PTX, which the user has never seen."""
    lines = ptx.split("\n")[:line]
    text = f"  kernel.ptx:{line}: {' '.join(lines[-1].split())}"
    if places := re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines)):
        file = re.search(rf'\.file\s+{places[-1][0]} "(.*?)"', ptx)
        text += f"\n  from {file[1] if file else '?'}:{places[-1][1]}"
    return text
