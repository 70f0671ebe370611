// How the MFMA rungs move K and V: from global memory to registers, and from there into LDS, the
// local data share, which is AMD's name for shared memory.
#pragma once
#include "../common/call.cuh"
#include "cdna.cuh"

// Each rung's file defines OPERAND_FORMAT, and rungs.py defines the rest for each build.
// These values let a file compile alone.
#ifndef DIM
#define DIM 64
#define IS_DECODE 0
#define HAS_ALIBI 0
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

// Where a run goes among those of its row. Each rung's file defines it.
__device__ inline int place_of_run(int run);

__device__ inline int v_offset(int dim, int place) {
  if (BYTES == 2) return 8 * (dim * RUNS + (place ^ dim % 16));
  // An FP8 row covers half of the banks, so two rows that are written together need opposite halves.
  int row = dim ^ dim / DIMS_PER_THREAD % 2;
  // A read takes two runs at once, so they must stay side by side.
  return 4 * (row * RUNS + (place ^ dim / 2 % 8 * 2));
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

  // Word i of the same elements in the instruction's format.
  __device__ unsigned operand_word(int i) const {
    if constexpr (FORMAT == OPERAND_FORMAT) return words.word[i];
    else return widen_pair<FORMAT>(words.word[i / 2], i % 2);
  }
};

// A word from each of 4 keys becomes a run of those keys for each dim in the word: 2 dims in f16.
__device__ inline void transpose(Words<4> keys, Words<2> (&runs)[2]) {
#pragma unroll
  for (int dim = 0; dim < 2; dim++) {
    const unsigned halves = dim ? 0x07060302 : 0x05040100;
    runs[dim] = {permute_bytes(keys.word[0], keys.word[1], halves), permute_bytes(keys.word[2], keys.word[3], halves)};
  }
}

// The same for the 4 dims of an FP8 word. Keys are joined in pairs, and then the pairs are.
__device__ inline void transpose(Words<4> keys, Words<1> (&runs)[4]) {
#pragma unroll
  for (int dim = 0; dim < 4; dim += 2) {
    const unsigned bytes = dim ? 0x07030602 : 0x05010400;
    const unsigned early = permute_bytes(keys.word[0], keys.word[1], bytes), late = permute_bytes(keys.word[2], keys.word[3], bytes);
    runs[dim] = {permute_bytes(early, late, 0x05040100)};
    runs[dim + 1] = {permute_bytes(early, late, 0x07060302)};
  }
}

// The next tile of K, held in registers while the present one is multiplied.
template <int FORMAT>
struct NextRows {
  static constexpr int FRAGMENTS = BLOCK_KV * CHUNKS / THREADS;
  Fragment<FORMAT, PER_CHUNK> k[FRAGMENTS];

  __device__ void fetch(const Tensor& tensor, int batch, int head, int first_key, int stop) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      int chunk = threadIdx.x + i * THREADS;
      k[i].fetch(tensor, batch, head, first_key + chunk / CHUNKS, stop, chunk % CHUNKS * PER_CHUNK);
    }
  }

  __device__ void stage(char* k_tile) const {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      int chunk = threadIdx.x + i * THREADS;
      Words<4> words;
#pragma unroll
      for (int w = 0; w < 4; w++) words.word[w] = k[i].operand_word(w);
      store(k_tile + k_offset(chunk / CHUNKS, chunk % CHUNKS), words);
    }
  }
};

// The same for V, which is transposed on its way.
template <int FORMAT>
struct NextTransposed {
  Fragment<FORMAT, DIMS_PER_THREAD> v[4];

  __device__ void fetch(const Tensor& tensor, int batch, int head, int first_key, int stop) {
    const int thread = threadIdx.x;
#pragma unroll
    for (int i = 0; i < 4; i++) v[i].fetch(tensor, batch, head, first_key + thread % RUNS * 4 + i, stop, thread / RUNS * DIMS_PER_THREAD);
  }

  __device__ void stage(char* v_tile) const {
    const int thread = threadIdx.x;
    const int first_dim = thread / RUNS * DIMS_PER_THREAD, place = place_of_run(thread % RUNS);
#pragma unroll
    for (int w = 0; w < DIMS_PER_THREAD * BYTES / 4; w++) {
      Words<BYTES> runs[4 / BYTES];
      transpose({v[0].operand_word(w), v[1].operand_word(w), v[2].operand_word(w), v[3].operand_word(w)}, runs);
#pragma unroll
      for (int d = 0; d < 4 / BYTES; d++) store(v_tile + v_offset(first_dim + w * 4 / BYTES + d, place), runs[d]);
    }
  }
};
