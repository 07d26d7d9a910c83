"""Feeding a vision graph, ours or transformers': all that follows from the grids."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.backends.graphs.graph import Named
from kimi_ref.config import VisionConfig
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.vision.geometry import checked_grids, plan_geometry


def _supply(pixel_values: Tensor, grid_thws: Tensor, config: VisionConfig) -> dict[str, Tensor]:
    grids = torch.tensor(checked_grids(grid_thws, config))
    geometry = plan_geometry(grids, config)
    # We gather each token's patches; transformers scatters each patch to its place in a token.
    places = torch.arange(geometry.merge_index[..., 0].numel())
    destination = torch.empty_like(geometry.item)
    destination[geometry.merge_index.flatten(0, 1)] = places[:, None]
    tokens = torch.tensor(len(geometry.merge_index))
    return {
        "pixel_values": pixel_values,
        "grid_thws": grids,
        **geometry._asdict(),
        "grid_thw": grids,
        "cu_seqlens": F.pad(grids.prod(1).cumsum(0), (1, 0)),
        "position_ids": geometry.position,
        "interp_indices": geometry.table_index,
        "interp_weights": geometry.table_weight,
        "max_seqlen": grids.prod(1).max(),
        "frame_index": geometry.time,
        "temporal_merge_index.0": destination,
        "temporal_merge_index.1": 1 / grids[geometry.item, 0].double(),
        "temporal_merge_index.2": tokens,
        "temporal_merge_index_2": tokens,  # as OpenVINO spells it
    }


class Tower:
    def __init__(self, model: Kimi, graph: Named) -> None:
        if (config := model.config.vision) is None:
            raise InputError(f"{graph.path}: a vision graph, but this model has no tower")
        self.graph, self.config = graph, config
        smallest = torch.tensor([config.merge_size])
        graph.require(_supply(torch.empty(0), smallest, config), "a vision graph")
        aliases = {
            "image_features": config.projector_name,
            "last_hidden_state": "vision_tower.encoder.final_layernorm",
            "pooler_output": "vision_tower",
        }
        self.taps = graph.judged(tap_table(model.config), aliases)

    def run(self, pixel_values: Tensor, grid_thws: Tensor) -> dict[str, Tensor]:
        outputs = self.graph(_supply(pixel_values, grid_thws, self.config))
        return {tap: outputs[name] for name, tap in self.taps.items()}
