// Floating-point arithmetic, and comparisons. An approximate instruction gives the host's result,
// which is within the error that PTX allows it.
#include <fenv.h>

#include <array>
#include <cmath>
#include <tuple>

#include "machine.h"

namespace ptx {
namespace {

template <class T>
T flushed(T x) { return std::fabs(x) < std::numeric_limits<T>::min() ? std::copysign(T{0}, x) : x; }

double finished(double x, const Op& op) {
  if (op.has(mod_relu) && x < 0) return 0;
  return !op.has(mod_sat) ? x : x > 0 ? std::min(x, 1.0) : 0;
}

template <class T, size_t N, class F>
void in_hardware_format(Thread& t, const Op& op, const F& f) {
  std::array<T, N> values;
  for (size_t i = 0; i < N; i++) values[i] = t.get<T>(op.x[i + 1]);
  if (!op.modifiers) return t.set<T>(op.x[0], std::apply(f, values));

  const int rounding = op.has(mod_rz) ? FE_TOWARDZERO : op.has(mod_rm) ? FE_DOWNWARD : op.has(mod_rp) ? FE_UPWARD : FE_TONEAREST;
  if (rounding != FE_TONEAREST) fesetround(rounding);
  // Being volatile keeps the arithmetic between the two changes of rounding.
  for (T& value : values) value = *static_cast<volatile T*>(&(value = op.has(mod_ftz) ? flushed(value) : value));
  const volatile T result = std::apply(f, values);
  if (rounding != FE_TONEAREST) fesetround(FE_TONEAREST);
  t.set<T>(op.x[0], finished(op.has(mod_ftz) ? flushed<T>(result) : result, op));
}

// The 16-bit formats are computed in f64, and rounded once.
template <size_t N, class F>
void in_half_format(Thread& t, const Op& op, const F& f) {
  const Type& type = op.types[0];
  u64 packed = 0;
  for (int half = 0; half < type.count; half++) {
    std::array<double, N> values;
    for (size_t i = 0; i < N; i++) values[i] = to_double(type.part(t.r[op.x[i + 1]], half), type);
    packed |= from_double(finished(std::apply(f, values), op), type, op.modifiers) << 16 * half;
  }
  t.r[op.x[0]] = packed;
}

// Rows for a function of N operands, in every format.
template <size_t N, class F>
void real(Text name, Text modifiers, F function) {
  static const F f = function;
  constexpr const char* operands[] = {"", "d a", "d a a", "d a a a"};
  row(name + ".f32", modifiers, operands[N], DOES { in_hardware_format<float, N>(t, op, f); });
  row(name + ".f64", modifiers, operands[N], DOES { in_hardware_format<double, N>(t, op, f); });
  row(name + "." + HALVES, modifiers, operands[N], DOES { in_half_format<N>(t, op, f); });
}

// A comparison is the set of relations for which it holds.
enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
constexpr std::pair<const char*, int> COMPARISONS[] = {
    {"eq", EQUAL},   {"ne", LESS | GREATER}, {"lt|lo", LESS}, {"le|ls", LESS | EQUAL},
    {"gt|hi", GREATER}, {"ge|hs", GREATER | EQUAL}, {"num", LESS | EQUAL | GREATER}, {"nan", UNORDERED},
    {"equ", UNORDERED | EQUAL}, {"neu", UNORDERED | LESS | GREATER}, {"ltu", UNORDERED | LESS},
    {"leu", UNORDERED | LESS | EQUAL}, {"gtu", UNORDERED | GREATER}, {"geu", UNORDERED | GREATER | EQUAL}};

template <class T>
bool holds(const Op& op, T a, T b) { return op.constant & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED); }

bool holds_in(const Op& op, const Type& type, u64 a, u64 b, int part) {
  a = type.part(a, part), b = type.part(b, part);
  if (type.kind == 's') return holds<s64>(op, type.extended(a), type.extended(b));
  if (type.kind != 'f') return holds(op, a, b);
  if (op.has(mod_ftz) && type.bits == 32) return holds(op, flushed<float>(to_double(a, type)), flushed<float>(to_double(b, type)));
  return holds(op, to_double(a, type), to_double(b, type));
}

bool combined(const Op& op, bool a, bool c) { return op.has(mod_and) ? a && c : op.has(mod_or) ? a || c : op.has(mod_xor) ? a != c : a; }

template <class T>
void set_predicate(Thread& t, const Op& op) { t.set(op.x[0], holds(op, t.get<T>(op.x[1]), t.get<T>(op.x[2]))); }

// The second predicate is the opposite of the first, or for a pair of halves that of the upper one.
void set_predicates(Thread& t, const Op& op) {
  const Type& type = op.types[0];
  const u64 a = t.r[op.x[2]], b = t.r[op.x[3]];
  const bool first = holds_in(op, type, a, b, 0), second = type.count == 2 ? holds_in(op, type, a, b, 1) : !first;
  const bool c = t.get<bool>(op.x[4]);
  t.set(op.x[0], combined(op, first, c));
  t.set(op.x[1], combined(op, second, c));
}

// True is 1.0 in a floating-point result, and all ones in any other.
void set_number(Thread& t, const Op& op) {
  const Type &to = op.types[0], &from = op.types[1];
  const Type part = {'b', uint8_t(8 * to.bytes() / from.count)};
  const u64 truth = to.kind == 'f' ? from_double(1, to, 0) : part.extended(~0ull);
  u64 result = 0;
  for (int i = 0; i < from.count; i++) {
    if (combined(op, holds_in(op, from, t.r[op.x[1]], t.r[op.x[2]], i), t.get<bool>(op.x[3]))) result |= truth << i * part.bits;
  }
  t.r[op.x[0]] = result;
}

template <class T>
T lesser(T a, T b) { return a != a || b < a || (a == b && std::signbit(b)) ? b : a; }

template <class T>
T sign_of(T a, T b) { return std::signbit(a) != std::signbit(b) ? -1 : 1; }  // their product

template <class T>
void classify(Thread& t, const Op& op) { t.set<bool>(op.x[0], op.constant >> std::fpclassify(t.get<T>(op.x[1])) & 1); }

}  // namespace

