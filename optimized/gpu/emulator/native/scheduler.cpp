// Which thread runs next. Each runs until it must wait for others, so a run is always the same.
//
// A wave's lanes run in turn up to their next collective, which is then carried out for all of them
// at once. When a wave can go no further, the next has its turn. So waves are as far out of step as
// the kernel's barriers allow. Only a very long turn is cut short, since it may be a loop that waits
// for another thread.
#include <stdio.h>
#include <string.h>

#include "runtime.h"

uint64_t steps, turn_ends;

namespace {

constexpr uint64_t STEPS_IN_A_TURN = 1 << 22, STEPS_OF_A_WAIT = 32;

enum class State { READY, DONE, BARRIER, COLLECTIVE, CONDITION };

struct Thread {
  State state;
  EmuLine line;  // where it waits
  const Collective* collective;
  uint64_t lanes;
  void* operands;
  Condition* condition;
};

Thread threads[MAX_THREADS];
int next_wave;  // its first thread
bool has_moved, has_given_way;  // some wave has, in this round

void wait_as(State state, EmuLine line) {
  if ((steps += STEPS_OF_A_WAIT) > launch->max_steps) blame(line), give_way(nullptr);
  threads[running].state = state;
  threads[running].line = line;
  suspend();
}

bool same_place(const Thread& a, const Thread& b) {
  if (a.state != b.state || (a.state == State::COLLECTIVE && a.collective != b.collective)) return false;
  if (a.state == State::COLLECTIVE && a.collective->manner == Collective::MEETS_ANYWHERE) return true;
  return a.line.number == b.line.number && (a.line.file == b.line.file || !strcmp(a.line.file, b.line.file));
}

struct Party {  // the threads that a collective concerns
  int first, count;
  uint64_t present = 0;  // the lanes of each of its waves
  int absent = -1;
};

Party party_of(int leader) {
  const Thread& lead = threads[leader];
  const int needed = lead.collective->threads, size = std::max(needed, launch->wave_size);
  Party party = {leader / size * size, std::min(size, thread_count - leader / size * size)};
  if (needed && (party.count != needed || launch->wave_size != (needed == WARPGROUP ? WARP : needed))) {
    blame(lead.line);
    const char* whole = needed == WARPGROUP ? "warpgroup of 4 waves of 32"
                        : needed == WARP    ? "wave of 32"
                                            : "wave of 64";
    fault("a %s needs a full %s lanes, and has %d in waves of %d", lead.collective->name, whole, party.count,
          launch->wave_size);
  }
  for (int i = 0; i < party.count && party.absent < 0; i++) {
    const Thread& other = threads[party.first + i];
    const bool is_named = lead.lanes >> i % MAX_LANES & 1 || party.first + i == leader;
    if (!needed && (!is_named || other.state == State::DONE)) continue;
    if (lead.collective->manner == Collective::TAKES_WHOEVER_CAME && !same_place(other, lead)) continue;
    if (!same_place(other, lead)) party.absent = party.first + i;
    party.present |= 1ull << (i & (launch->wave_size - 1));
  }
  return party;
}

bool try_collective(int leader) {
  const Party party = party_of(leader);
  if (party.absent >= 0) return false;
  // This orders each wave's lanes, but not a warpgroup's waves: a device does not keep them in step.
  const int size = launch->wave_size;
  for (int i = 0; i < party.count; i += size) order_lanes(party.first + i, party.present);
  running = leader;
  blame(threads[leader].line);
  threads[leader].collective->carry_out(party.first, party.present);
  launch->files[0] = nullptr;
  for (int i = 0; i < party.count; i++) {
    if (party.present >> (i & (size - 1)) & 1) threads[party.first + i].state = State::READY;
  }
  return true;
}

int wave_end(int first) { return std::min(first + launch->wave_size, thread_count); }

bool try_collectives(int first, bool late) {
  bool progress = false;
  const Thread* failed = nullptr;
  for (int i = first; i < wave_end(first); i++) {
    const Thread& thread = threads[i];
    if (thread.state != State::COLLECTIVE || (thread.collective->manner == Collective::LATE) != late) continue;
    if (failed && failed->lanes == thread.lanes && same_place(*failed, thread)) continue;
    if (try_collective(i)) progress = true;
    else failed = &thread;
  }
  return progress;
}

// Until the wave can go no further, or has had a long turn.
void run_wave(int first) {
  const uint64_t stop = steps + STEPS_IN_A_TURN;
  while (steps < stop) {
    for (int i = first; i < wave_end(first); i++) {
      Thread& thread = threads[i];
      if (thread.state == State::READY || (thread.state == State::CONDITION && thread.condition->holds())) {
        thread.state = State::READY;
        turn_ends = steps + STEPS_IN_A_TURN;
        resume(i);
        check_rewrites();
        has_moved = true;
      }
    }
    count_requests();
    if (!try_collectives(first, false)) return;
    has_moved = true;
  }
  has_given_way = true;
}

bool try_late_collectives() {
  for (int first = 0; first < thread_count; first += launch->wave_size) {
    if (try_collectives(first, true)) return true;
  }
  return false;
}

int first_in(State state, int start = 0, int stop = thread_count) {
  while (start < stop && threads[start].state != state) start++;
  return start < stop ? start : -1;
}

// It names one thread for each line that some wait at.
[[noreturn]] void deadlock(int waiting) {
  char text[sizeof launch->message] = "";
  std::vector<int> named;
  for (; waiting >= 0 && named.size() < MAX_PLACES; waiting = first_in(State::CONDITION, waiting + 1)) {
    const Thread& thread = threads[waiting];
    if (std::any_of(named.begin(), named.end(), [&](int i) { return same_place(threads[i], thread); })) continue;
    sprintf(text + strlen(text), "%s%s waits for ", named.empty() ? "" : "; ", thread_name(waiting));
    thread.condition->describe(text + strlen(text), 80);
    blame(thread.line, named.size());
    named.push_back(waiting);
  }
  fault("deadlock: %s", text);
}

// No thread can run. That is in order only at a barrier of the whole block, or at the kernel's end.
void report_stall() {
  for (int i = first_in(State::COLLECTIVE); i >= 0; i = first_in(State::COLLECTIVE, i + 1)) {
    const Party party = party_of(i);
    if (first_in(State::CONDITION, party.first, party.first + party.count) < 0) diverged(i, party.absent);
  }
  if (int waiting = first_in(State::CONDITION); waiting >= 0) deadlock(waiting);
}

// In PTX a thread that has returned counts as arrived, and each warp may have a barrier of its own.
void pass_barrier(int waiting) {
  for (int i = 0; i < thread_count; i++) {
    if (launch->is_ptx && threads[i].state == State::DONE) continue;
    if (launch->is_ptx && i / WARP != waiting / WARP) waiting = i;
    if (!same_place(threads[i], threads[waiting])) diverged(waiting, i);
  }
  for (int i = 0; i < thread_count; i++) {
    if (threads[i].state == State::BARRIER) threads[i].state = State::READY;
  }
  launch->counts.barriers++;
  order_block();
  start_interval();
}

}  // namespace

