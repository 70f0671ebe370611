"""Stand-ins for the libraries that could do a student's work.

A file may import and call them as it loads, since that is how students test their own code, though
it gets no real result. A call from a function that is being graded is refused.
"""

import sys
from collections.abc import Collection
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

LIBRARIES = (
    *("attnladder", "torch", "jax", "flax", "tensorflow", "keras", "mlx", "cupy", "triton"),
    *("scipy", "onnx", "onnxruntime", "transformers", "flash_attn", "xformers"),
)


class Refused(BaseException):
    """Not an Exception, so that `except Exception` in a student's code lets it through."""


class StandIn(ModuleType):
    refusing = False

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> "StandIn":
        if StandIn.refusing:
            raise Refused(f"it calls {self.__name__}, but this work must be your own")
        return self


class _Importer(MetaPathFinder, Loader):
    def __init__(self, libraries: Collection[str]) -> None:
        self._libraries = libraries

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_library = name.partition(".")[0] in self._libraries
        return ModuleSpec(name, self, is_package=True) if is_library else None

    def create_module(self, spec: ModuleSpec) -> StandIn:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def replace_libraries(but: Collection[str] = ()) -> None:
    sys.meta_path.insert(0, _Importer(set(LIBRARIES).difference(but)))


def restore_libraries() -> None:
    """For later imports. Triton and the emulator would take a stand-in for PyTorch itself."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Importer)]
    for name in [name for name, module in sys.modules.items() if isinstance(module, StandIn)]:
        del sys.modules[name]
