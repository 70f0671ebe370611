// Every load and store of a kernel comes through here.
//
// The kernel is compiled with -fsanitize=thread, which puts a call before each access, and is linked
// with these functions in place of the sanitizer's own. So its source needs no change.
#include <string.h>

#include "runtime.h"

namespace {

std::vector<std::pair<const Region*, std::vector<char>>> originals;  // of the arrays that have been written
uint64_t moved[MAX_THREADS][4];  // the bytes of each thread of this block, in the order of `Counts`

// Most of global memory is only read, and cannot race. So an array is watched only from its first
// write. If it has been read by then, all writes are undone and the launch starts again.
OUT_OF_LINE void note_write(Region& region) {
  auto is_it = [&](const auto& original) { return original.first == &region; };
  if (std::any_of(originals.begin(), originals.end(), is_it)) return;
  if (region.was_read && !region.is_watched) {
    region.is_watched = true;
    for (auto original = originals.rbegin(); original != originals.rend(); original++) {
      memcpy(reinterpret_cast<void*>(original->first->start), original->second.data(), original->second.size());
    }
    abandon_launch(Outcome::START_AGAIN);
  }
  region.is_watched = true;
  const char* start = reinterpret_cast<const char*>(region.start);
  originals.emplace_back(&region, std::vector<char>(start, start + region.bytes));
}

[[noreturn]] OUT_OF_LINE void out_of_bounds(uintptr_t address, size_t bytes, EmuAccess access, const void* code) {
  launch->code[0] = code;
  const char* verb = access == EmuAccess::READ ? "reads" : "writes";
  const Region* nearest = nullptr;
  uintptr_t least = 1 << 24;
  for (const Region* region = launch->regions; region < launch->regions + launch->region_count; region++) {
    uintptr_t distance =
        address < region->start ? region->start - address : address + bytes - region->start - region->bytes;
    if (region->is_counted && distance < least) nearest = region, least = distance;
  }
  if (!nearest) fault("out of bounds: %s %s %zu bytes far from any array", thread_name(running), verb, bytes);
  fault("out of bounds: %s %s %zu bytes at byte %td of %s, which has %zu", thread_name(running), verb, bytes,
        ptrdiff_t(address - nearest->start), nearest->name, size_t(nearest->bytes));
}

OUT_OF_LINE INLINES_ALL void trace(const void* pointer, size_t bytes, size_t alignment, EmuAccess access, const void* code) {
  if (is_local(pointer)) return check_registers(pointer, bytes, access, code);
  spend(1, code);
  observe(locate(pointer, bytes, alignment, access, code), bytes, access, code);
}

struct SanitizerLocation {
  const char* file;
  unsigned line, column;
};

}  // namespace

Place locate(const void* pointer, size_t bytes, size_t alignment, EmuAccess access, const void* code) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  Region *region = launch->regions, *end = region + launch->region_count;
  auto holds = [&](const Region& r) { return address - r.start < r.bytes && address - r.start + bytes <= r.bytes; };
  while (region != end && !holds(*region)) region++;
  if (region == end) out_of_bounds(address, bytes, access, code);
  const size_t offset = address - region->start;
  if (address & (alignment - 1)) {
    fault_at(code, "misaligned: %s moves %zu bytes at byte %zu of %s, whose address is not a multiple of %zu",
             thread_name(running), bytes, offset, region->name, alignment);
  }
  if (access != EmuAccess::READ && !region->is_writable) {
    // The same memory may have been passed twice.
    if (std::none_of(region, end, [&](const Region& r) { return r.is_writable && holds(r); })) {
      fault_at(code, "read-only: %s writes to %s", thread_name(running), region->name);
    }
  }
  return {region, offset};
}

Place locate_shared(const void* pointer, size_t bytes, EmuAccess access, const void* code) {
  const Place place = locate(pointer, bytes, bytes, access, code);
  if (!place.region->is_shared) {
    fault_at(code, "wrong memory: %s gives %s for shared memory", thread_name(running), place.region->name);
  }
  return place;
}

