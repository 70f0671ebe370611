// Races in shared and global memory. Each chunk remembers the accesses that a later one could race
// with, and whether a copy or a wgmma has it in flight.
#include <stdio.h>
#include <string.h>

#include <array>

#include "runtime.h"

bool has_fenced;
unsigned unused_bytes;

namespace {

struct Touch {  // one access, by one agent or by several at one time
  int time, first;
  uint64_t agents;  // bit i stands for agent first + i * step
  const void* code;
  uint16_t bytes;  // a bit for each of the chunk's
  uint16_t step;
  EmuAccess access;

  template <class Test>
  int agent_that_is_not(Test test, int thread) const {
    for (uint64_t rest = agents; rest; rest &= rest - 1) {
      const int agent = first + step * __builtin_ctzll(rest);
      if (!test(agent, time, thread)) return agent;
    }
    return -1;
  }
};

struct Visit {  // the first access of its kind to some bytes of global memory, by any block
  uint64_t block;
  const void* code;
  uint16_t bytes;
  EmuAccess access;
};

struct History {
  uint64_t block;  // of what an earlier block left, only the visits count
  int last_write;
  uint16_t written, being_copied;
  struct {  // reads that have passed and are remembered, until the chunk is next written
    int time;
    uint16_t thread, bytes;
  } last_read;
  std::vector<Touch> reads, writes;
  std::vector<Visit> visits;
  int async_reads;  // in flight
  const void *async_read, *copy;  // their code
  bool is_read_by_wgmma;

  unsigned read_just_now() const { return last_read.time == now && last_read.thread == running ? last_read.bytes : 0; }
  void note_read(unsigned bytes) { last_read = {now, uint16_t(running), uint16_t(read_just_now() | bytes)}; }
};

constexpr uint16_t WHOLE = 0xffff;
constexpr size_t PAGE = 256;  // chunks, whose histories are made when one is first touched
uint64_t block_number;
std::vector<std::vector<std::unique_ptr<std::array<History, PAGE>>>> histories;  // for each region
bool follows_earlier_blocks;

// A read of a byte that nobody has written may only be early. Which it is shows by the next barrier.
struct {
  Place place;
  int thread;
  const void* code;
} unwritten;

struct Access {  // of one chunk, now
  Place place;
  uint16_t bytes;
  EmuAccess kind;
  const void* code;
  const char* by = "";  // the instruction, if the thread does not make the access itself

  size_t first_of(unsigned some) const { return place.offset / CHUNK * CHUNK + __builtin_ctz(some & bytes); }

  [[noreturn]] void refuse(const char* title, int thread, unsigned some, const void* other_code, const char* other,
                           const char* deed) const {
    launch->code[1] = other_code;
    fault_at(code, "%s: %s%s %s byte %zu of %s, which %s %s", title, by, thread_name(thread),
             kind == EmuAccess::READ ? "reads" : "writes", first_of(some), place.region->name, other, deed);
  }

  Touch touch(int agent) const {
    const int lane = agent & (launch->wave_size - 1);
    return {now, agent - lane, 1ull << lane, code, bytes, 1, kind};
  }
};

Access access_of(Place place, size_t bytes, EmuAccess kind, const void* code, const char* by = "") {
  return {place, uint16_t(WHOLE >> (CHUNK - bytes) << place.offset % CHUNK), kind, code, by};
}

auto& page_of(Place place) { return histories[place.region - launch->regions][place.offset / CHUNK / PAGE]; }

History& history_of(Place place) {
  auto& page = page_of(place);
  if (!page) page = std::make_unique<std::array<History, PAGE>>();
  History& history = (*page)[place.offset / CHUNK % PAGE];
  if (history.block != block_number) {
    history.writes.clear(), history.reads.clear();
    history = {block_number, 0, 0, 0, {}, std::move(history.reads), std::move(history.writes), std::move(history.visits)};
  }
  return history;
}

struct Race {  // between an access and an earlier one, by another agent or else by another block
  Access access;
  int thread, other;
  Visit earlier;

