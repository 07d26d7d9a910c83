"""Puts a sample together: the planned tokens, and those that scouting adds."""

from collections.abc import Iterator

import torch

from kimi_ref.errors import InputError
from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.judge.components import SAMPLED_CHANNELS, SAMPLED_ROWS, first_rows
from kimi_ref.parity.judge.replay import replay
from kimi_ref.parity.sampling.pages import Page, leaning_on, suspect_pages
from kimi_ref.parity.sampling.rows import planned_columns
from kimi_ref.parity.sampling.sample import Sample
from kimi_ref.parity.sampling.scouting import SCOUT, scouted_columns
from kimi_ref.parity.sampling.streaming import AllTokens, Stream
from kimi_ref.parity.surgery.edits import find
from kimi_ref.parity.taps.table import Tap
from kimi_ref.text.mla import MLA


def _require_inputs(tokens: AllTokens) -> None:
    whole = tokens.whole
    for tap in whole.judged:
        if (unit := whole.units[tap.unit]).kind != "layer":
            continue
        attends = whole.order[tap.name] > whole.order[f"{unit.paths[0]}.self_attn.input"]
        if attends and not tokens.feeds_attention(tap.unit):
            raise InputError(
                f"sample: {whole.source.spelling(tap.name)} depends on every token of the layers "
                f"before it. Add the tap {unit.paths[0]}.input_layernorm, or leave out sample"
            )


def _attention_taps(whole: AlignedDump) -> Iterator[Tap]:
    """Of each judged MLA, the first tap that holds its heads' results."""
    for layer in (unit.paths[0] for unit in whole.units if unit.kind == "layer"):
        names = (f"{layer}.self_attn{end}" for end in (".o_proj.input", ".o_proj", ""))
        tap = next(filter(None, map(whole.taps.get, names)), None)
        if tap and tap in whole.judged and any(find(whole.model.get_submodule(layer), MLA)):
            yield tap


def _scout_pages(sample: Sample, tap: Tap, count: int) -> tuple[list[Page], list[int]]:
    """The pages that the port may have dropped, and for each `count` columns that would show it."""
    stream, units = Stream(sample.tokens, tap.unit, SCOUT, "core"), range(tap.unit, tap.unit + 1)
    (mla,) = find(sample.model.get_submodule(sample.units[tap.unit].paths[0]), MLA)
    if mla.config.absorbed:
        return [], []
    ours = replay(sample, SCOUT, units, stream.state_of(sample), until=tap).values[tap.name]
    error = (sample.lined_up(tap, ours) - ours).float().nan_to_num(0, 0, 0)
    error = (error * sample.frame(tap).held[:, None]).unflatten(0, sample.frame(tap).leading)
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
    layout = whole.case.layout
    judges_text = any(whole.units[tap.unit].half == "text" for tap in whole.judged)
    if layout is None or not judges_text or layout.real.shape[1] <= count:
        return whole
    tokens = AllTokens(whole)
    _require_inputs(tokens)
    planned = planned_columns(whole.case, tokens.forest, count)
    columns, pages = [*planned.tolist(), *scouted_columns(tokens)], {}
    for tap in _attention_taps(whole):
        pages[tap.unit], leaning = _scout_pages(Sample(tokens, planned), tap, max(1, count // 16))
        columns += leaning
    sample = Sample(tokens, planned.new_tensor(columns).unique())
    sample.pages = pages
    layers = [unit for unit in whole.units if unit.kind == "layer"]
    head = [tap for tap in whole.judged if whole.units[tap.unit].kind == "head"]
    in_layers = any(whole.units[tap.unit] in layers for tap in whole.judged)
    if head and not in_layers and sample.incomplete and whole.part.whole:
        raise InputError("sample: needs taps inside the layers, since it cannot run them all")
    return sample
