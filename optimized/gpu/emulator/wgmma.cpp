// Hopper's warpgroup instructions. A wgmma borrows its registers and shared memory when it is issued,
// and is computed at the wait. Until then its accumulator holds NaN.
#include <math.h>
#include <stdio.h>

#include "runtime.h"

namespace {

struct Issue {  // one thread's operands
  const char* instruction;
  const void* a_registers;
  uint64_t a, b;
  float* acc;
  bool adds;
  const void* code;
};

struct Accumulator {  // in flight. Products that follow each other on it need no wait in between.
  int per_thread;
  float* registers[WARPGROUP];
  float values[64 * 256];
};

struct Product {
  const Instruction* instruction;
  Issue issue;
  int batch;
  std::shared_ptr<Accumulator> acc;
  const void* a_registers[WARPGROUP];
};

struct Warpgroup {
  std::vector<Product> products;  // in flight, oldest first
  int commits;
  int registers;  // of each thread
};

Warpgroup warpgroups[MAX_THREADS / WARPGROUP];
int spare_registers;

// Calls visit(place, mn, k) for each chunk of an operand, with the index of its first element.
// The descriptor has three fields in units of 16 bytes, then a base offset and the swizzle's mode.
template <class Visit>
void follow_descriptor(const Product& product, uint64_t descriptor, int extent, bool k_innermost, Visit visit) {
  auto field = [=](int bit) { return unsigned(descriptor >> bit & 0x3fff) * CHUNK; };
  const unsigned start = field(0), leading = field(16), stride = field(32);
  auto require = [=](bool holds, const char* what) {
    if (!holds) fault("not modelled: the descriptor %#018llx %s", static_cast<unsigned long long>(descriptor), what);
  };
  require(descriptor >> 62 == 1, "lacks the 128-byte swizzle");
  require(!(descriptor & 0x3fffc000c000c000), "has a base offset, or bits outside its fields");
  require(start % 1024 <= (k_innermost ? 96 : 0) && start % 32 == 0,
          "starts neither at a swizzle atom nor a step along its K");
  require(stride % 1024 == 0 && (k_innermost || extent == 64 || leading % 1024 == 0),
          "steps by part of a swizzle atom");

  const int size = product.instruction->element_bytes, along = CHUNK / size;
  for (int mn = 0; mn < extent; mn += k_innermost ? 1 : along) {
    for (int k = 0; k < product.instruction->k; k += k_innermost ? along : 1) {
      // An atom is 8 rows of 128 bytes. `stride` leads to the next 8 rows, and `leading` along them.
      const int row = k_innermost ? mn : k, byte = size * (k_innermost ? k : mn);
      const unsigned address = start + row / 8 * stride + row % 8 * 128 + byte / 128 * leading + byte % 128;
      visit(dynamic_chunk(swizzled(address), EmuAccess::READ, product.issue.code), mn, k);
    }
  }
}

// Calls visit(place, is_a, position, step): the chunk's elements are `step` apart in A or B.
template <class Visit>
void for_each_chunk(const Product& product, Visit visit) {
  const Instruction& shape = *product.instruction;
  const Issue& issue = product.issue;
  if (!issue.a_registers) {
    follow_descriptor(product, issue.a, shape.m, true,
                      [&](Place place, int m, int k) { visit(place, true, m * shape.k + k, 1); });
  }
  const bool k_innermost = !issue.a_registers || shape.element_bytes == 1;  // as the wrappers have it
  follow_descriptor(product, issue.b, shape.n, k_innermost, [&](Place place, int n, int k) {
    visit(place, false, k * shape.n + n, k_innermost ? shape.n : 1);
  });
}

std::shared_ptr<Accumulator> borrow_accumulator(const Instruction& instruction, int first) {
  for (const Product& earlier : warpgroups[first / WARPGROUP].products) {
    if (earlier.issue.acc != given<Issue>(first).acc) continue;
    if (earlier.instruction->n != instruction.n || earlier.instruction->k != instruction.k) {
      fault("missing wait: a wgmma of another shape has this accumulator in flight");
    }
    return earlier.acc;
  }
  std::shared_ptr<Accumulator> acc(new Accumulator);
  const int count = acc->per_thread = instruction.m * instruction.n / WARPGROUP;
  for (int lane = 0; lane < WARPGROUP; lane++) {
    float* registers = acc->registers[lane] = given<Issue>(first + lane).acc;
    lend_registers(first + lane, registers, count);
    for (int i = 0; i < count; i++) acc->values[instruction.d[lane * count + i]] = registers[i];
    std::fill_n(registers, count, NAN);
  }
  return acc;
}

void issue_product(int first, uint64_t) {
  running = first;
  const Issue& issue = given<Issue>(first);
  Instruction& instruction = find_instruction(issue.instruction);
  Warpgroup& group = warpgroups[first / WARPGROUP];
  group.products.push_back({&instruction, issue, group.commits, borrow_accumulator(instruction, first)});
  Product& product = group.products.back();
  for (int lane = 0; lane < WARPGROUP; lane++) {
    const Issue& own = given<Issue>(first + lane);
    if (own.a != issue.a || own.b != issue.b || own.adds != issue.adds) {
      fault("divergent wgmma: %s and %s give different descriptors or flags", thread_name(first),
            thread_name(first + lane));
    }
    product.a_registers[lane] = own.a_registers;
    if (own.a_registers) lend_registers(first + lane, own.a_registers, 4);
  }
  for_each_chunk(product, [&](Place place, bool, int, int) {
    if (launch->is_traced) begin_wgmma_read(place, issue.code), count_bytes(*place.region, CHUNK, EmuAccess::READ);
  });
  instruction.count++;
}

void compute(const Product& product) {
  const Instruction& instruction = *product.instruction;
  float a[64 * 32], b[32 * 256];
  const int per_thread = instruction.m * instruction.k / WARPGROUP;
  for (int lane = 0; lane < WARPGROUP && product.issue.a_registers; lane++) {
    gather(instruction, instruction.a + lane * per_thread, per_thread, product.a_registers[lane], a);
  }
  for_each_chunk(product, [&](Place place, bool is_a, int position, int step) {
    widen(instruction, emu_dynamic_shared + place.offset, CHUNK / instruction.element_bytes, (is_a ? a : b) + position,
          step);
    if (launch->is_traced) end_wgmma_read(place, product.issue.code);
  });
  if (!product.issue.adds) std::fill_n(product.acc->values, instruction.m * instruction.n, 0);
  multiply(instruction, a, b, product.acc->values);
}

// The oldest product returns those of its registers that no later one has.
void retire(std::vector<Product>& products) {
  const Product& product = products.front();
  const Accumulator& acc = *product.acc;
  auto has_same_a = [&](const Product& later) { return later.issue.a_registers == product.issue.a_registers; };
  const bool keeps_a = !product.issue.a_registers || std::any_of(products.begin() + 1, products.end(), has_same_a);
  const int count = product.acc.use_count() > 1 ? 0 : acc.per_thread;
  for (int lane = 0; lane < WARPGROUP; lane++) {
    if (!keeps_a) return_registers(product.a_registers[lane], 4);
    return_registers(acc.registers[lane], count);
    for (int i = 0; i < count; i++) acc.registers[lane][i] = acc.values[product.instruction->d[lane * count + i]];
  }
  products.erase(products.begin());
}

void wait_for_products(int first, uint64_t) {
  running = first;
  Warpgroup& group = warpgroups[first / WARPGROUP];
  while (!group.products.empty() && group.products[0].batch < group.commits - given<int>(first)) {
    compute(group.products[0]);
    retire(group.products);
  }
}

struct EnoughRegisters : Condition {
  Warpgroup& group;
  int count;
  EnoughRegisters(Warpgroup& group, int count) : group(group), count(count) {}

