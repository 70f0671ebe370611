"""Whole .cu files through NVIDIA's compiler."""

import math

import numpy as np
import pytest

from attnladder.emulator import CompileError, KernelFault, tensor_map
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32
from support.gpu.ptx import cuda

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)

WHOLE_FILE = r"""
#include <torch/types.h>
#include <cublas_v2.h>
#include "helper.cuh"
using namespace at;
__constant__ float offset;
namespace ours {
template <class T, int N>
__global__ void scale(const T* x, T* y, float factor) {
  __shared__ T tile[N];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 2) printf("%d %.1f\n", N, factor);
  y[threadIdx.x] = doubled(tile, N - 1 - threadIdx.x) * factor + offset;
}
}
static cublasHandle_t handle;
torch::Tensor forward(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda(), "}");
  ours::scale<float, 8><<<1, 8>>>(x.data_ptr<float>(), x.data_ptr<float>(), 1);
  return x;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
int main() { forward(torch::zeros({8})); }
"""


def test_a_whole_file_whose_host_code_lacks_its_headers(tmp_path, capfd):
    helper = "\n__device__ __noinline__ float doubled(const float* x, int i) { return 2 * x[i]; }"
    (tmp_path / "helper.cuh").write_text(helper)
    kernel = cuda(WHOLE_FILE, "ours::scale<float, 32>", [f"-I{tmp_path}"])
    x, y = np.arange(64, dtype=F32), np.zeros(64, F32)
    kernel.variables["offset"].view(F32)[0] = 1
    kernel((1,), (32,), (x, y, np.float32(3)))
    np.testing.assert_array_equal(y[:32], 6 * x[31::-1] + 1)
    assert capfd.readouterr().out == "32 3.0\n"
    assert kernel.resources.static_shared_bytes == 128
    assert kernel.resources.registers > 0

    with pytest.raises(TypeError, match="argument 0 points to float32, but the array is float16"):
        kernel((1,), (32,), (x.astype(F16), y, np.float32(3)))
    with pytest.raises(KernelFault, match=r"byte 128 of shared `tile`.*\n.*tile\[thr") as caught:
        kernel((1,), (33,), (x, y, np.float32(3)))
    assert (caught.value.file, caught.value.line) == ("kernel.cu", 11)
    with pytest.raises(KernelFault, match=r"unwritten.*\n.*helper\.cuh:2: .*return 2 \* x"):
        kernel((1,), (8,), (x, y, np.float32(3)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("*x = nothing;", r'kernel\.cu\(2\): error: identifier "nothing" is undefined'),
        ('asm volatile("bar.snyc 0;");', r"(?s)snyc.*from kernel\.cu:2"),
        ('asm volatile("pmevent 1;");', r"(?s)pmevent is unknown.*from kernel\.cu:2"),
    ],
)
def test_what_does_not_compile_names_the_users_line(body, message):
    with pytest.raises(CompileError, match=message):
        cuda(f"__global__ void f(float* x) {{\n{body}\n}}")((1,), (1,), (None,))


def test_ptxas_reports_spills():
    code = """__global__ void f(float* x, int n) {
      float own[64];
      x += 64 * threadIdx.x;
      for (int i = 0; i < 64; i++) own[i] = x[i];
      for (int j = 0; j < n; j++) {
        #pragma unroll
        for (int i = 0; i < 64; i++) own[i] *= own[(i + 7) % 64];
      }
      for (int i = 0; i < 64; i++) x[i] = own[i];
    }"""
    found = cuda(code.replace("void", "void __launch_bounds__(1024, 2)")).resources
    assert found.registers <= 32
    assert min(found.spill_store_bytes, found.spill_load_bytes, found.stack_bytes) > 0
    assert found.occupancy(1024).share == 1


LIBRARIES = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;

