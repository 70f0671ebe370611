"""The compilers that CuPy uses, run with its options and no GPU. `.ci/gpu-tools` installs them."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from support import ROOT, missing

TOOLS = ROOT / "build/gpu-tools"
CUPY_ON_ROCM = "--std=c++17", "-fcuda-flush-denormals-to-zero"
CUPY_ON_CUDA = "--std=c++17", "-ftz=true", "--device-as-default-execution-space"
CROSS_LANE = r"ds_b?permute|ds_swizzle|v_permlane|v_readlane|v_writelane|\w+_dpp"


@dataclass(frozen=True)
class HipKernel:
    warnings: str
    instructions: list[str]  # each with its operands; labels such as <L3>: are among them
    resources: dict[str, int]  # the code object's metadata: vgpr_count and so on

    def count(self, pattern):
        return sum(bool(re.match(pattern, line)) for line in self.instructions)

    @property
    def tile_step(self):
        """An MFMA kernel's path through an unmasked tile.

        It is the basic blocks that hold an MFMA, the search for the max, or a use of LDS. That
        leaves out the prefetch of the next tile, the masks, and all outside the loop.
        """
        blocks = re.split(r"^(?:<L\d+>:|s_c?branch.*)$", "\n".join(self.instructions), flags=re.M)
        kept = (block for block in blocks if re.search("v_mfma|v_max3|ds_read|ds_write", block))
        return replace(self, instructions=[line for block in kept for line in block.splitlines()])

    @property
    def spills(self):
        """Registers that did not fit, and the bytes of scratch memory: whichever is not 0."""
        names = "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"
        return {name: self.resources[name] for name in names if self.resources[name]}


@dataclass(frozen=True)
class CudaKernel:
    log: str
    cubin: bytes

    @cached_property
    def sass(self):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.cubin)
            return _run(_tool("cuda/nvidia/cu13/bin/nvdisasm"), "-c", file.name)

    def count(self, pattern):
        return len(re.findall(rf"\s{pattern}", self.sass))

    @property
    def spills(self):
        names = "stack frame", "spill stores", "spill loads"
        found = {name: int(re.search(rf"(\d+) bytes {name}", self.log)[1]) for name in names}
        return {name: size for name, size in found.items() if size}


@cache
def compile_hip(source, arch="gfx942"):
    """With hiprtc."""
    options = f"--offload-arch={arch}", *CUPY_ON_ROCM
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernel.hsaco")
        log = _compile("rocm/lib/libhiprtc.so", source, code, *options)
        listing = _run(_tool("rocm/bin/llvm-objdump"), "-d", "--symbolize-operands", code)
        notes = _run(_tool("rocm/bin/llvm-readelf"), "--notes", code)
    instructions = re.findall(r"(?:^\t|^\w+ (?=<L))(.+?)\s*(?://.*)?$", listing, re.MULTILINE)
    return HipKernel(log, instructions, _resources(notes))


@cache
def compile_with_clang(source, arch):
    """For a target that is newer than the hiprtc to be had. hip_prelude.h stands in for HIP."""
    prelude = Path(__file__).with_name("hip_prelude.h")
    options = "-x", "hip", f"--offload-arch={arch}", "--cuda-device-only", "-nogpulib", "-nogpuinc"
    options += "-O3", "-S", "-o", "-", "-Werror", "-include", prelude
    listing = _run(_tool("clang/bin/clang-22"), *options, *CUPY_ON_ROCM, "-", input=source)
    return HipKernel("", re.findall(r"^\t([a-z].*)$", listing, re.MULTILINE), _resources(listing))


def _resources(metadata):
    found = re.findall(r"\.(\w+_count|\w+_fixed_size): +(\d+)", metadata)
    return {name: int(value) for name, value in found}


@cache
def compile_cuda(source, arch, own_options=()):
    """With NVRTC, for a device of `arch`, such as sm_90. CuPy puts its options last."""
    options = *own_options, "--ptxas-options=-v", *CUPY_ON_CUDA, f"-arch={arch}"
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernel.cubin")
        log = _compile("cuda/nvidia/cu13/lib/libnvrtc.so.13", source, code, *options)
        return CudaKernel(log, code.read_bytes())


def compile_to_ptx(source, arch, own_options=()):
    """What `compile_cuda` gives to the assembler, with the source's line numbers."""
    # NVRTC takes sm_90a over a later sm_90, and stops at PTX only for a `compute_` architecture.
    arch += "a" * (f"-arch={arch}a" in own_options)
    options = [each for each in own_options if not each.startswith("-arch")]
    options += *CUPY_ON_CUDA, "-lineinfo", f"-arch={arch.replace('sm', 'compute')}"
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernel.ptx")
        _compile("cuda/nvidia/cu13/lib/libnvrtc.so.13", source, code, *options)
        return code.read_text()


def _compile(library, source, output, *options):
    script, library = Path(__file__).with_name("rtc.py"), _tool(library)
    return _run(sys.executable, "-I", "-S", script, library, output, *options, input=source)


def _tool(relative):
    if not (TOOLS / relative).exists():
        missing(f"{Path(relative).name} is not installed (.ci/gpu-tools does that)")
    return TOOLS / relative


def _run(*command, input=None):
    finished = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