  [[noreturn]] void report() const {
    static const char *past[] = {"read", "wrote", "updated"}, *present[] = {"reads", "writes", "updates"};
    const int kind = static_cast<int>(earlier.access);
    char deed[96];
    if (earlier.block != block_index) {
      snprintf(deed, sizeof deed, "also %s, and blocks run in no order", present[kind]);
      access.refuse("race between blocks", thread, earlier.bytes, earlier.code, block_name(earlier.block), deed);
    }
    launch->earlier = earlier_in_program(access.code, thread, earlier.code, other);
    const bool is_unwritten = unwritten.code == earlier.code && access.kind == EmuAccess::WRITE;
    if (launch->earlier == Earlier::UNKNOWN && is_unwritten) launch->earlier = Earlier::FIRST_PLACE;
    const char* where = launch->earlier == Earlier::FIRST_PLACE ? " further on in the program," : "";
    snprintf(deed, sizeof deed, "%s%s with no barrier in between", past[kind], where);
    access.refuse("missing barrier", thread, earlier.bytes, earlier.code,
                  other < MAX_THREADS ? thread_name(other) : "a TMA copy", deed);
  }
};

// Threads may all write one value to one place, as every lane does with the result of a reduction.
// A write is seen before it is made, so whether it changed anything shows only a little later.
struct Rewrite {
  Race race;
  char before[CHUNK];
};
std::vector<Rewrite> rewrites;

bool conflict(EmuAccess one, EmuAccess other) { return one != other || one == EmuAccess::WRITE; }

bool is_not_before(int agent, int time, int thread) { return !is_before(agent, time, thread); }

// The bytes that have a write which is before what `thread` does now.
unsigned seen_by(const History& history, int thread) {
  unsigned bytes = 0;
  for (const Touch& touch : history.writes) {
    if (touch.access == EmuAccess::WRITE && touch.agent_that_is_not(is_not_before, thread) >= 0) bytes |= touch.bytes;
  }
  return bytes;
}

// Reports a race, unless it is between writes of one value. True if this access may be such a write.
bool judge(const Race& race, const History& history) {
  const Access& access = race.access;
  if (race.earlier.access != EmuAccess::WRITE || access.kind == EmuAccess::ATOMIC) race.report();
  if (access.kind == EmuAccess::READ) {
    // Writes that overlap in a history have one value, so it is enough to be after any of them.
    if (race.earlier.bytes & access.bytes & ~seen_by(history, race.thread)) race.report();
    return false;
  }
  if (*access.by) race.report();
  // Triton lets several lanes store one sum, whose last bit differs if they added in other orders.
  const bool is_one_store = race.earlier.code == access.code && race.thread / WARP == race.other / WARP;
  if (launch->is_triton && access.place.region->is_shared && is_one_store) return true;
  Rewrite& rewrite = rewrites.emplace_back(Rewrite{race});
  memcpy(rewrite.before, access.place.pointer(), __builtin_popcount(access.bytes));
  return true;
}

// True if the access may only repeat another thread's write.
bool check_after(const std::vector<Touch>& touches, const History& history, const Access& access, int thread) {
  for (const Touch& touch : touches) {
    if (!(touch.bytes & access.bytes) || !conflict(touch.access, access.kind)) continue;
    const int other = touch.agent_that_is_not(is_before, thread);
    if (other < 0) continue;
    // A wgmma ends for its four warps at once, so it is enough to be after any of them.
    if (touch.step == WARP && touch.agent_that_is_not(is_not_before, thread) >= 0) continue;
    if (judge({access, thread, other, {block_index, touch.code, touch.bytes, touch.access}}, history)) return true;
  }
  return false;
}

void check_other_blocks(History& history, const Access& access) {
  unsigned new_bytes = access.bytes;
  bool repeats = false;
  for (const Visit& visit : history.visits) {
    if (visit.access == access.kind) new_bytes &= ~visit.bytes;
    if (visit.block == block_index || follows_earlier_blocks || repeats) continue;
    if (visit.bytes & access.bytes && conflict(visit.access, access.kind)) {
      repeats = judge({access, running, 0, visit}, history);
    }
  }
  if (new_bytes) history.visits.push_back({block_index, access.code, uint16_t(new_bytes), access.kind});
}

void check_fenced(const History& history, const Access& access, int thread) {
  if (launch->is_triton) return;  // 3.6 has no fence after cp.async, and a user cannot add one
  for (const Touch& touch : history.writes) {
    if (int other = touch.agent_that_is_not(is_fenced, thread); other >= 0) {
      access.refuse("missing proxy fence", thread, touch.bytes, touch.code, thread_name(other),
                    "wrote with no fence_async_proxy since");
    }
  }
}

// True if the access may only repeat another thread's write.
bool check_access(const History& history, const Access& access, int thread) {
  if (history.being_copied & access.bytes) {
    access.refuse("missing wait", thread, history.being_copied, history.copy, "a copy in flight", "has yet to fill");
  }
  const bool repeats = history.last_write >= last_barrier && check_after(history.writes, history, access, thread);
  if (access.kind != EmuAccess::READ) {
    if (history.async_reads) {
      access.refuse("missing wait", thread, WHOLE, history.async_read,
                    history.is_read_by_wgmma ? "a wgmma in flight" : "a TMA store in flight", "still reads");
    }
    if (!repeats) check_after(history.reads, history, access, thread);
  }
  if (access.kind != EmuAccess::WRITE && access.bytes & ~history.written && access.place.region->is_shared &&
      !unwritten.code) {
    unwritten = {{access.place.region, access.first_of(~history.written)}, thread, access.code};
  }
  return repeats;
}

template <class Test>
void forget(std::vector<Touch>& touches, Test test) {
  touches.erase(std::remove_if(touches.begin(), touches.end(), test), touches.end());
}

// True if another lane of the wave has just made the same access, whose record now stands for both.
bool joins_earlier(std::vector<Touch>& touches, const Touch& touch) {
  for (auto old = touches.rbegin(); old != touches.rend() && old->time == now && old->first == touch.first; old++) {
    if (old->bytes != touch.bytes || old->code != touch.code) continue;
    old->agents |= touch.agents;
    return true;
  }
  return false;
}

// For reads, atomics and repeated writes, of which many may be open at once.
void remember(std::vector<Touch>& touches, const Touch& touch) {
  if (joins_earlier(touches, touch)) return;
  // What races with an access that is before this one races with this one too.
  forget(touches, [&](const Touch& old) {
    if (old.access != touch.access) return false;
    if (old.time < last_barrier && old.access == EmuAccess::READ) return true;
    if (old.first != touch.first || old.bytes & ~touch.bytes) return false;
    return (old.step == touch.step && old.agents == touch.agents) || old.agent_that_is_not(is_before, running) < 0;
  });
  touches.push_back(touch);
}

void overwrite(History& history, const Touch& touch) {
  for (std::vector<Touch>* touches : {&history.writes, &history.reads}) {
    for (Touch& old : *touches) old.bytes &= ~touch.bytes;
    forget(*touches, [](const Touch& old) { return !old.bytes; });
  }
  history.writes.push_back(touch);
  history.written |= touch.bytes;
  history.last_write = now, history.last_read.bytes = 0;
}

OUT_OF_LINE void check_in_full(Place place, size_t bytes, EmuAccess kind, const void* code) {
  if (kind == EmuAccess::ATOMIC && !place.region->is_shared) follow_earlier_blocks(place);
  for (const size_t stop = place.offset + bytes; place.offset < stop;) {
    const size_t count = std::min(CHUNK - place.offset % CHUNK, stop - place.offset);
    const Access access = access_of(place, count, kind, code);
    History& history = history_of(place);
    if (!place.region->is_shared) check_other_blocks(history, access);
    const bool repeats = check_access(history, access, running);
    if (kind == EmuAccess::WRITE && !repeats) overwrite(history, access.touch(running));
    else remember(kind == EmuAccess::READ ? history.reads : history.writes, access.touch(running));
    if (kind == EmuAccess::READ) history.note_read(access.bytes);
    else history.last_write = now, history.last_read.bytes = 0;
    if (kind == EmuAccess::WRITE) history.written |= access.bytes;
    place.offset += count;
  }
}

// Most accesses are reads of one of two kinds, which need no search. A thread has just read the same
// bytes. Or they were written before the last barrier, and another lane has made this same read.
bool is_routine_read(Place place, size_t bytes, const void* code) {
  const auto& page = page_of(place);
  if (!page || place.offset % CHUNK + bytes > CHUNK) return false;
  History& history = (*page)[place.offset / CHUNK % PAGE];
  if (history.block != block_number) return false;
  const Access access = access_of(place, bytes, EmuAccess::READ, code);
  if (!(access.bytes & ~history.read_just_now())) return true;
  if (history.last_write >= last_barrier || access.bytes & (history.being_copied | ~history.written)) return false;
  if (!joins_earlier(history.reads, access.touch(running))) return false;
  history.note_read(access.bytes);
  return true;
}

}  // namespace