void diverged(int waiting, int absent) {
  const Thread &one = threads[waiting], &other = threads[absent];
  blame(one.line);
  if (other.state != State::DONE) blame(other.line, 1);
  const char* where = other.state == State::DONE ? "has returned"
                      : same_place(one, other)   ? "is left out by the mask of lanes"
                                                 : "waits elsewhere";
  fault("divergent %s: %s needs %s, which %s", one.state == State::BARRIER ? "barrier" : one.collective->name,
        thread_name(waiting), thread_name(absent), where);
}

void start_block() {
  for (int i = 0; i < thread_count; i++) threads[i].state = State::READY;
  steps = next_wave = 0;
  has_moved = has_given_way = false;
  start_interval();
}

// False if it has only paused.
bool run_block() {
  for (const uint64_t pause = steps + STEPS_IN_A_TURN;;) {
    for (; next_wave < thread_count; next_wave += launch->wave_size) {
      if (steps >= pause) return false;
      run_wave(next_wave);
    }
    if (!has_moved || has_given_way) has_moved |= try_late_collectives();
    if (!has_moved) {
      report_stall();
      report_unwritten();
      const int waiting = first_in(State::BARRIER);
      if (waiting < 0) return true;
      pass_barrier(waiting);
    }
    next_wave = 0;
    has_moved = has_given_way = false;
  }
}

// The thread stays ready, and the others have their turns.
void give_way(const void* code) {
  if (steps > launch->max_steps) {
    fault_at(code, "endless loop: %s is still running after its block has taken %llu steps; if it is only slow, "
             "raise max_steps", thread_name(running), static_cast<unsigned long long>(launch->max_steps));
  }
  has_given_way = true;
  suspend();
}

void take_part(const Collective& collective, void* operands, EmuLine line, uint64_t lanes) {
  Thread& self = threads[running];
  self.collective = &collective, self.operands = operands, self.lanes = lanes;
  wait_as(State::COLLECTIVE, line);
}

void* operands_of(int thread) { return threads[thread].operands; }

void wait_until(Condition& condition, EmuLine line) {
  threads[running].condition = &condition;
  if (!condition.holds()) wait_as(State::CONDITION, line);
}

void leave_kernel() { threads[running].state = State::DONE; }

void emu_barrier(EmuLine line) { wait_as(State::BARRIER, line); }