__global__ void f(const float* x, float* out, float* totals) {
  using Reduce = cub::BlockReduce<float, 64>;
  using Scan = cub::BlockScan<float, 64>;
  __shared__ Reduce::TempStorage reduce;
  __shared__ Scan::TempStorage scan;
  __shared__ cub::WarpReduce<float>::TempStorage warps[2];
  __shared__ float staged[64];
  const int t = threadIdx.x;
  __pipeline_memcpy_async(staged + t, x + t, 4);
  __pipeline_commit(), __pipeline_wait_prior(0);
  cg::this_thread_block().sync();
  const float a = staged[t], b = staged[63 - t];
  auto eight = cg::tiled_partition<8>(cg::this_thread_block());
  const half2 pair = __hfma2(__floats2half2_rn(a, b), __float2half2_rn(2), __floats2half2_rn(b, a));
  float sums;
  Scan(scan).InclusiveSum(a, sums);
  const float results[] = {
      expf(a), logf(fabsf(a)), tanhf(a), erff(a), sinf(1e6f * a), powf(fabsf(a), b),
      float(exp(double(a))), __low2float(pair), __high2float(h2exp(pair)),
      float(__nv_bfloat16(a) * __nv_bfloat16(b)), float(__nv_fp8_e4m3(a)),
      cg::reduce(eight, a, cg::greater<float>()), cg::inclusive_scan(eight, a), sums};
  for (int i = 0; i < 14; i++) out[64 * i + t] = results[i];
  const float largest = Reduce(reduce).Reduce(a, cub::Max());
  const float of_warp = cub::WarpReduce<float>(warps[t / 32]).Sum(a);
  if (t == 0) totals[0] = largest;
  if (t % 32 == 0) atomicAdd(totals + 1, of_warp);
}"""


def test_libm_narrow_formats_cooperative_groups_and_cub():
    a = (RNG.integers(1, 64, 64) * RNG.choice([-1, 1], 64) / 32).astype(F32)
    out, totals = np.zeros((14, 64), F32), np.zeros(2, F32)
    cuda(LIBRARIES)((1,), (64,), (a, out, totals))
    a, b, eights = a.astype(float), a[::-1].astype(float), a.reshape(8, 8)
    erf = np.vectorize(math.erf)
    expected = [np.exp(a), np.log(abs(a)), np.tanh(a), erf(a), np.sin(1e6 * a), abs(a) ** b]
    expected += [np.exp(a), 2 * a + b, np.exp(2 * b + a).astype(F16), (a * b).astype(BF16)]
    expected += [a.astype(E4M3FN), eights.max(1).repeat(8), eights.cumsum(1).ravel(), a.cumsum()]
    np.testing.assert_allclose(out, [each.astype(float) for each in expected], 1e-6, 1e-7)
    assert totals.tolist() == [a.max(), a.sum()]


WMMA = """
#include <mma.h>
using namespace nvcuda::wmma;
template <class T, class Stored, int M, int N, int K, class Layout>
__device__ void product(const float* a, const float* b, float* d) {
  __shared__ __align__(32) Stored a_tile[32 * 32], b_tile[32 * 32];
  for (int i = threadIdx.x; i < 1024; i += 32) a_tile[i] = a[i], b_tile[i] = b[i];
  __syncwarp();
  fragment<matrix_a, M, N, K, T, row_major> x;
  fragment<matrix_b, M, N, K, T, Layout> y;
  fragment<accumulator, M, N, K, float> acc;
  load_matrix_sync(x, a_tile, 32), load_matrix_sync(y, b_tile, 32);
  load_matrix_sync(acc, a, 32, mem_row_major);
  mma_sync(acc, x, y, acc);
  for (int i = 0; i < acc.num_elements; i++) acc.x[i] *= 2;
  store_matrix_sync(d, acc, 32, mem_row_major);
}
__global__ void f(const float* a, const float* b, float* d) {
  product<half, half, 16, 16, 16, col_major>(a, b, d);
  product<half, half, 32, 8, 16, row_major>(a, b, d + 1024);
  product<__nv_bfloat16, __nv_bfloat16, 8, 32, 16, row_major>(a, b, d + 2048);
  product<precision::tf32, float, 16, 16, 8, row_major>(a, b, d + 3072);
}"""


def test_wmma():
    a, b = RNG.integers(-8, 8, (2, 32, 32)).astype(F32)
    d = np.zeros((4, 32, 32), F32)
    counts = cuda(WMMA)((1,), (32,), (a, b, d))
    cases = (16, 16, 16, b.T), (32, 8, 16, b), (8, 32, 16, b), (16, 16, 8, b)
    for got, (m, n, k, right) in zip(d, cases, strict=True):
        np.testing.assert_array_equal(got[:m, :n], 2 * (a[:m, :k] @ right[:k, :n] + a[:m, :n]))
    assert sum(counts.matrix_instructions.values()) == 4


def test_a_wmma_accumulator_has_the_layout_that_kernels_count_on():
    """It is not documented, but kernels that scale its rows rely on its being two mma tiles."""
    code = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void f(const float* x, float* held) {
      fragment<accumulator, 16, 16, 16, float> acc;
      load_matrix_sync(acc, x, 16, mem_row_major);
      for (int i = 0; i < 8; i++) held[8 * threadIdx.x + i] = acc.x[i];
    }"""
    held, (lane, i) = np.zeros((32, 8), F32), np.indices((32, 8))
    cuda(code)((1,), (32,), (np.arange(256, dtype=F32), held))
    row, column = lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8
    np.testing.assert_array_equal(held, 16 * row + column)


TMA = """
#include <cuda.h>
#include <cuda/barrier>
#include <cuda/ptx>
using Barrier = cuda::barrier<cuda::thread_scope_block>;
namespace ptx = cuda::ptx;
__global__ void f(const __grid_constant__ CUtensorMap from,
                  const __grid_constant__ CUtensorMap to) {
  __shared__ alignas(128) float tile[4][8];
  __shared__ Barrier barrier;
  if (threadIdx.x == 0) init(&barrier, 32);
  __syncthreads();
  const int corner[] = {4, 5};
  if (threadIdx.x == 0) {
    auto handle = cuda::device::barrier_native_handle(barrier);
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &from, corner, handle);
    cuda::device::barrier_expect_tx(barrier, sizeof tile);
  }
  barrier.arrive_and_wait();
  tile[threadIdx.x / 8][threadIdx.x % 8] += 1;
  ptx::fence_proxy_async(ptx::space_shared);
  __syncthreads();
  if (threadIdx.x == 0) {
    ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &to, corner, tile);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
  }
}"""


def test_tma_and_an_mbarrier_through_libcudacxx():
    x, y = np.arange(128, dtype=F32).reshape(8, 16), np.zeros((16, 16), F32)
    maps = tensor_map(x, (4, 8)), tensor_map(y, (4, 8))
    cuda(TMA, arch="sm_90")((1,), (32,), maps, reachable={"x": x, "y": y})
    expected = np.zeros_like(y)
    expected[5:9, 4:12] = 1
    expected[5:8, 4:12] += x[5:, 4:12]  # the box hangs over the last row
    np.testing.assert_array_equal(y, expected)