void reset_races() {
  block_number++;
  unwritten.code = nullptr;
  follows_earlier_blocks = false;
  rewrites.clear();
  if (block_index) return;
  has_fenced = false;
  histories.clear();
  for (int i = 0; i < launch->region_count && launch->finds_races; i++) {
    histories.emplace_back(launch->regions[i].is_counted ? launch->regions[i].bytes / CHUNK / PAGE + 1 : 0);
  }
}

void check_races(Place place, size_t bytes, EmuAccess kind, const void* code) {
  if (unused_bytes) {
    for (size_t i = 0; i < bytes; i++, place.offset++) {
      if (!(unused_bytes >> i & 1)) check_in_full(place, 1, kind, code);
    }
  } else if (kind != EmuAccess::READ || !is_routine_read(place, bytes, code)) {
    check_in_full(place, bytes, kind, code);
  }
}

// Called once the writes have been made: before the thread's next, and when its turn ends.
void check_rewrites() {
  for (const Rewrite& rewrite : rewrites) {
    const Access& access = rewrite.race.access;
    const int skipped = __builtin_ctz(access.bytes);
    for (unsigned rest = access.bytes & rewrite.race.earlier.bytes; rest; rest &= rest - 1) {
      const int i = __builtin_ctz(rest) - skipped;
      if (access.place.pointer()[i] != rewrite.before[i]) rewrite.race.report();
    }
  }
  rewrites.clear();
}

