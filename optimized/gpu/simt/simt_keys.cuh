// Which keys a block of `gpu-simt` takes, and where each of them is stored.
#pragma once
#include "simt_tiles.cuh"

// What only this rung takes. call.py fills it in.
struct Extras {
  Tensor key_indices;  // (batch, K's heads, queries, count)
  Scales k_scales, v_scales;
  int count;
};

// A block walks the steps [work.start, work.stop). Usually a step is a key. But where each query has a
// list of its own keys, a block takes one query, and a step is an entry of its list.
struct Keys {
  const Call& call;
  const Extras& extras;
  Work work;
  int first_seen, stop_seen;  // the keys that the band leaves to the block

  // The key of a step, or -1 if no row of the block sees it.
  __device__ int key_at(int step) const {
    if (step >= work.stop) return -1;
    if (!extras.key_indices.data) return step;
    const int key = *reinterpret_cast<const long long*>(extras.key_indices.at(work.batch, work.head / call.k_group, work.first_row, step));
    return key >= first_seen && key < stop_seen ? key : -1;
  }

  __device__ Place place_of(int step) const {
    const int key = key_at(step);
    if (key < 0) return {0, -1};
    if (const int* pages = pages_of(call, work)) return {pages[key / call.page_size], key % call.page_size};
    return {work.batch, work.band.kv_start + key};
  }
};

__device__ inline Keys find_keys(const Call& call, const Extras& extras) {
  const Work work = find_work(call, extras.key_indices.data ? 1 : BLOCK_Q);
  Keys keys = {call, extras, work, work.start, work.stop};
  if (extras.key_indices.data) {
    keys.work.band.q_len = min(work.band.q_len, work.first_row + 1);
    if (work.start < work.stop) keys.work.start = 0, keys.work.stop = extras.count;
  }
  return keys;
}
