// Flash attention as a first course writes it: a thread for each query, and every tile in shared
// memory. Each product takes two loads from there, which makes it a hard case for the emulator.
constexpr int BLOCK_Q = 32, BLOCK_KV = 32, DIM = 64;

extern "C" __global__ void attention(const float* q, const float* k, const float* v, float* out, int length) {
  __shared__ float q_tile[BLOCK_Q][DIM], k_tile[BLOCK_KV][DIM], v_tile[BLOCK_KV][DIM], probs[BLOCK_Q][BLOCK_KV];
  const int row = threadIdx.x, head = blockIdx.y * length, query = head + blockIdx.x * BLOCK_Q + row;
  float acc[DIM] = {}, row_max = -INFINITY, row_sum = 0;
  for (int d = 0; d < DIM; d++) q_tile[row][d] = q[query * DIM + d];

  for (int first = head; first < head + length; first += BLOCK_KV) {
    for (int d = 0; d < DIM; d++) {
      k_tile[row][d] = k[(first + row) * DIM + d];
      v_tile[row][d] = v[(first + row) * DIM + d];
    }
    __syncthreads();
    float new_max = row_max;
    for (int j = 0; j < BLOCK_KV; j++) {
      float score = 0;
      for (int d = 0; d < DIM; d++) score += q_tile[row][d] * k_tile[j][d];
      probs[row][j] = score / sqrtf(DIM);
      new_max = fmaxf(new_max, probs[row][j]);
    }
    const float rescale = expf(row_max - new_max);
    row_max = new_max, row_sum *= rescale;
    for (int j = 0; j < BLOCK_KV; j++) row_sum += probs[row][j] = expf(probs[row][j] - row_max);
    for (int d = 0; d < DIM; d++) {
      acc[d] *= rescale;
      for (int j = 0; j < BLOCK_KV; j++) acc[d] += probs[row][j] * v_tile[j][d];
    }
    __syncthreads();
  }
  for (int d = 0; d < DIM; d++) out[query * DIM + d] = acc[d] / row_sum;
}
