"""The golden model of Moonshot's Kimi family, and the judge that diffs backends against it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kimi_ref.errors import InputError

if TYPE_CHECKING:
    from kimi_ref.backends import check
    from kimi_ref.backends.recording import record
    from kimi_ref.media import preprocess
    from kimi_ref.media.prompts import tokenize
    from kimi_ref.parity.diff import diff
    from kimi_ref.parity.dumps.traffic import Segment
    from kimi_ref.parity.mistakes import MISTAKES, plant
    from kimi_ref.parity.port_weights import compare_weights
    from kimi_ref.parity.port_weights.conversion import compare
    from kimi_ref.parity.probes.combined import probing_inputs
    from kimi_ref.parity.probes.named import probes
    from kimi_ref.parity.report import Report
    from kimi_ref.parity.run.tracing import save_trace
    from kimi_ref.parity.trace import trace
    from kimi_ref.weights.loading.loader import load
    from kimi_ref.weights.writing.writer import write_checkpoint

__version__ = "0.2.0"
__all__ = [
    "MISTAKES",
    "InputError",
    "Report",
    "Segment",
    "check",
    "compare",
    "compare_weights",
    "diff",
    "load",
    "plant",
    "preprocess",
    "probes",
    "probing_inputs",
    "record",
    "save_trace",
    "tokenize",
    "trace",
    "write_checkpoint",
]

# Imported on first use, so that `import kimi_ref` does not wait for torch.
_HOMES = {
    "MISTAKES": "parity.mistakes",
    "Report": "parity.report",
    "Segment": "parity.dumps.traffic",
    "check": "backends",
    "compare": "parity.port_weights.conversion",
    "compare_weights": "parity.port_weights",
    "diff": "parity.diff",
    "load": "weights.loading.loader",
    "plant": "parity.mistakes",
    "preprocess": "media",
    "probes": "parity.probes.named",
    "probing_inputs": "parity.probes.combined",
    "record": "backends.recording",
    "save_trace": "parity.run.tracing",
    "tokenize": "media.prompts",
    "trace": "parity.trace",
    "write_checkpoint": "weights.writing.writer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kimi_ref' has no attribute {name!r}")
    return getattr(import_module(f"kimi_ref.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
