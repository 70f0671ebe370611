// The storage formats, as Cython and the microkernels both name them.
#pragma once

enum Format { F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2, F64, BOOL };
