// Every load and store of a kernel comes through here.
//
// The kernel is compiled with -fsanitize=thread, which puts a call before each access, and is linked
// with these functions in place of the sanitizer's own. So its source needs no change.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "runtime.h"

extern "C" EmuPosition emu_position;

namespace {

// Races. The clock ticks at each collective, and each byte of shared memory remembers its last write
// and a read since. Two accesses are in order if their threads met at a collective in between.

struct Touch {
  uint64_t time;
  const void* code;
  int thread;
};

struct History {
  Touch write, read, atomic;
};

uint64_t now, block_start, last_barrier;
uint64_t last_meeting[1024 / 32];  // of a whole wave
struct Meeting {
  uint64_t time, lanes;
};
std::vector<Meeting> partial_meetings[1024 / 32];  // of some of its lanes, since then
std::vector<std::vector<History>> histories;  // for each region

bool is_before_now(const Touch& touch) {
  if (touch.time < last_barrier || touch.thread == running) return true;
  const int size = launch->wave_size;
  if ((touch.thread ^ running) >= size) return false;  // another wave
  const int wave = running >> (size == 64 ? 6 : 5);
  if (touch.time < last_meeting[wave]) return true;
  if (partial_meetings[wave].empty()) return false;
  const uint64_t pair = 1ull << touch.thread % size | 1ull << running % size;
  return std::any_of(partial_meetings[wave].rbegin(), partial_meetings[wave].rend(),
                     [&](Meeting m) { return touch.time < m.time && (m.lanes & pair) == pair; });
}

[[noreturn]] void race(const Region& region, size_t offset, const char* verb, const Touch& other,
                       const char* other_verb) {
  launch->code[1] = other.code;
  fault("missing barrier: %s %s byte %zu of %s, which %s %s with no barrier in between", thread_name(running),
        verb, offset, region.name, thread_name(other.thread), other_verb);
}

// A read of a byte that nobody has written may only be early. Which it is shows by the next barrier.
struct {
  const Region* region;
  size_t offset;
  Touch touch;
} unwritten;

void check_shared(const Region& region, size_t offset, size_t bytes, EmuAccess access, const void* code) {
  History* history = histories[&region - launch->regions].data() + offset;
  const Touch touch = {now, code, running};
  const char* verb = access == EmuAccess::READ ? "reads" : "writes";
  for (size_t i = 0; i < bytes; i++) {
    History& byte = history[i];
    if (!is_before_now(byte.write)) race(region, offset + i, verb, byte.write, "wrote");
    const bool read_is_past = is_before_now(byte.read), atomic_is_past = is_before_now(byte.atomic);
    // Atomics are in order among themselves, and with nothing else.
    if (!atomic_is_past && access != EmuAccess::ATOMIC) race(region, offset + i, verb, byte.atomic, "updated");
    if (!read_is_past && access != EmuAccess::READ) race(region, offset + i, verb, byte.read, "read");
    if (access == EmuAccess::WRITE) {
      byte.write = touch;
    } else {
      if (byte.write.time < block_start && !unwritten.region) unwritten = {&region, offset + i, touch};
      // Of two that are not in order, keep the earlier: it is the one that this thread can race with.
      if (access == EmuAccess::READ && read_is_past) byte.read = touch;
      if (access == EmuAccess::ATOMIC && atomic_is_past) byte.atomic = touch;
    }
  }
}

// Bank conflicts, modelled. The n-th time that each lane runs one line of code is one request. It is
// served 128 bytes at a time, to consecutive lanes, and each of 32 banks gives one word a cycle.

struct Request {
  uint64_t lanes;
  unsigned words[MAX_LANES];
};

struct Site {
  std::vector<Request> requests;
  unsigned made[MAX_LANES];
  unsigned words_each;
};

std::unordered_map<const void*, Site> sites;
std::vector<Site*> open_sites;

void record_request(const void* code, size_t offset, size_t bytes) {
  Site& site = sites[code];
  if (site.requests.empty()) open_sites.push_back(&site);
  const int lane = emu_position.lane;
  if (site.made[lane] == site.requests.size()) site.requests.emplace_back();
  Request& request = site.requests[site.made[lane]++];
  request.lanes |= 1ull << lane;
  request.words[lane] = offset / 4;
  site.words_each = bytes >= 16 ? 4 : bytes >= 8 ? 2 : 1;
}

int extra_cycles(const Request& request, int words_each) {
  const int together = 32 / words_each;
  int extra = 0;
  for (int first = 0; first < launch->wave_size; first += together) {
    unsigned wanted[32][32];
    int count[32] = {}, cycles = 1;
    for (int lane = first; lane < first + together; lane++) {
      if (!(request.lanes >> lane & 1)) continue;
      // An access is aligned to its width, so its first word tells which banks it covers.
      unsigned word = request.words[lane], bank = word % 32, *end = wanted[bank] + count[bank];
      if (std::find(wanted[bank], end, word) != end) continue;  // the same word is broadcast
      *end = word;
      cycles = std::max(cycles, ++count[bank]);
    }
    extra += cycles - 1;
  }
  return extra;
}

[[noreturn]] void out_of_bounds(uintptr_t address, size_t bytes, EmuAccess access) {
  const char* verb = access == EmuAccess::READ ? "reads" : "writes";
  const Region* nearest = nullptr;
  uintptr_t least = 1 << 24;
  for (const Region* region = launch->regions; region < launch->regions + launch->region_count; region++) {
    uintptr_t distance = address < region->start ? region->start - address : address + bytes - region->start - region->bytes;
    if (region->is_counted && distance < least) nearest = region, least = distance;
  }
  if (!nearest) fault("out of bounds: %s %s %zu bytes far from any array", thread_name(running), verb, bytes);
  fault("out of bounds: %s %s %zu bytes at byte %td of %s, which has %zu", thread_name(running), verb, bytes,
        ptrdiff_t(address - nearest->start), nearest->name, size_t(nearest->bytes));
}

void trace(const void* pointer, size_t bytes, size_t alignment, EmuAccess access, const void* code) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (address - running_stack < STACK_BYTES) return;  // registers, on a device
  launch->code[0] = code;
  const Region *region = launch->regions, *end = region + launch->region_count;
  auto holds = [&](const Region& r) { return address - r.start < r.bytes && address - r.start + bytes <= r.bytes; };
  region = std::find_if(region, end, holds);
  if (region == end) out_of_bounds(address, bytes, access);
  const size_t offset = address - region->start;
  if (address & (alignment - 1)) {
    fault("misaligned: %s moves %zu bytes at byte %zu of %s, whose address is not a multiple of %zu",
          thread_name(running), bytes, offset, region->name, alignment);
  }
  if (access != EmuAccess::READ && !region->is_writable) {
    // The same memory may have been passed twice.
    if (std::none_of(region, end, [&](const Region& r) { return r.is_writable && holds(r); })) {
      fault("read-only: %s writes to %s", thread_name(running), region->name);
    }
  }
  Counts& counts = launch->counts;
  if (region->is_shared) {
    check_shared(*region, offset, bytes, access, code);
    record_request(code, offset, bytes);
    (access == EmuAccess::READ ? counts.shared_bytes_read : counts.shared_bytes_written) += bytes;
  } else if (region->is_counted) {
    (access == EmuAccess::READ ? counts.global_bytes_read : counts.global_bytes_written) += bytes;
  }
  launch->code[0] = nullptr;
}

