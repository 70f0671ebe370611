// Joins the states that the blocks of a split row have left. It is the online softmax once more,
// with a whole split for a key. A block takes one row, and a thread one dim.
#include "call.cuh"

extern "C" __global__ void merge(const Call call) {
  const int matrix = blockIdx.x / call.queries, query = blockIdx.x % call.queries, dim = threadIdx.x;
  const int batch = matrix / call.heads, head = matrix % call.heads;
  const Band band = band_of(call, batch);
  if (query >= band.q_len) return;
  const long long row = row_index(call, band, batch, head, query);
  float row_max = MINUS_INFINITY, row_sum = 0, acc = 0;
#pragma unroll 8
  for (int split = 0; split < call.splits; split++) row_max = fmaxf(row_max, partial_of(call, row, split)[0]);
#pragma unroll 8
  for (int split = 0; split < call.splits; split++) {
    const float* partial = partial_of(call, row, split);
    const float weight = fast_exp(partial[0] - finite_or_zero(row_max));
    row_sum += weight * partial[1];
    if (dim < call.v_dim) acc += weight * partial[2 + dim];
  }

  if (dim == 0) store_statistics(call, row, row_max, row_sum);
  if (dim >= call.v_dim) return;
  const float out = row_sum == 0 ? 0 : acc / row_sum * head_of(call, matrix).value_scale;
  store_float(call.out.at(batch, head, band.q_start + query, dim), out, call.out.format);
}
