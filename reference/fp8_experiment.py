"""Another name for `python -m attnladder.bench.fp8_error`, which released docs give."""

import runpy

if __name__ == "__main__":
    runpy.run_module("attnladder.bench.fp8_error", run_name="__main__")
