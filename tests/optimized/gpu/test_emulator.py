"""A student's own kernel: it runs, its work is counted, and each fault names its line."""

import numpy as np
import pytest

from attnladder.emulator import CompileError, KernelFault, RawKernel
from attnladder.optimized.gpu.emulator import build

TRANSPOSE = """
extern "C" __global__ void transpose(const float* x, float* y, int n) {
  __shared__ float tile[32][32 + PADDING];
  int row = blockIdx.y * 32, column = blockIdx.x * 32;
  tile[threadIdx.y][threadIdx.x] = x[(row + threadIdx.y) * n + column + threadIdx.x];
  __syncthreads();
  y[(column + threadIdx.y) * n + row + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}"""
SUM = """
template <class T> __global__ void sum(const T* x, T* total, T scale) {
  extern __shared__ T partial[];
  T value = scale * x[blockIdx.x * blockDim.x + threadIdx.x];
  for (int step = warpSize / 2; step; step /= 2) value += __shfl_down_sync(~0ull, value, step);
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = value;
  __syncthreads();
  if (threadIdx.x < blockDim.x / warpSize) atomicAdd(total, partial[threadIdx.x]);
}"""


def run(body, threads=64, blocks=1):
    """`body` starts on line 2. `x` is 0, 1, 2, ... and `t` the thread."""
    head = "__global__ void f(float* x) { __shared__ float a[64], b[64]; int t = threadIdx.x;"
    x = np.arange(64, dtype=np.float32)
    RawKernel(f"{head}\n{body}\n}}", "f")((blocks,), (threads,), (x,))
    return x


@pytest.mark.parametrize(("padding", "conflicts"), [(0, 4 * 32 * 31), (1, 0)])
def test_a_transpose_and_its_counts(padding, conflicts):
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    y = np.zeros_like(x)
    kernel = RawKernel(TRANSPOSE, "transpose", (f"-DPADDING={padding}", "--use_fast_math"))
    counts = kernel((2, 2), (32, 32), (x, y, 64))
    np.testing.assert_array_equal(y, x.T)
    assert counts.global_bytes_read == counts.global_bytes_written == x.nbytes
    assert counts.shared_bytes_read == counts.shared_bytes_written == x.nbytes
    assert counts.global_sectors_read == counts.global_sectors_written == x.nbytes // 32
    assert (counts.barriers, counts.bank_conflicts) == (4, conflicts)


