"""The process-wide switches under which exporters and runtimes are used."""

import gc
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import config as fx_config


@contextmanager
def toolchain() -> Iterator[None]:
    """Import exporters and runtimes only inside this, and trace, convert and load there."""
    # Both would report home from their import on, so these stay set.
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    level, thresholds = logging.root.manager.disable, gc.get_threshold()
    stack_traces = fx_config.do_not_emit_stack_traces
    logging.disable(logging.WARNING)  # about their own internals, which no user can act on
    gc.set_threshold(200_000)  # they make millions of small objects, and keep most
    fx_config.do_not_emit_stack_traces = True  # slow, and they put local paths in the file
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        gc.set_threshold(*thresholds)
        fx_config.do_not_emit_stack_traces = stack_traces
