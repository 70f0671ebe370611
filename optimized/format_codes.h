/* The code by which compiled code knows each format. This is the only list of them: Cython, C++,
 * CUDA and HIP include it, and format_codes.py reads it. It is plain C, and includes nothing.
 *
 * A name is that of reference/core/formats.py in capitals, and the codes count from 0. */
#ifndef ATTNLADDER_FORMAT_CODES_H
#define ATTNLADDER_FORMAT_CODES_H

enum Format {
  /* What Q, K, V and the output may be stored in. A new format goes at the end of these. */
  F32,
  F16,
  BF16,
  E4M3FN,
  E4M3FNUZ,
  E5M2,
  /* Only K and V are ever in these two. */
  INT8,
  E2M1,
  /* Only a bias is ever f64, and only a mask is boolean. */
  F64,
  BOOL
};

#define OPERAND_FORMATS F64 /* how many formats come before it */

#define FORMAT_BYTES(format) \
  ((format) == F64 ? 8 : (format) == F32 ? 4 : (format) == F16 || (format) == BF16 ? 2 : 1)

#endif
