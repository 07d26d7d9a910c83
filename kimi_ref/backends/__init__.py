"""Real backends and exported graphs, each turned into traces for the judge."""

from kimi_ref.backends.base import Backend, Capabilities, Options
from kimi_ref.backends.checking import check
from kimi_ref.backends.deviation import Deviation
from kimi_ref.backends.registry import backend_names, get_backend
from kimi_ref.backends.results import CheckResult, Run
from kimi_ref.backends.shapes import Shape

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
