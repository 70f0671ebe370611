// Rungs `cuda-wgmma` and `cuda-wgmma-fp8`: Hopper's warpgroup MMA, in f16, bf16 and e4m3.
//
// What it adds to `cuda-mma`: four warps multiply together, the tensor cores read K and V straight
// from shared memory, and they do so while the warps get on with something else. One warpgroup only
// loads. Each of the others owns 64 rows, and hides its softmax behind products in two ways:
//
//   - It RUNS_AHEAD by one tile, where its registers allow: the softmax of tile n overlaps its own
//     P @ V of tile n - 1.
//   - The warpgroups take turns to start their products, so that one's softmax overlaps another's.
#include "../results.cuh"
#include "wgmma_producer.cuh"

// How wgmma finds an operand: its address, the distances between slabs and between groups of 8 rows,
// all in units of 16 bytes, and the 128-byte swizzle.
template <int ROWS>
__device__ inline unsigned long long descriptor(const char* tile, int offset) {
  constexpr unsigned long long SLABS = ROWS * 128 / 16, GROUPS = 8 * 128 / 16, SWIZZLE_128 = 1;
  const unsigned low = shared_address(tile) / 16 + offset / 16 + (SLABS << 16);
  return low | GROUPS << 32 | SWIZZLE_128 << 62;
}

// Starts scores = Q @ K.T. A step is 32 bytes further along the rows.
__device__ inline void start_scores(const char* q_rows, const char* k_tile, float (&scores)[LANE_SCORES]) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < QK_STEPS; step++) {
    wgmma<OPERAND_FORMAT>(descriptor<BLOCK_Q>(q_rows, tile_offset<BLOCK_Q>(0, 2 * step)),
                          descriptor<BLOCK_KV>(k_tile, tile_offset<BLOCK_KV>(0, 2 * step)), scores, step > 0);
  }
  wgmma_commit();
}

constexpr int PV_DIMS = DIM % 128 ? 64 : 128;  // the N of an instruction in P @ V

// The running sum of P @ V. FP8 tensor cores keep only 14 bits of a sum, so there each tile is summed
// from zero, and then added in f32.
struct Output {
  float acc[LANE_OUTPUTS] = {};
  Words<4> probs[PV_STEPS];
  float tile_sum[LANE_OUTPUTS], owed[2] = {};  // FP8 only: the tile's sum, and the correction that it was made under

  __device__ void start(const char* v_tile) {
    pin(probs);
    if constexpr (!IS_FP8) pin(acc);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < PV_STEPS; step++) {  // a step's keys are 16 rows, or 32 bytes once transposed
#pragma unroll
      for (int dim = 0; dim < DIM; dim += PV_DIMS) {
        auto& sum = *reinterpret_cast<float(*)[PV_DIMS / 2]>((IS_FP8 ? tile_sum : acc) + dim / 2);
        const auto values = IS_FP8 ? descriptor<DIM>(v_tile, tile_offset<DIM>(dim, 2 * step))
                                   : descriptor<BLOCK_KV>(v_tile, tile_offset<BLOCK_KV>(16 * step, dim / 8));
        wgmma<OPERAND_FORMAT>(probs[step], values, sum, !IS_FP8 || step > 0);
      }
    }
    wgmma_commit();
  }

  __device__ void collect(Shared& shared, unsigned tile) {
    wgmma_wait<0>();
    pin(IS_FP8 ? tile_sum : acc);
    shared.v.release(tile);
    if constexpr (IS_FP8) {
#pragma unroll
      for (int i = 0; i < LANE_OUTPUTS; i++) acc[i] = acc[i] * owed[half_of(i)] + tile_sum[i];
    }
  }

  __device__ void prepare(const float (&next_probs)[LANE_SCORES], const float (&correction)[2]) {
    probs_operands(next_probs, probs);
    for (int half = 0; half < 2; half++) owed[half] = correction[half];
    if constexpr (!IS_FP8) rescale(acc, correction);
  }
};

// One token goes round the consumers. Named barrier 1 + c is where consumer c is handed it.
__device__ inline void await_turn(int consumer) { named_sync(1 + consumer, 2 * WARPGROUP); }
__device__ inline void pass_turn(int consumer) { named_arrive(1 + (consumer + 1) % CONSUMERS, 2 * WARPGROUP); }

__device__ inline void consume(const Call& call, Shared& shared, int consumer) {
  unsigned row_block = 0, tile = 0;  // counted as the producer counts them
  if (consumer == CONSUMERS - 1) pass_turn(consumer);

  for_each_work(call, [&](const Work& work) {
    Softmax softmax;
    softmax.start(call, work, work.first_row + 64 * consumer + threadIdx.x % WARPGROUP / LANES * 16, 1, true);
    Output output;

    if (work.start < work.stop) {
      const char* const q_rows = shared.q.await_full(row_block) + 64 * 128 * consumer;
      float scores[LANE_SCORES];
      auto scores_to_probs = [&](int first_key) {
        pin(scores);
        shared.k.release(tile);
        if (first_key + BLOCK_KV >= work.stop) shared.q.release(row_block);
        softmax.step(call, work, first_key, scores);
        pin(scores);
      };

      auto probs_with_no_overlap = [&](int first_key) {
        const char* const k_tile = shared.k.await_full(tile);
        await_turn(consumer);
        start_scores(q_rows, k_tile, scores);
        pass_turn(consumer);
        wgmma_wait<0>();
        scores_to_probs(first_key);
      };

      if constexpr (RUNS_AHEAD) {
        probs_with_no_overlap(work.start);  // the first tile has no P @ V before it
        const char* v_tile = shared.v.await_full(tile);
        probs_operands(scores, output.probs);
        for (int first_key = work.start + BLOCK_KV; first_key < work.stop; first_key += BLOCK_KV) {
          const char* const k_tile = shared.k.await_full(++tile);
          await_turn(consumer);
          start_scores(q_rows, k_tile, scores);
          output.start(v_tile);
          pass_turn(consumer);
          wgmma_wait<1>();  // for the scores alone
          scores_to_probs(first_key);
          // This wait also ends the basic block, or ptxas would hoist the next one above the exps.
          v_tile = shared.v.await_full(tile);
          output.collect(shared, tile - 1);
          output.prepare(scores, softmax.correction);
        }
        output.start(v_tile);
        output.collect(shared, tile++);
      } else {
        for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV) {
          probs_with_no_overlap(first_key);
          output.prepare(scores, softmax.correction);
          output.start(shared.v.await_full(tile));
          output.collect(shared, tile++);
        }
      }
      row_block++;
    }
    softmax.finish();
    store_rows(call, work, softmax, output.acc);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention(const __grid_constant__ Call call, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.q.init(CONSUMERS);
    shared.k.init(CONSUMERS);
    shared.v.init(CONSUMERS);
#if HAS_STORED_V
    shared.stored_v.init(1);
#endif
    fence_async_proxy();
  }
  __syncthreads();

  // The shuffle tells the compiler that a warp agrees on this, so descriptors stay in uniform registers.
  const int warpgroup = shuffle(threadIdx.x / WARPGROUP, 0);
  if (warpgroup == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(call, maps, shared);
  } else {
    constexpr int AT_LAUNCH = 65536 / THREADS / 8 * 8;  // registers are handed out in eights
    grow_registers<AT_LAUNCH + (AT_LAUNCH - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8>();
    consume(call, shared, warpgroup - 1);
  }
}