void count_bytes(const Region& region, size_t bytes, EmuAccess access) {
  if (region.is_shared || region.is_counted) moved[running][2 * region.is_shared + (access != EmuAccess::READ)] += bytes;
}

void reset_bytes() { memset(moved, 0, thread_count * sizeof *moved); }

// At the end of a block.
void add_up_bytes() {
  Counts& counts = launch->counts;
  uint64_t* const totals[] = {&counts.global_bytes_read, &counts.global_bytes_written, &counts.shared_bytes_read,
                              &counts.shared_bytes_written};
  for (int kind = 0; kind < 4; kind++) {
    uint64_t most = 0;
    for (int thread = 0; thread < thread_count; thread++) {
      *totals[kind] += moved[thread][kind];
      most = std::max(most, moved[thread][kind]);
    }
    counts.busiest_bytes[kind] += most;
  }
}

void forget_originals() { originals.clear(); }

void watch(Place place, size_t bytes, EmuAccess access, const void* code) {
  Region& region = *place.region;
  if (!launch->finds_races || !region.is_counted) return;
  if (!region.is_shared && access != EmuAccess::READ) note_write(region);
  if (region.is_shared || region.is_watched) check_races(place, bytes, access, code);
  else region.was_read = true;
}

// Counts an ordinary access and checks it, just before it is made.
void observe(Place place, size_t bytes, EmuAccess access, const void* code) {
  if (!place.region->is_counted) return;
  if (access != EmuAccess::READ) check_rewrites();
  count_bytes(*place.region, bytes, access);
  record_request(code, place, bytes, access);
  watch(place, bytes, access, code);
}

void emu_access(const void* address, size_t bytes, EmuAccess access, const void* code) {
  if (launch->is_traced) trace(address, bytes, bytes, access, code);
}

void emu_access_range(const void* address, size_t bytes, EmuAccess access, const void* code) {
  if (launch->is_traced && bytes) trace(address, bytes, 1, access, code);
}

#define DEFINE_HOOKS(N)                                                                        \
  void __tsan_read##N(void* p) { trace(p, N, N, EmuAccess::READ, CALLER); }                       \
  void __tsan_write##N(void* p) { trace(p, N, N, EmuAccess::WRITE, CALLER); }                     \
  void __tsan_unaligned_read##N(void* p) { trace(p, N, 1, EmuAccess::READ, CALLER); }             \
  void __tsan_unaligned_write##N(void* p) { trace(p, N, 1, EmuAccess::WRITE, CALLER); }

#pragma GCC visibility push(default)
extern "C" {
DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)
void __tsan_read_range(void* p, size_t bytes) { trace(p, bytes, 1, EmuAccess::READ, CALLER); }
void __tsan_write_range(void* p, size_t bytes) { trace(p, bytes, 1, EmuAccess::WRITE, CALLER); }
void* __tsan_memset(void* to, int value, size_t bytes) {
  emu_access_range(to, bytes, EmuAccess::WRITE, CALLER);
  return __builtin_memset(to, value, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  emu_access_range(from, bytes, EmuAccess::READ, CALLER);
  emu_access_range(to, bytes, EmuAccess::WRITE, CALLER);
  return __builtin_memmove(to, from, bytes);
}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

// The linker sends these two here, in place of the C library's, which end the process.
void __wrap___stack_chk_fail() {
  launch->code[0] = CALLER;
  fault("out of bounds: %s overran a local array of the function that ends here", thread_name(running));
}
void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char*) {
  blame({file, int(line)});
  fault("assertion failed in %s: %s", thread_name(running), condition);
}

void __ubsan_handle_out_of_bounds(const SanitizerLocation* location, uintptr_t index) {
  blame({location->file, int(location->line)});
  fault("out of bounds: %s indexes an array with %d", thread_name(running), int(index));
}
void __ubsan_handle_divrem_overflow(const SanitizerLocation* location, uintptr_t, uintptr_t) {
  blame({location->file, int(location->line)});
  fault("division by zero in %s", thread_name(running));
}
}
#pragma GCC visibility pop
