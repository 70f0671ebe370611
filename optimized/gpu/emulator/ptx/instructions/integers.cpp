// Instructions on integers, bits and predicates.
#include <limits>
#include <utility>

#include "machine.h"

namespace ptx {
namespace {

template <class F, class... Operands, size_t... I>
void apply(Thread& t, const Op& op, const F& f, std::index_sequence<I...>) {
  t.set(op.x[0], f(t.get<Operands>(op.x[I + 1])...));
}

template <class F, class Result, class... Operands>
void computes(Text name, F function, Result (F::*)(Operands...) const) {
  static const F f = function;
  constexpr const char* operands[] = {"d", "d a", "d a a", "d a a a", "d a a a a"};
  row(name, "", operands[sizeof...(Operands)],
      DOES { apply<F, Operands...>(t, op, f, std::index_sequence_for<Operands...>()); });
}

// A row whose result is a function of its operands. The function's types say how they are read.
template <class F>
void computes(Text name, F function) { computes(name, function, &F::operator()); }

template <class T>
T bit_field(T a, u32 start, u32 length) {
  constexpr u32 BITS = 8 * sizeof(T);
  start &= 0xff, length &= 0xff;
  if (!length) return 0;
  if (start >= BITS) return a < 0 ? -1 : 0;
  length = std::min(length, BITS - start);
  return T(u64(a) << (BITS - start - length)) >> (BITS - length);
}

template <class T, class Wide>
void add_arithmetic(Text type) {
  constexpr u32 BITS = 8 * sizeof(T);
  computes("add." + type, [](T a, T b) -> T { return a + b; });
  computes("sub." + type, [](T a, T b) -> T { return a - b; });
  computes("mul.lo." + type, [](T a, T b) -> T { return a * b; });
  computes("mul.hi." + type, [](T a, T b) -> T { return Wide(a) * b >> BITS; });
  computes("mad.lo." + type, [](T a, T b, T c) -> T { return a * b + c; });
  computes("mad.hi." + type, [](T a, T b, T c) -> T { return (Wide(a) * b >> BITS) + c; });
  if constexpr (BITS < 64) {
    computes("mul.wide." + type, [](T a, T b) -> Wide { return Wide(a) * b; });
    computes("mad.wide." + type, [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
  }
  // A device does not stop at a division by zero, and Triton makes one in lanes that are masked.
  computes("div." + type, [](T a, T b) -> T { return !b ? -1 : b < 0 && b == T(-1) ? -a : a / b; });
  computes("rem." + type, [](T a, T b) -> T { return !b ? -1 : b < 0 && b == T(-1) ? 0 : a % b; });
  computes("min." + type, [](T a, T b) -> T { return std::min(a, b); });
  computes("max." + type, [](T a, T b) -> T { return std::max(a, b); });
  computes("sad." + type, [](T a, T b, T c) -> T { return c + (a < b ? b - a : a - b); });
  computes("shr." + type, [](T a, u32 n) -> T { return Wide(a) >> std::min(n, u32{BITS}); });
  if constexpr (std::is_signed_v<T>) {
    computes("neg." + type, [](T a) -> T { return -a; });
    computes("abs." + type, [](T a) -> T { return a < 0 ? -a : a; });
  }
  if constexpr (BITS > 16) {
    computes("bfe." + type, [](T a, u32 start, u32 length) -> T { return bit_field(a, start, length); });
    row("bfind." + type, "shiftamt", "d a", DOES {
      const T a = t.get<T>(op.x[1]);
      const u64 bits = a < 0 ? ~a : a;
      const int highest = bits ? 63 - __builtin_clzll(bits) : -1;
      t.set(op.x[0], bits && op.has(mod_shiftamt) ? int(BITS) - 1 - highest : highest);
    });
  }
}

// The row's constant says whether the carry comes in, and .cc that it goes out.
template <class T>
void add_with_carry(Thread& t, const Op& op, T a, T b, bool subtracts) {
  const __int128 carry = op.constant && t.carry, sum = subtracts ? __int128{a} - b - carry : __int128{a} + b + carry;
  if (op.has(mod_cc)) t.carry = sum != T(sum);
  t.set(op.x[0], T(sum));
}

template <class T>
void add_carries(Text types, Text unsigned_type) {
  for (int carries : {0, 1}) {
    const Text dot = carries ? "c." : ".cc.";
    row("add" + dot + types, "cc", "d a a",
        DOES { add_with_carry(t, op, t.get<T>(op.x[1]), t.get<T>(op.x[2]), false); }, carries);
    row("sub" + dot + types, "cc", "d a a",
        DOES { add_with_carry(t, op, t.get<T>(op.x[1]), t.get<T>(op.x[2]), true); }, carries);
    row("mad" + dot + "lo." + types, "cc", "d a a a",
        DOES { add_with_carry<T>(t, op, t.get<T>(op.x[1]) * t.get<T>(op.x[2]), t.get<T>(op.x[3]), false); }, carries);
    row("mad" + dot + "hi." + unsigned_type, "cc", "d a a a", DOES {
      const T high = __uint128_t{t.get<T>(op.x[1])} * t.get<T>(op.x[2]) >> 8 * sizeof(T);
      add_with_carry(t, op, high, t.get<T>(op.x[3]), false);
    }, carries);
  }
}

template <class T>
void add_bit_operations(Text type) {
  constexpr u32 BITS = 8 * sizeof(T);
  computes("shl." + type, [](T a, u32 n) -> T { return n < BITS ? a << n : 0; });
  computes("shr." + type, [](T a, u32 n) -> T { return n < BITS ? a >> n : 0; });
  computes("cnot." + type, [](T a) -> T { return !a; });
  if constexpr (BITS > 16) {
    computes("popc." + type, [](T a) -> u32 { return __builtin_popcountll(a); });
    computes("clz." + type, [](T a) -> u32 { return a ? __builtin_clzll(a) - (64 - BITS) : BITS; });
    computes("brev." + type, [](T a) {
      T reversed = 0;
      for (u32 i = 0; i < BITS; i++) reversed = reversed << 1 | (a >> i & 1);
      return reversed;
    });
    computes("bfi." + type, [](T field, T a, u32 start, u32 length) -> T {
      start &= 0xff, length &= 0xff;
      if (start >= BITS) return a;
      const T mask = (length >= BITS ? ~T{0} : (T{1} << length) - 1) << start;
      return (a & ~mask) | (field << start & mask);
    });
  }
}

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const int8_t byte = (u64{high} << 32 | low) >> 8 * (selector & 7);
    result |= u32{uint8_t(selector & 8 ? byte >> 7 : byte)} << 8 * i;  // with 8, it spreads the sign
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u32 truth_table) {
  u32 result = 0;
  for (int i = 0; i < 8; i++) {
    if (truth_table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

// An operand that counts bits, of which .clamp takes at most 32, and .wrap the remainder.
u32 width_of(Thread& t, const Op& op, int operand) {
  const u32 asked = t.get<u32>(op.x[operand]);
  return op.has(mod_clamp) ? std::min(asked, 32u) : asked % 32;
}

void funnel_shift(Thread& t, const Op& op) {
  const u64 both = t.r[op.x[2]] << 32 | t.get<u32>(op.x[1]);
  const u32 n = width_of(t, op, 3);
  t.set<u32>(op.x[0], op.constant ? both << n >> 32 : both >> n);
}

}  // namespace

void add_integers() {
  add_arithmetic<u16, u32>("u16"), add_arithmetic<u32, u64>("u32"), add_arithmetic<u64, __uint128_t>("u64");
  add_arithmetic<s16, s32>("s16"), add_arithmetic<s32, s64>("s32"), add_arithmetic<s64, __int128>("s64");
  add_carries<u32>("u32|s32", "u32"), add_carries<u64>("u64|s64", "u64");
  add_bit_operations<u16>("b16"), add_bit_operations<u32>("b32"), add_bit_operations<u64>("b64");

  // The bits above a type's width are never read, so one row serves every width.
  const Text any = BITS + "|" + INTEGERS + "|f32|f64";
  computes("and.pred|" + BITS, [](u64 a, u64 b) { return a & b; });
  computes("or.pred|" + BITS, [](u64 a, u64 b) { return a | b; });
  computes("xor.pred|" + BITS, [](u64 a, u64 b) { return a ^ b; });
  computes("not.pred|" + BITS, [](u64 a) { return ~a; });
  computes("selp." + any, [](u64 a, u64 b, bool first) { return first ? a : b; });
  computes("mov.pred|" + any, [](u64 a) { return a; });
  row("mov." + BITS, "", "d A", DOES {
    const List parts = t.list(op.x[1]);
    const Type part = {'b', uint8_t(op.types[0].bits / parts.size)};
    u64 whole = 0;
    for (u32 i = 0; i < parts.size; i++) whole |= part.extended(t.r[parts[i]]) << i * part.bits;
    t.r[op.x[0]] = whole;
  });
  row("mov." + BITS, "", "D a", DOES {
    const List parts = t.list(op.x[0]);
    const Type part = {'b', uint8_t(op.types[0].bits / parts.size)};
    const u64 whole = t.r[op.x[1]];
    for (u32 i = 0; i < parts.size; i++) t.r[parts[i]] = part.part(whole, i);
  });

  computes("prmt.b32", [](u32 low, u32 high, u32 selector) { return permute_bytes(low, high, selector); });
  computes("lop3.b32", [](u32 a, u32 b, u32 c, u32 truth_table) { return look_up_bits(a, b, c, truth_table); });
  row("shf.l.wrap|clamp.b32", "", "d a a a", funnel_shift, true);
  row("shf.r.wrap|clamp.b32", "", "d a a a", funnel_shift, false);
  row("szext.wrap|clamp.u32|s32", "", "d a a", DOES {
    const u32 length = width_of(t, op, 2);
    t.set<u32>(op.x[0], op.types[0].kind == 's' ? bit_field(t.get<s32>(op.x[1]), 0, length)
                                                : bit_field(t.get<u32>(op.x[1]), 0, length));
  });
  row("bmsk.wrap|clamp.b32", "", "d a a",
      DOES { t.set<u32>(op.x[0], ((u64{1} << width_of(t, op, 2)) - 1) << width_of(t, op, 1)); });
  computes("mul24.lo.u32", [](u32 a, u32 b) { return bit_field(a, 0, 24) * bit_field(b, 0, 24); });
  computes("mul24.lo.s32", [](s32 a, s32 b) { return bit_field(a, 0, 24) * bit_field(b, 0, 24); });
  computes("add.sat.s32", [](s32 a, s32 b) -> s32 { return std::clamp<s64>(s64{a} + b, INT32_MIN, INT32_MAX); });
  computes("sub.sat.s32", [](s32 a, s32 b) -> s32 { return std::clamp<s64>(s64{a} - b, INT32_MIN, INT32_MAX); });
  row("dp4a.u32|s32.u32|s32", "", "d a a a", DOES {
    const Type a = {op.types[0].kind, 8}, b = {op.types[1].kind, 8};
    u32 sum = t.r[op.x[3]];
    for (int i = 0; i < 32; i += 8) sum += a.extended(t.r[op.x[1]] >> i) * b.extended(t.r[op.x[2]] >> i);
    t.set(op.x[0], sum);
  });
}

}  // namespace ptx
