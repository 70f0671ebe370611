// The warpgroup of wgmma.cu that only moves data.
#pragma once
#include "wgmma_rings.cuh"

struct Maps {
  TensorMap q, k, v;
  int has_q, has_k, has_v;  // not with pages, or with strides that TMA cannot follow
};

// Tile n of a ring. With a map, one thread has TMA copy it. Otherwise all copy it with cp.async.
template <int ROWS, class AnyRing>
__device__ inline void fill(AnyRing& ring, unsigned n, const TensorMap& map, bool uses_map, const Matrix& matrix,
                            int first_row) {
  constexpr int BYTES = tile_bytes(ROWS, OPERAND_FORMAT), SLAB_COLUMNS = 128 / bytes_of(OPERAND_FORMAT);
  char* const tile = ring.await_empty(n);
  if (!uses_map) {
    stage<ROWS, OPERAND_FORMAT, WARPGROUP>(tile, matrix, first_row);
    commit_copies();
    wait_copies<0>();
    fence_async_proxy();
  } else if (threadIdx.x == 0) {
    barrier_expect(ring.filling(n), BYTES);
#pragma unroll
    for (int slab = 0; slab < BYTES / (128 * ROWS); slab++) {
      const int batch = IS_RAGGED && !matrix.tensor.stride[0] ? 0 : matrix.batch;  // packed sequences share one
      copy_box(tile + slab * 128 * ROWS, &map, slab * SLAB_COLUMNS, matrix.start + first_row, matrix.head, batch, ring.filling(n));
    }
  }
  ring.publish(n);
}

#if HAS_STORED_V
// An FP8 B must have K innermost, which for V means keys. Each warp turns 32 keys round, and writes
// the operands that mma.sync would hold to where wgmma reads them: 8 even dims, then 8 odd ones.
__device__ inline void transpose_tile(Shared& shared, unsigned n) {
  const char* const from = shared.stored_v.await_full(n);
  char* const to = shared.v.await_empty(n);
  const int warp = threadIdx.x / LANES, g = threadIdx.x % LANES / 4, t = threadIdx.x % 4;
#pragma unroll 1
  for (int step = warp; step < PV_STEPS; step += WARPGROUP / LANES) {
#pragma unroll 2  // any further, and the swizzled addresses outnumber the producer's registers
    for (int chunk = 0; chunk < DIM / 16; chunk++) {
      Words<2> b[2];
      transpose_values<BLOCK_KV>(from, 32 * step, chunk, b[0], b[1]);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        char* const row = to + 128 * (16 * chunk + i / 2 * 8);
        store(row + tile_offset<DIM>(g, 2 * step + i % 2) + 4 * t, Words<1>{b[i / 2].word[i % 2]});
      }
    }
  }
  fence_async_proxy();
  shared.v.publish(n);
  shared.stored_v.release(n);
}
#endif

__device__ inline void produce(const Call& call, const Maps& maps, Shared& shared) {
  unsigned row_blocks = 0, tiles = 0;
  for_each_work(call, [&](const Work& work) {
    // TMA cannot stop in the middle of a tensor. K may hold anything past the last key that is used,
    // since those scores are masked. V may not: a weight of 0 times a NaN is NaN.
    const int used_keys = min(work.band.kv_len, work.band.q_len + work.band.highest);
    for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV, tiles++) {
      fill<BLOCK_KV>(shared.k, tiles, maps.k, maps.has_k, keys_of(call, work), first_key);
      const bool maps_v = maps.has_v && min(first_key + BLOCK_KV, call.page_size - work.band.kv_start) <= used_keys;
#if HAS_STORED_V
      fill<BLOCK_KV>(shared.stored_v, tiles, maps.v, maps_v, values_of(call, work), first_key);
      if (tiles) transpose_tile(shared, tiles - 1);  // one behind, so that it has had time to arrive
#else
      fill<BLOCK_KV>(shared.v, tiles, maps.v, maps_v, values_of(call, work), first_key);
#endif
      // Q comes last, since its one slot is the last to be free.
      if (first_key == work.start) {
        fill<BLOCK_Q>(shared.q, row_blocks++, maps.q, maps.has_q, queries_of(call, work, 1), work.first_row);
      }
    }
  });
#if HAS_STORED_V
  if (tiles) transpose_tile(shared, tiles - 1);
#endif
}
