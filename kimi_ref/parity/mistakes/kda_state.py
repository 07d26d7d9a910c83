"""Mistakes in what KDA carries between chunks, steps and sequences."""

from collections.abc import Callable

import torch
from torch import Tensor

from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.mistakes.kda_calls import (
    Result,
    Rule,
    Tokens,
    chunks_of,
    replace_core,
    right_rule,
)
from kimi_ref.parity.run.edits import Call, change_arguments, intercept
from kimi_ref.text.kda import KDA, ShortConv
from kimi_ref.text.layout import Layout, sequence_slices

Alter = Callable[[Tensor], Tensor]
CHUNK = Constant(
    lambda site: None, (64, 32, 16, 128, 256, 8), fitted=False, counts=True, bounds=(1, 8192)
)


def _between_chunks(site: Site, size: float, alter: Alter) -> None:
    def chunked(rule: Rule, tokens: Tokens, state: Tensor | None) -> Result:
        first, *later = chunks_of(tokens, int(size))
        results = [rule(first, state)]
        for chunk in later:
            _, carried = results[-1]
            results.append(rule(chunk, alter(carried)))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), states[-1]

    replace_core(site, chunked)


def _between_steps(site: Site, alter: Alter) -> None:
    change_arguments(site.module.core, state=lambda x: x if x is None else alter(x))


@mistake(KDA, "Carry KDA's state across chunks; it is lost every {value} tokens.", constant=CHUNK)
def kda_state_lost_between_chunks(site: Site, value: float) -> None:
    _between_chunks(site, value, torch.zeros_like)


@mistake(
    KDA,
    "Read the state in the layout that it was written in; it is transposed every {value} tokens.",
    constant=CHUNK,
)
def kda_state_transposed_between_chunks(site: Site, value: float) -> None:
    _between_chunks(site, value, lambda state: state.mT)


@mistake(KDA, "Carry KDA's state from each step into the next.", needs="steps")
def kda_state_lost_between_steps(site: Site) -> None:
    _between_steps(site, torch.zeros_like)


@mistake(KDA, "Use one layout, [key, value] or [value, key], in prefill and decode.", needs="steps")
def kda_state_transposed_between_steps(site: Site) -> None:
    _between_steps(site, lambda state: state.mT)


@mistake(KDA, "Start each packed sequence from its own state.", needs="packing")
def kda_state_leaks_across_sequences(site: Site) -> None:
    def core(call: Call) -> Result:
        if call.cu_seqlens is None:
            return call()
        tokens, state = Tokens.of(call), None if call.state is None else call.state[:1]
        outputs, states = [], []
        for rows in sequence_slices(call.cu_seqlens, 1, tokens.length):
            out, state = right_rule(call)(tokens.at(rows), state)
            outputs.append(out)
            states.append(state)
        return torch.cat(outputs, dim=1), torch.cat(states)

    intercept(site.module.core, core)


@mistake(KDA, "Keep padding out of KDA's state and convolution history.", needs="padding")
def kda_padding_enters_state(site: Site) -> None:
    def all_real(layout: Layout) -> Layout:
        return layout._replace(sequences=layout.sequences.clamp(min=0))

    change_arguments(site.module, layout=all_real)


def _history_between_steps(site: Site, alter: Alter) -> None:
    change_arguments(site.module.conv, history=lambda x: x if x is None else alter(x))


@mistake(ShortConv, "Carry the convolution's last inputs into the next step.", needs="steps")
def conv_history_lost(site: Site) -> None:
    _history_between_steps(site, torch.zeros_like)


@mistake(ShortConv, "Keep the convolution's history oldest first.", needs="steps")
def conv_history_reversed(site: Site) -> None:
    _history_between_steps(site, lambda history: history.flip(1))


@mistake(ShortConv, "Give each sequence its own convolution history.", needs="steps")
def conv_history_of_first_sequence(site: Site) -> None:
    _history_between_steps(site, lambda history: history[:1].expand_as(history))


@mistake(ShortConv, "Step over padding in the convolution.", needs="padding")
def conv_sees_padding(site: Site) -> None:
    change_arguments(site.module.conv, real=torch.ones_like)


@mistake(ShortConv, "Restart the convolution at each packed sequence.", needs="packing")
def conv_leaks_across_sequences(site: Site) -> None:
    def conv(call: Call) -> Result:
        out, history = call()
        if call.cu_seqlens is not None:
            out, _ = call(
                history=None if call.history is None else call.history[:1], cu_seqlens=None
            )
        return out, history

    intercept(site.module.conv, conv)
