"""What the engines share: they take only ids and media, and run them a step at a time."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

from torch import Tensor

from kimi_ref.backends.base import refuse_other_inputs
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.vision.geometry import token_counts


def plan_steps(backend: str, model: Kimi, inputs: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    """Check the inputs, and give each step's first token and end. A tower alone has none."""
    refuse_other_inputs(backend, inputs)
    if "attention_mask" in inputs and not inputs["attention_mask"].all():
        raise InputError(f"{backend}: cannot run with attention_mask; it takes no padding")
    grids = inputs.get("grid_thws")
    if grids is not None or "pixel_values" in inputs:
        model.plan_media(inputs.get("pixel_values"), grids)
        if "input_ids" not in inputs:
            return []
    model.plan(inputs.get("input_ids"))
    ids = inputs["input_ids"]
    if grids is not None and model.config.vision:
        found = ids.flatten().tolist().count(model.config.media_token_id)
        if found != (expected := sum(token_counts(grids, model.config.vision))):
            raise InputError(
                f"input_ids: {backend} needs {expected} placeholders, one per media token, "
                f"but there are {found}"
            )
    lengths = inputs["step_lengths"].tolist() if "step_lengths" in inputs else [ids.shape[1]]
    if sum(lengths) != ids.shape[1] or min(lengths) < 1:
        raise InputError(f"step_lengths: {lengths} is not a split of {ids.shape[1]} tokens")
    return list(pairwise(accumulate(lengths, initial=0)))
