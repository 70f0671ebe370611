// The microkernels, as the tile loop in simd.pyx sees them: one table for each instruction set.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../../format_codes.h"

enum {
  DECODE_WIDTH = 8,    // rows in the widest decode panel
  MAX_WIDTH = 64,      // rows in the widest prefill panel
  MAX_BLOCK_KV = 256,  // keys in the largest tile
  PREFETCH_KEYS = 16,  // how far ahead of the reads decode prefetches an f32 cache
  PREFETCH_WAVE = 8,   // how many rows beyond those it has begun on
  STRIP_GAP = 4,       // unused keys after a strip of V, so that strips fall on other cache sets
  WHOLE_ROW = 62,      // the block_bits of a scale that covers every channel
};

// Whether decode applies block scales to this format as it reads. Each one is more code to compile.
constexpr bool decodes_blocks(Format format) {
  return format == INT8 || format == E2M1 || format == E4M3FN;
}

// The query rows that a microkernel takes at once, and their running softmax.
//
// Scores are always (keys, width). A prefill panel is whole vectors wide, so a lane belongs to one
// row. A decode panel is 4 or 8 wide, so a vector may hold several keys, and lane l belongs to
// row l % width. The arrays below have an entry for each lane.
struct Panel {
  float scale[MAX_WIDTH];
  float slope[MAX_WIDTH];  // of ALiBi
  float row_max[MAX_WIDTH];
  float row_sum[MAX_WIDTH];
  float correction[MAX_WIDTH];  // what the latest tile multiplies the older sums by
  int32_t diagonal[MAX_WIDTH];  // key minus query, both counted from the first in the lane's vector
  float* q;                     // prefill: (D, width); decode: (width, D padded to whole vectors)
  float* acc;                   // the same, with Dv
  int rows, width;
};

// The same rows in the backward pass, where a panel is always a prefill one.
struct BackwardPanel {
  Panel q;         // its `acc` is the gradient of Q, so (D, width), and its `correction` is 1
  Panel grad_out;  // its `q` is (Dv, width), and its `scale` is 1
  float shift[MAX_WIDTH], log_sum[MAX_WIDTH];  // probs = exp((logits - shift) - log_sum)
  float delta[MAX_WIDTH];                      // sum(grad_out * out) - grad_lse
  float* q_rows;                               // (width, D padded to whole vectors)
  float* grad_out_rows;                        // the same, with Dv
};

// Some rows of a tensor, wherever they lie. A list of addresses serves any layout, paged ones too.
struct Tile {
  const char** rows;
  const char** ahead;  // as many rows that will be read soon, to prefetch; null tells decode not to
  int count;
  ptrdiff_t dim;
  ptrdiff_t step;  // bytes from one element of a row to the next
  Format format;
  const char** scales;  // each row's adjacent f32 block scales, or null
  int block_bits;       // element d has the scale d >> block_bits; a block is whole vectors
  ptrdiff_t strip_step;  // after prefill's widen_strips, the floats from one strip to the next
};

// What depends on how a panel lies along the lanes. Plain rows are padded to whole vectors.
struct Products {
  void (*pack)(Panel*, const Tile* q, float* spare);  // prefill leaves the plain rows in `spare`
  void (*scores)(const Panel*, const Tile* k, float* scores);
  void (*add_bias)(const Panel*, const float* bias, int keys, float* scores);
  void (*accumulate)(Panel*, const Tile* v, float* probs, float* spare);
  const float* (*unpack)(const Panel*, ptrdiff_t v_dim, float* spare);
};

// Prefill's products on bf16 as it is stored, for a processor that multiplies that.
struct Bf16Kernels {
  Products products;
  // Each copies a tile into the order that its product reads, and points the tile at the copy.
  // Where `arrange_v` is null or returns false, V is widened as usual.
  void (*arrange_k)(Tile*, float* copy);
  bool (*arrange_v)(Tile*, float* copy);
};

// What one task adds to a tile of the gradient of K or of V.
struct Share {
  float* sums;  // (count, dim padded to whole vectors)
  char* total;  // the tile's first row in the gradient, which is f32
  int count;
  ptrdiff_t dim;
  ptrdiff_t step;  // bytes from one row of the gradient to the next
};

// backward.hpp says what each of these does.
struct BackwardSteps {
  void (*delta)(const Panel* grad_out, const float* out, ptrdiff_t v_dim, float* delta);
  void (*softmax)(const BackwardPanel*, int keys, float* logits, float* grad_probs);
  void (*cap)(const Panel*, float softcap, int keys, const float* capped, float* grad_logits);
  void (*by_rows)(const Panel*, const float* matrix, int keys, float* rows);
  void (*add_to_keys)(const Panel*, const float* weights, const float* rows, const Share*,
                      int skipped, int keys);
  void (*flush)(const Share*, float factor);
};

struct Kernels {
  const char* name;
  int lanes, prefill_width;
  Products prefill, decode;
  BackwardSteps backward;

  void (*widen)(const Tile*, float* rows);
  void (*widen_strips)(Tile* v, float* copy);
  void (*store_row)(const float* row, ptrdiff_t dim, float factor, Format, char* out);
  bool (*load_bias)(const Tile* bias, const Tile* mask, int rows, int keys, float* merged);

  void (*cap)(const Panel*, float softcap, int keys, float* scores);
  void (*add_alibi)(const Panel*, int distance, int keys, float* scores);
  void (*hide)(const Panel*, int lowest, int highest, int keys, float* scores);
  void (*softmax)(Panel*, int keys, float* scores);

  double (*multiply_add)(int64_t rounds);
  float (*read)(const float* values, ptrdiff_t count);

  const Bf16Kernels* bf16;  // or null
  bool follows_streams;     // whether the processor prefetches a few streams best on its own
};

// The tables that this processor can run, fastest first. Null past the last.
const Kernels* supported_kernels(int index);

// Whether there are such kernels, and the system allows them. Ask before the first use.
bool may_use(const Bf16Kernels*);
