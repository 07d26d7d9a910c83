"""The names under which a dump holds the inputs of its run."""

from collections.abc import Mapping

from torch import Tensor

BATCH_SIZE = "batch_size"  # gives flat inputs their rows, and has no other use
# Each input with its number of axes. A missing leading axis is a batch of one.
INPUTS = {
    "input_ids": 2,
    "inputs_embeds": 3,
    "pixel_values": 4,
    "grid_thws": 2,
    "attention_mask": 2,
    "position_ids": 2,
    "cu_seqlens": 1,
    "sequence_ids": 2,
    "step_lengths": 1,
    "previous_rows": 1,
    "request_ids": 1,
    "media_requests": 1,
    "logit_positions": 2,
    BATCH_SIZE: 1,
}
ALIASES = {
    **dict.fromkeys(["grid_thw", "image_grid_thw", "image_grid_hws", "grid_hws"], "grid_thws"),
    **dict.fromkeys(["cu_seq_lens", "cu_seq_lens_q", "cu_seqlens_q"], "cu_seqlens"),
    **dict.fromkeys(["seq_idx", "document_ids", "doc_ids", "segment_ids"], "sequence_ids"),
}
PACKING = [n for n in (*INPUTS, *ALIASES) if ALIASES.get(n, n) in ("cu_seqlens", "sequence_ids")]


def input_names(dump: Mapping[str, Tensor]) -> dict[str, str]:
    """Each input that a dump holds -> its name there."""
    aliased = {ALIASES[name]: name for name in dump if name in ALIASES}
    return aliased | {name: name for name in INPUTS if name in dump}
