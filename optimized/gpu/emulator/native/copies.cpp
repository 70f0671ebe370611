// Asynchronous copies: cp.async and TMA. A copy to shared memory spoils its destination at once, and
// fills it as late as it may, at the wait. So a missing wait gives NaN even without tracing.
#include <string.h>

#include "runtime.h"

namespace {

// Checks and counts the side of a piece that is in global memory.
Place reach_global(const Piece& piece, EmuAccess access, const void* code) {
  const Place place = locate(piece.global, piece.bytes, piece.size, access, code);
  if (place.region->is_shared) {
    fault_at(code, "wrong memory: %s gives %s for global memory", thread_name(running), place.region->name);
  }
  count_bytes(*place.region, piece.bytes, access);
  watch(place, piece.bytes, access, code);
  return place;
}

// A bulk copy is one request, and asks for each of its sectors once.
void reach_in_bulk(const std::vector<Piece>& pieces, EmuAccess access, const void* code) {
  Counts& counts = launch->counts;
  size_t last_sector = -1;
  for (const Piece& piece : pieces) {
    if (!piece.bytes || !launch->is_traced) continue;
    const size_t sector = reach_global(piece, access, code).offset / SECTOR;
    (access == EmuAccess::READ ? counts.global_sectors_read : counts.global_sectors_written) += sector != last_sector;
    last_sector = sector;
  }
}

void start_piece(const Piece& piece, bool by_async_proxy, const void* code) {
  begin_copy(piece.shared, piece.size, by_async_proxy, code);
  count_bytes(*piece.shared.region, piece.size, EmuAccess::WRITE);
  memset(piece.shared.pointer(), 0xff, piece.size);
}

void land_piece(const Piece& piece, int agent) {
  char* to = piece.shared.pointer();
  memset(to, piece.fills_with_nan ? 0xff : 0, piece.size);
  if (piece.bytes) memcpy(to, piece.global, piece.bytes);
  for (int i = 0; piece.rounds_to_tf32 && i < piece.bytes; i += 4) {
    uint32_t& bits = *reinterpret_cast<uint32_t*>(to + i);
    if ((bits & 0x7f800000) != 0x7f800000) bits = (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
  }
  end_copy(piece.shared, piece.size, agent);
}

struct Queue {  // a thread's cp.async, oldest first, each with the number of its group
  std::vector<std::pair<int, Piece>> pieces;
  int commits;
};

struct BulkStore {  // it has been made, but its source belongs to it until the wait
  int thread, group;
  const void* code;
  std::vector<Piece> pieces;
};

struct Box {
  const void *barrier, *code;
  std::vector<Piece> pieces;

  int bytes() const {
    int sum = 0;
    for (const Piece& piece : pieces) sum += piece.size;
    return sum;
  }
};

Queue queues[MAX_THREADS];
int bulk_commits[MAX_THREADS];
std::vector<BulkStore> bulk_stores;
std::vector<Box> boxes;  // in flight, oldest first

}  // namespace

void reset_copies() {
  for (int thread = 0; thread < thread_count; thread++) queues[thread].pieces.clear(), queues[thread].commits = 0;
  boxes.clear(), bulk_stores.clear();
  std::fill_n(bulk_commits, thread_count, 0);
}

unsigned emu_shared_address(const void* pointer) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - launch->regions->start;
  if (offset > launch->regions->bytes) {
    fault_at(CALLER, "not modelled: %s wants the shared address of what is not in dynamic shared memory",
             thread_name(running));
  }
  return SHARED_START + offset;
}

Place shared_chunk(unsigned address, EmuAccess access, const void* code) {
  return locate_shared(shared_pointer(address), CHUNK, access, code);
}

// cp.async: `size` bytes, of which the first `bytes` are read and the rest are zeros.
void copy_async(void* to, const void* from, int size, int bytes, const void* code) {
  if (bytes < 0 || bytes > size) {
    fault_at(code, "bad operand: %s copies %d bytes, not 0 to %d", thread_name(running), bytes, size);
  }
  static Region anywhere = {"", 0, 0, true};
  Piece piece = {{&anywhere, reinterpret_cast<uintptr_t>(to)}, static_cast<char*>(const_cast<void*>(from)), size, bytes};
  if (launch->is_traced) {
    piece.shared = locate_shared(to, size, EmuAccess::WRITE, code);
    record_request(code, piece.shared, size, EmuAccess::WRITE);
    if (bytes) record_request(code, reach_global(piece, EmuAccess::READ, code), bytes, EmuAccess::READ);
  }
  start_piece(piece, false, code);
  queues[running].pieces.emplace_back(queues[running].commits, piece);
}

void emu_copy_async(void* to, const void* from, int bytes) { copy_async(to, from, CHUNK, bytes, CALLER); }

// The barrier's phase then also waits for the thread's cp.async so far.
void hand_copies_to(const void* barrier, const void* code) {
  Box box = {barrier, code};
  for (const auto& [group, piece] : queues[running].pieces) box.pieces.push_back(piece);
  queues[running].pieces.clear();
  expect_bytes(barrier, box.bytes(), code);
  if (box.bytes()) boxes.push_back(std::move(box));
}

void emu_commit_copies() { queues[running].commits++; }

