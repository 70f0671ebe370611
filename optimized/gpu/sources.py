"""The whole text of each kernel: some constants, then its files in order."""

from functools import cache
from importlib import resources

from attnladder.reference.formats import E4M3FNUZ, F16, F32, DType, short_name

_SHARED = "device.cuh", "formats.cuh", "call.cuh"
MFMA_RUNGS = {
    "hip-mfma": ("mfma_f16.hip", F16),
    "hip-mfma-fp8": ("mfma_fp8.hip", E4M3FNUZ),
    "hip-vmfma-fp8": ("vmfma_fp8.hip", E4M3FNUZ),
}


@cache
def simt_source() -> str:
    return _joined({}, *_SHARED, "simt.cu")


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
    formats = {"OPERAND": operand, "K": k, "V": v, "OUT": out, "BIAS": bias}
    constants: dict[str, object] = {"SIZE": size, "DIM": dim, "VIRTUAL": int("vmfma" in rung)}
    for name, dtype in formats.items():
        constants[f"{name}_FORMAT"] = short_name(operand if dtype is None else dtype).upper()
    return _joined(constants, *_SHARED, "mfma_tiles.hip", file, "mfma_attention.hip")


def _joined(constants: dict[str, object], *files: str) -> str:
    """One text, so that CuPy's cache sees every change. `#line` keeps the files' own lines."""
    folder = resources.files("attnladder.optimized.gpu").joinpath("kernels")
    parts = [f"#define {name} {value}\n" for name, value in constants.items()]
    parts += [f'#line 1 "{file}"\n' + folder.joinpath(file).read_text("utf-8") for file in files]
    return "".join(parts)
