// Causal attention on the tensor cores. The handout is mma_attention.md.
#include <cassert>
#include <cuda_fp16.h>

constexpr int DIM = 32;       // the head size
constexpr int THREADS = 128;  // of a block of `attention`: 4 warps
constexpr int BLOCK_Q = 64;   // its queries, 16 for each warp
constexpr int BLOCK_KV = 64;  // the keys in a tile

// d += A @ B, where A is 16 x 16 and B is 16 x 8. A is 4 words in each lane, and B is 2.
__device__ void mma(float* d, const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// ldmatrix: four 8 x 8 matrices from shared memory. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
__device__ void load_matrices(unsigned* m, const half* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
  }
}

// Two values in one word, rounded to f16.
__device__ unsigned pack(float low, float high) {
  const half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const unsigned*>(&pair);
}

// The word that holds p[0] and p[1].
__device__ unsigned pair_at(const half* p) { return *reinterpret_cast<const unsigned*>(p); }

// scores = q @ k.T by one warp, where q and k are (16, DIM), and scores is (16, 16).
extern "C" __global__ void product(const half* q, const half* k, float* scores) {
  // solution begins
  const int row = threadIdx.x / 4, column = 2 * (threadIdx.x % 4);
  for (int key = 0; key < 16; key += 8) {
    float d[4] = {};
    for (int first = column; first < DIM; first += 16) {
      unsigned a[4], b[2];
      for (int i = 0; i < 4; i++) a[i] = pair_at(q + (row + 8 * (i % 2)) * DIM + first + 8 * (i / 2));
      for (int i = 0; i < 2; i++) b[i] = pair_at(k + (key + row) * DIM + first + 8 * i);
      mma(d, a, b);
    }
    for (int i = 0; i < 4; i++) scores[(row + 8 * (i / 2)) * 16 + key + column + i % 2] = d[i];
  }
  // solution ends
}

// q and out are (heads, queries, DIM), and k and v are (heads, keys, DIM). head = blockIdx.y, and the
// block's first query is blockIdx.x * BLOCK_Q. Query i sees the keys j <= i + past_len.
extern "C" __global__ void attention(const half* q, const half* k, const half* v, half* out,
                                     int queries, int keys, int past_len, float scale) {
  // solution begins
  __shared__ alignas(16) half k_tile[BLOCK_KV * DIM], v_tile[BLOCK_KV * DIM];
  // Two rows fill the 32 banks, so the swizzle changes with every second row.
  const auto at = [](int row, int column) { return row * DIM + (column ^ (row / 2 % 4 * 8)); };
  const int lane = threadIdx.x % 32, column = 2 * (lane % 4);
  const int top = blockIdx.x * BLOCK_Q, query = top + threadIdx.x / 32 * 16 + lane / 4;  // and query + 8
  q += blockIdx.y * queries * DIM, out += blockIdx.y * queries * DIM;
  k += blockIdx.y * keys * DIM, v += blockIdx.y * keys * DIM;

  unsigned own_q[DIM / 16][4];
  for (int i = 0; i < DIM / 4; i++) {
    const int row = query + 8 * (i % 2);
    own_q[i / 4][i % 4] = row < queries ? pair_at(q + row * DIM + column + 8 * (i / 2)) : 0;
  }
  float acc[DIM / 8][4] = {}, row_max[2] = {-INFINITY, -INFINITY}, row_sum[2] = {};

  const int stop = min(keys, top + BLOCK_Q + past_len);  // what the block's last query sees
  for (int first = 0; first < stop; first += BLOCK_KV) {
    for (int i = 8 * threadIdx.x; i < BLOCK_KV * DIM; i += 8 * THREADS) {
      const bool exists = first + i / DIM < keys;  // the rest are zeros, since 0 * NaN is NaN
      *(uint4*)&k_tile[at(i / DIM, i % DIM)] = exists ? *(const uint4*)&k[first * DIM + i] : uint4{};
      *(uint4*)&v_tile[at(i / DIM, i % DIM)] = exists ? *(const uint4*)&v[first * DIM + i] : uint4{};
    }
    __syncthreads();

    float scores[BLOCK_KV / 8][4] = {};
    for (int n = 0; n < BLOCK_KV / 8; n++) {
      unsigned b[4];
      load_matrices<false>(b, &k_tile[at(8 * n + lane % 8, lane / 8 * 8)]);
      mma(scores[n], own_q[0], b), mma(scores[n], own_q[1], b + 2);
    }

    for (int r = 0; r < 2; r++) {  // a lane has parts of two rows
      const int last = min(keys - 1, query + 8 * r + past_len);
      float new_max = row_max[r];
      for (int i = 0; i < BLOCK_KV / 4; i++) {
        float& score = scores[i / 2][2 * r + i % 2];
        score = first + 8 * (i / 2) + column + i % 2 <= last ? scale * score : -INFINITY;
        new_max = fmaxf(new_max, score);
      }
      for (int bit = 1; bit < 4; bit *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, bit));
      const float shift = new_max == -INFINITY ? 0 : new_max, correction = __expf(row_max[r] - shift);
      row_max[r] = new_max, row_sum[r] *= correction;
      for (int i = 0; i < DIM / 4; i++) acc[i / 2][2 * r + i % 2] *= correction;
      for (int i = 0; i < BLOCK_KV / 4; i++) {
        float& score = scores[i / 2][2 * r + i % 2];
        row_sum[r] += score = __expf(score - shift);
      }
    }

    for (int n = 0; n < BLOCK_KV / 16; n++) {
      const float *left = scores[2 * n], *right = scores[2 * n + 1];  // two results make one A
      unsigned probs[4] = {pack(left[0], left[1]), pack(left[2], left[3]),
                           pack(right[0], right[1]), pack(right[2], right[3])};
      for (int d = 0; d < DIM / 16; d++) {
        unsigned b[4];
        load_matrices<true>(b, &v_tile[at(16 * n + lane % 16, 16 * d + lane / 16 * 8)]);
        mma(acc[2 * d], probs, b), mma(acc[2 * d + 1], probs, b + 2);
      }
    }
    __syncthreads();
  }

  for (int r = 0; r < 2; r++) {
    for (int bit = 1; bit < 4; bit *= 2) row_sum[r] += __shfl_xor_sync(~0u, row_sum[r], bit);
    const float factor = row_sum[r] > 0 ? 1 / row_sum[r] : 0;
    for (int n = 0; n < DIM / 8 && query + 8 * r < queries; n++) {
      *(unsigned*)&out[(query + 8 * r) * DIM + 8 * n + column] = pack(acc[n][2 * r] * factor, acc[n][2 * r + 1] * factor);
    }
  }
  // solution ends
}