void emu_wait_copies(int pending) {
  auto& [pieces, commits] = queues[running];
  auto next = pieces.begin();
  for (; next != pieces.end() && next->first < commits - pending; next++) land_piece(next->second, running);
  pieces.erase(pieces.begin(), next);
}

// The box whose first element is at `corner` in the tensor, and at the address `shared`.
std::vector<Piece> pieces_of_box(unsigned shared, const void* encoded, const int* corner, int rank, const void* code) {
  const char* thread = thread_name(running);
  TensorMap map;
  if (launch->is_traced && !is_local(encoded)) locate(encoded, sizeof map, 1, EmuAccess::READ, code);
  memcpy(&map, encoded, sizeof map);
  if (memcmp(map.mark, "emulated", 8)) fault_at(code, "bad operand: %s gives a TensorMap that is not encoded", thread);
  if (rank != map.rank) fault_at(code, "bad operand: %s gives %d coordinates for %d axes", thread, rank, map.rank);
  const int row_bytes = map.box[0] * map.itemsize;
  if (!row_bytes || row_bytes % CHUNK || (map.swizzle && map.swizzle != row_bytes)) {
    fault_at(code, "not modelled: %s copies rows of %d bytes, with a swizzle of %d", thread, row_bytes, map.swizzle);
  }
  if (shared % 128) fault_at(code, "misaligned: %s has a box at an address that is not a multiple of 128", thread);
  if (int64_t{corner[0]} * map.itemsize % CHUNK) {
    fault_at(code, "misaligned: %s copies a box from column %d, off a 16-byte boundary", thread, corner[0]);
  }
  double box_bytes = row_bytes;
  for (int axis = 1; axis < rank; axis++) box_bytes *= map.box[axis];

  std::vector<Piece> pieces;
  for (int offset = 0; offset < box_bytes; offset += CHUNK) {
    const int64_t column = int64_t{corner[0]} + offset % row_bytes / map.itemsize;
    char* global = map.address + column * map.itemsize;
    int bytes = column < 0 ? 0 : std::clamp<int64_t>((map.shape[0] - column) * map.itemsize, 0, CHUNK);
    for (int axis = 1, row = offset / row_bytes; axis < rank; row /= map.box[axis++]) {
      const int64_t index = int64_t{corner[axis]} + row % map.box[axis];
      global += index * map.strides[axis];
      if (index < 0 || index >= map.shape[axis]) bytes = 0;
    }
    const Place place = shared_chunk(swizzled(shared + offset, map.swizzle ? row_bytes : CHUNK), EmuAccess::WRITE, code);
    pieces.push_back({place, global, CHUNK, bytes, bool(map.fills_with_nan), bool(map.rounds_to_tf32)});
  }
  return pieces;
}

void load_in_bulk(std::vector<Piece> pieces, const void* barrier, const void* code) {
  check_barrier(barrier, code);
  reach_in_bulk(pieces, EmuAccess::READ, code);
  for (const Piece& piece : pieces) start_piece(piece, true, code);
  if (!pieces.empty()) boxes.push_back({barrier, code, std::move(pieces)});
}

void emu_copy_box(void* to, const void* map, int column, int row, int head, int batch, const void* barrier) {
  const int corner[] = {column, row, head, batch};
  const unsigned shared = SHARED_START + (static_cast<char*>(to) - emu_dynamic_shared);
  load_in_bulk(pieces_of_box(shared, map, corner, 4, CALLER), barrier, CALLER);
}

// If the access is atomic, it is left to the caller to combine the values.
void store_in_bulk(const std::vector<Piece>& pieces, EmuAccess access, const void* code) {
  reach_in_bulk(pieces, access, code);
  BulkStore store = {running, bulk_commits[running], code};
  for (const Piece& piece : pieces) {
    if (!piece.bytes) continue;
    begin_async_read(piece.shared, 1, code);
    count_bytes(*piece.shared.region, CHUNK, EmuAccess::READ);
    if (access == EmuAccess::WRITE) memcpy(piece.global, piece.shared.pointer(), piece.bytes);
    store.pieces.push_back(piece);
  }
  bulk_stores.push_back(std::move(store));
}

void commit_bulk_stores() { bulk_commits[running]++; }

void wait_for_bulk_stores(int pending) {
  for (auto store = bulk_stores.begin(); store != bulk_stores.end();) {
    if (store->thread != running || store->group >= bulk_commits[running] - pending) {
      store++;
      continue;
    }
    for (const Piece& piece : store->pieces) end_async_read(piece.shared, 1, store->code);
    store = bulk_stores.erase(store);
  }
}

// Land the oldest box that counts towards `barrier`. Returns its bytes, or 0 if there is none.
int land_box(const void* barrier, int agent) {
  const auto box = std::find_if(boxes.begin(), boxes.end(), [=](const Box& each) { return each.barrier == barrier; });
  if (box == boxes.end()) return 0;
  for (const Piece& piece : box->pieces) land_piece(piece, agent);
  const int bytes = box->bytes();
  boxes.erase(box);
  return bytes;
}

// On a device, such a box could land in the next block's memory.
void check_boxes_landed() {
  if (!boxes.empty()) fault_at(boxes[0].code, "missing wait: the block ends with a TMA copy in flight");
}
