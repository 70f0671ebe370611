// mma, wmma and wgmma, and the loads and stores of their operands. The runtime multiplies, by the
// lane layouts that matrices.py chose. An op's constant is the number of its matrix instruction.
#include "machine.h"

namespace ptx {
namespace {

constexpr int MAX_SUMS = 128;  // of one thread

struct Words {
  u32 word[8];
  Words(const Thread& t, List from) {
    for (u32 i = 0; i < from.size; i++) word[i] = t.r[from[i]];
  }
};

// An accumulator as the runtime takes it. Sums of integers stay apart, since f32 would round them.
struct Sums {
  float values[MAX_SUMS];
  u32 integers[MAX_SUMS];

  Sums(const Thread& t, List from, const Type& type, bool keeps_integers = true) {
    for (u32 i = 0; i < from.size; i++) {
      const u64 bits = t.r[from[i]];
      if (type.kind == 's') values[i] = 0, integers[i] = keeps_integers ? bits : 0;
      else if (type.bits == 32) values[i] = t.get<float>(from[i]);
      else values[2 * i] = to_double(type.part(bits, 0), type), values[2 * i + 1] = to_double(type.part(bits, 1), type);
    }
  }

  u32 word(int i, const Type& type, const Op& op) const {
    if (type.kind == 's') {
      const s64 sum = s64{s32(integers[i])} + s64(values[i]);
      return op.has(mod_satfinite) ? std::clamp<s64>(sum, INT32_MIN, INT32_MAX) : sum;
    }
    if (type.bits == 32) return __builtin_bit_cast(u32, values[i]);
    return from_double(values[2 * i], type, 0) | from_double(values[2 * i + 1], type, 0) << 16;
  }
};

// matrices.py puts the types of D and C first.
void multiply_in_warp(Thread& t, const Op& op) {
  const Words a(t, t.list(op.x[1])), b(t, t.list(op.x[2]));
  Sums sums(t, t.list(op.x[3]), op.types[1]);
  multiply_in_wave(launch->instructions[op.constant], a.word, b.word, sums.values, t.line(op));
  const List d = t.list(op.x[0]);
  for (u32 i = 0; i < d.size; i++) t.r[d[i]] = sums.word(i, op.types[0], op);
}

// A value that a wgmma has yet to give has this in its slot's upper half, with its batch. A `mov`
// copies the mark along with the value.
constexpr u32 NOT_DUE = 0x5a000000, BATCHES = 1 << 24;

template <bool A_IS_IN_REGISTERS>
void multiply_in_warpgroup(Thread& t, const Op& op) {
  const List d = t.list(op.x[0]);
  const Words a(t, A_IS_IN_REGISTERS ? t.list(op.x[1]) : List{});
  const bool adds = t.get<bool>(op.x[3]), negates = (t.get<s32>(op.x[4]) < 0) != (t.get<s32>(op.x[5]) < 0);
  const bool transposes_a = !A_IS_IN_REGISTERS && t.get<bool>(op.x[6]);
  const bool transposes_b = t.get<bool>(op.x[A_IS_IN_REGISTERS ? 6 : 7]);
  Sums sums(t, d, op.types[0], adds);
  const int batch = issue_wgmma({launch->instructions + op.constant, A_IS_IN_REGISTERS ? a.word : nullptr,
                                 A_IS_IN_REGISTERS ? 0 : t.r[op.x[1]], t.r[op.x[2]], {!transposes_a, !transposes_b},
                                 adds, negates, sums.values, &op}, t.line(op));
  for (u32 i = 0; i < d.size; i++) t.r[d[i]] = u64{NOT_DUE + batch % BATCHES} << 32 | sums.word(i, op.types[0], op);
}

void require_due(Thread& t, const Op& op) {
  const u32 batch = u32(t.r[op.x[0]] >> 32) - NOT_DUE;
  if (batch < BATCHES && is_in_flight(batch)) {
    fault_at(&op, "missing wait: %s reads a register of a wgmma in flight", thread_name(running));
  }
}

// wmma.load and wmma.store move a lane's share of a matrix, whose rows or columns are `stride` apart.
void move_fragment(Thread& t, const Op& op, char matrix, char* start, u32* words, EmuAccess access) {
  const Instruction& shape = launch->instructions[op.constant];
  const int rows = matrix == 'b' ? shape.k : shape.m, columns = matrix == 'a' ? shape.k : shape.n;
  const int count = rows * columns / WARP, size = op.types[0].bytes();
  const int* positions = (matrix == 'a' ? shape.a : matrix == 'b' ? shape.b : shape.d) + emu_position.lane * count;
  const s64 stride = op.x[3] != ABSENT ? t.get<s32>(op.x[3]) : op.has(mod_col) ? rows : columns;
  auto place_of = [&](int i) {
    const int row = positions[i] / columns, column = positions[i] % columns;
    return start + size * (op.has(mod_col) ? column * stride + row : row * stride + column);
  };
  meet_warp(t, op);
  for (int i = 0, run; i < count; i += run) {
    char *place = place_of(i), *own = reinterpret_cast<char*>(words) + i * size;
    const bool is_pair = i + 1 < count && place_of(i + 1) == place + size && uintptr_t(place) % (2 * size) == 0;
    run = is_pair ? 2 : 1;
    before_access(t, op, place, run * size, access);
    access == EmuAccess::READ ? memcpy(own, place, run * size) : memcpy(place, own, run * size);
  }
  meet_warp(t, op);
  // A fragment of f16 has more registers than it needs, and the rest repeat the first.
  for (int i = count * size / 4; i < 8 && access == EmuAccess::READ; i++) words[i] = words[i - count * size / 4];
}

template <char MATRIX>
void load_fragment(Thread& t, const Op& op) {
  u32 words[8];
  move_fragment(t, op, MATRIX, t.address(op, 1), words, EmuAccess::READ);
  const List to = t.list(op.x[0]);
  for (u32 i = 0; i < to.size; i++) t.r[to[i]] = words[i];
}

}  // namespace

void add_tensor_cores() {
  const Text sum = "f32|f16|s32", factor = "f16|bf16|tf32|e4m3|e5m2|s8|u8", spaces = "shared shared::cta ";
  const Text types = sum + "." + factor + "." + factor;
  row("mma.sync.aligned.m*n*k*.row.col." + types + "." + sum, "satfinite", "D A A A", multiply_in_warp);
  row("ldmatrix.sync.aligned.m8n8.x1|x2|x4.b16", spaces + "trans", "W m", DOES {
    const List to = t.list(op.x[0]);
    u32 words[4];
    meet_warp(t, op);
    load_matrices(t.address(op, 1), to.size, op.has(mod_trans), words, t.line(op), &op);
    for (u32 i = 0; i < to.size; i++) t.r[to[i]] = words[i];
  });
  row("stmatrix.sync.aligned.m8n8.x1|x2|x4.b16", spaces + "trans", "m V", DOES {
    const List from = t.list(op.x[2]);
    store_matrices(t.address(op, 0), from.size, op.has(mod_trans), Words(t, from).word, t.line(op), &op);
    meet_warp(t, op);
  });
  row("movmatrix.sync.aligned.m8n8.trans.b16", "", "d a", DOES {
    const int row = emu_position.lane / 4, column = emu_position.lane % 4 * 2;
    auto fetch = [&](int i) { return u16(emu_shuffle(~0u, t.r[op.x[1]], (column + i) * 4 + row / 2, t.line(op)) >> row % 2 * 16); };
    const u32 low = fetch(0), high = fetch(1);
    t.set(op.x[0], high << 16 | low);
  });

  const Text fragment = ".sync.aligned.row|col.m*n*k*.", any_space = spaces + "global";
  row("wmma.load.a" + fragment + factor, any_space, "D m a?", load_fragment<'a'>);
  row("wmma.load.b" + fragment + factor, any_space, "D m a?", load_fragment<'b'>);
  row("wmma.load.c" + fragment + sum, any_space, "D m a?", load_fragment<'c'>);
  row("wmma.store.d" + fragment + sum, any_space, "m A a?",
      DOES { move_fragment(t, op, 'd', t.address(op, 0), Words(t, t.list(op.x[2])).word, EmuAccess::WRITE); });
  // With two types, they are those of D and C, and the factors are f16.
  row("wmma.mma" + fragment + "row|col.f32|f16.f32|f16", "", "D A A A", multiply_in_warp);
  row("wmma.mma" + fragment + "row|col." + types + "." + sum, "satfinite", "D A A A", multiply_in_warp);

  // After A and B: whether to add, the signs of A and B, and whether each in shared memory is transposed.
  const Text wgmma = "wgmma.mma_async.sync.aligned.m64n*k*." + types;
  row(wgmma, "satfinite", "D a a a a? a? a? a?", multiply_in_warpgroup<false>);
  row(wgmma, "satfinite", "D A a a a? a? a?", multiply_in_warpgroup<true>);
  row("wgmma.fence.sync.aligned", "", "", DOES { emu_wgmma_fence(t.line(op)); });
  row("wgmma.commit_group.sync.aligned", "", "", DOES { emu_wgmma_commit(t.line(op)); });
  row("wgmma.wait_group.sync.aligned", "", "a", DOES { emu_wgmma_wait(t.get<s32>(op.x[0]), t.line(op)); });
  row("setmaxnreg.inc|dec.sync.aligned.u32", "", "a", DOES { emu_set_registers(t.get<s32>(op.x[0]), t.line(op)); });
  row("(due)", "", "a", require_due);  // decode.py puts it before each use of an accumulator
}

}  // namespace ptx
