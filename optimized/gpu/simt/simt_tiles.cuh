// The tiles of `gpu-simt` in shared memory, and the two products on them.
#pragma once
#include "../common/call.cuh"

constexpr int THREADS = 128, TEAM = 16, ROWS = 4;  // ROWS query rows for each team
constexpr int BLOCK_Q = THREADS / TEAM * ROWS, BLOCK_KV = 32;
constexpr int KEYS = BLOCK_KV / TEAM;  // of a tile, for each lane
constexpr int CHUNK = 128;  // of the head size at a time, so that any head size fits
constexpr int QUADS = CHUNK / 4 / TEAM;  // runs of 4 output columns, for each lane
constexpr int PITCH = CHUNK + 4;  // the padding starts each row 4 banks after the one above

using Tile = float[32][PITCH];  // rows of Q, K or V
using WeightsTile = float[BLOCK_KV][BLOCK_Q + 4];  // [key][row]

__device__ inline int team_row() { return threadIdx.x / TEAM * ROWS; }  // the first of the team's rows in a tile
__device__ inline int team_lane() { return threadIdx.x % TEAM; }

// The block scales of K or V. Each covers `block` adjacent channels.
struct Scales {
  Tensor tensor;
  int block, unused;
};

// Where one row of a tensor is: in which batch or page, and at which index there. -1 means nowhere.
struct Place {
  int outer, index;
};

// Widen 32 rows into a tile, with zeros for those that are nowhere. Neighbouring threads take
// neighbouring elements, so that their loads coalesce. `scales` are the block scales, if there are any.
template <class PlaceOf>
__device__ inline void stage(Tile& tile, const Tensor& tensor, int head, PlaceOf place_of, int first_column, int columns,
                             const Scales* scales = nullptr) {
  for (int r = threadIdx.x / 32; r < 32; r += THREADS / 32) {
    const Place place = place_of(r);
    for (int c = threadIdx.x % 32; c < (columns + 3) / 4 * 4; c += 32) {
      float value = 0;
      if (place.index >= 0 && c < columns) {
        value = widen_cached(load_bits(tensor.at(place.outer, head, place.index, first_column + c), tensor.format), tensor.format);
        if (scales && scales->tensor.data) {
          value *= load_any_float(scales->tensor.at(place.outer, head, place.index, (first_column + c) / scales->block), scales->tensor.format);
        }
      }
      tile[r][c] = value;
    }
  }
}

// For `stage`: a sequence's rows from `first` on, as far as `stop`. Its row 0 is the tensor's row `start`.
__device__ inline auto rows_from(int batch, int start, int first, int stop) {
  return [=](int r) { return Place{batch, first + r < stop ? start + first + r : -1}; };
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

// scores += Q @ K.T, for the team's rows and the keys lane and lane + 16.
__device__ inline void add_products(const Tile& q_tile, const Tile& k_tile, int dims, float (&scores)[ROWS][KEYS]) {
  for (int d = 0; d < dims; d += 4) {
    Quad k[KEYS];
    for (int j = 0; j < KEYS; j++) k[j] = load_quad(&k_tile[team_lane() + TEAM * j][d]);
    for (int r = 0; r < ROWS; r++) {
      Quad q = load_quad(&q_tile[team_row() + r][d]);
      for (int j = 0; j < KEYS; j++) {
        float sum = 0;
        for (int i = 0; i < 4; i++) sum += q.value[i] * k[j].value[i];
        scores[r][j] += sum;
      }
    }
  }
}

// acc = acc * correction + P @ V, for the team's rows and the lane's runs of 4 columns. The tile is
// summed from zero, so that long rows do not drift.
__device__ inline void add_weighted_rows(const WeightsTile& probs_tile, const Tile& v_tile, int keys, int columns,
                                         const float (&correction)[ROWS], float (&acc)[ROWS][QUADS][4]) {
  for (int quad = 0; quad < QUADS; quad++) {
    int column = 4 * (team_lane() + TEAM * quad);
    if (column >= columns) continue;
    float sum[ROWS][4] = {};
    for (int key = 0; key < keys; key++) {
      Quad p = load_quad(&probs_tile[key][team_row()]), v = load_quad(&v_tile[key][column]);
      for (int r = 0; r < ROWS; r++) {
        for (int i = 0; i < 4; i++) sum[r][i] += p.value[r] * v.value[i];
      }
    }
    for (int r = 0; r < ROWS; r++) {
      for (int i = 0; i < 4; i++) acc[r][quad][i] = acc[r][quad][i] * correction[r] + sum[r][i];
    }
  }
}
