"""`attention` for CuPy and PyTorch arrays that are on a GPU, which stay there."""

import sys
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.optimized.gpu import call, device, nvidia_plans, plans
from attnladder.reference.core.formats import F32, F64, FP8, DType, float_dtype
from attnladder.reference.problem import Problem

_NVIDIA = nvidia_plans.WGMMA_FP8, nvidia_plans.WGMMA, nvidia_plans.MMA_FP8, nvidia_plans.MMA
GPU_RUNGS = *_NVIDIA, "hip-vmfma-fp8", "hip-mfma-fp8", "hip-mfma", plans.SIMT  # in auto's order


def is_on_gpu(value: Any) -> bool:
    array = value.bytes if isinstance(value, foreign.FP8Bytes) else value
    library = foreign.library_of(array)
    return library == "cupy" or (library == "torch" and array.is_cuda)


def attend(rung: str, arrays: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any] | None:
    """`(out, lse)`, or None if this is not for the GPU. `arrays` are q, k, v, mask and bias."""
    if rung not in ("auto", *GPU_RUNGS) or device.what_is_missing(plans.SIMT):
        return None
    foreign.refuse_gradients(**arrays)
    bits = {name: _bits(value) for name, value in arrays.items() if is_on_gpu(value)}
    if len({array.device.id for array, _ in bits.values()}) > 1:
        raise ValueError(f"{', '.join(bits)} must be on the same GPU")
    # `Problem` checks shapes and dtypes on stand-ins that hold one element each.
    host = {name: value for name, value in arrays.items() if name not in bits}
    host = foreign.operands(**host) | {
        name: np.broadcast_to(np.zeros((), dtype), array.shape)
        for name, (array, dtype) in bits.items()
    }
    problem = Problem(**host, **options)

    with bits["q"][0].device:
        able = (
            name
            for name in GPU_RUNGS
            if (rung == name or (rung == "auto" and _suits(name, problem)))
            and not (device.what_is_missing(name) or plans.refusal(name, problem))
        )
        if (chosen := next(able, None)) is None:
            return None
        resident = {name: _as_in(problem, name, *found) for name, found in bits.items()}
        out, lse, _ = device.run(chosen, problem, resident)
        out = out if problem.layout == "bhsd" else out.swapaxes(1, 2)
        return _like(arrays["q"], out, problem.out_dtype), _like(arrays["q"], lse, F32)


def _suits(rung: str, problem: Problem) -> bool:
    """Whether `auto` may pick a rung that can take the problem."""
    if problem.config.names_instruction:
        return True
    if rung in (nvidia_plans.WGMMA, nvidia_plans.WGMMA_FP8):  # until they have run on hardware
        return False
    # Hopper turns this rung's instruction into f16 ones.
    return rung != nvidia_plans.MMA_FP8 or device.capability() != 90


def _bits(value: Any) -> tuple[Any, DType]:
    """A CuPy array of the same memory, and the dtype that it holds."""
    if isinstance(value, foreign.FP8Bytes):
        return _bits(value.bytes)[0], value.dtype
    if foreign.library_of(value) == "cupy":
        return value, value.dtype
    torch = sys.modules["torch"]
    dtype = np.dtype(np.bool_) if value.dtype == torch.bool else float_dtype(value.dtype)
    if dtype.isbuiltin != 1:
        value = value.detach().view(torch.uint8 if dtype in FP8 else torch.int16)
    # DLPack also makes each library's current stream wait for the other's.
    with torch.cuda.device(value.device):
        return sys.modules["cupy"].from_dlpack(value.detach()), dtype


def _as_in(problem: Problem, name: str, array: Any, dtype: DType) -> Any:
    """The view of a device array that `problem` made of its stand-in."""
    if name in "qkv":
        return array if problem.layout == "bhsd" else array.swapaxes(1, 2)
    narrowed = call.saturated(array) if dtype == F64 else array
    return sys.modules["cupy"].broadcast_to(narrowed, getattr(problem, name).shape)


def _like(template: Any, bits: Any, dtype: DType) -> Any:
    if foreign.library_of(getattr(template, "bytes", template)) == "torch":
        torch = sys.modules["torch"]
        return torch.from_dlpack(bits.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    return foreign.FP8Bytes(bits, dtype) if dtype in FP8 else bits.view(dtype)
