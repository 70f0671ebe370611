// The small tables that an attention kernel looks things up in, made without waiting for the device.
#include "../common/call.cuh"

// A table from the host travels inside a kernel's arguments. A copy would need host memory that stays
// valid until the device gets to it, and for as long as a CUDA graph may replay it.
struct Piece {
  unsigned* to;
  int count;
  unsigned words[1021];  // arguments may take 4096 bytes
};

extern "C" __global__ void write_table(const Piece piece) {
  for (int i = threadIdx.x; i < piece.count; i += blockDim.x) piece.to[i] = piece.words[i];
}

// A 32-bit pattern, repeated. It clears the rows of a result that belong to no sequence.
struct Fill {
  char* to;
  long long bytes;
  unsigned pattern;
};

extern "C" __global__ void fill(const Fill job) {
  const long long first = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  for (long long i = first; i < job.bytes / 4; i += gridDim.x * blockDim.x) reinterpret_cast<unsigned*>(job.to)[i] = job.pattern;
  if (first < job.bytes % 4) job.to[job.bytes / 4 * 4 + first] = job.pattern >> 8 * first;
}

// The options that are on the device, where the host has not seen their values. The others have no
// data. An integer's `format` is its size in bytes.
struct UnseenOptions {
  Tensor kv_len, past_len, page_table, q_descale, k_descale, v_descale, sinks, alibi;
  Band* bands;  // the finished tables
  Head* per_head;
  int* checked_pages;
  long long left, right;  // of the window; an open side is huge
  int ends_at_last_key;  // past_len is "end"
  int keys, pool_pages;
};

constexpr long long LARGEST_PAST_LEN = 1ll << 60, LONGEST_ALIBI = 1 << 29;

__device__ inline long long load_integer(const Tensor& tensor, int row, int column) {
  const char* address = tensor.at(0, 0, row, column);
  return tensor.format == 4 ? *reinterpret_cast<const int*>(address) : *reinterpret_cast<const long long*>(address);
}

__device__ inline float load_or(float otherwise, const Tensor& tensor, int batch, int head) {
  return tensor.data ? load_any_float(tensor.at(0, 0, batch, head), tensor.format) : otherwise;
}

// A block takes one batch. It does what `Problem` does with the options that it can see, checks
// included. A kernel cannot raise an error, so a batch with a bad value gets no keys, and NaN results.
extern "C" __global__ void finish_tables(const Call call, const UnseenOptions options) {
  __shared__ int is_bad;
  if (threadIdx.x == 0) is_bad = 0;
  __syncthreads();
  auto require = [&](bool holds) {
    if (!holds) atomicMax(&is_bad, 1);
    return holds;
  };

  const int batch = blockIdx.x;
  Band band = band_of(call, batch);
  if (options.kv_len.data) {
    const long long count = load_integer(options.kv_len, 0, batch);
    band.kv_len = require(count >= 0 && count <= options.keys) ? count : 0;
  }
  if (options.past_len.data || options.ends_at_last_key) {
    long long past_len = options.past_len.data ? load_integer(options.past_len, 0, batch) : band.kv_len - band.q_len;
    const long long largest = call.has_alibi ? LONGEST_ALIBI : LARGEST_PAST_LEN;
    if (!require(past_len >= -largest && past_len <= largest)) past_len = 0;
    band.past_len = call.has_alibi ? past_len : 0;
    auto clamped = [&](long long diagonal) { return diagonal < -call.queries ? -call.queries : diagonal > options.keys ? options.keys : int(diagonal); };
    band.lowest = clamped(past_len - options.left);
    band.highest = clamped(past_len + options.right);
  }

  const long long first_page = static_cast<long long>(batch) * call.pages;
  for (int page = threadIdx.x; page < call.pages && static_cast<long long>(page) * call.page_size < band.kv_len; page += blockDim.x) {
    const long long index = options.page_table.data ? load_integer(options.page_table, batch, page) : call.page_table[first_page + page];
    require(index >= 0 && index < options.pool_pages);
    options.checked_pages[first_page + page] = index;
  }

  Head* const per_head = options.per_head + batch * call.heads;
  for (int h = threadIdx.x; h < call.heads; h += blockDim.x) {
    Head head = head_of(call, batch * call.heads + h);
    head.score_scale *= load_or(1, options.q_descale, batch, h) * load_or(1, options.k_descale, batch, h / call.k_group);
    head.value_scale *= load_or(1, options.v_descale, batch, h / call.v_group);
    head.sink = load_or(head.sink, options.sinks, 0, h);
    head.slope = load_or(head.slope, options.alibi, batch, h);
    require(fabsf(head.slope) <= LARGEST_FLOAT);
    require(fabsf(head.score_scale) <= LARGEST_FLOAT && fabsf(head.value_scale) <= LARGEST_FLOAT && head.sink <= LARGEST_FLOAT);
    per_head[h] = head;
  }

  __syncthreads();  // every check has been made
  if (is_bad) {
    band.kv_len = 0;
    for (int h = threadIdx.x; h < call.heads; h += blockDim.x) per_head[h] = {0, NOT_A_NUMBER, NOT_A_NUMBER};
  }
  if (threadIdx.x == 0) options.bands[batch] = band;
}
