"""Bad PTX, bad launches and kernels that go wrong. No NVIDIA package is needed."""

import linecache
import random
import re
import signal
import time

import numpy as np
import pytest

from attnladder.emulator import CompileError, KernelFault, RawKernel
from attnladder.optimized.gpu.emulator import progress
from attnladder.optimized.gpu.emulator.ptx import nvcc
from attnladder.optimized.gpu.emulator.ptx.resources import Resources
from support.gpu.ptx import ptx_with, run_ptx

SLOT = "mov.u32 %a, tile; mad.lo.u32 %a, %t, 4, %a; xor.b32 %b, %a, 128;"  # own, and another's
FIRST_THREADS = "mad.wide.s32 %x, %t, -32, %x;"


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("trap;\ntex.1d.v4.f32.s32 %a, [%x];", "tex.1d.v4.f32.s32 is unknown", 12),
        ("add.rq.f32 %a, %a, %a;", "add.rq.f32 is unknown", 11),
        ("\nadd.s32 %a, %a;", "does not take these operands", 12),
        ("add.s32 %a, %a, %nobody;", "`%nobody` is not declared", 11),
        ("bra nowhere;", "no label `nowhere`", 11),
        ("ld.global.v4.b32 {%a, %b}, [%x];", r"lists of \[4\] registers", 11),
        ("ld.global.b32 %a, [%x;", "malformed", 11),
        ("mma.sync.aligned.m16n9k16.row.col.f32.f16.f16.f32 {%a}, {%a}, {%a}, {%a};", "shape", 11),
        ("call f;", "wrong number|recursive", 11),
        (".local .b8 huge[999999999]; mov.u64 %A, huge;", "local memory takes", 11),
        ("{" * 99, "nested more than", 11),
    ],
)
def test_what_cannot_run_is_refused_with_its_line_before_anything_runs(body, message, line):
    with pytest.raises(CompileError, match=rf"kernel\.ptx:{line}: .*({message})"):
        RawKernel.from_ptx(ptx_with(body), "f")


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("ld.global.u32 %a, [%x+32];", "out of bounds: thread 63 reads 4 bytes at byte 2048", 11),
        ("ld.shared.u32 %a, [tile+256];", "byte 256 of shared `tile`, which has 256", 11),
        ("ld.global.v2.u32 {%a, %b}, [%x+4];", "misaligned", 11),
        (f"{SLOT} st.shared.u32 [%a], %t;\nld.shared.u32 %c, [%b];", "missing barrier", 11),
        (f"{FIRST_THREADS}\nst.global.u32 [%x], %t;", "missing barrier: .* of argument 0", 12),
        ("mov.u32 %a, %ctaid.x;\nst.global.u32 [%x], %a;", "race between blocks", 12),
        ("ld.global.u32 %a, [%x];\nst.global.u32 [%x], 0;", "race between blocks", 11),
        ("again:\nbra again;", "endless loop", 12),
        ("again: bar.sync 0; bra again;", "endless loop", 11),
        ("\nbar.sync 1, 96;", "deadlock: .* 64 of 96 threads", 12),
        ("cp.async.ca.shared.global [tile], [%x], 4;", "missing wait", 11),
    ],
)
def test_faults(body, message, line):
    with pytest.raises(KernelFault, match=message) as caught:
        run_ptx(body, threads=64, blocks=2, max_steps=100_000)
    assert (caught.value.file, caught.value.line) == ("kernel.ptx", line)


def test_the_bytes_that_a_widened_load_drops_may_be_unwritten():
    write = "st.shared.v2.u32 [tile], {1, 2}; st.shared.u32 [tile+8], 3;"
    read = "ld.shared.v4.u32 {%a, %b, %c, %d}, [tile];"
    three_words = '.pragma "used_bytes_mask 4095";'
    _, counts = run_ptx(f"{write} {three_words} {read}", threads=1)
    assert counts.shared_bytes_read == 16
    for faulty in read, f"{three_words} {read} {read}", f'.pragma "used_bytes_mask 0x1fff"; {read}':
        with pytest.raises(KernelFault, match=r"unwritten shared memory: .* byte 12 "):
            run_ptx(f"{write} {faulty}", threads=1)


def test_a_fault_quotes_the_line_of_a_notebook_s_cell(monkeypatch):
    monkeypatch.setitem(linecache.cache, "/no/cell.py", (0, None, ["a\n", "  stop()\n"], ""))
    ptx = ptx_with(".loc 1 2 0\ntrap;") + '.file 1 "/no/cell.py"\n'
    with pytest.raises(KernelFault, match=r"cell\.py:2: stop\(\)"):
        RawKernel.from_ptx(ptx, "f")((1,), (1,), (np.zeros(4, np.uint64),))


def test_atomics_and_writes_of_one_value_are_no_race():
    body = f"{FIRST_THREADS} st.global.u32 [%x], 7; red.global.add.u32 [%x+8], 1;"
    data, _ = run_ptx(body, threads=64, blocks=3)
    assert data[0, :2].tolist() == [7, 192]


def test_a_launch_that_starts_again_to_watch_an_array_is_undone_first():
    data, counts = run_ptx("ld.global.u32 %a, [%x]; add.u32 %a, %a, 1; st.global.u32 [%x], %a;")
    assert (data[:, 0] == 1).all()
    assert counts.global_bytes_read == counts.global_bytes_written == 128


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (4, 4), (8, 8), (32, 32)])
def test_sectors_show_coalescing(stride, sectors):
    address = f"mad.wide.s32 %x, %t, {stride - 32}, %x;"
    _, counts = run_ptx(f"{address} ld.global.u32 %a, [%x]; ld.global.u32 %a, [%x];", threads=64)
    assert (counts.global_sectors_read, counts.global_sectors_written) == (4 * sectors, 0)
    assert run_ptx(f"{address} st.global.u32 [%x], 1;")[1].global_sectors_written == sectors


