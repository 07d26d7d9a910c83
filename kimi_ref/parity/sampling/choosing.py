"""Puts a sample together: the planned tokens, and those that scouting adds."""

from collections.abc import Iterator

import torch

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.components import SAMPLED_CHANNELS, SAMPLED_ROWS, first_rows
from kimi_ref.parity.anchoring.replay import replay
from kimi_ref.parity.run.edits import find
from kimi_ref.parity.run.taps import Tap
from kimi_ref.parity.sampling.columns import planned_columns
from kimi_ref.parity.sampling.pages import Page, leaning_on, suspect_pages
from kimi_ref.parity.sampling.sample import Sample
from kimi_ref.parity.sampling.scouting import SCOUT, scouted_columns
from kimi_ref.parity.sampling.streaming import Stream, feeds_attention
from kimi_ref.text.mla import MLA


def _require_inputs(whole: AlignedDump) -> None:
    for tap in whole.graph.judged:
        if (unit := whole.graph.units[tap.unit]).kind != "layer":
            continue
        attends = (
            whole.graph.order[tap.name] > whole.graph.order[f"{unit.paths[0]}.self_attn.input"]
        )
        if attends and not feeds_attention(whole, tap.unit):
            raise InputError(
                f"sample: {whole.source.spelling(tap.name)} depends on every token of the layers "
                f"before it. Add the tap {unit.paths[0]}.input_layernorm, or leave out sample"
            )


def _attention_taps(whole: AlignedDump) -> Iterator[Tap]:
    """Of each judged MLA, the first tap that holds its heads' results."""
    for layer in (unit.paths[0] for unit in whole.graph.units if unit.kind == "layer"):
        names = (f"{layer}.self_attn{end}" for end in (".o_proj.input", ".o_proj", ""))
        tap = next(filter(None, map(whole.graph.taps.get, names)), None)
        if tap and tap in whole.graph.judged and any(find(whole.model.get_submodule(layer), MLA)):
            yield tap


def _scout_pages(sample: Sample, tap: Tap, count: int) -> tuple[list[Page], list[int]]:
    """The pages that the port may have dropped, and for each `count` columns that would show it."""
    dump = sample.as_dump()
    stream, units = Stream(sample.whole, tap.unit, SCOUT, "core"), range(tap.unit, tap.unit + 1)
    (mla,) = find(dump.model.get_submodule(dump.graph.units[tap.unit].paths[0]), MLA)
    if mla.config.absorbed:
        return [], []
    ours = replay(dump, SCOUT, units, stream.state_of(dump), until=tap).values[tap.name]
    error = (dump.lined_up(tap, ours) - ours).float().nan_to_num(0, 0, 0)
    error = (error * dump.frame(tap).held[:, None]).unflatten(0, dump.frame(tap).leading)
    last = max(1, SAMPLED_ROWS // len(error))
    if not (attended := sample.attended(tap.unit, last)):
        return [], []
    error, mixing = error[:, -last:, :SAMPLED_CHANNELS], first_rows(mla.o_proj)
    if tap.kind == "input":
        mixing = torch.eye(error.shape[2], mixing.shape[1]).to(mixing)
    pages = suspect_pages(stream, attended, sample.columns[-last:], error, mixing)
    return pages, leaning_on(stream, pages, mla.scale, count) if pages else []


def sampled(whole: AlignedDump, count: int) -> AlignedDump:
    """About `count` of a dump's tokens; or all, if there are hardly more."""
    layout = whole.case.rows
    judges_text = any(whole.graph.units[tap.unit].half == "text" for tap in whole.graph.judged)
    if layout is None or not judges_text or layout.real.shape[1] <= count:
        return whole
    _require_inputs(whole)
    planned = planned_columns(whole.case, count)
    columns, pages = [*planned.tolist(), *scouted_columns(whole)], {}
    for tap in _attention_taps(whole):
        pages[tap.unit], leaning = _scout_pages(Sample(whole, planned), tap, max(1, count // 16))
        columns += leaning
    sample = Sample(whole, planned.new_tensor(columns).unique())
    sample.pages = pages
    dump = sample.as_dump()
    layers = [unit for unit in whole.graph.units if unit.kind == "layer"]
    head = [tap for tap in whole.graph.judged if whole.graph.units[tap.unit].kind == "head"]
    in_layers = any(whole.graph.units[tap.unit] in layers for tap in whole.graph.judged)
    if head and not in_layers and dump.incomplete and whole.graph.part.whole:
        raise InputError("sample: needs taps inside the layers, since it cannot run them all")
    return dump
