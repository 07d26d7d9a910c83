"""Placeholders for packages that SGLang imports on its way to a Kimi model, and never calls."""

import sys
from collections.abc import Collection
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn


def _member(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _Absent(type):
    """A class, so that it can be a base or an annotation. It computes nothing."""

    def __getattr__(cls, name: str) -> type:
        return _member(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"SGLang called {cls.__name__}, which this environment lacks")


class _Package(ModuleType):
    def __getattr__(self, name: str) -> type:
        return _member(self.__name__, name)


def _importer() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""


class AbsentPackages(MetaPathFinder, Loader):
    """Answers only SGLang's imports: other libraries look for these packages, and do without.

    Those in `hidden` fail to import even if they are installed.
    """

    def __init__(self, names: Collection[str], hidden: Collection[str]) -> None:
        self.names, self.hidden = names, hidden

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_absent = name in self.names or name.partition(".")[0] in self.names
        if not (is_absent or name in self.hidden) or not _importer().startswith("sglang"):
            return None
        if not is_absent:
            raise ModuleNotFoundError(f"{name} is hidden from SGLang", name=name)
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Package(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
