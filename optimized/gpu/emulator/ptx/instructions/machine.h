// What the instructions of PTX are written with. table.py mirrors the structs that cross to Python.
//
// Each instruction is a row of one table: its name, the modifiers that it may have, its operands and
// what it does. Python matches a kernel's text against the rows, and makes an `Op` of each line.
#pragma once
#include <math.h>
#include <string.h>

#include <string>

#include "../../native/runtime.h"

namespace ptx {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using Text = std::string;

// The modifiers that make a difference here. Others, such as hints to a cache, are only accepted.
#define MODIFIERS(X)                                                                                            \
  X(rz) X(rm) X(rp) X(rna) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(satfinite) X(relu) X(NaN) X(cc) X(and)    \
  X(or) X(xor) X(shared) X(global) X(local) X(volatile) X(relaxed) X(acquire) X(release) X(acq_rel) X(trans)    \
  X(col) X(parity) X(noinc) X(expect_tx) X(shiftamt) X(clamp) X(param)
#define AS_BIT_NUMBER(name) bit_of_##name,
#define AS_MASK(name) mod_##name = 1ull << bit_of_##name,
enum { MODIFIERS(AS_BIT_NUMBER) };
enum : u64 { MODIFIERS(AS_MASK) };

struct Type {  // such as s32, or f16x2, which has a `count` of 2
  char kind;  // 'b', 'u', 's' or 'f'
  uint8_t bits, count, exponent_bits, mantissa_bits;

  int bytes() const { return bits * count / 8; }
  u64 part(u64 packed, int i) const { return packed >> i * bits & ~0ull >> (64 - bits); }
  u64 extended(u64 value) const { return kind == 's' ? s64(value << (64 - bits)) >> (64 - bits) : part(value, 0); }
};

// A thread's registers are an array of 64-bit slots. Constants and special registers have slots too.
using Slot = u32;
constexpr Slot ABSENT = 0;  // an operand that is left out; it holds 0

struct Thread;
struct Op {
  void (*run)(Thread&, const Op&);
  Slot guard;
  u32 skips_if;  // the guard's value that skips it
  u64 modifiers;
  int constant;  // the row's, the number of a matrix instruction, or a load's unused bytes
  Slot x[10];  // the operands, as Row describes them
  Type types[4];  // those in its name, in order

  bool has(u64 some) const { return modifiers & some; }
};

struct Preset {  // a slot's value when a thread starts
  Slot slot;
  enum { NUMBER, LOCAL, PARAMETERS, STATIC_SHARED } base;
  u64 offset;
};

struct Program {
  const Op* ops;
  const Slot* lists;  // each is its length, and then its slots
  const Preset* presets;
  u64 preset_count, slot_count, local_bytes, parameters, static_shared;
  u64* slots;  // of all the block's threads
  char* locals;
};

struct List {
  u32 size;
  const Slot* slots;
  Slot operator[](int i) const { return slots[i]; }
};

struct Thread {
  u64* r;
  const Op* next;
  const Program& program;
  char* local;
  bool carry;

  // A value is in the low bits of its slot, and the others may hold anything.
  template <class T>
  T get(Slot slot) const {
    if constexpr (std::is_same_v<T, bool>) return r[slot] & 1;
    T value;
    memcpy(&value, r + slot, sizeof value);
    return value;
  }
  template <class T>
  void set(Slot slot, T value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    r[slot] = bits;
  }
  List list(Slot at) const { return {program.lists[at], program.lists + at + 1}; }
  EmuLine line(const Op& op) const { return {"ptx", int(&op - program.ops)}; }

  // Shared memory has addresses of its own. Those of every other space are the host's. That of a
  // parameter or a local array may keep only its low 32 bits, so the two lie in one allocation.
  char* near_pointer(u32 address) const {
    return reinterpret_cast<char*>(program.parameters + s32(address - u32(program.parameters)));
  }
  unsigned shared_address(const Op& op, int i) const { return r[op.x[i]] + r[op.x[i + 1]]; }
  char* host_address(const Op& op, int i) const { return reinterpret_cast<char*>(r[op.x[i]] + r[op.x[i + 1]]); }
  char* address(const Op& op, int i) const {
    if (op.has(mod_local | mod_param)) return near_pointer(r[op.x[i]] + r[op.x[i + 1]]);
    return op.has(mod_shared) ? shared_pointer(shared_address(op, i)) : host_address(op, i);
  }
};

// In `name`, "a|b" is either and "*" is anything. `operands` has a letter for each, which takes one
// entry of Op::x or else two. A "?" after a letter lets that operand be left out.
//
//   d  a register to write          a  a register or a constant to read
//   D  a list of d, in braces       A  a list of a
//   W  a D as long as .v4 or .x4    V  an A as long as that
//   p  d, or d|predicate (two)      m  an address, as a base and an offset (two)
//   l  a label                      t  a tensor map's address, and a list of coordinates (two)
//   L  a list of labels             P  an a that is a predicate
struct Row {
  const char *name, *modifiers, *operands;
  void (*run)(Thread&, const Op&);
  int constant;
};
void row(Text name, Text modifiers, const char* operands, void (*run)(Thread&, const Op&), int constant = 0);
#define DOES [](Thread & t, const Op& op)

// formats.cpp
double to_double(u64 bits, const Type&);
u64 from_double(double value, const Type&, u64 modifiers);

// loads.cpp
enum Update { ADD, MIN, MAX, AND, OR, XOR, INCREMENT, DECREMENT, EXCHANGE, SWAP_IF_EQUAL };
constexpr const char* UPDATES[] = {"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"};
void update_each(int update, const Type&, char* to, const char* from, int bytes);
void before_access(Thread&, const Op&, const char* pointer, size_t bytes, EmuAccess);

// warps.cpp
void meet_warp(Thread&, const Op&);
void reset_tallies();

// They run once. Calling them cold saves the compiler seconds of inlining.
__attribute__((cold)) void add_integers(), add_floats(), add_conversions(), add_loads(), add_warps(), add_async(),
    add_tensor_cores();

inline const Text BITS = "b16|b32|b64", INTEGERS = "u16|u32|u64|s16|s32|s64", HALVES = "f16|bf16|f16x2|bf16x2";
inline const Text SHARED = "shared|shared::cta|shared::cluster", SCOPES = " cta cluster gpu sys ";

}  // namespace ptx
