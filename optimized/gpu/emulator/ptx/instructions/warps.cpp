// What threads do together: barriers, shuffles and votes.
#include "machine.h"

namespace ptx {
namespace {

struct Poll {  // each lane gives a value, and learns all of them
  u64 own, values[WARP];
  u32 lanes;  // that took part

  template <class Test>
  u32 lanes_where(Test test) const {
    u32 found = 0;
    for (int i = 0; i < WARP; i++) found |= u32{lanes >> i & 1 && test(values[i])} << i;
    return found;
  }
};

void share_values(int first, uint64_t lanes) {
  u64 values[WARP] = {};
  for (int i = 0; i < WARP; i++) values[i] = lanes >> i & 1 ? given<Poll>(first + i).own : 0;
  for (int i = 0; i < WARP; i++) {
    if (!(lanes >> i & 1)) continue;
    given<Poll>(first + i).lanes = lanes;
    memcpy(given<Poll>(first + i).values, values, sizeof values);
  }
}

Poll poll(Thread& t, const Op& op, u64 own, Slot mask) {
  static constexpr Collective vote = {"vote", 0, share_values};
  Poll operands = {own};
  take_part(vote, &operands, t.line(op), t.get<u32>(mask));
  return operands;
}

enum Vote { ALL, ANY, UNIFORM, BALLOT };
void vote(Thread& t, const Op& op) {
  const Poll votes = poll(t, op, t.get<bool>(op.x[1]), op.x[2]);
  const u32 ayes = votes.lanes_where([](u64 vote) { return vote; });
  const u32 results[] = {ayes == votes.lanes, ayes != 0, !ayes || ayes == votes.lanes, ayes};
  t.set(op.x[0], results[op.constant]);
}

// The third operand has the last lane of a segment in its low bits, and which bits tell segments apart.
enum Direction { UP, DOWN, BUTTERFLY, INDEXED };
void shuffle(Thread& t, const Op& op) {
  const int lane = emu_position.lane, b = t.r[op.x[3]] & 31, segment = t.r[op.x[4]] >> 8 & 31;
  const int first = lane & segment, limit = first | (t.r[op.x[4]] & 31 & ~segment);
  const int sources[] = {lane - b, lane + b, lane ^ b, first | (b & ~segment)}, source = sources[op.constant];
  const bool is_in_range = op.constant == UP ? source >= limit : source <= limit;
  t.r[op.x[0]] = emu_shuffle(t.get<u32>(op.x[5]), t.get<u32>(op.x[2]), is_in_range ? source : lane, t.line(op));
  t.set(op.x[1], is_in_range);
}

template <class F>
void reduces(Text name, F function) {
  static const F f = function;
  row("redux.sync." + name, "", "d a a", DOES {
    const Poll all = poll(t, op, op.types[0].extended(t.r[op.x[1]]), op.x[2]);
    s64 result = all.values[__builtin_ctz(all.lanes)];
    for (u32 rest = all.lanes; rest &= rest - 1;) result = f(result, all.values[__builtin_ctz(rest)]);
    t.set<u32>(op.x[0], result);
  });
}

void synchronise(Thread& t, const Op& op) {
  const int name = t.get<s32>(op.x[0]), threads = t.get<s32>(op.x[1]);
  if (op.x[1] == ABSENT || (name == 0 && threads == thread_count)) emu_barrier(t.line(op));
  else emu_named_barrier(name, threads, true, t.line(op));
}

// The votes at a barrier. There are two, since a thread may reach the next before all have read the last.
struct Tally {
  u64 barrier;
  u32 ayes, voters;
} tallies[2];

Tally count_at_barrier(Thread& t, const Op& op) {
  const u64 barrier = launch->counts.barriers;
  Tally& tally = tallies[barrier % 2];
  if (tally.barrier != barrier) tally = {barrier};
  tally.ayes += t.get<bool>(op.x[2]), tally.voters++;
  emu_barrier(t.line(op));
  return tally;
}

}  // namespace

void reset_tallies() { tallies[0] = tallies[1] = {}; }

// An instruction with .sync in its name waits for the whole warp, which orders the lanes' accesses.
void meet_warp(Thread& t, const Op& op) {
  static constexpr Collective meeting = {"matrix load or store", WARP, [](int, uint64_t) {}};
  take_part(meeting, nullptr, t.line(op));
}

void add_warps() {
  const Text block = "cta aligned";
  row("bar|barrier.sync", block, "a a?", synchronise);
  row("bar|barrier.arrive", block, "a a",
      DOES { emu_named_barrier(t.get<s32>(op.x[0]), t.get<s32>(op.x[1]), false, t.line(op)); });
  row("bar|barrier.red.popc.u32", block, "d a a", DOES { t.set(op.x[0], count_at_barrier(t, op).ayes); });
  row("bar|barrier.red.or.pred", block, "d a a", DOES { t.set(op.x[0], count_at_barrier(t, op).ayes > 0); });
  row("bar|barrier.red.and.pred", block, "d a a", DOES {
    const Tally tally = count_at_barrier(t, op);
    t.set(op.x[0], tally.ayes == tally.voters);
  });
  row("barrier.cluster.arrive", "release relaxed aligned", "", DOES {});  // a block is a cluster by itself
  row("barrier.cluster.wait", "acquire aligned", "", DOES { emu_barrier(t.line(op)); });
  row("bar.warp.sync", "", "a", DOES {
    static constexpr Collective syncwarp = {"__syncwarp", 0, [](int, uint64_t) {}, Collective::MEETS_ANYWHERE};
    take_part(syncwarp, nullptr, t.line(op), t.get<u32>(op.x[0]));
  });

  row("shfl.sync.up.b32", "", "p a a a a", shuffle, UP);
  row("shfl.sync.down.b32", "", "p a a a a", shuffle, DOWN);
  row("shfl.sync.bfly.b32", "", "p a a a a", shuffle, BUTTERFLY);
  row("shfl.sync.idx.b32", "", "p a a a a", shuffle, INDEXED);
  row("vote.sync.all.pred", "", "d a a", vote, ALL);
  row("vote.sync.any.pred", "", "d a a", vote, ANY);
  row("vote.sync.uni.pred", "", "d a a", vote, UNIFORM);
  row("vote.sync.ballot.b32", "", "d a a", vote, BALLOT);
  row("match.any.sync.b32|b64", "", "d a a", DOES {
    const Poll all = poll(t, op, op.types[0].extended(t.r[op.x[1]]), op.x[2]);
    t.set(op.x[0], all.lanes_where([&](u64 value) { return value == all.own; }));
  });
  row("match.all.sync.b32|b64", "", "p a a", DOES {
    const Poll all = poll(t, op, op.types[0].extended(t.r[op.x[2]]), op.x[3]);
    const bool agree = !all.lanes_where([&](u64 value) { return value != all.own; });
    t.set(op.x[0], agree ? all.lanes : 0), t.set(op.x[1], agree);
  });
  row("elect.sync", "", "p a", DOES {
    const int leader = __builtin_ctz(poll(t, op, 0, op.x[2]).lanes);
    t.set(op.x[0], leader), t.set(op.x[1], leader == emu_position.lane);
  });
  row("activemask.b32", "", "d", DOES {
    static constexpr Collective census = {"activemask", 0, share_values, Collective::TAKES_WHOEVER_CAME};
    Poll operands = {};
    take_part(census, &operands, t.line(op));
    t.set(op.x[0], operands.lanes);
  });
  reduces("add.u32|s32", [](s64 a, s64 b) { return a + b; });
  reduces("min.u32|s32", [](s64 a, s64 b) { return std::min(a, b); });
  reduces("max.u32|s32", [](s64 a, s64 b) { return std::max(a, b); });
  reduces("and.b32", [](s64 a, s64 b) { return a & b; });
  reduces("or.b32", [](s64 a, s64 b) { return a | b; });
  reduces("xor.b32", [](s64 a, s64 b) { return a ^ b; });
}

}  // namespace ptx
