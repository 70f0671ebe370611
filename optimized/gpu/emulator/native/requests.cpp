// A wave's requests to memory, and their cost. The n-th time that each lane runs one load or store
// is taken as one request.
//
// Shared memory serves it 128 bytes at a time, to consecutive lanes, and each of 32 banks gives one
// word a cycle. Global memory serves it in sectors of 32 bytes.
#include <unordered_map>

#include "runtime.h"

namespace {

struct Turn {  // one lane's part of a site's `wanted`
  int lane;
  unsigned start, count;
};

struct alignas(64) Site {  // one load or store in the kernel's code, and one kind of memory
  uintptr_t key;
  int runner = -1;  // the thread whose turn is the last
  bool is_shared, is_read;
  uint8_t words_each;
  uint64_t latest_run;  // by that thread
  std::vector<unsigned> wanted;  // words of shared memory, or sectors
  std::vector<Turn> turns;
  std::vector<uint64_t> last_run;  // by each thread, in the turns that have ended

  void end_turn() {
    if (runner < 0) return;
    turns.back().count = wanted.size() - turns.back().start;
    last_run[runner] = latest_run;
    runner = -1;
  }
};

constexpr size_t RECENT = 1 << 14;
std::unordered_map<uintptr_t, Site> sites;
Site* recent_sites[RECENT];  // a cache of `sites`
std::vector<Site*> open_sites;
uint64_t accesses, interval_start;

uintptr_t key_of(const void* code, bool is_shared) { return 2 * reinterpret_cast<uintptr_t>(code) + is_shared; }
// Code that runs in order looks up entries that are in order, which is kind to the host's cache.
Site*& recent_site(uintptr_t key) { return recent_sites[(key >> (launch->is_ptx ? 7 : 4)) % RECENT]; }

// The site, with the running thread's turn begun.
OUT_OF_LINE Site& enter_site(uintptr_t key, bool is_shared, size_t bytes, EmuAccess access) {
  Site*& site = recent_site(key);
  if (!site || site->key != key) {
    site = &sites[key];
    site->key = key, site->is_shared = is_shared;
    site->last_run.resize(thread_count);
  }
  if (site->runner == running) return *site;
  if (site->turns.empty()) open_sites.push_back(site);
  site->end_turn();
  site->turns.push_back({emu_position.lane, unsigned(site->wanted.size())});
  site->runner = running, site->is_read = access == EmuAccess::READ;
  site->words_each = bytes >= 16 ? 4 : bytes >= 8 ? 2 : 1;
  return *site;
}

struct Distinct {  // numbers, which mostly come in order or all the same
  unsigned count = 0, highest = 0, numbers[MAX_LANES];

  bool is_new(unsigned number) {
    if (count && number == highest) return false;
    if (number < highest && std::find(numbers, numbers + count, number) != numbers + count) return false;
    numbers[count++] = number, highest = std::max(highest, number);
    return true;
  }
};

int extra_cycles(const Site& site, unsigned request) {
  const int together = 32 / site.words_each;
  int extra = 0;
  for (auto turn = site.turns.begin(); turn != site.turns.end();) {
    Distinct words;  // the same word is broadcast
    uint16_t of_bank[32] = {}, cycles = 1;
    for (const int last = turn->lane | (together - 1); turn != site.turns.end() && turn->lane <= last; turn++) {
      if (request >= turn->count) continue;
      // An access is aligned to its width, so its first word tells which banks it covers.
      const unsigned word = site.wanted[turn->start + request];
      if (words.is_new(word)) cycles = std::max(cycles, ++of_bank[word % 32]);
    }
    extra += cycles - 1;
  }
  return extra;
}

int distinct_sectors(const Site& site, unsigned request) {
  Distinct sectors;
  for (const Turn& turn : site.turns) {
    if (request < turn.count) sectors.is_new(site.wanted[turn.start + request]);
  }
  return sectors.count;
}

// When `thread` last ran `code`, or 0 if it has not since the block's last barrier.
uint64_t last_run(const void* code, int thread) {
  uint64_t last = 0;
  for (bool is_shared : {false, true}) {
    const auto found = sites.find(key_of(code, is_shared));
    if (found == sites.end() || thread >= thread_count) continue;
    const Site& site = found->second;
    last = std::max(last, site.runner == thread ? site.latest_run : site.last_run[thread]);
  }
  return last > interval_start ? last : 0;
}

}  // namespace

void forget_requests() {
  std::fill_n(recent_sites, RECENT, nullptr);
  sites.clear();
  open_sites.clear();
}

void record_request(const void* code, Place place, size_t bytes, EmuAccess access) {
  const bool is_shared = place.region->is_shared;
  const uintptr_t key = key_of(code, is_shared);
  Site* site = recent_site(key);
  if (!site || site->key != key || site->runner != running) site = &enter_site(key, is_shared, bytes, access);
  site->latest_run = ++accesses;
  if (is_shared) return site->wanted.push_back(place.offset / 4);
  // As if each array began a sector, as one from cudaMalloc does.
  for (size_t sector = place.offset / SECTOR; sector * SECTOR < place.offset + bytes; sector++) {
    site->wanted.push_back(place.region->start / SECTOR + sector);
  }
}

// The scheduler calls this when each lane of a wave has had one turn, in order.
void count_requests() {
  Counts& counts = launch->counts;
  for (Site* site : open_sites) {
    site->end_turn();
    unsigned requests = 0;
    for (const Turn& turn : site->turns) requests = std::max(requests, turn.count);
    for (unsigned request = 0; request < requests; request++) {
      if (site->is_shared) counts.bank_conflicts += extra_cycles(*site, request);
      else if (site->is_read) counts.global_sectors_read += distinct_sectors(*site, request);
      else counts.global_sectors_written += distinct_sectors(*site, request);
    }
    site->wanted.clear(), site->turns.clear();
  }
  open_sites.clear();
}

void start_interval() { interval_start = accesses; }

// Which of two accesses that race was meant to come first. That `other_thread` made its access first
// is only the scheduler's doing. But a thread that has made both since the last barrier shows their order.
Earlier earlier_in_program(const void* code, int thread, const void* other_code, int other_thread) {
  for (int witness : {other_thread, thread}) {
    const uint64_t one = last_run(code, witness), other = last_run(other_code, witness);
    if (one && other) return one < other ? Earlier::FIRST_PLACE : Earlier::SECOND_PLACE;
  }
  return Earlier::UNKNOWN;
}
