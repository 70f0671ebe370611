// Hopper's warpgroup instructions. A wgmma borrows its registers and shared memory when it is issued,
// and is computed at the wait. Until then its accumulator holds NaN.
//
// PTX's registers are not yet the hardware's, and compilers copy them while they are in flight. So
// there the product is computed at once, and ptx/tensor_cores.cpp marks the values that are not due.
#include <math.h>
#include <stdio.h>

#include "runtime.h"

namespace {

struct Accumulator {  // in flight. Products that follow each other on it need no wait in between.
  int per_thread;
  float* registers[WARPGROUP];
  float values[64 * 256];
};

struct Product {
  Wgmma issue;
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
  constexpr unsigned row_bytes_by_mode[] = {CHUNK, 128, 64, 32};  // the first has no swizzle
  const unsigned row_bytes = row_bytes_by_mode[descriptor >> 62], atom = 8 * row_bytes;
  const int size = product.issue.instruction->element_bytes, along = CHUNK / size;
  auto require = [=](bool holds, const char* what) {
    if (!holds) fault("not modelled: the descriptor %#018llx %s", static_cast<unsigned long long>(descriptor), what);
  };
  require(!(descriptor & 0x3fffc000c000c000), "has a base offset, or bits outside its fields");
  if (row_bytes > CHUNK) {
    require(start % atom < row_bytes && start % (k_innermost ? 32 : std::min<unsigned>(row_bytes, extent * size)) == 0,
            "starts neither at a swizzle atom nor a step along its rows");
    require(stride % atom == 0 && (k_innermost || unsigned(extent * size) <= row_bytes || leading % atom == 0),
            "steps by part of a swizzle atom");
  }

