"""`diff`: is a backend's dump right, and if not, where does it first go wrong and why?"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.anchoring.precision import Precision, backend_precision
from kimi_ref.parity.anchoring.question import contradictions
from kimi_ref.parity.anchoring.reading import align, with_routes_given
from kimi_ref.parity.arithmetic.declarations import (
    DECLARATIONS,
    REPLAYED_ROUTES,
    checked_declarations,
    of_training,
)
from kimi_ref.parity.assumptions import Judge, between, failing
from kimi_ref.parity.dumps import Dump, open_dump
from kimi_ref.parity.dumps.entry import Entry
from kimi_ref.parity.dumps.inference import with_inferred_names, with_routes
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS, input_names
from kimi_ref.parity.gradients.judging import with_gradients
from kimi_ref.parity.gradients.step import Step, holds_gradients, split_step
from kimi_ref.parity.judging import Manner
from kimi_ref.parity.kit.probe_dumps import ProbeDump, kit_around
from kimi_ref.parity.outputs.verdict import outputs_of
from kimi_ref.parity.pixels.judge import judge_pixels
from kimi_ref.parity.port_weights import WeightResult, compare_weights
from kimi_ref.parity.port_weights.opening import open_port
from kimi_ref.parity.report import Failure, Report, TapResult
from kimi_ref.parity.run.case import Case, plan_case, read_inputs
from kimi_ref.parity.run.reloading import unrounded
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.parity.run.units import exact_float32
from kimi_ref.parity.sampling import sampled
from kimi_ref.weights.loading.loader import adapter_of, origin_of, require_golden
from kimi_ref.weights.part import Part

WHOSE_PICTURES = (
    "the tower may have been given the requests' pictures in the order of their rows. Say whose "
    "each is, with `Segment.media` or the input media_requests"
)


def _with_pixels(report: Report, model: Kimi, dump: Dump, images: Any, padded: bool) -> Report:
    """Preprocessing comes before the model, and so does its failure."""
    names = input_names(dump)
    with dump.naming_errors():
        if missing := [name for name in ("pixel_values", "grid_thws") if name not in names]:
            raise InputError(
                f"{missing[0]}: missing, so there is nothing to hold the images against"
            )
        given = read_inputs(model, dump, {n: names[n] for n in ("pixel_values", "grid_thws")})
        inputs = plan_case(model, given, padded).inputs
    found = judge_pixels(model, images, inputs["pixel_values"], inputs["grid_thws"])
    result = TapResult(
        name=dump.spelling(names[found.tap]),
        tap=found.tap,
        status="pass" if found.ok else "fail",
        error=found.error,
        budget=found.budget,
    )
    if found.ok:
        return replace(report, taps=(result, *report.taps))
    first = Failure(
        name=result.name, size=found.error, explanations=found.diagnosis, pattern=(found.message,)
    )
    return report.failing_first(first, result)


def _with_wrong_inputs(report: Report, found: Mapping[str, str], may_be_meant: bool) -> Report:
    for name, sentence in found.items():
        meant = ("--as-given",) if may_be_meant and name != "pixel_values" else ()
        first = Failure(name=name, size=1.0, pattern=(sentence,), passes_with=meant)
        report = report.failing_first(first)
    return report


def diff(
    model: Kimi,
    dump: Any,
    *,
    precision: Precision = None,
    declare: str | Iterable[str] = (),
    names: Any = None,
    shards: Mapping[str, int | str] | None = None,
    padded: bool = False,
    layers: str | Iterable[int] | None = None,
    only: str | None = None,
    images: Any = None,
    weights: Any = None,
    diagnose: bool = True,
    distributed: bool = False,
    sample: int | None = None,
    interactive: bool = False,
    as_given: bool = False,
    partial: bool = False,
) -> Report:
    """Judge a backend's dump against the golden model.

    Args:
        dump: a mapping of inputs, taps and gradients, a file or folder of them, or one per rank.
            In a kit, a probe's dump takes the inputs that it lacks, and is held to the others.
        precision: the backend's, as "bfloat16" or {"vision": ..., "text": ...}. By default,
            what most of its taps show.
        declare: what the backend rounds on purpose, as "fp8-kv-cache" or "autocast". The manual
            lists them. A checkpoint's config declares nothing.
        names: the dump's names -> ours, as a mapping, a JSON file or an engine's name.
        shards: how ranks split each tap: a glob of names -> an axis, "sum" or "first".
        padded: drop the rows that fill an engine's buffers past the real ones.
        layers, only: judge only these decoder layers, or only "vision" or "text".
        images: the original files, to judge `pixel_values` and `grid_thws` against.
        weights: the port's own weights, to compare with the source's and to judge it on.
        diagnose: look for known mistakes that explain the failures.
        distributed: share the work among the ranks of the default process group.
        sample: judge about so many tokens of each row of the batch, each against all its keys, so
            that time grows linearly with the length.
        interactive: on a terminal, show the first failure before diagnosing it; and let Ctrl-C
            end the diagnosis alone, so that the report is as with `diagnose=False`.
        as_given: the dump's positions and masks are meant, even where they contradict each other.
            Positions that start again are then not read as packing.
        partial: ask about the dump's taps alone, even if they answer for no branch.
    """
    require_golden(model)
    if sample is not None and (
        isinstance(sample, bool) or not isinstance(sample, int) or sample < 1
    ):
        raise InputError(f"sample: expected a positive number of tokens, got {sample!r}")
    stated, origin, adapter = checked_declarations(declare), origin_of(model), adapter_of(model)
    declared, training = tuple(x for x in stated if x in DECLARATIONS), of_training(stated)
    in_config = origin.weights.declarations() if origin else ()
    model, part = unrounded(model), Part.of(model.config, layers, only)
    part = origin.part if origin and part.whole else part
    opened, of_step = split_step(open_dump(dump, names, shards))
    opened = with_inferred_names(opened, tap_table(model.config))
    opened = with_routes(opened, model.config, tap_table(model.config))
    only_inputs = opened.keys() <= INPUTS.keys() | ALIASES.keys()
    in_kit = kit_around(dump)
    if of_probe := in_kit and ProbeDump.find(*in_kit, opened, as_given):
        opened, images = of_probe.completed(), of_probe.pictures or images
    compared: list[WeightResult] = []
    if weights is not None:
        model, compared = compare_weights(model, weights, part)
        in_config += open_port(model, weights, part).weights.declarations()

    def judged(dump: Dump) -> tuple[Report, Case]:
        aligned = align(model, dump, part, padded, as_given)
        if REPLAYED_ROUTES in training:
            aligned = with_routes_given(aligned)
        aligned = sampled(aligned, sample) if sample else aligned
        manner = Manner(distributed, interactive, partial)
        dtypes, outputs = backend_precision(aligned, precision), list(outputs_of(aligned.whole))
        if shown := not dtypes["text"] and outputs and outputs[-1].shown_precision():
            dtypes = {half: dtype or shown for half, dtype in dtypes.items()}
        judge = Judge(aligned, outputs, dtypes, manner)
        report = judge.report(declared, in_config, diagnose)
        if trains:
            step = Step(aligned.whole, of_step, adapter, padded)
            report = with_gradients(report, step, training, diagnose, partial)
        others = (name for name in stated if name not in DECLARATIONS)
        return replace(report, declared=(*report.declared, *others)), aligned.whole.case

    trains = holds_gradients(of_step)
    with (
        torch.inference_mode(not trains),
        torch.no_grad(),
        exact_float32(model.device),
        opened.naming_errors(),
    ):
        if images is not None and only_inputs:
            report = Report(taps=(), precision={}, part="the preprocessing")
        else:
            report, case = judged(opened)
            if report.verdict == "fail" and (arrival := case.media_doubts.by_arrival):
                owners = Entry.of("media_requests", torch.tensor(arrival))
                other, _ = judged(opened.with_entries({owners.spelling: owners}))
                if failing(other) < failing(report):
                    report = between(report, other, WHOSE_PICTURES)
            departures = of_probe.departures(model, case) if of_probe else {}
            found = departures or contradictions(opened, case, as_given)
            report = _with_wrong_inputs(report, found, may_be_meant=not departures)
    if in_kit:
        in_kit[0].refuse_golden(opened, report)
        report = replace(report, probe=of_probe.probe if of_probe else None)
    if images is not None:
        report = _with_pixels(report, model, opened, images, padded)
    return report.with_weights([result.entry() for result in compared])
