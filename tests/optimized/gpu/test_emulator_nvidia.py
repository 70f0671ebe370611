"""NVIDIA's instructions in the emulator. Each kernel has planted bugs, which `bug` turns on."""

import re
from functools import cache

import numpy as np
import pytest

from attnladder.emulator import KernelFault, RawKernel
from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.reference.core.formats import F16, F32
from attnladder.reference.lanes.instructions import INSTRUCTIONS, ldmatrix_x4

# Two warps pass 4 tiles of 64 chunks through two slots, and each adds up what the other copied.
COPIES = """
__global__ void f(int bug, const Words<4>* x, unsigned* out, int step) {
  __shared__ Words<4> slots[2][64];
  const int t = threadIdx.x;
  copy_async(&slots[0][t], bug == SKEWED ? (const char*)x + 8 : (const char*)(x + t));  // first
  commit_copies();
  for (int n = 0; n < 4; n++) {
    if (n < 3 || bug == OVERRUN) copy_async(&slots[(n + 1) % 2][t], x + 64 * (n + 1) + t);  // copy
    if (bug != NO_COMMIT) commit_copies();
    if (bug == SHORT_WAIT) wait_copies<2>();
    else if (bug != LATE_WAIT) wait_copies<1>();
    if (bug != NO_FIRST_BARRIER) __syncthreads();
    if (bug == LATE_WAIT) wait_copies<1>();
    const Words<4>* row = &slots[n % 2][(t / 32 ^ 1) * 32 + t * step % 32];
    if (bug == HALF_A_WARP && t % 32 >= 16) return;
    const Words<4> loaded = load_matrices(bug == GLOBAL_ROWS ? x : row);  // load
    for (int i = 0; i < 4; i++) out[4 * t + i] += loaded.word[i];
    if (bug != NO_SECOND_BARRIER) __syncthreads();
  }
}"""

# One warpgroup passes 6 tiles of 64 x 64 through two slots, to two that take turns to sum A @ tile.
RING = """
struct Shared { char tiles[2][8192]; Barrier full[2], empty[2]; int token; };
struct Maps { int unused; TensorMap tiles; };

__global__ void f(int bug, const char* x, const Words<4>* a, float* out,
                  const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const int group = threadIdx.x / 128, t = threadIdx.x % 128;
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < 2 - (bug == NO_INIT); slot++) {
      barrier_init(&s.full[slot], 128);
      barrier_init(&s.empty[slot], bug == ONE_WARP_RELEASES ? 2 : 8);
    }
    for (int i = 0; i < 9 && bug == UNSEEN_PHASE; i++) barrier_arrive(s.empty);  // twice
    s.token = 0;
  }
  if (bug != EARLY_USE) __syncthreads();
  if (group == 0) {
    shrink_registers<40>();
    for (int n = 0; n < 6 + (bug == STRAY_BOX); n++) {
      const int parity = (n / 2 + 1) % (bug == RAW_PARITY ? 4 : 2);
      if (bug != NO_EMPTY_WAIT) barrier_wait(&s.empty[n % 2], parity);  // empty
      char* tile = s.tiles[n % 2];
      if (n == 1) {
        for (int i = t; i < 512; i += 128) {
          copy_async(tile + (16 * i ^ i / 8 % 8 * 16), x + 8192 * n + 16 * i);
        }
        commit_copies();
        if (bug == EARLY_PROXY_FENCE) fence_async_proxy();
        wait_copies<0>();
        if (bug != EARLY_PROXY_FENCE && bug != READERS_FENCE) fence_async_proxy();
      } else if (t == 0) {
        if (bug != NO_EXPECT) barrier_expect(&s.full[n % 2], 8192 + (bug == TOO_MANY_BYTES));
        copy_box(tile, &maps.tiles, bug == ODD_COLUMN, 64 * n, 0, 0, &s.full[n % 2]);  // box
      }
      barrier_arrive(&s.full[n % 2]);
    }
    return;
  }
  if (bug == GREEDY) grow_registers<240>();
  else grow_registers<232>();
  if (group == 2 && bug != NO_TOKEN) named_arrive(1, 256);
  Words<4> operand = a[t];
  out += blockIdx.x * 256 * 32;
  float acc[32] = {};
  for (int n = 0; n < 6; n++) {
    if (bug != SKIPPED_WAIT || n != 4) barrier_wait(&s.full[n % 2], n / 2 % 2);
    if (bug == READERS_FENCE) fence_async_proxy();
    named_sync(group, bug == OTHER_COUNT ? 384 : 256);  // turn
    if (t == 0 && bug != LATE_TOKEN) s.token++;
    named_arrive(3 - group, 256);
    if (t == 0 && bug == LATE_TOKEN) s.token++;  // token
    if (bug != NO_FENCE && (bug != ONE_FENCE || n == 0)) wgmma_fence();
    if (bug == A_AFTER_FENCE) operand.word[0] = 0;
    for (int step = 0; step < 4; step++) {
      unsigned long long b = shared_address(s.tiles[n % 2]) / 16 + 128 * step + (bug == MID_ATOM);
      b |= 1ull << 62;
      b |= (bug == FAR_STRIDE ? 2048ull : 64ull) << 32 | (bug == BASE_OFFSET ? 1ull << 49 : 0);
      if (bug == THREE_WARPS && t >= 96) return;
      wgmma<F16>(operand, b + (bug == OWN_DESCRIPTOR && t), acc, true);  // wgmma
    }
    if (bug != NO_COMMIT) wgmma_commit();
    if (bug == A_IN_FLIGHT) operand.word[t % 4] = 0;  // operand
    if (bug == EARLY_RELEASE && t % 32 == 0) barrier_arrive(&s.empty[n % 2]);
    if (bug == SHORT_WAIT) wgmma_wait<1>();
    else wgmma_wait<0>();
    if (bug == LANE_LEFT_BEHIND && t == 1) acc[0] += s.tiles[n % 2][0];
    if (bug == SKIPPED_WAIT && n == 4) barrier_wait(&s.full[0], 0);
    if (bug != EARLY_RELEASE && t % (bug == ONE_WARP_RELEASES ? 128 : 32) == 0) {
      barrier_arrive(&s.empty[n % 2]);
    }
    for (int i = 0; i < 32; i++) out[(threadIdx.x - 128) * 32 + i] = acc[i];  // result
  }
}"""
BUGS = ["NONE", *sorted(set(re.findall(r"bug [!=]= (\w+)", COPIES + RING)))]
WGMMA = INSTRUCTIONS["WGMMA_F32_64x64x16_F16"]


