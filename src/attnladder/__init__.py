"""Attention from compiler IR down to GPU lanes, each rung checked against the one below."""

from attnladder.api import attention
from attnladder.reference.precision import Precision
from attnladder.testing import assert_attention_close

__all__ = ["Precision", "assert_attention_close", "attention"]
