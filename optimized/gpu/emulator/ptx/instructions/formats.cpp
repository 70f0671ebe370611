// Converting between number formats: `cvt`, and the rounding that other instructions share with it.
#include "machine.h"

namespace ptx {
namespace {

double two_to_the(int exponent) { return __builtin_bit_cast(double, u64(exponent + 1023) << 52); }
int bias_of(const Type& type) { return (1 << (type.exponent_bits - 1)) - 1; }
int unused_bits(const Type& type) { return type.bits - 1 - type.exponent_bits - type.mantissa_bits; }  // tf32's last 13

// The code after the largest number's: infinity, or in e4m3, which has none, NaN.
u64 beyond_largest(const Type& type) {
  return type.exponent_bits == 4 ? 0x7f : ((1ull << type.exponent_bits) - 1) << type.mantissa_bits;
}

double to_whole(double x, u64 modifiers) {
  if (modifiers & (mod_rz | mod_rzi)) return trunc(x);
  if (modifiers & (mod_rm | mod_rmi)) return floor(x);
  if (modifiers & (mod_rp | mod_rpi)) return ceil(x);
  return modifiers & mod_rna ? round(x) : rint(x);
}

u64 saturated(__int128 value, const Type& type) {
  const __int128 least = type.kind == 's' ? -(__int128{1} << (type.bits - 1)) : 0;
  return std::clamp(value, least, least + (__int128{1} << type.bits) - 1);
}

__int128 to_integer(u64 bits, const Type& type) {
  return type.kind == 's' ? __int128{s64(type.extended(bits))} : __int128{type.extended(bits)};
}

u64 convert(u64 bits, const Type& from, const Type& to, const Op& op) {
  double x = from.kind == 'f' ? to_double(bits, from) : double(to_integer(bits, from));
  if (op.has(mod_ftz) && from.bits == 32 && fabs(x) < 0x1p-126) x = copysign(0, x);
  if (op.has(mod_rni | mod_rzi | mod_rmi | mod_rpi)) x = to_whole(x, op.modifiers);
  if (to.kind != 'f') return x != x ? 0 : saturated(__int128(std::clamp(x, -0x1p64, 0x1p64)), to);
  if (op.has(mod_sat)) x = x > 0 ? std::min(x, 1.0) : 0;
  if (op.has(mod_relu) && x < 0) x = 0;
  if (op.has(mod_ftz) && to.bits == 32 && fabs(x) < 0x1p-126) x = copysign(0, x);
  return from_double(x, to, op.modifiers);
}

}  // namespace

double to_double(u64 bits, const Type& type) {
  if (type.bits == 64) return __builtin_bit_cast(double, bits);
  if (type.bits == 32) return __builtin_bit_cast(float, u32(bits));
  const u64 sign = 1 << (type.bits - 1), code = bits & (sign - 1), one = 1 << type.mantissa_bits;
  const int exponent = std::max<int>(code >> type.mantissa_bits, 1) - bias_of(type);
  double magnitude = (code % one + (code >= one ? one : 0)) * two_to_the(exponent - type.mantissa_bits);
  if (code >= beyond_largest(type)) magnitude = code % one ? NAN : INFINITY;
  return bits & sign ? -magnitude : magnitude;
}

u64 from_double(double x, const Type& type, u64 modifiers) {
  if (type.bits == 64) return __builtin_bit_cast(u64, x);
  if (x != x) return (1ull << (type.bits - 1)) - 1;
  // Count it in units of the last place. If that carries into the next exponent, the code is still right.
  const int own_exponent = int(__builtin_bit_cast(u64, x) >> 52 & 0x7ff) - 1023, bias = bias_of(type);
  const int exponent = std::clamp(own_exponent, 1 - bias, bias + 2);
  const double units = fabs(to_whole(x * two_to_the(type.mantissa_bits - exponent), modifiers));
  u64 code = (u64(exponent + bias - 1) << type.mantissa_bits) + u64(std::min(units, 0x1p32));
  if (code >= beyond_largest(type)) {
    const bool rounds_inwards = modifiers & (mod_rz | (x < 0 ? mod_rp : mod_rm)) && !isinf(x);
    code = beyond_largest(type) - (rounds_inwards || modifiers & mod_satfinite);
  }
  return u64{std::signbit(x)} << (type.bits - 1) | code << unused_bits(type);
}

void add_conversions() {
  const Text integers = "u8|s8|" + INTEGERS, numbers = integers + "|f16|bf16|tf32|f32|f64";
  const Text pairs = "f16x2|bf16x2|e4m3x2|e5m2x2";
  const Text modifiers = "rn rz rm rp rna rni rzi rmi rpi ftz sat satfinite relu";
  row("cvt." + integers + "." + integers, "sat", "d a", DOES {
    const Type &to = op.types[0], &from = op.types[1];
    const u64 bits = t.r[op.x[1]];
    t.r[op.x[0]] = op.has(mod_sat) ? saturated(to_integer(bits, from), to) : to.extended(from.extended(bits));
  });
  row("cvt." + numbers + "." + numbers, modifiers, "d a",
      DOES { t.r[op.x[0]] = convert(t.r[op.x[1]], op.types[1], op.types[0], op); });
  row("cvt." + pairs + ".f32", modifiers, "d a a", DOES {  // the first becomes the upper half
    const Type &to = op.types[0], &from = op.types[1];
    t.r[op.x[0]] = convert(t.r[op.x[1]], from, to, op) << to.bits | convert(t.r[op.x[2]], from, to, op);
  });
  row("cvt." + pairs + "." + pairs, modifiers, "d a", DOES {
    const Type &to = op.types[0], &from = op.types[1];
    const u64 pair = t.r[op.x[1]];
    t.r[op.x[0]] = convert(from.part(pair, 1), from, to, op) << to.bits | convert(from.part(pair, 0), from, to, op);
  });
}

}  // namespace ptx
