"""The process in the engine's environment. It loads the engine once, then serves workloads."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from kimi_ref.backends.serving import stand_ins
from kimi_ref.backends.serving.loopback import keep_on_loopback
from kimi_ref.errors import InputError

if TYPE_CHECKING:
    from kimi_ref.backends.serving.workload import Workload


@dataclass(frozen=True)
class Setup:
    checkpoint: str
    precision: str
    interpreted: bool  # there is no GPU
    ranks: int  # tensor-parallel
    corrections: list[str]  # the deviations to repair
    max_tokens: int  # of one request
    page_size: int | None = None  # of the cache; None leaves it to the engine


class Engine(Protocol):
    """Built from a `Setup`. It raises `InputError` for what it never claimed to run."""

    def serve(self, workload: Workload, trace: Path) -> dict[str, int] | None:
        """Run from an empty cache, so that a failure replays alone, and write the trace.

        It may count events that no trace shows, such as evictions.
        """


class Worker:
    """Each method answers one kind of message."""

    engine: Engine

    def describe(self, package: str) -> dict[str, Any]:
        if absent := [name for name in (package, "torch") if not find_spec(name)]:
            raise InputError(f"{sys.executable} has no {' and no '.join(absent)}")
        # The usual check starts CUDA, which no process that is forked later could then use.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        import torch

        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:  # a checkout on the path
            version = "unknown"
        return {"version": version, "gpu": torch.cuda.is_available()}

    def load(self, engine: str, setup: dict[str, Any]) -> dict[str, Any]:
        module, _, name = engine.partition(":")
        self.engine = getattr(import_module(module), name)(Setup(**setup))
        return getattr(self.engine, "sizes", {})  # those of `Capabilities` that it chose

    def serve(self, workload: str, trace: str) -> dict[str, Any]:
        from safetensors.torch import load_file

        from kimi_ref.backends.serving.workload import Workload

        events = self.engine.serve(Workload.of(load_file(workload)), Path(trace))
        return {"stand_ins": sorted(stand_ins.USED), "events": events or {}}

    def step(self, inputs: str, trace: str) -> dict[str, Any]:
        """For a trainer, which takes batches."""
        from safetensors.torch import load_file

        self.engine.step(load_file(inputs), Path(trace))  # type: ignore[attr-defined]
        return {}


def raised_at(error: Exception) -> str:
    """The file and line. An error from another process brings them as an attribute."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    here = f"{'/'.join(Path(frame.filename).parts[-3:])}:{frame.lineno}"
    return getattr(error, "raised_at", here)


def _reply(method: Callable[..., dict[str, Any]], arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": method(**arguments)}
    except InputError as refusal:
        return {"refusal": str(refusal)}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__} at {raised_at(error)}: {error}"}


def _track_shared_memory() -> None:
    """Python's tracker frees what ranks share, and then ends. It must survive our group's kill."""
    group = os.getpgrp()
    os.setpgid(0, 0)
    resource_tracker.ensure_running()
    os.setpgid(0, group)


def main(descriptor: int) -> None:
    keep_on_loopback()
    _track_shared_memory()
    worker, connection = Worker(), Connection(descriptor)
    while True:
        message = json.loads(connection.recv_bytes())
        reply = _reply(getattr(worker, message["method"]), message["arguments"])
        connection.send_bytes(json.dumps(reply).encode())


if __name__ == "__main__":
    main(int(sys.argv[1]))