  // An atom is 8 rows. `stride` leads to the next 8 rows and `leading` along them, except that
  // they change places where there is no swizzle and K is outermost.
  const bool are_swapped = row_bytes == CHUNK && !k_innermost;
  const unsigned down = are_swapped ? leading : stride, across = are_swapped ? stride : leading;
  for (int mn = 0; mn < extent; mn += k_innermost ? 1 : along) {
    for (int k = 0; k < product.issue.instruction->k; k += k_innermost ? along : 1) {
      const int row = k_innermost ? mn : k, byte = size * (k_innermost ? k : mn);
      const unsigned address =
          start + row / 8 * down + row % 8 * row_bytes + byte / row_bytes * across + byte % row_bytes;
      visit(shared_chunk(swizzled(address, row_bytes), EmuAccess::READ, product.issue.code), mn, k);
    }
  }
}

// Calls visit(place, operand, position, step): the chunk's elements are `step` apart in A or B.
template <class Visit>
void for_each_chunk(const Product& product, Visit visit) {
  const Wgmma& issue = product.issue;
  const Instruction& shape = *issue.instruction;
  if (!issue.a_registers) {
    follow_descriptor(product, issue.a, shape.m, issue.k_innermost[OPERAND_A], [&](Place place, int m, int k) {
      visit(place, OPERAND_A, m * shape.k + k, issue.k_innermost[OPERAND_A] ? 1 : shape.k);
    });
  }
  follow_descriptor(product, issue.b, shape.n, issue.k_innermost[OPERAND_B], [&](Place place, int n, int k) {
    visit(place, OPERAND_B, k * shape.n + n, issue.k_innermost[OPERAND_B] ? shape.n : 1);
  });
}

std::shared_ptr<Accumulator> gather_accumulator(const Instruction& instruction, int first) {
  std::shared_ptr<Accumulator> acc(new Accumulator);
  const int count = acc->per_thread = instruction.m * instruction.n / WARPGROUP;
  for (int lane = 0; lane < WARPGROUP; lane++) {
    const float* registers = acc->registers[lane] = given<Wgmma>(first + lane).acc;
    for (int i = 0; i < count; i++) acc->values[instruction.d[lane * count + i]] = registers[i];
  }
  return acc;
}

void scatter_accumulator(const Product& product) {
  const Accumulator& acc = *product.acc;
  const int count = acc.per_thread, *positions = product.issue.instruction->d;
  for (int lane = 0; lane < WARPGROUP; lane++) {
    for (int i = 0; i < count; i++) acc.registers[lane][i] = acc.values[positions[lane * count + i]];
  }
}

std::shared_ptr<Accumulator> borrow_accumulator(const Instruction& instruction, int first) {
  for (const Product& earlier : warpgroups[first / WARPGROUP].products) {
    if (earlier.issue.acc != given<Wgmma>(first).acc) continue;
    if (earlier.issue.instruction->n != instruction.n || earlier.issue.instruction->k != instruction.k) {
      fault("missing wait: a wgmma of another shape has this accumulator in flight");
    }
    return earlier.acc;
  }
  const std::shared_ptr<Accumulator> acc = gather_accumulator(instruction, first);
  for (int lane = 0; lane < WARPGROUP; lane++) {
    lend_registers(first + lane, acc->registers[lane], acc->per_thread);
    std::fill_n(acc->registers[lane], acc->per_thread, NAN);
  }
  return acc;
}

void compute(const Product& product) {
  const Instruction& instruction = *product.issue.instruction;
  float a[64 * 32], b[32 * 256];
  for (int lane = 0; lane < WARPGROUP && product.issue.a_registers; lane++) {
    gather(instruction, OPERAND_A, lane, product.a_registers[lane], a);
  }
  for_each_chunk(product, [&](Place place, Operand operand, int position, int step) {
    float* values = (operand == OPERAND_A ? a : b) + position;
    widen(instruction, operand, place.pointer(), CHUNK / instruction.element_bytes, values, step);
  });
  for (int i = 0; product.issue.negates && i < instruction.m * instruction.k; i++) a[i] = -a[i];
  if (!product.issue.adds) std::fill_n(product.acc->values, instruction.m * instruction.n, 0);
  multiply(instruction, a, b, product.acc->values);
}

void issue_product(int first, uint64_t) {
  running = first;
  const Wgmma& issue = given<Wgmma>(first);
  Warpgroup& group = warpgroups[first / WARPGROUP];
  require_fence(first);
  const auto acc = (launch->is_ptx ? gather_accumulator : borrow_accumulator)(*issue.instruction, first);
  Product& product = group.products.emplace_back(Product{issue, group.commits, acc});
  for (int lane = 0; lane < WARPGROUP; lane++) {
    const Wgmma& own = given<Wgmma>(first + lane);
    if (own.a != issue.a || own.b != issue.b || own.adds != issue.adds) {
      fault("divergent wgmma: %s and %s give different descriptors or flags", thread_name(first),
            thread_name(first + lane));
    }
    product.a_registers[lane] = own.a_registers;
    if (own.a_registers && !launch->is_ptx) lend_registers(first + lane, own.a_registers, 4);
  }
  for_each_chunk(product, [&](Place place, Operand, int, int) {
    begin_async_read(place, WARPGROUP / WARP, issue.code);
    count_bytes(*place.region, CHUNK, EmuAccess::READ);
  });
  issue.instruction->count++;
  if (!launch->is_ptx) return;
  compute(product);
  scatter_accumulator(product);
  product.acc = nullptr;
}

// The oldest product returns those of its registers that no later one has.
void return_borrowed(const std::vector<Product>& products) {
  const Product& product = products.front();
  auto has_same_a = [&](const Product& later) { return later.issue.a_registers == product.issue.a_registers; };
  const bool keeps_a = !product.issue.a_registers || std::any_of(products.begin() + 1, products.end(), has_same_a);
  const bool keeps_acc = product.acc.use_count() > 1;
  for (int lane = 0; lane < WARPGROUP; lane++) {
    if (!keeps_a) return_registers(product.a_registers[lane], 4);
    if (!keeps_acc) return_registers(product.acc->registers[lane], product.acc->per_thread);
  }
  if (!keeps_acc) scatter_accumulator(product);
}

void wait_for_products(int first, uint64_t) {
  running = first;
  auto& [products, commits, registers] = warpgroups[first / WARPGROUP];
  while (!products.empty() && products[0].batch < commits - given<int>(first)) {
    const void* code = products[0].issue.code;
    for_each_chunk(products[0], [&](Place place, Operand, int, int) { end_async_read(place, WARPGROUP / WARP, code); });
    if (!launch->is_ptx) compute(products[0]), return_borrowed(products);
    products.erase(products.begin());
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

// Returns the number of the batch that it belongs to.
int issue_wgmma(Wgmma operands, EmuLine line) {
  static constexpr Collective wgmma = {"wgmma", WARPGROUP, issue_product};
  take_part(wgmma, &operands, line);
  return warpgroups[running / WARPGROUP].commits;
}

bool is_in_flight(int batch) {
  const std::vector<Product>& products = warpgroups[running / WARPGROUP].products;
  return !products.empty() && products[0].batch <= batch;
}

void emu_wgmma(const char* name, const void* a_registers, uint64_t a, uint64_t b, float* acc, bool adds, EmuLine line) {
  if (!is_local(acc) || (a_registers && !is_local(a_registers))) {
    fault_at(CALLER, "not modelled: %s gives wgmma registers that are not a local variable", thread_name(running));
  }
  Instruction& instruction = find_instruction(name);
  const bool b_has_k_innermost = !a_registers || instruction.element_bytes == 1;  // as the wrappers have it
  issue_wgmma({&instruction, a_registers, a, b, {true, b_has_k_innermost}, adds, false, acc, CALLER}, line);
}

void emu_wgmma_commit(EmuLine line) {
  static constexpr Collective commit = {"wgmma_commit", WARPGROUP,
                                        [](int first, uint64_t) { warpgroups[first / WARPGROUP].commits++; }};
  take_part(commit, nullptr, line);
}

void emu_wgmma_wait(int pending, EmuLine line) {
  static constexpr Collective wait = {"wgmma_wait", WARPGROUP, wait_for_products, Collective::LATE};
  take_part(wait, &pending, line);
}
