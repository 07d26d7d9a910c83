"""`trace`: the golden model's own run, in the form of a dump."""

from typing import Any

from torch import Tensor

from kimi_ref.model import Kimi
from kimi_ref.parity.gradients.tracing import trace_step
from kimi_ref.parity.run.tracing import TapChoice, stream_trace


def trace(
    model: Kimi, taps: TapChoice = "standard", *, gradients: bool = False, **inputs: Any
) -> dict[str, Tensor]:
    """Run the model, and return its inputs and taps by name, in the order of execution.

    Args:
        taps: "standard", "drafter", "all", or glob patterns of tap names.
        gradients: trace a training step: also the loss, and its gradient at each tap and of each
            parameter. The input `labels` is by default the ids.
        inputs: `input_ids` or `inputs_embeds`, and any of `pixel_values`, `grid_thws`,
            `attention_mask`, `position_ids`, `cu_seqlens`, `step_lengths`, `logit_positions`,
            `previous_rows`, `request_ids`, `media_requests`.
    """
    if gradients:
        return trace_step(model, taps, **inputs)
    return dict(stream_trace(model, taps, **inputs))
