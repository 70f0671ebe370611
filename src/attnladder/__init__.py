"""Attention from compiler IR down to GPU lanes, each rung checked against the one below.

A name's module is imported when the name is first used. So a call to `attention` does not pay for
the IR reader or the oracle, and `attnladder.reference` works where nothing has been compiled.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_NAMES_IN = {
    "api": ["attention", "attention_backward"],
    "checking": ["check", "probes", "replay"],
    "foreign": ["FP8Bytes"],
    "kv_cache": ["KVCache"],
    "merging": ["merge"],
    "program": ["Program", "load", "parse"],
    "quantizing": ["dequantize", "hadamard_rotate", "quantize"],
    "reference.core.config": ["Config", "Product"],
    "reference.core.errors": [
        "ArgumentError",
        "ArgumentTypeError",
        "AttnladderError",
        "RefusalError",
    ],
    "reference.core.precision": ["Precision"],
    "reference.ir.errors": ["IRError", "RoundingWarning"],
    "reference.oracle.case": ["Case"],
    "reference.oracle.contract": ["Limits"],
    "reference.oracle.mistakes": ["MISTAKES"],
    "reference.oracle.report": ["Report"],
    "testing": ["UndeterminedWarning", "assert_attention_close", "assert_gradients_close"],
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}

__all__ = ["adapters", *_MODULE_OF]

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from attnladder import adapters as adapters
    from attnladder.api import attention as attention
    from attnladder.api import attention_backward as attention_backward
    from attnladder.checking import check as check
    from attnladder.checking import probes as probes
    from attnladder.checking import replay as replay
    from attnladder.foreign import FP8Bytes as FP8Bytes
    from attnladder.kv_cache import KVCache as KVCache
    from attnladder.merging import merge as merge
    from attnladder.program import Program as Program
    from attnladder.program import load as load
    from attnladder.program import parse as parse
    from attnladder.quantizing import dequantize as dequantize
    from attnladder.quantizing import hadamard_rotate as hadamard_rotate
    from attnladder.quantizing import quantize as quantize
    from attnladder.reference.core.config import Config as Config
    from attnladder.reference.core.config import Product as Product
    from attnladder.reference.core.errors import ArgumentError as ArgumentError
    from attnladder.reference.core.errors import ArgumentTypeError as ArgumentTypeError
    from attnladder.reference.core.errors import AttnladderError as AttnladderError
    from attnladder.reference.core.errors import RefusalError as RefusalError
    from attnladder.reference.core.precision import Precision as Precision
    from attnladder.reference.ir.errors import IRError as IRError
    from attnladder.reference.ir.errors import RoundingWarning as RoundingWarning
    from attnladder.reference.oracle.case import Case as Case
    from attnladder.reference.oracle.contract import Limits as Limits
    from attnladder.reference.oracle.mistakes import MISTAKES as MISTAKES
    from attnladder.reference.oracle.report import Report as Report
    from attnladder.testing import UndeterminedWarning as UndeterminedWarning
    from attnladder.testing import assert_attention_close as assert_attention_close
    from attnladder.testing import assert_gradients_close as assert_gradients_close
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULE_OF:
            module = importlib.import_module(f"attnladder.{_MODULE_OF[name]}")
            globals()[name] = getattr(module, name)  # the next use finds it directly
            return globals()[name]
        if name[:1].isalpha() and importlib.util.find_spec(f"attnladder.{name}"):  # a submodule
            return importlib.import_module(f"attnladder.{name}")
        raise AttributeError(f"module 'attnladder' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