  bool holds() override { return count - group.registers <= spare_registers; }
  void describe(char* text, size_t size) const override {
    snprintf(text, size, "%d registers, when it has %d and %d are spare", count, group.registers, spare_registers);
  }
};

}  // namespace

void reset_warpgroups() {
  // A block starts with at most an equal share of 65536 registers for each thread, in steps of 8.
  const int share = std::min(256, 65536 / thread_count / 8 * 8);
  for (Warpgroup& group : warpgroups) group = {{}, 0, share};
  spare_registers = 0;
}

void emu_set_registers(int count, EmuLine line) {
  static constexpr Collective setmaxnreg = {"setmaxnreg", WARPGROUP, [](int, uint64_t) {}};
  take_part(setmaxnreg, nullptr, line);
  EnoughRegisters enough(warpgroups[running / WARPGROUP], count);
  wait_until(enough, line);
  spare_registers -= count - enough.group.registers;
  enough.group.registers = count;
}

void emu_wgmma_fence(EmuLine line) {
  static constexpr Collective fence = {"wgmma_fence", WARPGROUP, [](int, uint64_t) {}};
  take_part(fence, nullptr, line);
  fence_registers(running);
}

void emu_wgmma(const char* instruction, const void* a_registers, uint64_t a, uint64_t b, float* acc, bool adds,
               EmuLine line) {
  static constexpr Collective wgmma = {"wgmma", WARPGROUP, issue_product};
  if (!is_local(acc) || (a_registers && !is_local(a_registers))) {
    fault_at(CALLER, "not modelled: %s gives wgmma registers that are not a local variable", thread_name(running));
  }
  Issue issue = {instruction, a_registers, a, b, acc, adds, CALLER};
  take_part(wgmma, &issue, line);
}

void emu_wgmma_commit(EmuLine line) {
  static constexpr Collective commit = {"wgmma_commit", WARPGROUP,
                                        [](int first, uint64_t) { warpgroups[first / WARPGROUP].commits++; }};
  take_part(commit, nullptr, line);
}

void emu_wgmma_wait(int pending, EmuLine line) {
  static constexpr Collective wait = {"wgmma_wait", WARPGROUP, wait_for_products, true};
  take_part(wait, &pending, line);
}