void add_floats() {
  const Text rounded = "rn rz rm rp ftz sat relu", either = "rn rz rm rp ftz approx full";
  real<2>("add", rounded, [](auto a, auto b) { return a + b; });
  real<2>("sub", rounded, [](auto a, auto b) { return a - b; });
  real<2>("mul", rounded, [](auto a, auto b) { return a * b; });
  real<3>("fma|mad", rounded, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  real<2>("div", either, [](auto a, auto b) { return a / b; });
  real<1>("rcp", either, [](auto a) { return 1 / a; });
  real<1>("sqrt", either, [](auto a) { return std::sqrt(a); });
  real<1>("rsqrt.approx", "ftz", [](auto a) { return 1 / std::sqrt(a); });
  real<1>("ex2.approx", "ftz", [](auto a) { return std::exp2(a); });
  real<1>("lg2.approx", "ftz", [](auto a) { return std::log2(a); });
  real<1>("sin.approx", "ftz", [](auto a) { return std::sin(a); });
  real<1>("cos.approx", "ftz", [](auto a) { return std::cos(a); });
  real<1>("tanh.approx", "", [](auto a) { return std::tanh(a); });
  real<1>("neg", "ftz", [](auto a) { return -a; });
  real<1>("abs", "ftz", [](auto a) { return std::fabs(a); });
  real<2>("copysign", "", [](auto sign, auto a) { return std::copysign(a, sign); });
  // These ignore a NaN, and the next two pass it on.
  real<2>("min", "ftz", [](auto a, auto b) { return lesser(a, b); });
  real<2>("max", "ftz", [](auto a, auto b) { return -lesser(-a, -b); });
  real<2>("min.NaN", "ftz", [](auto a, auto b) { return a != a || b != b ? a + b : lesser(a, b); });
  real<2>("max.NaN", "ftz", [](auto a, auto b) { return a != a || b != b ? a + b : -lesser(-a, -b); });
  // These clamp a to plus or minus b.
  real<2>("min.xorsign.abs", "ftz", [](auto a, auto b) { return lesser(std::fabs(a), std::fabs(b)) * sign_of(a, b); });
  real<2>("min.NaN.xorsign.abs", "ftz", [](auto a, auto b) {
    return a != a || b != b ? a + b : lesser(std::fabs(a), std::fabs(b)) * sign_of(a, b);
  });

  const Text any = BITS + "|" + INTEGERS + "|f32|f64|" + HALVES;
  for (const auto& [comparison, relations] : COMPARISONS) {
    const Text name = Text(".") + comparison + ".";
    // The first three are only quicker ways to do the fourth.
    row("setp" + name + "s32", "", "d a a", set_predicate<s32>, relations);
    row("setp" + name + "u32|b32", "", "d a a", set_predicate<u32>, relations);
    row("setp" + name + "f32", "", "d a a", set_predicate<float>, relations);
    row("setp" + name + any, "ftz and or xor", "p a a a?", set_predicates, relations);
    row("set" + name + any + "." + any, "ftz and or xor", "d a a a?", set_number, relations);
  }

  constexpr int NORMAL = 1 << FP_NORMAL | 1 << FP_ZERO, FINITE = NORMAL | 1 << FP_SUBNORMAL;
  for (const auto& [test, classes] : {std::pair<Text, int>{"finite", FINITE}, {"infinite", 1 << FP_INFINITE},
                                      {"number", ~(1 << FP_NAN)}, {"notanumber", 1 << FP_NAN},
                                      {"normal", NORMAL}, {"subnormal", 1 << FP_SUBNORMAL}}) {
    row("testp." + test + ".f32", "", "d a", classify<float>, classes);
    row("testp." + test + ".f64", "", "d a", classify<double>, classes);
  }
}

}  // namespace ptx
