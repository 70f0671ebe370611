"""Attention from compiler IR down to GPU lanes, each rung checked against the one below."""

from attnladder import adapters
from attnladder.api import attention
from attnladder.checking import check, probes, replay
from attnladder.foreign import FP8Bytes
from attnladder.kv_cache import KVCache
from attnladder.merging import merge
from attnladder.program import Program, load, parse
from attnladder.quantizing import dequantize, hadamard_rotate, quantize
from attnladder.reference.core.config import Config, Product
from attnladder.reference.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    AttnladderError,
    RefusalError,
)
from attnladder.reference.core.precision import Precision
from attnladder.reference.ir.errors import IRError, RoundingWarning
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Limits
from attnladder.reference.oracle.mistakes import MISTAKES
from attnladder.reference.oracle.report import Report
from attnladder.testing import UndeterminedWarning, assert_attention_close

__all__ = [
    "MISTAKES",
    "ArgumentError",
    "ArgumentTypeError",
    "AttnladderError",
    "Case",
    "Config",
    "FP8Bytes",
    "IRError",
    "KVCache",
    "Limits",
    "Precision",
    "Product",
    "Program",
    "RefusalError",
    "Report",
    "RoundingWarning",
    "UndeterminedWarning",
    "adapters",
    "assert_attention_close",
    "attention",
    "check",
    "dequantize",
    "hadamard_rotate",
    "load",
    "merge",
    "parse",
    "probes",
    "quantize",
    "replay",
]
