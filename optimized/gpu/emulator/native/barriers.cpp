// The barriers at which only some of a block's threads meet: mbarriers, and named barriers.
#include <stdio.h>

#include "runtime.h"

namespace {

struct MemoryBarrier {
  const void* address;
  int arrivals;  // that a phase needs
  int pending, bytes, parity;  // of the current phase
  bool is_awaited;  // some thread has seen the last phase end
  Clock arrived;
  Known ended;  // what had arrived when the last phase ended

  void end_phase_if_due() {
    if (pending || bytes) return;
    pending = arrivals, parity ^= 1, is_awaited = false;
    ended = std::make_shared<Clock>(arrived);
  }
};

std::vector<MemoryBarrier> memory_barriers;

int index_of_barrier(const void* address) {
  auto is_it = [=](const MemoryBarrier& each) { return each.address == address; };
  return std::find_if(memory_barriers.begin(), memory_barriers.end(), is_it) - memory_barriers.begin();
}

MemoryBarrier& barrier_at(const void* address, const void* code) {
  check_barrier(address, code);
  return memory_barriers[index_of_barrier(address)];
}

struct PhaseEnded : Condition {
  int index, parity;
  PhaseEnded(int index, int parity) : index(index), parity(parity) {}

  // Boxes land only here, when a thread waits and nothing else is lacking.
  bool holds() override {
    MemoryBarrier& barrier = memory_barriers[index];
    while (barrier.parity == parity && !barrier.pending) {
      const int bytes = land_box(barrier.address, MAX_THREADS + index);
      if (!bytes) break;
      barrier.bytes -= bytes;
      release_agent(barrier.arrived, MAX_THREADS + index);
      barrier.end_phase_if_due();
    }
    return barrier.parity != parity;
  }

  void describe(char* text, size_t size) const override {
    const MemoryBarrier& barrier = memory_barriers[index];
    snprintf(text, size, "a phase that lacks %d of %d arrivals and %d bytes", barrier.pending, barrier.arrivals,
             barrier.bytes);
  }
};

struct Gathering {  // one use of a named barrier
  int threads, count;
  Clock arrived;
};

std::shared_ptr<Gathering> named_barriers[16];

struct NamedArrival : Condition {
  int name, threads;
  std::shared_ptr<Gathering> gathering;
  NamedArrival(int name, int threads) : name(name), threads(threads) {}

  bool holds() override { return gathering->count == threads; }
  void describe(char* text, size_t size) const override {
    snprintf(text, size, "named barrier %d, which has %d of %d threads", name, gathering->count, threads);
  }
};

void arrive_by_name(int first, uint64_t) {
  const int name = given<NamedArrival>(first).name, threads = given<NamedArrival>(first).threads;
  if (name < !launch->is_ptx || name > 15 || threads < WARP || threads % WARP) {
    fault("bad operand: %s names barrier %d for %d threads; they are 1 to 15, for whole warps", thread_name(first),
          name, threads);
  }
  std::shared_ptr<Gathering>& gathering = named_barriers[name];
  if (!gathering) gathering = std::make_shared<Gathering>(Gathering{threads});
  for (int thread = first; thread < first + WARP; thread++) {
    NamedArrival& arrival = given<NamedArrival>(thread);
    if (arrival.name != name || arrival.threads != gathering->threads) {
      fault("divergent barrier: %s names barrier %d for %d threads, and others barrier %d for %d", thread_name(thread),
            arrival.name, arrival.threads, name, gathering->threads);
    }
    arrival.gathering = gathering;
  }
  release(gathering->arrived, first);
  gathering->count += WARP;
  if (gathering->count == threads) gathering.reset();
}

}  // namespace

void reset_barriers() {
  memory_barriers.clear();
  for (auto& gathering : named_barriers) gathering.reset();
}

// To use a barrier is to read what barrier_init wrote, so that must come first.
void check_barrier(const void* barrier, const void* code) {
  if (launch->is_traced) watch(locate_shared(barrier, 8, EmuAccess::READ, code), 8, EmuAccess::READ, code);
  if (size_t(index_of_barrier(barrier)) == memory_barriers.size()) {
    fault_at(code, "unwritten shared memory: %s uses an mbarrier before barrier_init", thread_name(running));
  }
}

void init_barrier(void* barrier, int arrivals, const void* code) {
  if (arrivals < 1 || arrivals >= 1 << 20) {
    fault_at(code, "bad operand: %s makes an mbarrier for %d arrivals", thread_name(running), arrivals);
  }
  if (launch->is_traced) watch(locate_shared(barrier, 8, EmuAccess::WRITE, code), 8, EmuAccess::WRITE, code);
  const size_t index = index_of_barrier(barrier);
  if (index == memory_barriers.size()) memory_barriers.emplace_back();
  memory_barriers[index] = {barrier, arrivals, arrivals, 0, 0, true, {}, std::make_shared<Clock>()};
}

void expect_bytes(const void* barrier, int bytes, const void* code) { barrier_at(barrier, code).bytes += bytes; }

// Returns the parity of the phase that it arrives for. A thread that `drops` is not needed in later ones.
int arrive_at(const void* address, int count, bool drops, const void* code) {
  MemoryBarrier& barrier = barrier_at(address, code);
  if (!barrier.pending || !barrier.is_awaited) {
    fault_at(code, "missing wait: %s arrives for a new phase before any thread has seen the last one end",
             thread_name(running));
  }
  if (count < 1 || count > barrier.pending) {
    fault_at(code, "bad operand: %s arrives %d times, and the phase lacks %d", thread_name(running), count,
             barrier.pending);
  }
  const int parity = barrier.parity;
  release(barrier.arrived, running);
  barrier.pending -= count;
  if (drops) barrier.arrivals -= count;
  barrier.end_phase_if_due();
  return parity;
}

// Whether the phase has ended, which it always has if the thread `blocks`.
bool wait_for_phase(const void* barrier, int parity, bool blocks, EmuLine line, const void* code) {
  if (parity & ~1) fault_at(code, "bad operand: %s waits for parity %d, not 0 or 1", thread_name(running), parity);
  check_barrier(barrier, code);
  PhaseEnded phase(index_of_barrier(barrier), parity);
  if (!blocks && !phase.holds()) return false;
  wait_until(phase, line);
  memory_barriers[phase.index].is_awaited = true;
  acquire(memory_barriers[phase.index].ended);
  return true;
}

void emu_barrier_init(void* barrier, int arrivals) { init_barrier(barrier, arrivals, CALLER); }
void emu_barrier_expect(const void* barrier, int bytes) { expect_bytes(barrier, bytes, CALLER); }
void emu_barrier_arrive(const void* barrier) { arrive_at(barrier, 1, false, CALLER); }
void emu_barrier_wait(const void* barrier, int parity, EmuLine line) {
  wait_for_phase(barrier, parity, true, line, CALLER);
}

void emu_named_barrier(int name, int threads, bool waits, EmuLine line) {
  static constexpr Collective arrive = {"named barrier", WARP, arrive_by_name};
  NamedArrival arrival(name, threads);
  take_part(arrive, &arrival, line);
  if (!waits) return;
  wait_until(arrival, line);
  acquire(Known(arrival.gathering, &arrival.gathering->arrived));
}