struct SanitizerLocation {
  const char* file;
  unsigned line, column;
};

void blame(const SanitizerLocation* location) {
  launch->files[0] = location->file;
  launch->lines[0] = location->line;
}

}  // namespace

void begin_launch() {
  histories.assign(launch->region_count, {});
  for (int i = 0; i < launch->region_count; i++) {
    if (launch->regions[i].is_shared) histories[i].resize(launch->regions[i].bytes);
  }
  sites.clear();
  open_sites.clear();
  unwritten.region = nullptr;
}

void report_unwritten() {
  if (!unwritten.region) return;
  launch->code[0] = unwritten.touch.code;
  fault("unwritten shared memory: %s reads byte %zu of %s, which nothing has written",
        thread_name(unwritten.touch.thread), unwritten.offset, unwritten.region->name);
}

void order_block(bool is_new) {
  last_barrier = ++now;
  if (is_new) block_start = now;
  for (auto& meetings : partial_meetings) meetings.clear();
}

void order_lanes(int wave, uint64_t lanes) {
  if (lanes == ~0ull >> (64 - launch->wave_size)) {
    last_meeting[wave] = ++now;
    partial_meetings[wave].clear();
  } else {
    partial_meetings[wave].push_back({++now, lanes});
  }
}

void count_bank_conflicts() {
  for (Site* site : open_sites) {
    for (const Request& request : site->requests) launch->counts.bank_conflicts += extra_cycles(request, site->words_each);
    site->requests.clear();
    std::fill_n(site->made, MAX_LANES, 0);
  }
  open_sites.clear();
}

void emu_access(const void* address, size_t bytes, EmuAccess access, const void* code) {
  if (launch->is_traced) trace(address, bytes, bytes, access, code);
}

void emu_access_range(const void* address, size_t bytes, EmuAccess access, const void* code) {
  if (launch->is_traced && bytes) trace(address, bytes, 1, access, code);
}

#define CALLER __builtin_return_address(0)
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
  launch->files[0] = file, launch->lines[0] = line;
  fault("assertion failed in %s: %s", thread_name(running), condition);
}

void __ubsan_handle_out_of_bounds(const SanitizerLocation* location, uintptr_t index) {
  blame(location);
  fault("out of bounds: %s indexes an array with %d", thread_name(running), int(index));
}
void __ubsan_handle_divrem_overflow(const SanitizerLocation* location, uintptr_t, uintptr_t) {
  blame(location);
  fault("division by zero in %s", thread_name(running));
}
}
#pragma GCC visibility pop
