"""The whole text of each kernel: some constants, then its files in order."""

from functools import cache
from importlib import resources

from attnladder.reference.core.formats import E4M3FNUZ, F16, F32, DType, short_name

_SHARED = "device.cuh", "formats.cuh", "call.cuh"
MFMA_RUNGS = {
    "hip-mfma": ("mfma_f16.hip", F16),
    "hip-mfma-fp8": ("mfma_fp8.hip", E4M3FNUZ),
    "hip-vmfma-fp8": ("vmfma_fp8.hip", E4M3FNUZ),
}


@cache
def simt_source() -> str:
    return joined({}, "simt.cu")


@cache
def mfma_source(
    rung: str,
    *,
    size: int,
    dim: int,
    k: DType | None = None,
    v: DType | None = None,
    out: DType = F16,
    bias: DType = F32,
) -> str:
    """`size` is the instruction's M and N. K and V default to the instruction's own format."""
    file, operand = MFMA_RUNGS[rung]
    k, v = (operand if dtype is None else dtype for dtype in (k, v))
    constants: dict[str, object] = {"SIZE": size, "DIM": dim, "VIRTUAL": int("vmfma" in rung)}
    constants |= format_constants(operand=operand, k=k, v=v, out=out, bias=bias)
    return joined(constants, "mfma_tiles.hip", file, "mfma_attention.hip")


def format_constants(**formats: DType) -> dict[str, str]:
    return {f"{name.upper()}_FORMAT": short_name(dtype).upper() for name, dtype in formats.items()}


def joined(constants: dict[str, object], *files: str) -> str:
    """One text, so that CuPy's cache sees every change. `#line` keeps the files' own lines."""
    folder = resources.files("attnladder.optimized.gpu").joinpath("kernels")
    parts = [f"#define {name} {value}\n" for name, value in constants.items()]
    for file in *_SHARED, *files:
        parts.append(f'#line 1 "{file}"\n' + folder.joinpath(file).read_text("utf-8"))
    return "".join(parts)