void emu_fence() { has_fenced = true; }

// Blocks can wait for each other with a fence and an atomic flag. Which block has waited for which
// is not worked out: one that meets an earlier block's flag counts as after all the earlier ones.
void follow_earlier_blocks(Place flag) {
  if (!has_fenced || !launch->finds_races || !flag.region->is_watched) return;
  for (const Visit& visit : history_of(flag).visits) {
    if (visit.block != block_index && visit.access == EmuAccess::ATOMIC) follows_earlier_blocks = true;
  }
}

void begin_copy(Place place, int bytes, bool by_async_proxy, const void* code) {
  if (!launch->finds_races) return;
  const Access access = access_of(place, bytes, EmuAccess::WRITE, code, "a copy by ");
  History& history = history_of(place);
  check_access(history, access, running);
  if (by_async_proxy) check_fenced(history, access, running);
  history.being_copied |= access.bytes, history.copy = code, history.last_read.bytes = 0;
}

void end_copy(Place place, int bytes, int agent) {
  if (!launch->finds_races) return;
  History& history = history_of(place);
  const Access access = access_of(place, bytes, EmuAccess::WRITE, history.copy);
  overwrite(history, access.touch(agent));
  history.being_copied &= ~access.bytes;
}

// By one thread's TMA store, or by a wgmma, each of whose four warps reads the whole operand. The
// running thread is the first of their lanes.
void begin_async_read(Place place, int warps, const void* code) {
  if (!launch->finds_races) return;
  const Access access = {place, WHOLE, EmuAccess::READ, code, warps > 1 ? "a wgmma of " : "a TMA store by "};
  History& history = history_of(place);
  for (int thread = running; thread < running + warps * WARP; thread += WARP) {
    check_access(history, access, thread);
    check_fenced(history, access, thread);
  }
  history.async_reads++, history.async_read = code, history.is_read_by_wgmma = warps > 1;
}

// A wgmma's is dated just before the wait, so that any lane of a warp may speak for it afterwards.
void end_async_read(Place place, int warps, const void* code) {
  if (!launch->finds_races) return;
  History& history = history_of(place);
  history.async_reads--;
  const int time = warps > 1 ? now - warps : now;
  remember(history.reads, {time, running, (1ull << warps) - 1, code, WHOLE, WARP, EmuAccess::READ});
}

void report_unwritten() {
  if (!unwritten.code) return;
  fault_at(unwritten.code, "unwritten shared memory: %s reads byte %zu of %s, which nothing has written",
           thread_name(unwritten.thread), unwritten.place.offset, unwritten.place.region->name);
}
