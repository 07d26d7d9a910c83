"""Real backends and exported graphs, each turned into traces for the judge."""

from kimi_ref.backends.base import Backend, Capabilities, Options
from kimi_ref.backends.checking.driver import check
from kimi_ref.backends.checking.results import CheckResult, Run
from kimi_ref.backends.checking.shapes import Shape
from kimi_ref.backends.deviation import Deviation
from kimi_ref.backends.registry import backend_names, get_backend

__all__ = [
    "Backend",
    "Capabilities",
    "CheckResult",
    "Deviation",
    "Options",
    "Run",
    "Shape",
    "backend_names",
    "check",
    "get_backend",
]
