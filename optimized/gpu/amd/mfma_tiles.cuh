// How the MFMA rungs move K and V: from global memory to registers, and from there into LDS.
#pragma once
#include "../common/call.cuh"

// Each rung's file defines OPERAND_FORMAT and VIRTUAL, and rungs.py defines the rest for each build.
// These values let a file compile alone.
#ifndef DIM
#define DIM 64
#define SIZE 16  // the instruction's M and N: 16 or 32
#define K_FORMAT OPERAND_FORMAT  // as stored, like the three below
#define V_FORMAT OPERAND_FORMAT
#define BIAS_FORMAT F32
#define OUT_FORMAT F16
#endif

constexpr int LANES = 64, WAVES = 4, THREADS = WAVES * LANES;
constexpr int BLOCK_Q = WAVES * SIZE, BLOCK_KV = 64;
constexpr int GROUPS = LANES / SIZE;  // lane = SIZE * group + its row or column
constexpr int BYTES = bytes_of(OPERAND_FORMAT);
constexpr int STEP = 8 / BYTES * GROUPS;  // the instruction's K: each lane gives 8 bytes

// K is kept as [key][dim], in chunks of 16 bytes. Eight lanes are served at once, and they read the
// same chunk of eight keys. The XOR sends those to eight different places among the 32 banks.
constexpr int CHUNKS = DIM * BYTES / 16, PER_CHUNK = 16 / BYTES;

__device__ inline int k_offset(int key, int chunk) {
  int twist = CHUNKS >= 8 ? key % 8 : key / 2 % 4;
  return 16 * (key * CHUNKS + (chunk ^ twist));
}

// V is kept transposed, as [dim][key], because a lane's operand runs along the keys. Its unit is a
// run of 4 keys. Each thread transposes one run for DIMS_PER_THREAD dims.
constexpr int RUNS = BLOCK_KV / 4, DIMS_PER_THREAD = DIM * RUNS / THREADS;

__device__ inline int v_offset(int dim, int run) {
  if (BYTES == 2) return 8 * (dim * RUNS + (run ^ dim % 16));
  // An FP8 row covers half of the banks, so two rows that are written together need opposite halves.
  int row = dim ^ dim / DIMS_PER_THREAD % 2;
  // A native read takes two runs at once, so they must stay side by side.
  int twist = dim / 2 % 8 * 2 + (VIRTUAL ? dim % SIZE / 16 : 0);
  return 4 * (row * RUNS + (run ^ twist));
}

// COUNT neighbouring elements of one row, in registers and still in their stored format.
template <int FORMAT, int COUNT>
struct Fragment {
  static constexpr int WIDTH = bytes_of(FORMAT), PER_WORD = 4 / WIDTH;
  Words<COUNT / PER_WORD> words;

  // A row past `stop` reads as zeros: it may hold NaN, or not exist.
  __device__ void fetch(const Tensor& tensor, int batch, int head, int row, int stop, int column) {
    words = {};
    if (row >= stop) return;
    const char* source = tensor.at(batch, head, row, column);
    if (tensor.is_wide) {
      words = load<COUNT / PER_WORD>(source);
      return;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      words.word[i / PER_WORD] |= load_bits(source + i * tensor.stride[3], FORMAT) << i % PER_WORD * 8 * WIDTH;
    }
  }

  // Element i in the instruction's format. FP8 widens to f16 exactly.
  __device__ unsigned operand(int i) const {
    unsigned bits = words.word[i / PER_WORD] >> i % PER_WORD * 8 * WIDTH & (WIDTH == 2 ? 0xffff : 0xff);
    return FORMAT == OPERAND_FORMAT ? bits : pack_f16(widen(bits, FORMAT), 0);
  }
};

// The next tile, held in registers while the present one is multiplied.
struct NextTile {
  static constexpr int K_FRAGMENTS = BLOCK_KV * CHUNKS / THREADS;
  Fragment<K_FORMAT, PER_CHUNK> k[K_FRAGMENTS];
  Fragment<V_FORMAT, DIMS_PER_THREAD> v[4];

  __device__ void fetch(const Call& call, const Work& work, int first_key) {
    const int thread = threadIdx.x;
#pragma unroll
    for (int i = 0; i < K_FRAGMENTS; i++) {
      int chunk = thread + i * THREADS;
      k[i].fetch(call.k, work.batch, work.head / call.k_group, first_key + chunk / CHUNKS, work.stop,
                 chunk % CHUNKS * PER_CHUNK);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      v[i].fetch(call.v, work.batch, work.head / call.v_group, first_key + thread % RUNS * 4 + i,
                 work.stop, thread / RUNS * DIMS_PER_THREAD);
    }
  }

  __device__ void stage(char* k_tile, char* v_tile) const {
    const int thread = threadIdx.x;
#pragma unroll
    for (int i = 0; i < K_FRAGMENTS; i++) {
      int chunk = thread + i * THREADS;
      Words<4> words = {};
#pragma unroll
      for (int e = 0; e < PER_CHUNK; e++) words.word[e * BYTES / 4] |= k[i].operand(e) << e * BYTES % 4 * 8;
      store(k_tile + k_offset(chunk / CHUNKS, chunk % CHUNKS), words);
    }
#pragma unroll
    for (int d = 0; d < DIMS_PER_THREAD; d++) {  // the transposition: one dim from each of 4 keys
      Words<BYTES> run = {};
#pragma unroll
      for (int e = 0; e < 4; e++) run.word[e * BYTES / 4] |= v[e].operand(d) << e * BYTES % 4 * 8;
      store(v_tile + v_offset(thread / RUNS * DIMS_PER_THREAD + d, thread % RUNS), run);
    }
  }
};
