// Asynchronous copies and the mbarriers that count them. The runtime does the work.
#include "machine.h"

namespace ptx {
namespace {

enum Fourth { BYTES_TO_READ, READS_NOTHING, CACHE_POLICY };  // what that operand of cp.async is

void copy(Thread& t, const Op& op) {
  const int size = t.get<s32>(op.x[4]);
  if (size != 4 && size != 8 && size != 16) {
    fault_at(&op, "bad operand: %s copies %d bytes, not 4, 8 or 16", thread_name(running), size);
  }
  int bytes = op.x[5] == ABSENT || op.constant == CACHE_POLICY ? size : t.get<s32>(op.x[5]);
  if (op.constant == READS_NOTHING) bytes = t.get<bool>(op.x[5]) ? 0 : size;
  copy_async(t.address(op, 0), t.host_address(op, 2), size, bytes, &op);
}

// `shared` and `global` number the operands that hold the addresses.
std::vector<Piece> run_of_bytes(Thread& t, const Op& op, int shared, int global) {
  const u32 bytes = t.get<u32>(op.x[4]);
  if (bytes % CHUNK) fault_at(&op, "bad operand: %s copies %u bytes, not a multiple of 16", thread_name(running), bytes);
  std::vector<Piece> pieces;
  for (u32 offset = 0; offset < bytes; offset += CHUNK) {
    const Place place = shared_chunk(t.shared_address(op, shared) + offset, EmuAccess::WRITE, &op);
    pieces.push_back({place, t.host_address(op, global) + offset, CHUNK, CHUNK});
  }
  return pieces;
}

std::vector<Piece> box_of_tensor(Thread& t, const Op& op, int shared, int tensor) {
  const List coordinates = t.list(op.x[tensor + 1]);
  int corner[5];
  for (u32 i = 0; i < coordinates.size; i++) corner[i] = t.get<s32>(coordinates[i]);
  return pieces_of_box(t.shared_address(op, shared), t.get<void*>(op.x[tensor]), corner, coordinates.size, &op);
}

// What a tensor map may hold: u8, u16, u32, s32, u64, s64, f16, f32, f32.ftz, f64, bf16, tf32 and tf32.ftz.
constexpr Type SINGLE = {'f', 32, 1, 8, 23};
constexpr Type ELEMENTS[] = {{'u', 8, 1}, {'u', 16, 1}, {'u', 32, 1}, {'s', 32, 1}, {'u', 64, 1}, {'s', 64, 1},
                             {'f', 16, 1, 5, 10}, SINGLE, SINGLE, {'f', 64, 1, 11, 52}, {'f', 16, 1, 8, 7}, SINGLE, SINGLE};

void update_box(Thread& t, const Op& op) {
  const std::vector<Piece> pieces = box_of_tensor(t, op, 2, 0);
  const TensorMap& map = *t.get<TensorMap*>(op.x[0]);
  if (map.element >= std::size(ELEMENTS) || ELEMENTS[map.element].bytes() != map.itemsize) {
    fault_at(&op, "bad operand: %s gives a tensor map of an unknown type", thread_name(running));
  }
  store_in_bulk(pieces, EmuAccess::ATOMIC, &op);
  for (const Piece& piece : pieces) {
    update_each(op.constant, ELEMENTS[map.element], piece.global, piece.shared.pointer(), piece.bytes);
  }
}

// The state that an arrival returns is opaque in PTX. Here it is the parity of its phase.
void arrive(Thread& t, const Op& op) {
  const bool expects = op.has(mod_expect_tx);
  if (expects) expect_bytes(t.address(op, 1), t.get<s32>(op.x[3]), &op);
  const int count = expects || op.x[3] == ABSENT ? 1 : t.get<s32>(op.x[3]);
  t.r[op.x[0]] = arrive_at(t.address(op, 1), count, op.constant, &op);
}

// try_wait may wait for a time that the system chooses. Here that is for ever, which shows a deadlock.
void test_phase(Thread& t, const Op& op) {
  const bool blocks = op.constant;
  const bool has_ended = wait_for_phase(t.address(op, 1), t.r[op.x[3]] & 1, blocks, t.line(op), &op);
  t.set(op.x[0], has_ended);
  if (!has_ended) steps += 1000, give_way(&op);
}

// A kernel can build a tensor map, field by field. Triton's `make_tensor_descriptor` does.
template <class F>
void replaces(Text field, const char* operands, F function) {
  static const F f = function;
  row("tensormap.replace.tile." + field + ".b1024.b32|b64", "global shared::cta", operands, DOES {
    char* pointer = t.address(op, 0);
    const Place place = locate(pointer, sizeof(TensorMap), 8, EmuAccess::WRITE, &op);
    watch(place, sizeof(TensorMap), EmuAccess::WRITE, &op);
    const bool has_axis = op.x[3] != ABSENT;
    const u32 axis = has_axis ? t.get<u32>(op.x[2]) : 0;
    TensorMap& map = *reinterpret_cast<TensorMap*>(pointer);
    memcpy(map.mark, "emulated", 8);
    if (axis > 4 || !f(map, axis, op.types[0].extended(t.r[op.x[2 + has_axis]]))) {
      fault_at(&op, "not modelled: %s gives a tensor map a field with this value", thread_name(running));
    }
  });
}

void add_tensor_maps() {
  using Map = TensorMap&;
  replaces("global_address", "m a", [](Map map, u32, u64 value) { return map.address = reinterpret_cast<char*>(value), true; });
  replaces("rank", "m a", [](Map map, u32, u64 value) { return map.rank = value + 1, value < 5; });
  replaces("box_dim", "m a a", [](Map map, u32 axis, u64 value) { return map.box[axis] = value, value <= 256; });
  replaces("global_dim", "m a a", [](Map map, u32 axis, u64 value) { return map.shape[axis] = value, true; });
  replaces("global_stride", "m a a", [](Map map, u32 axis, u64 value) { return axis < 4 && (map.strides[axis + 1] = value, true); });
  replaces("element_stride", "m a a", [](Map, u32, u64 value) { return value == 1; });
  replaces("interleave_layout", "m a", [](Map, u32, u64 value) { return value == 0; });
  replaces("swizzle_mode", "m a", [](Map map, u32, u64 value) { return value < 4 && (map.swizzle = value ? 16 << value : 0, true); });
  replaces("fill_mode", "m a", [](Map map, u32, u64 value) { return map.fills_with_nan = value, true; });
  replaces("elemtype", "m a", [](Map map, u32, u64 value) {
    map.element = value, map.rounds_to_tf32 = value >= 11;
    return value < std::size(ELEMENTS) && (map.itemsize = ELEMENTS[value].bytes());
  });
  row("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.sync.aligned", SCOPES, "m m a", DOES {
    meet_warp(t, op);
    if (emu_position.lane == 0) {
      const Place from = locate(t.address(op, 2), 128, 8, EmuAccess::READ, &op);
      const Place to = locate(t.host_address(op, 0), 128, 8, EmuAccess::WRITE, &op);
      watch(from, 128, EmuAccess::READ, &op), watch(to, 128, EmuAccess::WRITE, &op);
      memmove(to.pointer(), from.pointer(), 128);
    }
    meet_warp(t, op);
  });
  row("fence.proxy.tensormap::generic", "acquire release" + SCOPES, "m? a?", DOES {});
}

}  // namespace

void add_async() {
  const Text cp_async = "cp.async.ca|cg." + SHARED + ".global";
  row(cp_async, "L2::*", "m m a P a?", copy, READS_NOTHING);
  row(cp_async + ".L2::cache_hint", "L2::*", "m m a a", copy, CACHE_POLICY);
  row(cp_async, "L2::*", "m m a a? a?", copy, BYTES_TO_READ);
  row("cp.async.commit_group", "", "", DOES { emu_commit_copies(); });
  row("cp.async.wait_group", "", "a", DOES { emu_wait_copies(t.get<s32>(op.x[0])); });
  row("cp.async.wait_all", "", "", DOES { emu_commit_copies(), emu_wait_copies(0); });
  row("cp.async.mbarrier.arrive.b64", "noinc shared shared::cta", "m", DOES {
    hand_copies_to(t.address(op, 0), &op);
    if (op.has(mod_noinc)) arrive_at(t.address(op, 0), 1, false, &op);
  });

  const Text loads = SHARED + ".global.mbarrier::complete_tx::bytes", stores = "global.shared::cta.bulk_group";
  const Text tensor = "cp.async.bulk.tensor.1d|2d|3d|4d|5d.";
  row("cp.async.bulk." + loads, "L2::cache_hint", "m m a m a?",
      DOES { load_in_bulk(run_of_bytes(t, op, 0, 2), t.address(op, 5), &op); });
  row(tensor + loads, "tile L2::cache_hint", "m t m a?",
      DOES { load_in_bulk(box_of_tensor(t, op, 0, 2), t.address(op, 4), &op); });
  row("cp.async.bulk." + stores, "L2::cache_hint", "m m a a?",
      DOES { store_in_bulk(run_of_bytes(t, op, 2, 0), EmuAccess::WRITE, &op); });
  row(tensor + stores, "tile L2::cache_hint", "t m a?",
      DOES { store_in_bulk(box_of_tensor(t, op, 2, 0), EmuAccess::WRITE, &op); });
  for (int each = ADD; each <= DECREMENT; each++) {
    row("cp.reduce.async.bulk.tensor.1d|2d|3d|4d|5d." + stores + "." + UPDATES[each], "tile L2::cache_hint", "t m a?",
        update_box, each);
  }
  row("cp.async.bulk.commit_group", "", "", DOES { commit_bulk_stores(); });
  row("cp.async.bulk.wait_group", "read", "a", DOES { wait_for_bulk_stores(t.get<s32>(op.x[0])); });
  row("cp.async.bulk.prefetch.L2.global", "L2::cache_hint", "m a a?", DOES {});
  row("cp.async.bulk.prefetch.tensor.1d|2d|3d|4d|5d.L2.global", "tile L2::cache_hint", "t a?", DOES {});
  row("fence.proxy.async", "shared::cta shared::cluster", "", DOES { emu_fence_async_proxy(); });
  row("fence.proxy.async.global", "", "", DOES {});
  row("fence.mbarrier_init.release.cluster", "", "", DOES {});
  add_tensor_maps();

  const Text modifiers = "shared shared::* acquire release relaxed cta cluster ";
  row("mbarrier.init.b64", modifiers, "m a", DOES { init_barrier(t.address(op, 0), t.get<s32>(op.x[2]), &op); });
  row("mbarrier.inval.b64", modifiers, "m", DOES {});
  row("mbarrier.expect_tx.b64", modifiers, "m a", DOES { expect_bytes(t.address(op, 0), t.get<s32>(op.x[2]), &op); });
  row("mbarrier.arrive.b64", modifiers + "expect_tx noComplete", "d m a?", arrive, false);
  row("mbarrier.arrive_drop.b64", modifiers + "expect_tx noComplete", "d m a?", arrive, true);
  row("mbarrier.test_wait.b64", modifiers + "parity", "d m a", test_phase, false);
  row("mbarrier.try_wait.b64", modifiers + "parity", "d m a a?", test_phase, true);
  row("mapa.u32|u64", "shared::cluster", "d a a", DOES {
    if (t.get<u32>(op.x[2])) fault_at(&op, "not modelled: %s reaches for another block of a cluster", thread_name(running));
    t.r[op.x[0]] = t.r[op.x[1]];
  });
}

}  // namespace ptx
