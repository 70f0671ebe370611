// A `Problem` as a kernel sees it, and the steps that every kernel shares. call.py fills it in.
#pragma once
#include "formats.cuh"

// A build for sequences that all have `queries` rows defines this as 0, and so saves their registers.
#ifndef IS_RAGGED
#define IS_RAGGED 1
#endif

struct Tensor {
  char* data;  // null for an absent mask or bias
  long long stride[4];  // in bytes
  int format;
  int is_wide;  // rows are contiguous and start on 16-byte boundaries

  __device__ char* at(long long batch, long long head, long long row, long long column) const {
    return data + batch * stride[0] + head * stride[1] + row * stride[2] + column * stride[3];
  }
};

// Every length and offset of one sequence, as in reference/core/band.py.
struct Band {
  int kv_len, lowest, highest;  // query i sees key j when j < kv_len and lowest <= j - i <= highest
  int q_len, q_start, kv_start;  // packed sequences share a batch, whose stride is 0
  int past_len;  // for ALiBi
};

struct Head {
  float score_scale, value_scale, sink, slope;
};

struct Call {
  Tensor q, k, v, mask, bias, out;
  float *lse, *row_max;  // see `row_index`; null where nobody wants them
  const Band* bands;  // (batch), or null where `band` serves them all
  const Head* per_head;  // (batch, heads), or null where `head` serves them all
  const int* page_table;  // (batch, pages), or null
  float* partials;  // where the keys are split across blocks: see `partial_of`
  int batches, heads, k_group, v_group, queries, dim, v_dim, page_size, pages;
  int q_rows, is_packed;  // the rows of Q; `queries` is the longest sequence's
  int pack, splits;  // for decode: the heads that share a block, and the blocks that share a row
  int in_pairs;  // a block that takes many row blocks takes a long and a short one in turn
  int has_alibi;
  float softcap;
  Band band;
  Head head;
};

// Where every option is read at run time, the strides alone outnumber AMD's scalar registers. Such a
// kernel moves its arguments to shared memory, with a thread for each word, and then needs a barrier.
template <class Arguments>
__device__ inline void copy_to_shared(Arguments& copy, const Arguments& given) {
  static_assert(sizeof(Arguments) <= 4 * 128, "a block has at least 128 threads");
  const unsigned byte = 4 * threadIdx.x;
  if (byte < sizeof(Arguments)) store(reinterpret_cast<char*>(&copy) + byte, load<1>(reinterpret_cast<const char*>(&given) + byte));
}

__device__ inline Band band_of(const Call& call, int batch) {
  Band band = call.bands ? call.bands[batch] : call.band;
  if (!IS_RAGGED) band.q_len = call.queries, band.q_start = band.kv_start = 0;
  return band;
}

// `matrix` counts heads across the batches.
__device__ inline Head head_of(const Call& call, int matrix) { return call.per_head ? call.per_head[matrix] : call.head; }

constexpr float LOG2_E = 1.44269504f;

// One block's share: some query rows of one head, and the keys [start, stop) that they can see.
struct Work {
  int batch, head, first_row, start, stop;
  Band band;
  Head constants;
};

__device__ inline Work work_at(const Call& call, int matrix, int first_row, int block_q) {
  Work work;
  work.batch = matrix / call.heads;
  work.head = matrix % call.heads;
  work.first_row = first_row;
  work.band = band_of(call, work.batch);
  work.constants = head_of(call, matrix);
  work.start = max(0, work.first_row + work.band.lowest);
  work.stop = min(work.band.kv_len, min(work.first_row + block_q, work.band.q_len) + work.band.highest);
  if (IS_RAGGED && first_row >= work.band.q_len) work.stop = 0;  // the grid is for the longest sequence
  return work;
}

// The last rows go first: under a causal mask they have the most keys.
__device__ inline Work find_work(const Call& call, int block_q) {
  int row_blocks = (call.queries + block_q - 1) / block_q;
  return work_at(call, blockIdx.x / row_blocks, (row_blocks - 1 - blockIdx.x % row_blocks) * block_q, block_q);
}

// Decode has too few rows to fill an instruction, and too few blocks to fill the GPU. So `pack` query
// heads that share K and V take turns in the rows, and blockIdx.y picks a share of the keys. Row r is
// then query r / pack of head work.head + r % pack, and merge.cu joins the shares.
__device__ inline Work find_decode_work(const Call& call, int block_q, int block_kv) {
  const int rows = call.queries * call.pack, row_blocks = (rows + block_q - 1) / block_q;
  Work work = work_at(call, blockIdx.x / row_blocks * call.pack, 0, call.queries);
  work.first_row = blockIdx.x % row_blocks * block_q;
  const int tiles = (max(work.stop - work.start, 0) + block_kv - 1) / block_kv;
  const int share = (tiles + call.splits - 1) / call.splits * block_kv;
  work.start += blockIdx.y * share;
  work.stop = min(work.stop, work.start + share);
  return work;
}

// The batch's row of the page table, or null.
__device__ inline const int* pages_of(const Call& call, const Work& work) {
  return call.page_table ? call.page_table + static_cast<long long>(work.batch) * call.pages : nullptr;
}

// What ALiBi adds to the score of a query and a key.
__device__ inline float alibi_bias(float slope, const Band& band, int query, int key) {
  return -slope * fabsf(static_cast<float>(key - query - band.past_len));
}

// The score plus its biases, or -inf if the row does not see the key.
__device__ inline float masked(const Call& call, const Work& work, float score, int row, int key,
                               int bias_format) {
  bool in_band = key - row >= work.band.lowest && key - row <= work.band.highest;
  if (!in_band || row >= work.band.q_len || key < 0) return MINUS_INFINITY;
  if (call.mask.data && !*call.mask.at(work.batch, work.head, row, key)) return MINUS_INFINITY;
  if (call.bias.data) score += load_any_float(call.bias.at(work.batch, work.head, row, key), bias_format);
  return call.has_alibi ? score + alibi_bias(work.constants.slope, work.band, row, key) : score;
}

// What to subtract from a row's logits. An empty row has max -inf, and -inf - -inf is NaN.
__device__ inline float finite_or_zero(float row_max) { return row_max == MINUS_INFINITY ? 0 : row_max; }

// Scores stay in natural units until the max is subtracted, so that a huge bias cannot overflow.
__device__ inline float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// The matrix rungs scale and shift a score in one multiply-add, which is exact in its product but not
// in its shift. Past this size the two would fail to cancel by enough to matter, or to overflow P. So
// a larger shift is taken off beforehand.
constexpr float LARGEST_FOLDED_SHIFT = 1024;

// Where a query is in a contiguous (batch, heads, q_rows) array, such as lse.
__device__ inline long long row_index(const Call& call, const Band& band, int batch, int head, int query) {
  const long long stored_batch = IS_RAGGED && call.is_packed ? 0 : batch;
  return (stored_batch * call.heads + head) * call.q_rows + band.q_start + query;
}

// One split's state for one row: its max, its sum, and v_dim values of acc.
__device__ inline float* partial_of(const Call& call, long long row_index, int split) {
  return call.partials + (row_index * call.splits + split) * (2 + call.v_dim);
}

__device__ inline void store_statistics(const Call& call, long long row_index, float row_max, float row_sum) {
  if (call.lse) call.lse[row_index] = row_max + logf(row_sum);
  if (call.row_max) call.row_max[row_index] = row_max;
}