@pytest.mark.parametrize(
    ("registers", "threads", "shared", "blocks", "limit"),
    [
        (168, 128, 0, 3, "registers"),
        (32, 128, 48 << 10, 3, "shared memory"),
        (16, 1024, 0, 2, "warps"),
        (16, 32, 0, 32, "blocks"),
        (72, 1024, 0, 0, "registers"),
    ],
)
def test_occupancy_on_an_a100(registers, threads, shared, blocks, limit):
    found = Resources("sm_80", registers, 0, 0, 0, 0).occupancy(threads, shared)
    assert (found.blocks, found.limited_by) == (blocks, (limit,))
    assert found.share == blocks * threads / 2048


def test_wrong_arguments(monkeypatch):
    kernel = RawKernel.from_ptx(ptx_with(""), "f")
    with pytest.raises(TypeError, match="takes 1 arguments, not 0"):
        kernel((1,), (1,), ())
    with pytest.raises(TypeError, match="argument 0 must be"):
        kernel((1,), (1,), (1.5,))
    with pytest.raises(CompileError, match="no kernel named g; its entries are f"):
        RawKernel.from_ptx(ptx_with(""), "g")
    with pytest.raises(CompileError, match=r"kernel\.ptx:1"):
        RawKernel.from_ptx("__global__ void f() {}", "f")
    with pytest.raises(ValueError, match="arch is 'gfx942'"):
        RawKernel("", "f", arch="gfx942")
    monkeypatch.setattr(nvcc, "_PACKAGE", "a-package-that-is-not-installed")
    with pytest.raises(ValueError, match=r"attnladder\[ptx\]"):
        RawKernel("", "f", arch="sm_80")((1,), (1,), ())


def test_ctrl_c_stops_a_block_that_never_ends():
    run_ptx("")
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_ptx("again: bra again;", max_steps=1 << 34)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert (run_ptx("st.global.u32 [%x], 1;")[0][:, 0] == 1).all()


def test_a_long_launch_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # so that rich takes stderr for a terminal
    monkeypatch.setenv("TERM", "xterm")
    run_ptx("", blocks=3)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    run_ptx("", blocks=3)
    assert re.search(r"emulating f.*1/3", capsys.readouterr().err)


VARIED = f"""{SLOT} .loc 1 5 3
  .local .align 4 .b8 own[16]; st.local.v2.u32 [own+8], {{%t, 0f3F800000}};
  again: cp.async.ca.shared.global [%a], [%x+4], 4, 4; cp.async.wait_all; bar.sync 0;
  ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{%c, %d}}, [tile+16];
  mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {{%c, %d}}, {{%c, %d}}, {{%c}}, {{%d, %d}};
  {{ .reg .pred q; shfl.sync.up.b32 %c|q, %c, 1, 0, -1; @!q mov.b64 %A, {{%c, %d}}; }}
  atom.global.cas.b32 %d, [%x], 0, 1; setp.eq.u32 %p, %d, 0; bar.sync 0; @%p bra again;"""


def test_mutated_ptx_runs_or_is_refused_and_nothing_else():
    run_ptx(VARIED, threads=64)
    rng, outcomes = random.Random(0), {"ran": 0, CompileError: 0, KernelFault: 0}
    tokens = re.findall(r"[\w%]+|\s+|.", ptx_with(VARIED))
    extras = [
        "-1",
        "0",
        "4294967295",
        "9" * 30,
        "0x",
        "_",
        '"',
        "/*",
        "\0",
        "é",
        "|",
        "!",
        "<",
        "(",
    ]
    for _ in range(600):
        mutant = list(tokens)
        at, other = rng.randrange(len(tokens)), rng.choice(rng.choice([tokens, extras]))
        # Half of the changes put a word where one of its kind was, and so get past the parser.
        alike = rng.choice([x for x in tokens if x[0] == tokens[at][0] or x.isdigit()])
        mutant[at] = rng.choice(["", other, other + tokens[at], alike, alike, alike])
        start = time.process_time()
        try:
            kernel = RawKernel.from_ptx("".join(mutant), "f")
            kernel((1,), (64,), (np.zeros((64, 4), np.uint64),), max_steps=20_000)
            outcomes["ran"] += 1
        except (CompileError, KernelFault) as error:
            outcomes[type(error)] += 1
            assert "crash" not in str(error), "".join(mutant)  # noqa: PT017
        except TypeError as error:  # its parameter has changed
            assert "argument" in str(error)  # noqa: PT017
        assert time.process_time() - start < 5, "".join(mutant)
    assert all(outcomes.values())


def test_instructions_are_counted_for_each_thread():
    ptx = """.version 8.0\n.target sm_80\n.address_size 64
    .visible .entry f() {
      .reg .b32 %r; .reg .pred %p;
      mov.u32 %r, 0;
    again:
      add.u32 %r, %r, 1;
      setp.lt.u32 %p, %r, 10;
      @%p bra again;
      exit;
    }"""
    assert RawKernel.from_ptx(ptx, "f")((2,), (5,), ()).instructions == 2 * 5 * (1 + 3 * 10 + 1)
