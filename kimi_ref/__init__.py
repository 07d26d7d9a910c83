"""The golden model of Moonshot's Kimi family, and the judge that diffs backends against it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kimi_ref.errors import InputError

if TYPE_CHECKING:
    from kimi_ref.backends import check
    from kimi_ref.media import preprocess
    from kimi_ref.parity.dumps.recorder import record
    from kimi_ref.parity.judge import diff
    from kimi_ref.parity.report import Report
    from kimi_ref.parity.tracing import save_trace, trace
    from kimi_ref.weights.loader import load

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Report",
    "check",
    "diff",
    "load",
    "preprocess",
    "record",
    "save_trace",
    "trace",
]

# Imported on first use, so that `import kimi_ref` does not wait for torch.
_HOMES = {
    "Report": "parity.report",
    "check": "backends",
    "diff": "parity.judge",
    "load": "weights.loader",
    "preprocess": "media",
    "record": "parity.dumps.recorder",
    "save_trace": "parity.tracing",
    "trace": "parity.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kimi_ref' has no attribute {name!r}")
    return getattr(import_module(f"kimi_ref.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
