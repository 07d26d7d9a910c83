"""`check`: run a backend on many shapes, judge each run, and shrink what fails."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from kimi_ref.backends.base import Backend, Options
from kimi_ref.backends.checking.drawing import drawn_shapes, standard_shapes, training_shapes
from kimi_ref.backends.checking.drawing_traffic import standard_traffic
from kimi_ref.backends.checking.reproduction import replay_command, runnable_inputs, save_dump
from kimi_ref.backends.checking.results import CheckResult, Run
from kimi_ref.backends.checking.servers import check_server
from kimi_ref.backends.checking.shapes import Shape
from kimi_ref.backends.checking.traffic import Traffic
from kimi_ref.backends.checking.trials import Trials
from kimi_ref.backends.http.client import is_address
from kimi_ref.backends.registry import installed_version, open_backend, resolve
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.model import Kimi
from kimi_ref.parity.arithmetic.declarations import checked_declarations
from kimi_ref.parity.dtypes import dtype_name, parse_dtype
from kimi_ref.parity.outputs.verdict import passed_together
from kimi_ref.parity.report.terminal import grouped
from kimi_ref.weights.loading.loader import require_golden

EXAMPLES = 8
MAX_EXAMPLES = 10_000
UNRELATED = 0.9  # two unrelated rows of one size are about 1.4 apart


def _notes(runs: list[Run]) -> Iterator[str]:
    reports = [run.report for run in runs if run.report]
    firsts = [report.taps[0] for report in reports]
    if firsts and all(tap.status == "fail" and UNRELATED < tap.error < 10 for tap in firsts):
        yield (
            "its outputs are unrelated to this model's from the first tap on. "
            "Was it made from other weights? Check the source and its seed"
        )
    if unread := {name: None for x in reports for name in (*x.unrecognised, *x.set_aside)}:
        yield f"not taps, so not judged: {', '.join(grouped(unread))}"


def _pooled(runs: list[Run]) -> list[Run]:
    """A run may have too few tokens for its outputs to pass alone."""
    reports = iter(passed_together([run.report for run in runs if run.report]))
    return [replace(run, report=next(reports)) if run.report else run for run in runs]


def _part(model: Kimi, runs: list[Run]) -> str | None:
    """A report counts only what its inputs reach, and a backend without a tower gets no media."""
    reports = [run.report for run in runs if run.report]
    with_tower = [report for report in reports if "vision" in report.precision]
    parts = [report.part for report in with_tower or reports]
    if all(parts):
        return max(filter(None, parts), key=len, default=None)
    return "the text model" if model.config.vision and not with_tower else None


def _name_map(names: Any) -> dict[str, str]:
    table = read_json(Path(names)) if isinstance(names, str | os.PathLike) else names or {}
    if not isinstance(table, Mapping) or not all(isinstance(n, str) for n in table.values()):
        raise InputError("names: expected a mapping of the graph's names to ours")
    return dict(table)


def _interpreter(python: str | os.PathLike[str] | None) -> str | None:
    """Absolute, for replays, but with its links kept: they are what makes it an environment's."""
    if python is None:
        return None
    if (found := shutil.which(python)) is None:
        raise InputError(f"python: {python} is no program; expected one like .venv/bin/python")
    return str(Path(found).absolute())


