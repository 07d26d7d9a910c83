"""One backend's runs: each judged, and those that fail made small and diagnosed."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from kimi_ref.backends.base import Backend
from kimi_ref.backends.checking.drawing import smallest
from kimi_ref.backends.checking.results import Run
from kimi_ref.backends.checking.shapes import Shape, training_labels
from kimi_ref.backends.checking.traffic import Traffic
from kimi_ref.backends.serving.workload import workload_names
from kimi_ref.errors import InputError, is_out_of_memory
from kimi_ref.parity.diff import diff
from kimi_ref.parity.dumps import MalformedTensor
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS
from kimi_ref.parity.port_weights.compare import compare_weights
from kimi_ref.parity.report import Report
from kimi_ref.progress import progress

MAX_FAILURES = 4
ASKED = INPUTS.keys() - {"inputs_embeds", "logit_positions", "step_lengths"}

Dumped = dict[str, Tensor]


class Symptom(NamedTuple):
    """A way in which a run fails, alike from layer to layer and from shape to shape."""

    kind: Literal["wrong values", "malformed output", "runtime error"]
    tap: str = ""  # without its layer's number


def _symptoms(run: Run) -> list[Symptom]:
    found = []
    if wrong := run.report and run.report.first_failure:
        found.append(Symptom("wrong values", re.sub(r"\.\d+", "", wrong)))
    if run.malformed:
        found.append(Symptom("malformed output"))
    if run.error:
        found.append(Symptom("runtime error"))
    return found


class Trials:
    """Each shape runs once, so that a backend that fails only now and then still shrinks."""

    def __init__(
        self, backend: Backend, precision: str | None, declare: Iterable[str], trains: bool = False
    ) -> None:
        self.trains = trains
        self.backend, self.config, self.model = backend, backend.model.config, backend.model
        # Of an artifact, a precision is the user's statement; otherwise it was only a request.
        self.precision = (precision if backend.artifact else None) or backend.precision or precision
        self.declare = (*backend.declare, *declare)
        self.weights: tuple[dict[str, object], ...] = ()
        if (weights := backend.weights()) is not None:  # once, where `diff` would at every run
            self.model, compared = compare_weights(self.model, weights)
            self.weights = tuple(result.entry() for result in compared)
        self.runs: dict[object, Run] = {}
        self.failing: dict[object, Dumped] = {}
        self.hung = False  # each further run might cost the whole time limit

    def run(self, shape: Shape | Traffic) -> Run:
        return self.runs.get(shape) or self.run_inputs(shape.inputs(self.config), shape)

    def run_inputs(self, inputs: Dumped, shape: Shape | Traffic | None = None) -> Run:
        inputs = self.backend.fitted(inputs)
        inputs |= training_labels(self.config, inputs) if self.trains else {}
        try:
            with torch.set_grad_enabled("labels" in inputs):
                taps = self.backend.run({name: x.clone() for name, x in inputs.items()})
            if self.backend.serves:  # its trace lays the inputs out in its own way
                inputs = {name: inputs[name] for name in workload_names(inputs)}
            else:  # the question is ours, whatever the backend says that it was asked
                taps = {name: x for name, x in taps.items() if ALIASES.get(name, name) not in ASKED}
            dumped = inputs | {
                name: torch.as_tensor(x).detach().clone() for name, x in taps.items()
            }
        except InputError:
            raise
        except Exception as error:  # each runtime has its own kinds
            if is_out_of_memory(error):  # says nothing of the port
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            self.hung |= isinstance(error, TimeoutError)
            run, dumped = Run(shape=shape, error=cause), inputs
        else:
            run = self._judge(shape, dumped, diagnose=False)
        self.runs[shape] = run
        if run.verdict == "fail":
            self.failing[shape] = dumped
        return run

    def _diff(self, dumped: Dumped, diagnose: bool) -> Report:
        artifact = self.backend.artifact  # one graph of several is all that the user asks about
        report = diff(
            self.model,
            dumped,
            precision=self.precision,
            declare=self.declare,
            diagnose=diagnose,
            as_given=not self.backend.serves,
            partial=bool(artifact and artifact.is_file() and artifact.suffix != ".gguf"),
        )
        return report.with_weights(self.weights)

    def _judge(self, shape: Any, dumped: Dumped, diagnose: bool) -> Run:
        """An output that `diff` refuses is a failure, and must not hide what the others show."""
        asked, malformed = workload_names(dumped), dict[str, str]()
        left = {name: value for name, value in dumped.items() if name not in asked}
        who = self.backend.name + (f", with {shape}" if self.backend.serves and shape else "")
        while outputs := left.keys() - INPUTS.keys() - {"labels"}:
            try:
                return Run(shape=shape, report=self._diff(left, diagnose), malformed=malformed)
            except MalformedTensor as error:
                if error.name not in outputs:
                    raise InputError(f"{who}: {error}") from error
                malformed[error.name] = error.cause
                del left[error.name]
            except InputError as error:
                if not malformed:
                    raise InputError(f"{who}: {error}") from error
                break
        return Run(shape=shape, malformed=malformed, error=None if malformed else "no output")

    def _size(self, run: Run) -> int:
        rows = run.shape.batch if isinstance(run.shape, Shape) else 1
        return rows * run.shape.length(self.config) if isinstance(run.shape, Shape | Traffic) else 0

    def _shrunk(self, symptom: Symptom, run: Run) -> Run:
        def fails(shape: Shape | Traffic) -> bool:
            return not self.hung and symptom in _symptoms(self.run(shape))

        sized = isinstance(run.shape, Shape | Traffic)
        return self.run(smallest(run.shape, fails, self.config)) if sized else run  # type: ignore[type-var, arg-type]

    def run_all(self, shapes: list[Shape | Traffic]) -> list[Run]:
        return [self.run(shape) for shape in progress(shapes, "checking") if not self.hung]

    def failures(self, runs: list[Run], shrink: bool) -> list[Run]:
        """One diagnosed run for each symptom among `runs`."""
        first: dict[Symptom, Run] = {}
        for run in sorted(runs, key=self._size):
            for symptom in _symptoms(run):
                first.setdefault(symptom, run)
        chosen = progress(list(first.items())[:MAX_FAILURES], "shrinking")
        found = (self._shrunk(symptom, run) if shrink else run for symptom, run in chosen)
        return [
            self._judge(shape, self.failing[shape], diagnose=True) if run.report else run
            for shape, run in {run.shape: run for run in found}.items()
        ]
