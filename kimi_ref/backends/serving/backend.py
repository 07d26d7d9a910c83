"""The base of backends that run a serving engine, in a process and an environment of its own."""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from safetensors.torch import save_file
from torch import Tensor

from kimi_ref.backends.base import Backend, Capabilities, Options
from kimi_ref.backends.serving.jobs import checked_workload
from kimi_ref.backends.serving.process import EngineError, WorkerProcess
from kimi_ref.backends.serving.served import in_request_order, tally
from kimi_ref.backends.serving.worker import Setup
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.run.reloading import is_edited
from kimi_ref.weights.loading.loader import load, origin_of
from kimi_ref.weights.writing.writer import write_checkpoint

TIME_LIMIT = 600.0  # seconds, for loading the engine and for each run
MAX_TOKENS = 4096
# Where an error was raised. Triton's interpreter is not among these: it reports a kernel's faults.
_OUR_CODE = re.compile(r"\w+ at (backends/(vllm|sglang|nemo|serving|recording)|parity/dumps)/")


def _is_quantised(folder: Path) -> bool:
    document = read_json(folder / "config.json")
    parts = (document, document.get("text_config") or {})
    return any(part.get("quantization_config") for part in parts)


class ServingBackend(Backend):
    """An artifact is a checkpoint folder. The engine is loaded by the first run."""

    remote = serves = True
    tested: ClassVar[str] = ""  # the version that our driving and stand-ins were written for
    engine: ClassVar[str]  # "module:class" of its `worker.Engine`
    precisions: ClassVar[tuple[str, ...]] = ("bfloat16", "float16", "float32")  # the default first
    environment: ClassVar[Mapping[str, str]] = {}  # set for the engine, with or without a GPU

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        super().__init__(model, artifact, options)
        self.precision = precision = self.options.precision or self.precisions[0]
        if os.name != "posix":
            raise InputError(f"{self.name}: is started only on Linux and macOS; check its server")
        if precision not in self.precisions:
            raise InputError(f"precision: {self.name} runs in {', '.join(self.precisions)}")
        if (heads := model.config.text.mla.heads) % self.options.ranks:
            raise InputError(f"ranks: {self.options.ranks} do not divide the {heads} heads")
        if artifact and not (artifact / "config.json").is_file():
            raise InputError(f"{artifact}: {self.name} loads a checkpoint folder")
        self._scratch = TemporaryDirectory(prefix="kimi-ref-", ignore_cleanup_errors=True)
        self._time_limit = self.options.time_limit or TIME_LIMIT
        self._stand_ins, self._reached = set[str](), Counter[str]()
        self._loaded, self._decoded = False, False
        self._cannot_load: Exception | None = None
        self._worker = self._start()
        try:
            found = self._worker.ask("describe", TIME_LIMIT, package=self.packages[0])
        except (InputError, EngineError, TimeoutError) as error:
            raise InputError(
                f"{self.name}: {error}; give --python the interpreter of an environment with "
                f"{self.packages[0]}, such as the one that scripts/setup-engines builds"
            ) from error
        self._version, self.interpreted = found["version"], not found["gpu"]
        if not (self.interpreted or self.options.precision):
            self.precision = precision = "bfloat16"  # GPU kernels seldom take float32
        self.capabilities = Capabilities(traffic=True, steps=True, max_tokens=MAX_TOKENS)
        folder = str(self.checkpoint(Path(self._scratch.name) / "checkpoint"))
        ranks, corrections = self.options.ranks, list(self.options.corrections)
        self._setup = Setup(
            folder,
            precision,
            self.interpreted,
            ranks,
            corrections,
            MAX_TOKENS,
            self.options.page_size,
        )

    def checkpoint(self, unused: Path) -> Path:
        """The folder that the engine loads: the user's own, or else one written at `unused`."""
        origin = origin_of(self.model)
        edited = origin is None or is_edited(self.model)
        folder = self.artifact or (origin.folder if origin and not edited else None)
        # Quantised experts run only in compiled kernels.
        self._decoded = bool(folder and self.interpreted and _is_quantised(folder))
        if folder and not self._decoded:
            return folder.absolute()
        source = load(self.artifact, on_demand=True) if self.artifact else self.model
        write_checkpoint(source, unused, decoded=self.interpreted or edited)
        return unused

    def read(self, trace: Path) -> dict[str, Tensor]:
        """What the engine wrote, under the golden model's names."""
        return {name: value.clone() for name, value in open_dump(trace).items()}

    def _start(self) -> WorkerProcess:
        python = self.options.python or sys.executable
        return WorkerProcess(python, Path(self._scratch.name), self.environment)

    def _ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        """An exception counts against the engine only if our driving of it cannot be the cause."""
        try:
            return self._worker.ask(method, self._time_limit, **arguments)
        except EngineError as error:
            untested = self.tested and self._version.partition("+")[0] != self.tested
            if not (untested or _OUR_CODE.match(str(error))):
                raise
            advice = "serve it and check http://HOST:PORT" if self.serves else "use `record`"
            raise InputError(
                f"{self.name}: kimi-ref could not drive version {self._version}, and was tested "
                f"with {self.tested}. This is no verdict on it; {advice} instead. {error}"
            ) from error

    def _load(self) -> None:
        """A failure to load is the same for every run, so it is not tried again."""
        if self._cannot_load:
            raise self._cannot_load
        if not self._worker.stop.alive:
            self._worker, self._loaded = self._start(), False
        if not self._loaded:
            try:
                setup = asdict(self._setup)
                sizes = self._ask("load", engine=self.engine, setup=setup)
            except (EngineError, TimeoutError) as error:
                self._cannot_load = type(error)(f"while loading: {error}")
                raise self._cannot_load from error
            self._loaded, self.capabilities = True, replace(self.capabilities, **sizes)

    def load(self) -> None:
        with suppress(EngineError, TimeoutError):  # each run reports it
            self._load()

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        workload = checked_workload(self, inputs)
        self._load()
        (folder := Path(self._scratch.name) / "run").mkdir()
        try:
            asked, written = folder / "workload.safetensors", folder / "trace.safetensors"
            save_file(workload.tensors(), asked)
            paths = {"workload": str(asked), "trace": str(written)}
            reply = self._ask("serve", **paths)
            self._stand_ins.update(reply["stand_ins"])
            trace = in_request_order(workload, self.read(written))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self._reached.update(tally(workload, trace))
        self._reached.update(reply["events"])
        return trace

    def weights(self) -> Path | None:
        return self.artifact

    def version(self) -> str | None:
        return self._version

    def stand_ins(self) -> list[str]:
        return sorted(self._stand_ins)

    def notes(self) -> Iterator[str]:
        if self.interpreted:
            yield "there is no GPU, so Triton's kernels were interpreted and compiled ones not run"
        if self.options.ranks > 1:
            yield f"it ran on {self.options.ranks} tensor-parallel ranks"
        if self._decoded:
            yield "the engine was given the checkpoint's weights decoded"
        if self._reached:
            yield "; ".join(f"{what}: {n:,}" for what, n in self._reached.items())

    def close(self) -> None:
        self._worker.stop()
        self._scratch.cleanup()
