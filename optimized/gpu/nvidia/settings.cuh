// What differs between the builds of an NVIDIA kernel. builds.py defines all of these for each
// problem. The values here let a file compile alone.
#pragma once

#ifndef OPERAND_FORMAT
#define OPERAND_FORMAT F16  // of the instruction, and of Q
#endif

#ifndef DIM
#define DIM 128  // or 64, 192 or 256; a smaller head is padded with zeros
#define K_FORMAT OPERAND_FORMAT  // as stored, like the three below
#define V_FORMAT OPERAND_FORMAT
#define BIAS_FORMAT F32
#define OUT_FORMAT F16
#define HAS_EXTRAS 0  // a mask, a bias, ALiBi or a softcap
#define HAS_ALIBI 0
#define HAS_PAGES 0
#define BLOCK_KV 128  // the keys in a tile
#define STAGES 2  // the tiles of K, and of V, that shared memory holds

// For the mma rungs.
#define WARPS 4
#define WARP_TILES 1  // of 16 rows
#define MIN_BLOCKS 1  // on a multiprocessor, which caps the registers
#define IS_DECODE 0

// For the wgmma rungs.
#define CONSUMERS 2  // warpgroups of 64 rows
#define PRODUCER_REGISTERS 40
#define RUNS_AHEAD 1
#endif

#ifndef POLYNOMIAL_EVERY
#define POLYNOMIAL_EVERY 0  // one exponential in this many is a polynomial, or with 0 none is
#endif