@pytest.mark.parametrize(("wave_size", "shuffles"), [(32, 3 * 4 * 5), (64, 3 * 2 * 6)])
def test_a_template_with_shuffles_atomics_and_dynamic_shared_memory(wave_size, shuffles):
    x, total = np.arange(384, dtype=np.float32), np.zeros(1, np.float32)
    kernel = RawKernel(SUM, "sum<float>", wave_size=wave_size)
    counts = kernel((3,), (128,), (x, total, np.float32(2)), shared_mem=16)
    assert (total[0], counts.shuffles) == (2 * x.sum(), shuffles)
    with pytest.raises(KernelFault, match=r"byte 4 of dynamic shared memory, which has 4"):
        kernel((3,), (128,), (x, total, np.float32(2)), shared_mem=4)


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("a[t] = t;\nx[t] = a[(t + 32) % 64];", "missing barrier.* shared `a`", 2),
        ("a[t] = t;\nx[t] = a[t ^ 1];", "missing barrier: thread 1 writes .* thread 0 read", 2),
        ("a[t] = t;\n__syncthreads();\nx[t] = a[t % 32];\na[t] = 0;", "missing barrier", 4),
        ("a[0] = t;", "missing barrier: thread 1 writes .* thread 0 wrote", 2),
        ("if (t < 32)\n__syncthreads();", "divergent barrier.*thread 32, which has returned", 3),
        ("if (t % 2) __syncthreads();\nelse __syncthreads();", "barrier.*waits elsewhere", 3),
        ("if (t % 2) x[t] = __shfl_xor_sync(~0u, t, 1);", "divergent shuffle", 2),
        ("if (t % 2) __syncwarp();\n__syncthreads();", "divergent vote", 2),
        ("x[t + 1] = 0;", "thread 63 writes 4 bytes at byte 256 of argument 0, which has 256", 2),
        ("\nx[t] = x[t - 1];", "thread 0 reads 4 bytes at byte -4 of argument 0", 3),
        ("x[t * 100000000ll] = 0;", "out of bounds: thread 1 writes", 2),
        ("a[t + 1] = 0;", "out of bounds: thread 63 indexes an array with 64", 2),
        ("float* volatile p = a;\np[t + 1] = 0;", "byte 256 of shared `a`, which has 256", 3),
        ("float own[4];\nown[t] = 1; x[t] = own[0];", "indexes an array with 4", 3),
        (
            "if (t) b[t] = 1;\n__syncthreads();\nx[t] = b[t];",
            "unwritten .* byte 0 of shared `b`",
            4,
        ),
        ("if (!blockIdx.x) a[t] = 1;\nx[t] = a[t];", r"unwritten .* in block \(1, 0, 0\)", 3),
        ("store(x + 1, load<4>(x));", "misaligned: thread 0 moves 16 bytes at byte 4", 2),
        ("\nassert(t < 9);", "assertion failed in thread 9: t < 9", 3),
        ("memset(x, 0, 260);", "writes 260 bytes at byte 0 of argument 0", 2),
        ("if (!t) a[0] = 0; __syncthreads(); atomicAdd(a, 1);\nif (!t) *x = *a;", "barrier", 2),
        ("x[t] += x[63 - t];", "missing barrier: .* of argument 0", 2),
        ("x[t] = blockIdx.x;", r"race between blocks: .* block \(0, 0, 0\) also writes", 2),
        ("x[t] = 1 / t;", "division by zero", 2),
        ("float c[4];\nmfma_f16({}, {}, c);", "needs a full wave of 64 lanes", 3),
    ],
)
def test_faults(body, message, line):
    with pytest.raises(KernelFault, match=message) as caught:
        run(body, blocks=2)
    assert (caught.value.file, caught.value.line) == ("kernel.cu", line)
    assert body.split("\n")[line - 2] in str(caught.value)
    assert run("x[t] += 1;")[-1] == 64  # and the process goes on


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a[t] = t;\n__syncwarp();\nx[t] = a[t ^ 1];", np.arange(64) ^ 1),
        ("if (t >= 8) return;\na[t] = t; __syncwarp(255); x[t] = a[7 - t];", np.r_[7:-1:-1, 8:64]),
        ("if (t % 32 < 2) x[t] = __shfl_xor_sync(3, t, 1);", np.r_[1, 0, 2:32, 33, 32, 34:64]),
        ("x[t] = __shfl_up_sync(~0u, t, 1, 4);", np.arange(64) - (np.arange(64) % 4 > 0)),
        ("x[t] = __popc(__ballot_sync(~0u, t < 35));", [32] * 32 + [3] * 32),
        ("if (!t) memset(a, 0, sizeof a); __syncthreads(); x[t] = a[t];", np.zeros(64)),
        (
            "static __shared__ int m; if (!t) m = 0; __syncthreads(); atomicMax(&m, t);"
            "__syncthreads(); x[t] = m;",
            [63] * 64,
        ),
        (
            "x[t] = __fmul_rn(2, __byte_perm(0x03020100, 0x07060504, t % 8 * 0x10));",
            np.arange(64) % 8 * 512,
        ),
        ("static const float table[] = {5, 7}; x[t] = table[t % 2];", [5, 7] * 32),
    ],
)
def test_sound_kernels_raise_no_alarm(body, expected):
    np.testing.assert_array_equal(run(body), expected)


@pytest.mark.parametrize(
    "body",
    [
        "float own[32]; for (int i = 0; i < 40; i++) store(own + i, Words<1>{7});",
        "volatile float huge[1 << 18]; huge[t] = 1; x[t] = huge[t];",
    ],
)
def test_a_wrecked_stack_is_a_fault_too(body):
    with pytest.raises(KernelFault, match="local array"):
        run(body)
    assert run("x[t] += 1;")[-1] == 64


TILES = """for (int first = 0; first < 64; first += 32) {
  a[t] = x[first + t % 32];
  __syncthreads();  // filled
  b[t] = a[63 - t];
  __syncthreads();  // used
}"""


@pytest.mark.parametrize(
    ("barrier", "advice"),
    [
        ("filled", "after kernel.cu:3, and before kernel.cu:5."),
        ("used", "after kernel.cu:5, and before kernel.cu:3 runs again."),
    ],
)
def test_a_race_says_where_the_barrier_belongs(barrier, advice):
    with pytest.raises(KernelFault) as caught:
        run(TILES.replace(f"__syncthreads();  // {barrier}", ""))
    assert str(caught.value).endswith(f"A barrier belongs {advice}")


