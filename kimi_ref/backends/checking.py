"""`check`: run a backend on many shapes, judge each run, and shrink what fails."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_ref.backends.base import Backend, Options
from kimi_ref.backends.drawing import drawn_shapes, smallest, standard_shapes
from kimi_ref.backends.registry import installed_version, open_backend, resolve
from kimi_ref.backends.reproduction import replay_command, runnable_inputs, save_failure
from kimi_ref.backends.results import CheckResult, Run
from kimi_ref.backends.shapes import Shape
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.model import Kimi
from kimi_ref.parity.honest import checked_declarations
from kimi_ref.parity.inputs import INPUTS
from kimi_ref.parity.judge import diff
from kimi_ref.parity.precision import dtype_name, parse_dtype
from kimi_ref.parity.terminal import grouped
from kimi_ref.progress import progress

EXAMPLES = 8
MAX_EXAMPLES = 10_000
SHRUNK_FAILURES = 4
UNRELATED = 0.9  # two unrelated rows of one size are about 1.4 apart

Dumped = dict[str, Tensor]


class _Trials:
    """Runs and judges each shape once, so that a backend that fails now and then still shrinks."""

    def __init__(self, backend: Backend, precision: str | None, declare: Iterable[str]) -> None:
        self.backend, self.weights = backend, backend.weights()
        # Of an artifact, a precision is the user's statement; otherwise it was only a request.
        self.precision = (backend.artifact and precision) or backend.precision or precision
        self.declare = (*backend.declare, *declare)
        self.runs: dict[Shape | None, Run] = {}
        self.failing: dict[Shape | None, Dumped] = {}

    def run(self, shape: Shape | None, inputs: Dumped | None = None) -> Run:
        if shape not in self.runs:
            inputs = shape.inputs(self.backend.model.config) if shape else inputs
            assert inputs
            try:
                with torch.no_grad():
                    taps = self.backend.run({name: x.clone() for name, x in inputs.items()})
                taps = {name: torch.as_tensor(x).clone() for name, x in taps.items()}
            except InputError:
                raise
            except Exception as error:  # each runtime has its own kinds
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
                self.runs[shape], dumped = Run(shape=shape, error=cause), inputs
            else:
                dumped = inputs | taps
                self.runs[shape] = self.judge(shape, dumped, diagnose=False)
            if self.runs[shape].verdict == "fail":
                self.failing[shape] = dumped
        return self.runs[shape]

    def judge(self, shape: Shape | None, dumped: Dumped, diagnose: bool) -> Run:
        """An output that `diff` refuses is a failure, and must not hide what the others show."""
        malformed: dict[str, str] = {}
        while usable := [name for name in dumped if name not in malformed and name not in INPUTS]:
            try:
                report = diff(
                    self.backend.model,
                    {name: value for name, value in dumped.items() if name not in malformed},
                    precision=self.precision,
                    declare=self.declare,
                    weights=self.weights,
                    diagnose=diagnose,
                )
                return Run(shape=shape, report=report, malformed=malformed)
            except InputError as error:
                refused = re.search(r"(\S+): (expected [^;]*)", str(error))
                if refused and refused[1] in usable:
                    malformed[refused[1]] = refused[2]
                elif malformed:
                    break
                else:
                    raise InputError(f"{self.backend.name}: {error}") from error
        return Run(shape=shape, malformed=malformed, error=None if malformed else "no output")


def _symptoms(run: Run) -> list[str]:
    """The ways in which a run fails, alike from layer to layer and from shape to shape."""
    found = [problem.partition(": ")[0] for problem in run.problems]
    found = [s for s in found if not s.startswith("wrong output")] + ["shape"] * bool(run.malformed)
    return [re.sub(r"\.\d+", "", symptom) for symptom in found]


def _failures(trials: _Trials, runs: list[Run], shrink: bool) -> list[Run]:
    """One run for each symptom, diagnosed."""
    config = trials.backend.model.config
    first: dict[str, Run] = {}
    for run in sorted(runs, key=lambda r: r.shape.batch * r.shape.length(config) if r.shape else 0):
        for symptom in _symptoms(run):
            first.setdefault(symptom, run)
    shapes = []
    for symptom, run in progress(list(first.items())[:SHRUNK_FAILURES], "shrinking"):

        def fails(shape: Shape, symptom: str = symptom) -> bool:
            return symptom in _symptoms(trials.run(shape))

        shapes.append(smallest(run.shape, fails, config) if shrink and run.shape else run.shape)
    failures = [trials.runs[shape] for shape in dict.fromkeys(shapes)]
    return [
        trials.judge(run.shape, trials.failing[run.shape], diagnose=True) if run.report else run
        for run in failures
    ]


def _notes(runs: list[Run]) -> Iterator[str]:
    reports = [run.report for run in runs if run.report]
    firsts = [report.taps[0] for report in reports]
    if firsts and all(tap.status == "fail" and UNRELATED < tap.error < 10 for tap in firsts):
        yield (
            "its outputs are unrelated to this model's from the first tap on. "
            "Was it made from other weights? Check the source and its seed"
        )
    if unread := {name: None for report in reports for name in report.unrecognised}:
        yield f"not taps, so not judged: {', '.join(grouped(unread))}"


def _name_map(names: Any) -> dict[str, str]:
    table = read_json(Path(names)) if isinstance(names, str | os.PathLike) else names or {}
    if not isinstance(table, Mapping) or not all(isinstance(n, str) for n in table.values()):
        raise InputError("names: expected a mapping of the graph's names to ours")
    return dict(table)


def check(
    model: Kimi,
    target: str | os.PathLike[str] | Backend,
    *,
    backend: str | None = None,
    precision: str | None = None,
    declare: str | Iterable[str] = (),
    correct: str | Iterable[str] = (),
    names: Mapping[str, str] | str | os.PathLike[str] | None = None,
    examples: int | None = None,
    seed: int = 0,
    cases: Iterable[Shape] | None = None,
    inputs: Any = None,
    shrink: bool = True,
    out: str | os.PathLike[str] | None = None,
) -> CheckResult:
    """Run a backend or an artifact on many shapes, and judge each run against the golden model.

    Args:
        target: a file, a folder of graphs, a backend's name, or a backend that is open.
        backend: what runs the artifact, where its suffix does not say.
        precision: what a named backend should run in, or what an artifact computes in.
        declare: what the backend does on purpose, as for `diff`.
        correct: the backend's known deviations to repair or declare, by name, or "all".
        names: a foreign graph's input and output names -> ours, as a mapping or a JSON file.
        examples: how many shapes to draw, after the standard ones: 8, or 0 with `cases`.
        seed: of the draws.
        cases: shapes to run in place of the standard ones.
        inputs: a dump, or a mapping, whose inputs alone are run.
        shrink: look for the smallest shape that shows each failure.
        out: a folder in which to save each failure as a dump.
    """
    if not isinstance(model, Kimi):
        raise InputError(f"model: expected what kimi_ref.load returns, got {type(model).__name__}")
    if inputs is not None and (cases is not None or examples):
        raise InputError("inputs: are run alone, without cases or examples")
    if examples is None:
        examples = EXAMPLES if cases is None else 0
    if not 0 <= examples <= MAX_EXAMPLES:
        raise InputError(f"examples: expected 0 to {MAX_EXAMPLES:,}, got {examples}")
    if not 0 <= seed < 2**63:
        raise InputError(f"seed: expected a number that is not negative, got {seed}")
    if out is not None and Path(out).is_file():
        raise InputError(f"{out}: a file is in the way of the folder for failures")
    declared, precision = (
        checked_declarations(declare),
        precision and dtype_name(parse_dtype(precision)),
    )
    corrections = (correct,) if isinstance(correct, str) else tuple(correct)
    if isinstance(target, Backend):
        if backend or corrections or names:
            raise InputError("backend, correct and names: cannot apply to a backend that is open")
        runner = target
    else:
        name, artifact = resolve(target, backend)
        options = Options(precision=precision, names=_name_map(names), corrections=corrections)
        runner = open_backend(name, model, artifact, options)

    trials, able = _Trials(runner, precision, declared), runner.capabilities
    if inputs is not None:
        runs = [trials.run(None, runnable_inputs(runner, inputs))]
    else:
        shapes = standard_shapes(model.config, able, seed) if cases is None else list(cases)
        for shape in [] if cases is None else shapes:
            runnable_inputs(runner, shape.inputs(model.config))
        if not (shapes := [*shapes, *drawn_shapes(model.config, able, examples, seed)]):
            raise InputError("cases: is empty, so nothing would be judged")
        runs = [trials.run(shape) for shape in progress(dict.fromkeys(shapes), "checking")]

    failures = _failures(trials, runs, shrink)
    for n, run in enumerate(failures if out is not None else []):
        dump = save_failure(runner, trials.failing[run.shape], Path(out or ""))
        replay = None if runner is target else replay_command(runner, declared, dump)
        failures[n] = replace(run, dump=dump, replay=replay)
    return CheckResult(
        backend=runner.name,
        version=installed_version(runner.packages[0]) if runner.packages else None,
        artifact=runner.artifact,
        runs=tuple(runs),
        failures=tuple(failures),
        notes=(*_notes(runs), *(f"corrected or declared: {n}" for n in corrections)),
    )
