// Rows of Q, K and V on their way from global into shared memory, for the NVIDIA rungs.
//
// A tile is cut into slabs that are 128 bytes wide, and a slab's row into 8 chunks of 16 bytes.
// Row r keeps its chunk c at place c ^ (r % 8). The same chunk of 8 neighbouring rows, which is what
// ldmatrix reads at once, then covers all 32 banks. wgmma and TMA call this the 128-byte swizzle.
#pragma once
#include "../common/call.cuh"
#include "ampere.cuh"
#include "settings.cuh"

constexpr int LANES = 32;

__host__ __device__ constexpr int tile_bytes(int rows, int format) { return (DIM * bytes_of(format) + 127) / 128 * 128 * rows; }

template <int ROWS>
__device__ inline int tile_offset(unsigned row, unsigned chunk) {
  return chunk / 8 * ROWS * 128 + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

// From a lane's own offset, on by a multiple of 8 rows and by some chunks that share no bit with its
// own. The compiler does not see through the swizzle, and this way most of it is a constant.
template <int ROWS>
__device__ inline int moved(int offset, int rows, int chunks) {
  return (offset ^ chunks % 8 * 16) + chunks / 8 * ROWS * 128 + rows * 128;
}

// One head of Q, K or V. Rows from `stop` on, and columns from `columns` on, read as zeros.
struct Matrix {
  const Tensor& tensor;
  int batch, head, stop, columns;
  const int* pages;  // this batch's, or null
  unsigned page_size;
  unsigned pack;  // neighbouring heads, whose rows take turns
  int start;  // the tensor's row at which the sequence starts
  const char* origin = tensor.at(pages ? 0 : batch, head, start, 0);

  __device__ const char* at(unsigned row, int column) const {
    const long long(&stride)[4] = tensor.stride;
    if (pages) return origin + pages[row / page_size] * stride[0] + row % page_size * stride[2] + column * stride[3];
    return origin + row % pack * stride[1] + row / pack * stride[2] + column * stride[3];
  }
};

__device__ inline Matrix queries_of(const Call& call, const Work& work, int pack) {
  return {call.q, work.batch, work.head, work.band.q_len * pack, call.dim, nullptr, 0, unsigned(pack), work.band.q_start};
}

__device__ inline Matrix cache_of(const Call& call, const Work& work, const Tensor& cache, int group, int columns) {
  const int* const pages = HAS_PAGES ? pages_of(call, work) : nullptr;
  return {cache, work.batch, work.head / group, work.stop, columns, pages, unsigned(call.page_size), 1, work.band.kv_start};
}
__device__ inline Matrix keys_of(const Call& call, const Work& work) { return cache_of(call, work, call.k, call.k_group, call.dim); }
__device__ inline Matrix values_of(const Call& call, const Work& work) { return cache_of(call, work, call.v, call.v_group, call.v_dim); }

// The block's first THREADS threads start to copy ROWS rows. Neighbouring threads take neighbouring
// chunks, so that their reads coalesce.
template <int ROWS, int FORMAT, int THREADS>
__device__ inline void stage(char* tile, const Matrix& matrix, int first_row) {
  constexpr int BYTES = bytes_of(FORMAT), CHUNKS = DIM * BYTES / 16;
#pragma unroll 1
  for (unsigned place = unhoisted(threadIdx.x); place < ROWS * CHUNKS; place += THREADS) {
    const int row = place / CHUNKS, chunk = place % CHUNKS, column = chunk * 16 / BYTES;
    const int count = first_row + row < matrix.stop ? min(max(matrix.columns - column, 0), 16 / BYTES) : 0;
    const char* from = count ? matrix.at(first_row + row, column) : matrix.tensor.data;
    char* to = tile + tile_offset<ROWS>(row, chunk);
    if (matrix.tensor.is_wide) {
      copy_async(to, from, count * BYTES);
      continue;
    }
    store(to, Words<4>{});
#pragma unroll 1
    for (int i = 0; i < count; i++, from += matrix.tensor.stride[3]) store_bits(to + i * BYTES, load_bits(from, FORMAT), FORMAT);
  }
}

// `stage`, with a short cut for spans of whole rows that are evenly spaced. A span must lie within a page.
template <int ROWS, int SPAN, int FORMAT, int THREADS>
__device__ inline void stage_spans(char* tile, const Matrix& matrix, int first_row) {
  // The threads across a row are the largest power of two that divides its chunks.
  constexpr int CHUNKS = DIM * bytes_of(FORMAT) / 16, ACROSS = CHUNKS & -CHUNKS, AT_ONCE = THREADS / ACROSS;
  static_assert(SPAN % AT_ONCE == 0, "the threads must divide a span");
  const bool is_whole = first_row + ROWS <= matrix.stop && matrix.columns == DIM && matrix.tensor.is_wide;
  if (!is_whole || (matrix.pages && (matrix.page_size | first_row) % SPAN)) return stage<ROWS, FORMAT, THREADS>(tile, matrix, first_row);

  const unsigned thread = unhoisted(threadIdx.x), own_row = thread / ACROSS, own_chunk = thread % ACROSS;
#pragma unroll
  for (int span = 0; span < ROWS; span += SPAN) {
    const char* from = matrix.at(first_row + span + own_row, 0) + 16 * own_chunk;
#pragma unroll
    for (int row = span; row < span + SPAN; row += AT_ONCE, from += AT_ONCE * matrix.tensor.stride[2]) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += ACROSS) {
        copy_async(tile + row / 8 * 8 * 128 + tile_offset<ROWS>(own_row + row % 8, own_chunk + chunk), from + 16 * chunk);
      }
    }
  }
}

// 32 keys by 16 dims of an FP8 V, as the two operands B of 32 x 8 that hold its even and its odd dims.
//
// B wants a lane to hold 4 keys of one dim, but ldmatrix transposes only 16-bit values. So it gives
// lane 4 g + t the keys 2 t and 2 t + 1 of dims 2 g and 2 g + 1, and a byte permutation joins them
// with those of the next 8 keys. The keys land in the order 0 1 8 9, 2 3 10 11, ..., which is the
// one that keeps P in its lane: see `probs_operands`.
template <int ROWS>
__device__ inline void transpose_values(const char* v_tile, int first_key, int chunk, Words<2>& even, Words<2>& odd) {
  const int own = tile_offset<ROWS>(threadIdx.x % LANES, 0);
  const Words<4> pairs = load_matrices_transposed(v_tile + moved<ROWS>(own, first_key, chunk));
#pragma unroll
  for (int half = 0; half < 2; half++) {
    even.word[half] = __byte_perm(pairs.word[2 * half], pairs.word[2 * half + 1], 0x6420);
    odd.word[half] = __byte_perm(pairs.word[2 * half], pairs.word[2 * half + 1], 0x7531);
  }
}
