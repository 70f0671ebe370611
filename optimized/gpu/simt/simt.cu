// Rung `gpu-simt`: FlashAttention with blocks, shared memory and shuffles, for CUDA and for HIP.
//
// What it adds to `cpu`: a block's threads share each tile. They bring K and V into shared memory
// together, and barriers keep readers and writers apart. Teams of 16 lanes own 4 query rows each,
// and find a row's max and sum by shuffles. A team fits in a wave of 32 and in one of 64.
#include "../common/call.cuh"

constexpr int THREADS = 128, TEAM = 16, ROWS = 4;  // ROWS query rows for each team
constexpr int BLOCK_Q = THREADS / TEAM * ROWS, BLOCK_KV = 32;
constexpr int KEYS = BLOCK_KV / TEAM;  // of a tile, for each lane
constexpr int CHUNK = 128;  // of the head size at a time, so that any head size fits
constexpr int QUADS = CHUNK / 4 / TEAM;  // runs of 4 output columns, for each lane
constexpr int PITCH = CHUNK + 4;  // the padding starts each row 4 banks after the one above

// Widen 32 rows into a tile, with zeros for what lies outside them. Neighbouring threads take
// neighbouring elements, so that their loads coalesce.
__device__ inline void stage(float (*tile)[PITCH], const Tensor& tensor, const Call& call,
                             const int* pages, int batch, int head, int first_row, int stop,
                             int first_column, int columns) {
  for (int r = threadIdx.x / 32; r < 32; r += THREADS / 32) {
    int row = first_row + r;
    const char* source = nullptr;
    if (row < stop) {
      source = pages ? tensor.at(pages[row / call.page_size], head, row % call.page_size, first_column)
                     : tensor.at(batch, head, row, first_column);
    }
    for (int c = threadIdx.x % 32; c < (columns + 3) / 4 * 4; c += 32) {
      tile[r][c] = source && c < columns ? load_float(source + c * tensor.stride[3], tensor.format) : 0;
    }
  }
}

struct Quad {
  float value[4];
};