def test_the_usual_trappings_of_a_cuda_file():
    code = """#include <cuda_runtime.h>
        #include <cuda_fp16.h>
        #include <algorithm>
        extern __shared__ int staged[];
        struct Line { int2 ends; };
        __global__ void f(int* x) {
          staged[threadIdx.x] = Line{make_int2(std::max(*x, 7), 0)}.ends.x;
          *x = staged[threadIdx.x];
        }"""
    kernel, x = RawKernel(code, "f"), np.zeros(1, np.int32)
    kernel((1,), (1,), (x,), shared_mem=4)
    assert x[0] == 7
    with pytest.raises(TypeError, match="points to int32, but the array is int64"):
        kernel((1,), (1,), (np.arange(1),), shared_mem=4)


@pytest.mark.parametrize(
    ("helper", "message"),
    [
        ("float g(float);", "undefined reference"),
        ("float g(float) {}", "return"),
        ("float g(float x) { __shared__ float big[20000]; return big[int(x)]; }", "80000 bytes"),
    ],
)
def test_what_a_device_compiler_would_refuse(helper, message):
    kernel = RawKernel(helper + "__global__ void f(float* x) { *x = g(*x); }", "f")
    with pytest.raises(CompileError, match=message):
        kernel((1,), (1,), (np.zeros(1, np.float32),))


def test_arguments_are_checked():
    kernel, x = RawKernel(SUM, "sum<float>"), np.zeros(32, np.float32)
    for args, message in [
        ((x, x), "takes 3 arguments"),
        ((x, x, 2.0), "argument 2 must be one np.float32, not float64"),
        ((x.astype(float), x, np.float32(1)), "points to float32, but the array is float64"),
        (([0.0], x, np.float32(1)), "takes a NumPy array"),
    ]:
        with pytest.raises(TypeError, match=message):
            kernel((1,), (32,), args, shared_mem=4)
    with pytest.raises(KernelFault, match="read-only: thread 0 writes to argument 1"):
        kernel((1,), (32,), (x, np.broadcast_to(np.float32(0), 1), np.float32(1)), shared_mem=4)
    with pytest.raises(ValueError, match="the most is 1024"):
        kernel((1,), (64, 64), (x, x, np.float32(1)))


def test_a_compile_error_has_the_kernels_own_line():
    with pytest.raises(CompileError, match=r"kernel\.cu:3:.*nothing"):
        run("\nx[t] = nothing;")


def test_without_tracing_it_still_runs_and_says_so(monkeypatch):
    monkeypatch.setattr(build, "why_no_tracing", lambda: "no binutils")
    with pytest.warns(UserWarning, match="neither checked nor counted: no binutils"):
        kernel = RawKernel(SUM, "sum<float>")
    x, total = np.ones(64, np.float32), np.zeros(1, np.float32)
    counts = kernel((1,), (64,), (x, total, np.float32(1)), shared_mem=8)
    assert (total[0], counts.shuffles, counts.shared_bytes_read) == (64, 10, None)


def test_the_share_of_the_threads_that_work():
    code = """__global__ void f(float* x, float* y) {
      __shared__ float a[64];
      if (threadIdx.x == 7 * blockIdx.x) for (int i = 0; i < 64; i++) a[i] = x[i];
      __syncthreads();
      if (threadIdx.x < 16) y[16 * blockIdx.x + threadIdx.x] = a[threadIdx.x];
    }"""
    counts = RawKernel(code, "f")((2,), (64,), tuple(np.ones((2, 64), np.float32)))
    assert counts.thread_shares == {
        **dict.fromkeys(["global_bytes_read", "shared_bytes_written"], 1 / 64),
        **dict.fromkeys(["shared_bytes_read", "global_bytes_written"], 1 / 4),
    }
    assert counts.instructions is None


def test_without_optimising_a_race_is_not_merged_away():
    code = "__global__ void f(float* x) { x[0] = 1; x[0] += 2; }"
    with pytest.raises(KernelFault, match="missing barrier"):
        RawKernel(code, "f", ["-O0"])((1,), (32,), (np.zeros(1, np.float32),))
