// Follows a user's file, and leaves two variables in the PTX: which entry is the kernel that was
// named, and two bytes for each of its parameters.
struct __half;
struct __nv_bfloat16;

namespace emu {

// As NumPy's kinds, with 'h' for f16, 'H' for bf16 and 'V' for anything else.
template <class T> constexpr char kind = __is_enum(T) ? 'i' : 'V';
template <class T> constexpr char kind<const T> = kind<T>;
template <class T> constexpr char kind<volatile T> = kind<T>;
template <class T> constexpr char kind<const volatile T> = kind<T>;
#define EMU_KIND(letter, T) template <> constexpr char kind<T> = letter;
EMU_KIND('f', float) EMU_KIND('f', double) EMU_KIND('h', __half) EMU_KIND('H', __nv_bfloat16)
EMU_KIND('i', bool) EMU_KIND('i', char) EMU_KIND('i', signed char) EMU_KIND('i', unsigned char)
EMU_KIND('i', short) EMU_KIND('i', int) EMU_KIND('i', long) EMU_KIND('i', long long)
EMU_KIND('i', unsigned short) EMU_KIND('i', unsigned) EMU_KIND('i', unsigned long) EMU_KIND('i', unsigned long long)

template <class T> struct Parameter { char letter = kind<T>, pointee_bytes = 0; };
template <class T> struct Parameter<T*> {
  static constexpr char size() {
    if constexpr (kind<T> == 'V') return 1;
    else return sizeof(T);
  }
  char letter = kind<T>, pointee_bytes = size();
};

template <int N> struct Description { char bytes[2 * N + 1]; };
template <class... Types> constexpr Description<sizeof...(Types)> describe(void (*)(Types...)) {
  const char letters[] = {Parameter<Types>{}.letter..., 0}, sizes[] = {Parameter<Types>{}.pointee_bytes..., 0};
  Description<sizeof...(Types)> all = {};
  for (int i = 0; i < int(sizeof...(Types)); i++) all.bytes[2 * i] = letters[i], all.bytes[2 * i + 1] = sizes[i];
  return all;
}

}  // namespace emu

#define EMU_DESCRIBE(...)                                       \
  __device__ void* emu_kernel = (void*)&__VA_ARGS__;            \
  __device__ auto emu_parameters = emu::describe(decltype(&__VA_ARGS__){});