@cache
def kernel(code, trace):
    header = sources.text("nvidia/hopper.cuh", {bug: BUGS.index(bug) for bug in BUGS})
    return RawKernel(f'{header}#line 1 "planted.cu"\n{code}', "f", trace=trace)


def run_copies(bug="NONE", trace=True, step=1):
    x = np.arange(4 * 64 * 8, dtype=np.uint16).reshape(4, 2, 32, 8)
    out = np.zeros((2, 32, 8), np.uint16)
    arguments = BUGS.index(bug), x, out.view(np.uint32), step
    counts = kernel(COPIES, trace)((1,), (64,), arguments)
    rows, columns = ldmatrix_x4(trans=False).coordinates
    return (out == x.sum(0)[::-1, rows * step % 32, columns]).all(), counts


def run_ring(bug="NONE", trace=True):
    rng = np.random.default_rng(0)
    a, x = (rng.integers(-4, 5, shape).astype(F16) for shape in ((64, 16), (1, 1, 6 * 64, 64)))
    encoded = bytes(64) + encode_tensor_map(x.ctypes.data, 2, x.shape, x.strides, 64)
    out = np.zeros((2, 2, 128, 32), F32)
    arguments = BUGS.index(bug), x, a[WGMMA.a.coordinates], out, np.frombuffer(encoded, "V192")
    counts = kernel(RING, trace)((2,), (384,), arguments, shared_mem=16424)
    expected = a.astype(F32) @ x.reshape(-1, 16, 64).astype(F32).sum(0)
    return (out == expected[WGMMA.d.coordinates]).all(), counts


def assert_fault(run, bug, message, mark):
    with pytest.raises(KernelFault, match=message) as caught:
        run(bug)
    assert str(caught.value).splitlines()[1].endswith(f"// {mark}")
    assert run()[0]  # and nothing of it is left


@pytest.mark.parametrize(("step", "conflicts"), [(1, 0), (2, 1), (4, 3), (0, 0)])
def test_copies_and_ldmatrix_are_counted(step, conflicts):
    right, counts = run_copies(step=step)
    assert right
    assert counts.shared_bytes_read == counts.shared_bytes_written == 4096
    assert counts.global_bytes_read == 2 * 4096  # the tiles, and `out` four times
    assert counts.bank_conflicts == 4 * 2 * 4 * conflicts  # tiles, warps, matrices


@pytest.mark.parametrize(
    ("bug", "message", "mark"),
    [
        ("SHORT_WAIT", "missing wait: thread 0 reads byte 512 .* a copy in flight", "load"),
        ("NO_COMMIT", "missing wait", "load"),
        ("LATE_WAIT", "missing wait", "load"),
        ("NO_FIRST_BARRIER", "missing barrier: a copy .* thread 0 read", "first"),
        ("NO_SECOND_BARRIER", "missing wait: thread 32 reads byte 0", "load"),
        ("OVERRUN", "out of bounds: thread 0 reads 16 bytes at byte 4096", "copy"),
        ("SKEWED", "misaligned", "first"),
        ("HALF_A_WARP", "divergent ldmatrix: thread 0 needs thread 16", "load"),
        ("GLOBAL_ROWS", "gives argument 1 for shared memory", "load"),
    ],
)
def test_faults_of_a_pipeline(bug, message, mark):
    assert_fault(run_copies, bug, message, mark)


