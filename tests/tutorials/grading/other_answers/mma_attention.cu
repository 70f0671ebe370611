// Padded tiles of 16 keys, V stored as it is and read by halves, no ldmatrix, and a main.
#include <cuda_fp16.h>

#define ROW (threadIdx.x % 32 / 4)
#define COLUMN (threadIdx.x % 4 * 2)
constexpr int D = 32, PITCH = 40;

__device__ unsigned two(half low, half high) { return __half_as_ushort(low) | unsigned(__half_as_ushort(high)) << 16; }

__device__ void mma(float* d, const unsigned* a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ void read_q(unsigned* a, const half* q, int rows) {
  for (int i = 0; i < 8; i++) {
    const int row = ROW + i % 2 * 8;
    a[i] = row < rows ? *(const unsigned*)&q[row * D + i / 2 * 8 + COLUMN] : 0;
  }
}

__device__ void scores_of(float* s, const unsigned* a, const half* k, int pitch) {
  for (int i = 0; i < 4; i++) {
    const unsigned* b = (const unsigned*)&k[(i / 2 * 8 + ROW) * pitch + i % 2 * 16 + COLUMN];
    mma(s + i / 2 * 4, a + i % 2 * 4, b[0], b[4]);
  }
}

extern "C" __global__ void product(const half* q, const half* k, float* scores) {
  unsigned a[8];
  float s[8] = {};
  read_q(a, q, 16), scores_of(s, a, k, D);
  for (int i = 0; i < 8; i++) scores[(ROW + i / 2 % 2 * 8) * 16 + i / 4 * 8 + COLUMN + i % 2] = s[i];
}

extern "C" __global__ void attention(const half* q, const half* k, const half* v, half* out, int queries, int keys,
                                     int past_len, float scale) {
  __shared__ alignas(16) half tiles[2][16][PITCH];
  const int top = blockIdx.x * 64 + threadIdx.x / 32 * 16, own = (blockIdx.y * queries + top) * D;
  unsigned a[8];
  read_q(a, q + own, queries - top);
  float o[4][4] = {}, m[2] = {-1e30f, -1e30f}, l[2] = {};
  for (int j = 0; j < keys && j < int(blockIdx.x) * 64 + 64 + past_len; j += 16) {
    __syncthreads();
    const int which = threadIdx.x / 64, row = threadIdx.x / 4 % 16, column = threadIdx.x % 4 * 8;
    const half* from = (which ? v : k) + (blockIdx.y * keys + j + row) * D + column;
    *(uint4*)&tiles[which][row][column] = j + row < keys ? *(const uint4*)from : uint4{};
    __syncthreads();

    float s[8] = {};
    scores_of(s, a, tiles[0][0], PITCH);
    for (int r = 0; r < 2; r++) {
      float higher = m[r];
      for (int i = 0; i < 4; i++) {
        const int key = j + i / 2 * 8 + COLUMN + i % 2, at = i / 2 * 4 + 2 * r + i % 2;
        s[at] = key < keys && key <= top + int(ROW) + 8 * r + past_len ? s[at] * scale : -INFINITY;
        higher = fmaxf(higher, s[at]);
      }
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 2));
      const float fade = expf(m[r] - higher);
      m[r] = higher, l[r] *= fade;
      for (int i = 0; i < 8; i++) o[i / 2][2 * r + i % 2] *= fade;
      for (int i = 0; i < 4; i++) {
        const int at = i / 2 * 4 + 2 * r + i % 2;
        l[r] += s[at] = expf(s[at] - higher);
      }
    }
    const unsigned p[4] = {two(s[0], s[1]), two(s[2], s[3]), two(s[4], s[5]), two(s[6], s[7])};
    for (int n = 0; n < 4; n++) {
      const half* b = &tiles[1][COLUMN][8 * n + ROW];
      mma(o[n], p, two(b[0], b[PITCH]), two(b[8 * PITCH], b[9 * PITCH]));
    }
  }
  for (int r = 0; r < 2; r++) {
    l[r] += __shfl_xor_sync(~0u, l[r], 1);
    l[r] += __shfl_xor_sync(~0u, l[r], 2);
    for (int i = 0; i < 8 && top + ROW + 8 * r < queries; i++) {
      out[own + (ROW + 8 * r) * D + i / 2 * 8 + COLUMN + i % 2] = l[r] ? o[i / 2][2 * r + i % 2] / l[r] : 0.f;
    }
  }
}

int main() { product<<<1, 32>>>(nullptr, nullptr, nullptr); }
