"""What several test files share."""

import importlib
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def missing(reason):
    """Skip for want of a tool, except in CI, which must have them all."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must install it", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def peer(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"{name} is not installed")


def shared_file(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"the public test file shared/{relative} is not beside the checkout")
    return path
