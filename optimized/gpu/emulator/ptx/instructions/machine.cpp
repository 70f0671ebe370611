// The interpreter: one thread's loop over a kernel's instructions, and those that steer it.
#include <stdio.h>

#include "machine.h"

namespace ptx {
namespace {

std::vector<Row> table;

// Their slots follow ABSENT, in this order. A block is a cluster by itself.
constexpr char SPECIAL_REGISTERS[] =
    "tid.x tid.y tid.z ntid.x ntid.y ntid.z ctaid.x ctaid.y ctaid.z nctaid.x nctaid.y nctaid.z laneid warpid "
    "lanemask_eq lanemask_lt lanemask_le lanemask_gt lanemask_ge dynamic_smem_size";

void set_special_registers(u64* r) {
  const auto& [thread, block, block_size, grid_size, wave_size, lane] = emu_position;
  for (const dim3& each : {thread, block_size, block, grid_size}) *r++ = each.x, *r++ = each.y, *r++ = each.z;
  const u32 own = 1u << lane, below = own - 1, dynamic_bytes = launch->regions->bytes;
  for (u32 each : {u32(lane), u32(running / WARP), own, below, own | below, ~(own | below), ~below, dynamic_bytes}) {
    *r++ = each;
  }
}

// Only a jump backwards can make a loop, so that is where the steps are counted.
void jump(Thread& t, const Op& op, u32 target) {
  t.next = t.program.ops + target;
  if (t.next <= &op) spend(&op - t.next + 1, &op);
}

template <class T>
T read_checked(Thread& t, const Op& op, const char* pointer) {
  before_access(t, op, pointer, sizeof(T), EmuAccess::READ);
  return *reinterpret_cast<const T*>(pointer);
}

Text read_text(Thread& t, const Op& op, const char* pointer) {
  Text text;
  while (char letter = read_checked<char>(t, op, pointer++)) text += letter;
  return text;
}

// The operands are the addresses of two parameters: the format, and where the values are packed.
void print(Thread& t, const Op& op) {
  const Text format = read_text(t, op, read_checked<char*>(t, op, t.get<char*>(op.x[0])));
  uintptr_t values = read_checked<uintptr_t>(t, op, t.get<char*>(op.x[1]));
  auto next = [&](auto zero) {
    values = (values + sizeof zero - 1) / sizeof zero * sizeof zero + sizeof zero;
    return read_checked<decltype(zero)>(t, op, reinterpret_cast<char*>(values - sizeof zero));
  };
  for (size_t i = 0; i < format.size(); i++) {
    if (format[i] != '%') {
      putchar(format[i]);
      continue;
    }
    const size_t end = std::min(format.find_first_not_of("-+ #.0123456789lhz", i + 1), format.size());
    const Text field = format.substr(i, end + 1 - i);
    auto is_one_of = [&](const char* letters) { return format[end] && strchr(letters, format[end]); };
    if (is_one_of("eEfFgGaA")) printf(field.c_str(), next(0.0));
    else if (is_one_of("diouxXp") && field.find_first_of("lzp") != Text::npos) printf(field.c_str(), next(0ll));
    else if (is_one_of("diouxXc")) printf(field.c_str(), next(0));
    else if (field == "%s") fputs(read_text(t, op, next("")).c_str(), stdout);
    else fputs(field == "%%" ? "%" : field.c_str(), stdout);
    i = end;
  }
  fflush(stdout);
}

void add_control() {
  row("bra", "uni", "l", DOES { jump(t, op, op.x[0]); });
  row("brx.idx", "uni", "a L", DOES {
    const List targets = t.list(op.x[1]);
    if (t.get<u32>(op.x[0]) >= targets.size) fault_at(&op, "bad operand: %s jumps past its table", thread_name(running));
    jump(t, op, targets[t.get<u32>(op.x[0])]);
  });
  row("exit", "", "", DOES { t.next = nullptr; });
  row("trap", "", "", DOES { fault_at(&op, "trap: %s stops the kernel", thread_name(running)); });
  row("nanosleep.u32", "", "a", DOES { steps += 1000, give_way(&op); });
  row("griddepcontrol.wait|launch_dependents", "", "", DOES {});  // launches never overlap

  // These are not PTX's own. decode.py makes them for a call or for a special register.
  row("(clock)", "", "d", DOES { t.set(op.x[0], steps); });
  row("(vprintf)", "", "a a", print);
  row("(__assertfail)", "", "a a a a a", DOES {
    const Text condition = read_text(t, op, read_checked<char*>(t, op, t.get<char*>(op.x[0])));
    fault_at(&op, "assertion failed in %s: %s", thread_name(running), condition.c_str());
  });
}

}  // namespace

void row(Text name, Text modifiers, const char* operands, void (*run)(Thread&, const Op&), int constant) {
  table.push_back({strdup(name.c_str()), strdup(modifiers.c_str()), operands, run, constant});
}

#pragma GCC visibility push(default)
extern "C" {

void ptx_entry(void** argument) {
  const Program& program = *reinterpret_cast<Program*>(argument);
  u64* const r = program.slots + running * program.slot_count;
  Thread t = {r, program.ops, program, program.locals + running * program.local_bytes};
  memset(t.local, 0xff, program.local_bytes);  // NaN, until it is written
  set_special_registers(r + 1);
  const u64 bases[] = {0, reinterpret_cast<u64>(t.local), program.parameters, program.static_shared};
  for (const Preset* each = program.presets; each < program.presets + program.preset_count; each++) {
    r[each->slot] = bases[each->base] + each->offset;
  }
  if (running == 0) reset_tallies();

  uint64_t instructions = 0;
  for (; const Op* op = t.next; instructions++) {
    t.next = op + 1;
    if ((r[op->guard] & 1) != op->skips_if) op->run(t, *op);
  }
  launch->counts.instructions += instructions;
}

// The last row has no name.
const Row* ptx_table() {
  if (table.empty()) {
    add_control(), add_integers(), add_floats(), add_conversions();
    add_loads(), add_warps(), add_async(), add_tensor_cores();
    table.push_back({});
  }
  return table.data();
}

#define AS_TEXT(name) #name " "
const char* ptx_modifiers() { return MODIFIERS(AS_TEXT); }
const char* ptx_special_registers() { return SPECIAL_REGISTERS; }
}
#pragma GCC visibility pop

}  // namespace ptx
