"""Real backends and exported graphs, each turned into traces for the judge."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kimi_ref.backends.base import Backend, Capabilities, Options
    from kimi_ref.backends.checking.driver import check
    from kimi_ref.backends.checking.results import CheckResult, Run
    from kimi_ref.backends.checking.shapes import Shape
    from kimi_ref.backends.checking.traffic import Request, Traffic
    from kimi_ref.backends.deviation import Deviation
    from kimi_ref.backends.registry import backend_names, get_backend

__all__ = [
    "Backend",
    "Capabilities",
    "CheckResult",
    "Deviation",
    "Options",
    "Request",
    "Run",
    "Shape",
    "Traffic",
    "backend_names",
    "check",
    "get_backend",
]

# Imported on first use: an engine's environment imports its worker from here, and no more.
_HOMES = {
    **dict.fromkeys(["Backend", "Capabilities", "Options"], "base"),
    **dict.fromkeys(["CheckResult", "Run"], "checking.results"),
    **dict.fromkeys(["Request", "Traffic"], "checking.traffic"),
    **dict.fromkeys(["backend_names", "get_backend"], "registry"),
    "Deviation": "deviation",
    "Shape": "checking.shapes",
    "check": "checking.driver",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
