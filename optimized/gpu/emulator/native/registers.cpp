// The registers that wgmma borrows. Here they are variables on a fiber's stack, and each word of
// the stack has a stamp: that it is lent, or else after which fence the thread last touched it.
#include "runtime.h"

namespace {

uint32_t last_stamp;  // none is used twice, so what an earlier block left needs no clearing
uint32_t lent;
uint32_t last_fence[MAX_THREADS];  // 0 before the thread's first

uint32_t* stamps(const void* pointer, size_t offset = 0) {
  return reinterpret_cast<uint32_t*>((reinterpret_cast<uintptr_t>(pointer) + offset + STACK_BYTES) / 4 * 4);
}

}  // namespace

void reset_registers() {
  lent = ++last_stamp;
  std::fill_n(last_fence, thread_count, 0);
}

void fence_registers(int thread) { last_fence[thread] = ++last_stamp; }

void check_registers(const void* pointer, size_t bytes, EmuAccess access, const void* code) {
  if (!last_fence[running]) return;
  for (uint32_t* stamp = stamps(pointer); stamp <= stamps(pointer, bytes - 1); stamp++) {
    if (*stamp == lent) {
      fault_at(code, "missing wait: %s %s a register of a wgmma in flight", thread_name(running),
               access == EmuAccess::READ ? "reads" : "writes");
    }
    *stamp = last_fence[running];
  }
}

void require_fence(int thread) {
  if (!last_fence[thread]) fault("missing wgmma_fence: %s has had none before its first wgmma", thread_name(thread));
}

void lend_registers(int thread, const void* registers, int count) {
  if (std::count(stamps(registers), stamps(registers) + count, last_fence[thread])) {
    fault("missing wgmma_fence: %s has touched this wgmma's registers since the last", thread_name(thread));
  }
  std::fill_n(stamps(registers), count, lent);
}

void return_registers(const void* registers, int count) { std::fill_n(stamps(registers), count, 0); }
