// Loads, stores and atomics, and the addresses that they take.
#include "machine.h"

namespace ptx {
namespace {

bool is_own(const Thread& t, const char* pointer, size_t bytes) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(t.local);
  return offset < t.program.local_bytes && offset + bytes <= t.program.local_bytes;
}

// With a constant size, memcpy is one instruction.
u64 read_bytes(const char* from, int bytes) {
  u64 value = 0;
  bytes == 4 ? memcpy(&value, from, 4) : bytes == 2 ? memcpy(&value, from, 2) : memcpy(&value, from, bytes);
  return value;
}

void write_bytes(char* to, u64 value, int bytes) {
  bytes == 4 ? memcpy(to, &value, 4) : bytes == 2 ? memcpy(to, &value, 2) : memcpy(to, &value, bytes);
}

void load(Thread& t, const Op& op) {
  const List to = t.list(op.x[0]);
  const Type& type = op.types[0];
  const int bytes = type.bytes();
  const char* from = t.address(op, 1);
  unused_bytes = op.constant;
  before_access(t, op, from, to.size * bytes, EmuAccess::READ);
  unused_bytes = 0;
  for (u32 i = 0; i < to.size; i++) {
    const u64 bits = read_bytes(from + i * bytes, bytes);
    t.r[to[i]] = type.kind == 's' ? type.extended(bits) : bits;
  }
}

void store(Thread& t, const Op& op) {
  const List from = t.list(op.x[2]);
  const int bytes = op.types[0].bytes();
  char* to = t.address(op, 0);
  before_access(t, op, to, from.size * bytes, EmuAccess::WRITE);
  for (u32 i = 0; i < from.size; i++) write_bytes(to + i * bytes, t.r[from[i]], bytes);
}

u64 updated(int update, const Type& type, u64 old, u64 given, u64 replacement) {
  if (type.kind == 'f') {
    u64 packed = 0;
    for (int i = 0; i < type.count; i++) {
      const double a = to_double(type.part(old, i), type), b = to_double(type.part(given, i), type);
      packed |= from_double(update == ADD ? a + b : update == MIN ? fmin(a, b) : fmax(a, b), type, 0) << i * type.bits;
    }
    return packed;
  }
  old = type.extended(old), given = type.extended(given);
  const bool is_less = type.kind == 's' ? s64(given) < s64(old) : given < old;
  switch (update) {
    case ADD: return old + given;
    case MIN: return is_less ? given : old;
    case MAX: return is_less ? old : given;
    case AND: return old & given;
    case OR: return old | given;
    case XOR: return old ^ given;
    case INCREMENT: return old >= given ? 0 : old + 1;
    case DECREMENT: return !old || old > given ? given : old - 1;
    case EXCHANGE: return given;
    default: return old == given ? replacement : old;
  }
}

template <bool RETURNS>  // `atom` has the old values as its first operand, and `red` does not
void update(Thread& t, const Op& op) {
  const List given = t.list(op.x[RETURNS + 2]);
  const int bytes = op.types[0].bytes();
  char* pointer = t.address(op, RETURNS);
  before_access(t, op, pointer, given.size * bytes, EmuAccess::ATOMIC);
  for (u32 i = 0; i < given.size; i++, pointer += bytes) {
    const u64 old = read_bytes(pointer, bytes);
    write_bytes(pointer, updated(op.constant, op.types[0], old, t.r[given[i]], t.r[op.x[RETURNS + 3]]), bytes);
    if (RETURNS) t.r[t.list(op.x[0])[i]] = old;
  }
}

u64 shared_window() { return reinterpret_cast<u64>(emu_dynamic_shared) - SHARED_START; }
bool is_in_shared(const char* pointer) { return reinterpret_cast<u64>(pointer) - shared_window() < SHARED_WINDOW; }

}  // namespace

void update_each(int update, const Type& type, char* to, const char* from, int bytes) {
  for (int i = 0, size = type.bytes(); i < bytes; i += size) {
    write_bytes(to + i, updated(update, type, read_bytes(to + i, size), read_bytes(from + i, size), 0), size);
  }
}