def _shapes(
    backend: Backend, cases: Iterable[Shape | Traffic] | None, count: int, seed: int, trains: bool
) -> list[Shape | Traffic]:
    shapes: list[Shape | Traffic]
    backend.load()
    config, able = backend.model.config, backend.capabilities
    able = replace(able, steps=False, chunks=False) if trains else able
    if cases is None:
        usual = standard_traffic if able.traffic else training_shapes if trains else standard_shapes
        shapes = [*usual(config, able, seed)]
    else:
        for shape in (shapes := list(cases)):
            runnable_inputs(backend, shape.inputs(config))
    if not (shapes := shapes + drawn_shapes(config, able, count, seed)):
        raise InputError("cases: is empty, so nothing would be judged")
    return list(dict.fromkeys(shapes))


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
    cases: Iterable[Shape | Traffic] | None = None,
    inputs: Any = None,
    shrink: bool = True,
    out: str | os.PathLike[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    ranks: int = 1,
    time_limit: float | None = None,
    page_size: int | None = None,
    gradients: bool = False,
) -> CheckResult:
    """Run a backend or an artifact on many shapes, and judge each run against the golden model.

    Args:
        target: a file, a folder of graphs, a backend's name, a backend that is open, or the
            address of a running server.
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
        out: a folder in which to save each failure, or a server's replies, as a dump.
        python: the interpreter of the environment that holds a serving engine, if not this one.
        ranks: how many tensor-parallel ranks a serving engine runs.
        time_limit: the seconds that a serving engine has to load and for each run, or that a
            server has for each reply (600).
        page_size: the tokens in a page of a serving engine's cache, if not the engine's choice.
        gradients: run a trainer's backward pass too, and judge its loss and its gradients.
    """
    require_golden(model)
    if inputs is not None and (cases is not None or examples):
        raise InputError("inputs: are run alone, without cases or examples")
    given_examples = examples
    if examples is None:
        examples = EXAMPLES if cases is None else 0
    if not 0 <= examples <= MAX_EXAMPLES:
        raise InputError(f"examples: expected 0 to {MAX_EXAMPLES:,}, got {examples}")
    if not 0 <= seed < 2**63:
        raise InputError(f"seed: expected a number that is not negative, got {seed}")
    if out is not None and Path(out).is_file():
        raise InputError(f"{out}: a file is in the way of the folder for failures")
    if ranks < 1:
        raise InputError(f"ranks: expected 1 or more, got {ranks}")
    if page_size is not None and not 1 <= page_size <= 1024:
        raise InputError(f"page size: expected 1 to 1,024 tokens, got {page_size}")
    if time_limit is not None and not time_limit > 0:
        raise InputError(f"time limit: expected a positive number of seconds, got {time_limit}")
    declared = checked_declarations(declare)
    options = Options(
        precision=None if precision is None else dtype_name(parse_dtype(precision)),
        names=_name_map(names),
        corrections=(correct,) if isinstance(correct, str) else tuple(correct),
        python=_interpreter(python),
        ranks=ranks,
        time_limit=time_limit,
        gradients=gradients,
        page_size=page_size,
    )
    if is_address(target):
        unused = backend, correct, names, cases, python, given_examples, gradients, page_size
        if any(unused) or ranks > 1:
            raise InputError(
                "a server takes no backend, correct, names, examples, python, ranks, page size "
                "or gradients"
            )
        folder = None if out is None else Path(out)
        asked = options.precision, declared, seed, inputs, folder, time_limit
        return check_server(model, str(target), *asked)
    if not isinstance(target, Backend):
        name, artifact = resolve(target, backend)
        runner = open_backend(name, model, artifact, options)
    elif backend or options.corrections or options.names:
        raise InputError("backend, correct and names: cannot apply to a backend that is open")
    elif python or ranks > 1 or time_limit or page_size:
        raise InputError("python, ranks, page size and time limit: are for opening a backend")
    elif (runner := target).model is not model:
        raise InputError(f"model: is not the one that {target.name} was opened with")

    with nullcontext() if runner is target else closing(runner):
        if gradients and not runner.capabilities.gradients:
            raise InputError(f"gradients: {runner.name} runs no backward pass")
        trials = Trials(runner, options.precision, declared, gradients)
        if inputs is None:
            runs = trials.run_all(_shapes(runner, cases, examples, seed, gradients))
        else:
            runs = [trials.run_inputs(runnable_inputs(runner, inputs))]
        failures, runs = trials.failures(runs, shrink), _pooled(runs)

    notes = [*_notes(runs), *(f"corrected or declared: {name}" for name in options.corrections)]
    notes += runner.notes()
    notes += ["nothing was run after the time limit was passed"] if trials.hung else []
    if out is not None:
        try:
            for n, run in enumerate(failures):
                dump = save_dump(runner.name, trials.failing[run.shape], Path(out))
                replay = None if runner is target else replay_command(runner, declared, dump)
                failures[n] = replace(run, dump=dump, replay=replay)
        except InputError as error:  # the verdict is worth having all the same
            notes.append(f"a failure was not saved: {error}")
    return CheckResult(
        backend=runner.name,
        version=runner.version() or next(map(installed_version, runner.packages), None),
        artifact=runner.artifact,
        runs=tuple(runs),
        failures=tuple(failures),
        part=_part(model, runs),
        notes=tuple(notes),
        stand_ins=tuple(runner.stand_ins()),
    )
