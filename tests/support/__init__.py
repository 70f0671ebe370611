"""What several test files share."""

import importlib
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
SEEDS = range(int(os.environ.get("CHECK_SEEDS", 1)))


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
    """A file of other people's, which is kept beside the checkout and not in it."""
    path = SHARED / relative
    if not path.exists():
        reason = f"../shared/{relative} is not beside the checkout"
        if os.environ.get("CI") and not os.environ.get("WITHOUT_SHARED"):
            pytest.fail(f"{reason}; set WITHOUT_SHARED=1 to go without it", pytrace=False)
        pytest.skip(reason)
    return path


def shared_modules(*folders):
    """Names such as "iree/probe_i8_mask", for the modules in these folders of shared/ir.

    A folder that is missing stands as one name that `shared_file` will not find. So its tests skip
    or fail with the reason, where an empty list would make them vanish.
    """
    return [
        f"{folder}/{stem}"
        for folder in folders
        for stem in sorted(path.stem for path in SHARED.glob(f"ir/{folder}/*.mlir")) or ["*"]
    ]
