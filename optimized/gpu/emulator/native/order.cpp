// Which accesses are in order. Time ticks whenever threads synchronise.
//
// Barriers of the block and collectives of a wave are so frequent that only the time of the last is
// kept. All else is told by vector clocks: a thread that arrives at a barrier releases what it knows
// into the barrier's clock, and one that waits acquires it. Threads that know the same share a clock.
//
// An agent is a thread, or from MAX_THREADS on, the copies that land at one mbarrier.
#include "runtime.h"

int now, last_barrier;

namespace {

int last_meeting[MAX_THREADS / WARP];  // of a whole wave
Known known[MAX_THREADS];
struct {
  Known before, acquired, after;
} last_acquire;  // the next lane will most likely do the same

int wave_of(int agent) { return agent >> (launch->wave_size == 64 ? 6 : 5); }
size_t slot_of(int agent) { return agent < MAX_THREADS ? agent : agent - MAX_THREADS + thread_count; }

int time_of(const std::vector<int>& times, int agent) {
  return slot_of(agent) < times.size() ? times[slot_of(agent)] : 0;
}

void raise_to(std::vector<int>& times, int agent, int time) {
  if (slot_of(agent) >= times.size()) times.resize(slot_of(agent) + 1);
  times[slot_of(agent)] = std::max(times[slot_of(agent)], time);
}

void join(std::vector<int>& times, const std::vector<int>& others) {
  if (times.size() < others.size()) times.resize(others.size());
  std::transform(others.begin(), others.end(), times.begin(), times.begin(),
                 [](int a, int b) { return std::max(a, b); });
}

void join(Clock& clock, const Clock& other) {
  join(clock.done, other.done);
  join(clock.fenced, other.fenced);
}

void pool_knowledge(int first, int count) {
  Known *start = known + first, *stop = start + count;
  if (std::all_of(start, stop, [&](const Known& each) { return each == *start; })) return;
  Clock pooled = **start;
  for (Known* each = start + 1; each < stop; each++) {
    if (*each != each[-1]) join(pooled, **each);
  }
  std::fill(start, stop, std::make_shared<Clock>(std::move(pooled)));
}

}  // namespace

void reset_order() {
  now = last_barrier = 0;
  std::fill(std::begin(last_meeting), std::end(last_meeting), 0);
  std::fill_n(known, thread_count, std::make_shared<Clock>());
}

// Is what `agent` did at `time` before what `thread` does now?
bool is_before(int agent, int time, int thread) {
  if (time < last_barrier || agent == thread) return true;
  if (wave_of(agent) == wave_of(thread) && time < last_meeting[wave_of(thread)]) return true;
  return time < time_of(known[thread]->done, agent);
}

bool is_fenced(int agent, int time, int thread) {
  return agent >= MAX_THREADS || time < time_of(known[thread]->fenced, agent);
}

void order_block() {
  last_barrier = ++now;
  pool_knowledge(0, thread_count);
}

void order_lanes(int first, uint64_t lanes) {
  if (lanes == ~0ull >> (64 - launch->wave_size)) {
    last_meeting[wave_of(first)] = ++now;
    return pool_knowledge(first, launch->wave_size);
  }
  auto met = std::make_shared<Clock>();
  for (uint64_t rest = lanes; rest; rest &= rest - 1) {
    const int thread = first + __builtin_ctzll(rest);
    if (rest == lanes || known[thread] != known[first + __builtin_ctzll(lanes)]) join(*met, *known[thread]);
    release_agent(*met, thread);
  }
  for (uint64_t rest = lanes; rest; rest &= rest - 1) known[first + __builtin_ctzll(rest)] = met;
}

void release_agent(Clock& clock, int agent) { raise_to(clock.done, agent, ++now); }

void release(Clock& clock, int thread) {
  join(clock, *known[thread]);
  const int wave = wave_of(thread), stop = std::min((wave + 1) * launch->wave_size, thread_count);
  for (int lane = wave * launch->wave_size; lane < stop; lane++) raise_to(clock.done, lane, last_meeting[wave]);
  release_agent(clock, thread);
}

void acquire(const Known& clock) {
  if (known[running] != last_acquire.before || clock != last_acquire.acquired) {
    Clock joined = *known[running];
    join(joined, *clock);
    last_acquire = {known[running], clock, std::make_shared<Clock>(std::move(joined))};
  }
  known[running] = last_acquire.after;
}

// It covers every write that is before it, whichever thread made that.
void emu_fence_async_proxy() {
  auto clock = std::make_shared<Clock>();
  clock->done.assign(thread_count, last_barrier);
  release(*clock, running);
  clock->fenced = clock->done;
  known[running] = clock;
}
