"""Mistakes in what KDA carries between chunks, steps and sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.mistakes.steps import steps_within
from kimi_ref.parity.surgery.edits import change_arguments, wrap
from kimi_ref.text.kda import KDA, ShortConv
from kimi_ref.text.layout import Layout, each_sequence, sequence_slices

Alter = Callable[[Tensor], Tensor]
CHUNK = Constant(lambda site: None, (64, 32, 16, 128, 256, 8), fitted=False)


def _in_pieces(
    run: Callable[..., tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    state: Any,
    pieces: Sequence[slice],
    alter: Alter,
    on_entry: bool = True,
) -> tuple[Tensor, Tensor]:
    """Call `run(*inputs, state)` on each piece, altering the state that it is handed."""
    outputs: list[Tensor] = []
    for rows in pieces:
        state = alter(state) if state is not None and (outputs or on_entry) else state
        out, state = run(*(x[:, rows] for x in inputs), state)
        outputs.append(out)
    return torch.cat(outputs, dim=1), state


def _between_chunks(site: Site, size: float, alter: Alter) -> None:
    def core(right: Any, *args: Any) -> tuple[Tensor, Tensor]:
        def chunks(*one: Any) -> tuple[Tensor, Tensor]:
            pieces = [slice(n, n + int(size)) for n in range(0, max(1, one[0].shape[1]), int(size))]
            return _in_pieces(right, one[:5], one[5], pieces, alter, on_entry=False)

        def steps(*one: Any) -> tuple[Tensor, Tensor]:
            return _in_pieces(
                chunks, one[:5], one[5], steps_within(site, one[0].shape[1]), torch.clone
            )

        return steps(*args) if args[6] is None else each_sequence(chunks, args[:5], *args[5:])

    wrap(site.module.core, core)


def _between_steps(site: Site, alter: Alter) -> None:
    def core(right: Any, *args: Any) -> tuple[Tensor, Tensor]:
        if args[6] is not None:
            return right(*args)
        return _in_pieces(right, args[:5], args[5], steps_within(site, args[0].shape[1]), alter)

    wrap(site.module.core, core)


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
    def core(right: Any, *args: Any) -> tuple[Tensor, Tensor]:
        if args[6] is None:
            return right(*args)
        outputs: list[Tensor] = []
        states: list[Any] = [None]
        for rows in sequence_slices(args[6], *args[0].shape[:2]):
            out, state = right(*(x[:, rows] for x in args[:5]), states[-1])
            outputs.append(out)
            states.append(state)
        return torch.cat(outputs, dim=1), torch.cat(states[1:])

    wrap(site.module.core, core)


@mistake(KDA, "Keep padding out of KDA's state and convolution history.", needs="padding")
def kda_padding_enters_state(site: Site) -> None:
    def all_real(layout: Layout) -> Layout:
        return layout._replace(sequences=layout.sequences.clamp(min=0))

    change_arguments(site.module, None, all_real)


def _history_between_steps(site: Site, alter: Alter) -> None:
    def conv(right: Any, x: Tensor, weight: Tensor, past: Any, real: Tensor, packing: Any) -> Any:
        def one(x: Tensor, real: Tensor, past: Tensor | None) -> Any:
            return right(x, weight, past, real, packing)

        return _in_pieces(one, (x, real), past, steps_within(site, x.shape[1]), alter)

    wrap(site.module.conv, conv)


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
    change_arguments(site.module.conv, None, None, None, torch.ones_like)


@mistake(ShortConv, "Restart the convolution at each packed sequence.", needs="packing")
def conv_leaks_across_sequences(site: Site) -> None:
    def conv(right: Any, x: Tensor, weight: Tensor, past: Any, real: Tensor, packing: Any) -> Any:
        return right(x, weight, None, real)[0], right(x, weight, past, real, packing)[1]

    wrap(site.module.conv, lambda right, *a: right(*a) if a[4] is None else conv(right, *a))
