// As much of HIP's header as our kernels use, for a Clang that has no ROCm beside it.
// Code built with it is only inspected, and never run.
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads) __VA_OPT__(, amdgpu_waves_per_eu(__VA_ARGS__))))

struct Index {
  unsigned x, y;
};
#define threadIdx (Index{__builtin_amdgcn_workitem_id_x(), __builtin_amdgcn_workitem_id_y()})
#define blockIdx (Index{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()})
#define warpSize 64

__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

#define __uint_as_float(bits) __builtin_bit_cast(float, static_cast<unsigned>(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define copysignf __builtin_copysignf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define ldexpf __builtin_ldexpf
#define logf __builtin_logf
#define rintf __builtin_rintf
__device__ inline float tanhf(float x) { return 1 - 2 / (__builtin_expf(2 * x) + 1); }

template <class T>
__device__ T min(T a, T b) { return b < a ? b : a; }
template <class T>
__device__ T max(T a, T b) { return b > a ? b : a; }