__device__ inline Quad load_quad(const float* address) {
  Words<4> words = load<4>(address);
  Quad quad;
  for (int i = 0; i < 4; i++) quad.value[i] = __uint_as_float(words.word[i]);
  return quad;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention(const Call given) {
  // With every option read at run time, the strides alone outnumber AMD's scalar registers. So the
  // call moves to shared memory.
  __shared__ Call call;
  static_assert(sizeof(Call) <= 4 * THREADS, "each thread copies one word");
  const unsigned byte = 4 * threadIdx.x;
  if (byte < sizeof(Call)) store(reinterpret_cast<char*>(&call) + byte, load<1>(reinterpret_cast<const char*>(&given) + byte));
  __syncthreads();

  __shared__ __align__(16) float q_tile[BLOCK_Q][PITCH];
  __shared__ __align__(16) float kv_tile[BLOCK_KV][PITCH];  // K, then V
  __shared__ __align__(16) float probs_tile[BLOCK_KV][BLOCK_Q + 4];  // [key][row]

  const Work work = find_work(call, BLOCK_Q);
  const int lane = threadIdx.x % TEAM, team_row = threadIdx.x / TEAM * ROWS;
  const bool has_rows = work.first_row + team_row < call.queries;
  const int first_column = blockIdx.y * CHUNK, columns = min(CHUNK, call.v_dim - first_column);
  const int* pages = pages_of(call, work);

  float row_max[ROWS], row_sum[ROWS];  // row_sum covers this lane's keys alone, until the end
  float acc[ROWS][QUADS][4] = {};
  for (int r = 0; r < ROWS; r++) {  // a sink is a key that comes first and has no value
    row_max[r] = work.constants.sink;
    row_sum[r] = lane == 0 && work.constants.sink != MINUS_INFINITY;
  }

  for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV) {
    // scores = Q @ K.T, for the team's rows and the keys lane and lane + 16.
    float scores[ROWS][KEYS] = {};
    for (int first_dim = 0; first_dim < call.dim; first_dim += CHUNK) {
      int dims = min(CHUNK, call.dim - first_dim);
      if (first_key == work.start || call.dim > CHUNK) {
        stage(q_tile, call.q, call, nullptr, work.batch, work.head, work.first_row, call.queries,
              first_dim, dims);
      }
      stage(kv_tile, call.k, call, pages, work.batch, work.head / call.k_group, first_key, work.stop,
            first_dim, dims);
      __syncthreads();  // K is whole
      for (int d = 0; has_rows && d < dims; d += 4) {
        Quad k[KEYS];
        for (int j = 0; j < KEYS; j++) k[j] = load_quad(&kv_tile[lane + TEAM * j][d]);
        for (int r = 0; r < ROWS; r++) {
          Quad q = load_quad(&q_tile[team_row + r][d]);
          for (int j = 0; j < KEYS; j++) {
            float sum = 0;
            for (int i = 0; i < 4; i++) sum += q.value[i] * k[j].value[i];
            scores[r][j] += sum;
          }
        }
      }
      __syncthreads();  // everyone is done with K
    }

    // The online softmax.
    float correction[ROWS];
    Words<ROWS> probs[KEYS];
#pragma unroll  // or the arrays that `r` indexes could not stay in registers
    for (int r = 0; r < ROWS; r++) {
      float new_max = row_max[r];
      for (int j = 0; j < KEYS; j++) {
        float score = scores[r][j] * work.constants.score_scale;
        if (call.softcap) score = call.softcap * tanhf(score / call.softcap);
        scores[r][j] = masked(call, work, score, work.first_row + team_row + r,
                              first_key + lane + TEAM * j, call.bias.format);
        new_max = fmaxf(new_max, scores[r][j]);
      }
      for (int bits = 1; bits < TEAM; bits *= 2) new_max = fmaxf(new_max, shuffle_xor(new_max, bits));
      float shift = finite_or_zero(new_max), tile_sum = 0;
      correction[r] = fast_exp(row_max[r] - shift);
      for (int j = 0; j < KEYS; j++) {
        float prob = fast_exp(scores[r][j] - shift);
        probs[j].word[r] = __float_as_uint(prob);
        tile_sum += prob;
      }
      row_sum[r] = row_sum[r] * correction[r] + tile_sum;
      row_max[r] = new_max;
    }
    for (int j = 0; j < KEYS; j++) store(&probs_tile[lane + TEAM * j][team_row], probs[j]);

    // acc = acc * correction + P @ V. The tile is summed from zero, so that long rows do not drift.
    stage(kv_tile, call.v, call, pages, work.batch, work.head / call.v_group, first_key, work.stop,
          first_column, columns);
    __syncthreads();  // V and P are whole
    for (int quad = 0; quad < QUADS; quad++) {
      int column = 4 * (lane + TEAM * quad);
      if (!has_rows || column >= columns) continue;
      float sum[ROWS][4] = {};
      for (int key = 0; key < min(BLOCK_KV, work.stop - first_key); key++) {
        Quad p = load_quad(&probs_tile[key][team_row]), v = load_quad(&kv_tile[key][column]);
        for (int r = 0; r < ROWS; r++) {
          for (int i = 0; i < 4; i++) sum[r][i] += p.value[r] * v.value[i];
        }
      }
      for (int r = 0; r < ROWS; r++) {
        for (int i = 0; i < 4; i++) acc[r][quad][i] = acc[r][quad][i] * correction[r] + sum[r][i];
      }
    }
    __syncthreads();  // everyone is done with V and P
  }

#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    for (int bits = 1; bits < TEAM; bits *= 2) row_sum[r] += shuffle_xor(row_sum[r], bits);
    int row = work.first_row + team_row + r;
    if (row >= call.queries) continue;
    if (lane == 0 && blockIdx.y == 0) store_statistics(call, row_index(call, work.batch, work.head, row), row_max[r], row_sum[r]);
#pragma unroll
    for (int i = 0; i < QUADS * 4; i++) {
      int column = 4 * (lane + TEAM * (i / 4)) + i % 4;
      if (column >= columns) continue;
      float out = row_sum[r] == 0 ? 0 : acc[r][i / 4][i % 4] / row_sum[r] * work.constants.value_scale;
      store_float(call.out.at(work.batch, work.head, row, first_column + column), out, call.out.format);
    }
  }
}
