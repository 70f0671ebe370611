"""What the tests of the PTX front end share."""

import numpy as np

from attnladder.emulator import RawKernel
from attnladder.optimized.gpu.emulator.ptx import nvcc
from support import missing

# %t is the thread, and %x the address of its own 32 bytes of the argument. The body is on line 11.
TEMPLATE = """.version 8.7
.target sm_90a
.address_size 64
.visible .entry f(.param .u64 data) {
  .reg .b32 %t, %a, %b, %c, %d; .reg .b64 %x, %A, %B, %C, %D; .reg .pred %p;
  .shared .align 16 .b8 tile[256];
  ld.param.u64 %x, [data];
  mov.u32 %t, %tid.x;
  mad.wide.u32 %x, %t, 32, %x;
  // the body
BODY
  ret;
}
"""


def ptx_with(body):
    return TEMPLATE.replace("BODY", body)


def run_ptx(body, threads=32, blocks=1, data=None, **options):
    """Returns the argument, four 64-bit words for each thread, and the counts."""
    data = np.zeros((threads, 4), np.uint64) if data is None else data
    counts = RawKernel.from_ptx(ptx_with(body), "f")((blocks,), (threads,), (data,), **options)
    return data, counts


def cuda(code, name="f", options=(), arch="sm_80"):
    if reason := nvcc.why_unavailable():
        missing(reason)
    return RawKernel(code, name, options, arch=arch)
