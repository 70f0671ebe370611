// Pairs of max and sum, shuffled down. Two padded buffers with one barrier, and a tile of scores.
#include <cuda_runtime.h>
#include <cfloat>

__device__ void merge(float& m, float& s, float other_m, float other_s) {
  float top = max(m, other_m);
  s = s * __expf(m - top) + other_s * __expf(other_m - top);
  m = top;
}

extern "C" __global__ void row_lse(const float* __restrict__ x, float* __restrict__ lse, int n) {
  float m = -FLT_MAX, s = 0;
  for (int j = threadIdx.x; j < n; j += blockDim.x) merge(m, s, x[blockIdx.x * n + j], 1);
  for (int by = 16; by; by >>= 1) {
    float other_m = __shfl_down_sync(0xffffffff, m, by);
    merge(m, s, other_m, __shfl_down_sync(0xffffffff, s, by));
  }
  if (!threadIdx.x) lse[blockIdx.x] = m + __logf(s);
}

#define TILE 64

extern "C" __global__ void attention(const float* q, const float* k, const float* v, float* out,
                                     int M, int N, int D, float scale) {
  __shared__ float ks[2][TILE][33], vs[2][TILE][33];
  const size_t head = blockIdx.y;
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  float mine[32] = {}, acc[32] = {}, m = -INFINITY, l = 0;
  for (int d = 0; d < D; d++) mine[d] = i < M ? q[(head * M + i) * D + d] * scale * 1.44269504f : 0;

  for (int first = 0, side = 0; first < N; first += TILE, side ^= 1) {
    for (int j = t / 32, d = t % 32; j < TILE && d < D; j += 2) {  // a warp for each row
      ks[side][j][d] = first + j < N ? k[(head * N + first + j) * D + d] : 0;
      vs[side][j][d] = first + j < N ? v[(head * N + first + j) * D + d] : 0;
    }
    __syncthreads();
    if (i >= M) continue;
    float s[TILE], old = m, sum = 0;
    for (int j = 0; j < TILE; j++) {
      s[j] = first + j < N ? 0 : -INFINITY;
      for (int d = 0; d < D; d++) s[j] += mine[d] * ks[side][j][d];
      m = fmaxf(m, s[j]);
    }
    for (int j = 0; j < TILE; j++) sum += s[j] = exp2f(s[j] - m);
    l = l * exp2f(old - m) + sum;
    for (int d = 0; d < D; d++) {
      float part = 0;
      for (int j = 0; j < TILE; j++) part += s[j] * vs[side][j][d];
      acc[d] = acc[d] * exp2f(old - m) + part;
    }
  }
  if (i >= M) return;
  for (int d = 0; d < D; d++) out[(head * M + i) * D + d] = acc[d] / l;
}
