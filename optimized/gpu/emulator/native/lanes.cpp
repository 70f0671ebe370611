// The collectives that move values between a wave's lanes: shuffles, votes, ldmatrix and stmatrix.
#include <string.h>

#include "runtime.h"

namespace {

struct Shuffled {
  uint64_t sent, received;
  int source;
};

void exchange(int first, uint64_t lanes) {
  const int count = std::min(launch->wave_size, thread_count - first);
  for (int i = 0; i < count; i++) {
    if (!(lanes >> i & 1)) continue;
    Shuffled& lane = given<Shuffled>(first + i);
    if (launch->is_ptx && !(lanes >> lane.source & 1)) {
      lane.received = 0x7fffffff;  // PTX allows this, and leaves the value undefined. Here it is NaN.
      continue;
    }
    if (lane.source >= count) {
      fault("divergent shuffle: %s reads lane %d, and its wave has only %d", thread_name(first + i), lane.source,
            count);
    }
    if (!(lanes >> lane.source & 1)) diverged(first + i, first + lane.source);
    lane.received = given<Shuffled>(first + lane.source).sent;
  }
  launch->counts.shuffles++;
}

void count_votes(int first, uint64_t lanes) {
  uint64_t votes = 0;
  for (int i = 0; i < launch->wave_size; i++) votes |= lanes >> i & 1 ? given<uint64_t>(first + i) << i : 0;
  for (int i = 0; i < launch->wave_size; i++) {
    if (lanes >> i & 1) given<uint64_t>(first + i) = votes;
  }
}

struct MatrixMove {  // of `count` 8 x 8 matrices. Only the first 8 * count lanes have a row.
  void* row;
  int count;
  bool transposed;
  uint16_t* registers;
};

void hand_out_matrices(int first, uint64_t) {
  uint16_t rows[WARP * 8];
  const int count = given<MatrixMove>(first).count;
  for (int i = 0; i < 8 * count; i++) memcpy(rows + 8 * i, given<MatrixMove>(first + i).row, CHUNK);
  for (int i = 0; i < WARP; i++) {
    const MatrixMove& lane = given<MatrixMove>(first + i);
    for (int j = 0; j < 2 * count; j++) lane.registers[j] = rows[launch->ldmatrix[lane.transposed][i][j]];
  }
}

void collect_matrices(int first, uint64_t) {
  for (int i = 0; i < WARP; i++) {
    const MatrixMove& lane = given<MatrixMove>(first + i);
    for (int j = 0; j < 2 * lane.count; j++) {
      const int position = launch->ldmatrix[lane.transposed][i][j];
      static_cast<uint16_t*>(given<MatrixMove>(first + position / 8).row)[position % 8] = lane.registers[j];
    }
  }
}

// To the banks a row is a 16-byte access by its lane: 8 lanes at a time, which is one matrix.
void observe_row(const void* row, EmuAccess access, const void* code) {
  if (launch->is_traced) observe(locate_shared(row, CHUNK, access, code), CHUNK, access, code);
}

}  // namespace

uint64_t emu_shuffle(uint64_t lanes, uint64_t value, int source, EmuLine line) {
  static constexpr Collective shuffle = {"shuffle", 0, exchange};
  Shuffled operands = {value, 0, source};
  take_part(shuffle, &operands, line, lanes);
  return operands.received;
}

uint64_t emu_ballot(uint64_t lanes, bool vote, EmuLine line) {
  static constexpr Collective ballot = {"vote", 0, count_votes};
  uint64_t votes = vote;
  take_part(ballot, &votes, line, lanes);
  return votes;
}

void load_matrices(const void* row, int count, bool transposed, void* registers, EmuLine line, const void* code) {
  static constexpr Collective ldmatrix = {"ldmatrix", WARP, hand_out_matrices};
  if (emu_position.lane < 8 * count) observe_row(row, EmuAccess::READ, code);
  MatrixMove operands = {const_cast<void*>(row), count, transposed, static_cast<uint16_t*>(registers)};
  take_part(ldmatrix, &operands, line);
}

void store_matrices(void* row, int count, bool transposed, const void* registers, EmuLine line, const void* code) {
  static constexpr Collective stmatrix = {"stmatrix", WARP, collect_matrices};
  uint16_t own_row[8];
  MatrixMove operands = {own_row, count, transposed, static_cast<uint16_t*>(const_cast<void*>(registers))};
  take_part(stmatrix, &operands, line);
  if (emu_position.lane >= 8 * count) return;
  observe_row(row, EmuAccess::WRITE, code);
  memcpy(row, own_row, CHUNK);
}

void emu_load_matrices(const void* row, bool transposed, void* registers, EmuLine line) {
  load_matrices(row, 4, transposed, registers, line, CALLER);
}
