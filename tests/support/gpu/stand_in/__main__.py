"""Runs a script over the stand-in. Usage: python -m support.gpu.stand_in SCRIPT ARGUMENT..."""

import runpy
import sys

from support.gpu.stand_in import install

install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
