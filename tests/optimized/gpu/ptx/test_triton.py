"""Triton's kernels, compiled by Triton and run here."""

import inspect
import runpy

import numpy as np
import pytest

import attnladder as al
from attnladder import emulator
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32
from support import peer
from support.cases import qkv

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]
triton = peer("triton")
tl = peer("triton.language")


@triton.jit
def flash(q, k, v, out, keys, DIM: tl.constexpr):
    """One head. `k` and `out` are descriptors from the host, and `v` gets one here."""
    v = tl.make_tensor_descriptor(v, [keys, DIM], [DIM, 1], [64, DIM])
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    q = tl.load(q + rows[:, None] * DIM + tl.arange(0, DIM))
    row_max = tl.full([64], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([64], tl.float32), tl.zeros([64, DIM], tl.float32)
    for first in range(0, keys, 64):
        scores = tl.dot(q, k.load([first, 0]).T) * DIM**-0.5
        scores = tl.where(first + tl.arange(0, 64) < keys, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        acc = tl.dot(probs.to(q.dtype), v.load([first, 0]), acc * rescale[:, None])
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
    out.store([tl.program_id(0) * 64, 0], (acc / row_sum[:, None]).to(q.dtype))


@pytest.mark.parametrize(
    ("arch", "dtype", "wanted"),
    [("sm_80", F16, ["mma.sync", "ldmatrix"]), ("sm_90", BF16, ["wgmma", "bulk.tensor"])],
)
def test_flash_attention_with_tensor_descriptors(arch, dtype, wanted):
    q, k, v = qkv(1, 128, 200, 64, dtype=dtype)
    out = np.zeros_like(q)
    k_tiles, out_tiles = (emulator.tensor_descriptor(x[0, 0], [64, 64]) for x in (k, out))
    kernel = emulator.triton(flash, arch=arch)
    counts = kernel[(2,)](q, k_tiles, v, out_tiles, 200, DIM=64)
    al.assert_attention_close(out, q, k, v)
    assert [each for each in wanted if each not in kernel.last_launch.kernel.ptx] == []
    assert counts.global_sectors_written == out.nbytes // 32


@triton.jit
def product(a, b, d):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    d.atomic_add([0, 0], tl.dot(tl.load(a + square), tl.load(b + square)).to(d.dtype))


@pytest.mark.parametrize(
    ("arch", "dtype", "name"),
    [
        ("sm_90", E4M3FN, "WGMMA_F32_64x64x32_F8E4M3FN"),
        ("sm_90", F32, "WGMMA_F32_64x64x8_TF32"),
        ("sm_80", np.int8, "MMA_I32_16x8x32_I8"),
    ],
)
def test_products_that_two_blocks_add_up(arch, dtype, name):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 64))
    d = np.zeros((64, 64), F32)
    tiles = emulator.tensor_descriptor(d, [64, 64])
    counts = emulator.triton(product, arch)[(2,)](a.astype(dtype), b.astype(dtype), tiles)
    np.testing.assert_array_equal(d, 2 * a @ b)
    assert list(counts.matrix_instructions) == [name]


@triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 64, 128)], key=["count"])
@triton.heuristics({"STEP": lambda args: args["x"].stride(0)})
@triton.jit
def copy(x, y, count, scale, STEP: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at * STEP, at < count) * scale, at < count)


def blocks(meta):
    return (triton.cdiv(meta["count"], meta["BLOCK"]),)


def test_a_function_that_launches_on_tensors_runs_as_it_is():
    torch = peer("torch")
    x, y = torch.arange(200, dtype=torch.bfloat16)[::2], torch.zeros(100)
    with emulator.triton_device("sm_80") as launches:
        copy[blocks](x, y, 100, 0.5)
    assert torch.equal(y, x.float() / 2)
    assert [launch.grid for launch in launches] == [(2, 1, 1)]  # the first config that compiles
    assert not copy.cache
    assert triton.runtime.driver._active is None


def test_a_fault_names_the_line_of_python_and_the_argument():
    x, y = np.zeros(200, F32)[::2], np.zeros(99, F32)
    with pytest.raises(emulator.KernelFault, match="at byte 396 of `y`, which has 396") as caught:
        emulator.triton(copy)[blocks](x, y, np.int32(100), 0.5)
    lines, first = inspect.getsourcelines(copy.fn.fn.fn)
    assert (caught.value.file, caught.value.line) == (__file__, first + len(lines) - 1)
    assert lines[-1].strip() in str(caught.value)


def test_a_fault_in_a_copy_of_a_file_names_the_copy(tmp_path):
    text = "import triton\nimport triton.language as tl\n@triton.jit\ndef overrun(x):\n"
    for file in tmp_path / "first.py", tmp_path / "second.py":
        file.write_text(f"{text}    tl.store(x + 1, 0.0)\n")
        with pytest.raises(emulator.KernelFault) as caught:
            emulator.triton(runpy.run_path(str(file))["overrun"])[(1,)](np.zeros(1, F32))
        assert caught.value.file == str(file)


@triton.jit
def dot(x, y, out):
    places = tl.arange(0, 128)
    tl.store(out, tl.sum(tl.load(x + places) * tl.load(y + places)))


def test_lanes_that_round_one_sum_differently_are_no_race():
    x, y = np.random.default_rng(0).standard_normal((2, 128), F32)
    out = np.zeros(1, F32)
    emulator.triton(dot)[(1,)](x, y, out)
    assert out[0] == pytest.approx(x @ y, rel=1e-5)


def test_bad_input():
    x = np.zeros(64, F32)
    with pytest.raises(emulator.CompileError, match="power of 2"):
        emulator.triton(copy.fn)[(1,)](x, x, 64, 1.0, BLOCK=48)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'scale'"):
        emulator.triton(copy)[(1,)](x, x, 64)
    with pytest.raises(TypeError, match=r"must be a @triton\.jit function"):
        emulator.triton(blocks)
    with pytest.raises(TypeError, match="grid must be"):
        emulator.triton(copy)[4]
    assert emulator.triton(copy)[(0,)](x, x, 100, 1.0).global_bytes_read == 0