# Either side may make the proxy fence. And one thread may free a stage for its whole warpgroup, as
# in CUTLASS's pipelines, if only wgmma has read it.
@pytest.mark.parametrize("bug", ["NONE", "READERS_FENCE", "ONE_WARP_RELEASES"])
def test_a_sound_ring_raises_no_alarm(bug):
    right, counts = run_ring(bug)
    assert right
    assert counts.matrix_instructions == {WGMMA.name: 2 * 2 * 6 * 4}  # blocks, groups, tiles, steps
    assert counts.shared_bytes_written == 2 * (6 * 8192 + 13 * 4)
    assert counts.shared_bytes_read == 2 * (2 * 6 * 8192 + 12 * 4)


@pytest.mark.parametrize(
    ("bug", "message", "mark"),
    [
        ("NO_INIT", "uses an mbarrier before barrier_init", "empty"),
        ("EARLY_USE", "missing barrier: thread .* reads byte 16400 .* thread 0 wrote", "empty"),
        ("NO_EMPTY_WAIT", "missing wait", "box"),
        ("SKIPPED_WAIT", "missing wait: a wgmma .* a copy in flight", "wgmma"),
        ("NO_EXPECT", "missing wait: a wgmma .* a copy in flight", "wgmma"),
        ("TOO_MANY_BYTES", "deadlock: .* 8 of 8 arrivals.* 0 of 128 arrivals and 1 bytes", "empty"),
        ("STRAY_BOX", "ends with a TMA copy in flight", "box"),
        ("ODD_COLUMN", "misaligned: .* from column 1", "box"),
        ("EARLY_PROXY_FENCE", "missing proxy fence: a wgmma of thread 128 reads", "wgmma"),
        ("EARLY_RELEASE", "missing wait: a copy .* a wgmma in flight still reads", "box"),
        ("LANE_LEFT_BEHIND", "missing barrier: a copy .* which thread 129 read", "box"),
        ("UNSEEN_PHASE", "missing wait: thread 0 arrives for a new phase", "twice"),
        ("RAW_PARITY", "bad operand: .* waits for parity 2", "empty"),
        ("GREEDY", "deadlock: .* thread 256 waits for 240 registers", "empty"),
        ("NO_TOKEN", "deadlock: .* named barrier 1, which has 128 of 256", "empty"),
        ("OTHER_COUNT", "divergent barrier: .* for (256|384) threads, and others", "turn"),
        ("LATE_TOKEN", "missing barrier: thread 256 reads .* thread 128 wrote", "token"),
        ("NO_FENCE", "missing wgmma_fence: .* none before its first", "wgmma"),
        ("ONE_FENCE", "missing wgmma_fence: thread 128 has touched", "wgmma"),
        ("A_AFTER_FENCE", "missing wgmma_fence: thread 128 has touched", "wgmma"),
        ("A_IN_FLIGHT", "missing wait: .* writes a register of a wgmma in flight", "operand"),
        ("SHORT_WAIT", "missing wait: .* reads a register of a wgmma in flight", "result"),
        ("NO_COMMIT", "missing wait: .* reads a register", "result"),
        ("THREE_WARPS", "divergent wgmma: thread 128 needs thread 224", "wgmma"),
        ("OWN_DESCRIPTOR", "divergent wgmma: .* different descriptors", "wgmma"),
        ("BASE_OFFSET", "not modelled: .* has a base offset", "wgmma"),
        ("MID_ATOM", "not modelled: .* swizzle atom", "wgmma"),
        ("FAR_STRIDE", "out of bounds: .* at byte 32768 of dynamic shared memory", "wgmma"),
    ],
)
def test_faults_of_a_ring(bug, message, mark):
    assert_fault(run_ring, bug, message, mark)


@pytest.mark.parametrize(
    ("run", "bug"),
    [
        (run_copies, "SHORT_WAIT"),
        (run_copies, "LATE_WAIT"),
        (run_ring, "SHORT_WAIT"),
        (run_ring, "EARLY_RELEASE"),
        (run_ring, "SKIPPED_WAIT"),
        (run_ring, "A_IN_FLIGHT"),
    ],
)
def test_results_come_late_even_without_tracing(run, bug):
    assert run(trace=False)[0]
    assert not run(bug, trace=False)[0]


def test_a_fault_of_the_protocol_needs_no_tracing():
    with pytest.raises(KernelFault, match="ends with a TMA copy in flight") as caught:
        run_ring("STRAY_BOX", trace=False)
    assert caught.value.line == 0


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"address": 8}, "16-byte boundaries"),
        ({"strides": (0, 0, 136, 2)}, "16-byte boundaries"),
        ({"strides": (0, 0, -128, 2)}, "strides from 0"),
        ({"strides": (0, 0, 256, 4)}, "the last stride"),
        ({"shape": (1, 1, 0, 64)}, "4 sizes from 1"),
        ({"box_rows": 257}, "from 1 to 256"),
    ],
)
def test_a_tensor_map_has_the_drivers_limits(changed, message):
    given = {"address": 16, "shape": (1, 1, 8, 64), "strides": (0, 0, 128, 2), "box_rows": 8}
    assert len(encode_tensor_map(itemsize=2, **given)) == 128
    with pytest.raises(ValueError, match=message):
        encode_tensor_map(itemsize=2, **given | changed)
