"""Prints, as JSON, how the GPU's instructions compare with the emulator's.

Usage: compare_instructions.py [OPERANDS_AND_RESULTS.npz]
"""

import json
import sys

import cupy

from attnladder.optimized.gpu.nvidia import comparison
from attnladder.optimized.gpu.runtime import device
from attnladder.optimized.gpu.runtime.driver import encode_tensor_map

if __name__ == "__main__":
    calls = cupy.RawKernel, cupy.asarray, cupy.asnumpy, lambda x: x.data.ptr, encode_tensor_map
    gpu = comparison.Device(device.current().capability, *calls)
    records = comparison.compare(gpu, *sys.argv[1:])
    print(json.dumps(records, indent=2))
    sys.exit(not all(record["equal"] for record in records))
