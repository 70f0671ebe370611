// Takes the place of a header that is not installed, such as torch/types.h or cublas_v2.h. Kernels
// lean on what those headers include in turn, so this brings the usual ones.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <type_traits>
