// The operators that CUB had until CUDA 13, and that most softmax kernels still name.
namespace cub {
#define EMU_OPERATOR(Name, result)                                         \
  struct Name {                                                            \
    template <class A, class B>                                            \
    __host__ __device__ auto operator()(A a, B b) const { return result; } \
  };
EMU_OPERATOR(Sum, a + b)
EMU_OPERATOR(Max, b > a ? b : a)
EMU_OPERATOR(Min, b < a ? b : a)
}  // namespace cub
