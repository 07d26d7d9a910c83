"""`check` on a running server: one run of traffic, which is saved whatever the verdict."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from kimi_ref.backends.checking.reproduction import save_dump, source_arguments
from kimi_ref.backends.checking.results import CheckResult, Run
from kimi_ref.backends.http.client import Client
from kimi_ref.backends.http.dialects import dialect_of
from kimi_ref.backends.http.traffic import Asking
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.diff import diff
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.run.case import plan_case
from kimi_ref.parity.run.tracing import inputs_of

TIME_LIMIT = 600.0  # seconds, for each reply


def _prompts(model: Kimi, inputs: Any) -> list[list[int]]:
    case = plan_case(model, inputs_of(model, open_dump(inputs)))
    if case.grids or not case.rows or "input_ids" not in case.inputs:
        raise InputError("inputs: a server is sent your ids, but only pictures of our own")
    return [case.inputs["input_ids"].flatten()[path].tolist() for path in case.rows.paths]


def check_server(
    model: Kimi,
    address: str,
    precision: str | None,
    declared: Sequence[str],
    seed: int,
    inputs: Any,
    out: Path | None,
    time_limit: float | None,
) -> CheckResult:
    prompts = [] if inputs is None else _prompts(model, inputs)
    with closing(Client(address, time_limit or TIME_LIMIT)) as client:
        asking = Asking(model, server := dialect_of(client), seed)
        taps = asking.dump(prompts)
    # Saved first, since judging a large model may take hours, and can be done again offline.
    dump = save_dump("server", taps, out) if out else None
    report = diff(model, taps, precision=precision, declare=declared, interactive=True)
    replay = None
    if dump and (source := source_arguments(model)):
        options = [f"--declare={name}" for name in declared]
        options += [f"--precision={precision}"] if precision else []
        replay = shlex.join(["kimi-ref", "diff", source[0], str(dump), *source[1:], *options])
    run = Run(shape=f"requests to {client.address}", report=report, dump=dump, replay=replay)
    return CheckResult(
        backend=server.name,
        version=server.version,
        artifact=None,
        runs=(run,),
        failures=(run,) if report.verdict == "fail" else (),
        part="the text model" if model.config.vision and not asking.media else None,
        notes=tuple(asking.notes),
    )
