// Threads as fibers: starting them, switching between them, and abandoning them at a fault.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "runtime.h"

extern "C" {
__attribute__((visibility("default"))) EmuPosition emu_position;
alignas(1024) __attribute__((visibility("default"))) char emu_dynamic_shared[SHARED_WINDOW];
}
Launch* launch;
uint64_t block_index;
int thread_count, running;
uintptr_t running_stack;

namespace {

constexpr size_t GUARD_BYTES = 64 << 10;

struct Fiber {
  jmp_buf context;
  char* stack;
  dim3 index;
};

Fiber fibers[MAX_THREADS];
jmp_buf scheduler, abandon;
Outcome why_abandoned;

void thread_life() {
  while (true) {
    suspend();
    launch->entry(launch->arguments);
    leave_kernel();
  }
}

void start_thread(int thread) {
  char*& stack = fibers[thread].stack;
  if (!stack) {
    const size_t bytes = GUARD_BYTES + 2 * STACK_BYTES;  // the second half is for registers.cpp
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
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

// Between the fibers we use _setjmp, because swapcontext makes a system call each time.
void suspend() {
  if (!_setjmp(fibers[running].context)) _longjmp(scheduler, 1);
}

void resume(int thread) {
  running = thread;
  running_stack = reinterpret_cast<uintptr_t>(fibers[thread].stack);
  emu_position.thread = fibers[thread].index;
  emu_position.lane = thread & (launch->wave_size - 1);
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].context, 1);
}

// The fibers are simply left where they are. The next run starts them afresh.
void abandon_launch(Outcome outcome) {
  why_abandoned = outcome;
  _longjmp(abandon, 1);
}

void fault(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(launch->message, sizeof launch->message, format, values);
  va_end(values);
  abandon_launch(Outcome::FAULT);
}

const char* thread_name(int thread) {
  static char names[2][48];  // a message names at most two
  static int turn;
  char* name = names[turn ^= 1];
  dim3 index = fibers[thread].index;
  if (launch->block.y * launch->block.z == 1) snprintf(name, 48, "thread %u", index.x);
  else snprintf(name, 48, "thread (%u, %u, %u)", index.x, index.y, index.z);
  return name;
}

const char* block_name(uint64_t block) {
  static char name[48];
  const dim3 index = unravel(block, launch->grid);
  snprintf(name, sizeof name, "block (%u, %u, %u)", index.x, index.y, index.z);
  return name;
}

// Run one block, or part of a long one. Python calls this again and again, and so hears Ctrl-C.
extern "C" __attribute__((visibility("default"))) Outcome emu_run(Launch* given, uint64_t block) {
  launch = given;
  CrashGuard guard;
  if (_setjmp(abandon)) return why_abandoned;
  if (!launch->is_paused) {
    block_index = block;
    emu_position = {{}, unravel(block, launch->grid), launch->block, launch->grid, launch->wave_size, 0};
    if (block == 0) {
      thread_count = launch->block.x * launch->block.y * launch->block.z;
      for (int thread = 0; thread < thread_count; thread++) {
        fibers[thread].index = unravel(thread, launch->block);
        start_thread(thread);
      }
      forget_requests(), forget_originals();
    }
    reset_order(), reset_races(), reset_registers(), reset_copies(), reset_barriers(), reset_warpgroups();
    reset_bytes();
    start_block();
  }
  launch->is_paused = !run_block();
  if (launch->is_paused) return Outcome::PAUSED;
  check_boxes_landed();
  add_up_bytes();
  return Outcome::BLOCK_DONE;
}