OUT_OF_LINE INLINES_ALL void before_access(Thread& t, const Op& op, const char* pointer, size_t bytes, EmuAccess access) {
  if (is_own(t, pointer, bytes)) {
    if (reinterpret_cast<uintptr_t>(pointer) & (bytes - 1)) {
      fault_at(&op, "misaligned: %s moves %zu bytes at byte %td of its local arrays", thread_name(running), bytes,
               pointer - t.local);
    }
    return;
  }
  if (op.has(mod_local)) fault_at(&op, "out of bounds: %s overruns its local arrays", thread_name(running));
  const Place place = locate(pointer, bytes, bytes, access, &op);
  if (op.has(place.region->is_shared ? mod_global : mod_shared)) {
    fault_at(&op, "wrong memory: %s gives %s for %s memory", thread_name(running), place.region->name,
             op.has(mod_global) ? "global" : "shared");
  }
  // These are how blocks signal to each other, so they are no race.
  if (op.has(mod_volatile | mod_relaxed | mod_acquire | mod_release | mod_acq_rel) && !place.region->is_shared) {
    if (op.has(mod_release | mod_acq_rel)) emu_fence();
    if (access == EmuAccess::READ) {
      count_bytes(*place.region, bytes, access);
      if (place.region->is_counted) record_request(&op, place, bytes, access);
      return follow_earlier_blocks(place);
    }
    access = EmuAccess::ATOMIC;
  }
  observe(place, bytes, access, &op);
}

void add_loads() {
  const Text types = "b8|u8|s8|f32|f64|" + BITS + "|" + INTEGERS;
  const Text modifiers = "global local const param param::* shared shared::* v2 v4 v8 L1::* L2::* "
                         "weak volatile relaxed acquire release acq_rel" + SCOPES;
  // The last operand of each is a policy for the cache.
  row("ld|ldu." + types, modifiers + "nc ca cg cs lu cv", "W m a?", load);
  row("st." + types, modifiers + "wb cg cs wt", "m V a?", store);
  for (int each = ADD; each <= SWAP_IF_EQUAL; each++) {
    const Text name = Text(".") + UPDATES[each] + "." + BITS + "|" + INTEGERS + (each <= MAX ? "|f32|f64|" + HALVES : "");
    row("atom" + name, modifiers + "noftz", each == SWAP_IF_EQUAL ? "W m V a" : "W m V a?", update<true>, each);
    if (each < EXCHANGE) row("red" + name, modifiers + "noftz", "m V a?", update<false>, each);
  }

  row("cvta.local|param.u64", "to", "d a", DOES { t.set(op.x[0], t.near_pointer(t.r[op.x[1]])); });
  row("cvta.global|const.u64", "to", "d a", DOES { t.r[op.x[0]] = t.r[op.x[1]]; });
  row("cvta." + SHARED + ".u64", "", "d a", DOES { t.r[op.x[0]] = shared_window() + t.get<u32>(op.x[1]); });
  row("cvta.to." + SHARED + ".u64", "", "d a", DOES { t.r[op.x[0]] = t.r[op.x[1]] - shared_window(); });
  row("isspacep." + SHARED, "", "d a", DOES { t.set(op.x[0], is_in_shared(t.get<char*>(op.x[1]))); });
  row("isspacep.local", "", "d a", DOES { t.set(op.x[0], is_own(t, t.get<char*>(op.x[1]), 1)); });
  row("isspacep.global", "", "d a", DOES {
    const char* pointer = t.get<char*>(op.x[1]);
    t.set(op.x[0], !is_in_shared(pointer) && !is_own(t, pointer, 1));
  });

  // Memory is always up to date here, and there are no caches.
  row("membar.cta", "", "", DOES {});
  row("fence.cta", "sc acq_rel acquire release", "", DOES {});
  row("membar.gl|sys", "", "", DOES { emu_fence(); });
  row("fence.cluster|gpu|sys", "sc acq_rel acquire release", "", DOES { emu_fence(); });
  row("prefetch|prefetchu", "global local const param L1 L2 L2::* tensormap", "m", DOES {});
  row("createpolicy.fractional.b64", "L2::*", "d a?", DOES { t.r[op.x[0]] = 0; });
}

}  // namespace ptx
