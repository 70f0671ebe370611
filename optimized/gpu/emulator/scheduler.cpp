// Threads as fibers. Each runs until it must wait for others, so a run is always the same.
//
// A wave's lanes run in turn up to their next collective, which is then carried out for all of them
// at once. When a wave can go no further, the next has its turn. So waves are as far out of step as
// the kernel's barriers allow.
#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>

#include "runtime.h"

extern "C" {
__attribute__((visibility("default"))) EmuPosition emu_position;
alignas(128) __attribute__((visibility("default"))) char emu_dynamic_shared[256 << 10];
}
Launch* launch;
int running;
uintptr_t running_stack;

namespace {

constexpr int MAX_THREADS = 1024;
constexpr size_t GUARD_BYTES = 64 << 10;

enum class State { READY, DONE, BARRIER, SHUFFLE, BALLOT, MATRIX };

struct Thread {
  jmp_buf context;
  char* stack;
  dim3 index;
  State state;
  EmuLine line;  // where it waits
  uint64_t lanes, value;
  int source;
  const char* instruction;
  Operands operands;
};

Thread threads[MAX_THREADS];
int thread_count;
jmp_buf scheduler, abandon;

// Between the fibers we use _setjmp, because swapcontext makes a system call each time.
void wait(State state, EmuLine line) {
  Thread& self = threads[running];
  self.state = state;
  self.line = line;
  if (!_setjmp(self.context)) _longjmp(scheduler, 1);
}

void resume(int thread) {
  running = thread;
  running_stack = reinterpret_cast<uintptr_t>(threads[thread].stack);
  emu_position.thread = threads[thread].index;
  emu_position.lane = thread % launch->wave_size;
  if (!_setjmp(scheduler)) _longjmp(threads[thread].context, 1);
}

void thread_life() {
  while (true) {
    wait(State::DONE, {});
    launch->entry(launch->arguments);
  }
}

void start_thread(int thread) {
  char*& stack = threads[thread].stack;
  if (!stack) {
    void* memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory == MAP_FAILED) fault("there is no memory for the threads' stacks");
    mprotect(memory, GUARD_BYTES, PROT_NONE);
    stack = static_cast<char*>(memory) + GUARD_BYTES;
  }
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Staggered, or the tops of all the stacks would compete for the same few lines of the cache.
  context.uc_stack.ss_size = STACK_BYTES - thread % MAX_LANES * 320;
  makecontext(&context, thread_life, 0);
  running = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

bool same_place(const Thread& a, const Thread& b) {
  return a.state == b.state && a.line.number == b.line.number &&
         (a.line.file == b.line.file || !strcmp(a.line.file, b.line.file));
}

[[noreturn]] void diverged(int waiting, int absent) {
  const char* names[] = {"", "", "barrier", "shuffle", "vote", "matrix instruction"};
  const Thread* both[] = {&threads[waiting], &threads[absent]};
  for (int i = 0; i < 2 && both[i]->state != State::DONE; i++) {
    launch->files[i] = both[i]->line.file;
    launch->lines[i] = both[i]->line.number;
  }
  const char* where = both[1]->state == State::DONE    ? "has returned"
                      : same_place(*both[0], *both[1]) ? "is left out by the mask of lanes"
                                                       : "waits elsewhere";
  fault("divergent %s: %s needs %s, which %s", names[static_cast<int>(both[0]->state)],
        thread_name(waiting), thread_name(absent), where);
}

// Carry out the collective at which `leader` waits. Returns a thread that is missing from it, or -1.
int try_collective(int leader) {
  const int size = launch->wave_size, first = leader / size * size, count = std::min(size, thread_count - first);
  Thread *lane = threads + first, &lead = threads[leader];
  uint64_t present = 0, votes = 0;
  for (int i = 0; i < count; i++) {
    if (!(lead.lanes >> i & 1) && first + i != leader) continue;
    if (lane[i].state == State::DONE && lead.state != State::MATRIX) continue;
    if (!same_place(lane[i], lead)) return first + i;
    present |= 1ull << i;
    votes |= (lane[i].value & 1) << i;
  }

  if (lead.state == State::MATRIX) {
    launch->files[0] = lead.line.file, launch->lines[0] = lead.line.number;
    if (count != MAX_LANES) fault("%s needs a full wave of 64 lanes, and has %d", lead.instruction, count);
    launch->files[0] = nullptr;
    Operands operands[MAX_LANES];
    for (int i = 0; i < count; i++) operands[i] = lane[i].operands;
    Instruction* instruction = launch->instructions;
    while (strcmp(instruction->name, lead.instruction)) instruction++;
    multiply(*instruction, operands);
  } else if (lead.state == State::SHUFFLE) {
    uint64_t sent[MAX_LANES];
    for (int i = 0; i < count; i++) sent[i] = lane[i].value;
    for (int i = 0; i < count; i++) {
      if (!(present >> i & 1)) continue;
      if (lane[i].source >= count) {
        launch->files[0] = lead.line.file, launch->lines[0] = lead.line.number;
        fault("divergent shuffle: %s reads lane %d, and its wave has only %d", thread_name(first + i), lane[i].source, count);
      }
      if (!(present >> lane[i].source & 1)) diverged(first + i, first + lane[i].source);
      lane[i].value = sent[lane[i].source];
    }
    launch->counts.shuffles++;
  }
  const bool is_ballot = lead.state == State::BALLOT;
  for (int i = 0; i < count; i++) {
    if (!(present >> i & 1)) continue;
    if (is_ballot) lane[i].value = votes;
    lane[i].state = State::READY;
  }
  order_lanes(first / size, present);
  return -1;
}

// Until each of the wave's lanes has returned or waits at a barrier.
void run_wave(int first) {
  const int stop = std::min(first + launch->wave_size, thread_count);
  for (bool progress = true; progress;) {
    for (int thread = first; thread < stop; thread++) {
      if (threads[thread].state == State::READY) resume(thread);
    }
    count_bank_conflicts();
    progress = false;
    int waiting = -1, absent = -1;
    for (int thread = first; thread < stop; thread++) {
      if (threads[thread].state <= State::BARRIER) continue;
      int missing = try_collective(thread);
      if (missing < 0) progress = true;
      else if (waiting < 0) waiting = thread, absent = missing;
    }
    if (!progress && waiting >= 0) diverged(waiting, absent);
  }
}

void run_block() {
  order_block(true);
  while (true) {
    for (int thread = 0; thread < thread_count; thread++) threads[thread].state = State::READY;
    for (int first = 0; first < thread_count; first += launch->wave_size) run_wave(first);
    report_unwritten();
    Thread* waiting = std::find_if(threads, threads + thread_count, [](Thread& t) { return t.state == State::BARRIER; });
    if (waiting == threads + thread_count) return;
    for (int thread = 0; thread < thread_count; thread++) {
      if (!same_place(threads[thread], *waiting)) diverged(waiting - threads, thread);
    }
    launch->counts.barriers++;
    order_block(false);
  }
}

dim3 unravel(uint64_t index, dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

// The last resort, for what tracing cannot see: a fiber that wrecks or exhausts its own stack.
struct CrashGuard {
  static inline struct sigaction before;
  static inline pthread_t owner;
  stack_t stack_before;

  static void on_crash(int) {
    if (!pthread_equal(pthread_self(), owner)) return void(sigaction(SIGSEGV, &before, nullptr));
    launch->code[0] = nullptr;
    fault("crash: %s touched memory that it does not own, as by overrunning a local array or its stack",
          thread_name(running));
  }

  CrashGuard() {
    static char spare[128 << 10];
    stack_t stack = {};
    stack.ss_sp = spare, stack.ss_size = sizeof spare;
    sigaltstack(&stack, &stack_before);
    struct sigaction action = {};
    action.sa_handler = on_crash, action.sa_flags = SA_ONSTACK | SA_NODEFER;
    owner = pthread_self();
    sigaction(SIGSEGV, &action, &before);
  }

  ~CrashGuard() {
    sigaction(SIGSEGV, &before, nullptr);
    sigaltstack(&stack_before, nullptr);
  }
};

}  // namespace

// The fibers are simply left where they are. The next run starts them afresh.
void fault(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(launch->message, sizeof launch->message, format, values);
  va_end(values);
  _longjmp(abandon, 1);
}

const char* thread_name(int thread) {
  static char names[2][48];  // a message names at most two
  static int turn;
  char* name = names[turn ^= 1];
  dim3 index = threads[thread].index;
  if (launch->block.y * launch->block.z == 1) snprintf(name, 48, "thread %u", index.x);
  else snprintf(name, 48, "thread (%u, %u, %u)", index.x, index.y, index.z);
  return name;
}

void emu_barrier(EmuLine line) { wait(State::BARRIER, line); }

uint64_t emu_shuffle(uint64_t lanes, uint64_t value, int source, EmuLine line) {
  Thread& self = threads[running];
  self.lanes = lanes, self.value = value, self.source = source;
  wait(State::SHUFFLE, line);
  return self.value;
}

uint64_t emu_ballot(uint64_t lanes, bool vote, EmuLine line) {
  Thread& self = threads[running];
  self.lanes = lanes, self.value = vote;
  wait(State::BALLOT, line);
  return self.value;
}

void emu_matrix(const char* instruction, const void* a, const void* b, float* acc, EmuLine line) {
  Thread& self = threads[running];
  self.lanes = ~0ull, self.instruction = instruction, self.operands = {a, b, acc};
  wait(State::MATRIX, line);
}

// Run one block. Python calls this for each, so that Ctrl-C is heard in between. False on a fault.
extern "C" __attribute__((visibility("default"))) bool emu_run(Launch* given, uint64_t block) {
  launch = given;
  CrashGuard guard;
  if (_setjmp(abandon)) return false;
  emu_position = {{}, unravel(block, launch->grid), launch->block, launch->grid, launch->wave_size, 0};
  if (block == 0) {
    thread_count = launch->block.x * launch->block.y * launch->block.z;
    for (int thread = 0; thread < thread_count; thread++) {
      threads[thread].index = unravel(thread, launch->block);
      start_thread(thread);
    }
    begin_launch();
  }
  run_block();
  return true;
}
