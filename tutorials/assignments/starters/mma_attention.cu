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
  assert(!"not written yet");
}

// q and out are (heads, queries, DIM), and k and v are (heads, keys, DIM). head = blockIdx.y, and the
// block's first query is blockIdx.x * BLOCK_Q. Query i sees the keys j <= i + past_len.
extern "C" __global__ void attention(const half* q, const half* k, const half* v, half* out,
                                     int queries, int keys, int past_len, float scale) {
  assert(!"not written yet");
}
