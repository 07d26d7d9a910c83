"""Makes a layer follow a forest. Only attention's seams mix rows, so only they need to know."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from kimi_ref.common.attention import Visible
from kimi_ref.parity.surgery.calls import around_call, before_call
from kimi_ref.parity.surgery.edits import Call, find
from kimi_ref.parity.taps.forest import Forest, Recurrence
from kimi_ref.text.kda import KDA, ShortConv
from kimi_ref.text.mla import MLA


def forest_for(seam: nn.Module, forest: Forest) -> Forest:
    """A planted mistake may have a seam follow the wrong rows."""
    rewire: Callable[[Forest], Forest] | None = getattr(seam, "rewire", None)
    return rewire(forest) if rewire else forest


def recurrent_seams(layer: nn.Module) -> list[nn.Module]:
    """Those that carry a state from token to token: KDA's convolutions, and its delta rule."""
    return [
        *(conv.conv for conv in find(layer, ShortConv)),
        *(kda.core for kda in find(layer, KDA)),
    ]


def step_of(call: Call, rows: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """A call of a recurrent seam, on only some of its tokens and from a given state."""
    conv = hasattr(call, "history")
    names = ("x", "real") if conv else ("q", "k", "v", "log_decay", "beta")
    tokens = {name: getattr(call, name)[:, rows] for name in names}
    return call(**tokens, **{"history" if conv else "state": state}, cu_seqlens=None)


def _along_paths(forest: Forest, call: Call) -> tuple[Tensor, Tensor]:
    recurrence = Recurrence(forest)
    out = recurrence.run(partial(step_of, call), slice(0, len(forest.previous)))
    return out, recurrence.last_states()


def _masked(visible: Visible, _: Any) -> dict[str, Visible]:
    return {"visible": visible}


@contextmanager
def following(layer: nn.Module, forest: Forest) -> Iterator[None]:
    """While this lasts, the layer takes all the forest's rows as one row of tokens."""
    with ExitStack() as changes:
        for seam in recurrent_seams(layer):
            changes.enter_context(
                around_call(seam, partial(_along_paths, forest_for(seam, forest)))
            )
        for mla in find(layer, MLA):
            vars(mla)["segments"] = forest.segments  # for mistakes that depend on the steps
            changes.callback(vars(mla).pop, "segments")
            visible = forest_for(mla.core, forest).visible
            changes.enter_context(before_call(mla.indexer or mla.core, partial(_masked, visible)))
        yield
